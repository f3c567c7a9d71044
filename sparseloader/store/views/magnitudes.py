"""How large a form's values can get, judged without reading the data."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.form import Form

# Three factors of this size, or their inverses, stay within float32's normal range.
_TAME_FACTOR = 1e9
# x * a + b loses about |b| * 6e-8 in float32, however small the result.
_TAME_SHIFT = 128.0
_LOG_OF_SMALLEST = 37.0  # -log1p(x) for the float64 next above -1
_SHORTEST_PIECE, _MOST_PIECES = 1 << 15, 64
_EXACT_IN_FLOAT32 = (
    torch.uint8,
    torch.int8,
    torch.uint16,
    torch.int16,
    torch.float16,
    torch.float32,
)


@dataclass(frozen=True)
class Bounds:
    #: No finite value becomes larger than this in magnitude.
    result: float
    #: Whether working in float32 gives float32's accuracy.
    float32_suffices: bool


def bounds(form: Form, stored: torch.dtype, stored_bound: float) -> Bounds:
    """Bounds for data of type `stored` with finite values up to `stored_bound` in magnitude."""
    factors = [
        vector
        for vector in (form.row_factor, form.column_factor, form.row_scale, form.column_scale)
        if vector is not None
    ]
    inner = (
        (1.0 if form.binarize else stored_bound)
        * largest(form.row_factor, 1)
        * largest(form.column_factor, 1)
    )
    outer = max(math.log1p(inner), _LOG_OF_SMALLEST) if form.log1p else inner
    outer = outer * largest(form.row_scale, 1) * largest(form.column_scale, 1) + largest(form.shift)
    result = outer
    if form.low is not None and form.high is not None:
        reach = torch.full_like(form.low, min(outer, torch.finfo(form.low.dtype).max))
        result = max(largest(side.clamp(form.low, form.high)) for side in (reach, -reach))
    suffices = (
        (form.binarize or stored in _EXACT_IN_FLOAT32)
        and max(inner, outer) * _TAME_FACTOR < limit_of(torch.float32)
        and largest(form.shift) <= _TAME_SHIFT
        and all(_is_tame(factor) for factor in factors)
    )
    return Bounds(result, suffices)


def limit_of(dtype: torch.dtype) -> float:
    """The largest finite value of a type."""
    return float((torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max)


def largest(vector: Tensor | None, default: float = 0.0) -> float:
    """The largest magnitude in a vector; NaN if it has one."""
    if vector is None or not vector.numel():
        return default
    return float(torch.stack(torch.aminmax(vector)).abs().max())


def piece_length(n_rows: int) -> int:
    """How many rows to work on at a time, so that temporaries take a byte or two for each row."""
    return max(_SHORTEST_PIECE, n_rows // _MOST_PIECES)


def _is_tame(factor: Tensor) -> bool:
    pieces = factor.split(piece_length(len(factor)))
    tiny = [((piece.abs() < 1 / _TAME_FACTOR) & (piece != 0)).any() for piece in pieces]
    return largest(factor) <= _TAME_FACTOR and not bool(torch.stack(tiny).any())
