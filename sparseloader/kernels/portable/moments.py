"""Sums over the stored entries of rows or columns."""

from __future__ import annotations

import torch
from torch import Tensor

from ..csr import Csr, accumulator_type, widen
from ..form import Form
from .entries import rows_of_entries
from .values import values


def moments(matrix: Csr, form: Form, axis: int, center: Tensor | None) -> Tensor:
    real = accumulator_type(matrix.device)
    y = values(matrix, form, real, real)
    group = rows_of_entries(matrix) if axis else widen(matrix.indices, torch.int64)
    shifted = y if center is None else y - center[group]
    sums = y.new_zeros(4, matrix.n_rows if axis else matrix.n_columns)
    terms = (shifted, shifted * shifted, (y != 0).to(real), torch.ones_like(y))
    for total, term in zip(sums, terms, strict=True):
        total.index_add_(0, group, term)
    return sums
