"""The steps of a lazy view. Each holds what was fitted, and can be repeated on another matrix."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...kernels.csr import accumulator_type
from ..layouts.thinned import Renormalized, Wrapper, is_redrawn
from ..matrix import Matrix
from ..reductions import column_stats, positive_median, row_totals
from . import algebra
from .magnitudes import largest, piece_length

# A column whose deviation is under this share of its mean is constant but for rounding.
_CONSTANT = {torch.float64: 1e-12, torch.float32: 1e-6}


class Step(Protocol):
    def __call__(self, matrix: Matrix) -> Matrix: ...


@dataclass(frozen=True, eq=False)
class Log1p:
    def __call__(self, matrix: Matrix) -> Matrix:
        return matrix.with_form(algebra.log1p(matrix.form))


@dataclass(frozen=True, eq=False)
class Binarize:
    def __call__(self, matrix: Matrix) -> Matrix:
        if is_redrawn(matrix.layout) and not matrix.form.is_identity:
            matrix = replace(matrix, layout=Wrapper(matrix.layout))  # earlier norms no longer count
        return matrix.with_form(algebra.binarize(matrix.form))


@dataclass(frozen=True, eq=False)
class SelectColumns:
    columns: np.ndarray
    names: pd.Index
    #: What an absent name means, also in a store that this step is repeated on.
    missing: str
    copy: bool = True

    def __call__(self, matrix: Matrix) -> Matrix:
        # A copy of thinned counts would keep epoch 0's draw for good.
        return matrix.select_columns(self.columns, self.copy and not is_redrawn(matrix.layout))


@dataclass(frozen=True, eq=False)
class MultiplyColumns:
    factor: Tensor

    def __call__(self, matrix: Matrix) -> Matrix:
        return matrix.with_form(algebra.multiply_columns(matrix.form, _for(matrix, self.factor)))


@dataclass(frozen=True, eq=False)
class Add:
    shift: Tensor

    def __call__(self, matrix: Matrix) -> Matrix:
        return matrix.with_form(algebra.add(matrix.form, _for(matrix, self.shift)))


@dataclass(frozen=True, eq=False)
class GivenRowFactors:
    """Marks a chain that was multiplied by the user's own vector, which fits no other rows."""

    def __call__(self, matrix: Matrix) -> Matrix:
        raise ValueError(
            "this view was multiplied by a per-row vector, which says nothing about other rows. "
            "Call apply_to() on the view before that step, then multiply the result."
        )


@dataclass(frozen=True, eq=False)
class NormalizeTotal:
    target_sum: float

    @classmethod
    def fit(
        cls, matrix: Matrix, target_sum: float | None, rows: np.ndarray | None
    ) -> tuple[Step, Matrix]:
        """The step and its result, from one pass over the data."""
        if rows is not None:  # as int64 they would take as much as the totals
            rows = rows.astype(np.min_scalar_type(matrix.shape[0]))
        totals = _row_totals(matrix)
        if target_sum is None:
            target_sum = positive_median(matrix, totals, rows) or 1.0
        return cls(target_sum), normalized(matrix, totals, 1, target_sum)

    def __call__(self, matrix: Matrix) -> Matrix:
        return normalized(matrix, _row_totals(matrix), 1, self.target_sum)


@dataclass(frozen=True, eq=False)
class Scale:
    mean: Tensor | None
    deviation: Tensor
    max_value: float | None

    @classmethod
    def fit(
        cls, matrix: Matrix, zero_center: bool, max_value: float | None, rows: np.ndarray | None
    ) -> Step:
        fitted = column_stats(matrix, rows)
        _require_finite(fitted.mean + fitted.var, "column", "mean or variance")
        deviation = fitted.var.sqrt()
        deviation[deviation <= _CONSTANT[deviation.dtype] * fitted.mean.abs()] = 1
        return cls(fitted.mean if zero_center else None, deviation, max_value)

    def __call__(self, matrix: Matrix) -> Matrix:
        form, deviation = matrix.form, _for(matrix, self.deviation)
        if self.mean is not None:
            form = algebra.add(form, -_for(matrix, self.mean))
        form = algebra.multiply_columns(form, 1 / deviation)
        if self.max_value is not None:
            # As in scanpy, only centred values are limited from below.
            lowest = -torch.inf if self.mean is None else -self.max_value
            limits = (torch.full_like(deviation, limit) for limit in (lowest, self.max_value))
            form = algebra.clip(form, *limits)
        return matrix.with_form(form)


def _row_totals(matrix: Matrix) -> Tensor:
    algebra.require_unshifted(matrix.form, "normalize_total")
    vectors = matrix.form.vectors.values()
    if is_redrawn(matrix.layout) and any(bool((vector < 0).any()) for vector in vectors):
        raise ValueError(
            "normalize_total after thin() can't follow a negative factor, with which a row's total "
            "may cancel in some epoch. Normalise first, or call materialize() to fix the draw."
        )
    return row_totals(matrix)


def normalized(matrix: Matrix, norms: Tensor, power: int, target: float) -> Matrix:
    """Rows whose norm, a total or with `power` 2 a length, is `target` unless it was zero.

    `norms` becomes the factor, in place.
    """
    for piece in norms.div_(target).split(piece_length(len(norms))):
        # ``0 * piece`` keeps an infinite divisor from passing for a factor of zero.
        piece.copy_(torch.where(piece == 0, 1, 1 / piece + 0 * piece))
    _require_finite(norms, "row", "total" if power == 1 else "length")
    form = algebra.multiply_rows(matrix.form, norms)
    if is_redrawn(matrix.layout):
        matrix = replace(matrix, layout=Renormalized(matrix.layout, form, power, target))
    return matrix.with_form(form)


def _require_finite(statistic: Tensor, axis: str, meaning: str) -> None:
    if not math.isfinite(largest(statistic)):
        bad = (~statistic.isfinite()).nonzero()
        raise ValueError(
            f"factors must be finite, and the {meaning} of {axis} {int(bad[0])} is not: it holds "
            f"NaN or infinity ({len(bad):,} such {axis}s in all). Leave those out first."
        )


def _for(matrix: Matrix, vector: Tensor) -> Tensor:
    return vector.to(matrix.device, accumulator_type(matrix.device))


@dataclass(frozen=True, eq=False)
class Chain:
    """Steps, each with the names of the columns that it was given."""

    links: tuple[tuple[pd.Index, Step], ...] = ()
    #: Whether earlier steps are part of the stored values by now, and so can't be repeated.
    is_cut: bool = False

    @property
    def began_unnamed(self) -> bool:
        return bool(self.links) and is_unnamed(self.links[0][0])

    @property
    def changes_values(self) -> bool:
        """Whether its store's values are other than those that were loaded."""
        return self.is_cut or not all(isinstance(s, SelectColumns) for _, s in self.links)

    def then(self, columns: pd.Index, step: Step) -> Chain:
        return Chain((*self.links, (columns, step)), self.is_cut)


def is_unnamed(columns: pd.Index) -> bool:
    return columns.dtype.kind in "iu" and columns.equals(pd.RangeIndex(len(columns)))
