"""Writing a source into an empty folder, in memory bounded by one block of rows."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..io.arrays import Compressed
from ..io.compression import crc32
from ..io.source import Source
from ..kernels.csr import Csr
from ..store.layouts.canonical import index_dtype, type_name
from ..store.layouts.packing import Packer, Survey
from ..store.layouts.value_types import ValueRange
from .files import PIECE_BYTES, ArrayFile, ArrayWriter, StoredFile
from .manifest import MANIFEST, serialised
from .tables import file_names, write_table

#: ``progress(step, rows done, rows in all)``
Progress = Callable[[str, int, int], None]


def write_folder(source: Source, folder: Path, packed: bool, progress: Progress) -> None:
    def counted(step: str, blocks: Iterator[Csr]) -> Iterator[Csr]:
        done = 0
        progress(step, done, source.shape[0])
        for block in blocks:
            yield block
            done += block.n_rows
            progress(step, done, source.shape[0])

    # Annotations come first: if one can't be saved, better to know before the matrix is read.
    tables = {
        kind: write_table(folder, kind, getattr(source, kind).frame) for kind in ("obs", "var")
    }
    obsm = [
        _write_array(folder / f"obsm.{at}.npy", array)
        for at, array in enumerate(source.obsm.values())
    ]
    survey = Survey(source.shape[1]) if packed else None
    arrays, pattern = _write_plain(
        counted("Converting", source.blocks()), source.shape, folder, survey
    )
    nnz, value_type = arrays["data"].shape[0], arrays["data"].dtype.name
    if survey is not None:  # from the plain files, since the source may be slow to read again
        plain = Compressed("csr", source.shape, arrays["indptr"], arrays["indices"], arrays["data"])
        spent = arrays.pop("indices"), arrays.pop("data")
        arrays |= _write_packed(counted("Packing", plain.blocks(None)), Packer(survey), folder)
        for array in spent:
            array.path.unlink()

    files = [array.file for array in (*arrays.values(), *obsm)]
    files += [StoredFile.of(folder / name) for kind in tables for name in file_names(kind)]
    content = {
        "layout": "packed" if packed else "plain",
        "shape": list(source.shape),
        "nnz": nnz,
        "value_type": value_type,
        "pattern": pattern,
        "arrays": {name: _described(array) for name, array in arrays.items()},
        **tables,
        "obsm": [
            {"name": name, **_described(array)}
            for name, array in zip(source.obsm, obsm, strict=True)
        ],
        "files": {f.path.name: {"bytes": f.n_bytes, "crc32": list(f.checksums)} for f in files},
    }
    with open(folder / MANIFEST, "wb") as file:
        file.write(serialised(content))
        file.flush()
        os.fsync(file.fileno())


def _write_plain(
    blocks: Iterator[Csr], shape: tuple[int, int], folder: Path, survey: Survey | None
) -> tuple[dict[str, ArrayFile], str]:
    """The three arrays, and a hash of where the entries are."""
    indptr = ArrayWriter(folder / "indptr.npy", np.int64)
    indices = ArrayWriter(folder / "indices.npy", index_dtype(shape[1]))
    data = ArrayWriter(folder / "data.npy", np.uint8)
    indptr.append(np.zeros(1))
    seen, pattern, checksum = ValueRange(), hashlib.sha256(np.array(shape, "<i8").tobytes()), 0
    for block in blocks:
        seen |= ValueRange.of(block.data)
        dtype = np.dtype(type_name(seen.dtype))
        if dtype != data.dtype:
            data.widen(dtype)
        offsets, columns = block.indptr.numpy()[1:] + data.length, block.indices.numpy()
        indptr.append(offsets)
        indices.append(columns)
        data.append(block.data.numpy())
        pattern.update(offsets.data)
        checksum = crc32(columns.view(np.uint8).data, checksum)
        if survey is not None:
            survey.add(block)
    pattern.update(checksum.to_bytes(4, "little"))
    return {w.path.stem: w.finish() for w in (indptr, indices, data)}, pattern.hexdigest()


def _write_packed(blocks: Iterator[Csr], packer: Packer, folder: Path) -> dict[str, ArrayFile]:
    offsets = ArrayWriter(folder / "word_offsets.npy", np.int64)
    words = ArrayWriter(folder / "words.npy", np.uint32)
    offsets.append(np.zeros(1))
    for block in blocks:
        piece = packer.pack(block).arrays()
        offsets.append(piece["word_offsets"].numpy()[1:] + words.length)
        words.append(piece["words"].numpy())
    columns = _write_array(folder / "columns.npy", packer.columns.numpy())
    return {"word_offsets": offsets.finish(), "words": words.finish(), "columns": columns}


def _write_array(path: Path, array: np.ndarray) -> ArrayFile:
    writer = ArrayWriter(path, array.dtype, array.shape[1:])
    step = max(1, PIECE_BYTES // max(1, math.prod(array.shape[1:]) * array.itemsize))
    for start in range(0, len(array), step):
        writer.append(array[start : start + step])
    return writer.finish()


def _described(array: ArrayFile) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": list(array.shape)}
