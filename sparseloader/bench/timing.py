"""Timing contenders against each other."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Mapping

import torch

# Quick contenders run for more rounds than asked, until this much time is spent in all.
_SECONDS_A_REPEAT = 0.3
_MOST_ROUNDS = 10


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
