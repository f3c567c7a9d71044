"""Rows of parts straight into a dense batch: each entry goes to ``map[stored column]``.

Nothing is sorted, so as for packed rows, a row is filled whole, in place or in a scratch line
that is then streamed out. Where parts have maps of their own, the batch's rows are made in order
of part, so that a map is still in the cache for the next row.
"""

from __future__ import annotations

import numpy as np
import torch
from numba import uint8
from torch import Tensor

from ..form import Form
from ..interface import Gather
from ..parts import MAP, RUN_FIELDS, Parts
from .compiler import Argument, claim, prepare, word
from .gather import batch_launcher, fill_span, is_streamed, stream_out
from .gather_packed import MAX_LINE_BYTES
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
from .transform import RUN, encode_run, prefetch_factors

#: Maps that take more than this don't all stay in the cache.
_CACHED_MAP_BYTES = 256 << 10
#: The most rows that a thread looks up at a time.
_GRAIN = 64
#: Entries that are placed between two prefetches.
_STEP = 16
_PREFETCHED_BYTES = 4096  # the hardware follows a longer row by itself


def gather_parts(parts: Parts, form: Form, dtype: torch.dtype, real: torch.dtype) -> Gather:
    fill, n_columns = form.fill(), parts.n_columns
    room = n_columns + 2 * LINE  # a line moves to match its target's place in a cache line
    by_row_alone = form.vectors.keys() <= {"row_factor", "row_scale"}
    fixed = (
        *operands(parts), *form.operands(real), int(by_row_alone and not parts.drops),
        dtype if fill is None else fill.to(dtype), parts.n_rows, n_columns, room,
    )  # fmt: skip
    batch = (dtype, torch.int64, torch.int64, torch.int64, 0, 0, 0, dtype)
    kernel = prepare(_gather_parts, *fixed, *batch)
    sorts = len(parts.runs) > 1 and parts.maps.nbytes > _CACHED_MAP_BYTES

    def run(rows: Tensor, out: Tensor) -> None:
        order = torch.from_numpy(np.argsort(rows.numpy())) if sorts else torch.int64
        parts.update_table(rows)

        def launch(
            n_threads: int, rows: int, count: int, grain: int, n_streamed: int, out: int
        ) -> None:
            scratch: tuple[Argument, ...] = (dtype, torch.int64)
            if n_columns * dtype.itemsize > MAX_LINE_BYTES:
                n_streamed = 0
            if n_streamed:
                host = parts.runs
                scratch = (host.new_empty(n_threads * room, dtype=dtype), host.new_zeros(1))
            words = map(word, (*fixed, *scratch, order))
            kernel(n_threads, *words, rows, count, min(grain, _GRAIN), n_streamed, out)

        batch_launcher(launch)(rows, out)

    return run


@inlined
def _scatter(
    line: Pointer, targets: Pointer, is_mapped: bool, indices: Pointer, cells: Pointer, count: int,
    ahead: tuple[int, int, int, int],
) -> tuple[int, int, int, int]:  # fmt: skip
    """Place `cells`, and meanwhile prefetch from two ranges of addresses. Returns what is left."""
    one, one_end, other, other_end = ahead
    for first in range(0, count - _STEP + 1, _STEP):
        if one < one_end:
            prefetch(at(one, uint8))
            one += LINE
        elif other < other_end:
            prefetch(at(other, uint8))
            other += LINE
        if is_mapped:
            for k in range(_STEP):
                line[targets[indices[first + k]]] = cells[first + k]
        else:
            for k in range(_STEP):
                line[indices[first + k]] = cells[first + k]
    for k in range(count - count % _STEP, count):
        line[targets[indices[k]] if is_mapped else indices[k]] = cells[k]
    return one, one_end, other, other_end


@inlined
def _prefetch_bytes(start: int, end: int) -> None:
    for place in range(start & -LINE, min(end, start + _PREFETCHED_BYTES), LINE):
        prefetch(at(place, uint8))


@inlined
def _gather_parts(
    work: Pointer, table: Pointer, runs: Pointer, n_runs: int, maps: Pointer, chosen: Pointer,
    value_type: Pointer, own_type: int, decoder: int, index_converter: int, converter: int,
    flags: int, row_factor: Pointer, column_factor: Pointer, row_scale: Pointer, affine: Pointer,
    maps_last: int, fill: Pointer, n_rows: int, n_columns: int, room: int,
    lines: Pointer, taken: Pointer, order: Pointer,
    rows: Pointer, count: int, grain: int, n_streamed: int, out: Pointer,
) -> None:  # fmt: skip
    """With `maps_last`, no entry is dropped and the form needs no column, so the scatter maps.

    To stream rows, each thread takes `room` elements of `lines`, counted in `taken`.
    """
    parts = (table, runs, n_runs, maps, chosen)
    form = (flags, row_factor, column_factor, row_scale, affine)
    columns, kept = on_stack(maps, RUN), on_stack(value_type, RUN)
    readers = (own_type, decoder, index_converter, converter)
    cursor, bits = on_stack(rows, 2), on_stack(value_type, RUN)
    values, cells = on_stack(row_factor, RUN), on_stack(out, RUN)
    own_rows, own_runs = on_stack(rows, _GRAIN), on_stack(rows, _GRAIN)
    source_rows = on_stack(rows, _GRAIN)
    scratch = advance(lines, atomic_add(taken, room)) if n_streamed else lines
    for j in range(room if n_streamed else 0):
        scratch[j] = 0
    first, last = claim(work, count, grain)
    while first < last:
        for k in range(last - first):
            row = rows[order[first + k] if address(order) else first + k]
            row += n_rows if row < 0 else 0
            own_rows[k] = row if 0 <= row < n_rows else -1
            if own_rows[k] >= 0:
                own_runs[k], source_rows[k] = find_row(parts, row)
                prefetch_factors(form, row)

        for k in range(last - first):
            row, ahead = own_rows[k], (0, 0, 0, 0)
            if first + k + 1 < last and own_rows[k + 1] >= 0:
                ahead = bytes_of(line_of(parts, own_runs[k + 1]), source_rows[k + 1])
            slot = order[first + k] if address(order) else first + k
            line = target = advance(out, slot * n_columns)
            stream = is_streamed(first + k, count, n_streamed)
            if stream:
                shift = (address(target) - address(scratch) & LINE - 1) // item_size(out)
                line = advance(scratch, shift)
            fill_span(line, 0, n_columns, fill, row, stream)
            if row >= 0:
                source, map_start = (
                    line_of(parts, own_runs[k]),
                    runs[own_runs[k] * RUN_FIELDS + MAP],
                )
                targets, is_mapped = advance(maps, map_start), map_start >= 0 and maps_last != 0
                length = length_of(source, source_rows[k])
                for done in range(0, length, RUN):
                    n = min(RUN, length - done)
                    indices, data = next_entries(
                        source, source_rows[k], done, n, readers, cursor, columns, bits, kept
                    )
                    if map_start >= 0 and not maps_last:
                        n = keep_mapped(targets, n_columns, indices, data, n, columns, kept)
                        indices, data = columns, kept
                    encode_run(cells, values, indices, data, 0, n, row, form)
                    ahead = _scatter(line, targets, is_mapped, indices, cells, n, ahead)
            _prefetch_bytes(ahead[0], ahead[1])
            _prefetch_bytes(ahead[2], ahead[3])
            if stream:
                stream_out(target, line, n_columns)
        first, last = claim(work, count, grain)
    if n_streamed:
        fence()
