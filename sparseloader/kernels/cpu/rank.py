"""Each row's largest values, by a sorting network.

A float's bits become a key that falls as the value rises. A 32-bit item holds the entry's place
in its row, and above that as many of the key's leading bits as fit, so that sorting the items
keeps ties in column order. The few keys that differ only in the bits left out are then put right
by insertion.
"""

from __future__ import annotations

from typing import Any

import torch
from numba import int64, uint32, uint64
from torch import Tensor

from ..csr import Csr
from .compiler import claim, launch, threads_for
from .intrinsics import advance, fetch_add, item_size, like
from .numbers import inlined
from .sorting_network import LANES, sort_vectors

_GRAIN = 4
#: Insertion gives way to a Shell sort after this many moves for each entry.
_MOVES = 8
#: For each float type: the integer of its width, and the bits of infinity.
_BITS = {torch.float32: (torch.int32, 0xFF << 23), torch.float64: (torch.int64, 0x7FF << 52)}


def rank(matrix: Csr, columns: Tensor, values: Tensor, mask: Tensor) -> None:
    bits, infinity = _BITS[values.dtype]
    offsets = matrix.indptr.numpy()
    longest = int((offsets[1:] - offsets[:-1]).max(initial=0))
    room = max(LANES, 1 << (longest - 1).bit_length())
    n_threads = threads_for(columns.nbytes + 16 * matrix.nnz)
    items, keys = (mask.new_empty(n_threads * 2 * room, dtype=t) for t in (torch.uint32, bits))
    launch(
        _rank, n_threads, matrix.indptr, matrix.indices, matrix.data.view(bits), matrix.n_rows,
        infinity, items, keys, matrix.indptr.new_zeros(1), room,
        mask.shape[1], columns, values.view(bits), mask.view(torch.uint8),
    )  # fmt: skip


@inlined
def _make_keys(keys: Any, data: Any, count: int, infinity: int) -> tuple[int, int, int]:
    """Keys in the order wanted, with NaN and then zero last. Returns the non-zeros, the least
    key, and the bits that the keys' range takes."""
    top = like(keys, uint64(-1) >> uint64(65 - 8 * item_size(keys)))
    least, most, nonzero = top, like(keys, ~top), like(keys, 0)
    for k in range(count):
        size = like(keys, data[k] & top)
        key = size if data[k] < 0 else like(keys, -size)
        key = top if size == 0 else like(keys, top - 1) if size > like(keys, infinity) else key
        keys[k], least, most = key, min(least, key), max(most, key)
        nonzero = like(keys, nonzero + (size != 0))
    return nonzero, least, _bit_length(uint64(most) - uint64(least))


@inlined
def _bit_length(number: Any) -> int:
    length = 0
    while length < 64 and uint64(number) >> uint64(length):
        length += 1
    return length


@inlined
def _insert(keys: Any, order: Any, at: int, gap: int) -> int:
    """Move entry `at` down, `gap` places at a time, to where it belongs. Returns the moves."""
    key, place, to = keys[at], order[at], at
    while to >= gap and (keys[to - gap], order[to - gap]) > (key, place):
        keys[to], order[to] = keys[to - gap], order[to - gap]
        to -= gap
    keys[to], order[to] = key, place
    return at - to


@inlined
def _argsort(
    order: Any, ordered: Any, items: Any, keys: Any, count: int, least: int, key_bits: int
) -> None:
    """The places of `keys` in stable order, and the keys in that order. `items` is scratch."""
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
            at, place = (
                lane * n_vectors + vector,
                items[vector * LANES + lane] & (1 << place_bits) - 1,
            )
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
    work: Any, indptr: Any, indices: Any, data: Any, n_rows: int,
    infinity: int, items: Any, keys: Any, taken: Any, room: int,
    width: int, columns: Any, values: Any, mask: Any,
) -> None:  # fmt: skip
    """Each thread takes twice `room` of `items` and of `keys`, counted in `taken`."""
    mine = fetch_add(taken, 2 * room)
    items, keys = advance(items, mine), advance(keys, mine)
    order, ordered = advance(items, room), advance(keys, room)
    first, last = claim(work, n_rows, _GRAIN)
    while first < last:
        for row in range(first, last):
            row_data, row_columns = advance(data, indptr[row]), advance(indices, indptr[row])
            count = indptr[row + 1] - indptr[row]
            nonzero, least, key_bits = _make_keys(keys, row_data, count, infinity)
            _argsort(order, ordered, items, keys, count, int64(least), key_bits)

            count, out = min(int64(nonzero), width), row * width
            for k in range(count):
                columns[out + k], values[out + k] = row_columns[order[k]], row_data[order[k]]
            for k in range(out + count, out + width):
                columns[k] = 0
            for k in range(out + count, out + width):
                values[k] = 0
            for k in range(width):
                mask[out + k] = k < count
        first, last = claim(work, n_rows, _GRAIN)
