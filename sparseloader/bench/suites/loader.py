"""Whole shuffled epochs through the public loader, against scipy and the cost of writing zeros."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...io.load import load
from ...store.store import CSRStore
from ..contenders import Contender, Job, drain, floor, scipy_baselines, sparseloader
from ..report import Comparison
from ..timing import race
from ..workloads import Settings

OURS, RAW, FLOOR = "sparseloader", "sparseloader, raw", "floor: zero_()"


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in settings.workloads("forum", "atlas", "hvg", "atac"):
        matrix = workload.matrix()
        store = load(matrix, device=settings.device)
        for batch_size in settings.batch_sizes_of(workload):
            raw, case = Job(matrix, batch_size, settings.device, settings.dtype), workload.name
            contenders = _contenders(raw, store)
            yield compare(raw, contenders, settings.repeats, workload=case)
            if workload.is_counts:
                # A machine's speed drifts between races, so the raw loader joins this one too.
                job, beside = replace(raw, normalised=True), {RAW: contenders[OURS]}
                contenders = _contenders(job, store)
                timed = compare(job, contenders, settings.repeats, beside, workload=case)
                ratio = timed.seconds[RAW] / timed.seconds[OURS]
                yield replace(timed, extras={OURS: {"x raw": ratio}})


def _contenders(job: Job, store: CSRStore) -> dict[str, Contender]:
    contenders = {OURS: sparseloader(job, store)}
    if job.device.type == "cuda":
        from ..gpu_contenders import gpu_contenders

        contenders |= gpu_contenders(job, store)
    return contenders


def compare(
    job: Job,
    /,
    contenders: Mapping[str, Contender],
    repeats: int,
    beside: Mapping[str, Contender] | None = None,
    before_each: Callable[[], object] | None = None,
    **case: Any,
) -> Comparison:
    """Check and time `contenders`, the baselines and the floor.

    Those `beside` them do another job, for which they have been checked already.
    """
    baselines = scipy_baselines(job)
    for name, contender in {**contenders, **baselines}.items():
        job.check(name, contender)
    everyone = {**contenders, **(beside or {}), **baselines}
    runs = {name: drain(contender) for name, contender in everyone.items()}
    seconds = race(runs | {FLOOR: floor(job)}, repeats, job.device, before_each)
    case |= {
        "batch": job.batch_size,
        "values": "normalised" if job.normalised else "raw",
        "dtype": str(job.dtype).removeprefix("torch."),
    }
    return Comparison(case, seconds, tuple(baselines), FLOOR, job.matrix.shape[0], job.n_bytes)
