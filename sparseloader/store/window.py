"""Some rows of a matrix, where a device's kernels can read them. Every tier ends in this.

Rows that are already on the device stay where they are. Rows on disk or on another device are
copied as they are stored, plain or packed. Packed rows are then unpacked a piece at a time, unless
the back end gathers them as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .. import kernels
from ..kernels.csr import Csr, accumulator_type
from ..kernels.form import Form
from ..kernels.interface import Backend, Gather
from .layouts.interface import Allocate, Layout, host_offsets
from .layouts.plain import Plain

if TYPE_CHECKING:
    from .matrix import Matrix

#: Entries that are unpacked or copied at a time. On a CPU they should stay in the cache.
CPU_PIECE_NNZ = 1 << 20
DEVICE_PIECE_NNZ = 1 << 24


@dataclass(frozen=True, eq=False)
class Window:
    """The rows `rows` of `matrix`. They are the rows `places` of `layout`, read through `form`.

    `layout` is the matrix's own, or a copy of just these rows.
    """

    matrix: Matrix
    rows: np.ndarray
    layout: Layout
    form: Form
    places: np.ndarray
    #: `places` as a tensor, which kernels take.
    index: Tensor

    @property
    def backend(self) -> Backend:
        return kernels.backend_for(self.layout.device)

    @property
    def row_ids(self) -> np.ndarray:
        """The rows' numbers in the whole matrix, even if this is a shard."""
        shard = self.matrix.shard
        return self.rows if shard is None else shard.row_ids[self.rows]

    @property
    def offsets(self) -> np.ndarray:
        """The `indptr` of these rows, on the host."""
        return host_offsets(self.layout.lengths(self.places))

    def sent(self, device: torch.device, send: Callable[[Tensor], Tensor]) -> Window:
        """A fetched window on `device`, to which `send` copies a tensor."""
        layout, form = self.layout, self.form
        if layout.device != device:
            real = accumulator_type(device)
            layout, form = layout.moved(send), form.moved(lambda vector: send(vector.to(real)))
        return replace(self, layout=layout, form=form, index=send(self.index))

    def __getitem__(self, span: slice) -> Window:
        return replace(self, rows=self.rows[span], places=self.places[span], index=self.index[span])

    def pieces(self, sizes: list[int]) -> Iterator[tuple[Window, list[int]]]:
        """Consecutive batches of these sizes, in groups that are small enough to copy."""
        budget = CPU_PIECE_NNZ if self.layout.device.type == "cpu" else DEVICE_PIECE_NNZ
        step = max(1, budget * len(sizes) // max(1, int(self.layout.lengths(self.places).sum())))
        start = 0
        for first in range(0, len(sizes), step):
            group = sizes[first : first + step]
            stop = start + sum(group)
            yield self[start:stop], group
            start = stop

    def read(self, scratch: Allocate | None = None) -> tuple[Csr, Form]:
        """A copy of just these rows, in order, and their form."""
        return self.layout.read(self.places, scratch), self.form.take_rows(self.index)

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
        if (gather := self._bound(bind_gather, dtype)) is not None:
            yield gather, self.index, sizes
            return
        for plain, group in self.unpacked(sizes, scratch):
            yield plain._bound(bind_gather, dtype), plain.index, group
            del plain  # the next one takes its memory

    def sparse_rows(self, dtype: torch.dtype) -> Callable[..., None]:
        """`Backend.sparse_rows` of a plain window, which finds the rows under `index`."""
        return self._bound(_bind_sparse_rows, dtype)

    def _as_plain(self, scratch: Allocate | None) -> Window:
        (csr, form), count = self.read(scratch), len(self.rows)
        index = torch.arange(count, device=csr.device)
        layout = Plain(csr, self.offsets)
        return replace(self, layout=layout, form=form, places=np.arange(count), index=index)

    def _bound(self, bind: Callable[..., Any], dtype: torch.dtype) -> Any:
        if self.layout is self.matrix.layout:
            return self.matrix.bound(bind, dtype)
        return bind(self.layout, self.form, dtype, self.matrix.real_type(dtype))


def bind_gather(layout: Layout, form: Form, dtype: torch.dtype, real: torch.dtype) -> Gather | None:
    return layout.gather(form, dtype, real)


def _bind_sparse_rows(layout: Layout, form: Form, dtype: torch.dtype, real: torch.dtype) -> Any:
    assert layout.csr is not None
    return kernels.backend_for(layout.device).sparse_rows(layout.csr, form, dtype, real)
