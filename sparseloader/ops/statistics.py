"""Statistics of each row, of each column, and of each column within groups of rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.csr import accumulator_type, widen
from ..kernels.memory import upload
from ..store import reductions
from ..store.devices import require
from ..store.labels import group_codes
from ..store.matrix import Matrix
from ..store.reductions import Stats
from ..store.store import CSRStore

_FUNCTIONS = ("sum", "mean", "var", "count_nonzero")
_TABLES = 4  # of the result's size, alive at once
_BLOCK_NNZ = 1 << 20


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
    return reductions.row_stats(matrix_of(store, "row_stats"))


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
    return reductions.column_stats(matrix_of(store, "column_stats"))


def aggregate(store: CSRStore, by: Any, func: str = "sum") -> Tensor:
    """One statistic of every column within each group of rows.

    On a shard, every rank must call it, and gets the result over all ranks' rows.

    Parameters
    ----------
    store
        A store or view.
    by
        The name of a column of `obs`, or one label a row. Rows with no label are left out.
    func
        ``"sum"``, ``"mean"``, ``"var"`` (``ddof=1``) or ``"count_nonzero"``.

    Returns
    -------
    Tensor
        `[groups, columns]` in float64, or int64 for counts. Groups come in the order of
        ``pandas.Categorical(labels).categories``, and one with no rows gives zeros.

    Examples
    --------
    >>> store = sl.load(np.array([[1, 0], [0, 2], [4, 0]]), device="cpu", obs={"k": list("bab")})
    >>> sl.ops.aggregate(store, "k")
    tensor([[0., 2.],
            [5., 0.]], dtype=torch.float64)
    """
    matrix = matrix_of(store, "aggregate")
    if func not in _FUNCTIONS:
        raise ValueError(f"func must be one of {', '.join(map(repr, _FUNCTIONS))}, not {func!r}")
    codes, n_groups = group_codes(store._obs, len(store), by, "by", matrix.shard)
    real, device, n_columns = accumulator_type(matrix.device), matrix.device, matrix.shape[1]
    what = f"Aggregating {n_groups:,} groups of {n_columns:,} columns"
    require(_TABLES * n_groups * n_columns * real.itemsize, device, what, "Use fewer groups.")
    sizes = upload(np.bincount(codes[codes >= 0], minlength=n_groups), device).to(real)[:, None]
    fill = sizes.new_zeros(n_columns) if matrix.fill is None else matrix.fill

    def total(center: Tensor | None = None) -> Tensor:
        """Each group's sum of ``y``, of ``y != 0``, or of ``(y - center) ** 2``."""
        sums = sizes.new_zeros(n_groups * n_columns)
        needs_absent = center is not None or matrix.fill is not None
        absent = sizes.repeat(1, n_columns) if needs_absent else None
        for cells, y in _entries(matrix, codes):
            sums.index_add_(0, cells, term(y, None if center is None else center.view(-1)[cells]))
            if absent is not None:
                absent.view(-1).index_add_(0, cells, torch.full_like(y, -1))
        sums = sums.view(n_groups, n_columns)
        if absent is not None:
            sums.addcmul_(absent, term(fill, center))
        return matrix.across_ranks(sums)

    def term(y: Tensor, center: Tensor | None) -> Tensor:
        if center is not None:
            return (y - center).square_()
        return (y != 0).to(real) if func == "count_nonzero" else y

    if func in ("sum", "count_nonzero"):
        return total() if func == "sum" else total().round_().long()
    counts = matrix.across_ranks(sizes.clone())
    mean = total() / counts.clamp(min=1)
    return mean if func == "mean" else total(mean) / (counts - 1).clamp(min=1)


def _entries(matrix: Matrix, codes: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
    """The stored values of labelled rows, and their places in the flattened result."""
    rows = np.flatnonzero(codes >= 0)
    starts = upload(codes[rows] * matrix.shape[1], matrix.device)
    for block in matrix.blocks(None if len(rows) == len(codes) else rows, max_nnz=_BLOCK_NNZ):
        csr = block.csr
        cells = starts[block.span].repeat_interleave(csr.indptr.diff(), output_size=csr.nnz)
        cells += widen(csr.indices, torch.int32)
        yield cells, matrix.values(block, accumulator_type(matrix.device))


def matrix_of(store: Any, operation: str) -> Matrix:
    if not isinstance(store, CSRStore):
        raise TypeError(
            f"{operation}() takes a store from sparseloader.load(), not {type(store).__name__}"
        )
    return store._matrix
