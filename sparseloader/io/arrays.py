"""Canonical row blocks from arrays in each common layout, wherever those arrays are kept."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import FormatError
from ..kernels.csr import Csr
from ..prefetch import map_ahead
from ..store.layouts.canonical import canonical, checked_indptr, index_dtype
from ..store.layouts.value_types import check_value_type
from .sorting import Entries, sorted_blocks, spans
from .source import require_claim

#: Anything with `shape` and `dtype` whose slices are numpy arrays, and can be taken on any thread.
Array = Any

BLOCK_NNZ = 1 << 20
#: A band of a dense array's chunks is read whole up to this size, and past it tile by tile.
BAND_BYTES = 1 << 26
_MAX_CHUNK_NNZ = 1 << 21


@dataclass(frozen=True)
class Compressed:
    """CSR or CSC arrays. Making one checks their lengths, and reads nothing."""

    stored_as: str
    shape: tuple[int, int]
    indptr: Array
    indices: Array
    data: Array

    def __post_init__(self) -> None:
        check_value_type(self.data.dtype)
        n_lines, what = (
            (self.shape[0], "rows") if self.stored_as == "csr" else (self.shape[1], "columns")
        )
        if tuple(self.indptr.shape) != (n_lines + 1,):
            raise FormatError(
                f"it claims {n_lines:,} {what}, and indptr has shape {tuple(self.indptr.shape)} "
                f"instead of ({n_lines + 1},)"
            )
        _check_lengths(indices=self.indices, data=self.data)

    @property
    def stored(self) -> int:
        return int(self.data.shape[0])

    def blocks(self, scratch: Path | None) -> Iterator[Csr]:
        offsets = checked_indptr(self.indptr[:], self.stored)
        for start in range(offsets[-1], self.stored, BLOCK_NNZ):  # padding is harmless
            if self.data[start : start + BLOCK_NNZ].any():
                raise FormatError(
                    f"indptr ends at {offsets[-1]:,}, which leaves out some of the {self.stored:,} "
                    "stored entries. A 32-bit overflow in the program that wrote it can do this."
                )

        def rows(span: tuple[int, int]) -> Csr:
            bounds = offsets[span[0] : span[1] + 1]
            entries = slice(int(bounds[0]), int(bounds[-1]))
            indices, data = self.indices[entries], self.data[entries]
            return canonical(bounds - bounds[0], indices, data, self.shape[1])

        def columns(start: int) -> Entries:
            stop = min(start + step, int(offsets[-1]))
            first, last = np.searchsorted(offsets, [start, stop], side="right") - 1
            lengths = np.diff(offsets[first : last + 2].clip(start, stop))
            numbers = np.arange(first, first + len(lengths), dtype=np.int32)
            return self.indices[start:stop], np.repeat(numbers, lengths), self.data[start:stop]

        # A chunk that two blocks share is decoded twice, so blocks span several.
        chunk = max(_chunks(self.indices)[0], _chunks(self.data)[0])
        step = max(BLOCK_NNZ, chunk, min(4 * chunk, _MAX_CHUNK_NNZ))
        if self.stored_as == "csr":
            yield from map_ahead(rows, spans(offsets, step), 32 * step)
        else:
            step = chunk * max(1, BLOCK_NNZ // chunk)
            pieces = map_ahead(columns, range(0, offsets[-1], step), 64 * step)
            yield from sorted_blocks(pieces, self.shape, scratch)


@dataclass(frozen=True)
class Coordinates:
    """COO arrays."""

    shape: tuple[int, int]
    rows: Array
    columns: Array
    data: Array
    stored_as = "coo"

    def __post_init__(self) -> None:
        check_value_type(self.data.dtype)
        _check_lengths(rows=self.rows, columns=self.columns, data=self.data)

    @property
    def stored(self) -> int:
        return int(self.data.shape[0])

    def blocks(self, scratch: Path | None) -> Iterator[Csr]:
        cuts = (slice(start, start + BLOCK_NNZ) for start in range(0, self.stored, BLOCK_NNZ))
        pieces = ((self.rows[cut], self.columns[cut], self.data[cut]) for cut in cuts)
        return sorted_blocks(pieces, self.shape, scratch)


@dataclass(frozen=True)
class Dense:
    """A 2-D array, read along its chunks so that each is decoded once."""

    shape: tuple[int, int]
    data: Array
    stored_as = "dense"
    stored = None

    def __post_init__(self) -> None:
        check_value_type(self.data.dtype)

    def blocks(self, scratch: Path | None) -> Iterator[Csr]:
        n_rows, width = self.shape[0], max(self.shape[1], 1)
        chunk_rows = max(1, min(_chunks(self.data)[0], n_rows))
        height = chunk_rows * max(1, BLOCK_NNZ // (chunk_rows * width))
        band_bytes, tops = height * width * self.data.dtype.itemsize, range(0, n_rows, height)
        if band_bytes <= BAND_BYTES or chunk_rows == 1:
            require_claim(2 * band_bytes, f"it claims rows of {width:,} values")
            bands = map_ahead(
                lambda top: self._band(top, height), tops, 2 * band_bytes + 24 * BLOCK_NNZ
            )
            return chain.from_iterable(bands)
        return chain.from_iterable(self._tiled_band(top, height, scratch) for top in tops)

    def _band(self, top: int, height: int) -> list[Csr]:
        band, n_columns = self.data[top : top + height], self.shape[1]
        step, blocks = max(1, BLOCK_NNZ // max(n_columns, 1)), []
        for start in range(0, len(band), step):
            rows = band[start : start + step]
            found = np.flatnonzero(rows != 0)
            firsts = np.arange(len(rows) + 1) * n_columns
            indptr = np.searchsorted(found, firsts)
            data = rows.ravel()[found]
            found -= np.repeat(firsts[:-1], np.diff(indptr))
            blocks.append(canonical(indptr, found.astype(index_dtype(n_columns)), data, n_columns))
        return blocks

    def _tiled_band(self, top: int, height: int, scratch: Path | None) -> Iterator[Csr]:
        height, chunk_columns = min(height, self.shape[0] - top), _chunks(self.data)[1]
        width = chunk_columns * max(1, BLOCK_NNZ // (chunk_columns * height))

        def read(left: int) -> tuple[int, np.ndarray]:
            return left, self.data[top : top + height, left : left + width]

        def pieces() -> Iterator[Entries]:
            tile_bytes = 2 * height * width * self.data.dtype.itemsize
            for left, tile in map_ahead(read, range(0, self.shape[1], width), tile_bytes):
                step = max(1, 2 * BLOCK_NNZ // tile.shape[1])
                for start in range(0, height, step):
                    part = tile[start : start + step]
                    found = np.flatnonzero(part != 0)
                    rows, columns = np.divmod(found, part.shape[1])
                    yield rows + start, columns + left, part.ravel()[found]

        return sorted_blocks(pieces(), (height, self.shape[1]), scratch)


Stored = Compressed | Coordinates | Dense


def _chunks(array: Array) -> tuple[int, ...]:
    try:
        return getattr(array, "chunks", None) or (1, 1)
    except NotImplementedError:  # zarr's rectilinear chunks
        return tuple(max(sizes, default=1) for sizes in array.read_chunk_sizes)


def _check_lengths(**arrays: Array) -> None:
    shapes = {name: tuple(array.shape) for name, array in arrays.items()}
    if len(set(shapes.values())) > 1 or len(shapes["data"]) != 1:
        found = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise FormatError(
            f"its arrays must be 1-D and of one length, and their shapes are: {found}"
        )
