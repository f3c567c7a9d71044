"""Putting entries that come in any order into row order, in bounded memory.

Rows are cut into buckets. Each piece of entries is sorted by bucket and appended to a scratch
file as one run. A block of rows is then the same few buckets of every run.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

import numpy as np
import scipy.sparse as sp

from ..errors import FormatError
from ..kernels.csr import Csr
from ..store.layout import host_offsets
from .canonical import canonical, checked_indices, index_dtype, narrowed

#: Row numbers, column numbers and values, of one length and not yet checked.
Entries = tuple[np.ndarray, np.ndarray, np.ndarray]

BLOCK_NNZ = 1 << 20
_BUCKETS = 1 << 13
_SPOOLED_BYTES = 1 << 25


@dataclass(frozen=True)
class _Run:
    position: int
    record: np.dtype
    bucket_starts: np.ndarray


def sorted_blocks(
    pieces: Iterable[Entries], shape: tuple[int, int], scratch: Path | None
) -> Iterator[Csr]:
    """All rows of the matrix that has these entries, as canonical blocks."""
    n_rows, n_columns = shape
    shift = (max(n_rows - 1, 0) // _BUCKETS).bit_length()
    n_buckets = -((-n_rows) >> shift)
    with SpooledTemporaryFile(_SPOOLED_BYTES, dir=str(scratch) if scratch else None) as file:
        runs, totals, is_mask = [], np.zeros(n_buckets + 1, np.int64), False
        for piece in pieces:
            is_mask = piece[2].dtype == bool
            if len(piece[2]):
                runs.append(_write_run(file, piece, shape, shift, n_buckets))
                totals += runs[-1].bucket_starts
        # Each block reads from every run, so with very many runs blocks are larger.
        for first, last in spans(totals, BLOCK_NNZ * min(1 + len(runs) // 1024, 4)):
            top, bottom = first << shift, min(last << shift, n_rows)
            parts = [_read_run(file, run, first, last) for run in runs]
            rows, columns = (
                np.concatenate([np.empty(0, np.uint8), *(part[name] for part in parts)])
                for name in ("row", "column")
            )
            data = _joined([part["value"] for part in parts])
            del parts
            # Counting sort by row: each entry gets a column of its own, so scipy sums nothing.
            marks = np.ones(len(rows), bool), (rows.astype(np.int64) - top, np.arange(len(rows)))
            by_row = sp.coo_array(marks, (bottom - top, max(len(rows), 1))).tocsr()
            order, indptr = by_row.indices, by_row.indptr.astype(np.int64)
            data = data[order].astype(bool) if is_mask else data[order]
            yield canonical(indptr, columns[order], data, n_columns)


def spans(offsets: np.ndarray, most: int) -> list[tuple[int, int]]:
    """Ranges of the items that `offsets` bound, each with `most` entries at most or one item."""
    found, start = [], 0
    while start < len(offsets) - 1:
        stop = int(np.searchsorted(offsets, offsets[start] + most, side="right")) - 1
        found.append((start, min(max(stop, start + 1), start + most)))
        start = found[-1][1]
    return found


def _write_run(
    file: IO[bytes], piece: Entries, shape: tuple[int, int], shift: int, n_buckets: int
) -> _Run:
    rows, columns = checked_indices(piece[0], shape[0], "row"), checked_indices(piece[1], shape[1])
    data = narrowed(piece[2])
    row_type = np.dtype(np.int32 if shape[0] < 2**31 else np.int64)
    rows = rows.astype(row_type, copy=False)
    record = np.dtype([("row", row_type), ("column", index_dtype(shape[1])), ("value", data.dtype)])
    buckets = (rows >> shift).astype(np.uint16)
    order = np.argsort(buckets, kind="stable")  # a radix sort, for 16 bits
    run = np.empty(len(rows), record)
    for name, values in (("row", rows), ("column", columns), ("value", data)):
        run[name] = values[order]
    position = file.tell()
    file.write(run.view(np.uint8).data)
    starts = host_offsets(np.bincount(buckets, minlength=n_buckets))
    return _Run(position, record, starts.astype(np.min_scalar_type(-len(rows) - 1)))


def _read_run(file: IO[bytes], run: _Run, first: int, last: int) -> np.ndarray:
    start, stop = (int(run.bucket_starts[at]) * run.record.itemsize for at in (first, last))
    file.seek(run.position + start)
    return np.frombuffer(file.read(stop - start), run.record)


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """One array of values that were narrowed apart. Only int64 beside floats can lose digits."""
    joined = np.concatenate([np.empty(0, np.uint8), *parts])
    wide = [part for part in parts if part.dtype == np.int64 and joined.dtype.kind == "f"]
    with np.errstate(invalid="ignore"):
        if any((part.astype(np.float64).astype(np.int64) != part).any() for part in wide):
            raise FormatError("no type of a store holds all of these 64-bit integers exactly")
    return joined
