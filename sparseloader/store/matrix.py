"""A store's numbers without its annotations: a layout, read through a form."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import kernels
from ..errors import warn
from ..kernels.csr import OUTPUT_TYPES, Csr, accumulator_type
from ..kernels.form import Form
from ..kernels.interface import Backend, Gather
from ..kernels.memory import Recycler, upload
from .devices import require, require_support, require_values
from .layouts.column_map import ColumnMap
from .layouts.combining import choose_rows, map_columns
from .layouts.interface import Allocate, Layout
from .layouts.plain import build_plain, drop_zeros
from .layouts.thinned import is_redrawn
from .shard import Shard
from .views import magnitudes
from .window import Window

#: Entries in a block, unless a caller says otherwise. The portable kernels need 200 MB for one.
BLOCK_NNZ = 1 << 22
BLOCK_ROWS = 1 << 20
_SCANNED_NNZ = 1 << 19
_MEASURED_ROWS = 1 << 12


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows of a matrix, ready for a kernel. `span` is their place among the rows asked for."""

    span: slice
    csr: Csr
    form: Form


@dataclass(frozen=True, eq=False)
class Matrix:
    layout: Layout
    form: Form = field(default_factory=Form)
    #: Set where these rows are one rank's share of a larger matrix.
    shard: Shard | None = None
    #: For a corpus, the name of each part and how many rows it had when they were joined.
    parts: tuple[tuple[str, int], ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        # Bound kernels and buffers belong to this process.
        return {name: value for name, value in vars(self).items() if name != "_kernels"}

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.n_rows, self.layout.n_columns

    @cached_property
    def nnz(self) -> int:
        """How many entries it has. Without `exact_lengths`, that takes a pass over the data."""
        if self.layout.exact_lengths:
            return self.layout.nnz
        return sum(block.csr.nnz for block in self.blocks())

    @property
    def device(self) -> torch.device:
        return self.layout.device

    @property
    def backend(self) -> Backend:
        return kernels.backend_for(self.device)

    @property
    def is_view(self) -> bool:
        """Whether its values are worked out or drawn, and not those that are stored."""
        return not self.form.is_identity or is_redrawn(self.layout)

    def with_form(self, form: Form) -> Matrix:
        return replace(self, form=form)

    def require_columns(self, bytes_a_column: int, what: str) -> None:
        """Raise `MemoryError` unless tables of this size fit. An empty column costs nothing to
        store, so one stray index can make a small matrix billions of columns wide."""
        n_columns = self.layout.n_columns
        advice = "If it shouldn't be that wide, look for a stray column number in its source."
        require(bytes_a_column * n_columns, self.device, f"{what} of {n_columns:,} columns", advice)

    def across_ranks(self, tensor: Tensor) -> Tensor:
        """The sum of every shard's `tensor`; collective if this is a shard."""
        return tensor if self.shard is None else self.shard.sum(tensor)

    def from_all_ranks(self, item: Any) -> list[Any]:
        """Every shard's `item`; collective if this is a shard."""
        return [item] if self.shard is None else self.shard.collect(item)

    def window(self, rows: np.ndarray, device: torch.device) -> Window:
        """These rows, where the kernels of `device` can read them. Row -1 is an empty one."""
        return self.fetch(rows, device).sent(device, partial(upload, device=device))

    def fetch(
        self, rows: np.ndarray, device: torch.device, allocate: Allocate | None = None
    ) -> Window:
        """The first half of `window`, which `Window.sent` completes. Unless the rows come from
        another GPU it makes no CUDA call, so that a background thread may do it."""
        layout, form, places = self.layout, self.form, rows
        if rows.min(initial=0) < 0:  # an absent row stands on one that is fetched anyway
            places = np.where(rows < 0, rows.max(initial=0), rows)
        if self.is_fetched_for(device):
            distinct, places = np.unique(places, return_inverse=True)  # in order, for the disk
            layout, form = layout.fetch(distinct, device, allocate), self.form_of(distinct)
        return Window.of(self, rows, layout, form, places)

    def in_epoch(self, epoch: int) -> Matrix:
        """The matrix that a loader reads in this epoch."""
        layout = self.layout.in_epoch(epoch)
        if layout is self.layout:
            return self
        matrix = replace(self, layout=layout)
        # Finding these may wait for a GPU, and a bound over one epoch must hold for all.
        vars(matrix).update(fill=self.fill, _bounds=self._bounds, value_type=self.value_type)
        return matrix

    def is_fetched_for(self, device: torch.device) -> bool:
        layout = self.layout
        return layout.on_disk or layout.is_spread or layout.device != device

    def spans(
        self, rows: np.ndarray | None, max_nnz: int = BLOCK_NNZ, max_rows: int = BLOCK_ROWS
    ) -> Iterator[slice]:
        """All rows, or these, in order and in bounded runs. A longer row comes alone."""
        layout = self.layout
        start, count = 0, layout.n_rows if rows is None else len(rows)
        while start < count:
            stop, room, limit = start, max_nnz, min(start + max_rows, count)
            while stop < limit:  # a few rows' lengths at a time, and more if they are short
                ahead = min(stop + max(_MEASURED_ROWS, (stop - start) // 2), limit)
                chosen = np.arange(stop, ahead) if rows is None else rows[stop:ahead]
                ends = np.cumsum(layout.lengths(chosen))
                stop, room = stop + int(ends.searchsorted(room, "right")), room - ends[-1]
                if stop < ahead:
                    break
            yield slice(start, stop := max(stop, start + 1))
            start = stop

    def blocks(
        self,
        rows: np.ndarray | None = None,
        *,
        max_nnz: int = BLOCK_NNZ,
        max_rows: int = BLOCK_ROWS,
    ) -> Iterator[Block]:
        """The rows of each of `spans`, as plain arrays."""
        allocate = Recycler(self.device).empty
        for span in self.spans(rows, max_nnz, max_rows):
            chosen = span if rows is None else rows[span]
            yield Block(span, self.layout.read(chosen, allocate), self.form_of(chosen))

    def write_dense(self, rows: np.ndarray, out: Tensor) -> None:
        """``out[k] = y[rows[k]]``, on any layout and tier, with bounded temporaries."""
        for span in self.spans(rows) if out.numel() else ():
            window = self.window(rows[span], self.device)
            for gather, index, _ in window.gathers(out.dtype, [len(window.rows)]):
                gather(index, out[span])

    def form_of(self, rows: np.ndarray | slice) -> Form:
        """The form of these rows alone."""
        if self.form.row_factor is None and self.form.row_scale is None:
            return self.form
        return self.form.take_rows(rows if isinstance(rows, slice) else upload(rows, self.device))

    def take(self, rows: np.ndarray) -> Matrix:
        taken = Matrix(
            self.layout.take(rows), self.form_of(rows), self.shard and self.shard.take(rows)
        )
        if self.device.type == "cuda":  # finding these again would wait, for every batch
            vars(taken).update(fill=self.fill, _bounds=self._bounds)
        return taken

    def choose_rows(self, rows: np.ndarray) -> Matrix:
        """`take` without a copy of the rows."""
        layout, shard = choose_rows(self.layout, rows), self.shard and self.shard.take(rows)
        return replace(self, layout=layout, form=self.form_of(rows), shard=shard)

    def map_columns(self, columns: ColumnMap, copy: bool = False) -> Matrix:
        """The stored columns through a map, as they are read or in a plain copy."""
        self.require_addable(columns)
        layout = map_columns(self.layout, columns)
        if copy:
            blocks = (block.csr for block in Matrix(layout).blocks())
            layout = build_plain(blocks, columns.n_columns, self.device)
        form = self.form.take_columns(upload(columns.sources(), self.device))
        return replace(self, layout=layout, form=form)

    def select_columns(self, columns: np.ndarray, copy: bool = True) -> Matrix:
        """Column `k` is ``columns[k]``, or empty for -1. The form goes with them."""
        if not copy:
            return self.map_columns(ColumnMap.selecting(columns, self.layout.n_columns))
        chosen = upload(columns, self.device)
        pieces = (self.backend.select_columns(block.csr, chosen) for block in self.blocks())
        layout = build_plain(pieces, len(columns), self.device)
        return replace(self, layout=layout, form=self.form.take_columns(chosen))

    def to(self, device: torch.device) -> Matrix:
        if device == self.device and not self.layout.is_spread:
            return self
        advice = "Keep it where it is, or keep fewer rows or columns."
        require_values(device, self.layout.value_type)
        require(self.layout.nbytes, device, "This store", advice)
        layout = self.layout.moved(partial(Tensor.to, device=device))
        form = self.form.moved(partial(Tensor.to, device=device, dtype=accumulator_type(device)))
        return replace(self, layout=layout, form=form)

    def sparse_blocks(self, purpose: str) -> Iterator[Csr]:
        """The rows with the form applied, as canonical blocks."""
        self.require_sparse(purpose)
        if self.form.is_identity:
            return (block.csr for block in self.blocks())
        dtype = self.value_type
        return (drop_zeros(replace(b.csr, data=self.values(b, dtype))) for b in self.blocks())

    def materialize(self, purpose: str = "materialize()") -> Matrix:
        if self.form.is_identity and self.layout.csr is not None:
            return self
        layout = build_plain(self.sparse_blocks(purpose), self.layout.n_columns, self.device)
        return replace(self, layout=layout, form=Form())

    def require_addable(self, columns: ColumnMap) -> None:
        if columns.most_terms > 1 and not self.form.is_identity:
            raise ValueError("a view's columns can't be added up. Call materialize() first.")

    def require_sparse(self, purpose: str) -> None:
        if self.fill is not None:
            raise ValueError(
                f"{purpose} needs a sparse matrix, and this view turns zeros into other values. "
                "Take dense rows with store[rows] or a loader, or use scale(zero_center=False)."
            )

    @cached_property
    def fill(self) -> Tensor | None:
        """What a zero becomes in each column, or None if zeros stay zeros."""
        fill = self.form.fill()
        return fill if fill is not None and bool(fill.any()) else None

    @cached_property
    def value_type(self) -> torch.dtype:
        """The float type of the transformed values: float32, unless the data needs more."""
        wide = self.layout.value_type == torch.float64 or not self.is_within(
            magnitudes.limit_of(torch.float32)
        )
        return accumulator_type(self.device) if wide else torch.float32

    def values(self, block: Block, dtype: torch.dtype) -> Tensor:
        """The transformed value of each stored entry of a block."""
        return self.backend.values(block.csr, block.form, dtype, self.real_type(dtype))

    def real_type(self, dtype: torch.dtype) -> torch.dtype:
        """The type in which to work out the form for an output of `dtype`."""
        if self.form.is_identity:
            return torch.float32  # nothing is worked out, and one choice means fewer kernels
        wide = dtype == torch.float64 or not self._bounds.float32_suffices
        return accumulator_type(self.device) if wide else torch.float32

    def check_output(self, dtype: torch.dtype) -> None:
        """Raise unless `dtype` is an output type that holds this matrix's values."""
        if dtype not in OUTPUT_TYPES:
            kind = ValueError if isinstance(dtype, torch.dtype) else TypeError
            raise kind(f"dtype must be one of {', '.join(map(str, OUTPUT_TYPES))}, not {dtype!r}")
        require_support(self.device, dtype, "This dtype", "Ask for torch.float32.")
        form = self.form
        fractional = self.layout.value_type.is_floating_point and not form.binarize
        if dtype == torch.int32 and (fractional or form.log1p or form.vectors):
            raise ValueError(
                "torch.int32 is for 32-bit integer data with no transform, "
                "and these values would be rounded. Ask for a float type."
            )
        if not self.is_within(magnitudes.limit_of(dtype)):
            raise ValueError(
                f"values as large as {self._largest:.6g} don't fit {dtype}, which ends at "
                f"{magnitudes.limit_of(dtype):.6g}. Ask for a wider type, or scale them down first."
            )
        if is_redrawn(self.layout) and not self.is_within(magnitudes.limit_of(dtype) / 2):
            warn(
                f"epoch 0's values reach {self._largest:.6g}, so another epoch's draw may not fit "
                f"{dtype}. Ask for a wider type, or scale them down first."
            )
        if form.is_identity and dtype.is_floating_point and not fractional:
            exact = 2 / torch.finfo(dtype).eps
            if self._exceeds(exact):
                warn(
                    f"{dtype} holds whole numbers exactly only up to {exact:,.0f}, so this store's "
                    "larger counts are rounded. Ask for a wider type, or normalise them first."
                )

    def _exceeds(self, limit: float) -> bool:
        """Whether a stored integer is over `limit`. A disk isn't read through to find out: each
        part's type is the narrowest that holds its values, so a wide one is taken as proof."""
        if self.layout.on_disk and "_largest" not in vars(self):
            return any(2 ** (4 * leaf.value_type.itemsize) >= limit for leaf in self.layout.leaves)
        return not self.is_within(limit)

    def bound(self, bind: Callable[..., Any], dtype: torch.dtype) -> Any:
        """``bind(layout, form, dtype, real)``, a kernel over the whole matrix, made once."""
        if (bind, dtype) not in self._kernels:
            kernel = bind(self.layout, self.form, dtype, self.real_type(dtype))
            # Its operands may next be used on another stream.
            if kernel is not None and self.device.type == "cuda" and self.form.vectors:
                torch.cuda.current_stream(self.device).synchronize()
            self._kernels[bind, dtype] = kernel
        return self._kernels[bind, dtype]

    def gather(self, dtype: torch.dtype) -> Gather | None:
        """The layout's own gather, if it has one, once `dtype` has been checked."""
        if dtype not in self._kernels:
            self.check_output(dtype)
            self._kernels[dtype] = self.bound(type(self.layout).gather, dtype)
        return self._kernels[dtype]

    @cached_property
    def _kernels(self) -> dict[Any, Any]:
        return {}

    def is_within(self, limit: float) -> bool:
        """Whether no finite value becomes larger than `limit`. Data is read only if in doubt."""
        return self._bounds.result <= limit or self._largest <= limit

    @cached_property
    def _bounds(self) -> magnitudes.Bounds:
        stored = self.layout.value_type
        if stored.is_floating_point and stored != torch.float16 and not self.form.is_identity:
            return magnitudes.bounds(self.form, stored, self.with_form(Form())._largest)
        return magnitudes.bounds(self.form, stored, magnitudes.limit_of(stored))

    @cached_property
    def _largest(self) -> float:
        """The largest magnitude that a finite value becomes. It takes a pass over the data."""
        real = accumulator_type(self.device)
        largest = magnitudes.largest(self.fill)
        minus_infinity = 0 if self.form.log1p else -torch.inf  # log1p(-1) is no overflow
        for block in self.blocks(max_nnz=_SCANNED_NNZ):
            y = self.backend.values(block.csr, block.form, real, real)
            if block.csr.data.is_floating_point():  # a stored infinity is meant, and is kept
                y.masked_fill_(block.csr.data.isinf(), 0)
            largest = max(largest, magnitudes.largest(y.nan_to_num_(0, torch.inf, minus_infinity)))
        return largest
