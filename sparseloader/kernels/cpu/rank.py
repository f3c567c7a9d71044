"""Each row's largest values, by a radix sort that stays in the cache.

A float's bits become a key that falls as the value rises. An item holds 32 bits of a key above
the entry's place in its row, and items are sorted stably, so ties stay in column order. Only the
bits that differ within the row are sorted on: counts take one pass, and arbitrary float32 three.
"""

from __future__ import annotations

from typing import Any

import torch
from numba import int64, uint32, uint64
from torch import Tensor

from ..csr import Csr
from .compiler import claim, launch, threads_for
from .intrinsics import advance, fetch_add, item_size, on_stack, trailing_zeros
from .numbers import inlined

_GRAIN = 4
_DIGIT_BITS = 10
_LANES = 4
_COUNTERS = _LANES << _DIGIT_BITS
_PLACE = 0xFFFF_FFFF
#: For each float type: the integer of its width, and the bits of infinity.
_BITS = {torch.float32: (torch.int32, 0xFF << 23), torch.float64: (torch.int64, 0x7FF << 52)}


def rank(matrix: Csr, columns: Tensor, values: Tensor, mask: Tensor) -> None:
    """As the portable back end's `rank`."""
    bits, infinity = _BITS[values.dtype]
    offsets = matrix.indptr.numpy()
    longest = int((offsets[1:] - offsets[:-1]).max(initial=0))
    n_threads = threads_for(columns.nbytes + 16 * matrix.nnz)
    scratch = torch.empty(n_threads * 2 * longest, dtype=torch.int64)
    launch(
        _rank, n_threads, matrix.indptr, matrix.indices, matrix.data.view(bits), matrix.n_rows,
        infinity, scratch, torch.zeros(1, dtype=torch.int64), longest, torch.uint32,
        mask.shape[1], columns, values.view(bits), mask.view(torch.uint8),
    )  # fmt: skip


@inlined
def _key(bits: int, sign: int, infinity: int) -> int:
    """Read as unsigned, it is least for the largest value and greatest for NaN."""
    magnitude = bits & ~sign
    key = bits if bits < 0 else magnitude ^ ~sign
    return -1 if magnitude > infinity else key


@inlined
def _digit(item: int, base: int, shift: int, n_buckets: int) -> int:
    return int64(uint64(item - base) >> uint64(shift)) & n_buckets - 1


@inlined
def _distribute(
    items: Any, out: Any, count: int, base: int, shift: int, width: int, starts: Any, lanes: int
) -> None:
    """One stable pass on `width` bits of ``item - base``, from bit `shift`.

    Items with equal digits wait in turn for their counter. To shorten that, the row is cut into
    `lanes` stretches with counters of their own, which are gone through side by side.
    """
    n_buckets, stretch = 1 << width, count // lanes
    last_lane = advance(starts, lanes - 1)  # it takes the remainder too
    for at in range(lanes * n_buckets):
        starts[at] = 0
    for k in range(stretch):
        for lane in range(lanes):
            starts[lanes * _digit(items[lane * stretch + k], base, shift, n_buckets) + lane] += 1
    for k in range(lanes * stretch, count):
        last_lane[lanes * _digit(items[k], base, shift, n_buckets)] += 1
    total = 0
    for at in range(lanes * n_buckets):
        starts[at], total = total, total + starts[at]
    for k in range(stretch):
        for lane in range(lanes):
            item = items[lane * stretch + k]
            at = lanes * _digit(item, base, shift, n_buckets) + lane
            place = starts[at]
            starts[at], out[place] = place + 1, item
    for k in range(lanes * stretch, count):
        at = lanes * _digit(items[k], base, shift, n_buckets)
        place = last_lane[at]
        last_lane[at], out[place] = place + 1, items[k]


@inlined
def _sort(items: Any, spare: Any, count: int, starts: Any) -> tuple[Any, Any]:
    """Sort stably by the upper halves. Returns the buffer with the result, then the other."""
    least, most, differing = uint32(_PLACE), uint32(0), uint32(0)
    for k in range(count):
        word = uint32(items[k] >> 32)
        least, most = min(least, word), max(most, word)
        differing = uint32(differing | word ^ uint32(items[0] >> 32))
    if not differing:
        return items, spare
    low, n_bits = trailing_zeros(uint64(differing)), 1
    while int64(most - least) >> low + n_bits:
        n_bits += 1
    widest = _DIGIT_BITS if count >= 256 else 6  # a short row doesn't pay for many buckets
    n_passes = (n_bits + widest - 1) // widest
    width = (n_bits + n_passes - 1) // n_passes
    base = int64(least) << 32
    if n_passes == 1:  # counts, most of which are equal
        _distribute(items, spare, count, base, 32 + low, width, starts, _LANES)
        return spare, items
    for turn in range(n_passes):
        _distribute(items, spare, count, base, 32 + low + turn * width, width, starts, 1)
        items, spare = spare, items
    return items, spare


@inlined
def _rank(
    work: Any, indptr: Any, indices: Any, data: Any, n_rows: int,
    infinity: int, scratch: Any, scratch_used: Any, longest: int, counter: Any,
    width: int, columns: Any, values: Any, mask: Any,
) -> None:  # fmt: skip
    items = advance(scratch, fetch_add(scratch_used, 2 * longest))
    spare, starts = advance(items, longest), on_stack(counter, _COUNTERS)
    sign = -1 << 8 * item_size(data) - 1
    first, last = claim(work, n_rows, _GRAIN)
    while first < last:
        for row in range(first, last):
            row_data, row_columns = advance(data, indptr[row]), advance(indices, indptr[row])
            count, zeros = indptr[row + 1] - indptr[row], 0
            for k in range(count):
                items[k] = _key(int64(row_data[k]), sign, infinity) << 32 | k
                zeros += row_data[k] & ~sign == 0
            if zeros:
                kept = 0
                for k in range(count):
                    items[kept] = items[k]
                    kept += row_data[k] & ~sign != 0
                count = kept
            for half in range(item_size(data) // 4):
                if half:
                    for k in range(count):
                        place = items[k] & _PLACE
                        items[k] = _key(int64(row_data[place]), sign, infinity) & ~_PLACE | place
                items, spare = _sort(items, spare, count, starts)

            count, out = min(count, width), row * width
            for k in range(count):
                place = items[k] & _PLACE
                columns[out + k], values[out + k] = row_columns[place], row_data[place]
            for k in range(out + count, out + width):
                columns[k] = 0
            for k in range(out + count, out + width):
                values[k] = 0
            for k in range(width):
                mask[out + k] = k < count
        first, last = claim(work, n_rows, _GRAIN)
