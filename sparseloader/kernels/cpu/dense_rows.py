"""Finding, filling and streaming out a dense row: what the plain and packed gathers share."""

from __future__ import annotations

from typing import Any

from .intrinsics import LINE, address, advance, copy_bytes, item_size, stream_line
from .numbers import inlined

#: Batches from this size on are streamed. A loop holds two at a time, and 32 MB is a common L3.
STREAM_BYTES = 16 << 20
#: Of a smaller batch, what is past this size is streamed. Two then stay in a cache that others
#: use too, and writes to memory overlap those to the cache.
CACHED_BYTES = 6 << 20


def is_streamed(n_bytes: int) -> bool:
    return n_bytes >= STREAM_BYTES


def rows_in_place(count: int, n_bytes: int) -> int:
    """How many rows of a batch to build where they belong. The others are streamed."""
    return 0 if is_streamed(n_bytes) else min(count, count * CACHED_BYTES // max(n_bytes, 1))


@inlined
def row_span(indptr: Any, n_rows: int, row: int) -> tuple[int, int, int]:
    """A row's number and its entries' offsets. A row out of range is -1, with no entries."""
    if row < 0:
        row += n_rows
    if 0 <= row < n_rows:
        return row, indptr[row], indptr[row + 1]
    return -1, 0, 0


@inlined
def fill_span(line: Any, left: int, right: int, fill: Any, row: int, is_zero: bool) -> None:
    """Set ``line[left:right]`` to what a zero of `row` becomes. `is_zero` says that it is blank."""
    if address(fill) and row >= 0:
        copy_bytes(advance(line, left), advance(fill, left), (right - left) * item_size(line))
    elif not is_zero:
        for j in range(left, right):
            line[j] = 0


@inlined
def stream_out(target: Any, tile: Any, width: int) -> None:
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
