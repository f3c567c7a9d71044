"""Addressing and transforming stored entries, for the other portable kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from ..csr import Csr, widen
from ..form import Form


def rows_of_entries(matrix: Csr) -> Tensor:
    """The row number of every stored entry."""
    return torch.repeat_interleave(matrix.indptr.diff(), output_size=matrix.nnz)


def runs(starts: Tensor, offsets: Tensor, total: int) -> Tensor:
    """The ranges that begin at `starts` and are ``offsets.diff()`` long, end to end."""
    shifts = torch.repeat_interleave(starts - offsets[:-1], offsets.diff(), output_size=total)
    return shifts + torch.arange(total, device=starts.device)


def transform(
    x: Tensor,
    stored: torch.dtype,
    row: Tensor,
    column: Tensor,
    form: Form,
    dtype: torch.dtype,
    real: torch.dtype,
) -> Tensor:
    if form.is_identity:
        return widen(x, dtype, stored)
    y = torch.ones_like(x, dtype=real) if form.binarize else widen(x, real, stored)
    if form.row_factor is not None:
        y = y * form.row_factor[row]
    if form.column_factor is not None:
        y = y * form.column_factor[column]
    if form.log1p:
        y = torch.log1p(y)
    if form.row_scale is not None:
        y = y * form.row_scale[row]
    if form.column_scale is not None:
        y = y * form.column_scale[column]
    if form.shift is not None:
        y = y + form.shift[column]
    if form.low is not None and form.high is not None:
        y = y.clamp(form.low[column], form.high[column])
    return y.to(dtype)
