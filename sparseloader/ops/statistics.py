"""`row_stats` and `column_stats`."""

from __future__ import annotations

from ..store.reductions import Stats, stats
from ..store.store import CSRStore
from .arguments import matrix_of


def row_stats(store: CSRStore) -> Stats:
    """The sum, mean, variance and number of non-zeros of each row, zeros included.

    Returns
    -------
    Stats
        `.sum`, `.mean` and `.var` (``ddof=1``) in float64 and `.nnz` in int64, each `[rows]`.

    Examples
    --------
    >>> store = sl.load(np.array([[1, 0, 5], [0, 3, 0]]), device="cpu")
    >>> sl.ops.row_stats(store).mean
    tensor([2., 1.], dtype=torch.float64)
    """
    return stats(matrix_of(store, "row_stats"), 1)


def column_stats(store: CSRStore) -> Stats:
    """The sum, mean, variance and number of non-zeros of each column, zeros included.

    On a shard, every rank must call it, and gets the statistics of all ranks' rows.

    Returns
    -------
    Stats
        `.sum`, `.mean` and `.var` (``ddof=1``) in float64 and `.nnz` in int64, each `[columns]`.

    Examples
    --------
    >>> store = sl.load(np.array([[1, 0, 5], [2, 3, 0]]), device="cpu")
    >>> sl.ops.column_stats(store).nnz
    tensor([2, 1, 1])
    """
    return stats(matrix_of(store, "column_stats"), 0)
