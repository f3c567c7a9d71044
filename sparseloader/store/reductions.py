"""Sums, means, variances and counts of a matrix's rows or columns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..kernels.csr import accumulator_type
from ..kernels.form import Form
from .matrix import Matrix

# A variance under this share of the squared mean has lost half its digits to cancellation.
_ILL_CONDITIONED = 1e-8


@dataclass(frozen=True, eq=False)
class Stats:
    """Statistics of each row or each column, zeros included, as tensors on the store's device.

    Attributes
    ----------
    sum, mean : float64
    var : float64
        The variance with ``ddof=1``; 0 where there are fewer than two values.
    nnz : int64
        How many values are not zero.
    """

    sum: Tensor
    mean: Tensor
    var: Tensor
    nnz: Tensor


def stats(matrix: Matrix, axis: int, rows: np.ndarray | None = None) -> Stats:
    """Statistics of the columns (`axis` 0) or rows (1), over all rows or only `rows`.

    A column's statistics cover all shards.
    """
    count, total, squares, nonzero = sums(matrix, axis, rows)
    mean = total / max(count, 1)
    spread = squares - total * mean
    if bool((spread < _ILL_CONDITIONED * squares).any()):
        # About the mean, nothing large is left to cancel.
        _, residue, squares, _ = sums(matrix, axis, rows, center=mean)
        spread = squares - residue * residue / count
        mean = mean + residue.nan_to_num(0, 0, 0) / count
    return Stats(total, mean, spread.clamp(min=0) / max(count - 1, 1), nonzero.round().long())


def sums(
    matrix: Matrix, axis: int, rows: np.ndarray | None = None, center: Tensor | None = None
) -> tuple[int, Tensor, Tensor, Tensor]:
    """The number of terms, and the sums of ``y - center``, of its square and of ``y != 0``."""
    n_rows, n_columns = matrix.shape[0] if rows is None else len(rows), matrix.shape[1]
    size, count = (n_rows, n_columns) if axis else (n_columns, n_rows)
    real = accumulator_type(matrix.device)
    middle = torch.zeros(size, dtype=real, device=matrix.device) if center is None else center
    stored = _over_stored(matrix, axis, rows, center, size)
    if not axis:
        stored, count = matrix.across_ranks(stored), sum(matrix.from_all_ranks(count))
    fill, absent = matrix.fill, count - stored[3]
    if fill is None or not axis:
        # Every absent entry of one sum has the same value.
        value = torch.zeros_like(middle) if fill is None else fill
        rest = torch.stack([value - middle, (value - middle) ** 2, value != 0]) * absent
    else:
        # A row of nothing but fill values, less those at the places where this row has entries.
        as_fill = Form(binarize=True, column_factor=fill)
        spread, offset = ((fill - fill.mean()) ** 2).sum(), fill.mean() - middle
        nonzero = (fill != 0).sum().expand(size)
        whole = torch.stack([count * offset, spread + count * offset**2, nonzero])
        rest = whole - _over_stored(matrix.with_form(as_fill), axis, rows, center, size)[:3]
    total, squares, nonzero = stored[:3] + rest
    return count, total, squares, nonzero


def _over_stored(
    matrix: Matrix, axis: int, rows: np.ndarray | None, center: Tensor | None, size: int
) -> Tensor:
    total = torch.zeros(4, size, dtype=accumulator_type(matrix.device), device=matrix.device)
    for block in matrix.blocks(rows):
        span = block.span if axis else slice(None)
        middle = None if center is None else center[span]
        total[:, span] += matrix.backend.moments(block.csr, block.form, axis, middle)
    return total
