"""Sending windows from the host to a GPU while it trains. All use of side streams is here.

Two pinned buffers take turns. A background thread fills one while the other is uploaded, on a
stream of its own. That thread makes no CUDA call, since any would break a graph capture: pinning,
copies and events are all the training thread's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..kernels.memory import empty, upload

_ALIGNMENT = 256
_HOST = torch.device("cpu")


class PinnedBuffer:
    """Host memory for one window. What doesn't fit is pageable, and the buffer then grows."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device=_HOST)
        self._used = 0
        #: The event after which the GPU no longer reads this memory.
        self.uploaded: Any = None

    def reset(self, n_bytes: int, device: torch.device) -> None:
        """Make it ready to be filled again, with about this much."""
        if self.uploaded is not None and not self.uploaded.query():
            self.uploaded.synchronize()  # a wait for the bus, never for the model
        n_bytes, self._used = max(n_bytes, self._used), 0
        if n_bytes > len(self._memory):
            size = 1 << (n_bytes - 1).bit_length()  # torch rounds up to this anyway
            with torch.cuda.device(device):  # or pinning would open a context on the first GPU
                self._memory = torch.empty(size, dtype=torch.uint8, device=_HOST, pin_memory=True)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        start, n_bytes = self._used, math.prod(shape) * dtype.itemsize
        self._used += n_bytes + -n_bytes % _ALIGNMENT
        if self._used > len(self._memory):
            return empty(shape, dtype, _HOST)
        return self._memory[start : start + n_bytes].view(dtype).view(shape)

    def holds(self, tensor: Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self._memory.data_ptr() < len(self._memory)


@dataclass
class Upload:
    """Tensors on their way to a GPU."""

    device: torch.device
    tensors: list[Tensor] = field(default_factory=list)
    done: Any = None

    def use(self) -> None:
        """Let the current stream read them: not before they arrive, nor after they are reused."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self.done)
        for tensor in self.tensors:
            tensor.record_stream(stream)


class Transfer:
    """The buffers and the stream of one pass at a time. They are kept from one to the next."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._buffers = [PinnedBuffer(), PinnedBuffer()]

    def next_buffer(self, n_bytes: int) -> PinnedBuffer:
        """The buffer whose turn it is. What it held must have been sent or given up."""
        self._buffers.reverse()
        self._buffers[0].reset(n_bytes, self._device)
        return self._buffers[0]

    @contextmanager
    def sending(self, buffer: PinnedBuffer) -> Iterator[tuple[Callable[[Tensor], Tensor], Upload]]:
        """A function that sends a tensor, by way of `buffer` if it isn't there already."""
        device, sent = self._device, Upload(self._device)

        def send(tensor: Tensor) -> Tensor:
            if tensor.device == _HOST and not buffer.holds(tensor):
                tensor = buffer.empty(tensor.shape, tensor.dtype).copy_(tensor)
            if tensor.device == _HOST and buffer.holds(tensor):
                sent.tensors.append(tensor.to(device, non_blocking=True))
            else:
                sent.tensors.append(upload(tensor, device))
            return sent.tensors[-1]

        try:
            # Without the first guard, leaving the second would open a context on the current GPU.
            with torch.cuda.device(device), torch.cuda.stream(self._stream):
                yield send, sent
        finally:
            buffer.uploaded = sent.done = self._stream.record_event()
