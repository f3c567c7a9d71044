"""`convert`: from any source to a store folder, in bounded memory."""

from __future__ import annotations

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..errors import listing
from ..folder.replacing import staged
from ..folder.writing import Progress, write_folder
from .opening import Options, as_folder, as_path, is_packed, open_source, paths_of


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
    known = [field.name for field in fields(Options)]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"convert() takes no {listing(unknown)}. Its options: {listing(known, 50)}")
    return write_store(source, as_path(out), Options(**options), overwrite, packed, lambda *_: None)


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
