"""Timing contenders against each other, and measuring a job's peak memory."""

from __future__ import annotations

import gc
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

# Quick contenders run for more rounds than asked, until this much time is spent in all.
_SECONDS_A_REPEAT = 0.3
_MOST_ROUNDS = 10

Result = TypeVar("Result")


def race(
    contenders: Mapping[str, Callable[[], object]],
    repeats: int,
    device: torch.device,
    before_each: Callable[[], object] | None = None,
) -> dict[str, float]:
    """Each contender's median seconds, after one round that isn't counted.

    They take turns, so that a machine's changing load falls on all alike. The clock waits for a
    GPU at both ends. `before_each` runs off the clock.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for round_ in range(1 + repeats * _MOST_ROUNDS):
        spent = sum(sum(seconds[1:]) for seconds in times.values())
        if round_ > repeats and spent >= _SECONDS_A_REPEAT * (repeats - 1):
            break
        for name, run in contenders.items():
            if before_each is not None:
                before_each()
            times[name].append(_seconds(run, device))
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    gc.collect(0)
    _wait(device)
    start = time.perf_counter()
    run()
    _wait(device)
    return time.perf_counter() - start


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(*([device] if device.type == "cuda" else []))


def in_fresh_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """``function(*arguments)`` in a new interpreter, with as many threads as this one."""
    context, threads = multiprocessing.get_context("spawn"), (torch.get_num_threads(),)
    with ProcessPoolExecutor(1, context, torch.set_num_threads, threads) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes() -> int:
    """The most host memory that this process has held. Only a fresh one can tell a job's."""
    if sys.platform == "linux":  # there, ru_maxrss starts from the parent's peak
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def cache_states(folder: Path) -> dict[str, Callable[[], None] | None]:
    """The states of the page cache on offer here, each with what to call before every run."""
    return {"warm": None} | (
        {"cold": partial(evict, folder)} if hasattr(os, "posix_fadvise") else {}
    )


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache. On a file system in memory this does nothing."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())  # only clean pages can be dropped
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
