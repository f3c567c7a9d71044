"""The `.npz` files of `scipy.sparse.save_npz`. Their arrays are read whole, and never unpickled."""

from __future__ import annotations

import math
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ...errors import FormatError
from ...kernels.csr import Csr
from ...store.layouts.canonical import checked_shape
from ..arrays import Stored
from ..source import Part, Request, Source, blaming, unannotated
from . import Probe, Reader, nodes
from .memory import from_arrays
from .text import MAX_DEFLATE_RATIO

_MAX_RATIO = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: MAX_DEFLATE_RATIO}


class _Member:
    """An array in the archive. Its header is checked at once, and its data read on first use."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, name: str) -> None:
        if f"{name}.npy" not in archive.namelist():
            raise FormatError(f"it has no array {name!r}, so scipy.sparse.save_npz didn't write it")
        self._archive, self._entry = archive, archive.getinfo(f"{name}.npy")
        self._array: np.ndarray | None = None
        self._lock = threading.Lock()
        with archive.open(self._entry) as file:
            is_old = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
            self.shape, _, self.dtype = read_header(file)
        compressed = min(self._entry.compress_size, Path(path).stat().st_size)
        room = min(
            self._entry.file_size, compressed * _MAX_RATIO.get(self._entry.compress_type, math.inf)
        )
        if self.dtype.hasobject:
            raise FormatError(f"its array {name!r} holds pickled objects, which are never loaded")
        if math.prod(self.shape) * self.dtype.itemsize > room:
            raise FormatError(f"its array {name!r} claims shape {self.shape}, more than it holds")

    def __getitem__(self, key: Any) -> np.ndarray:
        with self._lock:
            if self._array is None:
                with self._archive.open(self._entry) as file:
                    self._array = npy.read_array(file, allow_pickle=False)
        return self._array[key]


def recognises(probe: Probe) -> bool:
    return probe.container == "zip" and "format.npy" in probe.members


def read(path: Path, request: Request) -> Source:
    def blocks() -> Iterator[Csr]:
        with _opened(path) as (_, matrix):
            yield from matrix.blocks(request.scratch)

    with _opened(path) as (_, matrix):
        return unannotated(str(path), matrix.shape, blocks, matrix.stored)


def parts(path: Path) -> list[Part]:
    with _opened(path) as (layout, matrix):
        return [Part({}, layout, str(matrix.data.dtype))]


READER = Reader("scipy npz", recognises, read, parts)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[str, Stored]]:
    parsers = "zipfile", "numpy.lib.format", "numpy.lib._format"
    with blaming(path, *parsers), zipfile.ZipFile(path) as archive:
        member: Any = partial(_Member, path, archive)
        layout = "".join(str(nodes.text(word)) for word in member("format")[...].ravel().tolist())
        shape = checked_shape(member("shape")[...])
        if layout == "coo" and "coords.npy" in archive.namelist():
            coords = member("coords")[...]
            if coords.shape[:1] != (2,):
                raise FormatError(f"its coordinates have shape {coords.shape}, for a 2-D matrix")
            member = {"row": coords[0], "col": coords[1], "data": member("data")}.get
        yield layout, from_arrays(layout, shape, member)
