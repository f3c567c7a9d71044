"""The one transform that kernels apply while they read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

ROW_FIELDS = ("r", "s")
COLUMN_FIELDS = ("c", "a", "b", "lo", "hi")

# Bits of `Operands.flags`, repeated in cuda/gather.cu.
BINARIZE = 1
LOG1P = 2


@dataclass(frozen=True, eq=False)
class Form:
    """``y[i, j] = clip(f(g(x[i, j]) * r[i] * c[j]) * s[i] * a[j] + b[j], lo[j], hi[j])``.

    `g` binarises if `binarize`, and `f` is `log1p` if `log1p`. A vector that is None has no
    effect; `lo` and `hi` come together. Vectors are 1-D and on the matrix's device, and all but
    the two limits are finite. So a zero of `x` becomes one value a column, `fill()`.
    """

    binarize: bool = False
    r: Tensor | None = None
    c: Tensor | None = None
    log1p: bool = False
    s: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    lo: Tensor | None = None
    hi: Tensor | None = None

    @property
    def vectors(self) -> dict[str, Tensor]:
        named = {name: getattr(self, name) for name in ROW_FIELDS + COLUMN_FIELDS}
        return {name: vector for name, vector in named.items() if vector is not None}

    @property
    def is_identity(self) -> bool:
        return not (self.binarize or self.log1p or self.vectors)

    def fill(self) -> Tensor | None:
        """What a zero becomes in each column, or None where that is zero by construction."""
        if self.lo is None:
            return self.b
        shift = torch.zeros_like(self.lo) if self.b is None else self.b
        return shift.clamp(self.lo, self.hi)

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
    r: Tensor | None
    c: Tensor | None
    s: Tensor | None
    #: `[columns, 4]` of a, b, lo and hi, so that an entry fetches all four at once.
    affine: Tensor | None

    @classmethod
    def of(cls, form: Form, real: torch.dtype) -> Operands:
        def cast(vector: Tensor | None) -> Tensor | None:
            return None if vector is None else vector.to(real).contiguous()

        parts = [(form.a, 1.0), (form.b, 0.0), (form.lo, -torch.inf), (form.hi, torch.inf)]
        given = next((vector for vector, _ in parts if vector is not None), None)
        affine = None
        if given is not None:
            affine = torch.stack(
                [torch.full_like(given, x) if v is None else v for v, x in parts], 1
            )
        flags = BINARIZE * form.binarize | LOG1P * form.log1p
        return cls(flags, cast(form.r), cast(form.c), cast(form.s), cast(affine))
