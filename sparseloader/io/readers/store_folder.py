"""A store folder as a source: whole, left on disk, or one rank's share of it."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ...errors import naming
from ...folder.reading import Folder
from ...kernels.csr import Csr
from ...store.annotations import Table
from ...store.devices import require, resolve_device
from ...store.layouts.interface import Layout
from ...store.layouts.packing import pack
from ...store.layouts.plain import stream_plain
from ...store.matrix import Matrix
from ...store.shard import Shard, process_group
from ...store.store import CSRStore
from ..source import Part, Request, Source, choose_obsm


def as_source(folder: Folder, obsm: Sequence[str] | None = None) -> Source:
    with naming(folder.path):
        arrays = {name: folder.obsm(name) for name in choose_obsm(obsm, folder.obsm_files)}

    def blocks() -> Iterator[Csr]:
        return folder.on_disk().blocks()

    tables = folder.table("obs"), folder.table("var")
    return Source(str(folder.path), folder.shape, blocks, folder.nnz, *tables, arrays)


def read(path: Path, request: Request) -> Source:
    return replace(as_source(Folder.open(path), request.obsm), name=str(path))


def parts(path: Path) -> list[Part]:
    folder = Folder.open(path)
    return [Part({}, folder.layout, folder.manifest["value_type"], tuple(folder.obsm_files))]


def load_tier(
    folder: Folder, whole: Source, device: Any, mmap: bool, shard: Any, packed: bool | None
) -> CSRStore:
    """`load` with `mmap` or `shard`. `whole` has the annotations of all the folder's rows."""
    matrix = _matrix(folder, resolve_device(device), mmap, shard, packed)
    if matrix.shard is None:
        return CSRStore(matrix, whole.obs, whole.var, whole.obsm)
    rows = matrix.shard.row_ids
    obsm = {name: array[rows] for name, array in whole.obsm.items()}
    return CSRStore(matrix, _ShardTable(whole.obs, rows), whole.var, obsm)


def _matrix(
    folder: Folder, device: torch.device, mmap: bool, shard: Any, packed: bool | None
) -> Matrix:
    """The folder's rows, or a shard's, on disk if `mmap` and else on `device`."""
    share = (
        None
        if shard is None or shard is False
        else Shard.of(folder.shape[0], *_place(shard), folder.digest)
    )
    repacks = packed is not None and bool(packed) != (folder.layout == "packed")
    if mmap and repacks:
        raise ValueError(
            f"{folder.path} is {folder.layout}, and mmap=True reads it as it is. Leave out "
            "packed=, or convert it to the other layout."
        )
    subset = None if share is None else share.row_ids
    on_disk = folder.on_disk(target=device, subset=subset, crc_first=not mmap)
    if mmap:
        return Matrix(on_disk, shard=share)

    layout: Layout
    blocks = partial(Matrix(on_disk).sparse_blocks, "Loading")
    if not repacks:
        advice = "Use more ranks or packed=True, or leave the shard on disk with mmap=True."
        require(on_disk.nbytes, device, f"This shard of {folder.path}", advice)
        layout = on_disk.in_memory(device)
    elif packed:
        layout = pack(blocks, on_disk.n_columns, device)
    else:
        layout = stream_plain(blocks, (on_disk.n_rows, on_disk.n_columns), on_disk.nnz, device)
    return Matrix(layout, shard=share)


def _place(shard: Any) -> tuple[int, int]:
    """The rank and world size that a `shard=` argument means."""
    if shard is True:
        group = process_group()
        if group is None and os.environ.get("WORLD_SIZE", "1") != "1":
            raise ValueError(
                "shard=True takes the rank from torch.distributed: call init_process_group() "
                "first, or pass shard=(rank, world_size)"
            )
        return group or (0, 1)
    try:
        rank, world_size = map(operator.index, shard)
    except (TypeError, ValueError):
        raise TypeError(f"shard must be True or (rank, world_size), not {shard!r}") from None
    if not 0 <= rank < world_size:
        raise ValueError(f"shard=(rank, world_size) needs 0 <= rank < world_size, not {shard!r}")
    return rank, world_size


class _ShardTable(Table):
    """A shard's rows of `obs`, whose labels get the codes that they have in the whole."""

    def __init__(self, whole: Table, rows: np.ndarray) -> None:
        vars(self).update(vars(whole.take(rows)))
        self._whole = whole

    def column(self, name: str) -> pd.Series:
        own = super().column(name)
        is_text = own.dtype.kind == "O" and not isinstance(own.dtype, pd.CategoricalDtype)
        if is_text and name in self._whole.names:
            labels = pd.Categorical(self._whole.column(name)).categories
            if own.dropna().isin(labels).all():
                return own.astype(pd.CategoricalDtype(labels))
        return own
