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
    if form.r is not None:
        y = y * form.r[row]
    if form.c is not None:
        y = y * form.c[column]
    if form.log1p:
        y = torch.log1p(y)
    if form.s is not None:
        y = y * form.s[row]
    if form.a is not None:
        y = y * form.a[column]
    if form.b is not None:
        y = y + form.b[column]
    if form.lo is not None and form.hi is not None:
        y = y.clamp(form.lo[column], form.hi[column])
    return y.to(dtype)
