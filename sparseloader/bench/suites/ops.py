"""Products against scipy and torch, preprocessing against scanpy, and the price of `scale`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

from ... import kernels, ops
from ...io.load import load
from ...loader.loader import SparseLoader
from ...store.store import CSRStore
from ..contenders import TARGET_SUM, drain, from_loader, require
from ..report import Comparison
from ..timing import in_fresh_process, peak_bytes, race
from ..workloads import Settings

_OUTPUTS = 128
_GENES = 2000
_MAX_VALUE = 10
_COMPONENTS = 50


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in settings.workloads("atlas"):
        matrix, case = workload.matrix(), {"workload": workload.name}
        store = load(matrix, device=settings.device)
        yield product(matrix, store, settings, case)
        if workload.is_counts:
            yield _preprocessing(matrix, store, settings, case)
            for batch_size in settings.batch_sizes_of(workload):
                yield _scaled_loader(store, batch_size, settings, case)


def product(
    matrix: sp.csr_matrix, store: CSRStore, settings: Settings, case: dict[str, Any]
) -> Comparison:
    on_host = np.random.default_rng(0).standard_normal((matrix.shape[1], _OUTPUTS), np.float32)
    weight, tensor = torch.tensor(on_host, device=store.device), store.to_torch().float()
    contenders: dict[str, Callable[[], Any]] = {
        "sparseloader": lambda: store @ weight,
        "scipy": lambda: torch.from_numpy(matrix @ on_host),
        "torch CSR": lambda: tensor @ weight,
    }
    expected = contenders["scipy"]().nan_to_num(0, 0, 0)
    for name in ("sparseloader", "torch CSR"):
        error = (contenders[name]().cpu().nan_to_num(0, 0, 0) - expected).abs().max()
        require(error <= 1e-4 * expected.abs().max(), f"{name}'s product differs from scipy's")
    seconds = race(contenders, settings.repeats, store.device)
    case = case | {"job": "store @ W", "outputs": _OUTPUTS}
    return Comparison(case, seconds, ("scipy", "torch CSR"), n_rows=len(store))


def _preprocessing(
    matrix: sp.csr_matrix, store: CSRStore, settings: Settings, case: dict[str, Any]
) -> Comparison:
    """The clock starts with the counts loaded. Peak memory includes loading them."""
    genes = ops.highly_variable(_logged(store), _GENES).tolist()
    k = max(1, min(_COMPONENTS, len(genes) - 1, len(store) - 1))
    contenders: dict[str, Callable[[], Any]] = {"sparseloader": partial(_our_recipe, store, k)}
    copies: list[sp.csr_matrix] = []

    def copy_counts() -> None:  # scanpy works in place
        if "scanpy" in contenders and not copies:
            copies.append(matrix.copy())

    if find_spec("scanpy"):
        contenders["scanpy"] = lambda: _scanpy_recipe(copies, k)
        copy_counts()
        their_genes, their_variance = contenders["scanpy"]()
        shared = np.isin(genes, their_genes).mean()  # scanpy keeps every gene tied for last place
        require(shared >= 0.99, f"only {shared:.1%} of the chosen genes are among scanpy's")
        scaled = _logged(store).select_columns(their_genes).scale(max_value=_MAX_VALUE)
        variance = ops.pca(scaled, k).explained_variance.cpu()
        require(np.allclose(variance, their_variance, 1e-3), "the variances differ from scanpy's")
    seconds = race(contenders, settings.repeats, store.device, copy_counts)
    copies.clear()
    with TemporaryDirectory() as folder:
        file = Path(folder) / "counts.h5ad"
        import_module("anndata").AnnData(matrix).write_h5ad(file)
        extras = {n: in_fresh_process(_peak_memory, n, file, k, store.device) for n in contenders}
    case = case | {"job": "normalise, log, choose genes, scale, PCA", "genes": len(genes)}
    return Comparison(case, seconds, tuple(contenders)[1:], n_rows=len(store), extras=extras)


def _logged(store: CSRStore) -> CSRStore:
    return store.normalize_total(TARGET_SUM).log1p()


def _chosen(store: CSRStore) -> CSRStore:
    logged = _logged(store)
    return logged.select_columns(ops.highly_variable(logged, _GENES))


def _our_recipe(store: CSRStore, k: int) -> torch.Tensor:
    scaled = _chosen(store).scale(max_value=_MAX_VALUE)
    return ops.pca(scaled, k).transform(scaled)


def _scanpy_recipe(copies: list[sp.csr_matrix], k: int) -> tuple[np.ndarray, np.ndarray]:
    """The chosen genes and the explained variances. It uses up one of `copies`."""
    with warnings.catch_warnings(action="ignore"):
        import scanpy as sc

        data = sc.AnnData(copies.pop())
        sc.pp.normalize_total(data, target_sum=TARGET_SUM)
        sc.pp.log1p(data)
        sc.pp.highly_variable_genes(data, n_top_genes=_GENES)
        genes = np.flatnonzero(data.var["highly_variable"])
        data = data[:, genes].copy()
        sc.pp.scale(data, max_value=_MAX_VALUE)
        sc.pp.pca(data, n_comps=k, svd_solver="covariance_eigh")  # its fastest here
    return genes, data.uns["pca"]["variance"]


def _peak_memory(name: str, file: Path, k: int, device: torch.device) -> dict[str, float]:
    """In a fresh process: the most that reading `file` and the recipe add to the imports."""
    if name == "scanpy":
        with warnings.catch_warnings(action="ignore"):
            scanpy = import_module("scanpy")
            before = peak_bytes()
            _scanpy_recipe([scanpy.read_h5ad(file).X], k)
    else:
        kernels.backend_for(device)
        before = peak_bytes()
        _our_recipe(load(file, device=device), k)
    figures = {"peak MB": (peak_bytes() - before) / 1e6}
    if device.type == "cuda":
        figures["peak GPU MB"] = torch.cuda.max_memory_allocated(device) / 1e6
    return figures


def _scaled_loader(
    store: CSRStore, batch_size: int, settings: Settings, case: dict[str, Any]
) -> Comparison:
    chosen = _chosen(store)
    views = {"logged and scaled": chosen.scale(max_value=_MAX_VALUE), "logged": chosen}
    options: dict[str, Any] = {"shuffle": True, "dtype": settings.dtype, "world_size": 1}
    loaders = {name: SparseLoader(view, batch_size, **options) for name, view in views.items()}
    _check_scaled(chosen.to_scipy(), next(iter(loaders["logged and scaled"])))
    runs = {name: drain(from_loader(loader)) for name, loader in loaders.items()}
    seconds = race(runs, settings.repeats, store.device)
    case = case | {"job": "loader", "genes": chosen.shape[1], "batch": batch_size}
    n_bytes = len(chosen) * chosen.shape[1] * settings.dtype.itemsize
    return Comparison(case, seconds, ("logged",), n_rows=len(chosen), n_bytes=n_bytes)


def _check_scaled(logged: sp.csr_matrix, batch: dict[str, Any]) -> None:
    logged, count = logged.astype(np.float64), logged.shape[0]
    mean, squares = (np.asarray(x.mean(0)).ravel() for x in (logged, logged.power(2)))
    deviation = np.sqrt((squares - mean**2) * count / (count - 1))
    expected = (logged[batch["index"].cpu().numpy()].toarray() - mean) / deviation
    tolerance = max(1e-4, 2 * torch.finfo(batch["X"].dtype).eps)
    close = np.allclose(
        batch["X"].cpu().double(), expected.clip(-_MAX_VALUE, _MAX_VALUE), tolerance, 1e-4
    )
    require(close, "the scaled batch is wrong")
