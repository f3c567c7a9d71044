"""Which tier a matrix fits: for `info`, and for the `MemoryError` of `load`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ..kernels.csr import index_type
from ..store.devices import format_bytes, free_bytes, resolve_device

# What the packed layout typically takes of counts. Only packing tells the true figure.
_PACKED_BYTES_AN_ENTRY = 1.25
_ADVICE = (
    "The other tiers: packed=True keeps counts in about a third of the memory; shard=True splits "
    "a store folder over the GPUs of a job; device='cpu' keeps it in host memory for a loader to "
    "feed to the GPU; and mmap=True reads a store folder of any size from disk."
)


@dataclass(frozen=True)
class Tier:
    #: "gpu", "gpus", "host" or "disk".
    place: str
    packed: bool
    how: str
    #: The memory it takes; for "gpus", on each.
    bytes: int
    #: None where there is no such memory, or its size can't be told.
    free_bytes: int | None
    fits: bool | None


def plain_bytes(shape: tuple[int, int], nnz: int, value_type: torch.dtype) -> int:
    return 8 * (shape[0] + 1) + nnz * (index_type(shape[1]).itemsize + value_type.itemsize)


def packed_estimate(shape: tuple[int, int], nnz: int, value_type: torch.dtype) -> int:
    others = value_type.itemsize if value_type.is_floating_point else 0
    return 16 * (shape[0] + 1) + math.ceil(nnz * (_PACKED_BYTES_AN_ENTRY + others))


def tiers(
    plain: int, packed: int, gpu: torch.device | None = None, *,
    choice: Mapping[str, str] | None = None, stored_packed: bool = False,
) -> list[Tier]:  # fmt: skip
    """Each tier of this machine, fastest first, for a matrix of these sizes.

    `choice` has the arguments that pick the matrix out of its file.
    """
    path = ", ".join(["path", *(f"{name}={value!r}" for name, value in (choice or {}).items())])
    # `convert` makes every other choice, and a corpus needs none of that.
    folder = f"folder, join={choice['join']!r}" if choice and "join" in choice else "folder"
    n_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    on_gpu = free_bytes(gpu or resolve_device("cuda")) if n_gpus else None
    on_host = free_bytes(torch.device("cpu"))

    def tier(place: str, is_packed: bool, arguments: str, needs: int, free: int | None) -> Tier:
        layout = f", packed={is_packed}" if is_packed or stored_packed else ""
        how = f"load({arguments}{layout})"
        return Tier(place, is_packed, how, needs, free, None if free is None else needs <= free)

    found = [tier("gpu", False, path, plain, on_gpu), tier("gpu", True, path, packed, on_gpu)]
    if n_gpus > 1:  # taken to be alike, since asking each would start a context on it
        found.append(tier("gpus", True, f"{folder}, shard=True", -(-packed // n_gpus), on_gpu))
    return [
        *found,
        tier("host", False, f"{path}, device='cpu'", plain, on_host),
        tier("host", True, f"{path}, device='cpu'", packed, on_host),
        Tier("disk", False, f"load({folder}, mmap=True)", 0, None, True),
    ]


def advice(
    shape: tuple[int, int],
    nnz: int | None,
    value_type: torch.dtype,
    device: torch.device,
    packed: bool,
) -> str:
    """What to try after a matrix, plain or `packed`, didn't fit `device`."""
    if nnz is None:
        return f"{_ADVICE} `sparseloader info` says which fits."
    gpu = device if device.type == "cuda" else None
    found = tiers(plain_bytes(shape, nnz, value_type), packed_estimate(shape, nnz, value_type), gpu)
    failed = [(tier.place, tier.packed) for tier in found].index(("gpu" if gpu else "host", packed))
    best = next(tier for tier in found[failed + 1 :] if tier.fits)
    size = f", at about {format_bytes(best.bytes)}" if best.bytes else ""
    return f"{_ADVICE} By an estimate, the first that fits is {best.how}{size}."
