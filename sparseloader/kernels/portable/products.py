"""Products through torch's sparse tensors, which on a GPU means cuSPARSE."""

from __future__ import annotations

import torch
from torch import Tensor

from ..csr import Csr, csr_tensor, widen
from .entries import rows_of_entries

_DENSE_CELLS = 1 << 24
# Some of cuSPARSE's kernels fault on an array that doesn't start at a multiple of this, which ends
# the process's use of the GPU. torch doesn't check, and a block of rows may start anywhere.
_ALIGNMENT = 16


def matmul(matrix: Csr, dense: Tensor, out: Tensor) -> None:
    columns, data = _aligned(widen(matrix.indices, torch.int32)), _aligned(matrix.data)
    shape = (matrix.n_rows, matrix.n_columns)
    _add_product(csr_tensor(matrix.indptr.int(), columns, data, shape), dense, out)


def matmul_transposed(matrix: Csr, dense: Tensor, out: Tensor) -> None:
    _add_product(_transposed(matrix), dense, out)


def gram(matrix: Csr, out: Tensor) -> None:
    rows, columns = rows_of_entries(matrix), widen(matrix.indices, torch.int64)
    transposed, step = _transposed(matrix), max(1, _DENSE_CELLS // matrix.n_rows)
    for left in range(0, matrix.n_columns, step):
        width = min(step, matrix.n_columns - left)
        dense = out.new_zeros(matrix.n_rows, width + 2)  # other columns land in the two margins
        dense[rows, (columns - left + 1).clamp_(0, width + 1)] = matrix.data
        out[:, left : left + width] += transposed @ _aligned(dense[:, 1:-1])


def _add_product(sparse: Tensor, dense: Tensor, out: Tensor) -> None:
    total = _aligned(out).addmm_(sparse, _aligned(dense))
    if total is not out:
        out.copy_(total)


def _aligned(array: Tensor) -> Tensor:
    return array.clone() if array.data_ptr() % _ALIGNMENT else array


def _transposed(matrix: Csr) -> Tensor:
    columns, order = torch.sort(widen(matrix.indices, torch.int32), stable=True)
    edges = torch.arange(matrix.n_columns + 1, dtype=torch.int32, device=matrix.device)
    rows = rows_of_entries(matrix)[order].int()
    indptr, shape = torch.searchsorted(columns, edges).int(), (matrix.n_columns, matrix.n_rows)
    return csr_tensor(indptr, rows, matrix.data[order], shape)
