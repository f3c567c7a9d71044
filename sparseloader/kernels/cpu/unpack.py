"""Packed rows into canonical CSR arrays.

Blocks are decoded with vectors, a run of them at a time, into buffers on the stack. Renumbered
rows then need sorting by column, which takes no comparisons: each value is dropped into a dense
line at its column, and the line's non-zeros are collected in order. The line is in the stored
type, so for counts it fits the first-level cache.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..csr import Csr
from ..packed import BITS_OF_SIZE, BLOCK, PackedRows
from .bit_fields import accumulate, header_words, read_fields, widths_of, words_for
from .compaction import STEP, compact
from .compiler import claim, launch, threads_for
from .intrinsics import address, advance, fetch_add, on_stack, prefetch
from .numbers import inlined
from .transform import prefetch_run

_RUN = 16 * BLOCK
_CLAIMS_A_THREAD = 16
_PREFETCHED_WORDS = 1024  # the hardware follows a longer row by itself


def unpack(packed: PackedRows, rows: Tensor, out: Csr) -> None:
    """Decode `rows`, which are in range, into `out`, whose `indptr` already fits their lengths."""
    if not out.nnz:
        return
    size, count = out.data.itemsize, rows.shape[0]
    bits = BITS_OF_SIZE[size]
    n_threads = threads_for(16 * out.nnz)  # an entry takes about as long as copying 16 bytes
    grain = max(1, count // (_CLAIMS_A_THREAD * n_threads))
    columns = packed.columns if packed.is_renumbered else out.indices.dtype
    stride = (packed.columns.shape[0] // STEP + 2) * STEP
    lines = torch.zeros(n_threads * stride * size, dtype=torch.uint8).view(bits)
    launch(
        _unpack, n_threads,
        packed.word_offsets, packed.words, packed.words.shape[0], columns,
        rows, count, grain, lines, stride, torch.zeros(1, dtype=torch.int64),
        out.indptr, out.indices, out.data.view(bits),
    )  # fmt: skip


@inlined
def _unpack(
    work: Any, word_offsets: Any, words: Any, n_words: int, columns: Any,
    rows: Any, count: int, grain: int, lines: Any, stride: int, lines_taken: Any,
    indptr: Any, indices: Any, data: Any,
) -> None:  # fmt: skip
    ranks, values = on_stack(indices, _RUN), on_stack(data, _RUN)
    line = advance(lines, stride * fetch_add(lines_taken, 1))
    first, last = claim(work, count, grain)
    while first < last:
        for slot in range(first, last):
            prefetch(advance(word_offsets, rows[min(slot + 3, count - 1)]))
            ahead = advance(word_offsets, rows[min(slot + 1, count - 1)])
            prefetch_run(words, ahead[0], min(ahead[1], ahead[0] + _PREFETCHED_WORDS))

            start, end, at = indptr[slot], indptr[slot + 1], word_offsets[rows[slot]]
            header, rank, block = advance(words, at), -1, 0
            at += header_words(end - start)
            for entry in range(start, end, _RUN):
                run = min(_RUN, end - entry)
                for k in range(0, run, BLOCK):
                    n = min(BLOCK, run - k)
                    gap_width, value_width = widths_of(header, block)
                    read_fields(advance(ranks, k), words, at, n_words, n, gap_width)
                    rank = accumulate(advance(ranks, k), rank)
                    at += words_for(n, gap_width)
                    read_fields(advance(values, k), words, at, n_words, n, value_width)
                    at += words_for(n, value_width)
                    block += 1
                if address(columns):
                    for k in range(run):
                        line[columns[ranks[k]]] = values[k]
                else:
                    for k in range(run):
                        indices[entry + k], data[entry + k] = ranks[k], values[k]
            if address(columns):
                compact(line, indices, data, start, end, indptr[last])
        first, last = claim(work, count, grain)
