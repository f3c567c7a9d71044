"""The one transform that kernels apply while they read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

ROW_FIELDS = ("row_factor", "row_scale")
COLUMN_FIELDS = ("column_factor", "column_scale", "shift", "low", "high")

# Bits of `Operands.flags`, repeated in cuda/form.cuh.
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

    @property
    def is_identity(self) -> bool:
        return not (self.binarize or self.log1p or self.vectors)

    def fill(self) -> Tensor | None:
        """What a zero becomes in each column, or None where that is zero by construction."""
        if self.low is None:
            return self.shift
        shift = torch.zeros_like(self.low) if self.shift is None else self.shift
        return shift.clamp(self.low, self.high)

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


@dataclass(frozen=True, eq=False)
class Operands:
    """A form laid out for the compiled kernels: contiguous, and in the type they compute in."""

    flags: int
    row_factor: Tensor | None
    column_factor: Tensor | None
    row_scale: Tensor | None
    #: `[columns, 4]` of column_scale, shift, low and high: an entry fetches all at once.
    affine: Tensor | None

    @property
    def vectors(self) -> tuple[Tensor | None, ...]:
        return self.row_factor, self.column_factor, self.row_scale, self.affine

    @classmethod
    def of(cls, form: Form, real: torch.dtype) -> Operands:
        def cast(vector: Tensor | None) -> Tensor | None:
            return None if vector is None else vector.to(real).contiguous()

        parts = [
            (form.column_scale, 1.0),
            (form.shift, 0.0),
            (form.low, -torch.inf),
            (form.high, torch.inf),
        ]
        given = next((vector for vector, _ in parts if vector is not None), None)
        affine = None
        if given is not None:
            affine = torch.stack(
                [torch.full_like(given, x) if v is None else v for v, x in parts], 1
            )
        flags = BINARIZE * form.binarize | LOG1P * form.log1p
        return cls(
            flags,
            cast(form.row_factor),
            cast(form.column_factor),
            cast(form.row_scale),
            cast(affine),
        )
