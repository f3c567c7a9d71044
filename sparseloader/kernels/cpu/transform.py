"""The form, applied to a run of one row's entries. Every CPU kernel reads values through this."""

from __future__ import annotations

from typing import TypeAlias

from ..form import BINARIZE, LOG1P
from .intrinsics import LINE, Pointer, address, advance, affine_eight, item_size, like, prefetch
from .numbers import encode, inlined, log1p, read

#: Entries that a kernel transforms at a time, in a buffer on its stack.
RUN = 1024
#: A form inside a kernel: flags, row_factor, column_factor, row_scale and affine.
FormArguments: TypeAlias = tuple[int, Pointer, Pointer, Pointer, Pointer]


@inlined
def _is_identity(form: FormArguments) -> bool:
    flags, row_factor, column_factor, row_scale, affine = form
    return (
        flags | address(row_factor) | address(column_factor) | address(row_scale) | address(affine)
        == 0
    )


@inlined
def transform(
    values: Pointer, indices: Pointer, data: Pointer, first: int, count: int, row: int,
    form: FormArguments,
) -> None:  # fmt: skip
    """Write `count` entries of `row`, from offset `first`, to `values`.

    Each stage is a loop of its own, so each vectorises.
    """
    flags, row_factor, column_factor, row_scale, affine = form
    indices, data = advance(indices, first), advance(data, first)
    factor = row_factor[row] if address(row_factor) else like(values, 1)
    if flags & BINARIZE:
        for k in range(count):
            values[k] = factor
    else:
        for k in range(count):
            values[k] = like(values, read(data, k)) * factor
    if address(column_factor):
        for k in range(count):
            values[k] *= column_factor[indices[k]]
    if flags & LOG1P:
        for k in range(count):
            values[k] = log1p(values[k])
    if address(row_scale):
        factor = row_scale[row]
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
    cells: Pointer, values: Pointer, indices: Pointer, data: Pointer, first: int, count: int,
    row: int, form: FormArguments,
) -> None:  # fmt: skip
    """As `transform`, but into `cells` of an output type; `values` is scratch."""
    if _is_identity(form):  # straight to the output's type, so that large integers stay exact
        for k in range(count):
            cells[k] = encode(cells, read(data, first + k))
    else:
        transform(values, indices, data, first, count, row, form)
        for k in range(count):
            cells[k] = encode(cells, values[k])


@inlined
def prefetch_factors(form: FormArguments, row: int) -> None:
    """Start loading what the form holds for `row`."""
    _, row_factor, _, row_scale, _ = form
    if address(row_factor):
        prefetch(advance(row_factor, row))
    if address(row_scale):
        prefetch(advance(row_scale, row))


@inlined
def prefetch_run(array: Pointer, first: int, last: int) -> None:
    """Start loading ``array[first:last]``."""
    for at in range(first, last, LINE // item_size(array)):
        prefetch(advance(array, at))
    prefetch(advance(array, last - 1))
