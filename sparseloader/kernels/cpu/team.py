"""Running one C function on several threads at once.

The threads are torch's own OpenMP team where there is one. They are already awake between a
model's operations, so a hand-off costs about a microsecond, and no second pool competes with
them for cores. Elsewhere a plain thread pool stands in.
"""

from __future__ import annotations

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import torch

Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _find_openmp() -> Any:
    # Looking through torch's extension module finds the runtime that torch is linked to.
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [Entry, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def _may_have_lost_its_team() -> bool:
    """Whether this process is a fork that has not called exec, where Linux tells."""
    try:
        with open("/proc/self/stat", "rb") as stat:
            flags = int(stat.read().rpartition(b")")[2].split()[6])
    except (OSError, ValueError, IndexError):
        return False
    return bool(flags & 0x40)  # PF_FORKNOEXEC


# A fork keeps OpenMP's record of its threads but not the threads, and the next region hangs.
_openmp = None if _may_have_lost_its_team() else _find_openmp()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="sparseloader")


def _after_fork() -> None:
    global _openmp
    _openmp = None
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _ThisThread(threading.local):
    alone = False


_this_thread = _ThisThread()


def size() -> int:
    """How many threads the calling thread's kernels may use."""
    return 1 if _this_thread.alone else torch.get_num_threads()


def work_alone() -> None:
    """Keep the calling thread's kernels to itself: two teams would fight for the cores."""
    _this_thread.alone = True


def run(entry: Any, argument: Any, n_threads: int) -> None:
    """Call ``entry(argument)`` on up to `n_threads` threads, without the GIL, and wait for all."""
    if n_threads == 1:
        entry(argument)
    elif _openmp is not None:
        _openmp(entry, argument, n_threads, 0)
    else:
        others = [_pool().submit(entry, argument) for _ in range(n_threads - 1)]
        try:
            entry(argument)
        finally:
            _outwait(others)


def _outwait(futures: list[Any]) -> None:
    """Wait even through Ctrl-C: the threads write to memory that the caller would free."""
    try:
        wait(futures)
    except BaseException:
        wait(futures)
        raise
