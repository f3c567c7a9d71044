"""Checks of the loader's arguments."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ..errors import listing
from ..store.devices import require
from ..store.shard import Shard
from ..store.store import CSRStore
from .outputs.interface import Output


def named_stores(given: Any) -> dict[str, CSRStore]:
    stores = dict(given) if isinstance(given, Mapping) else {"X": given}
    if not stores:
        raise ValueError("the loader needs at least one store")
    for store in stores.values():
        if not isinstance(store, CSRStore):
            raise TypeError(
                f"the loader takes a store from sparseloader.load(), not {type(store).__name__}"
            )
    if len({len(store) for store in stores.values()}) > 1:
        counts = ", ".join(f"{key!r} has {len(store):,}" for key, store in stores.items())
        raise ValueError(f"the stores must have the same rows, and {counts}")
    shards = [store._matrix.shard for store in stores.values()]
    if not all(_same_rows(shards[0], shard) for shard in shards[1:]):
        raise ValueError("the stores must have the same rows, and they are not the same shard")
    return stores


def _same_rows(first: Shard | None, second: Shard | None) -> bool:
    if first is None or second is None:
        return first is second
    return np.array_equal(first.row_ids, second.row_ids)


def require_distinct_keys(keys: list[str]) -> None:
    repeated = [key for key, count in Counter(keys).items() if count > 1]
    if repeated:
        raise ValueError(
            f"a batch would have two entries named {listing(repeated)}. "
            "Rename one, as in obs={'new_key': 'column'}."
        )


def require_room(outputs: Iterable[Output], n_rows: int, device: torch.device) -> None:
    """Raise `MemoryError` unless one batch of `n_rows` fits. Sparse ones aren't counted."""
    n_bytes = n_rows * sum(output.row_bytes for output in outputs)
    advice = "Use a smaller batch_size, fewer columns, or output='csr'."
    require(n_bytes, device, f"A batch of {n_rows:,} rows", advice)
