"""Some rows of a matrix, where a device's kernels can read them. Every tier ends in this.

Rows that are already on the device stay where they are. Rows on disk or on another device are
copied as they are stored, plain or packed. Packed rows are then unpacked a piece at a time, unless
the back end gathers them as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .. import kernels
from ..kernels.csr import Csr, accumulator_type
from ..kernels.form import Form
from ..kernels.interface import Backend, Gather, Tokenize
from ..kernels.memory import upload
from .layouts.interface import Allocate, Layout, host_offsets
from .layouts.plain import Plain

if TYPE_CHECKING:
    from .matrix import Matrix

#: Entries that are unpacked or copied at a time. On a CPU they should stay in the cache.
CPU_PIECE_NNZ = 1 << 20
DEVICE_PIECE_NNZ = 1 << 24
#: A row number that is out of every range, which kernels make into an empty row of zeros.
ABSENT = 1 << 62


@dataclass(frozen=True, eq=False)
class Window:
    """The rows `rows` of `matrix`. They are the rows `places` of `layout`, read through `form`.

    `layout` is the matrix's own, or a copy of just these rows. Row -1 is absent: its place is that
    of some other row, but its length is 0.
    """

    matrix: Matrix
    rows: np.ndarray
    layout: Layout
    form: Form
    places: np.ndarray
    #: `places` as a tensor, which kernels take.
    index: Tensor
    #: `index` with `ABSENT` for the absent rows, if there are any.
    _marked: Tensor | None = None
    #: After `measured`: a running sum of the rows' lengths, and the same as a tensor.
    _ends: tuple[np.ndarray, Tensor] | None = None
    #: After `identified`: `row_ids` as a tensor.
    _ids: Tensor | None = None

    @classmethod
    def of(
        cls, matrix: Matrix, rows: np.ndarray, layout: Layout, form: Form, places: np.ndarray
    ) -> Window:
        absent = rows < 0
        marked = torch.from_numpy(np.where(absent, ABSENT, places)) if absent.any() else None
        return cls(matrix, rows, layout, form, places, torch.from_numpy(places), marked)

    @property
    def backend(self) -> Backend:
        return kernels.backend_for(self.layout.device)

    @property
    def row_ids(self) -> np.ndarray:
        """The rows' numbers in the whole matrix, even if this is a shard."""
        shard = self.matrix.shard
        return self.rows if shard is None else shard.row_ids[self.rows]

    @property
    def ids(self) -> Tensor:
        """The same on the device, for random draws."""
        if self._ids is not None:
            return self._ids
        return self.index if self._is_in_place else upload(self.row_ids, self.layout.device)

    @property
    def _is_in_place(self) -> bool:
        return self.layout is self.matrix.layout and self.matrix.shard is None

    @property
    def has_absent_rows(self) -> bool:
        return self._marked is not None

    @property
    def marked(self) -> Tensor:
        """`index`, for a kernel that isn't given the rows' lengths."""
        return self.index if self._marked is None else self._marked

    @property
    def offsets(self) -> np.ndarray:
        """The `indptr` of these rows, on the host. Without `exact_lengths`, it leaves room."""
        if self._ends is not None:
            return self._ends[0] - self._ends[0][0]
        lengths = self.layout.lengths(self.places)
        return host_offsets(lengths if self._marked is None else lengths * (self.rows >= 0))

    @property
    def indptr(self) -> Tensor:
        """The same on the device."""
        if self._ends is None:
            return upload(self.offsets, self.layout.device)
        first, ends = int(self._ends[0][0]), self._ends[1]
        return ends - first if first else ends

    def measured(self) -> Window:
        """A fetched window with its offsets, so that they are sent along with it. Sent later, on
        the training stream, they would queue behind the next window's rows."""
        offsets = self.offsets
        return replace(self, _ends=(offsets, torch.from_numpy(offsets)))

    def identified(self) -> Window:
        """A fetched window with its `ids`, for the same reason."""
        return self if self._is_in_place else replace(self, _ids=torch.from_numpy(self.row_ids))

    def sent(self, device: torch.device, send: Callable[[Tensor], Tensor]) -> Window:
        """A fetched window on `device`, to which `send` copies a tensor."""
        layout, form = self.layout, self.form
        if layout.device != device:
            real = accumulator_type(device)
            layout, form = layout.moved(send), form.moved(lambda vector: send(vector.to(real)))
        ends = self._ends and (self._ends[0], send(self._ends[1]))
        return replace(self, layout=layout, form=form, _ends=ends, **self._by_row(send))

    def part(self, start: int, stop: int) -> Window:
        rows, places = self.rows[start:stop], self.places[start:stop]
        ends = self._ends and (self._ends[0][start : stop + 1], self._ends[1][start : stop + 1])
        tensors = self._by_row(lambda tensor: tensor[start:stop])
        return replace(self, rows=rows, places=places, _ends=ends, **tensors)

    def _by_row(self, change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        tensors = {"index": self.index, "_marked": self._marked, "_ids": self._ids}
        return {name: change(tensor) for name, tensor in tensors.items() if tensor is not None}

    def pieces(self, sizes: list[int]) -> Iterator[tuple[Window, list[int]]]:
        """Consecutive batches of these sizes, in groups that are small enough to copy."""
        budget = CPU_PIECE_NNZ if self.layout.device.type == "cpu" else DEVICE_PIECE_NNZ
        step = max(1, budget * len(sizes) // max(1, int(self.offsets[-1])))
        start = 0
        for first in range(0, len(sizes), step):
            group = sizes[first : first + step]
            stop = start + sum(group)
            yield self.part(start, stop), group
            start = stop

    def read(self, scratch: Allocate | None = None) -> tuple[Csr, Form]:
        """A copy of just these rows, in order, and their form. Without `exact_lengths`, its arrays
        may go on after the last row."""
        form, nnz = self.form.take_rows(self.index), int(self.offsets[-1])
        return self.layout.read_through(form, self.index, self.indptr, nnz, scratch)

    def unpacked(
        self, sizes: list[int], scratch: Allocate | None = None
    ) -> Iterator[tuple[Window, list[int]]]:
        """Groups of batches, each in a window whose layout is plain."""
        if self.layout.csr is not None:
            yield self, sizes
            return
        for piece, group in self.pieces(sizes):
            yield piece._as_plain(scratch), group

    def gathers(
        self, dtype: torch.dtype, sizes: list[int], scratch: Allocate | None = None
    ) -> Iterator[tuple[Gather, Tensor, list[int]]]:
        """Groups of batches, each with a gather and the numbers under which that finds the rows."""
        rows = self.marked
        if (gather := self._bound(type(self.layout).gather, dtype)) is not None:
            yield gather, rows, sizes
            return
        for plain, group in self.unpacked(sizes, scratch):
            yield plain._bound(Plain.gather, dtype), plain.marked, group
            del plain  # the next one takes its memory

    def sparse_rows(self, dtype: torch.dtype) -> Callable[..., None]:
        """`Backend.sparse_rows` of a plain window, which finds the rows under `index`."""
        return self._bound(_bind_sparse_rows, dtype)

    def tokens(self, dtype: torch.dtype, real: torch.dtype) -> Tokenize:
        """`Backend.tokens` of a plain window, which finds the rows under `marked`."""
        return self._bound(_BIND_TOKENS[real], dtype)

    def _as_plain(self, scratch: Allocate | None) -> Window:
        (csr, form), count = self.read(scratch), len(self.rows)
        index = torch.arange(count, device=csr.device)
        marked = None if self._marked is None else index.masked_fill(self._marked == ABSENT, ABSENT)
        offsets = self.offsets if self.layout.exact_lengths else None
        layout, ends = Plain(csr, offsets), None if offsets is None else (offsets, csr.indptr)
        ids = self.index if self._is_in_place else self._ids
        return Window(
            self.matrix, self.rows, layout, form, np.arange(count), index, marked, ends, ids
        )

    def _bound(self, bind: Callable[..., Any], dtype: torch.dtype) -> Any:
        if self.layout is self.matrix.layout:
            return self.matrix.bound(bind, dtype)
        return bind(self.layout, self.form, dtype, self.matrix.real_type(dtype))


def _bind_sparse_rows(layout: Layout, form: Form, dtype: torch.dtype, real: torch.dtype) -> Any:
    assert layout.csr is not None
    return kernels.backend_for(layout.device).sparse_rows(layout.csr, form, dtype, real)


def _bind_tokens(real: torch.dtype, layout: Layout, form: Form, dtype: torch.dtype, _: Any) -> Any:
    assert layout.csr is not None
    return kernels.backend_for(layout.device).tokens(layout.csr, form, dtype, real)


# A matrix keeps what it has bound under the binder's identity.
_BIND_TOKENS = {real: partial(_bind_tokens, real) for real in (torch.float32, torch.float64)}
