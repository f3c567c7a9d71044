"""The CPU loader while another program keeps one core busy, as on a shared node."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ...io.load import load
from ..contenders import Contender, Job, sparseloader
from ..report import Comparison
from ..workloads import Settings
from .loader import OURS, compare

ALONE = "sparseloader, one thread"
_BATCH_SIZE = 128
_SPIN_SECONDS = 0.04
# It ends with its input, so it can't outlive this process, even if that is killed.
_SPINNER = """
import os, sys, threading
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0))).start()
print(flush=True)
while True: pass
"""


def run(settings: Settings) -> Iterator[Comparison]:
    cpu = torch.device("cpu")
    for workload in settings.workloads("forum", "hvg", "atlas"):
        store = load(workload.matrix(), device=cpu)
        for batch_size in settings.batch_sizes or (_BATCH_SIZE,):
            job = Job(workload.matrix(), batch_size, cpu, settings.dtype)
            ours = {OURS: sparseloader(job, store), ALONE: _on_one_thread(sparseloader(job, store))}
            with busy_core():
                case = {"workload": workload.name, "core": "busy"}
                timed = compare(job, ours, settings.repeats, None, _settle, **case)
            ratio = timed.seconds[ALONE] / timed.seconds[OURS]
            yield replace(timed, extras={OURS: {"x one thread": ratio}})


@contextmanager
def busy_core() -> Iterator[subprocess.Popen[bytes]]:
    """Another process spins throughout the block, on one of the cores that this one may use."""
    command, pipe = [sys.executable, "-I", "-S", "-c", _SPINNER], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as child:
        try:
            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(child.pid, {max(os.sched_getaffinity(0))})
            assert child.stdout is not None
            child.stdout.readline()
            yield child
            if child.poll() is not None:
                raise RuntimeError("the program that kept a core busy ended early")
        finally:
            child.kill()


def _settle() -> None:
    """torch's threads spin on after the floor, on the core that the next contender needs."""
    time.sleep(_SPIN_SECONDS)


def _on_one_thread(contender: Contender) -> Contender:
    def epoch() -> Iterator[tuple[Any, torch.Tensor]]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield from contender()
        finally:
            torch.set_num_threads(threads)

    return epoch
