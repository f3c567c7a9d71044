"""Many byte ranges of a file into one buffer, without the GIL."""

from __future__ import annotations

import os

import numpy as np
import torch
from numba import int32, types

from .compiler import claim, launch
from .intrinsics import Pointer, address
from .numbers import inlined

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


def read_ranges(
    descriptor: int, starts: np.ndarray, places: np.ndarray, out: np.ndarray, n_threads: int
) -> np.ndarray:
    """Read ``out[places[k]:places[k + 1]]`` from ``starts[k]``. Returns the bytes that each got."""
    done = np.zeros(len(starts), np.int64)
    arrays = map(torch.from_numpy, (starts, places, done))
    launch(_read, n_threads, descriptor, *arrays, len(starts), torch.from_numpy(out))
    return done


@inlined
def _announce(
    work: Pointer, descriptor: int, starts: Pointer, ends: Pointer, count: int, advice: int
) -> None:
    for k in range(count):
        for at in range(starts[k], ends[k], _HINT_BYTES):
            _fadvise(int32(descriptor), at, min(_HINT_BYTES, ends[k] - at), int32(advice))


@inlined
def _read(
    work: Pointer,
    descriptor: int,
    starts: Pointer,
    places: Pointer,
    done: Pointer,
    count: int,
    out: Pointer,
) -> None:
    first, last = claim(work, count, _GRAIN)
    while first < last:
        for k in range(first, last):
            size = places[k + 1] - places[k]
            done[k] = max(0, _pread(int32(descriptor), address(out) + places[k], size, starts[k]))
        first, last = claim(work, count, _GRAIN)
