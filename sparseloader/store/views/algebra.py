"""Folding one more operation into a form.

Each function returns the form of the old one followed by the operation, or raises if no form
says that. Vectors are finite, of the right length, and on the matrix's device.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.form import Form
from .magnitudes import largest


def multiply_rows(form: Form, factor: Tensor) -> Form:
    """The new form takes `factor` over and may change it, which spares a vector of rows."""
    require_unshifted(form, "a per-row factor")
    earlier = form.row_scale if form.log1p else form.row_factor
    if earlier is not None:
        _finite(factor.mul_(earlier))
    return replace(form, row_scale=factor) if form.log1p else replace(form, row_factor=factor)


def multiply_columns(form: Form, factor: Tensor) -> Form:
    if not form.log1p and not _is_shifted(form):
        return replace(form, column_factor=_times(form.column_factor, factor))
    form = replace(
        form,
        column_scale=_times(form.column_scale, factor),
        shift=None if form.shift is None else _times(form.shift, factor),
    )
    if form.low is None or form.high is None:
        return form
    # A negative factor swaps the limits, and a zero one leaves nothing to limit.
    one, other = (torch.where(factor == 0, 0, limit * factor) for limit in (form.low, form.high))
    return replace(form, low=torch.minimum(one, other), high=torch.maximum(one, other))


def add(form: Form, shift: Tensor) -> Form:
    if not bool(shift.any()):
        return form
    form = replace(form, shift=shift if form.shift is None else _finite(form.shift + shift))
    if form.low is None or form.high is None:
        return form
    return replace(form, low=form.low + shift, high=form.high + shift)


def clip(form: Form, low: Tensor, high: Tensor) -> Form:
    if form.low is None or form.high is None:
        return replace(form, low=low, high=high)
    return replace(form, low=form.low.clamp(low, high), high=form.high.clamp(low, high))


def log1p(form: Form) -> Form:
    require_unshifted(form, "log1p")
    if form.log1p:
        raise _does_not_fuse("log1p", "another log1p")
    return replace(form, log1p=True)


def binarize(form: Form) -> Form:
    """An entry survives unless one of its factors is zero: log1p is zero only at zero."""
    require_unshifted(form, "binarize")
    return Form(
        binarize=True,
        row_factor=_nonzero(form.row_factor, form.row_scale),
        column_factor=_nonzero(form.column_factor, form.column_scale),
    )


def require_unshifted(form: Form, operation: str) -> None:
    if _is_shifted(form):
        raise _does_not_fuse(operation, "centring, adding or clipping")


def _is_shifted(form: Form) -> bool:
    return form.shift is not None or form.low is not None


def _does_not_fuse(operation: str, earlier: str) -> ValueError:
    return ValueError(
        f"{operation} after {earlier} doesn't fit the one fused transform. Call materialize() "
        "between the two if zeros are still zeros there, or else apply it to the dense batches."
    )


def _times(vector: Tensor | None, factor: Tensor) -> Tensor:
    return factor if vector is None else _finite(vector * factor)


def _finite(vector: Tensor) -> Tensor:
    if not math.isfinite(largest(vector)):
        raise ValueError("factors must be finite, and together these overflow")
    return vector


def _nonzero(*vectors: Tensor | None) -> Tensor | None:
    given = [vector for vector in vectors if vector is not None and not bool(vector.all())]
    return torch.stack(given).all(0).to(given[0].dtype) if given else None
