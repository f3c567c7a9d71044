"""What reading through column maps costs: many parts against one store, and a vocabulary.

The targets, as "x baseline": 0.7 for 100 parts that each have their own order of columns, and 0.8
for a packed store through a vocabulary, which must also keep no copy.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ...io.concat import concat
from ...io.convert import convert
from ...io.load import load
from ...store.store import CSRStore
from ..contenders import Job, drain, require, sparseloader
from ..report import Comparison
from ..timing import race
from ..workloads import Settings

N_PARTS = 100
ONE, MANY = "one store", "parts, each in its own order"
WHOLE, VIEW = "packed", "packed, through a vocabulary"
#: The share of a vocabulary that the store lacks, and of the store's columns that it leaves out.
_UNMATCHED = 0.1


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in settings.workloads("atlas"):
        matrix, sizes = workload.matrix(), settings.batch_sizes_of(workload)
        raw = [Job(matrix, size, settings.device, settings.dtype) for size in sizes]
        jobs = raw + [replace(job, normalised=True) for job in raw if workload.is_counts]
        case = {"workload": workload.name}
        store = load(matrix, device=settings.device, packed=True)
        for job in jobs:
            yield vocabulary(job, store, settings.repeats, case)
        for packed in (False, True):
            with tempfile.TemporaryDirectory(prefix="sparseloader-bench-") as folder:
                whole = convert(matrix, Path(folder, "whole"), packed=packed)
                paths = [
                    convert(part, Path(folder, str(number)), var=var, packed=packed)
                    for number, (part, var) in enumerate(_studies(matrix))
                ]
                tiers: dict[str, dict[str, Any]] = {"device": {"device": settings.device}}
                tiers |= {"host": {"device": "cpu"}} if settings.device.type != "cpu" else {}
                for tier, options in (tiers | {"disk, warm": {"mmap": True}}).items():
                    one, many = load(whole, **options), _joined([load(p, **options) for p in paths])
                    kind = case | {"layout": "packed" if packed else "plain", "from": tier}
                    for job in jobs if tier == "device" else raw[-1:]:
                        yield _compare({ONE: (job, one), MANY: (job, many)}, settings.repeats, kind)


def corpus(job: Job, store: CSRStore, repeats: int, case: dict[str, Any]) -> Comparison:
    """`store`, which has the job's matrix, against the same rows in parts on the same device."""
    parts = [load(part, var=var, device=job.device) for part, var in _studies(job.matrix)]
    return _compare({ONE: (job, store), MANY: (job, _joined(parts))}, repeats, case)


def vocabulary(job: Job, store: CSRStore, repeats: int, case: dict[str, Any]) -> Comparison:
    """The vocabulary is in another order, and is as long as the store is wide, so that both
    contenders write the same bytes."""
    n_columns, rng = store.shape[1], np.random.default_rng(0)
    order, is_matched = rng.permutation(n_columns), rng.random(n_columns) >= _UNMATCHED
    store = store._with(store._matrix)
    store.var = pd.DataFrame(index=_names(np.arange(n_columns)))
    names = _names(np.where(is_matched, order, n_columns + order))
    view = store.select_columns(names, missing="zero", copy=False)
    require(view._matrix.layout.leaves[0] is store._matrix.layout, "the vocabulary made a copy")

    chosen = job.matrix[:, order]
    chosen.data *= is_matched[chosen.indices]
    jobs = {WHOLE: (job, store), VIEW: (replace(job, matrix=chosen), view)}
    return _compare(jobs, repeats, case)


def _names(numbers: np.ndarray) -> pd.Index:
    return pd.Index([f"gene{number}" for number in numbers])


def _studies(matrix: sp.csr_matrix) -> Iterator[tuple[sp.csr_matrix, pd.DataFrame]]:
    """Runs of rows, each with its columns shuffled, and their `var`."""
    rng, names = np.random.default_rng(0), _names(np.arange(matrix.shape[1]))
    edges = np.linspace(0, matrix.shape[0], min(N_PARTS, matrix.shape[0]) + 1).astype(int)
    for start, stop in pairwise(edges):
        order = rng.permutation(matrix.shape[1])
        yield matrix[start:stop][:, order], pd.DataFrame(index=names[order])


def _joined(parts: list[CSRStore]) -> CSRStore:
    """With the columns in their first order. That changes each part's map, and adds none."""
    return concat(parts).select_columns(_names(np.arange(parts[0].shape[1])), copy=False)


def _compare(
    jobs: Mapping[str, tuple[Job, CSRStore]], repeats: int, case: dict[str, Any]
) -> Comparison:
    """The first is the baseline."""
    runs, extras = {}, {}
    for name, (job, store) in jobs.items():
        contender = sparseloader(job, store)
        job.check(name, contender)
        runs[name], extras[name] = drain(contender), {"MB": store.nbytes / 1e6}
    case = case | {"batch": job.batch_size, "values": "normalised" if job.normalised else "raw"}
    seconds, baseline = race(runs, repeats, job.device), tuple(jobs)[:1]
    return Comparison(case, seconds, baseline, None, job.matrix.shape[0], job.n_bytes, extras)
