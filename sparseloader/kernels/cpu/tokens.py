"""Tokens: a thread reads a row through the form, selects in its own scratch, and writes it once."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..csr import Csr
from ..draws import HIDE
from ..form import Form
from ..interface import Tokenize
from ..tokens import WEIGHTED, TokenArrays, TokenRules
from .argsort import WORD
from .compiler import call, claim, launch, subroutine
from .draws import draw, row_key
from .intrinsics import Pointer, address, advance, atomic_add, like
from .numbers import encode, inlined
from .select_tokens import select_tokens
from .threads import threads_for
from .transform import prefetch_factors, prefetch_run, transform

_GRAIN = 4
_PREFETCHED = 2048  # the hardware follows a longer row by itself
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


def tokens(matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> Tokenize:
    source = (matrix.indptr, matrix.indices, matrix.data, *form.operands(real), matrix.n_rows)
    bits, word = _BITS[real], torch.uint32
    select = subroutine(select_tokens, real, bits, word, word, bits, *[0] * 9)

    def run(rules: TokenRules, key: int, rows: Tensor, row_ids: Tensor, out: TokenArrays) -> None:
        offsets, chosen = matrix.indptr.numpy(), rows.numpy()
        lengths = offsets.take(chosen + 1, mode="clip") - offsets.take(chosen, mode="clip")
        longest = max(int(np.max(lengths, initial=WORD)), rules.most * (rules.select == WEIGHTED))
        room = 1 << (longest - 1).bit_length()
        ids, values, mask, hidden = out
        n_threads = threads_for(ids.nbytes + 16 * int(lengths.sum()))
        floats, words = (rows.new_empty(n_threads * 4 * room, dtype=t) for t in (real, word))
        tables = (torch.int64 if table is None else table for table in (rules.ids, rules.special))
        launch(
            _tokens, n_threads, *source, *tables, int(rules.has_gaps), *rules.numbers, key,
            select, floats, floats.view(bits), words, rows.new_zeros(1), room,
            rows, row_ids, len(rows), ids, values, mask.view(torch.uint8),
            torch.uint8 if hidden is None else hidden.view(torch.uint8),
        )  # fmt: skip

    return run


@inlined
def _keep_entries(
    columns: Pointer, values: Pointer, indices: Pointer, count: int, ids: Pointer, has_gaps: int
) -> int:
    """Close up the values that aren't zero and have an id, with their columns."""
    zeros = like(columns, 0)
    for k in range(count):
        columns[k], zeros = indices[k], like(columns, zeros + (values[k] == 0))
    if not (zeros or has_gaps):
        return count
    kept = 0
    for k in range(count):
        column, value = indices[k], values[k]
        columns[kept], values[kept] = column, value
        kept += (value != 0) & (not has_gaps or ids[column] >= 0)
    return kept


@inlined
def _fill(array: Pointer, start: int, stop: int, value: int) -> None:
    for k in range(start, stop):
        array[k] = value


@inlined
def _tokens(
    work: Pointer, indptr: Pointer, indices: Pointer, data: Pointer,
    flags: int, row_factor: Pointer, column_factor: Pointer, row_scale: Pointer, affine: Pointer,
    n_rows: int, table: Pointer, special: Pointer, has_gaps: int,
    length: int, n_start: int, n_end: int, pad: int,
    select: int, random_ties: int, bins: int, bin_rule: int, hide: int, key: int,
    select_address: int, floats: Pointer, float_bits: Pointer, words: Pointer, taken: Pointer,
    room: int, rows: Pointer, row_ids: Pointer, n_slots: int,
    ids: Pointer, values: Pointer, mask: Pointer, hidden: Pointer,
) -> None:  # fmt: skip
    """Each thread takes four times `room` of `floats` and of `words`, counted in `taken`."""
    form, mine = (flags, row_factor, column_factor, row_scale, affine), atomic_add(taken, 4 * room)
    y, bits, columns = advance(floats, mine), advance(float_bits, mine), advance(words, mine)
    keys, order, chosen = advance(bits, room), advance(columns, room), advance(columns, 2 * room)
    most = length - n_start - n_end
    first, last = claim(work, n_slots, _GRAIN)
    while first < last:
        for slot in range(first, last):
            ahead = rows[min(slot + 1, last - 1)]
            if ahead < n_rows:
                stop = min(indptr[ahead + 1], indptr[ahead] + _PREFETCHED)
                prefetch_run(indices, indptr[ahead], stop)
                prefetch_run(data, indptr[ahead], stop)
                prefetch_factors(form, ahead)
            row, count = rows[slot], 0
            if row < n_rows:
                start, count = indptr[row], indptr[row + 1] - indptr[row]
                transform(y, indices, data, start, count, row, form)
                count = _keep_entries(columns, y, advance(indices, start), count, table, has_gaps)
            if count:
                call(select_address, (
                    y, bits, columns, order, keys, room, count, most,
                    select, random_ties, bins, bin_rule, key, row_ids[slot],
                ))  # fmt: skip
                count = most if select == WEIGHTED else min(count, most)

            begin, end = slot * length, (slot + 1) * length
            at = begin + n_start
            after = at + count
            for k in range(count):
                chosen[k], values[at + k] = columns[order[k]], encode(values, y[order[k]])
            _fill(values, begin, at, 0)
            _fill(values, after, end, 0)
            if address(table):
                for k in range(count):
                    ids[at + k] = table[chosen[k]]
            else:
                for k in range(count):
                    ids[at + k] = chosen[k]
            for k in range(n_start + n_end):
                ids[begin + k + count * (k >= n_start)] = special[k]
            _fill(ids, after + n_end, end, pad)
            _fill(mask, begin, after + n_end, 1)
            _fill(mask, after + n_end, end, 0)
            if address(hidden):
                _fill(hidden, begin, end, 0)
                for k in range(count if select == WEIGHTED else 0):  # a column may come twice
                    chosen[k] = k
                hiding, limit = row_key(key, row_ids[slot], HIDE), like(chosen, hide - 1)
                for k in range(count if hide else 0):
                    hidden[at + k] = draw(hiding, chosen[k]) <= limit
        first, last = claim(work, n_slots, _GRAIN)
