"""Adding entries to their columns' histograms.

A thread takes a strip of columns through all the rows. So no two write to the same bin, and the
strip's bins stay in the cache.
"""

from __future__ import annotations

import torch
from numba import int64
from torch import Tensor

from ..csr import Csr
from ..histogram import Histograms
from .compiler import claim, launch
from .intrinsics import Pointer, address, reinterpret
from .numbers import inlined
from .threads import threads_for

#: A strip has this many columns, or more if a row would then have too few entries to be worth
#: searching for.
_STRIP, _ENTRIES_A_SEARCH = 512, 32
_LOWEST = -(2**63)


def histogram(matrix: Csr, copies: Tensor | None, out: Histograms) -> None:
    n_threads, n_rows, n_columns = threads_for(matrix.nbytes), matrix.n_rows, matrix.n_columns
    n_strips = min(n_columns // _STRIP, matrix.nnz // max(1, _ENTRIES_A_SEARCH * n_rows))
    launch(
        _histogram, n_threads, matrix.indptr, matrix.indices, matrix.data, n_rows, n_columns,
        n_columns // max(n_strips, n_threads) + 1, torch.int64 if copies is None else copies,
        out.low, out.high, out.start, out.scale, len(out.counts) - 1,
        out.counts, out.least, out.greatest,
    )  # fmt: skip


@inlined
def _histogram(
    work: Pointer, indptr: Pointer, indices: Pointer, data: Pointer, n_rows: int, n_columns: int,
    strip: int, copies: Pointer, low: Pointer, high: Pointer, start: Pointer, scale: Pointer,
    n_bins: int, counts: Pointer, least: Pointer, greatest: Pointer,
) -> None:  # fmt: skip
    left, right = claim(work, n_columns, strip)
    while left < right:
        for row in range(n_rows):
            first, end = _search(indices, indptr[row], indptr[row + 1], left), indptr[row + 1]
            for entry in range(first, end):
                column, y = int64(indices[entry]), data[entry]
                if column >= right:
                    break
                if (y == 0) | (y < low[column]) | (y > high[column]):
                    continue
                bits = reinterpret(y, int64)
                ordered = (_LOWEST - bits if bits < 0 else bits) >> 2
                place = (ordered - start[column]) * scale[column]
                chosen = int64(min(max(place, 0.0), n_bins - 1.0)) if y == y else n_bins
                cell = chosen * n_columns + column
                counts[cell] += copies[entry] if address(copies) else 1
                least[cell], greatest[cell] = min(least[cell], y), max(greatest[cell], y)
        left, right = claim(work, n_columns, strip)


@inlined
def _search(indices: Pointer, first: int, end: int, column: int) -> int:
    """The first entry whose column is at least this."""
    while first < end:
        middle = (first + end) >> 1
        first, end = (middle + 1, end) if indices[middle] < column else (first, middle)
    return first
