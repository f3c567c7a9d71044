"""Kernels over plain tensors: one interface, three back ends."""

from __future__ import annotations

import warnings
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import cast

import torch

from . import portable
from .interface import Backend


@cache
def backend_for(device: torch.device) -> Backend:
    """The fastest back end that works on `device`."""
    own = _own_back_end(device)
    if own is None:
        return cast(Backend, portable)
    if (cause := own.problem(device)) is not None:
        place = "CPU" if device.type == "cpu" else "GPU"
        _warn_once(f"sparseloader is using its slower portable back end on the {place}: {cause}")
        return cast(Backend, portable)
    return cast(Backend, own)


def problem(device: torch.device) -> str | None:
    """Why the back end that is made for `device` can't run, with the remedy; None if it can, or
    if there is none."""
    own = _own_back_end(device)
    return None if own is None else own.problem(device)


def _own_back_end(device: torch.device) -> ModuleType | None:
    # ROCm calls AMD's GPUs "cuda" too.
    has_one = device.type == "cpu" or (device.type == "cuda" and torch.version.hip is None)
    return import_module(f".{device.type}", __name__) if has_one else None


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
