"""Checking rows that a store gathers against its source."""

from __future__ import annotations

import numpy as np

from ..errors import FormatError
from ..kernels.csr import accumulator_type
from ..store.store import CSRStore
from .source import Source

_SAMPLE = 256


def compare_sampled_rows(store: CSRStore, source: Source) -> int:
    """Read `source` again and raise unless sampled rows agree. Returns how many were compared."""
    n_rows, dtype = len(store), accumulator_type(store.device)
    if store.shape != source.shape:
        raise FormatError(
            f"{source.name}: it has shape {source.shape}, and its store {store.shape}"
        )
    sample = np.random.default_rng(0).choice(n_rows, min(n_rows, _SAMPLE), replace=False)
    rows, top = np.union1d(sample, [0, n_rows - 1]) if n_rows else sample, 0
    for block in source.blocks():
        indptr, indices, data = (
            array.numpy() for array in (block.indptr, block.indices, block.data)
        )
        for row in rows[(rows >= top) & (rows < top + block.n_rows)].tolist():
            found = store.gather(row, dtype=dtype).cpu().numpy()
            expected = np.zeros_like(found)
            entries = slice(indptr[row - top], indptr[row - top + 1])
            expected[indices[entries]] = data[entries]
            if not np.array_equal(found, expected, equal_nan=True):
                raise FormatError(
                    f"{source.name}: row {row:,} differs in the store on {store.device}"
                )
        top += block.n_rows
    return len(rows)
