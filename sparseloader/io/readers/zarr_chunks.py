"""Telling a zarr chunk that was lost from one that was left out.

zarr doesn't write a chunk that holds only the fill value, and reads any absent chunk as that
value. So an absent chunk is believed only where a writer is likely to have had nothing but zeros.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import FormatError
from ...store.layouts.canonical import checked_indptr
from ..arrays import BLOCK_NNZ, Compressed

# Fewer stored zeros than this can fill a chunk by chance: an array's last chunk may be tiny.
_SUSPECT_ZEROS = 16


def check_matrix(matrix: Compressed) -> None:
    _check_offsets(matrix)
    offsets = None
    for start, stop in _absent(matrix.indices):
        offsets = checked_indptr(matrix.indptr[:], matrix.stored) if offsets is None else offsets
        first, last = np.searchsorted(offsets, [start, stop], side="right")
        if (np.diff(offsets[first - 1 : last + 1].clip(start, stop)) > 1).any():
            raise _lost(matrix.indices, start)  # a line has the index 0 only once
    for start, stop in _absent(matrix.data):
        n_values = min(stop, int(matrix.indptr[-1])) - start  # the rest is padding
        if n_values >= _SUSPECT_ZEROS:
            raise FormatError(
                f"{_lost(matrix.data, start)} If its {n_values:,} values were all stored zeros, "
                "which zarr doesn't write, load anndata.read_zarr(path) instead."
            )
        if n_values > 0:
            warnings.warn(
                f"{matrix.data.store_path}: the chunk at {start:,} is absent, so its {n_values} "
                "values are read as zeros, or as its fill value. If that is wrong, copy it again.",
                stacklevel=1,
            )


def check_names(array: Any) -> None:
    """Row names and categories differ, so several of them are never the fill value."""
    for start, stop in _absent(array):
        if stop - start > 1:
            raise _lost(array, start)


def _check_offsets(matrix: Compressed) -> None:
    """Zeros belong at the start only. If they aren't real, the lines that they bound merge."""
    n_zeros = 0
    for start, stop in _absent(matrix.indptr):
        if matrix.indptr[n_zeros:start].any():
            raise _lost(matrix.indptr, start)
        n_zeros = stop
    if n_zeros:
        end = matrix.stored if n_zeros == matrix.indptr.shape[0] else int(matrix.indptr[n_zeros])
        line = matrix.indices[: min(end, BLOCK_NNZ)]
        if len(np.unique(line)) < len(line) and matrix.data[: len(line)].any():
            raise _lost(matrix.indptr, 0)


def _absent(array: Any) -> Iterator[tuple[int, int]]:
    """The ranges of a 1-D zarr array that have no file; none for anything else.

    Of a sharded array only whole shards count, since each records what was left out of it.
    """
    if not hasattr(array, "store_path") or array.ndim != 1:
        return
    from zarr.core.sync import sync

    async def listed() -> set[str]:
        return {key async for key in array.store.list_prefix(array.path)}

    keys, length, step = sync(listed()), array.shape[0], (array.shards or array.chunks)[0]
    for start in range(0, length, max(step, 1)):
        chunk = array.store_path / array.metadata.encode_chunk_key((start // step,))
        if chunk.path not in keys and not sync(chunk.exists()):  # listing skips linked folders
            yield start, min(start + step, length)


def _lost(array: Any, start: int) -> FormatError:
    return FormatError(f"the chunk of {array.path} at {start:,} is missing. Copy it all again.")
