"""Functions of a store's values against scipy, and the choice of seurat_v3 genes against scanpy."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import scipy.sparse as sp

from ... import ops
from ...io.load import load
from ...store.store import CSRStore
from ..contenders import require
from ..report import Comparison
from ..timing import race
from ..workloads import Settings

_GENES = 2000
# Each is given two stores, or two scipy matrices.
_JOBS: dict[str, Callable[[Any, Any], Any]] = {
    "sqrt": lambda a, _: a.sqrt(),
    "a + b": lambda a, b: a + b,
    "a * b": lambda a, b: a.multiply(b),
}


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in settings.workloads("atlas"):
        first = abs(workload.matrix())
        matrices = first, first[np.random.default_rng(0).permutation(first.shape[0])]
        stores = [load(matrix, device=settings.device) for matrix in matrices]
        for name, job in _JOBS.items():
            seconds = _arithmetic(job, stores, matrices, settings)
            case = {"workload": workload.name, "job": name}
            yield Comparison(case, seconds, ("scipy",), n_rows=len(stores[0]))
        if workload.is_counts and find_spec("scanpy") and find_spec("skmisc"):
            case = {"workload": workload.name, "job": "seurat_v3 genes"}
            seconds = _genes(stores[0], first, settings)
            yield Comparison(case, seconds, ("scanpy",), n_rows=len(stores[0]))


def _arithmetic(job: Any, stores: Any, matrices: Any, settings: Settings) -> dict[str, float]:
    ours, theirs = job(*stores).to_scipy(), job(*matrices)
    same = np.array_equal(ours.indptr, theirs.indptr) and np.array_equal(
        ours.indices, theirs.indices
    )
    require(same and np.allclose(ours.data, theirs.data, 1e-6), "the result differs from scipy's")
    del ours, theirs
    contenders = {"sparseloader": lambda: job(*stores), "scipy": lambda: job(*matrices)}
    return race(contenders, settings.repeats, settings.device)


def _genes(store: CSRStore, matrix: sp.csr_matrix, settings: Settings) -> dict[str, float]:
    def theirs() -> Any:
        with warnings.catch_warnings(action="ignore"):
            import scanpy as sc

            data = sc.AnnData(matrix)
            sc.pp.highly_variable_genes(data, flavor="seurat_v3", n_top_genes=_GENES)
        return np.flatnonzero(data.var["highly_variable"])

    def ours() -> Any:
        return ops.highly_variable(store, _GENES, "seurat_v3")

    shared = np.isin(ours().tolist(), theirs()).mean()  # ties for last place may fall either way
    require(shared >= 0.99, f"only {shared:.1%} of the chosen genes are among scanpy's")
    return race({"sparseloader": ours, "scanpy": theirs}, settings.repeats, settings.device)
