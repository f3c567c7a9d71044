"""A linear layer on sparse rows, with the weight as `nn.Linear` keeps it: `[outputs, columns]`.

An entry needs one column of that weight, which is spread over as many cache lines as there are
outputs. So a tile of the weight is transposed into the cache, and all rows pass over it there. For
the gradient, a tile of the entries is sorted by column, so that each column is summed in registers,
and the sums are transposed on their way out. Either way the large array is touched once and in
order, and is never copied or zeroed.

One thread sums each result, in the order of the entries, so the bits are the same on any number
of threads.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..csr import Csr
from ..memory import Recycler
from .compiler import claim, prepare
from .intrinsics import LINE, Pointer, address, advance, atomic_add, item_size, prefetch
from .numbers import inlined
from .panels import collect, first_from, prefetch_entries, total, transpose
from .threads import threads_for

_TILE_BYTES = 256 << 10
#: A tile in which a row has this many entries is halved, so that more of it stays in L1.
_LONG_RUN = 64
#: The lines in a panel. Fewer leave the adders waiting for their own results, and more crowd L2.
_LINES = 4
#: Entries that are sorted by column at a time, and the fewest a row that pay for entering it.
_SORTED_ENTRIES, _SHORTEST_RUN = 1 << 15, 8
#: Columns of the gradient that are summed before they are written. Every type's lanes divide it.
_RUN = 256
_STRIPES_A_THREAD = 2
_AHEAD = 4

_scratch = Recycler(torch.device("cpu"))


def linear(matrix: Csr, weight: Tensor) -> Tensor:
    n_rows, n_outputs, lanes = matrix.n_rows, weight.shape[0], LINE // weight.itemsize
    n_lines = _divide_up(n_outputs, lanes)
    lines = min(n_lines, _LINES)
    n_threads = threads_for(weight.nbytes + matrix.nnz * n_lines * LINE)
    # Threads share out the outputs first, since those that share out rows transpose the same tiles.
    group = _divide_up(n_rows, _divide_up(n_threads, _divide_up(n_lines, lines)))
    tile = _TILE_BYTES // (lines * LINE)
    if matrix.nnz * tile >= _LONG_RUN * n_rows * matrix.n_columns:
        tile //= 2
    tile = lanes * _divide_up(min(matrix.n_columns, tile), lanes)
    tile_bytes = n_threads * tile * lines * LINE
    scratch = _scratch.empty((tile_bytes + n_threads * group * 8,), torch.uint8)
    out, tiles = weight.new_zeros(n_rows, n_lines * lanes), scratch.data_ptr()
    _prepared(_linear, matrix.indices.dtype, weight.dtype)(
        n_threads, *_source(matrix), weight.data_ptr(), n_outputs, out.data_ptr(), n_lines,
        lines, tile, group, tiles, tiles + tile_bytes,
    )  # fmt: skip
    return out if n_outputs == n_lines * lanes else out[:, :n_outputs].contiguous()


def linear_gradient(matrix: Csr, gradient: Tensor, out: Tensor) -> None:
    (n_rows, n_outputs), lanes = gradient.shape, LINE // out.itemsize
    n_lines = _divide_up(n_outputs, lanes)
    lines = _divide_up(n_lines, _divide_up(n_lines, _LINES))
    n_threads = threads_for(out.nbytes + matrix.nnz * n_lines * LINE)
    stripe = lanes * _divide_up(matrix.n_columns, lanes * n_threads * _STRIPES_A_THREAD)
    # A tile of columns ends at the first whole line after it has the entries that are wanted.
    wanted = max(_SORTED_ENTRIES, _SHORTEST_RUN * n_rows)
    room = lanes * _divide_up(min(matrix.nnz, wanted + lanes * n_rows), lanes)
    real_bytes = n_threads * (_RUN * lines * LINE + 2 * room * out.itemsize)
    scratch = _scratch.empty((real_bytes + n_threads * (2 * n_rows + stripe) * 4,), torch.uint8)
    panels, reals = _in_panels(gradient, lines * lanes), scratch.data_ptr()
    _prepared(_linear_gradient, matrix.indices.dtype, out.dtype)(
        n_threads, *_source(matrix), panels.data_ptr(), n_outputs, out.data_ptr(), lines,
        stripe, wanted, room, reals, reals, reals + real_bytes,
    )  # fmt: skip


@cache
def _prepared(kernel: Any, index: torch.dtype, real: torch.dtype) -> Callable[..., None]:
    """With small batches, working out the types at each launch would take as long as the sums."""
    last = (torch.int64,) if kernel is _linear else (torch.int32, torch.int32)
    return prepare(kernel, torch.int64, index, real, 0, 0, real, 0, real, 0, 0, 0, 0, real, *last)


def _in_panels(gradient: Tensor, width: int) -> Tensor:
    """`[panels, rows, width]`. With whole rows, a panel would crowd into a few cache sets."""
    if missing := -gradient.shape[1] % width:
        gradient = torch.nn.functional.pad(gradient, (0, missing))
    return gradient.view(gradient.shape[0], -1, width).transpose(0, 1).contiguous()


def _source(matrix: Csr) -> tuple[int, ...]:
    arrays = (matrix.indptr.data_ptr(), matrix.indices.data_ptr(), matrix.data.data_ptr())
    return *arrays, matrix.n_rows, matrix.n_columns


def _divide_up(total: int, size: int) -> int:
    return -(-total // size)


@inlined
def _seat(work: Pointer) -> int:
    """A number that no other thread of the launch has. The word after `work` starts at zero too."""
    return atomic_add(advance(work, 1), 1)


@inlined
def _exchange(
    wide: Pointer, stride: int, height: int, length: int, tile: Pointer, width: int, loads: bool
) -> None:
    """Transpose `[height, length]` of `wide` into `[length, width]` of `tile`, or back."""
    lanes = LINE // item_size(tile)
    whole = length - length % lanes
    for top in range(0, height, lanes):
        band, count = advance(wide, top * stride), min(lanes, height - top)
        following = advance(band, lanes * stride) if top + lanes < height else advance(wide, length)
        for left in range(0, whole, lanes):
            for k in range(lanes):
                prefetch(advance(following, k * stride + left))
            there, here = advance(band, left), advance(tile, left * width + top)
            if loads:
                transpose(there, stride, count, here, width, lanes)
            else:
                transpose(here, width, lanes, there, stride, count)
        for column in range(whole, length):
            for k in range(lanes if loads else count):
                if loads:
                    tile[column * width + top + k] = band[min(k, count - 1) * stride + column]
                else:
                    band[k * stride + column] = tile[column * width + top + k]


@inlined
def _linear(
    work: Pointer, indptr: Pointer, indices: Pointer, values: Pointer, n_rows: int, n_columns: int,
    weight: Pointer, n_outputs: int, out: Pointer, n_lines: int,
    most_lines: int, tile: int, group: int, tiles: Pointer, all_cursors: Pointer,
) -> None:  # fmt: skip
    lanes, seat = LINE // item_size(out), _seat(work)
    width, n_panels = most_lines * lanes, (n_lines + most_lines - 1) // most_lines
    table, cursors = advance(tiles, seat * tile * width), advance(all_cursors, seat * group)
    n_jobs = n_panels * ((n_rows + group - 1) // group)
    job, _ = claim(work, n_jobs, 1)
    while job < n_jobs:
        top, first = job % n_panels * width, job // n_panels * group
        lines, count = min(most_lines, n_lines - top // lanes), min(group, n_rows - first)
        for k in range(count):
            cursors[k] = indptr[first + k]
        for left in range(0, n_columns, tile):
            length, height = min(tile, n_columns - left), min(width, n_outputs - top)
            corner = advance(weight, top * n_columns + left)
            _exchange(corner, n_columns, height, length, table, width, True)
            by_column = advance(table, -left * width)
            for k in range(count):
                prefetch_entries(indices, values, cursors[min(k + _AHEAD, count - 1)])
                panel = advance(out, (first + k) * n_lines * lanes + top)
                entry, end = cursors[k], indptr[first + k + 1]
                cursors[k] = collect(
                    panel, lines, by_column, width, indices, values, entry, end, left + tile
                )
        job, _ = claim(work, n_jobs, 1)


@inlined
def _count(counts: Pointer, columns: Pointer, length: int) -> None:
    """A row's columns differ, so four counts may be read before any is written."""
    for k in range(0, length - 3, 4):
        a, b, c, d = columns[k], columns[k + 1], columns[k + 2], columns[k + 3]
        counts[a], counts[b], counts[c], counts[d] = (
            counts[a] + 1, counts[b] + 1, counts[c] + 1, counts[d] + 1,
        )  # fmt: skip
    for k in range(length & ~3, length):
        counts[columns[k]] += 1


@inlined
def _put(factors: Pointer, rows: Pointer, at: int, value: float, row: int) -> None:
    """A value lies beside its row, so that a list's end is one cache line and not two."""
    factors[2 * at], rows[at * (item_size(factors) // 2)] = value, row


@inlined
def _place(
    places: Pointer, rows: Pointer, factors: Pointer, row: int,
    indices: Pointer, values: Pointer, entry: int, end: int, right: int,
) -> int:  # fmt: skip
    """Add a row's entries to their columns' lists, as far as `collect` would go."""
    while entry + 3 < end and indices[entry + 3] < right:
        a, b, c, d = indices[entry], indices[entry + 1], indices[entry + 2], indices[entry + 3]
        four = values[entry], values[entry + 1], values[entry + 2], values[entry + 3]
        i, j, k, m = places[a], places[b], places[c], places[d]
        places[a], places[b], places[c], places[d] = i + 1, j + 1, k + 1, m + 1
        _put(factors, rows, i, four[0], row)
        _put(factors, rows, j, four[1], row)
        _put(factors, rows, k, four[2], row)
        _put(factors, rows, m, four[3], row)
        entry += 4
    while entry < end and indices[entry] < right:
        column, value = indices[entry], values[entry]
        at = places[column]
        places[column] = at + 1
        _put(factors, rows, at, value, row)
        entry += 1
    return entry


@inlined
def _count_stripe(
    indptr: Pointer, indices: Pointer, n_rows: int, first: int, last: int,
    cursors: Pointer, counts: Pointer,
) -> None:  # fmt: skip
    """Count the entries of the columns from `first` to `last`, and find where each row's start.
    `cursors` has room for twice the rows."""
    ends = advance(cursors, n_rows)
    for column in range(first, last):
        counts[column] = 0
    for row in range(n_rows):  # in a loop of their own, the searches' cache misses overlap
        cursors[row] = first_from(indices, indptr[row], indptr[row + 1], first)
        ends[row] = first_from(indices, indptr[row], indptr[row + 1], last)
    for row in range(n_rows):
        prefetch(advance(indices, cursors[min(row + _AHEAD, n_rows - 1)]))
        _count(counts, advance(indices, cursors[row]), ends[row] - cursors[row])


@inlined
def _linear_gradient(
    work: Pointer, indptr: Pointer, indices: Pointer, values: Pointer, n_rows: int, n_columns: int,
    panels: Pointer, n_outputs: int, out: Pointer, lines: int,
    stripe: int, wanted: int, room: int, reals: Pointer, words: Pointer, numbers: Pointer,
) -> None:  # fmt: skip
    """A thread takes a stripe of columns, and sorts it a tile at a time. `places` holds each
    column's count, then where its list starts, and then where it ends. `words` is `reals`."""
    lanes, seat = LINE // item_size(out), _seat(work)
    width = lines * lanes
    sums = advance(reals, seat * (_RUN * width + 2 * room))
    factors = advance(sums, _RUN * width)
    rows = advance(words, (address(factors) + item_size(out) - address(words)) // 4)
    cursors = advance(numbers, seat * (2 * n_rows + stripe))
    left, last = claim(work, n_columns, stripe)
    while left < last:
        places = advance(cursors, 2 * n_rows - left)
        _count_stripe(indptr, indices, n_rows, left, last, cursors, places)
        while left < last:
            right, used = left, 0
            while right < last and (used < wanted or right % lanes):
                used, places[right] = used + places[right], used
                right += 1
            for row in range(n_rows):
                prefetch_entries(indices, values, cursors[min(row + _AHEAD, n_rows - 1)])
                at, end = cursors[row], indptr[row + 1]
                cursors[row] = _place(places, rows, factors, row, indices, values, at, end, right)
            for top in range(0, n_outputs, width):
                table, height, at = advance(panels, top * n_rows), min(width, n_outputs - top), 0
                for run in range(left, right, _RUN):
                    length = min(_RUN, right - run)
                    for k in range(length):
                        panel, end = advance(sums, k * width), places[run + k]
                        total(panel, lines, table, width, rows, factors, at, end, n_rows)
                        at = end
                    corner = advance(out, top * n_columns + run)
                    _exchange(corner, n_columns, height, length, sums, width, False)
            left = right
        left, last = claim(work, n_columns, stripe)
