"""What annotations cost: memory for each row and for each joined file, and how `convert` scales.

Each job runs in a fresh process at two sizes, so that the slope of its peak memory leaves out what
imports and buffers take. Rows have a barcode, ten categorical columns and a few counts.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ...folder.reading import Folder
from ...io.convert import convert
from ...io.describing import describe
from ...io.load import load
from ..report import Comparison
from ..timing import in_fresh_process, peak_bytes
from ..workloads import Settings

_ROWS, _FILES = 1_000_000, 100
_LABELS = (2, 3, 5, 12, 30, 60, 120, 400, 1500, 5000)
_GENES, _COUNTS_A_ROW, _ROWS_A_FILE = 20_000, 8, 50
_WHOLE = "the whole obs, to compare"


def run(settings: Settings) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory(prefix="sparseloader-bench-") as scratch:
        yield from _by_rows(Path(scratch), max(round(_ROWS * settings.scale), 128))
        yield _by_files(Path(scratch), max(round(_FILES * settings.scale), 2))


def _by_rows(scratch: Path, n_rows: int) -> Iterator[Comparison]:
    sizes = n_rows, 10 * n_rows
    folders = [scratch / name for name in ("tiny", "small", "large")]
    for size, folder in zip((128, *sizes), folders, strict=True):
        folder.mkdir()
        in_fresh_process(write_h5ad, folder / "cells.h5ad", size, _GENES)
    tiny, *folders = folders
    seconds, extras = {}, {}
    for name, job in _JOBS.items():
        job(tiny)  # which compiles its kernels
        small, large = (in_fresh_process(_measured, job, tiny, folder) for folder in folders)
        seconds[name] = large[0]
        extras[name] = {
            "bytes a row": (large[1] - small[1]) / (sizes[1] - sizes[0]),
            "peak, MB": large[1] / 1e6,
            "x the time of a tenth": large[0] / small[0],
        }
    for folder in folders:
        shutil.rmtree(folder)
    yield Comparison({"rows": f"{sizes[0]:,} and {sizes[1]:,}"}, seconds, (), extras=extras)


def _by_files(scratch: Path, n_files: int) -> Comparison:
    write_h5ad(first := scratch / "0.h5ad", _ROWS_A_FILE, _GENES)
    paths = [first, *(scratch / f"{at}.h5ad" for at in range(1, 10 * n_files))]
    for path in paths[1:]:
        os.link(first, path)
    seconds, extras = {}, {}
    for name, job in {"convert": _convert_files, "load": _load_files}.items():
        small, large = (
            in_fresh_process(_measured, job, paths[:2], some) for some in (paths[:n_files], paths)
        )
        seconds[name] = large[0]
        extras[name] = {
            "MB a file": (large[1] - small[1]) / (9 * n_files) / 1e6,
            "peak, MB": large[1] / 1e6,
            "x the time of a tenth": large[0] / small[0],
        }
    case = {"files": f"{n_files:,} and {len(paths):,}", "genes": f"{_GENES:,}"}
    return Comparison(case, seconds, (), extras=extras)


def _measured(job: Callable[..., None], tiny: object, given: object) -> tuple[float, int]:
    """The job's seconds and the process's peak memory, after a tiny job has imported it all."""
    job(tiny)
    start = time.perf_counter()
    job(given)
    return time.perf_counter() - start, peak_bytes()


def annotations_of(rows: np.ndarray) -> pd.DataFrame:
    """The `obs` of these rows. Each is a function of its number, so that any can be checked."""
    mixed = rows.astype(np.uint64) * np.uint64(0x9E37_79B9_7F4A_7C15)
    letters = np.empty((len(rows), 18), np.uint8)
    letters[:, 16:] = list(b"-1")
    for at in range(16):
        letters[:, at] = np.frombuffer(b"ACGT", np.uint8)[mixed >> np.uint64(32 + 2 * at) & 3]
    columns = {
        f"column_{at}": pd.Categorical.from_codes(
            ((mixed >> np.uint64(20 + at)) % np.uint64(count)).astype(np.int16),
            [f"label {label}" for label in range(count)],
        )
        for at, count in enumerate(_LABELS)
    }
    barcodes = letters.view("S18").ravel().tolist()
    return pd.DataFrame(columns, pd.Index(list(map(bytes.decode, barcodes))))


def write_h5ad(path: Path, n_rows: int, n_genes: int) -> None:
    import anndata
    import h5py

    rows, step = np.arange(n_rows), n_genes // _COUNTS_A_ROW
    genes = (rows % step).astype(np.int32)[:, None] + np.arange(
        _COUNTS_A_ROW, dtype=np.int32
    ) * step
    counts = np.repeat((1 + rows % 7).astype(np.float32), _COUNTS_A_ROW)
    offsets = np.arange(n_rows + 1) * _COUNTS_A_ROW
    var = pd.DataFrame(
        {"symbol": [f"GENE{gene}" for gene in range(n_genes)]},
        [f"ENSG{gene:011}" for gene in range(n_genes)],
    )
    with h5py.File(path, "w") as file:
        anndata.io.write_elem(
            file, "X", sp.csr_matrix((counts, genes.ravel(), offsets), (n_rows, n_genes))
        )
        for name, frame in (("obs", annotations_of(rows)), ("var", var)):
            frame.index = frame.index.astype(object)
            anndata.io.write_elem(file, name, frame)


def _check(obs: pd.DataFrame, rows: np.ndarray) -> None:
    places = np.linspace(0, len(rows) - 1, 128).astype(np.int64)
    expected = annotations_of(rows[places])
    found = obs.iloc[places][expected.columns]
    if len(obs) != len(rows) or not found.astype(object).equals(expected.astype(object)):
        raise RuntimeError("obs doesn't hold the annotations that were written")


def _convert_h5ad(folder: Path) -> None:
    convert(folder / "cells.h5ad", folder / "store", overwrite=True)


def _convert_store(folder: Path) -> None:
    convert(folder / "store", folder / "copy", overwrite=True)


def _save(folder: Path) -> None:
    load(folder / "copy", device="cpu", mmap=True).save(folder / "store", overwrite=True)


def _verify(folder: Path) -> None:
    Folder.open(folder / "store").verify()


def _info_store(folder: Path) -> None:
    describe(folder / "store")


def _info_h5ad(folder: Path) -> None:
    describe(folder / "cells.h5ad")


def _take(folder: Path) -> None:
    store = load(folder / "copy", device="cpu", mmap=True)
    rows = np.random.default_rng(0).integers(len(store), size=128)
    _check(store.take(rows).obs, rows)


def _eighth(folder: Path) -> None:
    store = load(folder / "store", device="cpu", mmap=True, shard=(3, 8))
    _check(store.obs, store.row_ids)


def _where(folder: Path) -> None:
    store = load(folder / "store", device="cpu", mmap=True, where="column_2 == 'label 0'")
    if set(store.take(slice(128)).obs["column_2"]) != {"label 0"}:
        raise RuntimeError("where= picked other rows than it was asked for")


def _normalize(folder: Path) -> None:
    view = load(folder / "store", device="cpu", mmap=True).normalize_total()
    if not np.allclose(view[-7:].sum(1), 4 * _COUNTS_A_ROW):
        raise RuntimeError("normalize_total didn't give every row the median total")


def _whole(folder: Path) -> None:
    store = load(folder / "store", device="cpu", mmap=True)
    _check(store.obs, store.row_ids)


def _convert_files(paths: list[Path]) -> None:
    out = convert(paths, paths[0].parent / "joined", overwrite=True)
    store = load(out, device="cpu", mmap=True)
    _check(store.take(slice(-_ROWS_A_FILE, None)).obs, np.arange(_ROWS_A_FILE))


def _load_files(paths: list[Path]) -> None:
    _check(load(paths, device="cpu").obs, np.tile(np.arange(_ROWS_A_FILE), len(paths)))


#: In an order in which each finds the folders that it reads.
_JOBS: dict[str, Callable[[Path], None]] = {
    "convert an h5ad": _convert_h5ad,
    "convert a store folder": _convert_store,
    "save a store that is on disk": _save,
    "verify": _verify,
    "info of a store folder": _info_store,
    "info of an h5ad": _info_h5ad,
    "take(128 rows).obs": _take,
    "an eighth's obs": _eighth,
    "where= a fifth": _where,
    "normalize_total": _normalize,
    _WHOLE: _whole,
}
