"""Checks of the arguments that several operations share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..store.arguments import dense_tensor
from ..store.matrix import Matrix
from ..store.store import CSRStore


def matrix_of(store: Any, operation: str) -> Matrix:
    if not isinstance(store, CSRStore):
        raise TypeError(
            f"{operation}() takes a store from sparseloader.load(), not {type(store).__name__}"
        )
    return store._matrix


def tensor_beside(name: str, value: Any, owner: str, device: torch.device) -> Tensor:
    """`value` as a tensor on `owner`'s device. Arrays are moved there; tensors must be there."""
    tensor = dense_tensor(name, value)
    if isinstance(value, Tensor) and tensor.device != device:
        raise ValueError(
            f"{owner} is on {device} and {name} on {tensor.device}: move one of them with to()"
        )
    return tensor.to(device)
