"""Rows of parts as canonical CSR arrays.

A row that its map has put out of order is sorted as in `unpack`, with no comparisons: mark each
column in a bitmap, and an entry's place is the number of marks before its own. Entries that meet
in one place are added up.
"""

from __future__ import annotations

import numpy as np
import torch
from numba import int64, uint8, uint64
from torch import Tensor

from ..csr import Csr
from ..parts import COPIES, MAP, RUN_FIELDS, Parts
from .bit_fields import count_bits
from .compiler import claim, launch
from .intrinsics import (
    LINE,
    Pointer,
    address,
    advance,
    atomic_add,
    copy_bytes,
    item_size,
    like,
    on_stack,
    prefetch,
    trailing_zeros,
)
from .numbers import inlined
from .part_entries import (
    at,
    bytes_of,
    find_row,
    keep_mapped,
    length_of,
    line_of,
    next_entries,
    operands,
)
from .threads import threads_for
from .transform import RUN

_CLAIMS_A_THREAD = 16
_GRAIN = 64
_PREFETCHED_BYTES = 512  # of each array of a row; the hardware follows on


def read_parts(parts: Parts, rows: Tensor, out: Csr, lengths: Tensor) -> None:
    if not out.nnz:
        lengths.zero_()
        return
    parts.update_table(rows)
    count, n_threads = rows.shape[0], threads_for(16 * out.nnz)
    grain = min(_GRAIN, max(1, count // (_CLAIMS_A_THREAD * n_threads)))
    room = int(np.diff(out.indptr.numpy()).max()) + LINE  # a cache line between two threads'
    sum_type = torch.float64 if parts.value_type.is_floating_point else torch.int64
    scratch = (
        parts.maps.new_empty(n_threads * room), out.data.new_empty(n_threads * room),
        rows.new_empty(n_threads * room, dtype=sum_type) if parts.adds else sum_type,
        room, rows.new_zeros(1), parts.n_columns // 64 + 1 if len(parts.maps) else 0,
    )  # fmt: skip
    launch(
        _read_parts, n_threads, *operands(parts), parts.n_columns, *scratch,
        rows, count, grain, out.indptr, out.indices, out.data, lengths,
    )  # fmt: skip


@inlined
def _count_marks(
    columns: Pointer, length: int, marks: Pointer, before: Pointer, used: Pointer
) -> int:
    """Mark `columns`, note how many marks are before each word that has some, and count them all.

    For a row with far fewer entries than there are words, `used` says which words to look at.
    """
    one, total = uint64(1), 0
    for k in range(length):
        column = uint64(columns[k])
        marks[column >> uint64(6)] |= one << (column & uint64(63))
    if 8 * length >= len(marks):
        for w in range(len(marks)):
            before[w] = total
            total += count_bits(marks[w])
        return total
    for k in range(length):
        column = uint64(columns[k])
        used[column >> uint64(12)] |= one << (column >> uint64(6) & uint64(63))
    for u in range(len(used)):
        while used[u]:
            w = 64 * u + trailing_zeros(used[u])
            before[w] = total
            total += count_bits(marks[w])
            used[u] &= used[u] - one
    return total


@inlined
def _place_of(column: int, marks: Pointer, before: Pointer) -> int:
    word, bit = uint64(column) >> uint64(6), uint64(column) & uint64(63)
    return int64(before[word]) + count_bits(marks[word] & ((uint64(1) << bit) - uint64(1)))


@inlined
def _write_sorted(
    columns: Pointer, values: Pointer, length: int, sums: Pointer, bitmap: tuple[Pointer, ...],
    indices: Pointer, data: Pointer,
) -> int:  # fmt: skip
    """Write a row's entries in order of column, and return how many that makes."""
    n_falls = 0
    for k in range(1, length):
        n_falls += columns[k] <= columns[k - 1]
    if not n_falls:
        for k in range(length):
            indices[k] = columns[k]
        copy_bytes(data, values, length * item_size(data))
        return length

    marks, before, used = bitmap
    total = _count_marks(columns, length, marks, before, used)
    if total == length:
        for k in range(length):
            place = _place_of(columns[k], marks, before)
            indices[place], data[place] = columns[k], values[k]
    else:
        for place in range(total):
            sums[place] = 0
        for k in range(length):
            place = _place_of(columns[k], marks, before)
            indices[place] = columns[k]
            sums[place] += like(sums, values[k])
        n_places, total = total, 0
        for place in range(n_places):
            indices[total], data[total] = indices[place], like(data, sums[place])
            total += sums[place] != 0
    if length < len(marks):
        for k in range(length):
            marks[uint64(columns[k]) >> uint64(6)] = 0
    else:
        for w in range(len(marks)):
            marks[w] = 0
    return total


@inlined
def _read_parts(
    work: Pointer, table: Pointer, runs: Pointer, n_runs: int, maps: Pointer, chosen: Pointer,
    value_type: Pointer, own_type: int, decoder: int, index_converter: int, converter: int,
    n_columns: int,
    all_columns: Pointer, all_values: Pointer, all_sums: Pointer, room: int, taken: Pointer,
    n_marks: int, rows: Pointer, count: int, grain: int,
    indptr: Pointer, indices: Pointer, data: Pointer, lengths: Pointer,
) -> None:  # fmt: skip
    parts, mine = (table, runs, n_runs, maps, chosen), atomic_add(taken, room)
    columns, values = advance(all_columns, mine), advance(all_values, mine)
    sums = advance(all_sums, mine) if address(all_sums) else all_sums
    readers = (own_type, decoder, index_converter, converter)
    cursor, bits = on_stack(rows, 2), on_stack(value_type, RUN)
    run_indices, run_values = on_stack(maps, RUN), on_stack(value_type, RUN)
    marks, used = np.zeros(n_marks, np.uint64), np.zeros(n_marks // 64 + 1, np.uint64)
    bitmap = (marks, np.empty(n_marks, np.uint32), used)
    own_runs, source_rows = on_stack(rows, _GRAIN), on_stack(rows, _GRAIN)
    first, last = claim(work, count, grain)
    while first < last:
        for k in range(last - first):
            own_runs[k], source_rows[k] = find_row(parts, rows[first + k])
        for k in range(last - first):
            if first + k + 1 < last:
                ahead = bytes_of(line_of(parts, own_runs[k + 1]), source_rows[k + 1])
                for step in range(0, min(_PREFETCHED_BYTES, ahead[1] - ahead[0]), LINE):
                    prefetch(at(ahead[0] + step, uint8))
                    prefetch(at(ahead[2] + step, uint8))
            slot, run = first + k, advance(runs, own_runs[k] * RUN_FIELDS)
            source, n = line_of(parts, own_runs[k]), 0
            length = length_of(source, source_rows[k]) if indptr[slot + 1] > indptr[slot] else 0
            for done in range(0, length, RUN):
                size = min(RUN, length - done)
                stored, x = next_entries(
                    source, source_rows[k], done, size, readers,
                    cursor, run_indices, bits, run_values,
                )  # fmt: skip
                to_columns, to_values = advance(columns, n), advance(values, n)
                if run[MAP] >= 0:
                    targets = advance(maps, run[MAP])
                    n += keep_mapped(targets, n_columns, stored, x, size, to_columns, to_values)
                else:
                    copy_bytes(to_columns, stored, size * item_size(stored))
                    copy_bytes(to_values, x, size * item_size(x))
                    n += size
            entry = 0 if run[COPIES] >= 0 else n
            while entry < n:  # each copy joins the end of the row, and may have a copy in turn
                columns[n], values[n] = maps[run[COPIES] + columns[entry]], values[entry]
                n, entry = n + (columns[n] < n_columns), entry + 1
            to_indices, to_data = advance(indices, indptr[slot]), advance(data, indptr[slot])
            lengths[slot] = _write_sorted(columns, values, n, sums, bitmap, to_indices, to_data)
        first, last = claim(work, count, grain)
