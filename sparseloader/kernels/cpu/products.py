"""Products of a sparse matrix with a dense one, and with itself.

Every entry reads or updates one row of a table with a row for each column. The columns are cut
into tiles whose part of the table stays in L2 while many sparse rows pass over it. One thread
sums each output, in the order of the entries, so results are the same on any number of threads.
"""

from __future__ import annotations

import torch
from numba import njit
from torch import Tensor

from ..csr import Csr
from .compiler import claim, launch
from .intrinsics import LINE, Pointer, advance, item_size, like, on_stack
from .numbers import inlined
from .panels import MAX_LINES, collect, first_from, prefetch_entries, spread
from .threads import threads_for

# A panel must fit the vector registers: 32 of a line each with AVX-512, else a quarter of that.
_LINES = MAX_LINES if torch.backends.cpu.get_cpu_capability() == "AVX512" else MAX_LINES // 2
_TILE_BYTES = 384 << 10
#: Tiles are widened until a row has about this many entries in each, to pay for entering it.
_SHORTEST_RUN = 24
#: The most rows that pass over a tile together.
_GROUP = 512
_AHEAD = 2


def matmul(matrix: Csr, dense: Tensor, out: Tensor) -> None:
    n_threads = threads_for(matrix.nnz * dense.shape[1] * dense.itemsize)
    n_groups = n_threads * max(2, _divide_up(matrix.n_rows, n_threads * _GROUP))
    group = max(1, _divide_up(matrix.n_rows, n_groups))
    tile = _divide_up(matrix.n_columns, _tiles(matrix, dense))
    launch(_matmul, n_threads, *_source(matrix), dense, out, dense.shape[1], _LINES, tile, group)


def matmul_transposed(matrix: Csr, dense: Tensor, out: Tensor) -> None:
    n_threads = threads_for(matrix.nnz * dense.shape[1] * dense.itemsize)
    tile = _divide_up(matrix.n_columns, n_threads * _divide_up(_tiles(matrix, out), n_threads))
    launch(_matmul_transposed, n_threads, *_source(matrix), dense, out, out.shape[1], _LINES, tile)


def gram(matrix: Csr, out: Tensor) -> None:
    """Row `j` of the result stays in L1 while every sparse row that has column `j` adds to it."""
    starts = matrix.indptr.new_zeros(matrix.n_columns + 2)
    tails = matrix.indptr.new_empty(matrix.nnz, 2, dtype=torch.int32)
    launch(_tails_by_column, 1, *_source(matrix), starts, tails)
    n_threads = threads_for(matrix.nbytes)
    launch(_gram, n_threads, matrix.indices, matrix.data, matrix.n_columns, starts, tails, out)


def _source(matrix: Csr) -> tuple[Tensor, Tensor, Tensor, int, int]:
    return matrix.indptr, matrix.indices, matrix.data, matrix.n_rows, matrix.n_columns


def _tiles(matrix: Csr, table: Tensor) -> int:
    panel_bytes = min(table.shape[1] * table.itemsize, _LINES * LINE)
    wanted = _divide_up(matrix.n_columns * panel_bytes, _TILE_BYTES)
    return max(1, min(wanted, matrix.nnz // max(1, matrix.n_rows * _SHORTEST_RUN)))


def _divide_up(total: int, size: int) -> int:
    return -(-total // size)


@njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, fastmath={"reassoc"})
def _dot(vector: Pointer, indices: Pointer, values: Pointer, first: int, end: int) -> float:
    total = like(values, 0)
    for entry in range(first, end):
        total += values[entry] * vector[indices[entry]]
    return total


@inlined
def _matmul(
    work: Pointer, indptr: Pointer, indices: Pointer, values: Pointer, n_rows: int, n_columns: int,
    dense: Pointer, out: Pointer, width: int, most_lines: int, tile: int, group: int,
) -> None:  # fmt: skip
    cursors, lanes = on_stack(indptr, _GROUP), LINE // item_size(out)
    first, last = claim(work, n_rows, group)
    while first < last:
        count = last - first
        if width == 1:
            for row in range(first, last):
                out[row] += _dot(dense, indices, values, indptr[row], indptr[row + 1])
        for offset in range(0, width - 1, most_lines * lanes):
            lines, table = min(most_lines, (width - offset) // lanes), advance(dense, offset)
            for k in range(count):
                cursors[k] = indptr[first + k]
            for left in range(0, n_columns, tile):
                for k in range(count):
                    prefetch_entries(indices, values, cursors[min(k + _AHEAD, count - 1)])
                    panel, end = advance(out, (first + k) * width + offset), indptr[first + k + 1]
                    cursors[k] = collect(
                        panel, lines, table, width, indices, values, cursors[k], end, left + tile
                    )
        first, last = claim(work, n_rows, group)


@inlined
def _matmul_transposed(
    work: Pointer, indptr: Pointer, indices: Pointer, values: Pointer, n_rows: int, n_columns: int,
    dense: Pointer, out: Pointer, width: int, most_lines: int, tile: int,
) -> None:  # fmt: skip
    cursors, lanes = on_stack(indptr, _GROUP), LINE // item_size(out)
    left, right = claim(work, n_columns, tile)
    while left < right:
        for first in range(0, n_rows, _GROUP):
            count = min(_GROUP, n_rows - first)
            for k in range(count):  # in a loop of their own, the searches' cache misses overlap
                cursors[k] = first_from(indices, indptr[first + k], indptr[first + k + 1], left)
            if width == 1:
                for k in range(count):
                    entry, end, factor = cursors[k], indptr[first + k + 1], dense[first + k]
                    while entry < end and indices[entry] < right:
                        out[indices[entry]] += factor * values[entry]
                        entry += 1
            for offset in range(0, width - 1, most_lines * lanes):
                lines, table = min(most_lines, (width - offset) // lanes), advance(out, offset)
                for k in range(count):
                    prefetch_entries(indices, values, cursors[min(k + _AHEAD, count - 1)])
                    panel, end = advance(dense, (first + k) * width + offset), indptr[first + k + 1]
                    spread(panel, lines, table, width, indices, values, cursors[k], end, right)
        left, right = claim(work, n_columns, tile)


@inlined
def _tails_by_column(
    work: Pointer, indptr: Pointer, indices: Pointer, values: Pointer, n_rows: int, n_columns: int,
    starts: Pointer, tails: Pointer,
) -> None:  # fmt: skip
    """A counting sort. Column `j` gets ``tails[starts[j]:starts[j + 1]]``: (entry, row's end)."""
    for entry in range(indptr[n_rows]):
        starts[indices[entry] + 2] += 1
    for column in range(n_columns):
        starts[column + 2] += starts[column + 1]
    for row in range(n_rows):
        end = indptr[row + 1]
        for entry in range(indptr[row], end):
            at = starts[indices[entry] + 1]
            starts[indices[entry] + 1] = at + 1
            tails[2 * at], tails[2 * at + 1] = entry, end


@inlined
def _add_scaled(
    sums: Pointer, factor: float, indices: Pointer, values: Pointer, count: int
) -> None:
    """A row's columns differ, so four sums may be read before any is written."""
    for k in range(0, count - 3, 4):
        a, b, c, d = indices[k], indices[k + 1], indices[k + 2], indices[k + 3]
        sums[a], sums[b], sums[c], sums[d] = (
            sums[a] + factor * values[k],
            sums[b] + factor * values[k + 1],
            sums[c] + factor * values[k + 2],
            sums[d] + factor * values[k + 3],
        )
    for k in range(count & ~3, count):
        sums[indices[k]] += factor * values[k]


@inlined
def _gram(
    work: Pointer, indices: Pointer, values: Pointer, n_columns: int, starts: Pointer,
    tails: Pointer, out: Pointer,
) -> None:  # fmt: skip
    column, _ = claim(work, n_columns, 1)
    while column < n_columns:
        sums, last = advance(out, column * n_columns), starts[column + 1]
        for at in range(starts[column], last):
            prefetch_entries(indices, values, tails[2 * min(at + _AHEAD, last - 1)])
            first, end = tails[2 * at], tails[2 * at + 1]
            _add_scaled(
                sums, values[first], advance(indices, first), advance(values, first), end - first
            )
        column, _ = claim(work, n_columns, 1)
