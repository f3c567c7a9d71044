"""A matrix of more than 2**31 non-zeros, and a tenth of it: converted, then read from every tier.

At full scale it takes about 25 GB in the temporary folder, and 10 GB of the device's memory.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.sparse as sp
import torch

from ...io.convert import convert
from ...io.load import load
from ...loader.loader import SparseLoader
from ..report import Comparison
from ..timing import cache_states, in_fresh_process, peak_bytes
from ..workloads import Settings

_COPIES = 15
_BATCH_SIZE = 1024
_SHARDS = [{"shard": (rank, 2)} for rank in range(2)]
#: For each tier: its folder, the options of each store that makes it up, and its block size.
_TIERS: dict[str, tuple[str, list[dict[str, Any]], int]] = {
    "plain": ("plain", [{}], 1),
    "packed": ("packed", [{}], 1),
    "packed, 2 shards in turn": ("packed", _SHARDS, 1),
    "host": ("plain", [{"device": "cpu"}], 1),
    "disk, plain": ("plain", [{"mmap": True}], 32),
    "disk, packed": ("packed", [{"mmap": True}], 32),
}


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in settings.workloads("atlas"):
        matrix = workload.matrix()
        n_rows = _COPIES * matrix.shape[0]
        for size in (n_rows // 10, n_rows):
            with tempfile.TemporaryDirectory(prefix="sparseloader-bench-") as folder:
                yield _at_size(matrix, size, Path(folder), settings.device, workload.name)


def _at_size(
    matrix: sp.csr_matrix, n_rows: int, folder: Path, device: torch.device, workload: str
) -> Comparison:
    nnz = _write_repeated(matrix, n_rows, folder / "counts.h5ad")
    sums = np.resize(matrix @ _column_weights(matrix.shape[1]), n_rows)
    results = {}
    for layout in ("plain", "packed"):
        results[f"convert, {layout}"] = in_fresh_process(_convert, folder, layout)
    (folder / "counts.h5ad").unlink()
    for name, (layout, stores, block_size) in _TIERS.items():
        if name != "host" or device.type != "cpu":
            results[name] = in_fresh_process(
                _epoch, folder / layout, stores, block_size, device, sums
            )
    seconds = {name: figures.pop("seconds") for name, figures in results.items()}
    return Comparison(
        {"workload": workload, "rows": n_rows, "nnz": nnz},
        seconds,
        (),
        None,
        n_rows,
        extras=results,
    )


def _write_repeated(matrix: sp.csr_matrix, n_rows: int, path: Path) -> int:
    """An h5ad file of the matrix's rows, over and over. Returns its number of non-zeros."""
    indptr = np.append(0, np.cumsum(np.resize(np.diff(matrix.indptr), n_rows), dtype=np.int64))
    nnz = int(indptr[-1])
    with h5py.File(path, "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": (n_rows, matrix.shape[1])})
        group["indptr"] = indptr
        narrow = np.min_scalar_type(matrix.shape[1])
        for name, array in (("indices", matrix.indices.astype(narrow)), ("data", matrix.data)):
            dataset = group.create_dataset(name, (nnz,), array.dtype)
            for start in range(0, nnz, len(array)):
                dataset[start : start + len(array)] = array[: nnz - start]
    return nnz


def _column_weights(n_columns: int) -> np.ndarray:
    """Small whole numbers, so that a row's weighted sum is exact and depends on its columns."""
    return (np.arange(n_columns) % 7 + 1).astype(np.float32)


def _convert(folder: Path, layout: str) -> dict[str, float]:
    start = time.perf_counter()
    convert(folder / "counts.h5ad", folder / layout, packed=layout == "packed")
    return {"seconds": time.perf_counter() - start, "peak MB": peak_bytes() / 1e6}


def _epoch(
    folder: Path,
    stores: list[dict[str, Any]],
    block_size: int,
    device: torch.device,
    sums: np.ndarray,
) -> dict[str, float]:
    """Check one shuffled epoch, and time the next. Files start out of the page cache."""
    figures, found = {"seconds": 0.0, "load s": 0.0}, np.full(len(sums), np.nan)
    evict = cache_states(folder).get("cold") or (lambda: None)
    for options in stores:
        evict()
        start = time.perf_counter()
        store = load(folder, **{"device": device, **options})
        figures["load s"] += time.perf_counter() - start
        loader = SparseLoader(
            store, _BATCH_SIZE, shuffle=True, device=device, block_size=block_size
        )
        weights, row_ids = (
            torch.from_numpy(_column_weights(store.shape[1])).to(device),
            store.row_ids,
        )
        for batch in loader:
            rows = row_ids[batch["index"].cpu()]
            if not np.isnan(found[rows]).all():
                raise RuntimeError(f"{folder.name} with {options} gave a row twice")
            found[rows] = (batch["X"] @ weights).cpu()
        evict()
        start = time.perf_counter()
        for batch in loader:  # noqa: B007
            pass
        batch["index"].cpu()  # waits for a GPU
        figures["seconds"] += time.perf_counter() - start
        del store, loader
    if not np.allclose(found, sums, rtol=1e-6, atol=0):
        raise RuntimeError(f"{folder.name} with {stores} gave wrong rows")
    return figures | {"peak MB": peak_bytes() / 1e6}
