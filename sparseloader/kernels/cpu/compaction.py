"""Collecting the non-zeros of a dense line, 64 cells at a time."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from .bit_fields import load, vector
from .intrinsics import advance
from .numbers import inlined

#: Cells looked at in one step. A line is padded with zeros to a multiple of it, and one more.
STEP = 64
_UNROLLED = 8

_I64 = ir.IntType(64)


@intrinsic
def _occupied(typing: Any, cells: Any) -> Any:
    """A bit for each of `STEP` cells, set where it isn't zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = vector(cells.dtype.bitwidth, STEP)
        found = builder.icmp_unsigned("!=", load(builder, args[0], kind), kind(None))
        return builder.bitcast(found, _I64)

    return types.uint64(cells), emit


@intrinsic
def _count_bits(typing: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def _lowest_bit(typing: Any, word: Any) -> Any:
    """The position of the lowest set bit, and 64 for zero."""
    return types.int64(types.uint64), lambda _, builder, __, args: builder.cttz(
        args[0], cgutils.false_bit
    )


@inlined
def compact(line: Any, indices: Any, data: Any, at: int, end: int, limit: int) -> None:
    """Move the non-zeros of `line`, which number ``end - at``, to `indices` and `data` from `at`.

    It leaves the line zero. The outputs from `end` up to `limit` may be overwritten: writing a
    fixed number of entries for each step is what keeps the branches predictable.
    """
    left = 0
    while at < end:
        cells = advance(line, left)
        marks = _occupied(cells)
        if marks:
            stop = at + _count_bits(marks)
            while at < stop and at + _UNROLLED <= limit:
                for k in range(_UNROLLED):
                    j = _lowest_bit(marks)
                    indices[at + k], data[at + k] = left + j, cells[j]
                    marks &= marks - uint64(1)
                at += _UNROLLED
            while at < stop:
                j = _lowest_bit(marks)
                indices[at], data[at] = left + j, cells[j]
                marks &= marks - uint64(1)
                at += 1
            at = stop
            for j in range(STEP):
                cells[j] = 0
        left += STEP
