"""Each row's largest values, by a sorting network.

A float's bits become a key that falls as the value rises. Most counts are ones, and most of the
others twos, so such ties for last place are first peeled off: they are in column order already.

For the rest, a 32-bit item holds the entry's place, and above that as many of the key's leading
bits as fit, so that sorting the items keeps ties in column order. The few keys that differ only
in the bits left out are then put right by insertion.
"""

from __future__ import annotations

import torch
from numba import int64, uint32, uint64
from torch import Tensor

from ..csr import Csr
from .compiler import claim, launch
from .intrinsics import Pointer, advance, atomic_add, in_range, item_size, like, trailing_zeros
from .numbers import inlined
from .sorting_network import LANES, sort_vectors
from .threads import threads_for

_GRAIN = 4
#: Peeling a key takes two passes over the row, which pays if one in this many entries has it.
_PEELED_SHARE = 16
_WORD = 64  # keys that `in_range` reads at a time
#: Insertion gives way to a Shell sort after this many moves for each entry.
_MOVES = 8
#: For each float type: the integer of its width, and the bits of infinity.
_BITS = {torch.float32: (torch.int32, 0xFF << 23), torch.float64: (torch.int64, 0x7FF << 52)}


def rank(matrix: Csr, columns: Tensor, values: Tensor, mask: Tensor) -> None:
    bits, infinity = _BITS[values.dtype]
    offsets = matrix.indptr.numpy()
    longest = int((offsets[1:] - offsets[:-1]).max(initial=0))
    room = max(_WORD, 1 << (longest - 1).bit_length())
    n_threads = threads_for(columns.nbytes + 16 * matrix.nnz)
    items, keys = (mask.new_empty(n_threads * 3 * room, dtype=t) for t in (torch.uint32, bits))
    launch(
        _rank, n_threads, matrix.indptr, matrix.indices, matrix.data.view(bits), matrix.n_rows,
        infinity, items, keys, matrix.indptr.new_zeros(1), room,
        mask.shape[1], columns, values.view(bits), mask.view(torch.uint8),
    )  # fmt: skip


@inlined
def _make_keys(keys: Pointer, data: Pointer, count: int, infinity: int) -> tuple[int, int, int]:
    """Keys in the order wanted, with NaN and then zero last. Returns the non-zeros, the least
    key and the greatest."""
    top = like(keys, uint64(-1) >> uint64(65 - 8 * item_size(keys)))
    least, most, nonzero = top, like(keys, ~top), like(keys, 0)
    for k in range(count):
        size = like(keys, data[k] & top)
        key = size if data[k] < 0 else like(keys, -size)
        key = top if size == 0 else like(keys, top - 1) if size > like(keys, infinity) else key
        keys[k], least, most = key, min(least, key), max(most, key)
        nonzero = like(keys, nonzero + (size != 0))
    return nonzero, least, most


@inlined
def _find(places: Pointer, keys: Pointer, count: int, low: int, high: int) -> None:
    """List the places of the keys from `low` to `high`."""
    found = 0
    for start in range(0, count, _WORD):
        hits = in_range(advance(keys, start), low, high)
        hits &= uint64(-1) >> uint64(max(start + _WORD - count, 0))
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
        _find(advance(order, left), keys, count, most, most)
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
def _argsort(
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


@inlined
def _rank(
    work: Pointer, indptr: Pointer, indices: Pointer, data: Pointer, n_rows: int,
    infinity: int, items: Pointer, keys: Pointer, taken: Pointer, room: int,
    width: int, columns: Pointer, values: Pointer, mask: Pointer,
) -> None:  # fmt: skip
    """Each thread takes three times `room` of `items` and of `keys`, counted in `taken`."""
    mine = atomic_add(taken, 3 * room)
    items, keys = advance(items, mine), advance(keys, mine)
    order, places, ordered = advance(items, room), advance(items, 2 * room), advance(keys, room)
    first, last = claim(work, n_rows, _GRAIN)
    while first < last:
        for row in range(first, last):
            row_data, row_columns = advance(data, indptr[row]), advance(indices, indptr[row])
            count = indptr[row + 1] - indptr[row]
            nonzero, least, most = _make_keys(keys, row_data, count, infinity)
            left, most = _peel(order, keys, count, least, most)
            if 0 < left < count:  # close up the keys that are left
                _find(places, keys, count, least, most)
                for k in range(left):
                    keys[k] = keys[places[k]]
            _argsort(order, ordered, items, keys, left, int64(least), int64(most))
            for k in range(left if left < count else 0):
                order[k] = places[order[k]]

            count, out = min(int64(nonzero), width), row * width
            for k in range(count):
                columns[out + k], values[out + k] = row_columns[order[k]], row_data[order[k]]
            for k in range(out + count, out + width):
                columns[k] = 0
            for k in range(out + count, out + width):
                values[k] = 0
            for k in range(out, out + count):
                mask[k] = 1
            for k in range(out + count, out + width):
                mask[k] = 0
        first, last = claim(work, n_rows, _GRAIN)
