"""`convert`: from any source to a store folder, in bounded memory, and checking the result."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import FormatError
from ..folder.replacing import staged
from ..folder.writing import Progress, write_folder
from ..kernels.csr import accumulator_type
from ..store.store import CSRStore
from .opening import Options, as_folder, as_path, is_packed, open_source, paths_of
from .source import Source

_SAMPLE = 256


def convert(
    source: Any,
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    packed: bool | None = None,
    **options: Any,
) -> Path:
    """Write a store folder, which `load` opens at the speed of the disk.

    The folder is built under a temporary name and renamed last, so a kill or a full disk leaves
    what was there before.

    Parameters
    ----------
    source
        Anything that `load` takes, or a store.
    out
        The folder to make.
    overwrite
        Replace `out` if it is a store folder. An input or any other folder is never replaced.
    packed
        Write the packed layout. By default a store or its folder keeps its own layout, and any
        other source is plain.
    **options
        As for `load`: `matrix`, `join`, `columns`, `missing`, `obs`, `var`, `obsm`, `modality`,
        `genome`, `feature_types`, `transpose`, `zero_based` and `n_columns`.

    Returns
    -------
    Path
        `out`.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as parent:
    ...     folder = sl.convert(np.eye(3), f"{parent}/eye.store")
    ...     sl.load(folder, device="cpu")[2]
    tensor([0., 0., 1.])
    """
    checked = Options.of(options)
    return write_store(source, as_path(out), checked, overwrite, packed, lambda *_: None)


def write_store(
    source: Any,
    out: Path,
    options: Options,
    overwrite: bool,
    packed: bool | None,
    progress: Progress,
) -> Path:
    if packed is None:
        packed = is_packed(source, as_folder(source, options))
    with staged(out, overwrite, paths_of(source)) as (folder, scratch):
        write_folder(open_source(source, options, scratch), folder, bool(packed), progress)
    return out


def compare_sampled_rows(store: CSRStore, source: Source) -> int:
    """Read `source` again and raise unless sampled rows agree. Returns how many were compared."""
    n_rows, dtype = len(store), accumulator_type(store.device)
    if store.shape != source.shape:
        raise FormatError(
            f"it has shape {source.shape}, and its store {store.shape}", source=source.name
        )
    sample = np.random.default_rng(0).choice(n_rows, min(n_rows, _SAMPLE), replace=False)
    rows, top = np.union1d(sample, [0, n_rows - 1]) if n_rows else sample, 0
    for block in source.blocks():
        indptr, indices, data = (
            array.numpy() for array in (block.indptr, block.indices, block.data)
        )
        for row in rows[(rows >= top) & (rows < top + block.n_rows)].tolist():
            found = store.gather(row, dtype=dtype).cpu().numpy()
            expected = np.zeros_like(found)
            entries = slice(indptr[row - top], indptr[row - top + 1])
            expected[indices[entries]] = data[entries]
            if not np.array_equal(found, expected, equal_nan=True):
                raise FormatError(
                    f"row {row:,} differs in the store on {store.device}", source=source.name
                )
        top += block.n_rows
    return len(rows)
