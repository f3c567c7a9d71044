"""Opening a store folder. No byte of it is trusted before it is checked."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..errors import FormatError, naming
from ..kernels.csr import VALUE_TYPES
from ..kernels.packed import BLOCK
from ..store.annotations import Table
from ..store.devices import require
from ..store.layouts.canonical import checked_shape, index_dtype, type_name
from ..store.layouts.interface import Layout
from . import files, rows
from .files import ArrayFile, StoredFile
from .locations import Location
from .manifest import FILE_NAME, MANIFEST, field, file_entries, is_as_written, read_manifest
from .tables import TableReader, file_names
from .urls import Url

_VALUE_TYPES = {type_name(dtype): dtype for dtype in VALUE_TYPES}
_NUMBER_TYPES = {np.dtype(code).name for code in "?bBhHiIqQefdg"}
#: numpy's own limit before version 2.
_MOST_AXES = 32


@dataclass(frozen=True, eq=False)
class Folder:
    """A store folder whose manifest, file sizes and array headers agree. It holds no open file."""

    path: Location
    manifest: dict[str, Any]
    #: "plain" or "packed".
    layout: str
    shape: tuple[int, int]
    nnz: int
    value_type: torch.dtype
    #: Identifies where the entries are, whatever the layout.
    digest: str
    #: The layout's arrays, and "rows.checksums" if the folder has them.
    arrays: dict[str, ArrayFile]
    #: Each `obsm` array, with its row checksums if it has any.
    obsm_files: dict[str, tuple[ArrayFile, ArrayFile | None]]
    tables: dict[str, TableReader]

    @classmethod
    def open(cls, path: Location) -> Folder:
        path = path.absolute()  # annotations are read later, perhaps from another directory
        with naming(path):
            manifest = read_manifest(path)
            layout, values = field(manifest, "layout", str), field(manifest, "value_type", str)
            if layout not in ("plain", "packed") or values not in _VALUE_TYPES:
                raise FormatError(
                    f"its layout, {layout!r} of {values!r}, is unknown. Upgrade sparseloader."
                )
            shape, nnz = checked_shape(_shape(manifest)), field(manifest, "nnz", int)
            listed = _Listing(path, file_entries(manifest), shape[0])
            arrays = listed.matrix(manifest, shape[1], nnz)
            obsm = {
                field(entry, "name", str): listed.obsm(f"obsm.{at}", entry)
                for at, entry in enumerate(field(manifest, "obsm", list))
            }
            tables = {
                kind: listed.table(kind, field(manifest, kind, dict), length)
                for kind, length in zip(("obs", "var"), shape, strict=True)
            }
            value_type, digest = _VALUE_TYPES[values], field(manifest, "pattern", str)
        folder = cls(path, manifest, layout, shape, nnz, value_type, digest, arrays, obsm, tables)
        if isinstance(path, Url):  # on a disk, each file has seen to this
            _require_sizes(path, folder._files())
        return folder

    def _files(self) -> list[StoredFile]:
        obsm = [file for pair in self.obsm_files.values() for file in pair if file is not None]
        tables = [file for t in self.tables.values() for file in (t.values, t.categories)]
        return [*self.arrays.values(), *obsm, *tables]

    @property
    def nbytes(self) -> int:
        """What the matrix takes once loaded."""
        return sum(array.nbytes for name, array in self.arrays.items() if name != "rows.checksums")

    def table(self, kind: str) -> Table:
        """`obs` or `var`, to be read when asked for."""
        return Table(kind, self.tables[kind])

    def obsm(self, name: str) -> Any:
        """A per-row array. A large one stays on disk."""
        file, checksums = self.obsm_files[name]
        is_large = file.nbytes > rows.RESIDENT_OBSM_BYTES
        return rows.DiskArray(file, checksums) if is_large else file.read()

    def on_disk(self, **options: Any) -> rows.OnDisk:
        """The matrix, left in its files."""
        return rows.OnDisk(self.arrays, self.shape[1], self.value_type, self.nnz, **options)

    def load(self, device: torch.device) -> Layout:
        """The whole matrix on `device`, in the folder's layout."""
        require(self.nbytes, device, f"The matrix of {self.path}", "Load it with mmap=True.")
        return self.on_disk().in_memory(device)

    def verify(self) -> None:
        """Check every byte, and that every row and annotation can be read."""
        if not is_as_written(self.path, self.manifest):
            problem = f"the bytes of {MANIFEST} were changed, though not its meaning"
            raise FormatError(problem, source=self.path)
        self.on_disk().verify()
        for file, checksums in self.obsm_files.values():
            rows.DiskArray(file, checksums).verify()
        for table in self.tables.values():
            table.verify()


@dataclass(frozen=True)
class _Listing:
    """Opens the files that a manifest lists, once its claims about them are found to agree."""

    folder: Location
    entries: dict[str, Any]
    n_rows: int

    def __post_init__(self) -> None:
        for name in self.entries:
            if not FILE_NAME.fullmatch(name):
                raise FormatError(f"its manifest has a malformed entry for the file {name!r}")

    def matrix(self, manifest: dict[str, Any], n_columns: int, nnz: int) -> dict[str, ArrayFile]:
        described = field(manifest, "arrays", dict)

        def array(name: str, dtype: str, *lengths: int) -> tuple[str, ArrayFile]:
            found = self._described(name, field(described, name, dict))
            fits = len(found.shape) == 1 and (not lengths or found.shape[0] in lengths)
            if not fits or found.dtype != dtype:
                raise _misfit(found)
            return name, found

        index = index_dtype(n_columns).name
        arrays = dict([array("indptr", "int64", self.n_rows + 1)])
        if manifest["layout"] == "plain":
            arrays |= [array("indices", index, nnz), array("data", manifest["value_type"], nnz)]
        else:
            arrays |= [array("word_offsets", "int64", self.n_rows + 1), array("words", "uint32")]
            arrays |= [array("columns", index, 0, n_columns)]
            if nnz > 2 * BLOCK * arrays["words"].shape[0]:  # a word has the widths of two blocks
                raise _misfit(arrays["words"])
        if "row_checksums" in manifest:
            arrays["rows.checksums"] = self._checksums("rows")
        return arrays

    def obsm(self, name: str, entry: Any) -> tuple[ArrayFile, ArrayFile | None]:
        array = self._described(name, entry)
        if array.shape[0] != self.n_rows:
            raise _misfit(array)
        return array, self._checksums(name) if f"{name}.checksums.npy" in self.entries else None

    def table(self, kind: str, description: dict[str, Any], length: int) -> TableReader:
        values, categories = (StoredFile(*self._entry(name)) for name in file_names(kind))
        return TableReader(values, categories, description, length)

    def _entry(self, name: str) -> tuple[Location, int, list[Any]]:
        entry = field(self.entries, name, dict)
        n_bytes, crcs = field(entry, "bytes", int), field(entry, "crc32", list)
        if len(crcs) != -(-n_bytes // files.PIECE_BYTES):
            raise FormatError(f"its manifest has a malformed entry for the file {name!r}")
        return self.folder / name, n_bytes, crcs

    def _described(self, name: str, entry: Any) -> ArrayFile:
        if (dtype := field(entry, "dtype", str)) not in _NUMBER_TYPES:
            raise FormatError(f"its manifest is malformed: {name}.npy can't hold {dtype!r} values")
        shape = _shape(entry)
        if math.prod(side or 1 for side in shape) >= 2**58:  # even if it is empty, numpy refuses it
            raise FormatError(f"its manifest is malformed: no array has the shape {shape}")
        return ArrayFile(*self._entry(f"{name}.npy"), np.dtype(dtype), shape)

    def _checksums(self, name: str) -> ArrayFile:
        return ArrayFile(*self._entry(f"{name}.checksums.npy"), np.dtype("u8"), (self.n_rows,))


def _require_sizes(folder: Url, stored: list[StoredFile]) -> None:
    """With one request, if the server can list the folder and allows it."""
    listed = {}
    with contextlib.suppress(OSError):
        listed = folder.listing()
    for file in stored:
        file.listed = listed.get(file.path.name)
        size = None if file.listed is None else file.listed.size
        try:
            file.require_size((folder / file.path.name).size() if size is None else size)
        except FileNotFoundError:
            raise file.changed("is missing") from None


def _shape(entry: Any) -> tuple[int, ...]:
    sides = field(entry, "shape", list)
    if not 1 <= len(sides) <= _MOST_AXES:
        raise FormatError(f"its manifest is malformed: it has a shape of {len(sides):,} axes")
    return tuple(field({"shape": side}, "shape", int) for side in sides)


def _misfit(array: ArrayFile) -> FormatError:
    return array.damaged(f"is {array.dtype} of shape {array.shape}, which doesn't fit the matrix")
