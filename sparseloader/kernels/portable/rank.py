"""Each row's largest values, by two stable sorts. No step waits for the device."""

from __future__ import annotations

import torch
from torch import Tensor

from ..csr import Csr, widen
from .entries import rows_of_entries


def rank(matrix: Csr, columns: Tensor, values: Tensor, mask: Tensor) -> None:
    """Write each row's non-zeros, largest first, ties by column and NaN last, as far as they fit.

    `matrix.data` is float32 or float64, and may hold zeros. The outputs are `[rows, width]`:
    `columns` int64, `values` of the data's type, and `mask` bool. The rest of a row is zeros.
    """
    if not matrix.nnz:
        for out in (columns, values, mask):
            out.zero_()
        return
    data, indptr = matrix.data, matrix.indptr
    is_nan = data.isnan()
    order = data.masked_fill(is_nan, 0).argsort(descending=True, stable=True)
    group = 3 * rows_of_entries(matrix) + is_nan + 2 * (data == 0)  # numbers, NaNs, zeros
    order = order[group[order].argsort(stable=True)]

    places = indptr[:-1, None] + torch.arange(mask.shape[1], device=data.device)
    entries = order[places.clamp(max=matrix.nnz - 1)]
    values.copy_(data[entries])
    torch.logical_and(places < indptr[1:, None], values != 0, out=mask)
    torch.mul(widen(matrix.indices, torch.int32)[entries], mask, out=columns)
    values.masked_fill_(~mask, 0)
