"""The same epoch from each place that rows can live, and what `block_size` trades for its speed."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...folder.manifest import MANIFEST, read_manifest, serialised
from ...io.convert import convert
from ...io.load import load
from ...loader.samplers.shuffled import Shuffled, ShuffledBlocks
from ..contenders import Job, drain, sparseloader
from ..report import Comparison
from ..timing import cache_states, race
from ..workloads import Settings
from .loader import compare

BLOCK_SIZES = (1, 8, 32, 128, 1024)
_LAYOUTS = {"plain": False, "packed": True}
# Label diversity is worked out for a file of this many rows, sorted by so many equal labels.
_SORTED_ROWS, _LABELS, _SAMPLED_BATCHES = 10_000_000, 1000, 2000


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in settings.workloads("atlas"):
        job = Job(
            workload.matrix(),
            max(settings.batch_sizes_of(workload)),
            settings.device,
            settings.dtype,
        )
        yield _from_memory(job, settings.repeats, workload.name)
        with tempfile.TemporaryDirectory(prefix="sparseloader-bench-") as folder:
            yield from _from_disk(job, Path(folder), settings.repeats, workload.name)
            yield from _checksums(job, Path(folder), settings.repeats, workload.name)


def _from_memory(job: Job, repeats: int, workload: str) -> Comparison:
    places = {"": job.device} | ({} if job.device.type == "cpu" else {", from the host": "cpu"})
    stores = {
        layout + place: load(job.matrix, device=device, packed=packed)
        for place, device in places.items()
        for layout, packed in _LAYOUTS.items()
    }
    contenders = {name: sparseloader(job, store) for name, store in stores.items()}
    sizes = {name: {"B/nnz": store.nbytes / max(1, store.nnz)} for name, store in stores.items()}
    return replace(compare(job, contenders, repeats, workload=workload), extras=sizes)


def _from_disk(job: Job, folder: Path, repeats: int, workload: str) -> Iterator[Comparison]:
    runs, diversity = {}, {}
    for layout, packed in _LAYOUTS.items():
        convert(job.matrix, folder / layout, packed=packed)
        store = load(folder / layout, mmap=True)
        for size in BLOCK_SIZES:
            name, contender = f"{layout}, block {size}", sparseloader(job, store, block_size=size)
            job.check(name, contender)
            runs[name], diversity[name] = (
                drain(contender),
                {"labels": labels_a_batch(job.batch_size, size)},
            )
    for cache, prepare in cache_states(folder).items():
        case = {"workload": workload, "batch": job.batch_size, "from": "disk", "cache": cache}
        seconds = race(runs, repeats, job.device, prepare)
        yield Comparison(case, seconds, (), None, job.matrix.shape[0], extras=diversity)


def _checksums(job: Job, folder: Path, repeats: int, workload: str) -> Iterator[Comparison]:
    """What comparing each row with its checksum adds to an epoch, when no disk hides the cost."""
    for layout in _LAYOUTS:
        bare = _without_row_checksums(folder / layout, folder / f"{layout}-bare")
        paths = {"with checksums": folder / layout, "without": bare}
        for size in (1, 32):
            runs = {}
            for name, path in paths.items():
                contender = sparseloader(job, load(path, mmap=True), block_size=size)
                job.check(name, contender)  # and a small folder's CRCs are checked here, once
                runs[name] = drain(contender)
            case = {"workload": workload, "batch": job.batch_size, "layout": layout, "block": size}
            seconds = race(runs, repeats, job.device)
            yield Comparison(case, seconds, ("without",), None, job.matrix.shape[0])


def _without_row_checksums(folder: Path, out: Path) -> Path:
    manifest = read_manifest(shutil.copytree(folder, out))
    del manifest["row_checksums"]
    (out / MANIFEST).write_bytes(serialised(manifest))
    return out


def labels_a_batch(batch_size: int, block_size: int) -> float:
    """The mean number of different labels in a shuffled batch of a file sorted by label."""
    count = min(_SAMPLED_BATCHES, _SORTED_ROWS // batch_size)
    order = (
        Shuffled(_SORTED_ROWS, 0)
        if block_size == 1
        else ShuffledBlocks(_SORTED_ROWS, 0, block_size)
    )
    rows = order.rows(np.arange(count * batch_size), 0)
    labels = np.sort(rows.reshape(count, batch_size) * _LABELS // _SORTED_ROWS)
    return 1 + np.count_nonzero(np.diff(labels)) / count
