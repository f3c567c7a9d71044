"""The one transform that kernels apply while they read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

ROW_FIELDS = ("row_factor", "row_scale")
COLUMN_FIELDS = ("column_factor", "column_scale", "shift", "low", "high")

# Bits of the flags among `Form.operands`, repeated in cuda/form.cuh.
BINARIZE = 1
LOG1P = 2


@dataclass(frozen=True, eq=False)
class Form:
    """What a stored value `x`, in row `i` and column `j`, becomes::

        y = 1 if binarize else x
        y = y * row_factor[i] * column_factor[j]
        y = log(1 + y) if log1p else y
        y = clip(y * row_scale[i] * column_scale[j] + shift[j], low[j], high[j])

    A vector that is None has no effect; `low` and `high` come together. Vectors are 1-D and on
    the matrix's device, and all but the two limits are finite. So a zero of `x` becomes one value
    a column, `fill()`.
    """

    binarize: bool = False
    row_factor: Tensor | None = None
    column_factor: Tensor | None = None
    log1p: bool = False
    row_scale: Tensor | None = None
    column_scale: Tensor | None = None
    shift: Tensor | None = None
    low: Tensor | None = None
    high: Tensor | None = None

    @property
    def vectors(self) -> dict[str, Tensor]:
        named = {name: getattr(self, name) for name in ROW_FIELDS + COLUMN_FIELDS}
        return {name: vector for name, vector in named.items() if vector is not None}

    @cached_property
    def is_identity(self) -> bool:
        return not (self.binarize or self.log1p or self.vectors)

    def fill(self) -> Tensor | None:
        """What a zero becomes in each column, or None where that is zero by construction."""
        if self.low is None:
            return self.shift
        shift = torch.zeros_like(self.low) if self.shift is None else self.shift
        return shift.clamp(self.low, self.high)

    def operands(self, real: torch.dtype) -> tuple[Any, ...]:
        """``flags, row_factor, column_factor, row_scale, affine``, for the compiled kernels.

        Vectors are contiguous and of the type `real`, which also stands for an absent one. `affine`
        is `[columns, 4]` of column_scale, shift, low and high, so an entry fetches all at once.
        """
        parts = (self.column_scale, self.shift, self.low, self.high)
        affine = given = next((vector for vector in parts if vector is not None), None)
        if given is not None:
            pairs = zip(parts, (1.0, 0.0, -torch.inf, torch.inf), strict=True)
            affine = torch.stack(
                [torch.full_like(given, x) if v is None else v for v, x in pairs], 1
            )
        vectors = (self.row_factor, self.column_factor, self.row_scale, affine)
        flags = BINARIZE * self.binarize | LOG1P * self.log1p
        return flags, *(real if v is None else v.to(real).contiguous() for v in vectors)

    def take_rows(self, rows: Tensor | slice) -> Form:
        return self._map(ROW_FIELDS, lambda vector: vector[rows])

    def take_columns(self, columns: Tensor) -> Form:
        """The form over these columns, where -1 stands for a new column of zeros."""
        return self._map(COLUMN_FIELDS, lambda v: torch.cat([v, v.new_zeros(1)])[columns])

    def moved(self, move: Callable[[Tensor], Tensor]) -> Form:
        """The form with `move` applied to each vector."""
        return self._map(ROW_FIELDS + COLUMN_FIELDS, move)

    def _map(self, names: tuple[str, ...], change: Callable[[Tensor], Tensor]) -> Form:
        changed = {name: change(v) for name, v in self.vectors.items() if name in names}
        return replace(self, **changed) if changed else self  # type: ignore[arg-type]
