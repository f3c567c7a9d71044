"""The CUDA gather alone, at several tile sizes: the measurement behind `TILE_BYTES`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import cycle

import torch
from torch import Tensor

from ... import kernels
from ...io.load import load
from ...kernels.cuda import launchers
from ...store.matrix import Matrix
from ..contenders import Contender, Job, drain, floor
from ..gpu_contenders import shuffled_epochs
from ..report import Comparison
from ..timing import race
from ..workloads import Settings
from .loader import FLOOR

TILE_KIB = (4, 8, 12, 16, 24, 32)
#: The output buffers, together. They must outrun the L2 cache.
_BUFFER_BYTES = 512 << 20


def run(settings: Settings) -> Iterator[Comparison]:
    if kernels.backend_for(settings.device).NAME != "cuda":
        return
    for workload in settings.workloads("atlas", "forum", "atac"):
        matrix = workload.matrix()
        store = load(matrix, device=settings.device)
        # The largest, since the loader would gather smaller batches together.
        batch_size = min(max(settings.batch_sizes_of(workload)), matrix.shape[0])
        for normalised in (False, True) if workload.is_counts else (False,):
            job = Job(matrix, batch_size, settings.device, settings.dtype, normalised)
            case = {"workload": workload.name, "batch": batch_size}
            case["values"] = "normalised" if normalised else "raw"
            seconds = _sweep(job, job.view_of(store)._matrix, settings.repeats)
            shipped = (_name(launchers.TILE_BYTES),)
            yield Comparison(case, seconds, shipped, FLOOR, matrix.shape[0], job.n_bytes)


def _sweep(job: Job, matrix: Matrix, repeats: int) -> dict[str, float]:
    shape = (job.batch_size, matrix.shape[1])
    count = min(_BUFFER_BYTES, job.n_bytes) // (shape[0] * shape[1] * job.dtype.itemsize) + 1
    buffers = cycle([torch.empty(shape, dtype=job.dtype, device=job.device) for _ in range(count)])
    runs = {}
    for tile_bytes in sorted({launchers.TILE_BYTES, *(kib << 10 for kib in TILE_KIB)}):
        contender = _contender(job, matrix, tile_bytes, buffers)
        for _ in range(count):  # what another size left there must not pass the check
            next(buffers).fill_(torch.nan)
        job.check(_name(tile_bytes), contender)
        runs[_name(tile_bytes)] = drain(contender)
    return race(runs | {FLOOR: floor(job)}, repeats, job.device)


def _contender(job: Job, matrix: Matrix, tile_bytes: int, buffers: Iterator[Tensor]) -> Contender:
    assert matrix.layout.csr is not None
    real = matrix.real_type(job.dtype)
    gather = launchers.gather(matrix.layout.csr, matrix.form, job.dtype, real, tile_bytes)

    def densify(rows: Tensor) -> Tensor:
        out = next(buffers)
        if rows.numel() < job.batch_size:
            out = out[: rows.numel()]
        gather(rows, out)
        return out

    return shuffled_epochs(job, densify)


def _name(tile_bytes: int) -> str:
    return f"tiles of {tile_bytes >> 10} KiB"
