"""Packed rows straight into a dense batch.

A dense row doesn't care in which order its entries arrive, so this skips the sort, which is most
of what `unpack` costs, and the CSR arrays in between. The price is that a row can't be made a
tile at a time: it is filled whole, in place or in a scratch line that is then streamed out.
"""

from __future__ import annotations

import torch

from ..csr import index_type
from ..form import Form
from ..interface import Gather
from ..packed import BITS_OF_SIZE, PackedRows
from .bit_fields import cast_like
from .compiler import Argument, claim, prepare, word
from .gather import batch_launcher, fill_span, is_streamed, row_span, stream_out
from .intrinsics import (
    LINE,
    Pointer,
    address,
    advance,
    atomic_add,
    fence,
    item_size,
    on_stack,
    prefetch,
)
from .numbers import inlined
from .transform import RUN, encode_run, prefetch_factors
from .unpack import decode, open_row, prefetch_row

#: A longer row is made in place: a scratch line for it wouldn't stay in the cache.
MAX_LINE_BYTES = 4 << 20


def gather_packed(packed: PackedRows, form: Form, dtype: torch.dtype, real: torch.dtype) -> Gather:
    fill, n_columns = form.fill(), packed.n_columns
    room = n_columns + 2 * LINE  # a line moves to match its target's place in a cache line
    fixed = (
        packed.indptr, packed.word_offsets, packed.words, packed.words.shape[0],
        packed.columns if packed.is_renumbered else index_type(n_columns),
        BITS_OF_SIZE[packed.value_type.itemsize], packed.value_type, *form.operands(real),
        dtype if fill is None else fill.to(dtype), packed.n_rows, n_columns, room,
    )  # fmt: skip
    kernel = prepare(_gather_packed, *fixed, dtype, torch.int64, torch.int64, 0, 0, 0, dtype)

    def launch(
        n_threads: int, rows: int, count: int, grain: int, n_streamed: int, out: int
    ) -> None:
        scratch: tuple[Argument, ...] = (dtype, torch.int64)
        if n_columns * dtype.itemsize > MAX_LINE_BYTES:
            n_streamed = 0
        if n_streamed:
            host = packed.indptr
            scratch = (host.new_empty(n_threads * room, dtype=dtype), host.new_zeros(1))
        kernel(n_threads, *map(word, (*fixed, *scratch)), rows, count, grain, n_streamed, out)

    return batch_launcher(launch)


@inlined
def _gather_packed(
    work: Pointer, indptr: Pointer, word_offsets: Pointer, words: Pointer, n_words: int,
    columns: Pointer, bits_type: Pointer, value_type: Pointer,
    flags: int, row_factor: Pointer, column_factor: Pointer, row_scale: Pointer, affine: Pointer,
    fill: Pointer, n_rows: int, n_columns: int, room: int, lines: Pointer, taken: Pointer,
    rows: Pointer, count: int, grain: int, n_streamed: int, out: Pointer,
) -> None:  # fmt: skip
    """To stream rows, each thread takes `room` elements of `lines`, counted in `taken`."""
    form = (flags, row_factor, column_factor, row_scale, affine)
    indices, bits = on_stack(columns, RUN), on_stack(bits_type, RUN)
    data, values, cells = cast_like(value_type, bits), on_stack(row_factor, RUN), on_stack(out, RUN)
    scratch = advance(lines, atomic_add(taken, room)) if n_streamed else lines
    for j in range(room if n_streamed else 0):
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
            stream = is_streamed(slot, count, n_streamed)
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
    if n_streamed:
        fence()
