"""Checks of the arguments that several operations share."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..store.matrix import Matrix
from ..store.store import CSRStore


def matrix_of(store: Any, operation: str) -> Matrix:
    if not isinstance(store, CSRStore):
        raise TypeError(
            f"{operation}() takes a store from sparseloader.load(), not {type(store).__name__}"
        )
    return store._matrix


def int_from(least: int, name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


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


def tensor_beside(name: str, value: Any, owner: str, device: torch.device) -> Tensor:
    """`value` as a tensor on `owner`'s device. Arrays are moved there; tensors must be there."""
    tensor = dense_tensor(name, value)
    if isinstance(value, Tensor) and tensor.device != device:
        raise ValueError(
            f"{owner} is on {device} and {name} on {tensor.device}: move one of them with to()"
        )
    return tensor.to(device)
