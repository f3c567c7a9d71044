"""The packed layout: about a byte for each non-zero of a count matrix. See docs/packed.md."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ... import kernels
from ...kernels.csr import Csr
from ...kernels.form import Form
from ...kernels.interface import Gather
from ...kernels.memory import upload
from ...kernels.packed import PackedRows
from .interface import Allocate, Layout, host_offsets, take_ragged


class Packed(Layout):
    """Bit-packed rows, each decoded on its own and on the device.

    `on_host` holds copies of `indptr` and `word_offsets`, and is needed off the CPU.
    """

    ARRAYS = ("indptr", "word_offsets", "words", "columns")
    is_packed = True

    def __init__(self, packed: PackedRows, on_host: tuple[Tensor, Tensor] | None = None) -> None:
        self.packed, self.device, self.value_type = packed, packed.device, packed.value_type
        self._on_host = on_host or (packed.indptr, packed.word_offsets)
        self.n_rows, self.n_columns = packed.n_rows, packed.n_columns
        self.nnz = int(self.offsets[-1])
        self.nbytes = sum(array.nbytes for array in self.arrays().values())

    def arrays(self) -> dict[str, Tensor]:
        return {name: getattr(self.packed, name) for name in self.ARRAYS}

    # Neither array is kept: torch moves a tensor's memory when it shares it with another process.
    @property
    def offsets(self) -> np.ndarray:
        return self._on_host[0].numpy()

    @property
    def word_offsets(self) -> np.ndarray:
        """Where each row starts in `words`, on the host."""
        return self._on_host[1].numpy()

    @property
    def renumbering(self) -> Tensor | None:
        return self.packed.columns if self.packed.is_renumbered else None

    def take(self, rows: np.ndarray, allocate: Allocate | None = None) -> Packed:
        packed, starts = self.packed, self.word_offsets
        offsets = host_offsets(self.lengths(rows))
        word_offsets = host_offsets(starts[rows + 1] - starts[rows])
        new_offsets, (words,) = take_ragged(
            packed.word_offsets, (packed.words,), rows, word_offsets, allocate
        )
        indptr = upload(offsets, self.device)
        taken = replace(packed, indptr=indptr, word_offsets=new_offsets, words=words)
        return Packed(taken, self._host_copies(taken, offsets, word_offsets))

    def read(self, rows: np.ndarray | slice, allocate: Allocate | None = None) -> Csr:
        if isinstance(rows, slice):
            rows = np.arange(rows.start, rows.stop, dtype=np.int64)
        offsets = host_offsets(self.lengths(rows))
        index, indptr = (upload(np.ascontiguousarray(a), self.device) for a in (rows, offsets))
        return self.read_at(index, indptr, int(offsets[-1]), allocate)

    def read_at(self, index: Tensor, indptr: Tensor, nnz: int, allocate: Allocate | None) -> Csr:
        out = self._new_rows(indptr, nnz, allocate)
        kernels.backend_for(self.device).unpack(self.packed, index, out)
        return out

    def gather(self, form: Form, dtype: torch.dtype, real: torch.dtype) -> Gather | None:
        """A gather that decodes as it goes, where the back end has one. It spares the sort."""
        gather = kernels.backend_for(self.device).gather_packed
        return None if gather is None else gather(self.packed, form, dtype, real)

    def moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        indptr, word_offsets, words, columns = map(move, self.arrays().values())
        packed = PackedRows(indptr, word_offsets, words, columns, self.n_columns, self.value_type)
        return type(self)(packed, self._host_copies(packed, self.offsets, self.word_offsets))

    @staticmethod
    def _host_copies(
        packed: PackedRows, offsets: np.ndarray, word_offsets: np.ndarray
    ) -> tuple[Tensor, Tensor] | None:
        if packed.device.type == "cpu":
            return None
        return torch.from_numpy(offsets.copy()), torch.from_numpy(word_offsets.copy())
