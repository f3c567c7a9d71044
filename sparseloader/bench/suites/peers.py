"""The loader beside whichever other loaders are installed, in memory and from disk."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from ...io.convert import convert
from ...io.load import load
from ..contenders import Job, drain, sparseloader
from ..gpu_contenders import torch_coo
from ..peers import CHUNK_SIZE, annbatch_from_zarr, installed_peers
from ..report import Comparison
from ..timing import cache_states, race
from ..workloads import Settings
from .loader import compare

# torch's COO `index_select` searches every entry for each batch, so an epoch takes time in
# proportion to batches times non-zeros. Past this product it takes minutes on a CPU.
_MOST_COO_WORK = 10**10


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in settings.workloads("forum", "atlas", "hvg"):
        matrix = workload.matrix()
        store = load(matrix, device=settings.device)
        for batch_size in settings.batch_sizes_of(workload):
            job = Job(matrix, batch_size, settings.device, settings.dtype)
            contenders = {"sparseloader": sparseloader(job, store)}
            contenders |= {name: make(job) for name, make in installed_peers().items()}
            if job.device.type != "cpu" or matrix.nnz * len(store) / batch_size <= _MOST_COO_WORK:
                contenders["torch COO"] = torch_coo(job)
            yield compare(job, contenders, settings.repeats, workload=workload.name)
        if find_spec("annbatch") and find_spec("zarrs"):
            yield from _from_disk(job, settings.repeats, workload.name)


def _from_disk(job: Job, repeats: int, workload: str) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory(prefix="sparseloader-bench-") as name:
        folder, contenders = Path(name), {}
        for layout in ("plain", "packed"):
            convert(job.matrix, folder / layout, packed=layout == "packed")
            on_disk = load(folder / layout, mmap=True)
            contenders[f"sparseloader, {layout}"] = sparseloader(
                job, on_disk, block_size=CHUNK_SIZE
            )
        contenders["annbatch, zarr"] = annbatch_from_zarr(job, folder / "zarr")
        for label, contender in contenders.items():
            job.check(label, contender)
        runs = {label: drain(contender) for label, contender in contenders.items()}
        for cache, prepare in cache_states(folder).items():
            case = {
                "workload": workload,
                "batch": job.batch_size,
                "block": CHUNK_SIZE,
                "cache": cache,
            }
            seconds = race(runs, repeats, job.device, prepare)
            yield Comparison(
                case, seconds, ("annbatch, zarr",), None, job.matrix.shape[0], job.n_bytes
            )
