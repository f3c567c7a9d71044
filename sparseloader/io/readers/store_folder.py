"""A store folder as a source: whole, left on disk, or one rank's share of it."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...errors import FormatError
from ...folder.files import REMEDY
from ...folder.reading import MAPPED_BYTES, Folder
from ...folder.rows import OnDisk, OpenArray
from ...kernels.csr import Csr
from ...kernels.packed import PackedRows
from ...store.annotations import Table
from ...store.devices import require, resolve_device
from ...store.layouts.canonical import has_zero, rises
from ...store.layouts.interface import Layout
from ...store.layouts.packed import Packed
from ...store.layouts.packing import pack
from ...store.layouts.plain import Plain, stream_plain
from ...store.matrix import Matrix
from ...store.shard import Shard, process_group
from ...store.store import CSRStore
from ..source import Part, Request, Source, blaming, choose_obsm

_HOST = torch.device("cpu")


def as_source(folder: Folder, obsm: Sequence[str] | None = None) -> Source:
    tables = folder.table("obs"), folder.table("var")
    arrays = folder.obsm(obsm)
    return Source(str(folder.path), folder.shape, folder.blocks, folder.nnz, *tables, arrays)


def read(path: Path, request: Request) -> Source:
    folder = Folder.open(path)
    with blaming(folder.path):
        for array in choose_obsm(request.obsm, folder.obsm_files).values():
            if array.nbytes > MAPPED_BYTES:  # or a copy would get good checksums for bad bytes
                array.verify()
    return replace(as_source(folder, request.obsm), name=str(path))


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
    obsm = {name: np.asarray(array[rows]) for name, array in whole.obsm.items()}
    return CSRStore(matrix, _ShardTable(whole.obs, rows), whole.var, obsm)


def _matrix(
    folder: Folder, device: torch.device, mmap: bool, shard: Any, packed: bool | None
) -> Matrix:
    """The folder's rows, or a shard's, on disk if `mmap` and else on `device`."""
    if not hasattr(os, "preadv"):
        raise ValueError("mmap= and shard= need Linux or macOS")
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
    on_disk = _on_disk(folder, device, None if share is None else share.row_ids)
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


def _on_disk(folder: Folder, target: torch.device, subset: np.ndarray | None) -> OnDisk:
    def opened(name: str) -> OpenArray:
        array = folder.arrays[name]
        return OpenArray(array.path, array.offset, getattr(torch, array.dtype.name), array.shape[0])

    indptr, n_columns = opened("indptr"), folder.shape[1]
    with blaming(folder.path):
        if (indptr.offsets[0], indptr.offsets[-1]) != (0, folder.nnz):
            raise FormatError(f"indptr.npy doesn't run from 0 to {folder.nnz:,}. {REMEDY}")
        if folder.layout == "plain":
            arrays = (opened("indices"), opened("data"))
            return OnDisk(
                indptr, indptr, arrays, _PlainRows(folder.path, n_columns), target, subset
            )
        none = torch.zeros(1, dtype=torch.int64, device=_HOST)
        parts = {
            "indptr": none,
            "word_offsets": none,
            "words": none.new_empty(0, dtype=torch.uint32),
        }
        parts["columns"] = folder.arrays["columns"].read(_HOST)
        rows = _PackedRows(
            folder.path, Packed.from_arrays(parts, n_columns, folder.value_type).packed
        )
        return OnDisk(indptr, opened("word_offsets"), (opened("words"),), rows, target, subset)


@dataclass(frozen=True)
class _PlainRows:
    path: Path
    n_columns: int

    def build(self, indptr: np.ndarray, spans: np.ndarray, arrays: list[Tensor]) -> Layout:
        indices, data = arrays
        return Plain(
            Csr(torch.from_numpy(indptr).to(data.device), indices, data, self.n_columns), indptr
        )

    def check(self, layout: Any, rows: np.ndarray) -> None:
        indptr, indices, data = layout.offsets, layout.csr.indices.numpy(), layout.csr.data.numpy()
        if self._is_sound(indptr, indices, data):
            return
        for row, start, stop in zip(rows, indptr[:-1], indptr[1:], strict=True):
            if not self._is_sound(
                np.array([0, stop - start]), indices[start:stop], data[start:stop]
            ):
                raise FormatError(
                    f"{self.path}: row {row:,} is damaged: its columns are out of range or out of "
                    f"order, or it holds a zero. {REMEDY}"
                )

    def _is_sound(self, indptr: np.ndarray, indices: np.ndarray, data: np.ndarray) -> bool:
        filled = indptr[1:] > indptr[:-1]  # where columns rise, a row's two ends bound them all
        return (
            rises(indices, indptr)
            and bool((indices[indptr[:-1][filled]] >= 0).all())
            and int(indices[indptr[1:][filled] - 1].max(initial=0)) < max(self.n_columns, 1)
            and not has_zero(data)
        )


@dataclass(frozen=True)
class _PackedRows:
    path: Path
    #: The folder's matrix with no rows: its column table and types.
    bare: PackedRows

    def build(self, indptr: np.ndarray, spans: np.ndarray, arrays: list[Tensor]) -> Layout:
        (words,), on_host = arrays, (torch.from_numpy(indptr), torch.from_numpy(spans))
        starts, word_starts, columns = (a.to(words.device) for a in (*on_host, self.bare.columns))
        rows = replace(
            self.bare, indptr=starts, word_offsets=word_starts, words=words, columns=columns
        )
        return Packed(rows, on_host)

    def check(self, layout: Any, rows: np.ndarray) -> None:
        with blaming(self.path):
            layout.check(rows)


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
