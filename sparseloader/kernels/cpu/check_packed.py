"""Whether packed rows from outside are safe to decode, and decode to canonical rows.

Each row is walked as a decoder would, but no word is read before it is known to be the row's.
Gaps are summed and not stored, and values are read only where their width allows a zero.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numba import uint64

from ..packed import BLOCK, PackedRows
from .bit_fields import bit_length, header_words, read_fields, widths_of, words_for
from .compiler import claim, launch
from .intrinsics import address, advance, on_stack
from .numbers import inlined

_GRAIN = 64
_OFFSETS, _SIZE, _WIDTH, _COLUMN, _ZERO = range(1, 6)
_CAUSES = {
    _OFFSETS: "its offsets fall, or lie outside the arrays",
    _SIZE: "its bit widths don't add up to its size",
    _WIDTH: "it has a bit width that the format doesn't allow",
    _COLUMN: "it has an entry past the last column",
    _ZERO: "it stores a zero",
}


def first_fault(
    packed: PackedRows, n_threads: int, widths: np.ndarray | None = None
) -> tuple[int, str] | None:
    """The first damaged row and what is wrong with it. The arrays' types and lengths are right.

    For rows of several matrices, `widths` has each row's number of columns, as int64.
    """
    faults, bits = np.zeros(packed.n_rows, np.uint8), 8 * packed.value_type.itemsize
    n_words = packed.words.shape[0]
    launch(
        _check, n_threads,
        packed.indptr, packed.word_offsets, packed.words, n_words, packed.n_rows, packed.n_columns,
        torch.int64 if widths is None else torch.from_numpy(widths),
        bits, int(packed.value_type.is_floating_point), torch.uint64, torch.from_numpy(faults),
    )  # fmt: skip
    if not faults.any():
        return None
    row = int(np.argmax(faults != 0))
    return row, _CAUSES[int(faults[row])]


@inlined
def _row_fault(
    words: Any, at: int, end: int, n_words: int, length: int, n_columns: int,
    bits: int, is_float: int, gaps: Any, values: Any,
) -> int:  # fmt: skip
    header, ranks_used = advance(words, at), 0
    at += header_words(length)
    if at > end:
        return _SIZE
    magnitude_bits = bits - is_float  # a float with only its sign set is a zero too
    widest_gap = bit_length(n_columns - 1)
    for block in range((length + BLOCK - 1) // BLOCK):
        count = min(BLOCK, length - block * BLOCK)
        gap_width, value_width = widths_of(header, block)
        if gap_width > widest_gap or value_width > bits or 32 < value_width < 64:
            return _WIDTH
        middle = at + words_for(count, gap_width)
        stop = middle + words_for(count, value_width)
        if stop > end:
            return _SIZE
        read_fields(gaps, words, at, n_words, count, gap_width)
        if count == BLOCK:  # a constant count vectorises
            for k in range(BLOCK):
                ranks_used += gaps[k]
        else:
            for k in range(count):
                ranks_used += gaps[k]
        if ranks_used > n_columns:
            return _COLUMN
        if value_width >= magnitude_bits:
            read_fields(values, words, middle, n_words, count, value_width)
            for k in range(count):
                if values[k] << uint64(64 - magnitude_bits) == 0:
                    return _ZERO
        at = stop
    return 0 if at == end else _SIZE


@inlined
def _check(
    work: Any, indptr: Any, word_offsets: Any, words: Any, n_words: int, n_rows: int,
    n_columns: int, widths: Any, bits: int, is_float: int, value_type: Any, faults: Any,
) -> None:  # fmt: skip
    gaps, values = on_stack(words, BLOCK), on_stack(value_type, BLOCK)
    first, last = claim(work, n_rows, _GRAIN)
    while first < last:
        for row in range(first, last):
            at, end = word_offsets[row], word_offsets[row + 1]
            start, stop = indptr[row], indptr[row + 1]
            n_columns = widths[row] if address(widths) else n_columns
            if 0 <= at <= end <= n_words and 0 <= start <= stop and stop - start <= n_columns:
                faults[row] = _row_fault(
                    words, at, end, n_words, stop - start, n_columns, bits, is_float, gaps, values
                )
            else:
                faults[row] = _OFFSETS
        first, last = claim(work, n_rows, _GRAIN)
