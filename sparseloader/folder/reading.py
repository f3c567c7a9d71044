"""Opening a store folder, and reading its rows. No byte of it is trusted before it is checked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import FormatError
from ..io.arrays import BLOCK_NNZ
from ..io.sorting import spans
from ..io.source import blaming, choose_obsm
from ..kernels.csr import VALUE_TYPES, Csr
from ..kernels.packed import PackedRows
from ..store.annotations import Table
from ..store.devices import require
from ..store.layouts.canonical import (
    checked_indices,
    checked_indptr,
    checked_shape,
    has_zero,
    index_dtype,
    rises,
    type_name,
)
from ..store.layouts.interface import Layout
from ..store.layouts.packed import Packed
from ..store.layouts.plain import Plain
from .files import PIECE_BYTES, REMEDY, ArrayFile, Check, StoredFile
from .manifest import FILE_NAME, MANIFEST, read_manifest, serialised
from .tables import TableReader, file_names, stamp

_CPU = torch.device("cpu")
_VALUE_TYPES = {type_name(dtype): dtype for dtype in VALUE_TYPES}
#: Larger `obsm` arrays are mapped instead of read.
MAPPED_BYTES = 1 << 26


@dataclass(frozen=True, eq=False)
class Folder:
    """A store folder whose manifest, file sizes and array headers agree. No row has been read."""

    path: Path
    manifest: dict[str, Any]
    #: "plain" or "packed".
    layout: str
    shape: tuple[int, int]
    nnz: int
    value_type: torch.dtype
    #: Identifies where the entries are, whatever the layout.
    digest: str
    #: The layout's arrays: those of `Csr`, or `Packed.ARRAYS`.
    arrays: dict[str, ArrayFile]
    obsm_files: dict[str, ArrayFile]
    tables: dict[str, TableReader]

    @classmethod
    def open(cls, path: Path) -> Folder:
        path = path.absolute()  # annotations are read later, perhaps from another directory
        with blaming(path):
            manifest = read_manifest(path)
            files = {
                name: _stored_file(path, name, entry) for name, entry in manifest["files"].items()
            }
            shape, nnz = checked_shape(manifest["shape"]), int(manifest["nnz"])
            arrays = {
                name: _array(files[f"{name}.npy"], manifest["arrays"][name], *expected)
                for name, expected in _expected_arrays(manifest, shape, nnz).items()
            }
            obsm = {
                entry["name"]: _array(files[f"obsm.{at}.npy"], entry, None, shape[0], flat=False)
                for at, entry in enumerate(manifest["obsm"])
            }
            tables = {}
            for kind, length in zip(("obs", "var"), shape, strict=True):
                values, categories = (files[name] for name in file_names(kind))
                tables[kind] = TableReader(
                    values, categories, manifest[kind], length, stamp(values.path)
                )
            value_type = _VALUE_TYPES[manifest["value_type"]]
            return cls(
                path,
                manifest,
                manifest["layout"],
                shape,
                nnz,
                value_type,
                manifest["pattern"],
                arrays,
                obsm,
                tables,
            )

    @property
    def nbytes(self) -> int:
        """What the matrix takes once loaded."""
        return sum(array.nbytes for array in self.arrays.values())

    def table(self, kind: str) -> Table:
        """`obs` or `var`, to be read when asked for."""
        return Table(kind, self.tables[kind], self.tables[kind].names)

    def obsm(self, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """The named per-row arrays, or all. Large ones are mapped, read-only and unchecked."""
        arrays = {}
        with blaming(self.path):
            for name, array in choose_obsm(names, self.obsm_files).items():
                if array.nbytes <= MAPPED_BYTES:
                    array.verify()
                load = partial(np.load, array.path, allow_pickle=False)
                arrays[name] = load(mmap_mode="r") if array.nbytes > MAPPED_BYTES else load()
        return arrays

    def load(self, device: torch.device) -> Layout:
        """The whole matrix on `device`, in the folder's layout."""
        require(self.nbytes, device, f"The matrix of {self.path}", "Load it with mmap=True.")
        with blaming(self.path):
            indptr = self._offsets("indptr", self.nnz)
            if self.layout == "packed":
                return self._load_packed(indptr, device)
            indices, data = (
                self.arrays[n].read(device, c) for n, c in self._checks(indptr).items()
            )
        csr = Csr(torch.from_numpy(indptr).to(device), indices, data, self.shape[1])
        return Plain(csr, None if device.type == "cpu" else indptr)

    def blocks(self) -> Iterator[Csr]:
        """The rows in bounded memory. None comes before every byte of the matrix is checked."""
        with blaming(self.path):
            indptr = self._offsets("indptr", self.nnz)
            if self.layout == "packed":
                yield from (p.read(slice(0, p.n_rows)) for _, p in self._packed_pieces(indptr))
                return
            checks = self._checks(indptr)
            for name, check in checks.items():
                self.arrays[name].verify(check)
            for first, last in spans(indptr, BLOCK_NNZ):
                start, stop = indptr[first], indptr[last]
                arrays = {name: self.arrays[name][start:stop] for name in checks}
                for name, check in checks.items():  # the folder may have been replaced since
                    check(arrays[name], start)
                tensors = map(
                    torch.from_numpy, (indptr[first : last + 1] - start, *arrays.values())
                )
                yield Csr(*tensors, self.shape[1])  # type: ignore[call-arg, arg-type]

    def verify(self) -> None:
        """Check every byte, and that every row and annotation can be read."""
        with blaming(self.path):
            if (self.path / MANIFEST).read_bytes() != serialised(self.manifest):
                raise FormatError(f"the bytes of {MANIFEST} were changed, though not its meaning")
            indptr = self._offsets("indptr", self.nnz)
            if self.layout == "packed":
                for _ in self._packed_pieces(indptr):
                    pass
            else:
                for name, check in self._checks(indptr).items():
                    self.arrays[name].verify(check)
            for array in self.obsm_files.values():
                array.verify()
            for table in self.tables.values():
                for stored in (table.values, table.categories):
                    with open(stored.path, "rb") as file:
                        stored.verify(file)
                table(None)

    def _offsets(self, name: str, end: int) -> np.ndarray:
        offsets = self.arrays[name].read(_CPU).numpy()
        if offsets[-1] != end:
            raise FormatError(f"{name}.npy ends at {offsets[-1]:,} instead of {end:,}. {REMEDY}")
        return checked_indptr(offsets, end)

    def _checks(self, indptr: np.ndarray) -> dict[str, Check]:
        def indices(values: np.ndarray, start: int) -> None:
            first, last = indptr.searchsorted((start, start + len(values)))
            starts = indptr[first:last] - start
            if len(values):  # where columns rise, the two ends of each row bound them all
                checked_indices(
                    values[np.concatenate((starts - 1, starts, (0, -1)))], self.shape[1]
                )
            if not rises(values, starts):
                raise FormatError(f"indices.npy is damaged: a row's columns don't rise. {REMEDY}")

        def data(values: np.ndarray, start: int) -> None:
            if has_zero(values):
                raise FormatError(f"data.npy is damaged: it holds a zero. {REMEDY}")

        return {"indices": indices, "data": data}

    def _load_packed(self, indptr: np.ndarray, device: torch.device) -> Packed:
        words = self.arrays["words"]
        arrays: dict[str, Tensor] = {
            "indptr": torch.from_numpy(indptr),
            "word_offsets": torch.from_numpy(self._offsets("word_offsets", words.shape[0])),
            "columns": self.arrays["columns"].read(_CPU),
        }
        if device.type == "cpu":
            layout = Packed.from_arrays(
                arrays | {"words": words.read(_CPU)}, self.shape[1], self.value_type
            )
            layout.check()
            return layout
        # Rows are checked on the host, so they go to the device a checked piece at a time.
        on_device = torch.empty(words.shape, dtype=torch.int32, device=device)
        for start, piece in self._packed_pieces(indptr):
            on_device[start : start + len(piece.packed.words)] = piece.packed.words.view(
                torch.int32
            )
        moved = {name: array.to(device) for name, array in arrays.items()}
        rows = PackedRows(
            **moved,
            words=on_device.view(torch.uint32),
            n_columns=self.shape[1],
            value_type=self.value_type,
        )
        return Packed(rows, (arrays["indptr"], arrays["word_offsets"]))

    def _packed_pieces(self, indptr: np.ndarray) -> Iterator[tuple[int, Packed]]:
        """Checked runs of rows, each with the place of its first word."""
        words, columns = self.arrays["words"], self.arrays["columns"].read(_CPU)
        word_offsets = self._offsets("word_offsets", words.shape[0])
        words.verify()
        for first, last in spans(indptr, 4 * BLOCK_NNZ) or [(0, 0)]:
            start, stop = int(word_offsets[first]), int(word_offsets[last])
            arrays = {
                "indptr": torch.from_numpy(indptr[first : last + 1] - indptr[first]),
                "word_offsets": torch.from_numpy(word_offsets[first : last + 1] - start),
                "words": torch.from_numpy(words[start:stop]),
                "columns": columns,
            }
            piece = Packed.from_arrays(arrays, self.shape[1], self.value_type)
            piece.check(np.arange(first, last))
            yield start, piece


def _stored_file(folder: Path, name: str, entry: dict[str, Any]) -> StoredFile:
    if not FILE_NAME.fullmatch(name) or len(entry["crc32"]) != -(-entry["bytes"] // PIECE_BYTES):
        raise FormatError(f"its manifest has a malformed entry for the file {name!r}")
    file = StoredFile(folder / name, entry["bytes"], tuple(entry["crc32"]))
    file.check_size()
    return file


def _expected_arrays(
    manifest: dict[str, Any], shape: tuple[int, int], nnz: int
) -> dict[str, tuple[Any, int | None]]:
    """The type of each array of the manifest's layout, and its length where that is fixed."""
    offsets, index = (np.int64, shape[0] + 1), index_dtype(shape[1])
    if manifest["layout"] == "plain":
        return {"indptr": offsets, "indices": (index, nnz), "data": (manifest["value_type"], nnz)}
    if manifest["layout"] == "packed":
        return {
            "indptr": offsets,
            "word_offsets": offsets,
            "words": (np.uint32, None),
            "columns": (index, None),
        }
    raise FormatError(f"its layout, {manifest['layout']!r}, is unknown. Upgrade sparseloader.")


def _array(
    file: StoredFile, entry: dict[str, Any], dtype: Any, length: int | None, flat: bool = True
) -> ArrayFile:
    stated, shape = np.dtype(entry["dtype"]), tuple(entry["shape"])
    fits = (
        stated.kind in "biuf" and (dtype is None or stated == dtype) and length in (None, shape[0])
    )
    if not fits or (flat and len(shape) != 1):
        raise FormatError(
            f"{file.path.name} is {stated} of shape {shape}, which doesn't fit the matrix"
        )
    return ArrayFile.opened(file, stated, shape)
