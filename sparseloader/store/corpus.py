"""The matrices and `obsm` arrays of several stores as one, with no copy of their rows."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.csr import accumulator_type
from ..kernels.form import COLUMN_FIELDS, ROW_FIELDS, Form
from .devices import require
from .layouts.column_map import ColumnMap
from .layouts.combining import can_be_joined, join
from .layouts.interface import Layout, host_offsets
from .matrix import Matrix
from .shard import Shard

#: Arrays in memory that take no more than this in all are copied into one.
_COPIED_BYTES = 1 << 26
#: What a column vector that is absent stands for.
_NO_EFFECT = dict(zip(COLUMN_FIELDS, (1.0, 1.0, 0.0, -math.inf, math.inf), strict=True))
_JOIN_FIRST = "Join the stores first, and apply the steps to the result"


def join_matrices(parts: Mapping[str, Matrix], maps: Sequence[ColumnMap | None]) -> Matrix:
    """The rows of the named `parts` in order, each through its map of columns."""
    for (name, part), own in zip(parts.items(), maps, strict=True):
        if not can_be_joined(part.layout):
            raise ValueError(
                f"the part {name!r} is thinned, or otherwise worked out as it is read. "
                f"{_JOIN_FIRST}, or call materialize() on this part."
            )
        if own is not None:
            part.require_addable(own)
    layout = join([part.layout for part in parts.values()], maps)
    sizes = tuple((name, part.shape[0]) for name, part in parts.items())
    return Matrix(layout, _joined_form(parts, maps, layout), _joined_shard(parts), sizes)


def _joined_form(
    parts: Mapping[str, Matrix], maps: Sequence[ColumnMap | None], layout: Layout
) -> Form:
    """One form that is each part's own on its rows. Only the factors of rows may differ."""
    forms = [part.form for part in parts.values()]
    if all(form.is_identity for form in forms):
        return forms[0]
    first, device, real = next(iter(parts)), layout.device, accumulator_type(layout.device)

    def refusal(name: str, cause: str) -> ValueError:
        is_sparse = all(part.fill is None for part in parts.values())
        return ValueError(
            f"the part {name!r} {cause}, and one store has one view. {_JOIN_FIRST}"
            f"{', or call materialize() on each part' * is_sparse}."
        )

    for name, form in zip(parts, forms, strict=True):
        for step in ("binarize", "log1p"):
            if getattr(form, step) != getattr(forms[0], step):
                raise refusal(name, f"differs from {first!r} in whether it has {step}()")

    vectors: dict[str, Any] = {}
    for field in ROW_FIELDS:
        if any(field in form.vectors for form in forms):
            ones = torch.ones((), dtype=real, device=device)
            factors = (p.form.vectors.get(field, ones.expand(p.shape[0])) for p in parts.values())
            vectors[field] = torch.cat([factor.to(device, real) for factor in factors])

    fields = [field for field in COLUMN_FIELDS if any(field in form.vectors for form in forms)]
    merged = np.repeat([[_NO_EFFECT[field]] for field in fields], layout.n_columns, axis=-1)
    is_set = np.zeros(layout.n_columns, bool)
    lacking: dict[ColumnMap | None, tuple[str, np.ndarray]] = {}
    for name, form, own in zip(parts, forms, maps, strict=True) if fields else ():
        sources = np.arange(layout.n_columns) if own is None else own.sources()
        has = sources >= 0
        for field, values in zip(fields, merged, strict=True):
            given = form.vectors.get(field)
            new = _NO_EFFECT[field] if given is None else given.cpu().numpy()[sources[has]]
            if ((values[has] != new) & is_set[has]).any():
                raise refusal(name, "scales or shifts its columns otherwise than an earlier part")
            values[has] = new
        is_set |= has
        lacking.setdefault(own, (name, ~has))
    for field, values in zip(fields, merged, strict=True):
        vectors[field] = torch.from_numpy(values).to(device, real)

    form = Form(binarize=forms[0].binarize, log1p=forms[0].log1p, **vectors)
    fill: Tensor | None = form.fill()
    for name, lacks in lacking.values():
        if fill is not None and fill.cpu().numpy()[lacks].any():
            raise refusal(name, "lacks columns in which another part's zeros become other values")
    return form


def _joined_shard(parts: Mapping[str, Matrix]) -> Shard | None:
    """One rank's shards of several wholes are its shard of those wholes, end to end."""
    shards = {name: part.shard for name, part in parts.items() if part.shard is not None}
    if not shards:
        return None
    (first_name, first), advice = next(iter(shards.items())), "Load every part with the same shard="
    for name in parts:
        own = shards.get(name)
        if own is None or (own.rank, own.world_size) != (first.rank, first.world_size):
            other = "no shard" if own is None else f"shard {own.rank} of {own.world_size}"
            raise ValueError(
                f"the part {first_name!r} is shard {first.rank} of {first.world_size}, and "
                f"{name!r} is {other}. {advice}, or none of them."
            )
        if own.counts is None:
            raise ValueError(
                f"the part {name!r} is some rows of a shard, so their numbers in the whole corpus "
                "can't be told. Join the whole shards, and take() rows of the result."
            )
    counts = np.array([shard.counts for shard in shards.values()])
    starts = host_offsets(counts.sum(axis=1))
    ids = [shard.row_ids + start for shard, start in zip(shards.values(), starts, strict=False)]
    digest = hashlib.sha256(",".join(s.digest for s in shards.values()).encode()).hexdigest()
    sizes = tuple(counts.sum(axis=0).tolist())
    return Shard(first.rank, first.world_size, np.concatenate(ids), sizes, digest)


def join_arrays(arrays: Sequence[Any]) -> Any:
    """Arrays with rows of one shape, end to end. Large ones, and those on disk, aren't copied."""
    in_memory = all(isinstance(array, np.ndarray) for array in arrays)
    if in_memory and sum(array.nbytes for array in arrays) <= _COPIED_BYTES:
        return np.concatenate(arrays)
    return JoinedArray(arrays)


class JoinedArray:
    """`arrays` end to end, read-only. Indexing reads just the rows that it names."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.arrays = [leaf for array in arrays for leaf in getattr(array, "arrays", [array])]
        self._starts = host_offsets(np.array([len(array) for array in self.arrays]))
        self.shape = (int(self._starts[-1]), *arrays[0].shape[1:])
        self.dtype = np.result_type(*{array.dtype for array in arrays})
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} in {len(self.arrays):,} parts>"

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if isinstance(first, slice):
            return self._read(np.arange(*first.indices(len(self))))[:, *rest]
        rows = np.asarray(first)
        if rows.dtype == bool and rows.shape == self.shape[:1]:
            rows = np.flatnonzero(rows)
        if rows.dtype.kind not in "iu":
            return np.asarray(self)[key]
        if rows.size and not -len(self) <= int(rows.min()) <= int(rows.max()) < len(self):
            raise IndexError(f"a row number is out of range for {len(self):,} rows")
        distinct, places = np.unique(rows.astype(np.int64) % max(len(self), 1), return_inverse=True)
        return self._read(distinct)[places.reshape(rows.shape), *rest]

    def take(self, indices: Any, axis: int) -> Any:
        return self[np.asarray(indices)] if axis == 0 else np.asarray(self).take(indices, axis)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        require(self.nbytes, torch.device("cpu"), f"{self!r}", "Index it to read only some rows.")
        whole = np.empty(self.shape, dtype or self.dtype)
        for array, (start, stop) in zip(self.arrays, pairwise(self._starts), strict=True):
            whole[start:stop] = array[:]
        return whole

    def _read(self, rows: np.ndarray) -> np.ndarray:
        """Rows that are in order, one way or the other."""
        out = np.empty((len(rows), *self.shape[1:]), self.dtype)
        part = self._starts.searchsorted(rows, "right") - 1
        edges = np.flatnonzero(np.diff(part, prepend=-1, append=-1))
        for first, last in pairwise(edges):
            number = part[first]
            out[first:last] = self.arrays[number][rows[first:last] - self._starts[number]]
        return out
