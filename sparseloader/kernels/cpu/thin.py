"""Binomial thinning, as kernels/thinning.py defines it.

A row is worked on a run of entries at a time. No step branches on a single draw, which would be
mispredicted:

1. All are hashed, and the counts of up to 4, which are most of them, are drawn. This is in vectors.
2. The others are found by a bit mask. A small one is compared with its line of the table at once.
3. Those of which anything is left are found by a mask too, and written out.

Threads write each row at the start of its room. The gaps between rows are closed afterwards.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import float64, int64, types, uint32, uint64
from numba.extending import intrinsic
from torch import Tensor

from ..csr import Csr
from ..draws import THIN, THIN_RATE
from ..thinning import (
    CERTAIN,
    INVERTED_MEAN,
    INVERTED_MOST,
    LOG_OF_TWO,
    LOG_SERIES,
    ROOT_HALF_BITS,
    TABULATED,
    Thinning,
)
from .compiler import claim, launch
from .draws import draw, row_key
from .intrinsics import Pointer, address, advance, in_range, on_stack, reinterpret, trailing_zeros
from .numbers import inlined
from .threads import threads_for
from .transform import prefetch_run

_GRAIN = 8
_RUN = 256
_LANES = 8
#: Marks an entry that is yet to be drawn.
_WAITING = 0xFFFF_FFFF
_TABLE = TABULATED * TABULATED
_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


def thin(matrix: Csr, rows: Tensor | None, how: Thinning, out: Csr) -> Csr:
    word, indptr = _UNSIGNED[matrix.data.itemsize], torch.empty_like(out.indptr)
    launch(
        _thin, threads_for(8 * out.nnz), matrix.indptr, matrix.indices, matrix.data.view(word),
        torch.int64 if rows is None else rows, out.n_rows, how.key, how.ids, how.low, how.high,
        torch.int64 if how.rates is None else how.rates, int(how.rest), torch.uint32,
        out.indptr, out.indices, out.data.view(word), indptr[1:],
    )  # fmt: skip
    indptr[0] = 0
    indptr.cumsum_(0)
    if out.nnz:
        arrays = [x for a in (out.indices, out.data) for x in (a.view(torch.uint8), a.itemsize)]
        launch(_close_gaps, 1, out.indptr, indptr, out.n_rows, *arrays)
    return replace(out, indptr=indptr)


@inlined
def _thin(
    work: Pointer, indptr: Pointer, indices: Pointer, data: Pointer, rows: Pointer, count: int,
    key: int, ids: Pointer, low: int, high: int, rates: Pointer, rest: int, words: Pointer,
    offsets: Pointer, out_indices: Pointer, out_data: Pointer, lengths: Pointer,
) -> None:  # fmt: skip
    """`words` is null, and only gives the type of the buffers."""
    above, tabulated = on_stack(words, _TABLE), -1
    uniform, drawn = on_stack(words, _RUN), on_stack(words, _RUN)
    first, last = claim(work, count, _GRAIN)
    while first < last:
        for slot in range(first, last):
            spread = int64(draw(row_key(key, ids[slot], THIN_RATE), 0)) >> 1
            rate = rates[slot] if address(rates) else low + ((high - low) * spread >> 31)
            is_rest, rate = (2 * rate > CERTAIN) != (rest != 0), min(rate, CERTAIN - rate)
            if rate != tabulated:
                _tabulate(above, rate)
                tabulated = rate
            own_key, length = row_key(key, ids[slot], THIN), offsets[slot + 1] - offsets[slot]
            start = indptr[rows[slot] if address(rows) else slot]
            # Shuffled rows start cold, so each run asks for its like of the next row.
            ahead = indptr[rows[min(slot + 1, count - 1)]] if address(rows) else start + length
            at = offsets[slot]
            for done in range(0, length, _RUN):
                size = min(_RUN, length - done)
                columns, counts = advance(indices, start + done), advance(data, start + done)
                prefetch_run(indices, ahead + done, ahead + done + size)
                prefetch_run(data, ahead + done, ahead + done + size)
                for k in range(size):
                    uniform[k] = draw(own_key, columns[k]) >> uint32(1)
                _draw_few(drawn, uniform, counts, size, above, is_rest)
                _draw_others(drawn, uniform, columns, counts, size, own_key, above, rate, is_rest)
                for block in range(0, size, 64):
                    left = ~in_range(advance(drawn, block), uint32(0), uint32(0))
                    while left:
                        k = block + trailing_zeros(left)
                        out_indices[at], out_data[at] = columns[k], drawn[k]
                        at, left = at + 1, left & left - uint64(1)
            lengths[slot] = at - offsets[slot]
        first, last = claim(work, count, _GRAIN)


@inlined
def _draw_few(
    drawn: Pointer, uniform: Pointer, counts: Pointer, size: int, above: Pointer, is_rest: bool
) -> None:
    """Draw the counts of up to 4, whose lines fit in registers."""
    two, three = advance(above, 2 * TABULATED), advance(above, 3 * TABULATED)
    four, zero = advance(above, 4 * TABULATED), uint32(0)
    a1, a2, a3, a4 = above[TABULATED], two[0], three[0], four[0]
    b2, b3, b4, c3, c4, d4 = two[1], three[1], four[1], three[2], four[2], four[3]
    for k in range(size):
        n, u = uint32(counts[k]), uniform[k]
        a = a4 if n > 3 else a3 if n > 2 else a2 if n > 1 else a1
        b = b4 if n > 3 else b3 if n > 2 else b2 if n > 1 else zero
        c = c4 if n > 3 else c3 if n > 2 else zero
        d = d4 if n > 3 else zero
        value = uint32(uint32(u < a) + uint32(u < b) + uint32(u < c) + uint32(u < d))
        value = uint32(n - value) if is_rest else value
        drawn[k] = uint32(_WAITING) if n > 4 else value


@inlined
def _draw_others(
    drawn: Pointer, uniform: Pointer, columns: Pointer, counts: Pointer, size: int, key: Any,
    above: Pointer, rate: int, is_rest: bool,
) -> None:  # fmt: skip
    for k in range(size, size + -size % 64):  # masks are of 64 entries
        drawn[k] = 0
    for block in range(0, size, 64):
        waiting = in_range(advance(drawn, block), uint32(_WAITING), uint32(_WAITING))
        while waiting:
            k = block + trailing_zeros(waiting)
            n = int64(counts[k])
            if n < TABULATED:
                value = _look_up(advance(above, n * TABULATED), uniform[k])
            else:
                value = _large(n, rate, row_key(int64(key), int64(columns[k]), THIN))
            drawn[k] = n - value if is_rest else value
            waiting &= waiting - uint64(1)


@inlined
def _close_gaps(
    work: Pointer, rooms: Pointer, indptr: Pointer, count: int,
    indices: Pointer, index_size: int, data: Pointer, value_size: int,
) -> None:  # fmt: skip
    for row in range(count):
        for array, size in ((indices, index_size), (data, value_size)):
            source, target = advance(array, rooms[row] * size), advance(array, indptr[row] * size)
            for k in range((indptr[row + 1] - indptr[row]) * size):
                target[k] = source[k]


@inlined
def _tabulate(above: Pointer, rate: int) -> None:
    for k in range(TABULATED):
        above[k] = 0
    for n in range(1, TABULATED):
        before, line = advance(above, (n - 1) * TABULATED), advance(above, n * TABULATED)
        line[0] = _between(before[0], uint32(1 << 31), rate)
        for k in range(1, TABULATED):
            line[k] = _between(before[k], before[k - 1], rate)


@inlined
def _between(lower: Any, upper: Any, rate: int) -> Any:
    step = uint64(uint32(upper - lower)) * uint64(uint32(rate)) + uint64(1 << 31)
    return uint32(lower + (step >> uint64(32)))


@inlined
def _look_up(line: Pointer, uniform: Any) -> int:
    drawn = _how_many_exceed(line, uniform)
    if drawn == _LANES:
        while uniform < line[drawn]:  # a line ends in zero
            drawn += 1
    return drawn


@intrinsic
def _how_many_exceed(typing: Any, numbers: Any, limit: Any) -> Any:
    """How many of the first `_LANES` uint32 `numbers` are above `limit`. All are under 2**31."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(args[1].type, _LANES)
        first = builder.insert_element(vector(ir.Undefined), args[1], args[1].type(0))
        limits = builder.shuffle_vector(first, first, vector(None))
        loaded = builder.load(builder.bitcast(args[0], vector.as_pointer()), align=4)
        bits = builder.bitcast(builder.icmp_signed(">", loaded, limits), ir.IntType(_LANES))
        return builder.ctpop(builder.zext(bits, ir.IntType(64)))

    return types.int64(numbers, types.uint32), emit


@inlined
def _large(count: int, rate: int, key: Any) -> int:
    n, p, counter, drawn = float64(count), rate / CERTAIN, 0, -1.0
    while drawn < 0:
        u, v = (draw(key, counter) + 0.5) / CERTAIN, (draw(key, counter + 1) + 0.5) / CERTAIN
        drawn = _invert(n, p, u) if n * p < INVERTED_MEAN else _reject(n, p, u - 0.5, v)
        counter += 2
    return int64(drawn)


# Each of the two attempts gives -1 if it must be made again.


@inlined
def _invert(n: float, p: float, u: float) -> float:
    chance, square, bits, odds, k = 1.0, 1 - p, int64(n), p / (1 - p), 0.0
    while bits:
        chance = chance * square if bits & 1 else chance
        square, bits = square * square, bits >> 1
    while u >= chance:
        if k >= min(n, INVERTED_MOST):
            return -1.0
        u, chance = u - chance, chance * (odds * (n - k) / (k + 1))
        k += 1
    return k


@inlined
def _reject(n: float, p: float, u: float, v: float) -> float:
    deviation = math.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * deviation
    a, edge = 0.0248 * b + 0.01 * p - 0.0873, 0.5 - abs(u)
    k = np.floor((2 * a / edge + b) * u + (n * p + 0.5))
    if k < 0 or k > n:
        return -1.0
    if edge >= 0.07 and v <= 0.92 - 4.2 / b:
        return k
    odds, mode = p / (1 - p), np.floor((n + 1) * p)
    height = _log(v * ((2.83 + 5.1 / b) * deviation) / (a / (edge * edge) + b))
    log_ratio = (
        (mode + 0.5) * _log((mode + 1) / (odds * (n - mode + 1)))
        + (n + 1) * _log((n - mode + 1) / (n - k + 1))
        + (k + 0.5) * _log(odds * (n - k + 1) / (k + 1))
        + (_stirling(mode) + _stirling(n - mode) - _stirling(k) - _stirling(n - k))
    )
    return k if height <= log_ratio else -1.0


@inlined
def _log(x: float) -> float:
    exponent = reinterpret(x, int64) - ROOT_HALF_BITS >> 52
    mantissa = reinterpret(reinterpret(x, int64) - (exponent << 52), float64)
    t, series = (mantissa - 1) / (mantissa + 1), 0.0
    for coefficient in LOG_SERIES:
        series = series * (t * t) + coefficient
    return exponent * LOG_OF_TWO + t * series


@inlined
def _stirling(k: float) -> float:
    x = 1 / (k + 1)
    return (1 / 12 - (1 / 360 - 1 / 1260 * (x * x)) * (x * x)) * x
