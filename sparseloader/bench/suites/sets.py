"""Sets with controls: beside plain batches, beside cell-load, and on ten million rows.

A rate counts every row that is handed out, filling and controls too. Epochs differ in how many
that is, so `seconds` are scaled to as many rows as the store has.
"""

from __future__ import annotations

import os
import sys
import tempfile
import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch

from ...io.convert import convert
from ...io.load import load
from ...loader.loader import SparseLoader
from ...loader.samplers.neighbors import Neighbors
from ...loader.samplers.sets import Sets
from ...store.store import CSRStore
from ..contenders import Job, drain, require
from ..report import Comparison
from ..screens import CONTROL, cell_load_loader, screen_labels, write_for_cell_load
from ..synthetic import synthetic_counts
from ..timing import race
from ..workloads import Settings

SIZE, SETS_A_BATCH = 64, 16
SETS = Sets(["celltype", "pert"], SIZE, control={"pert": CONTROL})
OURS, PLAIN = "sets with controls", "shuffled rows"
_ROWS, _COLUMNS, _NNZ_PER_ROW = 200_000, 2000, 200
_TYPES, _ROWS_A_PERT = 6, 400  # 3,000 groups
_MANY_ROWS, _MANY_TYPES, _MANY_ROWS_A_PERT = 10_000_000, 50, 10_000  # 50,000 groups
_CELL_LOAD_SECONDS = 5
_NEIGHBORS = 15


def run(settings: Settings) -> Iterator[Comparison]:
    n_rows = max(_TYPES, round(_ROWS * settings.scale))
    named = (workload.matrix() for workload in settings.workloads())
    for matrix in named if settings.names else [synthetic_counts(n_rows, _COLUMNS, _NNZ_PER_ROW)]:
        store = load(matrix, device=settings.device)
        job = Job(matrix, 2 * SETS_A_BATCH * SIZE, settings.device, settings.dtype)
        yield compare(job, store, settings.repeats, {"job": "epochs"})
        if settings.device.type == "cuda":
            yield _host_time(job, _labelled(store), settings.repeats)
        if find_spec("cell_load"):
            yield _beside_cell_load(job, _labelled(store), settings.repeats)
        else:
            print("cell-load isn't installed, so it is left out.", file=sys.stderr)
    yield from _many_rows(settings)


def compare(job: Job, store: CSRStore, repeats: int, case: dict[str, Any]) -> Comparison:
    """Whole epochs of each sampler, with about `job.batch_size` rows a step."""
    store, n_rows = _labelled(store), len(store)
    near = (np.arange(n_rows)[:, None] + np.arange(1, 2 * _NEIGHBORS + 1)).ravel() % n_rows
    graph = sp.csr_matrix(
        (np.ones(len(near)), near, np.arange(n_rows + 1) * 2 * _NEIGHBORS), (n_rows,) * 2
    )
    loaders = {
        OURS: _loader(job, store, 2 * SIZE, sampler=SETS),
        "groups equally often": _loader(job, store, 2 * SIZE, sampler=SETS, balance=SETS.by),
        "neighbours": _loader(job, store, 1 + _NEIGHBORS, sampler=Neighbors(graph, _NEIGHBORS)),
        "rows in shares": _loader(job, store, 1, balance="celltype", shares="equal"),
        PLAIN: _loader(job, store, 1),
    }
    _check_sets(loaders[OURS], store.obs)
    case = case | {"rows": n_rows, "groups": _n_groups(store.obs), "rows a step": job.batch_size}
    return Comparison(case, _scaled_race(job, loaders, repeats), (PLAIN,), n_rows=n_rows)


def _labelled(store: CSRStore) -> CSRStore:
    obs = screen_labels(len(store), _TYPES, max(2, len(store) // _ROWS_A_PERT))
    return load(store, obs=obs, device=store.device)


def _n_groups(obs: pd.DataFrame) -> int:
    return obs.groupby(list(SETS.by), observed=True).ngroups


def _loader(job: Job, store: CSRStore, unit_rows: int, **options: Any) -> SparseLoader:
    return SparseLoader(
        store, max(1, job.batch_size // unit_rows), shuffle=True, obs=["celltype", "pert"],
        dtype=job.dtype, device=job.device, world_size=1, **options,
    )  # fmt: skip


def _scaled_race(job: Job, loaders: dict[str, SparseLoader], repeats: int) -> dict[str, float]:
    made = {name: _checked_rows(name, loader, job) for name, loader in loaders.items()}
    runs = {name: drain(loader.__iter__) for name, loader in loaders.items()}  # type: ignore[arg-type]
    seconds = race(runs, repeats, job.device)
    return {name: seconds[name] * job.matrix.shape[0] / made[name] for name in loaders}


def _checked_rows(name: str, loader: SparseLoader, job: Job) -> int:
    """How many rows an epoch hands out. The values of its first batch are checked."""
    total = 0
    for step, batch in enumerate(loader):
        for part in (batch, batch["control"]) if "control" in batch else (batch,):
            total += part["index"].numel()
            if not step:
                _check_values(name, part["X"], part["index"].cpu().numpy().ravel(), job)
    return total


def _check_values(name: str, x: torch.Tensor, rows: np.ndarray, job: Job) -> None:
    expected = torch.from_numpy(np.where(rows[:, None] < 0, 0, job.matrix[rows].toarray()))
    found = x.cpu().reshape(expected.shape)
    same = torch.allclose(found, expected.to(found.dtype), 0, 0, equal_nan=True)
    require(same, f"{name} made a wrong batch")


def _check_sets(loader: SparseLoader, obs: pd.DataFrame) -> None:
    epoch = [(batch["index"], batch["mask"], batch["control"]["index"]) for batch in loader]
    rows, mask, controls = (torch.cat(part).cpu().numpy() for part in zip(*epoch, strict=True))
    require(np.array_equal(np.sort(rows[mask]), np.arange(len(obs))), "sets lost or repeated a row")
    _check_pairs(OURS, rows, controls, obs)


def _check_pairs(name: str, rows: np.ndarray, controls: np.ndarray, obs: pd.DataFrame) -> None:
    types, perts = (obs[column].cat.codes.to_numpy() for column in SETS.by)
    is_pure = all((codes[rows] == codes[rows[:, :1]]).all() for codes in (types, perts))
    is_matched = (types[controls] == types[rows]).all() and not perts[controls].any()
    require(is_pure and is_matched, f"{name} mixed groups, or gave a wrong control")


def _host_time(job: Job, store: CSRStore, repeats: int) -> Comparison:
    """Seconds until the host has queued a batch. Any wait for the GPU is an error here."""

    def a_batch(loader: SparseLoader) -> float:
        torch.cuda.synchronize(job.device)
        torch.cuda.set_sync_debug_mode("error")
        try:
            return _seconds(lambda: deque(loader, 0)) / len(loader)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    loaders = {
        OURS: _loader(job, store, 2 * SIZE, sampler=SETS),
        PLAIN: _loader(job, store, 1),
        f"{PLAIN}, half as many": _loader(job, store, 2),
    }
    for loader in loaders.values():
        deque(loader, 0)
    rounds = [{name: a_batch(one) for name, one in loaders.items()} for _ in range(4 * repeats)]
    seconds = {name: median(times[name] for times in rounds) for name in loaders}
    return Comparison(
        {"job": "host time a batch", "rows a step": job.batch_size}, seconds, (PLAIN,)
    )


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _beside_cell_load(job: Job, store: CSRStore, repeats: int) -> Comparison:
    """The files are in the page cache. cell-load's batches stay on the host."""
    n_rows, counts = (
        len(store),
        [0, *(n for n in (1, 2, 4, 8, 16) if n <= 2 * (os.cpu_count() or 1))],
    )
    layouts = {"CSR": {}, "dense": {"embed_key": "X_hvg", "output_space": "embedding"}}
    with tempfile.TemporaryDirectory(prefix="sparseloader-bench-") as name:
        folder, theirs = Path(name), {}
        on_disk = load(convert(store, folder / "store"), mmap=True)
        tiers = {OURS: store, f"{OURS}, from disk": on_disk}
        ours = {name: _loader(job, one, 2 * SIZE, sampler=SETS) for name, one in tiers.items()}
        seconds = _scaled_race(job, ours, repeats)
        config = write_for_cell_load(folder, job.matrix, store.obs, dense=True)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as its workers do: it calls torch for each row
        try:
            for layout, options in layouts.items():
                make = partial(cell_load_loader, config, SETS_A_BATCH, SIZE, **options)
                _check_cell_load(next(iter(make(barcode=True))), job, store.obs)
                for workers in counts:
                    rate = _steady_rate(make(num_workers=workers))
                    theirs[f"cell-load, {layout}, {workers} workers"] = n_rows / rate
        finally:
            torch.set_num_threads(threads)
    case = {"job": "beside cell-load", "rows": n_rows, "groups": _n_groups(store.obs)}
    return Comparison(case, seconds | theirs, tuple(theirs), n_rows=n_rows)


def _check_cell_load(batch: dict[str, Any], job: Job, obs: pd.DataFrame) -> None:
    rows = {side: np.array(batch[f"{side}_cell_barcode"], np.int64) for side in ("pert", "ctrl")}
    for side, numbers in rows.items():
        _check_values("cell-load", batch[f"{side}_cell_emb"], numbers, job)
    _check_pairs("cell-load", rows["pert"].reshape(-1, SIZE), rows["ctrl"].reshape(-1, SIZE), obs)


def _steady_rate(loader: Any) -> float:
    """Rows a second after each worker's first batch, so starting them costs nothing.

    Workers deliver together, so this takes whole turns of them, for some seconds or an epoch.
    """
    batches, turn, n_rows = iter(loader), max(1, loader.num_workers), 0
    deque(islice(batches, min(turn, len(loader) - 1)), 0)
    start = time.perf_counter()
    for count, batch in enumerate(batches, 1):
        n_rows += 2 * len(batch["pert_cell_emb"])
        if count % turn == 0 and time.perf_counter() - start > _CELL_LOAD_SECONDS:
            break
    return n_rows / (time.perf_counter() - start)


def _many_rows(settings: Settings) -> Iterator[Comparison]:
    """Building a loader and starting an epoch, beside pandas' groups and a plan for each epoch."""
    n_rows = max(_MANY_TYPES, round(_MANY_ROWS * settings.scale))
    obs = screen_labels(n_rows, _MANY_TYPES, max(2, n_rows // _MANY_ROWS_A_PERT))
    entries = (np.ones(n_rows, np.uint8), np.arange(n_rows) % _COLUMNS, np.arange(n_rows + 1))
    job = Job(sp.csr_matrix(entries, (n_rows, _COLUMNS)), 2 * SETS_A_BATCH * SIZE, settings.device)
    store, rng = load(job.matrix, obs=obs, device=job.device), np.random.default_rng(0)
    builds: dict[str, Callable[[], Any]] = {
        OURS: partial(_loader, job, store, 2 * SIZE, sampler=SETS),
        "pandas": lambda: obs.groupby(list(SETS.by), observed=True).indices,
    }
    loader, groups = (build() for build in builds.values())
    n_sets = sum(-(-len(rows) // SIZE) for rows in groups.values())
    require(len(loader) == -(-n_sets // SETS_A_BATCH), "sets are not those of pandas' groups")
    first = next(iter(loader))
    _check_pairs(OURS, first["index"].cpu().numpy(), first["control"]["index"].cpu().numpy(), obs)

    def plan() -> np.ndarray:
        sets = (np.resize(rng.permutation(r), (-(-len(r) // SIZE), SIZE)) for r in groups.values())
        return rng.permutation(np.concatenate(list(sets)))

    case = {"rows": n_rows, "groups": len(groups)}
    extras = {name: {"peak bytes a row": _peak(build) / n_rows} for name, build in builds.items()}
    seconds = race(builds, min(settings.repeats, 2), job.device)
    yield Comparison({"job": "building"} | case, seconds, ("pandas",), extras=extras)
    starts = {OURS: lambda: next(iter(loader)), "numpy, without controls": plan}
    seconds = race(starts, min(settings.repeats, 2), job.device)
    yield Comparison({"job": "an epoch's first batch"} | case, seconds, tuple(starts)[1:])


def _peak(call: Callable[[], object]) -> int:
    """The most host memory that numpy, pandas and Python held for a call."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
