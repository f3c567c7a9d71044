"""Choosing and reordering columns."""

from __future__ import annotations

import torch
from torch import Tensor

from ..csr import Csr, index_type, narrow, offsets_of, signed, widen
from .entries import rows_of_entries, runs


def select_columns(matrix: Csr, columns: Tensor) -> Csr:
    starts, targets = column_targets(columns, matrix.n_columns)
    old = widen(matrix.indices, torch.int64)
    copies = starts[old + 1] - starts[old]
    offsets = offsets_of(copies)
    nnz = int(offsets[-1])
    entry = torch.repeat_interleave(copies, output_size=nnz)
    new = targets[runs(starts[old], offsets, nnz)]
    order = torch.argsort(rows_of_entries(matrix)[entry] * len(columns) + new)
    indices = narrow(new[order], index_type(len(columns)))
    data = signed(matrix.data)[entry[order]].view(matrix.data.dtype)
    return Csr(offsets[matrix.indptr], indices, data, len(columns))


def column_targets(columns: Tensor, n_columns: int) -> tuple[Tensor, Tensor]:
    """A selection inverted: old column `j` goes to ``targets[starts[j]:starts[j + 1]]``."""
    chosen, targets = torch.sort(columns, stable=True)
    return torch.searchsorted(chosen, torch.arange(n_columns + 1, device=columns.device)), targets
