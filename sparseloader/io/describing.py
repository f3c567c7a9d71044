"""What a file or folder holds and what it takes to load, as plain data for `sparseloader info`."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import asdict, replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

import torch

from ..errors import FormatError, naming
from ..folder.locations import Location
from ..folder.manifest import file_entries, serialised
from ..folder.reading import Folder
from ..store.annotations import Table
from ..store.layouts.canonical import type_name
from ..store.layouts.plain import Extent
from ..store.layouts.value_types import ValueRange
from ..store.stacking import concat_obs
from . import fitting, formats
from .columns import ColumnChoice, column_maps
from .corpus import open_parts
from .readers import Reader, store_folder
from .source import Part, Request, Source, require_rows

#: A matrix of up to this many entries is read whole. Of a larger one, this many are a sample.
SCANNED_NNZ = 1 << 25


def describe(path: Location) -> dict[str, Any]:
    """No column of `obs` is read, and `var` only for a corpus whose parts differ in it."""
    reader, readable = formats.identify(path)
    if reader is formats.CORPUS:
        found = _corpus(readable)
    elif reader is formats.STORE:
        found = _folders([Folder.open(readable)])
    else:
        assert isinstance(path, Path)  # nothing else is read at a URL
        found = {"disk_bytes": _disk_bytes(path), "matrices": _matrices(reader, readable, path)}
    return {"path": str(path), "format": reader.name, **found}


def _matrices(reader: Reader, readable: Any, path: Path) -> list[dict[str, Any]]:
    with naming(path):
        parts, matrices = reader.parts(readable), []
    for part in parts:
        try:
            options = dict(part.choice)
            request = Request(options.pop("matrix", "X"), (), streams_obs=True, streams_var=True)
            (source,) = formats.read_files([(reader, readable)], request, options)
            require_rows(source)
            matrices.append(_matrix(part, source, *_extent(part, source), []))
        except FormatError as error:
            if len(parts) == 1:
                raise
            matrices.append({"choice": part.choice, "error": str(error)})
    return matrices


def _corpus(path: Location) -> dict[str, Any]:
    folders = open_parts(path)
    parts = [
        {
            "name": name,
            "shape": list(folder.shape),
            "nnz": folder.nnz,
            "stored_as": folder.layout,
            "value_type": type_name(folder.value_type),
        }
        for name, folder in folders.items()
    ]
    return _folders([*folders.values()], [*folders]) | {"parts": parts}


def _folders(folders: list[Folder], parts: list[str] | None = None) -> dict[str, Any]:
    """One store folder, or the `parts` of a corpus as the matrix that they make."""
    sources = store_folder.as_sources(folders, [str(folder.path) for folder in folders], ())
    n_bytes = sum(map(_folder_bytes, folders))
    try:
        var, choice = _joined_var(sources)
    except FormatError as error:
        return {"disk_bytes": n_bytes, "matrices": [{"choice": {}, "error": str(error)}]}
    obs = sources[0].obs if parts is None else concat_obs([s.obs for s in sources], parts)
    whole = replace(sources[0], shape=(obs.length, var.length), obs=obs, var=var)
    types = dict.fromkeys(folder.value_type for folder in folders)
    needs = reduce(or_, (ValueRange.of_type(dtype, 1) for dtype in types))
    if len(types) == 1:
        (value_type,) = types
    else:  # for fractions beside int64, only the values can tell
        value_type = needs.dtype if needs.whole or needs.floats else torch.float64
    shared = [name for name in folders[0].obsm_files if all(name in f.obsm_files for f in folders)]
    layouts = " and ".join(dict.fromkeys(folder.layout for folder in folders))
    part = Part(choice, layouts, ", ".join(map(type_name, types)), tuple(shared))
    nnz = sum(folder.nnz for folder in folders)
    return {
        "disk_bytes": n_bytes,
        "matrices": [_matrix(part, whole, nnz, value_type, True, folders)],
    }


def _joined_var(sources: list[Source]) -> tuple[Table, dict[str, str]]:
    """All the columns that the sources have, and what `load` must be told to give them."""
    if all(source.var is sources[0].var for source in sources):
        return sources[0].var, {}
    with suppress(FormatError):
        return column_maps(sources, ColumnChoice())[0], {}
    return column_maps(sources, ColumnChoice(join="outer"))[0], {"join": "outer"}


def _matrix(
    part: Part,
    source: Source,
    nnz: int,
    value_type: torch.dtype,
    is_exact: bool,
    folders: list[Folder],
) -> dict[str, Any]:
    is_packed = bool(folders) and all(folder.layout == "packed" for folder in folders)
    plain = fitting.plain_bytes(source.shape, nnz, value_type)
    packed = (
        sum(folder.nbytes for folder in folders)
        if is_packed
        else fitting.packed_estimate(source.shape, nnz, value_type)
    )
    has_packed = any(folder.layout == "packed" for folder in folders)
    tiers = fitting.tiers(plain, packed, choice=part.choice, stored_packed=has_packed)
    return {
        "choice": part.choice,
        "shape": list(source.shape),
        "stored_as": part.stored_as,
        "stored_type": part.dtype,
        "nnz": nnz,
        "value_type": type_name(value_type),
        "plain_bytes": plain,
        "packed_bytes": packed,
        "estimated": ["nnz", "value_type", "plain_bytes"] * (not is_exact)
        + ["packed_bytes"] * (not is_packed or len(folders) > 1),
        "obs": [str(name) for name in source.obs.names],
        "var": [str(name) for name in source.var.names],
        "obsm": list(part.obsm),
        "fits_gpu": tiers[is_packed].fits,
        "tiers": [asdict(tier) for tier in tiers],
    }


def _extent(part: Part, source: Source) -> tuple[int, torch.dtype, bool]:
    """The number of non-zeros, their narrowest type, and whether all were seen."""
    stored = part.claimed if source.stored is None else source.stored
    if part.stored_as in ("csc", "coo") and (stored or 0) > SCANNED_NNZ:
        # Its first row is known only once all of it is read, so go by the header.
        return (
            stored or 0,
            torch.float64 if part.dtype in ("float64", "real") else torch.float32,
            False,
        )
    extent, n_rows = Extent(0, ValueRange()), 0
    for block in source.blocks():
        extent = Extent(extent.nnz + block.nnz, extent.values | ValueRange.of(block.data))
        n_rows += block.n_rows
        n_read = n_rows * source.shape[1] // 4 if part.stored_as == "dense" else extent.nnz
        if n_read >= SCANNED_NNZ and n_rows < source.shape[0]:
            return source.stored or extent.nnz * source.shape[0] // n_rows, extent.dtype, False
    return extent.nnz, extent.dtype, True


def _folder_bytes(folder: Folder) -> int:
    if isinstance(folder.path, Path):
        return _disk_bytes(folder.path) or 0
    files = file_entries(folder.manifest).values()
    return len(serialised(folder.manifest)) + sum(int(file["bytes"]) for file in files)


def _disk_bytes(path: Path) -> int | None:
    if not path.is_dir():
        return path.stat().st_size if path.exists() else None
    files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    return sum(file.stat().st_size for file in files if file.is_file())
