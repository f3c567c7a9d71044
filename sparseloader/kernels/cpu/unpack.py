"""Packed rows into canonical CSR arrays.

Blocks are decoded with vectors. Renumbered rows then need sorting by column, which takes no
comparisons and no branches: mark each column in a bitmap, and an entry's place is the number of
marks before its own.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import int64, uint64
from torch import Tensor

from ..csr import Csr
from ..packed import BITS_OF_SIZE, BLOCK, PackedRows
from .bit_fields import accumulate, count_bits, header_words, read_fields, widths_of, words_for
from .compiler import claim, launch
from .intrinsics import Pointer, address, advance, atomic_add, prefetch
from .numbers import inlined
from .threads import threads_for
from .transform import prefetch_run

_CLAIMS_A_THREAD = 16
_PREFETCHED_WORDS = 1024  # the hardware follows a longer row by itself
_PADDING = 2 * BLOCK  # after a thread's scratch: a whole last block, and a cache line of its own


def unpack(packed: PackedRows, rows: Tensor, out: Csr) -> None:
    """Decode `rows`, which are in range, into `out`, whose `indptr` already fits their lengths."""
    if not out.nnz:
        return
    count, data = rows.shape[0], out.data.view(BITS_OF_SIZE[out.data.itemsize])
    n_threads = threads_for(16 * out.nnz)  # an entry takes about as long as copying 16 bytes
    grain = max(1, count // (_CLAIMS_A_THREAD * n_threads))
    columns = packed.columns if packed.is_renumbered else out.indices.dtype
    room = int(np.diff(out.indptr.numpy()).max()) + _PADDING
    scratch = (out.indices.new_empty(n_threads * room), data.new_empty(n_threads * room), room)
    launch(
        _unpack, n_threads,
        packed.word_offsets, packed.words, packed.words.shape[0], columns, packed.columns.shape[0],
        rows, count, grain, *scratch, out.indptr.new_zeros(1), out.indptr, out.indices, data,
    )  # fmt: skip


@inlined
def prefetch_row(word_offsets: Pointer, words: Pointer, row: int) -> None:
    start = word_offsets[row]
    prefetch_run(words, start, min(word_offsets[row + 1], start + _PREFETCHED_WORDS))


@inlined
def open_row(words: Pointer, at: int, length: int) -> tuple[Any, int, int]:
    """A cursor at the start of the row at word `at`: its widths, next word and last rank."""
    return advance(words, at), at + header_words(length), -1


@inlined
def decode(
    words: Pointer, n_words: int, cursor: Pointer, first: int, count: int, ranks: Pointer,
    values: Pointer,
) -> tuple[Any, int, int]:  # fmt: skip
    """The next `count` entries of a row, after `first` of them. Returns the new cursor.

    `first` is a multiple of the block size, and `ranks` and `values` are written in whole blocks.
    """
    header, at, rank = cursor
    for k in range(0, count, BLOCK):
        n = min(BLOCK, count - k)
        gap_width, value_width = widths_of(header, (first + k) // BLOCK)
        read_fields(advance(ranks, k), words, at, n_words, n, gap_width)
        rank = accumulate(advance(ranks, k), rank)
        at += words_for(n, gap_width)
        read_fields(advance(values, k), words, at, n_words, n, value_width)
        at += words_for(n, value_width)
    return header, at, rank


@inlined
def _sort(
    ranks: Pointer, values: Pointer, length: int, columns: Pointer, marks: Pointer, before: Pointer,
    indices: Pointer, data: Pointer,
) -> None:  # fmt: skip
    """Write a decoded row in the order of its columns. `marks` is zero before and after."""
    one = uint64(1)
    for k in range(length):
        column = uint64(columns[ranks[k]])
        ranks[k] = column
        marks[column >> uint64(6)] |= one << (column & uint64(63))
    total = 0
    for w in range(len(marks)):
        before[w] = total
        total += count_bits(marks[w])
    for k in range(length):
        column = uint64(ranks[k])
        word, bit = column >> uint64(6), column & uint64(63)
        place = int64(before[word]) + count_bits(marks[word] & ((one << bit) - one))
        indices[place], data[place] = column, values[k]
    for w in range(len(marks)):
        marks[w] = 0


@inlined
def _unpack(
    work: Pointer, word_offsets: Pointer, words: Pointer, n_words: int,
    columns: Pointer, n_ranked: int, rows: Pointer, count: int, grain: int,
    all_ranks: Pointer, all_values: Pointer, room: int, taken: Pointer,
    indptr: Pointer, indices: Pointer, data: Pointer,
) -> None:  # fmt: skip
    mine = atomic_add(taken, room)
    ranks, values = advance(all_ranks, mine), advance(all_values, mine)
    marks = np.zeros(n_ranked // 64 + 1, np.uint64)
    before = np.empty(len(marks), np.uint32)
    first, last = claim(work, count, grain)
    while first < last:
        for slot in range(first, last):
            prefetch(advance(word_offsets, rows[min(slot + 3, count - 1)]))
            prefetch_row(word_offsets, words, rows[min(slot + 1, count - 1)])
            start, length = indptr[slot], indptr[slot + 1] - indptr[slot]
            to_indices, to_data = advance(indices, start), advance(data, start)
            cursor = open_row(words, word_offsets[rows[slot]], length)
            decode(words, n_words, cursor, 0, length, ranks, values)
            if not address(columns):
                for k in range(length):
                    to_indices[k], to_data[k] = ranks[k], values[k]
            elif length:
                _sort(ranks, values, length, columns, marks, before, to_indices, to_data)
        first, last = claim(work, count, grain)
