"""Many byte ranges of a file into one buffer, without the GIL.

Reading, unlike touching a memory map, keeps the file out of this process's memory, and turns a
failing disk or a cut file into an error instead of a signal.
"""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch
from numba import int32, types
from torch import Tensor

from .compiler import claim, launch
from .intrinsics import address
from .numbers import inlined
from .threads import threads_for

_GRAIN = 16
# Linux reads no more than its read-ahead limit for one hint, and this is the lowest common one.
_HINT_BYTES = 128 << 10
# A gap this small is quicker to read through than to skip.
_GAP_BYTES = 32 << 10

_pread = types.ExternalFunction("pread", types.int64(int32, types.int64, types.int64, types.int64))
_fadvise = types.ExternalFunction("posix_fadvise", int32(int32, types.int64, types.int64, int32))


def announce(descriptor: int, starts: np.ndarray, ends: np.ndarray) -> None:
    """Have the system start reading these ranges, all at once, so that the disk stays busy."""
    if hasattr(os, "posix_fadvise") and len(starts):
        gaps = starts[1:] - ends[:-1]
        apart = np.flatnonzero((gaps < 0) | (gaps > _GAP_BYTES))
        firsts, lasts = starts[np.append(0, apart + 1)], ends[np.append(apart, -1)]
        ranges = (torch.from_numpy(firsts), torch.from_numpy(lasts), len(firsts))
        launch(_announce, 1, descriptor, *ranges, os.POSIX_FADV_WILLNEED)


def read_ranges(descriptor: int, starts: np.ndarray, ends: np.ndarray, out: Tensor) -> None:
    """Fill `out` with the ranges, end to end. Raises `EOFError` if the file ends before one."""
    places = np.append(0, np.cumsum(ends - starts))
    if places[-1] != out.nbytes:
        raise ValueError(f"the ranges hold {places[-1]} bytes and the buffer {out.nbytes}")
    if not out.nbytes:
        return
    done, target = np.zeros(len(starts), np.int64), out.view(torch.uint8)
    arrays = map(torch.from_numpy, (starts, places, done))
    launch(_read, threads_for(out.nbytes), descriptor, *arrays, len(starts), target)
    # The kernel tries each range once. Here an interrupted read goes on, and a failed one raises.
    for k in np.flatnonzero(done < ends - starts):
        while done[k] < ends[k] - starts[k]:
            rest = target.numpy()[places[k] + done[k] : places[k + 1]]
            count = os.preadv(descriptor, [rest.data], starts[k] + done[k])
            if not count:
                raise EOFError
            done[k] += count


@inlined
def _announce(work: Any, descriptor: int, starts: Any, ends: Any, count: int, advice: int) -> None:
    for k in range(count):
        for at in range(starts[k], ends[k], _HINT_BYTES):
            _fadvise(int32(descriptor), at, min(_HINT_BYTES, ends[k] - at), int32(advice))


@inlined
def _read(
    work: Any, descriptor: int, starts: Any, places: Any, done: Any, count: int, out: Any
) -> None:
    first, last = claim(work, count, _GRAIN)
    while first < last:
        for k in range(first, last):
            size = places[k + 1] - places[k]
            done[k] = max(0, _pread(int32(descriptor), address(out) + places[k], size, starts[k]))
        first, last = claim(work, count, _GRAIN)
