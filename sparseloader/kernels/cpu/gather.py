"""``out[k, :] = y[rows[k], :]``, dense, from CSR arrays.

Threads claim runs of rows, and make each row a tile at a time:

1. Fill the tile with what a zero becomes.
2. Scatter the entries into it while it is in the cache. Shuffled rows start cold, so the next
   row is prefetched among these stores: in one burst, the prefetches would stall them.
3. If the tile is scratch, stream it out.

A row is either built in place, where the model may still find it in the cache, or streamed, which
spares reading every line of the output before overwriting it. `Streaming` finds which is faster.

Small counts take few distinct values. Where a form depends on the row alone, what each of them
becomes is worked out once for the row, and step 2 looks it up.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from time import perf_counter

import torch
from numba import uint64
from torch import Tensor

from ..csr import Csr
from ..form import Form
from ..interface import Gather
from .compiler import claim, prepare, word
from .intrinsics import (
    LINE,
    Pointer,
    address,
    advance,
    all_below,
    copy_bytes,
    fence,
    item_size,
    on_stack,
    prefetch,
    stream_line,
)
from .numbers import inlined
from .threads import threads_for
from .transform import RUN, encode_run, prefetch_factors, prefetch_run

#: Smaller batches are built in place, and batches from the second size on are streamed.
CACHED_BYTES, STREAM_BYTES = 1 << 20, 24 << 20
_STREAMED_TILE_BYTES = 8 << 10
_IN_PLACE_TILE_BYTES = 128 << 10
_SCRATCH = _STREAMED_TILE_BYTES // 2  # elements, for the narrowest output type
_CLAIMS_A_THREAD = 16
#: Entries that are placed between two prefetches.
_STEP = 8
#: A row's table has the counts under this, which is a power of two.
_TABLE = 64


def gather(matrix: Csr, form: Form, dtype: torch.dtype, real: torch.dtype) -> Gather:
    fill = form.fill()
    by_row_alone = form.log1p and form.vectors.keys() <= {"row_factor", "row_scale"}
    is_counts = not matrix.data.dtype.is_floating_point
    fixed = (
        matrix.indptr, matrix.indices, matrix.data, *form.operands(real),
        int(by_row_alone and is_counts), dtype if fill is None else fill.to(dtype),
        matrix.n_rows, matrix.n_columns,
    )  # fmt: skip
    kernel = prepare(_gather, *fixed, torch.int64, 0, 0, 0, dtype)
    return batch_launcher(lambda n_threads, *rest: kernel(n_threads, *map(word, fixed), *rest))


def batch_launcher(launch: Callable[..., None]) -> Gather:
    """The gather that calls ``launch(n_threads, rows, count, grain, n_streamed, out)``."""

    def run(rows: Tensor, out: Tensor) -> None:
        count, n_bytes = rows.numel(), out.nbytes
        n_threads = threads_for(n_bytes)
        batch = (n_threads, rows.data_ptr(), count, max(1, count // (_CLAIMS_A_THREAD * n_threads)))
        if not CACHED_BYTES <= n_bytes < STREAM_BYTES:
            return launch(*batch, count * (n_bytes >= STREAM_BYTES), out.data_ptr())
        streaming = _streaming(n_bytes // max(count, 1), n_bytes.bit_length(), n_threads)
        start = perf_counter()
        launch(*batch, int(count * streaming.share), out.data_ptr())
        streaming.record((perf_counter() - start) / max(count, 1))

    return run


class Streaming:
    """The share of a middling batch's rows to stream. The batch is the same whatever it is.

    The best share depends on how much of the last-level cache the model and other programs leave
    to the batches, which changes from one minute to the next. So each is tried now and then.
    """

    #: Each share with its handicap: a batch that is in the cache also saves the model time.
    SHARES = ((0.0, 1.0), (0.5, 1.04), (1.0, 1.08))
    #: Launches in a trial, of which the first few only warm the cache, and between two rounds.
    TRIAL, WARM_UP, ROUND = 6, 3, 400

    def __init__(self) -> None:
        self.share, self._launches = self.SHARES[0][0], 0
        self._seconds = [0.0] * (self.TRIAL * len(self.SHARES))

    def record(self, seconds: float) -> None:
        """Note the time for a row at the present `share`, and choose the next."""
        launch, n_timed = self._launches, len(self._seconds)
        self._launches = following = (launch + 1) % self.ROUND
        if launch < n_timed:
            self._seconds[launch] = seconds
        if following < n_timed:
            self.share = self.SHARES[following // self.TRIAL][0]
        elif following == n_timed:
            self.share = self.SHARES[min(range(len(self.SHARES)), key=self._cost)][0]

    def _cost(self, trial: int) -> float:
        start = trial * self.TRIAL
        return self.SHARES[trial][1] * min(self._seconds[start + self.WARM_UP : start + self.TRIAL])


@lru_cache(256)
def _streaming(row_bytes: int, size_class: int, n_threads: int) -> Streaming:
    return Streaming()


@inlined
def row_span(indptr: Pointer, n_rows: int, row: int) -> tuple[int, int, int]:
    """A row's number and its entries' offsets. A row out of range is -1, with no entries."""
    if row < 0:
        row += n_rows
    if 0 <= row < n_rows:
        return row, indptr[row], indptr[row + 1]
    return -1, 0, 0


@inlined
def is_streamed(slot: int, count: int, n_streamed: int) -> bool:
    """The two kinds of row alternate evenly, so that writes to memory overlap those to cache."""
    return slot * n_streamed % count < n_streamed


@inlined
def fill_span(line: Pointer, left: int, right: int, fill: Pointer, row: int, is_zero: bool) -> None:
    """Set ``line[left:right]`` to what a zero of `row` becomes. `is_zero` says that it is blank."""
    if address(fill) and row >= 0:
        copy_bytes(advance(line, left), advance(fill, left), (right - left) * item_size(line))
    elif not is_zero:
        for j in range(left, right):
            line[j] = 0


@inlined
def stream_out(target: Pointer, tile: Pointer, width: int) -> None:
    """Move a tile to the output and leave it zero. The two are equally far into a cache line."""
    step = LINE // item_size(target)
    head = min(width, (-address(target) & LINE - 1) // item_size(target))
    tail = width - (width - head) % step
    for j in range(head):
        target[j], tile[j] = tile[j], 0
    for j in range(head, tail, step):
        stream_line(advance(target, j), advance(tile, j))
    for j in range(tail, width):
        target[j], tile[j] = tile[j], 0


@inlined
def _scatter(
    line: Pointer, right: int, indices: Pointer, data: Pointer, cells: Pointer,
    entry: int, end: int, ahead: int,
) -> int:  # fmt: skip
    """Place `cells` up to `end` while their columns are under `right`; return the next entry.

    Each prefetches the entry that is `ahead` of it.
    """
    while entry + _STEP <= end and indices[entry + _STEP - 1] < right:
        prefetch(advance(indices, entry + ahead))
        prefetch(advance(data, entry + ahead))
        for k in range(_STEP):
            line[indices[entry + k]] = cells[entry + k]
        entry += _STEP
    while entry < end and indices[entry] < right:
        line[indices[entry]] = cells[entry]
        entry += 1
    return entry


@inlined
def _scatter_counts(
    line: Pointer, right: int, indices: Pointer, data: Pointer, table: Pointer,
    entry: int, end: int, ahead: int,
) -> int:  # fmt: skip
    """As `_scatter`, with cells from `table`. It stops before a count that isn't there."""
    while entry + _STEP <= end and indices[entry + _STEP - 1] < right:
        if not all_below(advance(data, entry), _TABLE):
            break
        prefetch(advance(indices, entry + ahead))
        prefetch(advance(data, entry + ahead))
        for k in range(_STEP):
            line[indices[entry + k]] = table[uint64(data[entry + k])]
        entry += _STEP
    while entry < end and indices[entry] < right and uint64(data[entry]) < _TABLE:
        line[indices[entry]] = table[uint64(data[entry])]
        entry += 1
    return entry


@inlined
def _gather(
    work: Pointer, indptr: Pointer, indices: Pointer, data: Pointer,
    flags: int, row_factor: Pointer, column_factor: Pointer, row_scale: Pointer, affine: Pointer,
    tabulates: int, fill: Pointer, n_rows: int, n_columns: int,
    rows: Pointer, count: int, grain: int, n_streamed: int, out: Pointer,
) -> None:  # fmt: skip
    form = (flags, row_factor, column_factor, row_scale, affine)
    values, cells = on_stack(row_factor, RUN), on_stack(out, RUN)
    scratch, counts, table = on_stack(out, _SCRATCH), on_stack(data, _TABLE), on_stack(out, _TABLE)
    for j in range(_SCRATCH if n_streamed else 0):
        scratch[j] = 0
    for j in range(_TABLE):
        counts[j] = j
    slot, last_slot = claim(work, count, grain)
    while slot < last_slot:
        stream = is_streamed(slot, count, n_streamed)
        tile_width = (_STREAMED_TILE_BYTES if stream else _IN_PLACE_TILE_BYTES) // item_size(out)
        row, entry, end = row_span(indptr, n_rows, rows[slot])
        target, slot = advance(out, slot * n_columns), slot + 1
        if slot == last_slot:
            slot, last_slot = claim(work, count, grain)
        next_start = next_end = entry
        if slot < last_slot:
            later = rows[min(slot + 3, count - 1)]
            prefetch(advance(indptr, later))
            prefetch_factors(form, later)
            _, next_start, next_end = row_span(indptr, n_rows, rows[slot])
        ahead = next_start - entry

        # `cells` holds the entries from `run_start` to `run_end`, ready to be placed. With a
        # table, those are only the counts that it lacks, until they turn out to be many.
        left, run_start, run_end = 0, entry, entry
        misses_left = (end - entry) // _TABLE if tabulates else 0
        if misses_left:
            encode_run(table, values, indices, counts, 0, _TABLE, row, form)
        while left < n_columns:
            shift = (address(advance(target, left)) & LINE - 1) // item_size(out)
            right = min(left + tile_width - shift, n_columns)
            # `line[j]` is the place of column j, for the columns of this tile.
            line = advance(scratch, shift - left) if stream else target
            fill_span(line, left, right, fill, row, stream)
            while entry < end and indices[entry] < right:
                if entry >= run_end:
                    length = RUN
                    if misses_left:
                        entry = _scatter_counts(
                            line, right, indices, data, table, entry, end, ahead
                        )
                        if entry == end or indices[entry] >= right:
                            break
                        misses_left, length = misses_left - 1, 1
                    run_start, run_end = entry, min(entry + length, end)
                    encode_run(cells, values, indices, data, entry, run_end - entry, row, form)
                run = advance(cells, -run_start)
                entry = _scatter(line, right, indices, data, run, entry, run_end, ahead)
            if right == n_columns and end + ahead - _STEP < next_end:
                prefetch_run(indices, end + ahead - _STEP, next_end)
                prefetch_run(data, end + ahead - _STEP, next_end)
            if stream:
                stream_out(advance(target, left), advance(line, left), right - left)
            left = right
    if n_streamed:
        fence()
