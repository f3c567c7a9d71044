"""Telling a path's format from its content."""

from __future__ import annotations

import errno
import io
import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from ..errors import FormatError, listing
from ..folder import replacing
from ..folder.manifest import MANIFEST, names_the_format
from .readers import (
    anndata_group,
    hdf5,
    matrix_market,
    npz,
    store_folder,
    svmlight,
    tenx_folder,
    tenx_hdf5,
    text,
    zarr_tree,
)
from .source import Part, Request, Source, blaming

_KNOWN = (
    "h5ad, h5mu, AnnData zarr, 10x HDF5, 10x mtx folders, Matrix Market, scipy .npz, svmlight "
    "and store folders"
)
_ZIP = b"PK"
_HEAD = 1 << 16


@dataclass(frozen=True)
class Format:
    name: str
    read: Callable[[Path, Request], Source]
    parts: Callable[[Path], list[Part]]
    #: The fields of `Request` that mean something for it.
    takes: frozenset[str] = frozenset()


def _anndata(name: str, opened: Any, *extra: str) -> Format:
    quietly = zarr_tree.quietly()
    read = quietly(partial(anndata_group.read, opened))
    parts = quietly(partial(anndata_group.parts, opened))
    return Format(name, read, parts, frozenset({"matrix", "obsm", *extra}))


_FEATURES = frozenset({"genome", "feature_types"})
STORE = Format("store folder", store_folder.read, store_folder.parts, frozenset({"obsm"}))
H5AD, H5MU = _anndata("h5ad", hdf5.opened), _anndata("h5mu", hdf5.opened, "modality")
ZARR = _anndata("AnnData zarr", zarr_tree.opened)
MUDATA_ZARR = _anndata("MuData zarr", zarr_tree.opened, "modality")
TENX_HDF5 = Format("10x HDF5", tenx_hdf5.read, tenx_hdf5.parts, _FEATURES)
TENX_FOLDER = Format("10x mtx folder", tenx_folder.read, tenx_folder.parts, _FEATURES)
MATRIX_MARKET = Format(
    "Matrix Market", matrix_market.read, matrix_market.parts, frozenset({"transpose"})
)
NPZ = Format("scipy npz", npz.read, npz.parts)
SVMLIGHT = Format("svmlight", svmlight.read, svmlight.parts, frozenset({"zero_based", "n_columns"}))


class _Unpacked:
    """A temporary, decompressed copy of a file that needs random access. It prints as the file."""

    def __init__(self, path: Path, scratch: Path | None) -> None:
        handle, self._copy = tempfile.mkstemp(prefix="sparseloader-", dir=scratch)
        self._path = path
        weakref.finalize(self, Path(self._copy).unlink, missing_ok=True)
        with open(handle, "wb") as copy, text.decompressed(path) as stream:
            shutil.copyfileobj(stream, copy)

    def __fspath__(self) -> str:
        return self._copy

    def __str__(self) -> str:
        return str(self._path)


def identify(path: Path, scratch: Path | None = None) -> tuple[Format, Path]:
    """The format of a file or folder, and the path to hand to its reader."""
    if not path.exists():
        if names_the_format(replacing.set_aside(path)):
            return STORE, replacing.set_aside(path)
        if tenx_folder.matrices_at(path):
            return TENX_FOLDER, path
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if path.is_dir():
        return _of_folder(path), path
    if not path.is_file():
        raise FormatError(f"{path}: it is a pipe or a device. Save its content to a file first.")
    with text.decompressed(path) as stream:
        magic, is_plain = stream.read(len(hdf5.SIGNATURE)), isinstance(stream, io.BufferedReader)
    # An h5mu file starts with a user block, and its signature comes later.
    if not is_plain and magic.startswith((hdf5.SIGNATURE, b"MuData", _ZIP)):
        path = cast(Path, _Unpacked(path, scratch))
    with blaming(path):
        if hdf5.recognises(path):
            return _of_hdf5(path), path
        return (_of_zip(path) if magic.startswith(_ZIP) else _of_text(path)), path


def _of_folder(path: Path) -> Format:
    if any((path / marker).is_file() for marker in zarr_tree.MARKERS):
        return _of_zarr(path)
    if not names_the_format(path) and tenx_folder.matrices_at(path):
        return TENX_FOLDER
    if (path / MANIFEST).exists() or (path / "indptr.npy").exists():
        return STORE
    raise FormatError(
        f"{path}: it is not a store folder, a zarr store or a 10x mtx folder. It holds: "
        f"{listing(sorted(os.listdir(path)))}. To join files, give a list of their paths."
    )


def _of_hdf5(path: Path) -> Format:
    with hdf5.opened(path) as file:
        if "X" not in file and tenx_hdf5.matrix_groups(file):
            return TENX_HDF5
        if "row_attrs" in file and "X" not in file:  # its `layers` would pass for AnnData's
            raise FormatError(
                "it is a loom file, which isn't read. Load anndata.io.read_loom(path) instead."
            )
        if anndata_group.recognises(file):
            return H5MU if anndata_group.is_mudata(file) else H5AD
        raise FormatError(
            f"it is HDF5, but not h5ad, h5mu or a 10x matrix. It holds: {listing(file)}"
        )


def _of_zarr(path: Path) -> Format:
    with zarr_tree.quietly(), zarr_tree.opened(path) as root:
        if not anndata_group.recognises(root):
            raise FormatError("it is a zarr group, but not an AnnData: it has no X, obs or var")
        return MUDATA_ZARR if anndata_group.is_mudata(root) else ZARR


def _of_zip(path: Path) -> Format:
    if not zipfile.is_zipfile(path):
        raise FormatError("the zip file is truncated or damaged. Download or copy it again.")
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    if zarr_tree.root_in(members) is not None:
        return _of_zarr(path)
    if "format.npy" in members:
        return NPZ
    raise FormatError(
        "it is a zip file, but neither a zarr store nor from scipy.sparse.save_npz. "
        f"Anything else must be unpacked first. It holds: {listing(members)}"
    )


def _of_text(path: Path) -> Format:
    with text.opened(path) as file:
        head = file.read(_HEAD)
    if "ustar" in head[:512] and "\0" in head[:512]:
        raise FormatError("it is a tar archive. Unpack it, and give the file or folder inside.")
    if matrix_market.recognises(head):
        return MATRIX_MARKET
    if not head:
        raise FormatError("the file is empty")
    if svmlight.recognises(path, head):
        return SVMLIGHT
    raise FormatError(
        f"it starts with {head[:40]!r}, which is no known format. These are read: {_KNOWN}."
    )
