"""Bringing a window's rows of one matrix to where a kernel can read them.

This is the one mechanism behind every tier. Rows on disk or in host memory are first *fetched*:
taken, as they are stored, into a small matrix that goes to the training device. Rows that are
packed are then unpacked there, a few batches at a time, unless a gather can read them as they are.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .. import kernels
from ..kernels.csr import Csr, accumulator_type
from ..kernels.cuda import runtime
from ..kernels.form import Form
from ..kernels.interface import Backend, Gather
from ..kernels.memory import Recycler, upload
from ..store.layouts.interface import host_offsets
from ..store.matrix import Matrix

#: Entries that are unpacked or copied at a time. On a CPU they should stay in the cache.
_CPU_PIECE_NNZ = 1 << 20
_DEVICE_PIECE_NNZ = 1 << 24

#: A matrix that holds a window's rows, and their numbers in it.
Holder = tuple[Matrix, np.ndarray]


@dataclass(frozen=True, eq=False)
class Staged:
    """Some rows of `matrix`, found as the rows `rows` of `holder` on the training device."""

    matrix: Matrix
    holder: Matrix
    rows: np.ndarray
    memory: Recycler
    #: A gather that reads `holder` in place, and `rows` on the device.
    direct: tuple[Gather, Tensor] | None = None

    @property
    def backend(self) -> Backend:
        return kernels.backend_for(self.holder.device)

    @property
    def offsets(self) -> np.ndarray:
        """The `indptr` of what `read` returns, on the host."""
        return host_offsets(self.holder.layout.lengths(self.rows))

    def read(self) -> tuple[Csr, Form]:
        """Just these rows, in order."""
        return self.holder.layout.read(self.rows, self.memory.empty), self.holder.form_of(self.rows)

    def gather(self, dtype: torch.dtype) -> tuple[Gather, Tensor]:
        """A gather, and the numbers under which it finds these rows."""
        if self.direct is not None:
            return self.direct
        gather = self.backend.gather(*self.read(), dtype, self.matrix.real_type(dtype))
        return gather, torch.arange(len(self.rows), device=self.holder.device)


class Stager:
    """Stages windows of `matrix` for a loader that makes its batches on `device`."""

    def __init__(self, matrix: Matrix, device: torch.device) -> None:
        self.matrix, self.device = matrix, device
        self._fetched, self._pieces = Recycler(matrix.device), Recycler(device)

    @property
    def fetches(self) -> bool:
        return self.matrix.layout.on_disk or self.matrix.device != self.device

    def fetch(self, rows: np.ndarray) -> Holder:
        """The first half of staging. From the host it needs no stream, so any thread may do it."""
        matrix = self.matrix
        if not self.fetches:
            return matrix, rows
        distinct, places = np.unique(rows, return_inverse=True)  # in order, for the disk's sake
        pins = matrix.device.type == "cpu" and self.device.type == "cuda"
        layout = matrix.layout.take(distinct, self._pinned if pins else self._fetched.empty)
        return Matrix(layout, matrix.form_of(distinct)), places

    def stage(
        self, fetched: Holder, index: Tensor, sizes: list[int], dense: torch.dtype | None
    ) -> Iterator[tuple[Staged, list[int]]]:
        """The window's batches in groups. `dense` is their type, if they will be dense."""
        holder, rows = fetched
        if holder.device != self.device:
            move, real = partial(upload, device=self.device), accumulator_type(self.device)
            holder = Matrix(
                holder.layout.moved(move), holder.form.moved(lambda v: move(v.to(real)))
            )
        if dense is not None:
            if holder is self.matrix:
                gather = holder.gather(dense)
            else:
                gather = holder.layout.gather(holder.form, dense, self.matrix.real_type(dense))
            if gather is not None:
                numbers = index if holder is self.matrix else upload(rows, self.device)
                yield Staged(self.matrix, holder, rows, self._pieces, (gather, numbers)), sizes
                return
        budget = _CPU_PIECE_NNZ if self.device.type == "cpu" else _DEVICE_PIECE_NNZ
        step = max(1, budget * len(sizes) // max(1, int(holder.layout.lengths(rows).sum())))
        start = 0
        for first in range(0, len(sizes), step):
            group = sizes[first : first + step]
            stop = start + sum(group)
            yield Staged(self.matrix, holder, rows[start:stop], self._pieces), group
            start = stop

    def _pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # Without the guard, a new thread would open a context on the first GPU.
        with runtime.device_guard(self.device.index):
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
