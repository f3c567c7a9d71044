"""Each tier, sampler, output and main operation once, beside what scipy does on the host.

It needs no optional package. A new feature adds a line to `TIERS`, `EPOCHS` or `OPERATIONS`.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse as sp
import torch
from torch import Tensor

from ... import ops
from ...io.convert import convert
from ...io.load import load
from ...kernels.csr import csr_tensor
from ...loader.loader import SparseLoader
from ...store.store import CSRStore
from ..contenders import TARGET_SUM, Job, drain, from_loader, require, sparseloader
from ..report import Comparison
from ..timing import race
from ..workloads import Settings
from . import parts, ranked, sets, thinning, tokens, training
from .loader import OURS, compare
from .ops import product

_GROUPS = 50
_CHOSEN_COLUMNS = 2000
_COMPONENTS = 50
_CHECKED_ROWS = 8
_DENSE_ROWS = 4096


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in settings.workloads("atlas"):
        matrix, case = workload.matrix(), {"workload": workload.name}
        store = load(matrix, device=settings.device)
        job = Job(matrix, max(settings.batch_sizes_of(workload)), settings.device, settings.dtype)
        for name, time_epochs in EPOCHS.items():
            if name != "thin" or thinning.can_be_thinned(matrix):
                yield time_epochs(job, store, settings.repeats, case | {"job": name})
        yield product(matrix, store, settings, case)
        for name, prepare in OPERATIONS.items():
            if name != "normalize_total" or workload.is_counts:
                timed = prepare(matrix, store)
                yield _time_operation(timed, store, settings.repeats, case | {"job": name})


# Epochs.

#: Whether the folder is packed, and how it is loaded. By default that is onto the device.
TIERS: dict[str, tuple[bool, dict[str, Any]]] = {
    "plain": (False, {}),
    "packed": (True, {}),
    "host": (False, {"device": "cpu"}),
    "host, packed": (True, {"device": "cpu"}),
    "disk": (False, {"mmap": True}),
    "disk, packed": (True, {"mmap": True}),
}


def _tiers(job: Job, store: CSRStore, repeats: int, case: dict[str, Any]) -> Comparison:
    """Dense batches. The folders are in the page cache, so no disk's speed is in the figures."""
    with tempfile.TemporaryDirectory(prefix="sparseloader-bench-") as scratch:
        folders = [convert(job.matrix, Path(scratch, str(p)), packed=p) for p in (False, True)]
        contenders = {
            name: sparseloader(job, load(folders[packed], **(options or {"device": job.device})))
            for name, (packed, options) in TIERS.items()
            if options.get("device") != job.device.type
        }
        return compare(job, contenders, repeats, **case)


def _weights(job: Job, store: CSRStore, repeats: int, case: dict[str, Any]) -> Comparison:
    """Dense batches drawn by weight, beside shuffled ones. A tenth of the rows weigh nothing."""
    n_rows, rng = len(store), np.random.default_rng(0)
    weights = rng.random(n_rows) * (np.arange(n_rows) % 10 != 9)

    def scipy_epoch() -> Iterator[tuple[np.ndarray, Tensor]]:
        drawn = rng.choice(n_rows, n_rows, p=weights / weights.sum())
        for rows in np.split(drawn, range(job.batch_size, n_rows, job.batch_size)):
            yield rows, torch.from_numpy(job.matrix[rows].toarray()).to(job.device, job.dtype)

    contenders = {OURS: sparseloader(job, store, weights=weights), _scipy(job): scipy_epoch}
    for name, contender in contenders.items():
        drawn = job.checked_rows(name, contender)
        require(len(drawn) == n_rows and weights[drawn].all(), f"{name} drew the wrong rows")
    contenders["shuffled"] = sparseloader(job, store)
    job.check("shuffled", contenders["shuffled"])
    return _time_epochs(job, contenders, repeats, case)


def _csr(job: Job, store: CSRStore, repeats: int, case: dict[str, Any]) -> Comparison:
    def scipy_epoch() -> Iterator[tuple[np.ndarray, Tensor]]:
        for rows in job.shuffled_rows(0):
            part = job.matrix[rows]
            indptr, indices, data = (
                torch.from_numpy(array).to(job.device)
                for array in (part.indptr, part.indices, part.data)
            )
            yield rows, csr_tensor(indptr, indices, data.to(job.dtype), part.shape)

    loader = SparseLoader(
        store, job.batch_size, shuffle=True, dtype=job.dtype, output="csr", world_size=1
    )
    contenders = {OURS: from_loader(loader), _scipy(job): scipy_epoch}
    for name, contender in contenders.items():
        job.check(name, contender)
    return _time_epochs(job, contenders, repeats, case)


def _time_epochs(
    job: Job, contenders: dict[str, Any], repeats: int, case: dict[str, Any]
) -> Comparison:
    runs = {name: drain(contender) for name, contender in contenders.items()}
    seconds, case = race(runs, repeats, job.device), case | {"batch": job.batch_size}
    return Comparison(case, seconds, (_scipy(job),), n_rows=job.matrix.shape[0])


def _scipy(job: Job) -> str:
    return "scipy" if job.device.type == "cpu" else "scipy + copy"


EPOCHS: dict[str, Callable[[Job, CSRStore, int, dict[str, Any]], Comparison]] = {
    "tiers": _tiers,
    "weights": _weights,
    "csr": _csr,
    "ranked": ranked.compare,
    "thin": thinning.compare,
    "sets": sets.compare,
    "corpus": parts.corpus,
    "vocabulary": parts.vocabulary,
    "training step": training.compare,
    **{f"{name} tokens": partial(tokens.compare, name) for name in tokens.MODELS},
}


# Operations.


@dataclass(frozen=True)
class Operation:
    ours: Callable[[], Any]
    scipy: Callable[[], Any]
    #: From their two results, arrays that must agree. This is off the clock.
    compared: Callable[[Any, Any], tuple[Any, Any]] = lambda ours, theirs: (ours, theirs)


def _time_operation(
    operation: Operation, store: CSRStore, repeats: int, case: dict[str, Any]
) -> Comparison:
    device, extras = store.device, {}
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    result = operation.ours()
    if device.type == "cuda":
        extras[OURS] = {"peak GPU MB": (torch.cuda.max_memory_allocated(device) - before) / 1e6}
    ours, theirs = operation.compared(result, operation.scipy())
    ours = torch.as_tensor(ours).cpu().numpy()
    # scipy adds up in float32, as its users would.
    close = ours.shape == theirs.shape and np.allclose(
        ours, theirs, 2e-3, 1e-6 * np.abs(np.nan_to_num(theirs, posinf=0, neginf=0)).max(), True
    )
    require(close, f"{case['job']} differs from scipy's")
    seconds = race({OURS: operation.ours, "scipy": operation.scipy}, repeats, device)
    return Comparison(case, seconds, ("scipy",), n_rows=len(store), extras=extras)


def _normalize_total(matrix: sp.csr_matrix, store: CSRStore) -> Operation:
    """A view only works out each row's factor, so scipy is asked for no more."""

    def factors() -> np.ndarray:
        totals = np.asarray(matrix.sum(1))
        return TARGET_SUM / np.where(totals == 0, TARGET_SUM, totals)

    rows = slice(_CHECKED_ROWS)
    return Operation(
        partial(store.normalize_total, TARGET_SUM),
        factors,
        lambda view, factors: (view[rows], matrix[rows].toarray() * factors[rows]),
    )


def _stats(matrix: sp.csr_matrix, store: CSRStore, axis: int) -> Operation:
    def variances() -> np.ndarray:
        squared = sp.csr_matrix((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)
        total, squares = (np.asarray(x.sum(axis), np.float64).ravel() for x in (matrix, squared))
        return (squares - total**2 / matrix.shape[axis]) / max(1, matrix.shape[axis] - 1)

    return Operation(lambda: (ops.column_stats, ops.row_stats)[axis](store).var, variances)


def _chosen_columns(matrix: sp.csr_matrix) -> np.ndarray:
    count = min(_CHOSEN_COLUMNS, *matrix.shape)
    return np.sort(np.random.default_rng(0).choice(matrix.shape[1], count, replace=False))


def _select_columns(matrix: sp.csr_matrix, store: CSRStore) -> Operation:
    columns, rows = _chosen_columns(matrix), slice(-_CHECKED_ROWS, None)
    return Operation(
        partial(store.select_columns, columns),
        lambda: matrix[:, columns],
        lambda ours, theirs: (ours[rows], theirs[rows].toarray()),
    )


def _aggregate(matrix: sp.csr_matrix, store: CSRStore) -> Operation:
    rows = np.arange(len(store))
    labels = np.random.default_rng(0).permutation(rows) % _GROUPS

    def sums() -> np.ndarray:
        return (sp.csr_matrix((np.ones(len(rows), np.float32), (labels, rows))) @ matrix).toarray()

    return Operation(partial(ops.aggregate, store, labels), sums)


def _pca(matrix: sp.csr_matrix, store: CSRStore) -> Operation:
    """Of the chosen columns. BLAS on dense blocks is much faster than scipy's sparse product."""
    columns = _chosen_columns(matrix)
    chosen, view = matrix[:, columns], store.select_columns(columns)
    (n_rows, width), k = chosen.shape, min(_COMPONENTS, len(columns))

    def variances() -> np.ndarray:
        mean, scatter = np.asarray(chosen.mean(0)), np.zeros((width, width))
        for start in range(0, n_rows, _DENSE_ROWS):
            block = chosen[start : start + _DENSE_ROWS].toarray() - mean
            scatter += block.T @ block
        values, _ = scipy.linalg.eigh(scatter, subset_by_index=(width - k, width - 1))
        return values[::-1] / max(1, n_rows - 1)

    return Operation(lambda: ops.pca(view, k).explained_variance, variances)


OPERATIONS: dict[str, Callable[[sp.csr_matrix, CSRStore], Operation]] = {
    "normalize_total": _normalize_total,
    "row_stats": partial(_stats, axis=1),
    "column_stats": partial(_stats, axis=0),
    "select_columns": _select_columns,
    "aggregate": _aggregate,
    "pca": _pca,
}
