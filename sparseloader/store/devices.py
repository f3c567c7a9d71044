"""Which device a `device=` argument means."""

from __future__ import annotations

import torch

DeviceLike = torch.device | str | int | None


def resolve_device(device: DeviceLike) -> torch.device:
    """The device as tensors report it. None is the current GPU if there is one, else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{device!r} is not a device; use 'cpu', 'cuda' or 'cuda:N'") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            available = ", ".join(["cpu", *(f"cuda:{index}" for index in range(count))])
            raise ValueError(f"torch finds no device {device}; available: {available}")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"this build of torch can't use the device {device}") from error
