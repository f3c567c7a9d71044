"""A loader's saved state, and the fingerprint that ties it to its data and order."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..errors import listing
from ..kernels.csr import widen
from ..store.matrix import Matrix
from ..store.store import CSRStore
from .groups import pieces
from .schedule import Place

VERSION = 1
_SAMPLED_ROWS = 1024


def write(place: Place, fingerprint: str, parts: Sequence[Any]) -> dict[str, Any]:
    state = {"version": VERSION, **place._asdict(), "fingerprint": fingerprint}
    return state | {"parts": len(parts)} if parts else state


def read(state: Mapping[str, Any], fingerprint: str, length: int, parts: Sequence[Any]) -> Place:
    if not isinstance(state, Mapping):
        raise TypeError(f"a loader's state is a dict, not {type(state).__name__}")
    if state.get("version", VERSION) != VERSION:
        raise ValueError(
            f"this loader state has version {state['version']!r}, and this sparseloader reads "
            f"version {VERSION}. Upgrade sparseloader."
        )
    absent = [key for key in ("version", "epoch", "position", "fingerprint") if key not in state]
    if absent:
        raise ValueError(f"this is not a SparseLoader's state: it lacks {', '.join(absent)}")
    if state["fingerprint"] != fingerprint:
        raise ValueError(f"this state's fingerprint is not this loader's: {_cause(state, parts)}")
    place = Place(state["epoch"], state["position"])
    if any(type(n) is not int or n < 0 for n in place) or place.position > length:
        raise ValueError(f"this loader state is damaged: {place} in epochs of {length:,} rows")
    return place


def _cause(state: Mapping[str, Any], parts: Sequence[Any]) -> str:
    then, now = state.get("parts"), len(parts)
    if type(then) is int and now not in (0, then):
        return (
            f"the corpus has {'gained' if now > then else 'lost'} {abs(now - then):,} part(s) "
            f"since it was saved, and now has {listing(parts)}. The epoch's order covers all "
            f"parts, so finish it on the {then:,} that it began with, or start a new one with "
            "set_epoch(state['epoch'] + 1) in place of loading the state."
        )
    return (
        f"the data{', the parts of the corpus' * bool(parts)}, or one of shuffle, seed, rows, "
        "sampler, weights, balance, shares and block_size differs. Shards also need the same "
        "world size, batch_size and drop_last, and a choice of columns the same mmap and copy."
    )


def part_names(store: CSRStore) -> list[Any]:
    """The parts of a corpus, which only explain a refusal; none for another store."""
    if store._obs.names.count("part") != 1:
        return []
    dtype = store._obs.stored_column("part").dtype
    return dtype.categories.tolist() if isinstance(dtype, pd.CategoricalDtype) else []


def data_fingerprint(matrix: Matrix) -> str:
    """A hash of the shape, every row's length, and the stored entries of evenly spaced rows.

    It is the same for every layout, device and view of the same stored values, but for a layout
    without `exact_lengths`: the true lengths would take a pass over all its entries.
    """
    n_rows, n_columns = matrix.shape
    parts, nnz = [hashlib.sha256(bytes(8)), hashlib.sha256(), hashlib.sha256()], 0
    for piece in pieces(n_rows):  # of `indptr`, which a corpus doesn't keep whole
        ends = nnz + np.cumsum(
            matrix.layout.lengths(np.arange(piece.start, piece.stop)), dtype=np.int64
        )
        parts[0].update(ends.astype("<i8", copy=False).data)
        nnz = int(ends[-1])
    for block in matrix.blocks(np.arange(0, n_rows, max(1, -(-n_rows // _SAMPLED_ROWS)))):
        columns = widen(block.csr.indices.cpu(), torch.int64).numpy()
        values = widen(block.csr.data.cpu(), torch.float64).nan_to_num(0).numpy()
        parts[1].update(columns.astype("<i8").data)
        parts[2].update(values.astype("<f8").data)
    return combine(str(n_columns), *(part.hexdigest() for part in parts))


def combine(*fingerprints: str) -> str:
    return hashlib.sha256(",".join(fingerprints).encode()).hexdigest()[:32]
