"""The form, applied to a run of one row's entries. Every CPU kernel reads values through this."""

from __future__ import annotations

from typing import Any

import torch

from ..csr import Csr
from ..form import BINARIZE, LOG1P, Operands
from .compiler import Argument
from .intrinsics import LINE, address, advance, affine_eight, item_size, like, prefetch
from .numbers import encode, inlined, log1p, read

#: Entries that a kernel transforms at a time, in a buffer on its stack.
RUN = 1024


def source_arguments(matrix: Csr, operands: Operands, real: torch.dtype) -> tuple[Argument, ...]:
    """The leading arguments of a kernel: ``indptr, indices, data, flags, r, c, s, affine``."""
    vectors = (operands.r, operands.c, operands.s, operands.affine)
    factors = (real if vector is None else vector for vector in vectors)
    return (matrix.indptr, matrix.indices, matrix.data, operands.flags, *factors)


@inlined
def _is_identity(form: Any) -> bool:
    flags, r, c, s, affine = form
    return flags | address(r) | address(c) | address(s) | address(affine) == 0


@inlined
def transform(
    values: Any, indices: Any, data: Any, first: int, count: int, row: int, form: Any
) -> None:
    """Write `count` entries of `row`, from offset `first`, to `values`.

    `form` is ``(flags, r, c, s, affine)``. Each stage is a loop of its own, so each vectorises.
    """
    flags, r, c, s, affine = form
    indices, data = advance(indices, first), advance(data, first)
    factor = r[row] if address(r) else like(values, 1)
    if flags & BINARIZE:
        for k in range(count):
            values[k] = factor
    else:
        for k in range(count):
            values[k] = like(values, read(data, k)) * factor
    if address(c):
        for k in range(count):
            values[k] *= c[indices[k]]
    if flags & LOG1P:
        for k in range(count):
            values[k] = log1p(values[k])
    if address(s):
        factor = s[row]
        for k in range(count):
            values[k] *= factor
    if address(affine):
        for k in range(0, count - 7, 8):
            affine_eight(advance(values, k), advance(indices, k), affine)
        for k in range(count & ~7, count):
            column = advance(affine, 4 * indices[k])
            y = values[k] * column[0] + column[1]
            y = column[2] if y < column[2] else y  # comparisons, so that NaN stays NaN
            values[k] = column[3] if y > column[3] else y


@inlined
def encode_run(
    cells: Any, values: Any, indices: Any, data: Any, first: int, count: int, row: int, form: Any
) -> None:
    """As `transform`, but into `cells` of an output type; `values` is scratch."""
    if _is_identity(form):  # straight to the output's type, so that large integers stay exact
        for k in range(count):
            cells[k] = encode(cells, read(data, first + k))
    else:
        transform(values, indices, data, first, count, row, form)
        for k in range(count):
            cells[k] = encode(cells, values[k])


@inlined
def prefetch_factors(form: Any, row: int) -> None:
    """Start loading what the form holds for `row`."""
    _, r, _, s, _ = form
    if address(r):
        prefetch(advance(r, row))
    if address(s):
        prefetch(advance(s, row))


@inlined
def prefetch_run(array: Any, first: int, last: int) -> None:
    """Start loading ``array[first:last]``."""
    for at in range(first, last, LINE // item_size(array)):
        prefetch(advance(array, at))
    prefetch(advance(array, last - 1))
