"""Canonical rows into packed words: measure each row, then write it. Ranks are given as indices."""

from __future__ import annotations

import torch
from numba import uint64
from torch import Tensor

from ..csr import Csr, offsets_of
from ..memory import empty
from ..packed import BITS_OF_SIZE, BLOCK
from .bit_fields import bit_length, header_words, words_for
from .compiler import claim, launch
from .intrinsics import Pointer, address, advance, on_stack
from .numbers import inlined
from .threads import threads_for

_GRAIN = 64


def pack(matrix: Csr) -> tuple[Tensor, Tensor]:
    """The `word_offsets` and `words` of a matrix whose indices are ranks."""
    data = matrix.data.view(BITS_OF_SIZE[matrix.data.itemsize])
    source = (matrix.indptr, matrix.indices, data, matrix.n_rows, torch.uint64)
    n_threads, sizes = threads_for(matrix.nbytes), matrix.indptr.new_empty(matrix.n_rows)
    launch(_pack, n_threads, *source, sizes, torch.uint32)
    word_offsets = offsets_of(sizes)
    words = empty((int(word_offsets[-1]),), torch.uint32, matrix.device)
    if len(words):
        launch(_pack, n_threads, *source, word_offsets, words)
    return word_offsets, words


@inlined
def _write_fields(words: Pointer, at: int, fields: Pointer, count: int) -> tuple[int, int]:
    """Write fields at word `at` in the least width that holds all. Returns it, and their end."""
    union = uint64(0)
    for k in range(count):
        union |= fields[k]
    width = bit_length(union)
    if width > 32:
        width = 64
    if address(words):
        pending, n_pending, to = uint64(0), 0, at
        for k in range(count):
            pending |= fields[k] << uint64(n_pending)
            n_pending += width
            while n_pending >= 32:
                words[to] = pending
                pending, n_pending, to = pending >> uint64(32), n_pending - 32, to + 1
        if n_pending:
            words[to] = pending
    return width, at + words_for(count, width)


@inlined
def _pack(
    work: Pointer, indptr: Pointer, ranks: Pointer, data: Pointer, n_rows: int, field_type: Pointer,
    offsets: Pointer, words: Pointer,
) -> None:  # fmt: skip
    """With no `words`, write each row's size to `offsets`. Else write the rows where it says."""
    gaps, values = on_stack(field_type, BLOCK), on_stack(field_type, BLOCK)
    first, last = claim(work, n_rows, _GRAIN)
    while first < last:
        for row in range(first, last):
            start, length = indptr[row], indptr[row + 1] - indptr[row]
            at = offsets[row] if address(words) else 0
            header, previous = advance(words, at), -1
            at += header_words(length)
            for block in range((length + BLOCK - 1) // BLOCK):
                entry, count = start + block * BLOCK, min(BLOCK, length - block * BLOCK)
                for k in range(count):
                    gaps[k], previous = ranks[entry + k] - previous - 1, ranks[entry + k]
                    values[k] = uint64(data[entry + k]) - uint64(1)
                gap_width, at = _write_fields(words, at, gaps, count)
                value_width, at = _write_fields(words, at, values, count)
                if address(words):
                    both = gap_width | value_width << 8
                    header[block >> 1] = header[block >> 1] | both << 16 if block & 1 else both
            if not address(words):
                offsets[row] = at
        first, last = claim(work, n_rows, _GRAIN)
