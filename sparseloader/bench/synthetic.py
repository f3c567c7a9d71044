"""Count matrices shaped like single-cell data, made from a seed."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

_BLOCK_NNZ = 1 << 22
_POPULARITY_SKEW = 0.7
_ROW_SPREAD = 0.4
_MARKERS = 100
_MARKER_RATE = 0.3


def synthetic_counts(n_rows: int, n_columns: int, nnz_per_row: int, seed: int = 0) -> sp.csr_matrix:
    """A float32 matrix with log-normal row lengths, skewed column popularity and small counts.

    Columns are ranked at random. A row of length `k` takes one column from each of `k` strata of
    the ranking, and the strata widen with rank, so that no column is drawn twice.
    """
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(np.log(nnz_per_row) - _ROW_SPREAD**2 / 2, _ROW_SPREAD, n_rows)
    lengths = np.clip(lengths.round(), 1, n_columns).astype(np.int64)
    indptr = np.concatenate([[0], np.cumsum(lengths)])
    indices, data = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.float32)
    column_of_rank = rng.permutation(n_columns).astype(np.int32)
    step = max(1, _BLOCK_NNZ // nnz_per_row)
    for start in range(0, n_rows, step):
        offsets = indptr[start : start + step + 1] - indptr[start]
        k = np.repeat(np.diff(offsets), np.diff(offsets)).astype(np.float32)
        stratum = np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))
        quantile = (stratum.astype(np.float32) + rng.random(len(k), np.float32)) / k
        spread = quantile ** np.float32(1 / (1 - _POPULARITY_SKEW)) * (n_columns - k)
        ranks = np.minimum(stratum + spread.astype(np.int64), n_columns - 1)
        # Geometric counts, larger in the popular columns.
        scale = np.float32(0.7) + np.float32(20) / np.sqrt(ranks.astype(np.float32) + 1)
        counts = 1 + np.floor(rng.standard_exponential(len(k), np.float32) * scale)
        block = sp.csr_matrix(
            (counts, column_of_rank[ranks], offsets), (len(offsets) - 1, n_columns)
        )
        block.sort_indices()
        span = slice(indptr[start], indptr[start] + offsets[-1])
        indices[span], data[span] = block.indices, block.data
    matrix = sp.csr_matrix((data, indices, indptr), (n_rows, n_columns))
    matrix.sum_duplicates()
    return matrix


def labelled_counts(
    n_rows: int, n_columns: int, nnz_per_row: int, n_labels: int, seed: int = 0
) -> tuple[sp.csr_matrix, np.ndarray]:
    """`synthetic_counts` with a label for each row, whose own few columns get a few more counts."""
    rng = np.random.default_rng([seed, 1])
    codes = rng.integers(n_labels, size=n_rows)
    markers = rng.integers(n_columns, size=(n_labels, _MARKERS))
    rows, which = np.nonzero(rng.random((n_rows, _MARKERS)) < _MARKER_RATE)
    counts = rng.integers(1, 5, len(rows)).astype(np.float32)
    extra = sp.csr_matrix((counts, (rows, markers[codes[rows], which])), (n_rows, n_columns))
    names = np.array([f"type {code}" for code in range(n_labels)])
    return synthetic_counts(n_rows, n_columns, nnz_per_row, seed) + extra, names[codes]
