"""A stable argsort of one row's keys, by a sorting network.

Most counts are ones, and most of the others twos, so such ties for last place are first peeled
off: they are in order already.

For the rest, a 32-bit item holds the entry's place, and above that as many of the key's leading
bits as fit, so that sorting the items keeps ties in column order. The few keys that differ only
in the bits left out are then put right by insertion.
"""

from __future__ import annotations

from numba import int64, njit, uint32, uint64

from .intrinsics import Pointer, advance, in_range, like, trailing_zeros
from .numbers import inlined
from .sorting_network import LANES, sort_vectors

#: Peeling a key takes two passes over the row, which pays if one in this many entries has it.
_PEELED_SHARE = 16
#: Keys that `in_range` reads at a time. Arrays have room for a power of two, and at least this.
WORD = 64
#: Insertion gives way to a Shell sort after this many moves for each entry.
_MOVES = 8


@inlined
def find(places: Pointer, keys: Pointer, count: int, low: int, high: int) -> None:
    """List the places of the keys from `low` to `high`."""
    found = 0
    for start in range(0, count, WORD):
        hits = in_range(advance(keys, start), low, high)
        hits &= uint64(-1) >> uint64(max(start + WORD - count, 0))
        while hits:
            places[found] = start + trailing_zeros(hits)
            found, hits = found + 1, hits & hits - uint64(1)


@inlined
def _peel(order: Pointer, keys: Pointer, count: int, least: int, most: int) -> tuple[int, int]:
    """Fill `order` from its end, for as long as many entries tie for last place.

    Returns how many entries are left, and their greatest key.
    """
    left = count
    while left > LANES:
        ties, runner_up = like(keys, 0), least
        for k in range(count):
            ties = like(keys, ties + (keys[k] == most))
            runner_up = max(runner_up, keys[k] if keys[k] < most else least)
        if ties * _PEELED_SHARE < count:
            break
        left -= ties
        find(advance(order, left), keys, count, most, most)
        most = runner_up
    return left, most


@inlined
def _bit_length(number: int) -> int:
    length = 0
    while length < 64 and uint64(number) >> uint64(length):
        length += 1
    return length


@inlined
def _insert(keys: Pointer, order: Pointer, at: int, gap: int) -> int:
    """Move entry `at` down, `gap` places at a time, to where it belongs. Returns the moves."""
    key, place, to = keys[at], order[at], at
    while to >= gap and (keys[to - gap], order[to - gap]) > (key, place):
        keys[to], order[to] = keys[to - gap], order[to - gap]
        to -= gap
    keys[to], order[to] = key, place
    return at - to


@inlined
def _sort(
    order: Pointer, ordered: Pointer, items: Pointer, keys: Pointer, count: int, least: int,
    most: int,
) -> None:  # fmt: skip
    """The places of `keys` in stable order, and the keys in that order. `items` is scratch."""
    key_bits = _bit_length(uint64(most) - uint64(least))
    place_bits = _bit_length(max(count, LANES) - 1)
    n_vectors, dropped = (1 << place_bits) // LANES, uint64(max(key_bits + place_bits - 32, 0))
    for k in range(count):
        leading = uint32((uint64(keys[k]) - uint64(least)) >> dropped)
        items[k] = leading << uint32(place_bits) | uint32(k)
    for k in range(count, 1 << place_bits):
        items[k] = 0xFFFF_FFFF
    sort_vectors(items, n_vectors)

    moves, largest = 0, least
    for lane in range(LANES):
        for vector in range(min(n_vectors, count - lane * n_vectors)):
            at = lane * n_vectors + vector
            place = items[vector * LANES + lane] & (1 << place_bits) - 1
            order[at], ordered[at] = place, keys[place]
            if keys[place] >= largest:
                largest = keys[place]
            elif moves <= _MOVES * count:
                moves += _insert(ordered, order, at, 1)
    gap = count if moves > _MOVES * count else 1
    while gap > 1:
        gap = max(gap * 5 // 11, 1) | 1
        for at in range(gap, count):
            _insert(ordered, order, at, gap)


@njit(error_model="numpy", no_cpython_wrapper=True)
def argsort(order: Pointer, keys: Pointer, count: int, room: int) -> None:
    """The places of `count` signed `keys`, least first. `order` has three times `room`, and `keys`
    twice; all but the result is scratch. Both start on a cache line."""
    items, places, ordered = advance(order, room), advance(order, 2 * room), advance(keys, room)
    least = most = keys[0]
    for k in range(count):
        least, most = min(least, keys[k]), max(most, keys[k])
    left, most = _peel(order, keys, count, least, most)
    if 0 < left < count:  # close up the keys that are left
        find(places, keys, count, least, most)
        for k in range(left):
            keys[k] = keys[places[k]]
    _sort(order, ordered, items, keys, left, int64(least), int64(most))
    for k in range(left if left < count else 0):
        order[k] = places[order[k]]
