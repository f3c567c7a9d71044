"""Packed rows straight into a dense batch.

A dense row doesn't care in which order its entries arrive, so this skips the sort, which is most
of what `unpack` costs, and the CSR arrays in between. The price is that a row can't be made a
tile at a time: it is filled whole, in place or in a scratch line that is then streamed out.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..csr import index_type
from ..form import Form, Operands
from ..interface import Gather
from ..packed import BITS_OF_SIZE, PackedRows
from .bit_fields import cast_like
from .compiler import Argument, claim, prepare, threads_for, word
from .dense_rows import fill_span, is_streamed, row_span, stream_out
from .intrinsics import LINE, address, advance, fence, fetch_add, item_size, on_stack, prefetch
from .numbers import inlined
from .transform import RUN, encode_run, prefetch_factors
from .unpack import decode, open_row, prefetch_row

#: A longer row is made in place: a scratch line for it wouldn't stay in the cache.
_MAX_LINE_BYTES = 4 << 20
_CLAIMS_A_THREAD = 16


def gather_packed(packed: PackedRows, form: Form, dtype: torch.dtype, real: torch.dtype) -> Gather:
    operands, fill, n_columns = Operands.of(form, real), form.fill(), packed.n_columns
    vectors = (operands.r, operands.c, operands.s, operands.affine)
    fixed = (
        packed.indptr, packed.word_offsets, packed.words, packed.words.shape[0],
        packed.columns if packed.is_renumbered else index_type(n_columns),
        BITS_OF_SIZE[packed.value_type.itemsize], packed.value_type,
        operands.flags, *(real if vector is None else vector for vector in vectors),
        dtype if fill is None else fill.to(dtype), packed.n_rows, n_columns,
    )  # fmt: skip
    room = n_columns + 2 * LINE  # a line moves to match its target's place in a cache line
    kernel = prepare(_gather_packed, *fixed, torch.int64, 0, 0, dtype, 0, torch.int64, dtype)

    def run(rows: Tensor, out: Tensor) -> None:
        count, n_bytes = rows.numel(), out.nbytes
        n_threads = threads_for(n_bytes)
        grain = max(1, count // (_CLAIMS_A_THREAD * n_threads))
        scratch: tuple[Argument, ...] = (dtype, 0, torch.int64)
        if is_streamed(n_bytes) and n_columns * dtype.itemsize <= _MAX_LINE_BYTES:
            scratch = (out.new_empty(n_threads * room), room, rows.new_zeros(1))
        kernel(n_threads, *map(word, (*fixed, rows, count, grain, *scratch, out)))

    return run


@inlined
def _gather_packed(
    work: Any, indptr: Any, word_offsets: Any, words: Any, n_words: int, columns: Any,
    bits_type: Any, value_type: Any, flags: int, r: Any, c: Any, s: Any, affine: Any,
    fill: Any, n_rows: int, n_columns: int,
    rows: Any, count: int, grain: int, lines: Any, room: int, taken: Any, out: Any,
) -> None:  # fmt: skip
    """Each thread takes `room` elements of `lines`, counted in `taken`; none means in place."""
    form, stream = (flags, r, c, s, affine), room > 0
    indices, bits = on_stack(columns, RUN), on_stack(bits_type, RUN)
    data, values, cells = cast_like(value_type, bits), on_stack(r, RUN), on_stack(out, RUN)
    scratch = advance(lines, fetch_add(taken, room)) if stream else lines
    for j in range(room):
        scratch[j] = 0
    first, last = claim(work, count, grain)
    while first < last:
        for slot in range(first, last):
            later = rows[min(slot + 3, count - 1)]
            prefetch(advance(indptr, later))
            prefetch(advance(word_offsets, later))
            prefetch_factors(form, later)
            ahead = rows[min(slot + 1, count - 1)]
            if 0 <= ahead < n_rows:
                prefetch_row(word_offsets, words, ahead)

            row, start, end = row_span(indptr, n_rows, rows[slot])
            line = target = advance(out, slot * n_columns)
            if stream:
                shift = (address(target) - address(scratch) & LINE - 1) // item_size(out)
                line = advance(scratch, shift)
            fill_span(line, 0, n_columns, fill, row, stream)
            cursor = open_row(words, word_offsets[max(row, 0)], end - start)
            for done in range(0, end - start, RUN):
                run = min(RUN, end - start - done)
                cursor = decode(words, n_words, cursor, done, run, indices, bits)
                if address(columns):
                    for k in range(run):
                        indices[k] = columns[indices[k]]
                encode_run(cells, values, indices, data, 0, run, row, form)
                for k in range(run):
                    line[indices[k]] = cells[k]
            if stream:
                stream_out(target, line, n_columns)
        first, last = claim(work, count, grain)
    if stream:
        fence()
