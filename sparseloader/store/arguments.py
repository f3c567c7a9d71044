"""Checks of arguments that stores, loaders and operations all take."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor


def whole_number(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {value!r}")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, not {number}")
    return number


def dense_tensor(name: str, value: Any, allow_complex: bool = False) -> Tensor:
    """A tensor as it is, a CuPy array without a copy, or host numbers as a CPU tensor."""
    if not isinstance(value, Tensor) and hasattr(value, "__cuda_array_interface__"):
        value = torch.as_tensor(value)
    if isinstance(value, Tensor):
        if value.layout == torch.strided and (allow_complex or not value.is_complex()):
            return value
        found = f"a {value.dtype} tensor of layout {value.layout}"
    else:
        found = type(value).__name__
        if not hasattr(value, "nnz"):  # a sparse matrix
            array = np.asarray(value)
            if array.dtype.kind in "biuf" + "c" * allow_complex:
                # torch takes no read-only, reversed or byte-swapped array.
                return torch.from_numpy(
                    np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
                )
    raise TypeError(
        f"{name} must be a dense{'' if allow_complex else ', real'} tensor or array, not {found}"
    )
