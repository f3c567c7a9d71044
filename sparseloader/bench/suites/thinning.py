"""Thinned, normalised and logged epochs, beside unthinned ones and numpy's; and column medians."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from ... import ops
from ...io.load import load
from ...store.store import CSRStore
from ..contenders import TARGET_SUM, Contender, Job, drain, require, sparseloader
from ..report import Comparison
from ..timing import race
from ..workloads import Settings

RATE = 0.5
#: Both keep `RATE` of the counts on average.
RATES: dict[str, Any] = {"sparseloader": RATE, "sparseloader, a range of rates": (0.1, 0.9)}
PLAIN, NUMPY = "not thinned", "scipy + numpy's binomial"
_CHECKED_BATCHES = 3


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in settings.workloads("atlas"):
        matrix, case = workload.matrix(), {"workload": workload.name}
        if not can_be_thinned(matrix):
            continue
        store = load(matrix, device=settings.device)
        for batch_size in settings.batch_sizes_of(workload):
            job = Job(matrix, batch_size, settings.device, settings.dtype)
            yield compare(job, store, settings.repeats, case | {"job": "thin"})
        yield _medians(store, settings.repeats, case | {"job": "column_medians"})


def can_be_thinned(matrix: sp.csr_matrix) -> bool:
    data = matrix.data
    return bool(((data >= 0) & (data < 2**32) & (data == np.trunc(data))).all())


def compare(job: Job, store: CSRStore, repeats: int, case: dict[str, Any]) -> Comparison:
    """Check and time an epoch. Each contender's time is also given in times that of `PLAIN`."""
    raw = Job(job.matrix, job.batch_size, job.device, torch.float64)
    logged = Job(job.matrix, job.batch_size, job.device, job.dtype, normalised=True)
    makers = {name: partial(sparseloader, store=store.thin(rate)) for name, rate in RATES.items()}
    contenders = {PLAIN: sparseloader(logged, store)}
    logged.check(PLAIN, contenders[PLAIN])
    for name, make in (makers | {NUMPY: _numpy}).items():
        contenders[name] = make(logged)
        _check(name, make(raw), contenders[name], logged, RATES.get(name, RATE))
    seconds = race({name: drain(epoch) for name, epoch in contenders.items()}, repeats, job.device)
    extras = {name: {"time, x not thinned": s / seconds[PLAIN]} for name, s in seconds.items()}
    case = case | {"batch": job.batch_size}
    return Comparison(case, seconds, (NUMPY,), n_rows=len(store), extras=extras)


def _numpy(job: Job) -> Contender:
    """It draws only for the non-zeros, which is much faster than thinning a dense batch."""
    seeds = count()

    def epoch() -> Iterator[tuple[np.ndarray, Tensor]]:
        rng = np.random.default_rng(seed := next(seeds))
        for rows in job.shuffled_rows(seed):
            part = job.matrix[rows]
            part.data[:] = rng.binomial(part.data.astype(np.int64), RATE)
            if job.normalised:
                factors = TARGET_SUM / np.maximum(np.asarray(part.sum(1)).ravel(), 1)
                part.data *= np.repeat(factors, np.diff(part.indptr))
                np.log1p(part.data, out=part.data)
            yield rows, torch.from_numpy(part.toarray()).to(job.device, job.dtype)

    return epoch


def _check(name: str, raw: Contender, logged: Contender, job: Job, rate: Any) -> None:
    """The draws must keep a likely share of the counts, and be normalised by their own totals."""
    tolerance, spread = max(1e-5, 2 * torch.finfo(job.dtype).eps), np.ptp(rate) ** 2 / 12
    for _ in range(2):  # a view is fitted on epoch 0, so the next one must be checked as well
        pairs = zip(raw(), logged(), strict=True)
        for (rows, drawn), (_, made) in islice(pairs, _CHECKED_BATCHES):
            counts = job.matrix[torch.as_tensor(rows).cpu().numpy()].toarray()
            drawn, totals = drawn.cpu(), counts.sum(1, dtype=np.float64)
            deviation = np.sqrt((RATE * (1 - RATE) * totals + spread * totals**2).sum())
            is_likely = abs(float(drawn.sum()) - RATE * totals.sum()) <= 6 * deviation
            require(is_likely and (drawn.numpy() <= counts).all(), f"{name} made a wrong draw")
            expected = (drawn * TARGET_SUM / drawn.sum(1, keepdim=True).clamp(min=1)).log1p()
            is_right = torch.allclose(made.cpu().double(), expected, tolerance, 1e-7)
            require(is_right, f"{name} made a wrong batch")


def _medians(store: CSRStore, repeats: int, case: dict[str, Any]) -> Comparison:
    """Of normalised counts, as for Geneformer. scipy is given them already normalised."""
    view = store.normalize_total(TARGET_SUM)
    normalised = view.to_scipy()

    def by_scipy() -> np.ndarray:
        by_column = normalised.tocsc()
        columns = np.split(by_column.data, by_column.indptr[1:-1])
        return np.array([np.median(values) if len(values) else 1.0 for values in columns])

    ours = partial(ops.column_medians, view)
    require(np.allclose(ours().cpu().numpy(), by_scipy(), 0.005, 0), "the medians are wrong")
    seconds = race({"sparseloader": ours, "scipy": by_scipy}, repeats, store.device)
    return Comparison(case, seconds, ("scipy",), n_rows=len(store))
