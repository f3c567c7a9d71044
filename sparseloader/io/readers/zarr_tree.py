"""Opening a zarr group, version 2 or 3, in a folder or a zip file."""

from __future__ import annotations

import os
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from ..source import blaming

MARKERS = ("zarr.json", ".zgroup")


def root_in(members: Iterable[str]) -> str | None:
    """Where a zip's group is. Zipping a folder puts it one level down."""
    marked = [PurePosixPath(name) for name in members if PurePosixPath(name).name in MARKERS]
    return "/".join(min(marked, key=lambda path: len(path.parts)).parts[:-1]) if marked else None


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        import zarr
    except ImportError as error:
        raise ImportError(
            f"{path} is a zarr store, which needs zarr: pip install 'sparseloader[zarr]'"
        ) from error
    with blaming(path):
        store: Any
        if os.path.isdir(path):
            store, root = zarr.storage.LocalStore(path, read_only=True), None
        else:
            with zipfile.ZipFile(path) as archive:
                root = root_in(archive.namelist())
            store = zarr.storage.ZipStore(os.fspath(path), mode="r")
        with closing(store):
            # Consolidated metadata describes all of `uns`, where one odd entry would stop us.
            yield zarr.open_group(store, mode="r", path=root or None, use_consolidated=False)


@contextmanager
def quietly() -> Iterator[None]:
    """Without zarr's remarks on stray files and on types outside its specification."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"zarr\b")
        warnings.filterwarnings("ignore", "Object at .* is not recognized")
        yield
