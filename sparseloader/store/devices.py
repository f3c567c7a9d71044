"""Which device a `device=` argument means, and refusing what doesn't fit it or it can't do."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import torch
from torch import Tensor

from ..errors import CapacityError
from ..kernels.csr import accumulator_type, csr_tensor

DeviceLike = torch.device | str | int | None

# Asking for the free memory takes time, so small allocations go unchecked.
_CHECKED_BYTES = 1 << 28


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


def require_support(
    device: torch.device, feature: torch.dtype | torch.layout, what: str, advice: str
) -> None:
    """Raise `ValueError` unless `device` has tensors of this dtype, or `torch.sparse_csr` ones."""
    if device.type in ("cpu", "cuda"):
        return
    try:  # what other devices have changes with each version of torch
        if isinstance(feature, torch.dtype):
            torch.empty(1, dtype=feature, device=device)
        else:
            indptr = torch.arange(2, device=device)
            csr_tensor(indptr, indptr[:1], torch.ones(1, device=device), (1, 1)).to_dense()
    except (TypeError, RuntimeError) as error:
        lacking = str(feature).removeprefix("torch.").replace("sparse_csr", "sparse CSR")
        raise ValueError(
            f"{what} needs {lacking} tensors, and torch has none on {device.type}. {advice}"
        ) from error


def require_values(device: torch.device, dtype: torch.dtype) -> None:
    """Raise `ValueError` unless `device` can hold a matrix whose values are of `dtype`."""
    advice = "Convert the matrix to float32 before you load it, or use device='cpu'."
    require_support(device, dtype, "This matrix", advice)


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, where float64 becomes float32 if that is the widest there."""
    return tensor.to(device, accumulator_type(device) if tensor.dtype == torch.float64 else None)


def require(n_bytes: int, device: torch.device, what: str, advice: str) -> None:
    """Raise `MemoryError` unless `device` has room for `what`."""
    free = free_bytes(device) if n_bytes >= _CHECKED_BYTES else None
    if free is not None and n_bytes > free:
        raise CapacityError(
            f"{what} needs {format_bytes(n_bytes)} ({n_bytes:,} bytes) on {device}, "
            f"and {format_bytes(free)} ({free:,} bytes) are free",
            advice,
        )


def free_bytes(device: torch.device) -> int | None:
    """How much more this process can allocate on `device`, or None where that can't be told."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "cpu":
        known = [
            n for n in (_system_free(), _container_free(), _address_space_free()) if n is not None
        ]
        return min(known, default=None)
    return None


def format_bytes(n_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 999.5:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:,.2f} TB"


def _system_free() -> int | None:
    try:
        fields = _table(Path("/proc/meminfo"))
        return 1024 * (fields["MemAvailable:"] + fields.get("SwapFree:", 0))
    except (OSError, KeyError, ValueError):  # macOS tells only how much it has in all
        if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", ()):
            return None
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _address_space_free() -> int | None:
    """What `ulimit -v` leaves, as cluster schedulers set it. Only Linux enforces it."""
    if sys.platform != "linux":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    return max(limit - used, 0)


def _container_free() -> int | None:
    group = Path("/sys/fs/cgroup")
    try:
        limit, used = (int((group / f"memory.{n}").read_text()) for n in ("max", "current"))
        stat = _table(group / "memory.stat")
        return limit - used + stat["file"] - stat["shmem"]  # the page cache gives way
    except (OSError, KeyError, ValueError):  # "max", for no limit, is a ValueError
        return None


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
