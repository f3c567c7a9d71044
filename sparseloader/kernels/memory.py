"""Allocating tensors, and moving them to a device without waiting for it."""

from __future__ import annotations

import math
import weakref
from collections import deque
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .torch_private import shared_storage

_ALIGNMENT = 64
_MIN_RECYCLED_BYTES = 1 << 16
_MAX_RECYCLED_BYTES = 1 << 31
_IDLE_BUFFERS = 3
_WATCHED_BUFFERS = 256


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, but large host memory comes from numpy, which asks for huge pages."""
    n_bytes = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or n_bytes < _MIN_RECYCLED_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(_aligned_bytes(n_bytes)).view(dtype).view(shape)


def upload(host: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Host values on `device`. A copy to a GPU is queued on the current stream, by way of pinned
    memory, since a copy from pageable memory would wait for the GPU."""
    tensor = torch.from_numpy(host) if isinstance(host, np.ndarray) else host
    if device.type == "cuda" and tensor.device.type == "cpu":
        with torch.cuda.device(device):  # or pinning would open a context on the first GPU
            return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def shared_empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A host tensor that another process can be given without a copy."""
    count = math.prod(shape)
    storage = shared_storage(max(1, count * dtype.itemsize))
    flat = torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, (count,), (1,))
    return flat.view(shape).data  # a tensor of its own, not a view


class Recycler:
    """Hands out tensors on one device, and reuses their memory once nothing refers to it.

    Fresh host memory costs a page fault every few kilobytes, several times the gather itself.
    So a host tensor is made over a numpy view of a kept buffer. Its storage owns that view, and
    every torch view, numpy export and autograd graph owns the storage: the view's death is
    proof that the buffer is free. Moving a storage to shared memory copies it, and so lets go
    of the buffer too. On other devices torch's allocator already does all this.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._on_host = device.type == "cpu"
        self._idle: deque[np.ndarray] = deque(maxlen=_IDLE_BUFFERS)
        self._watched: deque[weakref.ref[np.ndarray]] = deque(maxlen=_WATCHED_BUFFERS)

    def __reduce__(self) -> tuple[type[Recycler], tuple[torch.device]]:
        return Recycler, (self.device,)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not self._on_host:
            return torch.empty(shape, dtype=dtype, device=self.device)
        n_bytes = math.prod(shape) * dtype.itemsize
        if not _MIN_RECYCLED_BYTES <= n_bytes <= _MAX_RECYCLED_BYTES:
            return empty(shape, dtype, self.device)
        buffer = self._buffer(n_bytes)
        lease = np.ndarray(shape, _NUMPY_TYPE[dtype], buffer)
        # This is ``lambda _: idle.append(buffer)`` with no Python code in it. Ctrl-C is raised in
        # whatever Python code runs next, and an exception in a callback is thrown away.
        give_back = partial(next, map(self._idle.append, (buffer,)))
        self._watched.append(weakref.ref(lease, give_back))
        tensor = torch.from_numpy(lease)
        return tensor.view(dtype) if dtype == torch.bfloat16 else tensor

    def _buffer(self, n_bytes: int) -> np.ndarray:
        for _ in range(len(self._idle)):
            try:
                buffer = self._idle.pop()  # the last one freed is likeliest to be in the cache
            except IndexError:  # another thread took it
                break
            if n_bytes <= len(buffer) <= 2 * n_bytes:
                return buffer
            self._idle.appendleft(buffer)
        return _aligned_bytes(n_bytes + n_bytes // 8)  # room for a slightly larger request


def _aligned_bytes(n_bytes: int) -> np.ndarray:
    raw = np.empty(n_bytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + n_bytes]


_NUMPY_TYPE: dict[torch.dtype, np.dtype] = {
    getattr(torch, name): np.dtype(name)
    for name in "bool uint8 int8 uint16 int16 int32 uint32 int64 float16 float32 float64".split()  # noqa: SIM905
} | {torch.bfloat16: np.dtype(np.int16)}
