"""Seurat 3's variable columns: the variance of counts, against a loess curve over their mean."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..errors import warn
from ..store.layouts.value_types import ValueRange
from ..store.matrix import Matrix
from ..store.reductions import column_stats, column_sums
from ..store.views import algebra, entrywise

# A local parabola needs this many points. With none at all, the library crashes the process.
_FEWEST_POINTS = 4
# Scores are rounded, so that the order of summation, which differs by device, breaks no tie.
_DECIMALS = 9


def ranking(
    matrix: Matrix, batches: Sequence[np.ndarray | None], n_top: int, span: Any, votes_first: bool
) -> np.ndarray:
    """The columns that any batch has among its best `n_top`, best first."""
    if isinstance(span, bool) or not isinstance(span, Real) or not 0 < float(span) <= 1:
        raise ValueError(f"span is a share of the columns, over 0 and at most 1, not {span!r}")
    try:
        from skmisc.loess import loess
    except ImportError as error:
        raise ImportError(
            "the seurat_v3 flavours need scikit-misc: pip install 'sparseloader[loess]'"
        ) from error
    picks = []
    for rows in batches:
        count = sum(matrix.from_all_ranks(matrix.shape[0] if rows is None else len(rows)))
        if count > 1:
            scores = _scores(matrix, rows, count, loess, float(span))
            picks.append(pd.Series(np.argsort(-scores, kind="stable")[:n_top].copy()))
    if not picks:
        raise ValueError("highly_variable() needs at least 2 rows, in one batch, to fit on")
    if not _are_counts(matrix):
        warn(
            "the seurat_v3 flavours take raw counts, and these values aren't all whole and "
            "positive. Give highly_variable() the store before any transform, or for logged "
            "values, pass flavor='seurat'."
        )
    columns = pd.concat(picks)
    ranks = pd.Series(columns.index).groupby(columns.to_numpy())
    median, votes = ranks.median(), ranks.size()
    order = np.lexsort((median, -votes) if votes_first else (-votes, median))
    return median.index.to_numpy()[order]


def _scores(
    matrix: Matrix, rows: np.ndarray | None, count: int, loess: Any, span: float
) -> np.ndarray:
    """Each column's variance as a multiple of the curve's, with counts clipped at ``sqrt(count)``
    of the curve's deviations above the mean."""
    stats = column_stats(matrix, rows)
    mean, variance = (vector.cpu().double().numpy() for vector in (stats.mean, stats.var))
    varies = variance > 0
    if len(bad := np.flatnonzero(~np.isfinite(mean + variance) | (varies & (mean <= 0)))):
        raise ValueError(
            f"the seurat_v3 flavours take raw counts, and column {bad[0]} has negative values, NaN "
            "or infinity"
        )
    expected = np.ones(len(mean))
    points = np.log10(mean[varies]), np.log10(variance[varies])
    expected[varies] = 10 ** _curve(*points, count, loess, span)
    high = torch.from_numpy(np.maximum(mean + np.sqrt(expected * count), 0)).to(stats.mean)
    clipped = matrix.with_form(algebra.clip(matrix.form, torch.full_like(high, -torch.inf), high))
    total, squares, _ = column_sums(clipped, rows)[1].cpu().double().numpy()
    spread = np.where(varies, count * mean**2 + squares - 2 * total * mean, 0)
    return (spread / ((count - 1) * expected)).round(_DECIMALS)


def _curve(x: np.ndarray, y: np.ndarray, count: int, loess: Any, span: float) -> np.ndarray:
    failure = ValueError(
        f"no loess curve with span={span:g} fits the {len(x):,} columns that vary in a batch of "
        f"{count:,} rows: too few of them have different means. Pass a larger span, leave out the "
        "columns that few rows have or the smallest batches, or use flavor='seurat'."
    )
    if len(x) * span < _FEWEST_POINTS:
        raise failure
    model = loess(x, y, span=span, degree=2)
    try:
        model.fit()
    except ValueError as error:
        raise failure from error
    return np.array(model.outputs.fitted_values)


def _are_counts(matrix: Matrix) -> bool:
    if entrywise.holds_integers(matrix) and not matrix.layout.value_type.is_signed:
        return True
    ranges = (ValueRange.of(csr.data) for csr in entrywise.value_blocks(matrix, matrix.value_type))
    return all(seen.whole and seen.low >= 0 for seen in ranges)
