"""What a file or folder holds and what it takes to load, as plain data for `sparseloader info`."""

from __future__ import annotations

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..errors import FormatError, naming
from ..folder.reading import Folder
from ..store.layouts.canonical import type_name
from ..store.layouts.plain import Extent
from ..store.layouts.value_types import ValueRange
from . import fitting, formats
from .source import Part, Request, Source, require_rows

#: A matrix of up to this many entries is read whole. Of a larger one, this many are a sample.
SCANNED_NNZ = 1 << 25


def describe(path: Path) -> dict[str, Any]:
    reader, readable = formats.identify(path)
    with naming(path):
        parts, matrices = reader.parts(readable), []
    for part in parts:
        try:
            options = dict(part.choice)
            request = Request(options.pop("matrix", "X"), obsm=(), streams_obs=True)
            (source,) = formats.read_files([(reader, readable)], request, options)
            folder = Folder.open(readable) if reader is formats.STORE else None
            matrices.append(_matrix(part, source, folder))
        except FormatError as error:
            if len(parts) == 1:
                raise
            matrices.append({"choice": part.choice, "error": str(error)})
    return {
        "path": str(path),
        "format": reader.name,
        "disk_bytes": _disk_bytes(path),
        "matrices": matrices,
    }


def _matrix(part: Part, source: Source, folder: Folder | None) -> dict[str, Any]:
    if folder is None:
        require_rows(source)
        nnz, value_type, is_exact = _extent(part, source)
    else:
        nnz, value_type, is_exact = folder.nnz, folder.value_type, True
    is_packed = folder is not None and folder.layout == "packed"
    plain = fitting.plain_bytes(source.shape, nnz, value_type)
    packed = (
        folder.nbytes
        if folder and is_packed
        else fitting.packed_estimate(source.shape, nnz, value_type)
    )
    tiers = fitting.tiers(plain, packed, choice=part.choice, stored_packed=is_packed)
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
        + ["packed_bytes"] * (not is_packed),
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


def _disk_bytes(path: Path) -> int | None:
    if not path.is_dir():
        return path.stat().st_size if path.exists() else None
    files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    return sum(file.stat().st_size for file in files if file.is_file())
