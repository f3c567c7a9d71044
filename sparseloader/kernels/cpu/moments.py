"""Sums over the stored entries of rows or columns, in float64."""

from __future__ import annotations

import torch
from numba import njit
from torch import Tensor

from ..csr import Csr
from ..form import Form
from .compiler import claim, launch
from .intrinsics import Pointer, address, advance, on_stack
from .numbers import inlined
from .threads import threads_for
from .transform import RUN, transform

_GRAIN = 64


def moments(matrix: Csr, form: Form, axis: int, center: Tensor | None) -> Tensor:
    real, n_threads = torch.float64, threads_for(matrix.nbytes)
    source = (matrix.indptr, matrix.indices, matrix.data, *form.operands(real))
    arguments = (*source, matrix.n_rows, real if center is None else center)
    if axis:
        sums = matrix.indptr.new_empty(matrix.n_rows, 4, dtype=real)
        launch(_row_moments, n_threads, *arguments, sums)
        return sums.T
    # Each fixed part of the rows has sums of its own, so the result doesn't depend on timing.
    n_parts = max(1, min(n_threads, matrix.nnz // max(1, 4 * matrix.n_columns)))
    parts = matrix.indptr.new_zeros(n_parts, matrix.n_columns, 4, dtype=real)
    launch(_column_moments, n_parts, *arguments, parts, n_parts, matrix.n_columns)
    return parts.sum(0).T


@njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, fastmath={"reassoc"})
def _add_run(sums: Pointer, values: Pointer, count: int) -> None:
    total = squares = 0.0
    for k in range(count):
        total += values[k]
        squares += values[k] * values[k]
    sums[0] += total
    sums[1] += squares


@inlined
def _row_moments(
    work: Pointer, indptr: Pointer, indices: Pointer, data: Pointer,
    flags: int, row_factor: Pointer, column_factor: Pointer, row_scale: Pointer, affine: Pointer,
    n_rows: int, center: Pointer, out: Pointer,
) -> None:  # fmt: skip
    form, values = (flags, row_factor, column_factor, row_scale, affine), on_stack(row_factor, RUN)
    first, last = claim(work, n_rows, _GRAIN)
    while first < last:
        for row in range(first, last):
            sums, nonzero = advance(out, 4 * row), 0
            sums[0] = sums[1] = 0.0
            middle = center[row] if address(center) else 0.0
            for entry in range(indptr[row], indptr[row + 1], RUN):
                count = min(RUN, indptr[row + 1] - entry)
                transform(values, indices, data, entry, count, row, form)
                for k in range(count):
                    nonzero += values[k] != 0
                    values[k] -= middle
                _add_run(sums, values, count)
            sums[2], sums[3] = nonzero, indptr[row + 1] - indptr[row]
        first, last = claim(work, n_rows, _GRAIN)


@inlined
def _column_moments(
    work: Pointer, indptr: Pointer, indices: Pointer, data: Pointer,
    flags: int, row_factor: Pointer, column_factor: Pointer, row_scale: Pointer, affine: Pointer,
    n_rows: int, center: Pointer, out: Pointer, n_parts: int, n_columns: int,
) -> None:  # fmt: skip
    form, values = (flags, row_factor, column_factor, row_scale, affine), on_stack(row_factor, RUN)
    part, _ = claim(work, n_parts, 1)
    while part < n_parts:
        table = advance(out, 4 * part * n_columns)
        for row in range(part * n_rows // n_parts, (part + 1) * n_rows // n_parts):
            for entry in range(indptr[row], indptr[row + 1], RUN):
                count = min(RUN, indptr[row + 1] - entry)
                transform(values, indices, data, entry, count, row, form)
                for k in range(count):
                    column, y = indices[entry + k], values[k]
                    shifted = y - center[column] if address(center) else y
                    sums = advance(table, 4 * column)
                    sums[0] += shifted
                    sums[1] += shifted * shifted
                    sums[2] += 1.0 if y != 0 else 0.0
                    sums[3] += 1.0
        part, _ = claim(work, n_parts, 1)
