"""Products of a matrix, a block of rows at a time, with no checks and no autograd.

A view is a sparse matrix plus one fill value a column, ``Y = S + 1 fill'``, so that

    Y W = S W + 1 (fill' W)        Y' D = S' D + fill (1' D)

The two terms can be large and cancel, so with a fill they are worked out in float64. A matrix
that is dense enough is gathered instead, fill and all, and multiplied by the dense library.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..kernels.csr import Csr, accumulator_type
from ..kernels.memory import Recycler, empty
from ..store.matrix import BLOCK_NNZ, Matrix
from ..store.views import algebra

#: The density from which dense blocks win, estimated from operation counts. Other devices may
#: have no sparse tensors at all.
DENSE_FROM = {"cpu": 0.4, "cuda": 0.03}
#: The most cells in a dense temporary.
BLOCK_CELLS = 1 << 23
_GRAM_NNZ = 1 << 18  # the kernel jumps between rows, so a block should stay in the cache
_LINE = 64
_PAGE_FRACTION = 16 * _LINE


def times(matrix: Matrix, dense: Tensor, dtype: torch.dtype) -> Tensor:
    """``matrix @ dense``: `[columns, k]` to `[rows, k]` of `dtype`."""
    real, k = _working_type(matrix, dtype), dense.shape[1]
    out = empty((matrix.shape[0], k), dtype, matrix.device)
    if not out.numel() or not dense.numel():
        return out.zero_()
    if is_dense(matrix):
        dense = dense.to(real)
        for span, rows in dense_blocks(matrix, real, width=k):
            out[span] = rows @ dense
        return out
    dense = _padded(dense, real)
    start = dense.new_zeros(()) if matrix.fill is None else matrix.fill @ dense
    for span, csr in _sparse_blocks(matrix, real, width=k):
        part = start.expand(csr.n_rows, dense.shape[1]).clone(memory_format=torch.contiguous_format)
        if csr.nnz:
            matrix.backend.matmul(csr, dense, part)
        out[span] = part[:, :k]
    return out


def transposed_times(matrix: Matrix, dense: Tensor, dtype: torch.dtype) -> Tensor:
    """``matrix.T @ dense``: `[rows, k]` to `[columns, k]` of `dtype`."""
    real, n_columns, k = _working_type(matrix, dtype), matrix.shape[1], dense.shape[1]
    if not n_columns or not dense.numel():
        return dense.new_zeros(n_columns, k, dtype=dtype)
    if is_dense(matrix):
        out = dense.new_zeros(n_columns, k, dtype=real)
        for span, rows in dense_blocks(matrix, real, width=k):
            out.addmm_(rows.T, dense[span].to(real))
        return out.to(dtype)
    out = _zero_rows(n_columns, k, real, matrix.device)
    for span, csr in _sparse_blocks(matrix, real, width=k):
        if csr.nnz:
            matrix.backend.matmul_transposed(csr, _padded(dense[span], real), out)
    out = out[:, :k]
    if matrix.fill is not None:
        out.addr_(matrix.fill, dense.sum(0, dtype=real))
    return out.to(dtype).contiguous()


def gram(matrix: Matrix, rows: np.ndarray | None) -> Tensor:
    """``Y' Y`` over these rows, in the widest float type."""
    real, n_columns = accumulator_type(matrix.device), matrix.shape[1]
    out = empty((n_columns, n_columns), real, matrix.device).zero_()
    if is_dense(matrix) or matrix.fill is not None:
        for _, block in dense_blocks(matrix, real, rows):
            out.addmm_(block.T, block)
        return out
    for _, csr in _sparse_blocks(matrix, real, rows, max_nnz=_GRAM_NNZ):
        if csr.nnz:
            matrix.backend.gram(csr, out)
    return out.triu_().add_(out.triu(1).T)


def gram_times(matrix: Matrix, rows: np.ndarray | None, dense: Tensor) -> Tensor:
    """``Y' Y dense`` over these rows, in one pass and in the type of `dense`."""
    real, (n_columns, k) = dense.dtype, dense.shape
    if is_dense(matrix) or matrix.fill is not None:
        out = dense.new_zeros(n_columns, k)
        for _, block in dense_blocks(matrix, real, rows, width=k):
            out.addmm_(block.T, block @ dense)
        return out
    dense, out = _padded(dense, real), _zero_rows(n_columns, k, real, matrix.device)
    for _, csr in _sparse_blocks(matrix, real, rows, width=k):
        if csr.nnz:
            scores = _zero_rows(csr.n_rows, k, real, matrix.device)
            matrix.backend.matmul(csr, dense, scores)
            matrix.backend.matmul_transposed(csr, scores, out)
    return out[:, :k].contiguous()


def shifted(matrix: Matrix, shift: Tensor) -> Matrix:
    """The matrix plus one value a column."""
    return matrix.with_form(algebra.add(matrix.form, shift))


def sparse_part(matrix: Matrix) -> Matrix:
    """The matrix less its fill, in which zeros are zeros."""
    return matrix if matrix.fill is None else shifted(matrix, -matrix.fill)


def is_dense(matrix: Matrix) -> bool:
    n_rows, n_columns = matrix.shape
    return matrix.layout.nnz >= DENSE_FROM.get(matrix.device.type, 0) * n_rows * n_columns


def dense_blocks(
    matrix: Matrix, dtype: torch.dtype, rows: np.ndarray | None = None, width: int = 1
) -> Iterator[tuple[slice, Tensor]]:
    """Gathered rows and their place, few enough at a time for a result `width` wide as well."""
    n_columns, memory = matrix.shape[1], Recycler(matrix.device)
    for span in matrix.spans(rows, max_rows=max(1, BLOCK_CELLS // max(n_columns, width))):
        out = memory.empty((span.stop - span.start, n_columns), dtype)
        matrix.write_dense(np.arange(span.start, span.stop) if rows is None else rows[span], out)
        yield span, out


def _sparse_blocks(
    matrix: Matrix,
    dtype: torch.dtype,
    rows: np.ndarray | None = None,
    width: int = 1,
    max_nnz: int = BLOCK_NNZ,
) -> Iterator[tuple[slice, Csr]]:
    """Blocks of the sparse part with values of `dtype`, and their place."""
    matrix = sparse_part(matrix)
    ready = matrix.form.is_identity and matrix.layout.value_type == dtype
    for block in matrix.blocks(rows, max_nnz=max_nnz, max_rows=max(1, BLOCK_CELLS // (width + 16))):
        csr = block.csr if ready else replace(block.csr, data=matrix.values(block, dtype))
        yield block.span, csr


def _working_type(matrix: Matrix, dtype: torch.dtype) -> torch.dtype:
    cancels = matrix.fill is not None and not is_dense(matrix)
    needs = (dtype, matrix.value_type, matrix.real_type(torch.float32))
    return accumulator_type(matrix.device) if cancels or torch.float64 in needs else torch.float32


def _padded_width(k: int, dtype: torch.dtype, device: torch.device) -> int:
    """On the CPU, whole cache lines, but no stride that crowds all rows into a few cache sets."""
    if device.type != "cpu" or k == 1:
        return k
    n_bytes = -(-k * dtype.itemsize // _LINE) * _LINE
    return (n_bytes + _LINE * (n_bytes % _PAGE_FRACTION == 0)) // dtype.itemsize


def _zero_rows(count: int, k: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return empty((count, _padded_width(k, dtype, device)), dtype, device).zero_()


def _padded(dense: Tensor, dtype: torch.dtype) -> Tensor:
    """`dense` as the kernels want it. That is `dense` itself for a usual weight matrix."""
    count, k = dense.shape
    width = _padded_width(k, dtype, dense.device)
    # Autograd may hand over a tensor whose sign is only a flag, or zeros that have no memory.
    address = dense.data_ptr()
    exists = address != dense.storage_offset() * dense.itemsize and not dense.is_neg()
    in_memory = exists and dense.is_contiguous() and address % _LINE == 0
    if width == k and dense.dtype == dtype and in_memory:
        return dense
    padded = empty((count, width), dtype, dense.device)
    padded[:, :k], padded[:, k:] = dense, 0
    return padded
