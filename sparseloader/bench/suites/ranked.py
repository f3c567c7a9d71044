"""Whole shuffled epochs of ranked rows, against a loop of numpy's `argsort` over each row."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

from ...io.load import load
from ...loader.loader import SparseLoader
from ...loader.outputs import RankedBatch
from ...store.store import CSRStore
from ..contenders import Job, drain, from_loader, require
from ..report import Comparison
from ..timing import race
from ..workloads import Settings

MAX_LENGTH = 2048
#: numpy's default sort is the faster, and doesn't keep ties in column order. Either is a baseline.
_SORTS = {"numpy argsort": None, "numpy argsort, stable": "stable"}


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in settings.workloads("atlas"):
        matrix = workload.matrix()
        store = load(matrix, device=settings.device)
        # A factor for each column, as in Geneformer's input, leaves hardly any ties.
        factors = np.random.default_rng(0).uniform(0.5, 2, matrix.shape[1]).astype(np.float32)
        for batch_size in settings.batch_sizes_of(workload):
            job = Job(matrix, batch_size, settings.device, settings.dtype)
            for scale in (None, factors):
                yield compare(job, store, settings.repeats, {"workload": workload.name}, scale)


def compare(
    job: Job, store: CSRStore, repeats: int, case: dict[str, Any], scale: np.ndarray | None = None
) -> Comparison:
    """Check and time an epoch of the store, times a `scale` for each column."""
    loader = SparseLoader(
        store if scale is None else store * scale, job.batch_size, shuffle=True, dtype=job.dtype,
        output="ranked", max_length=MAX_LENGTH, world_size=1,
    )  # fmt: skip
    _check(loader, job, scale)
    runs = {"sparseloader": drain(from_loader(loader))} | {
        label: drain(partial(_numpy_epoch, job, scale, kind)) for label, kind in _SORTS.items()
    }
    values = "raw" if scale is None else "scaled by column"
    case = case | {"batch": job.batch_size, "values": values}
    return Comparison(case, race(runs, repeats, job.device), tuple(_SORTS), n_rows=len(store))


def _numpy_epoch(
    job: Job, scale: np.ndarray | None, kind: str | None
) -> Iterator[tuple[np.ndarray, Any]]:
    for rows in job.shuffled_rows(0):
        columns, values, mask = _numpy_batch(job.matrix, rows, scale, kind)
        device = job.device
        yield rows, RankedBatch(columns.to(device), values.to(device, job.dtype), mask.to(device))


def _numpy_batch(
    matrix: sp.csr_matrix, rows: np.ndarray, scale: np.ndarray | None, kind: str | None
) -> RankedBatch:
    shape = (len(rows), MAX_LENGTH)
    columns, values, mask = (np.zeros(shape, dtype) for dtype in (np.int64, np.float32, bool))
    spans = zip(matrix.indptr[rows].tolist(), matrix.indptr[rows + 1].tolist(), strict=True)
    for slot, (start, stop) in enumerate(spans):
        indices, data = matrix.indices[start:stop], matrix.data[start:stop]
        if scale is not None:
            data = data * scale.take(indices)
        order = (-data).argsort(kind=kind)[:MAX_LENGTH]
        columns[slot, : len(order)] = indices.take(order)
        values[slot, : len(order)] = data.take(order)
        mask[slot, : len(order)] = True
    return RankedBatch(*map(torch.from_numpy, (columns, values, mask)))


def _check(loader: SparseLoader, job: Job, scale: np.ndarray | None) -> None:
    batch = next(iter(loader))
    made = batch["X"]
    expected = _numpy_batch(job.matrix, batch["index"].cpu().numpy(), scale, "stable")
    tolerance = max(1e-6, torch.finfo(job.dtype).eps)
    same = torch.equal(made.mask.cpu(), expected.mask) and torch.allclose(
        made.values.cpu().float(), expected.values, tolerance, 0, equal_nan=True
    )
    # In float64 the loader tells apart values that the float32 loop ties.
    if job.dtype != torch.float64:
        same = same and torch.equal(made.columns.cpu(), expected.columns)
    require(same, "sparseloader ranked a batch wrongly")
