"""scikit-learn's steps: normalising rows, thresholds and tf-idf. They are lazy where they fit."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...kernels.csr import accumulator_type
from ...kernels.form import Form
from ..layouts.thinned import is_redrawn
from ..matrix import Matrix
from ..reductions import column_sums, row_totals
from . import algebra, entrywise
from .steps import Binarize, MultiplyColumns, Step, normalized

NORMS = ("l1", "l2", "max")


@dataclass(frozen=True, eq=False)
class Normalize:
    norm: str

    def __call__(self, matrix: Matrix) -> Matrix:
        algebra.require_unshifted(matrix.form, "normalize")
        if self.norm == "l2":
            return normalized(matrix, row_totals(matrix, power=2).sqrt_(), 2, 1.0)
        if self.norm == "l1" and _is_never_negative(matrix):
            return normalized(matrix, row_totals(matrix), 1, 1.0)
        cause = "the norm 'max'" if self.norm == "max" else "the norm 'l1' of negative values"
        _require_fixed(matrix, cause)
        return normalized(matrix, _magnitudes(matrix, self.norm), 1, 1.0)


@dataclass(frozen=True, eq=False)
class Threshold:
    """1 for the values over `threshold`, which isn't negative."""

    threshold: float

    def __call__(self, matrix: Matrix) -> Matrix:
        are_whole = entrywise.holds_integers(matrix)
        if _is_never_negative(matrix) and (self.threshold < 1 if are_whole else not self.threshold):
            return Binarize()(matrix)
        if are_whole and is_redrawn(matrix.layout):  # clip(x - floor(threshold), 0, 1)
            real = accumulator_type(matrix.device)
            zeros = torch.zeros(matrix.shape[1], dtype=real, device=matrix.device)
            shift = zeros - float(math.floor(self.threshold))
            return matrix.with_form(Form(shift=shift, low=zeros, high=zeros + 1))
        _require_fixed(matrix, "a threshold on transformed values")
        return entrywise.mapped(matrix, lambda y: y > self.threshold, "the threshold")


@dataclass(frozen=True, eq=False)
class TfIdf:
    """``1 + log(x)`` if `sublinear_tf`; then columns times `idf`; then rows to a `norm` of 1."""

    idf: Tensor | None
    norm: str | None = "l2"
    sublinear_tf: bool = False

    @classmethod
    def fit(
        cls,
        matrix: Matrix,
        rows: np.ndarray | None,
        norm: str | None,
        use_idf: bool,
        smooth_idf: bool,
        sublinear_tf: bool,
    ) -> Step:
        algebra.require_unshifted(matrix.form, "tfidf")
        if not use_idf:
            return cls(None, norm, sublinear_tf)
        count, (_, _, frequency) = column_sums(matrix, rows)
        extra = int(smooth_idf)
        idf = torch.log((extra + count) / (extra + frequency)) + 1
        return cls(idf.nan_to_num(0, 0, 0), norm, sublinear_tf)  # a column that no row has

    def __call__(self, matrix: Matrix) -> Matrix:
        algebra.require_unshifted(matrix.form, "tfidf")
        if self.sublinear_tf and (
            not matrix.form.binarize or matrix.form.vectors or matrix.form.log1p
        ):
            _require_fixed(matrix, "sublinear_tf")
            matrix = entrywise.mapped(matrix, _sublinear, "sublinear_tf")
        if self.idf is not None:
            matrix = MultiplyColumns(self.idf)(matrix)
        return matrix if self.norm is None else Normalize(self.norm)(matrix)


def _sublinear(values: Tensor) -> Tensor:
    if bool((values < 0).any()):
        raise ValueError(
            "sublinear_tf takes the log of each value, and this store has negative ones"
        )
    return torch.where(values == 0, 0, values.log() + 1)


def _is_never_negative(matrix: Matrix) -> bool:
    """Whether that is known of a view without a shift, by its types and factors alone."""
    form, layout = matrix.form, matrix.layout
    are_counts = form.binarize or is_redrawn(layout) or not layout.value_type.is_signed
    if not are_counts or form.shift is not None or form.low is not None:
        return False
    return not any(bool((vector < 0).any()) for vector in form.vectors.values())


def _magnitudes(matrix: Matrix, norm: str) -> Tensor:
    """The sum, or the largest, of each row's absolute values."""
    real, start = accumulator_type(matrix.device), 0
    norms = torch.zeros(matrix.shape[0], dtype=real, device=matrix.device)
    for csr in entrywise.value_blocks(matrix, real):
        out, start = norms[start : start + csr.n_rows], start + csr.n_rows
        if norm == "l1":
            out.copy_(
                matrix.backend.moments(replace(csr, data=csr.data.abs_()), Form(), 1, None)[0]
            )
        else:
            rows = torch.repeat_interleave(csr.indptr.diff(), output_size=csr.nnz)
            out.scatter_reduce_(0, rows, csr.data.abs_(), "amax")
    return norms


def _require_fixed(matrix: Matrix, what: str) -> None:
    if is_redrawn(matrix.layout):
        raise ValueError(
            f"{what} can't follow each epoch's draw of thin(). Call materialize() first to fix the "
            "draw of epoch 0, or apply the step to the batches."
        )
