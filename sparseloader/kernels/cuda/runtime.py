"""All that touches CuPy or `torch.cuda` to compile and launch a kernel."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..torch_private import stream_handle

#: Threads in a block, for every kernel.
THREADS = 256
MAX_BLOCKS = 2**31 - 1
OPTIONS = ("--std=c++17",)


def source(file: str) -> str:
    """A kernel file with its includes in place, so that CuPy's disk cache sees all of it.

    A relative path starts from this folder.
    """
    text = Path(__file__).parent.joinpath(file).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda line: source(line[1]), text, flags=re.MULTILINE)


class Kernel:
    """One instantiation of a kernel template, loaded on one device."""

    def __init__(self, file: str, name: str, device: torch.device) -> None:
        import cupy

        self._index = device.index
        with device_guard(self._index):
            module = cupy.RawModule(code=source(file), options=OPTIONS, name_expressions=[name])
            self._function = module.get_function(name).kernel

    def __call__(self, blocks: int, shared_bytes: int, arguments: tuple[Any, ...]) -> None:
        """Queue a launch on torch's current stream. Each argument is a pointer or a long long."""
        index = self._index
        if torch.cuda.current_device() != index:  # CuPy launches on the thread's current device
            with device_guard(index):
                return self(blocks, shared_bytes, arguments)
        stream = _as_cupy_stream(index, stream_handle(index))
        self._function((blocks,), (THREADS,), arguments, shared_bytes, stream)


load = cache(Kernel)


def rehearse(device: torch.device) -> None:
    """Do all that a launch needs of CuPy short of launching, and raise if any of it fails."""
    load("take.cu", "take<unsigned char>", device)
    _as_cupy_stream(device.index, stream_handle(device.index))


def prepared(arguments: tuple[int, ...]) -> tuple[Any, ...]:
    """Arguments for many launches, in a form that CuPy needn't convert each time."""
    from cupy.cuda import function

    # CuPy doesn't document this class, and plain ints mean the same.
    return tuple(map(getattr(function, "CIntptr", int), arguments))


def device_guard(index: int) -> Any:
    return torch.cuda.device(index)


class _Handle(int):
    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


@cache
def _as_cupy_stream(index: int, handle: int) -> Any:
    import cupy

    return cupy.cuda.Stream.from_external(_Handle(handle))
