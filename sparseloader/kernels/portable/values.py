"""The transformed value of every stored entry."""

from __future__ import annotations

import torch
from torch import Tensor

from ..csr import Csr, widen
from ..form import Form
from .entries import rows_of_entries, transform


def values(matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> Tensor:
    if form.is_identity:
        return matrix.data.clone() if dtype == matrix.data.dtype else widen(matrix.data, dtype)
    form = form.moved(lambda vector: vector.to(real))
    row, column = rows_of_entries(matrix), widen(matrix.indices, torch.int64)
    return transform(matrix.data, matrix.data.dtype, row, column, form, dtype, real)
