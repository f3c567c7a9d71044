"""Copying from many arrays or files in one launch, with no Python for any one of them."""

from __future__ import annotations

import ctypes
import os
from functools import cache

import numpy as np
import torch
from numba import int32, int64, types, uint8, uint32
from torch import Tensor

from .compiler import claim, launch
from .intrinsics import Pointer, address, advance, copy_bytes, on_stack, prefetch
from .numbers import inlined
from .part_entries import at
from .threads import threads_for

_GRAIN = 64
#: The fields of a file: its descriptor or -1, the address of its path, and its inode and age.
DESCRIPTOR, PATH, INODE, MODIFIED_NS, FILE_FIELDS = range(5)
_READ_ONLY = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)
_STAT_WORDS = 32  # more than any system's `struct stat`
# Linux reads no more than its read-ahead limit for one hint, and this is the lowest common one.
_HINT_BYTES = 128 << 10
_GAP_BYTES = 32 << 10  # which is quicker to read through than to skip

_open = types.ExternalFunction("open", int32(int64, int32))
_close = types.ExternalFunction("close", int32(int32))
_fstat = types.ExternalFunction("fstat", int32(int32, int64))
_pread = types.ExternalFunction("pread", int64(int32, int64, int64, int64))
_fadvise = types.ExternalFunction("posix_fadvise", int32(int32, int64, int64, int32))


def look_up(arrays: np.ndarray, sizes: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Item ``items[k]`` of the array at the address ``arrays[k]``, as int64.

    That array is uint32 where ``sizes[k]`` is 4, and else has 64 bits. All three are int64.
    """
    out = arrays + sizes * items
    launch(_look_up, 1, torch.from_numpy(out), torch.from_numpy(sizes), len(out))
    return out


@inlined
def _look_up(work: Pointer, places: Pointer, sizes: Pointer, count: int) -> None:
    for k in range(count):
        places[k] = int64(at(places[k], uint32)[0]) if sizes[k] == 4 else at(places[k], int64)[0]


def copy_ranges(starts: np.ndarray, offsets: np.ndarray, out: Tensor) -> None:
    """Fill ``out[offsets[k]:offsets[k + 1]]`` from the address ``starts[k]``. Both are int64."""
    if out.numel():
        ranges = (torch.from_numpy(starts), torch.from_numpy(offsets), len(starts), out.itemsize)
        launch(_copy_ranges, threads_for(out.nbytes), *ranges, out.view(torch.uint8))


@inlined
def _copy_ranges(
    work: Pointer, starts: Pointer, offsets: Pointer, count: int, size: int, out: Pointer
) -> None:
    first, last = claim(work, count, _GRAIN)
    while first < last:
        for k in range(first, last):
            prefetch(at(starts[k], uint8))
        for k in range(first, last):
            n_bytes = (offsets[k + 1] - offsets[k]) * size
            copy_bytes(advance(out, offsets[k] * size), at(starts[k], uint8), n_bytes)
        first, last = claim(work, count, _GRAIN)


@cache
def can_read_files() -> bool:
    """Windows lacks these calls, and glibc before 2.33 has `fstat` under another name."""
    return hasattr(os, "preadv") and hasattr(ctypes.CDLL(None), "fstat")


def announce(files: np.ndarray, which: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
    """Have the system start on bytes ``starts[k]:ends[k]`` of the file ``files[which[k]]``."""
    if hasattr(os, "posix_fadvise") and len(starts) > 1:
        gaps = starts[1:] - ends[:-1]
        apart = np.flatnonzero((gaps < 0) | (gaps > _GAP_BYTES) | (np.diff(which) != 0))
        firsts = np.append(0, apart + 1)
        arrays = (files, which[firsts], starts[firsts], ends[np.append(apart, -1)])
        launch(_announce, 1, *map(torch.from_numpy, arrays), len(firsts), os.POSIX_FADV_WILLNEED)


def read_files(
    files: np.ndarray, which: np.ndarray, starts: np.ndarray, offsets: np.ndarray, out: Tensor
) -> bool:
    """Fill bytes ``offsets[k]:offsets[k + 1]`` of `out` from byte ``starts[k]`` of ``which[k]``.

    `files` is int64 `[files, FILE_FIELDS]`. One with no descriptor is opened for the while. Returns
    whether every read was whole, and every file so opened still had its inode and age.
    """
    failed = torch.zeros(1, dtype=torch.int64, device="cpu")
    if out.numel():
        arrays = map(torch.from_numpy, (files, which, starts, offsets))
        launch(_read, threads_for(out.nbytes), *arrays, len(which), out.view(torch.uint8), failed)
    return not failed


@inlined
def _opened(file: Pointer) -> int:
    held = file[DESCRIPTOR]
    return held if held >= 0 else int64(_open(file[PATH], int32(_READ_ONLY)))


@inlined
def _is_unchanged(file: Pointer, descriptor: int) -> bool:
    """Systems lay out `struct stat` differently, so the two numbers are looked for anywhere."""
    status, has_inode, has_age = on_stack(file, _STAT_WORDS), False, False
    for k in range(_STAT_WORDS):
        status[k] = 0
    _fstat(int32(descriptor), address(status))
    for k in range(_STAT_WORDS - 1):
        has_inode |= status[k] == file[INODE]
        has_age |= status[k] * 1_000_000_000 + status[k + 1] == file[MODIFIED_NS]
    return has_inode and has_age


@inlined
def _announce(
    work: Pointer, files: Pointer, which: Pointer, starts: Pointer, ends: Pointer, count: int,
    advice: int,
) -> None:  # fmt: skip
    descriptor = -1
    for k in range(count):
        file = advance(files, which[k] * FILE_FIELDS)
        if k == 0 or which[k] != which[k - 1]:
            descriptor = _opened(file)
        for place in range(starts[k], ends[k], _HINT_BYTES):
            _fadvise(int32(descriptor), place, min(_HINT_BYTES, ends[k] - place), int32(advice))
        if file[DESCRIPTOR] < 0 <= descriptor and (k + 1 == count or which[k + 1] != which[k]):
            _close(int32(descriptor))


@inlined
def _read(
    work: Pointer, files: Pointer, which: Pointer, starts: Pointer, offsets: Pointer, count: int,
    out: Pointer, failed: Pointer,
) -> None:  # fmt: skip
    descriptor = -1
    first, last = claim(work, count, _GRAIN)
    while first < last:
        for k in range(first, last):
            file, size = advance(files, which[k] * FILE_FIELDS), offsets[k + 1] - offsets[k]
            if k == first or which[k] != which[k - 1]:
                descriptor = _opened(file)
            if _pread(int32(descriptor), address(out) + offsets[k], size, starts[k]) != size:
                failed[0] = 1
            if file[DESCRIPTOR] < 0 <= descriptor and (k + 1 == last or which[k + 1] != which[k]):
                if not _is_unchanged(file, descriptor):
                    failed[0] = 1
                _close(int32(descriptor))
        first, last = claim(work, count, _GRAIN)
