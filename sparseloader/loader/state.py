"""A loader's saved state, and the fingerprint that ties it to its data and order."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..kernels.csr import widen
from ..store.matrix import Matrix
from .schedule import Place

VERSION = 1
_SAMPLED_ROWS = 1024


def write(place: Place, fingerprint: str) -> dict[str, Any]:
    return {"version": VERSION, **place._asdict(), "fingerprint": fingerprint}


def read(state: Mapping[str, Any], fingerprint: str, length: int) -> Place:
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
        raise ValueError(
            "this state's fingerprint is not this loader's: the data, or one of shuffle, seed, "
            "rows, weights, balance and block_size differs. Shards also need the same world "
            "size, batch_size and drop_last."
        )
    place = Place(state["epoch"], state["position"])
    if any(type(n) is not int or n < 0 for n in place) or place.position > length:
        raise ValueError(f"this loader state is damaged: {place} in epochs of {length:,} rows")
    return place


def data_fingerprint(matrix: Matrix) -> str:
    """A hash of the shape, every row's length, and the stored entries of evenly spaced rows.

    It is the same for every layout, device and view of the same stored values.
    """
    n_rows, n_columns = matrix.shape
    parts = [hashlib.sha256(np.ascontiguousarray(matrix.layout.offsets, "<i8").data)]
    parts += [hashlib.sha256(), hashlib.sha256()]
    for block in matrix.blocks(np.arange(0, n_rows, max(1, -(-n_rows // _SAMPLED_ROWS)))):
        columns = widen(block.csr.indices.cpu(), torch.int64).numpy()
        values = widen(block.csr.data.cpu(), torch.float64).nan_to_num(0).numpy()
        parts[1].update(columns.astype("<i8").data)
        parts[2].update(values.astype("<f8").data)
    return combine(str(n_columns), *(part.hexdigest() for part in parts))


def combine(*fingerprints: str) -> str:
    return hashlib.sha256(",".join(fingerprints).encode()).hexdigest()[:32]
