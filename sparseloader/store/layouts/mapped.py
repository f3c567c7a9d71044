"""A map of columns over a layout that kernels can't read as a part, such as a thinned one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import kernels
from ...kernels.csr import Csr, offsets_of
from ...kernels.form import Form
from ...kernels.memory import upload
from ...kernels.parts import Parts, map_type, table_of
from .column_map import ColumnMap
from .interface import Allocate, Layout, host_offsets
from .parts import Maps, PartRows
from .plain import Plain


class Mapped(Layout):
    """The rows of `base`, whose columns go through `columns` once they have been read."""

    def __init__(
        self, base: Layout, columns: ColumnMap, value_type: torch.dtype, maps: Maps | None = None
    ) -> None:
        self.base, self.columns, self.value_type = base, columns, value_type
        self.n_rows, self.n_columns, self.nbytes = base.n_rows, columns.n_columns, base.nbytes
        self.nnz = base.nnz + base.n_rows * columns.gain
        self.device, self.on_disk, self.is_spread = base.device, base.on_disk, base.is_spread
        self.exact_lengths = base.exact_lengths and not any(columns.effects)
        self._maps = maps or Maps([columns], [None], map_type(self.n_columns, base.n_columns))

    def __reduce__(self) -> tuple[Any, ...]:
        return Mapped, (self.base, self.columns, self.value_type)

    def _over(self, base: Layout) -> Mapped:
        return (
            self if base is self.base else Mapped(base, self.columns, self.value_type, self._maps)
        )

    @property
    def leaves(self) -> Sequence[Layout]:
        return self.base.leaves

    @property
    def loader_device(self) -> torch.device:
        return self.base.loader_device

    @property
    def offsets(self) -> np.ndarray:
        return host_offsets(self.lengths(np.arange(self.n_rows)))

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self.base.lengths(rows) + self.columns.gain

    def in_epoch(self, epoch: int) -> Mapped:
        return self._over(self.base.in_epoch(epoch))

    def take(self, rows: np.ndarray, allocate: Allocate | None = None) -> Mapped:
        return self._over(self.base.take(rows, allocate))

    def fetch(self, rows: np.ndarray, device: torch.device, allocate: Allocate | None) -> Mapped:
        return self._over(self.base.fetch(rows, device, allocate))

    def moved(self, move: Callable[[Tensor], Tensor]) -> Mapped:
        return self._over(self.base.moved(move))

    def read(self, rows: np.ndarray | slice, allocate: Allocate | None = None) -> Csr:
        csr = self.base.read(rows, allocate)
        lengths = np.diff(Plain(csr).offsets) + self.columns.gain
        return self._through_map(csr, lengths).read(slice(0, csr.n_rows), allocate)

    def read_at(self, index: Tensor, indptr: Tensor, nnz: int, allocate: Allocate | None) -> Csr:
        return self.read_through(Form(), index, indptr, nnz, allocate)[0]

    def read_through(
        self, form: Form, index: Tensor, indptr: Tensor, nnz: int, allocate: Allocate | None
    ) -> tuple[Csr, Form]:
        gain = self.columns.gain
        own = offsets_of((indptr.diff() - gain).clamp_(min=0)) if gain else indptr
        is_portable = kernels.backend_for(self.device).NAME == "portable"
        room = int(own[-1]) if gain and is_portable else nnz  # its `unpack` allows none to spare
        csr, form = self.base.read_through(form, index, own, room, allocate)
        every = torch.arange(len(index), device=self.device)
        unknown = np.zeros(len(index), np.int64)
        return self._through_map(csr, unknown).read_at(every, indptr, nnz, allocate), form

    def _through_map(self, csr: Csr, lengths: np.ndarray) -> PartRows:
        device, columns = csr.device, self.columns

        def send(host: Tensor) -> Tensor:
            return upload(host, device)

        runs = send(torch.tensor([[0, 0, 0, *self._maps.starts[0]]], device="cpu"))
        arrays = ([csr], runs, self._maps.sent(device, send), None)
        kind = (self.value_type, *columns.effects)
        parts = Parts(*arrays, csr.n_rows, self.n_columns, *kind, send(table_of([csr])))
        return PartRows(parts, self._maps, lengths, self.exact_lengths)
