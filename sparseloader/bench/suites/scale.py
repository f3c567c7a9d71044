"""A corpus of 100 million cells in 200 parts: the time and peak memory of each step, on the CPU.

Each step runs in a fresh process, starts from the folder, and has its result checked. Its seconds
leave out imports, and its memory doesn't. The files take about 5 GB of the temporary folder.
`--scale` multiplies the numbers of rows and of small parts.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...io.convert import convert
from ...io.load import load
from ...loader.loader import SparseLoader
from ...loader.split import split
from ..report import Comparison
from ..studies import Studies
from ..timing import in_fresh_process, peak_bytes
from ..workloads import Settings

_ROWS, _PARTS, _SMALL_PARTS = 100_000_000, 200, 10_000
_FEWEST_ROWS = 2000
_CONVERTERS, _RANKS, _OPEN_FILES = 2, 8, 1024
_BATCH, _BALANCED_BATCHES = 4096, 100
_WHERE = "tissue != 'tissue 0' and n_genes > 4"

#: A step does its work, and returns the check of its result, which isn't measured.
Check = Callable[[], bool]
Step = Callable[[Path, Studies], Check]


def run(settings: Settings) -> Iterator[Comparison]:
    n_rows = round(_ROWS * settings.scale)
    n_parts = min(max(n_rows // _FEWEST_ROWS, 2), _PARTS)
    with tempfile.TemporaryDirectory() as scratch:
        yield _large(Path(scratch), Studies(n_parts, max(n_rows // n_parts, _FEWEST_ROWS)))
    with tempfile.TemporaryDirectory() as scratch:
        yield _many(Path(scratch), max(round(_SMALL_PARTS * settings.scale), 10))


def _large(scratch: Path, studies: Studies) -> Comparison:
    atlas, workers = scratch / "atlas", range(_CONVERTERS)
    studies.write(scratch / "0.h5ad")
    for worker in workers[1:]:
        shutil.copy(scratch / "0.h5ad", scratch / f"{worker}.h5ad")
    with ThreadPoolExecutor(_CONVERTERS) as pool:
        seconds, peaks = zip(
            *pool.map(partial(in_fresh_process, _convert, scratch, studies), workers), strict=True
        )
    results = {f"convert, {_CONVERTERS} processes together": (max(seconds), sum(peaks))}
    for name, step in _STEPS.items():
        results[name] = in_fresh_process(_measured, step, atlas, studies)
    n_bytes = sum(file.stat().st_size for file in atlas.glob("*/*"))
    size = f"{studies.n_rows:,} rows in {studies.n_parts} parts, {n_bytes / 1e9:.3g} GB"
    return _comparison(size, results)


def _many(scratch: Path, n_parts: int) -> Comparison:
    """The parts are hard links to one store's files, which the system opens like any others."""
    studies, atlas, results = Studies(1, 16), scratch / "atlas", {}
    studies.write(scratch / "study.h5ad")
    store, made = convert(scratch / "study.h5ad", scratch / "study"), 0
    for count, steps in ((n_parts // 10, _FEW_STEPS), (n_parts, _MANY_STEPS)):
        for number in range(made, made := count):
            shutil.copytree(store, atlas / f"{number:05}", copy_function=os.link)
        for name, step in steps.items():
            results[f"{count:,} parts: {name}"] = in_fresh_process(_measured, step, atlas, studies)
    return _comparison(f"small parts, at most {_OPEN_FILES:,} open files", results)


def _comparison(corpus: str, results: dict[str, tuple[float, int]]) -> Comparison:
    seconds = {name: result[0] for name, result in results.items()}
    extras = {name: {"peak memory, MB": result[1] / 1e6} for name, result in results.items()}
    return Comparison({"corpus": corpus}, seconds, (), extras=extras)


def _convert(scratch: Path, studies: Studies, worker: int) -> tuple[float, int]:
    """Every later step checks the result."""
    source, seconds = scratch / f"{worker}.h5ad", 0.0
    for part in range(worker, studies.n_parts, _CONVERTERS):
        studies.rewrite(source, part)
        start = time.perf_counter()
        convert(source, scratch / "atlas" / studies.name(part))
        seconds += time.perf_counter() - start
    return seconds, peak_bytes()


def _measured(step: Step, atlas: Path, studies: Studies) -> tuple[float, int]:
    with _few_open_files():
        start = time.perf_counter()
        check = step(atlas, studies)
        result = time.perf_counter() - start, peak_bytes()
        if not check():
            raise RuntimeError(f"the result of {step.__name__.strip('_')} is wrong")
    return result


@contextmanager
def _few_open_files() -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(_OPEN_FILES, limits[0]), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def _on_disk(atlas: Path, **options: Any) -> Any:
    return load(atlas, device="cpu", mmap=True, **options)


def _sample(n_rows: int) -> np.ndarray:
    return np.linspace(0, n_rows - 1, 64).astype(np.int64)


def _open(atlas: Path, studies: Studies) -> Check:
    store, rows = _on_disk(atlas), _sample(studies.n_rows)
    return lambda: len(store) == studies.n_rows and studies.match(store[rows], rows)


def _filter(atlas: Path, studies: Studies) -> Check:
    store = _on_disk(atlas, where=_WHERE)

    def check() -> bool:
        kept, rows = np.flatnonzero(studies.obs.eval(_WHERE)), _sample(len(store))
        in_whole = rows // len(kept) * studies.part_rows + kept[rows % len(kept)]
        return len(store) == len(kept) * studies.n_parts and studies.match(store[rows], in_whole)

    return check


def _split(atlas: Path, studies: Studies) -> Check:
    train, test = split(_on_disk(atlas), [0.9, 0.1], stratify="celltype")

    def check() -> bool:
        whole = np.bincount(studies.codes("celltype")) * studies.n_parts
        held_out = np.bincount(studies.codes("celltype", test), minlength=len(whole))
        return _cover(studies.n_rows, train, test) and bool(abs(held_out - whole / 10).max() <= 1)

    return check


def _split_by_donor(atlas: Path, studies: Studies) -> Check:
    train, test = split(_on_disk(atlas), [0.9, 0.1], groups="donor")

    def check() -> bool:
        parts, donors = test // studies.part_rows, studies.codes("donor", test)
        sizes = np.bincount(studies.codes("donor"))
        donor, held_out = np.unique(parts * len(sizes) + donors, return_counts=True)
        are_whole = np.array_equal(held_out, sizes[donor % len(sizes)])
        return _cover(studies.n_rows, train, test) and are_whole

    return check


def _cover(n_rows: int, *groups: np.ndarray) -> bool:
    """Whether each row is in exactly one place."""
    seen = np.zeros(n_rows, bool)
    for rows in groups:
        seen[rows] = True
    return sum(map(len, groups)) == n_rows and bool(seen.all())


def _loader(store: Any, **options: Any) -> SparseLoader:
    """Sparse batches: writing the zeros of dense ones would hide all that grows with the rows."""
    return SparseLoader(store, _BATCH, shuffle=True, output="csr", obs=["celltype"], **options)


def _is_right(batch: dict[str, Any], loader: SparseLoader, studies: Studies, ids: Any) -> bool:
    """Whether a batch has the values and labels of the rows `ids` of the corpus."""
    labels = np.asarray(loader.categories["celltype"])[batch["celltype"].numpy()]
    expected = studies.obs["celltype"].to_numpy()[ids % studies.part_rows]
    return np.array_equal(labels, expected) and studies.match(batch["X"], ids)


def _balance(atlas: Path, studies: Studies) -> Check:
    loader = _loader(_on_disk(atlas), balance="celltype")
    batches = list(islice(loader, _BALANCED_BATCHES))

    def check() -> bool:
        drawn = np.bincount(np.concatenate([batch["celltype"] for batch in batches]))
        is_even = abs(drawn - drawn.mean()).max() < 6 * drawn.mean() ** 0.5
        return is_even and _is_right(batches[0], loader, studies, batches[0]["index"].numpy())

    return check


def _epoch(atlas: Path, studies: Studies) -> Check:
    shard = load(atlas, device="cpu", shard=(0, _RANKS))
    loader = _loader(shard.normalize_total(1e4).log1p(), world_size=1)
    seen: list[np.ndarray] = []
    for batch in loader:
        if not seen:
            logged = batch["X"].values().clone()
        seen.append(batch["index"].numpy().copy())

    def check() -> bool:
        raw = _loader(shard, world_size=1)
        first = next(iter(raw))
        counts, lengths = first["X"].values(), first["X"].crow_indices().diff()
        totals = torch.segment_reduce(counts, "sum", lengths=lengths).repeat_interleave(lengths)
        return (
            _is_right(first, raw, studies, shard.row_ids[seen[0]])
            and logged.allclose((counts / totals * 1e4).log1p(), rtol=1e-4)
            and _cover(-(-studies.n_rows // _RANKS), *seen)
        )

    return check


def _open_many(atlas: Path, studies: Studies) -> Check:
    store = _on_disk(atlas)
    n_rows, rows = len(os.listdir(atlas)) * studies.n_rows, _sample(len(store))
    return lambda: len(store) == n_rows and studies.match(store[rows], rows % studies.n_rows)


def _epoch_of_many(atlas: Path, studies: Studies) -> Check:
    store = _on_disk(atlas)
    batches = list(SparseLoader(store, _BATCH, shuffle=True, output="csr"))
    seen = [batch["index"].numpy() for batch in batches]
    ids = seen[0] % studies.n_rows
    return lambda: _cover(len(store), *seen) and studies.match(batches[0]["X"], ids)


def _labels_of_many(atlas: Path, studies: Studies) -> Check:
    loader = _loader(_on_disk(atlas))
    batch = next(iter(loader))
    return lambda: _is_right(batch, loader, studies, batch["index"].numpy() % studies.n_rows)


_STEPS: dict[str, Step] = {
    "open": _open,
    "filter": _filter,
    "split, stratified": _split,
    "split, by donor": _split_by_donor,
    f"balance, and {_BALANCED_BATCHES} batches from disk": _balance,
    f"load 1 shard of {_RANKS}, and an epoch": _epoch,
}
_MANY_STEPS: dict[str, Step] = {"open": _open_many, "open, and an epoch": _epoch_of_many}
#: A column of `obs` takes longer to read than its part takes to open, so that is timed on fewer.
_FEW_STEPS = _MANY_STEPS | {"open, and a batch with labels": _labels_of_many}
