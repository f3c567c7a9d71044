"""Kernels over a whole block of rows: values, sums, chosen columns and products.

Products go through torch's sparse tensors, which on a GPU means cuSPARSE.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..csr import Csr, accumulator_type, csr_tensor, index_type, narrow, offsets_of, signed, widen
from ..form import Form
from .rows import in_working_type, runs, transform

_DENSE_CELLS = 1 << 24
# Some of cuSPARSE's kernels fault on an array that doesn't start at a multiple of this, which ends
# the process's use of the GPU. torch doesn't check, and a block of rows may start anywhere.
_ALIGNMENT = 16


def values(matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> Tensor:
    if form.is_identity:
        return matrix.data.clone() if dtype == matrix.data.dtype else widen(matrix.data, dtype)
    form, real = in_working_type(form, real, matrix.device)
    row, column = rows_of_entries(matrix), widen(matrix.indices, torch.int64)
    return transform(matrix.data, matrix.data.dtype, row, column, form, dtype, real)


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


def rows_of_entries(matrix: Csr) -> Tensor:
    """The row number of every stored entry."""
    return torch.repeat_interleave(matrix.indptr.diff(), output_size=matrix.nnz)
