"""The elementwise functions that stores take, and the steps that apply one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..matrix import Matrix
from . import entrywise

_OF_TORCH = """
    abs asin asinh atan atanh ceil clamp clamp_max clamp_min deg2rad erf erfinv expm1 floor fmod
    frac nan_to_num pow rad2deg relu remainder round sign sin sinh sqrt square tan tanh trunc
"""
_ACTIVATIONS = """
    celu elu gelu hardshrink hardswish hardtanh leaky_relu mish relu6 selu silu softshrink softsign
    tanhshrink threshold
"""
#: Functions of one tensor that keep zero, at least with some arguments. Recipes store these names.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _OF_TORCH.split()},
    **{name: getattr(functional, name) for name in _ACTIVATIONS.split()},
}
#: Other names that torch and numpy have for them.
SYNONYMS = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "sinh", "tan", "tanh")},
    **dict.fromkeys(["absolute", "fabs"], "abs"),
    **dict.fromkeys(["power", "float_power"], "pow"),
    **dict.fromkeys(["rint", "around"], "round"),
    "clip": "clamp",
    "degrees": "rad2deg",
    "fix": "trunc",
    "radians": "deg2rad",
    "sgn": "sign",
}


@dataclass(frozen=True, eq=False)
class Function:
    """One of `FUNCTIONS`, whose further arguments are numbers, text or None."""

    name: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def of(self, values: Tensor) -> Tensor:
        return FUNCTIONS[self.name](values, *self.args, **self.kwargs)

    def __call__(self, matrix: Matrix) -> Matrix:
        return entrywise.mapped(matrix, self.of, self.name)


@dataclass(frozen=True, eq=False)
class Map:
    """The user's own function. It stays behind when a store is pickled, as a lambda must."""

    fn: Callable[[Tensor], Any] | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Map, (None,)

    def __deepcopy__(self, memo: Any) -> Map:
        return self

    def __call__(self, matrix: Matrix) -> Matrix:
        if self.fn is None:
            raise ValueError(
                "this store was pickled, which leaves out the function that map() was given. "
                "Repeat the steps on the other store yourself."
            )
        return entrywise.mapped(matrix, self.fn, "the function")
