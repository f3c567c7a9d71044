"""Rows of a CSR matrix into a dense batch.

A row is made a tile at a time: fill, then scatter while the tile is in the cache. A batch that
fits the last-level cache is built in place, where the model will find it. A larger one is built
in an L1 scratch tile and streamed out, which spares reading every line of the output before
overwriting it. Shuffled rows start cold, so the next row is prefetched meanwhile.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..csr import Csr
from ..form import Form, Operands
from ..interface import Gather
from .compiler import claim, prepare, threads_for, word
from .dense_rows import fill_span, row_span, rows_in_place, stream_out
from .intrinsics import (
    LINE,
    address,
    advance,
    fence,
    item_size,
    on_stack,
    prefetch,
)
from .numbers import inlined
from .transform import RUN, encode_run, prefetch_factors, prefetch_run, source_arguments

_STREAMED_TILE_BYTES = 8 << 10
_IN_PLACE_TILE_BYTES = 128 << 10
_SCRATCH = _STREAMED_TILE_BYTES // 2  # elements, for the narrowest output type
_CLAIMS_A_THREAD = 16


def gather(matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> Gather:
    source = source_arguments(matrix, Operands.of(form, real), real)
    fill = form.fill()
    fixed = (*source, dtype if fill is None else fill.to(dtype), matrix.n_rows, matrix.n_columns)
    kernel = prepare(_gather, *fixed, torch.int64, 0, 0, dtype, 0)

    def run(rows: Tensor, out: Tensor) -> None:
        count, n_bytes = rows.numel(), out.nbytes
        n_threads = threads_for(n_bytes)
        grain = max(1, count // (_CLAIMS_A_THREAD * n_threads))
        in_place = rows_in_place(count, n_bytes)
        kernel(
            n_threads, *map(word, fixed), rows.data_ptr(), count, grain, out.data_ptr(), in_place
        )

    return run


@inlined
def _scatter(line: Any, right: int, indices: Any, cells: Any, entry: int, end: int) -> int:
    """Place entries up to `end` while their columns are under `right`; return the next one."""
    while entry + 4 <= end and indices[entry + 3] < right:
        for k in range(4):
            line[indices[entry + k]] = cells[entry + k]
        entry += 4
    while entry < end and indices[entry] < right:
        line[indices[entry]] = cells[entry]
        entry += 1
    return entry


@inlined
def _gather(
    work: Any, indptr: Any, indices: Any, data: Any,
    flags: int, r: Any, c: Any, s: Any, affine: Any,
    fill: Any, n_rows: int, n_columns: int,
    rows: Any, count: int, grain: int, out: Any, in_place: int,
) -> None:  # fmt: skip
    form = (flags, r, c, s, affine)
    values, cells, scratch = on_stack(r, RUN), on_stack(out, RUN), on_stack(out, _SCRATCH)
    if in_place < count:
        for j in range(_SCRATCH):
            scratch[j] = 0
    slot, last_slot = claim(work, count, grain)
    while slot < last_slot:
        stream = slot * in_place % count >= in_place  # the two kinds alternate evenly
        tile_width = (_STREAMED_TILE_BYTES if stream else _IN_PLACE_TILE_BYTES) // item_size(out)
        n_tiles = n_columns // tile_width + 1
        row, entry, end = row_span(indptr, n_rows, rows[slot])
        target, slot = advance(out, slot * n_columns), slot + 1
        if slot == last_slot:
            slot, last_slot = claim(work, count, grain)
        ahead = ahead_end = 0
        if slot < last_slot:
            later = rows[min(slot + 3, count - 1)]
            prefetch(advance(indptr, later))
            prefetch_factors(form, later)
            _, ahead, ahead_end = row_span(indptr, n_rows, rows[slot])
        share = (ahead_end - ahead) // n_tiles + 1

        # `cells` holds the entries from `run_start` to `run_end`, ready to be placed.
        left, run_start, run_end = 0, entry, entry
        while left < n_columns:
            shift = (address(advance(target, left)) & LINE - 1) // item_size(out)
            right = min(left + tile_width - shift, n_columns)
            # `line[j]` is the place of column j, for the columns of this tile.
            line = advance(scratch, shift - left) if stream else target
            if ahead < ahead_end:
                upto = min(ahead + share, ahead_end)
                prefetch_run(indices, ahead, upto)
                prefetch_run(data, ahead, upto)
                ahead = upto
            fill_span(line, left, right, fill, row, stream)
            while entry < end and indices[entry] < right:
                if entry == run_end:
                    run_start, run_end = entry, min(entry + RUN, end)
                    encode_run(cells, values, indices, data, entry, run_end - entry, row, form)
                entry = _scatter(line, right, indices, advance(cells, -run_start), entry, run_end)
            if stream:
                stream_out(advance(target, left), advance(line, left), right - left)
            left = right
    if in_place < count:
        fence()
