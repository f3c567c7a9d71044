"""Rows that stay sparse: their entries end to end, transformed or as they are stored."""

from __future__ import annotations

import torch
from torch import Tensor

from ..csr import Csr
from ..form import Form
from ..interface import SparseRows
from .compiler import claim, launch, prepare, word
from .intrinsics import Pointer, address, advance, copy_bytes, on_stack, prefetch
from .numbers import inlined
from .threads import threads_for
from .transform import RUN, encode_run, prefetch_factors

#: The most rows that a thread claims at a time.
_GRAIN = 32
_CLAIMS_A_THREAD = 8


def sparse_rows(matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> SparseRows:
    fixed = (matrix.indptr, matrix.indices, matrix.data, *form.operands(real))
    kernel = prepare(_sparse_rows, *fixed, 0, 0, torch.int64, torch.int64, torch.int64, dtype)

    def run(rows: Tensor, offsets: Tensor, columns: Tensor, values: Tensor) -> None:
        count, n_threads = rows.numel(), threads_for(columns.nbytes + values.nbytes)
        grain = min(_GRAIN, 1 + count // (_CLAIMS_A_THREAD * n_threads))
        batch = (rows.data_ptr(), offsets.data_ptr(), columns.data_ptr(), values.data_ptr())
        kernel(n_threads, *map(word, fixed), count, grain, *batch)

    return run


def values(matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> Tensor:
    out = matrix.data.new_empty(matrix.nnz, dtype=dtype)
    batch = (matrix.n_rows, _GRAIN, torch.int64, matrix.indptr, torch.int64, out)
    launch(
        _sparse_rows,
        threads_for(out.nbytes),
        matrix.indptr,
        matrix.indices,
        matrix.data,
        *form.operands(real),
        *batch,
    )
    return out


@inlined
def _sparse_rows(
    work: Pointer, indptr: Pointer, indices: Pointer, data: Pointer,
    flags: int, row_factor: Pointer, column_factor: Pointer, row_scale: Pointer, affine: Pointer,
    count: int, grain: int, rows: Pointer, offsets: Pointer, columns: Pointer, values: Pointer,
) -> None:  # fmt: skip
    """A null `rows` stands for all rows in order, and a null `columns` isn't written."""
    form, scratch = (flags, row_factor, column_factor, row_scale, affine), on_stack(row_factor, RUN)
    first, last = claim(work, count, grain)
    while first < last:
        for slot in range(first, last if address(rows) else first):  # shuffled rows start cold
            prefetch(advance(indices, indptr[rows[slot]]))
            prefetch(advance(data, indptr[rows[slot]]))
            prefetch_factors(form, rows[slot])
        for slot in range(first, last):
            row = rows[slot] if address(rows) else slot
            start, end = indptr[row], indptr[row] + offsets[slot + 1] - offsets[slot]
            shift = offsets[slot] - offsets[0] - start
            for entry in range(start, end, RUN):
                length, out = min(RUN, end - entry), advance(values, shift + entry)
                encode_run(out, scratch, indices, data, entry, length, row, form)
            if address(columns):
                narrow, wide = advance(indices, start), advance(columns, shift + start)
                for k in range(end - start):
                    wide[k] = narrow[k]
        first, last = claim(work, count, grain)


def take(offsets: Tensor, array: Tensor, rows: Tensor, out_offsets: Tensor, out: Tensor) -> None:
    if out.numel():
        source, target = array.view(torch.uint8), out.view(torch.uint8)
        arguments = (offsets, source, array.itemsize, rows, len(rows), out_offsets, target)
        launch(_take, threads_for(out.nbytes), *arguments)


@inlined
def _take(
    work: Pointer, offsets: Pointer, source: Pointer, size: int,
    rows: Pointer, count: int, out_offsets: Pointer, target: Pointer,
) -> None:  # fmt: skip
    first, last = claim(work, count, _GRAIN)
    while first < last:
        for k in range(first, last):
            prefetch(advance(source, offsets[rows[k]] * size))
        for k in range(first, last):
            start, length = out_offsets[k], out_offsets[k + 1] - out_offsets[k]
            copy_bytes(
                advance(target, start * size),
                advance(source, offsets[rows[k]] * size),
                length * size,
            )
        first, last = claim(work, count, _GRAIN)
