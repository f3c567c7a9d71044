"""What the disk tier keeps in memory: where each row is in its files, and its checksum."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..store.devices import require
from .files import ArrayFile


@dataclass(frozen=True, eq=False)
class RowIndex:
    """Row `i` has ``spans[i + 1] - spans[i]`` items of each file, from ``starts[i]`` on.

    Offsets are uint32 where that holds them, so widen what is taken from them. For all the rows of
    a plain folder, the first three arrays are one, and the index takes 12 bytes a row.
    """

    starts: np.ndarray
    spans: np.ndarray
    indptr: np.ndarray
    checksums: np.ndarray | None
    #: The order of a packed folder's columns.
    columns: Tensor | None

    @classmethod
    def read(cls, files: Mapping[str, ArrayFile], nnz: int, subset: np.ndarray | None) -> RowIndex:
        """Of all rows, or of `subset`. Of the others, only a piece at a time is in memory."""
        n_rows = files["indptr"].shape[0] - 1 if subset is None else len(subset)
        what = f"The index of {files['indptr'].path.parent}"
        require(12 * n_rows, torch.device("cpu"), what, "Load a shard of it.")
        chosen = None if subset is None else _Chosen(subset)
        starts, indptr = _read_offsets(files["indptr"], nnz, chosen)
        spans, checksums, columns = indptr, None, None
        if "words" in files:
            starts, spans = _read_offsets(files["word_offsets"], files["words"].shape[0], chosen)
            columns = _read_columns(files["columns"])
        if "rows.checksums" in files:
            checksums = _read_checksums(files["rows.checksums"], chosen)
        return cls(starts, spans, indptr, checksums, columns)


class _Chosen:
    """Some rows, in any order."""

    def __init__(self, rows: np.ndarray) -> None:
        self._order = np.argsort(rows) if (rows[1:] < rows[:-1]).any() else None
        self.sorted = rows if self._order is None else rows[self._order]

    def among(self, first: int, count: int) -> tuple[Any, np.ndarray]:
        """Those among `count` rows from `first` on: their places, and their numbers from there."""
        places = slice(*self.sorted.searchsorted([first, first + count]))
        return places if self._order is None else self._order[places], self.sorted[places] - first


def _read_offsets(
    file: ArrayFile, end: int, chosen: _Chosen | None
) -> tuple[np.ndarray, np.ndarray]:
    """Where the rows start in their files, and their offsets once they are put end to end."""
    if chosen is None:
        offsets: np.ndarray = np.empty(file.shape, _offset_type(end))
        for first, piece in _rising(file, end):
            offsets[first : first + len(piece)] = piece
        return offsets[:-1], offsets
    starts: np.ndarray = np.empty(len(chosen.sorted), _offset_type(end))
    sizes = np.empty_like(starts)
    for first, piece in _rising(file, end):
        places, own = chosen.among(first, len(piece) - 1)
        starts[places], sizes[places] = piece[own], piece[own + 1] - piece[own]
    offsets = np.zeros(len(sizes) + 1, _offset_type(int(sizes.sum(dtype=np.int64))))
    np.cumsum(sizes, dtype=offsets.dtype, out=offsets[1:])
    return starts, offsets


def _offset_type(end: int) -> type:
    return np.uint32 if end < 2**32 else np.int64


def _rising(file: ArrayFile, end: int) -> Iterator[tuple[int, np.ndarray]]:
    """Offsets in pieces that overlap by one, each with the number of its first row."""
    first, start, last = 0, 0, None
    for piece in filter(len, file.pieces()):
        if last is None:
            start = piece[0]
        else:
            piece = np.append(last, piece)
        falls = piece[1:] < piece[:-1]
        if falls.any():
            raise file.damaged(f"is damaged: it falls at row {first + falls.argmax():,}")
        yield first, piece
        first, last = first + len(piece) - 1, piece[-1]
    if (start, last) != (0, end):
        raise file.damaged(f"starts at {start:,} and ends at {last:,}, not 0 and {end:,}")


def _read_checksums(file: ArrayFile, chosen: _Chosen | None) -> np.ndarray:
    if chosen is None:
        return file.read()
    checksums, first = np.empty(len(chosen.sorted), file.dtype), 0
    for piece in file.pieces():
        places, own = chosen.among(first, len(piece))
        checksums[places], first = piece[own], first + len(piece)
    return checksums


def _read_columns(file: ArrayFile) -> Tensor:
    columns = file.read()
    if not np.array_equal(np.sort(columns), np.arange(len(columns))):
        raise file.damaged(f"must name each of the {len(columns):,} columns once")
    return torch.from_numpy(columns)
