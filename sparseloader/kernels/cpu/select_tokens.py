"""Binning one row's entries, and selecting among them, as kernels/tokens.py defines it."""

from __future__ import annotations

from typing import Any

from numba import int32, int64, uint32, uint64

from ..draws import BIN, SELECT, TIES
from ..tokens import LEFT, RANDOM, RIGHT, TOP, WEIGHT_SCALE, WEIGHTED
from .argsort import argsort, find
from .draws import draw, row_key
from .intrinsics import Pointer, advance, item_size, like
from .numbers import inlined


@inlined
def select_tokens(
    work: Pointer, values: Pointer, bits: Pointer, columns: Pointer, order: Pointer, keys: Pointer,
    room: int, count: int, most: int, select: int, random_ties: int, bins: int, bin_rule: int,
    key: int, row: int,
) -> None:  # fmt: skip
    """Bin the `count` entries in place, and put the places of those selected in `order`.

    `bits` is `values` as integers. `order` and `keys` have room as for `argsort`, and `count` is
    not 0. Entries may be moved, each with its column.
    """
    if bins:
        _argsort_values(order, keys, bits, count, room)
        _bin(values, columns, order, count, room, bins, bin_rule, row_key(key, row, BIN))
    if select == TOP:
        if random_ties:  # shuffle, and then sort stably
            _draw_keys(keys, columns, count, row_key(key, row, TIES))
            argsort(order, keys, count, room)
            _permute(bits, order, keys, count)
            _permute(columns, order, advance(order, room), count)
        _argsort_values(order, keys, bits, count, room)
    elif select == WEIGHTED:
        _weighted(order, keys, values, count, room, most, row_key(key, row, SELECT))
    elif select == RANDOM and count > most:
        _draw_keys(keys, columns, count, row_key(key, row, SELECT))
        find(order, keys, count, like(keys, -(2**31)), _cut(keys, count, most))
    else:
        for k in range(min(count, most)):
            order[k] = k


@inlined
def _argsort_values(order: Pointer, keys: Pointer, bits: Pointer, count: int, room: int) -> None:
    """Largest first. A float's bits become a key that falls as the value rises."""
    top = like(keys, uint64(-1) >> uint64(65 - 8 * item_size(keys)))
    infinity = like(keys, 0xFF << 23 if item_size(keys) == 4 else 0x7FF << 52)
    for k in range(count):
        size = like(keys, bits[k] & top)
        keys[k] = top if size > infinity else size if bits[k] < 0 else like(keys, -size)
    argsort(order, keys, count, room)


@inlined
def _draw_keys(keys: Pointer, columns: Pointer, count: int, key: Any) -> None:
    for k in range(count):
        keys[k] = like(keys, int64(draw(key, columns[k])) - 2**31)


@inlined
def _permute(array: Pointer, order: Pointer, scratch: Pointer, count: int) -> None:
    for k in range(count):
        scratch[k] = array[order[k]]
    for k in range(count):
        array[k] = scratch[k]


@inlined
def _cut(keys: Pointer, count: int, wanted: int) -> Any:
    """A limit that exactly `wanted` of the drawn keys don't exceed. They are distinct and uniform,
    so interpolation finds one in about five counts."""
    low, high, at_low, at_high = -(2**31) - 1, 2**31 - 1, 0, count
    while True:
        step = int64((high - low) * (wanted - at_low + 0.5) / (at_high - at_low + 1))
        guess, found = like(keys, min(max(low + step, low + 1), high - 1)), like(keys, 0)
        for k in range(count):
            found = like(keys, found + (keys[k] <= guess))
        if found == wanted:
            return guess
        if found < wanted:
            low, at_low = int64(guess), int64(found)
        else:
            high, at_high = int64(guess), int64(found)


@inlined
def _bin(
    values: Pointer, columns: Pointer, order: Pointer, count: int, room: int,
    bins: int, rule: int, key: Any,
) -> None:  # fmt: skip
    """Go through each run of equal values, largest first, and note its R and L at its entries."""
    limits, gaps = advance(order, room), bins - 2
    start, left, right = 0, gaps + 1, gaps + 1
    while start < count:
        stop = _end_of_run(values, order, start, count)
        while left and (left - 1) * (count - 1) >= (count - stop) * gaps:
            left -= 1
        while (right - 1) * (count - 1) > (count - start - 1) * gaps:
            right -= 1
        both = uint32(left | right << 16)
        for k in range(start, stop):
            limits[order[k]] = both
        start = stop
    for k in range(count):
        below, at_most = uint32(limits[k] & 0xFFFF), uint32(limits[k] >> 16)
        offset = uint32(uint64(draw(key, columns[k])) * uint32(at_most - below) >> uint64(32))
        between = min(uint32(below + offset + 1), at_most)
        number = uint32(below + 1) if rule == LEFT else at_most if rule == RIGHT else between
        values[k] = like(values, int32(number))


@inlined
def _end_of_run(values: Pointer, order: Pointer, start: int, count: int) -> int:
    """Where sorted values stop being equal to the one at `start`, by doubling steps."""
    value, step = values[order[start]], 1
    if value != value:  # NaNs come last
        return count
    while start + step < count and values[order[start + step]] == value:
        start, step = start + step, 2 * step
    while step > 1:
        step >>= 1
        if start + step < count and values[order[start + step]] == value:
            start += step
    return start + 1


@inlined
def _weighted(
    order: Pointer, sums: Pointer, values: Pointer, count: int, room: int, most: int, key: Any
) -> None:
    """All draws take each step of the binary search together, so none waits for its own loads."""
    targets, largest, total = advance(sums, room), values[0], uint64(0)
    for k in range(count):
        largest = max(largest, values[k])
    for k in range(count):
        sums[k] = int32(values[k] / largest * WEIGHT_SCALE)
    for k in range(count):
        total += uint64(sums[k])
        sums[k] = total
    for k in range(most):
        drawn, half = uint64(draw(key, k)), uint64(32)
        order[k], targets[k] = 0, drawn * (total >> half) + (drawn * uint32(total) >> half)
    span = count
    while span > 1:
        step = span >> 1
        for k in range(most):
            order[k] += step * (sums[order[k] + step - 1] <= targets[k])
        span -= step
