"""Whole shuffled epochs through the public loader, against scipy and the cost of writing zeros."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ...io.load import load
from ...store.store import CSRStore
from ..contenders import Contender, Job, drain, floor, scipy_baselines, sparseloader
from ..report import Comparison
from ..settings import Settings
from ..timing import race

FLOOR = "floor: zero_()"


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in settings.workloads("forum", "atlas", "hvg", "atac"):
        matrix = workload.matrix()
        store = load(matrix, device=settings.device)
        is_counts = bool(((matrix.data >= 0) & (matrix.data < float("inf"))).all())
        for batch_size in settings.batch_sizes_of(workload):
            for normalised in (False, True) if is_counts else (False,):
                job = Job(matrix, batch_size, settings.device, settings.dtype, normalised)
                yield compare(
                    job, _contenders(job, store), settings.repeats, workload=workload.name
                )


def _contenders(job: Job, store: CSRStore) -> dict[str, Contender]:
    contenders = {"sparseloader": sparseloader(job, store)}
    if job.device.type == "cuda":
        from ..gpu_contenders import gpu_contenders

        contenders |= gpu_contenders(job, store)
    return contenders


def compare(job: Job, contenders: Mapping[str, Contender], repeats: int, **case: Any) -> Comparison:
    """Check and time `contenders` beside the baselines and the floor."""
    baselines = scipy_baselines(job)
    everyone = {**contenders, **baselines}
    for name, contender in everyone.items():
        job.check(name, contender)
    runs = {name: drain(contender) for name, contender in everyone.items()}
    seconds = race(runs | {FLOOR: floor(job)}, repeats, job.device)
    case |= {
        "batch": job.batch_size,
        "values": "normalised" if job.normalised else "raw",
        "dtype": str(job.dtype).removeprefix("torch."),
    }
    return Comparison(case, seconds, tuple(baselines), FLOOR, job.matrix.shape[0], job.n_bytes)
