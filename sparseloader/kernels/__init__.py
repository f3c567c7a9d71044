"""Kernels over plain tensors: one interface, three back ends."""

from __future__ import annotations

import warnings
from functools import cache
from typing import cast

import torch

from . import portable
from .interface import Backend


@cache
def backend_for(device: torch.device) -> Backend:
    """The fastest back end that works on `device`."""
    if device.type == "cpu":
        from . import cpu

        return cast(Backend, cpu)
    if device.type == "cuda":
        from . import cuda

        problem = cuda.problem(device)
        if problem is None:
            return cast(Backend, cuda)
        _warn_once(f"sparseloader is using its slower portable back end on the GPU: {problem}")
    return cast(Backend, portable)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
