"""Checks of the loader's arguments."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..errors import listing, warn
from ..store.devices import require, require_support, require_values
from ..store.names import check_name_columns, is_counter, pair_names
from ..store.shard import Shard
from ..store.store import CSRStore
from .batches import BatchMatrix
from .outputs import choose_output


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


def batch_matrices(
    stores: dict[str, CSRStore], output: Any, dtype: Any, max_length: Any, device: torch.device
) -> dict[str, BatchMatrix]:
    """Each store with its output. The three options are each one value, or a mapping by key."""
    outputs = _by_key("output", output, "dense", stores)
    dtypes = _by_key("dtype", dtype, torch.float32, stores)
    lengths = _by_key("max_length", max_length, None, stores)
    ranked = [key for key, name in outputs.items() if isinstance(name, str) and name == "ranked"]
    if ranked and not isinstance(max_length, Mapping):
        lengths = {key: max_length if key in ranked else None for key in stores}
    first, matrices = next(iter(stores)), {}
    for key, store in stores.items():
        made = choose_output(store, outputs[key], dtypes[key], lengths[key])
        _require_possible(store, outputs[key], dtypes[key], device)
        matrices[key] = BatchMatrix(store._matrix, made, _pairing(stores, first, key))
    return matrices


def _by_key(argument: str, given: Any, default: Any, keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(keys, given)
    if unknown := [key for key in given if key not in keys]:
        raise KeyError(
            f"{argument} names {listing(unknown)}, and the loader's matrices are {listing(keys)}"
        )
    return {key: given.get(key, default) for key in keys}


def _pairing(stores: dict[str, CSRStore], first: str, other: str) -> np.ndarray | None:
    """Where `other` has each of the rows of `first`; None if they are paired by position."""
    if stores[first]._obs.has_the_rows_of(stores[other]._obs):
        return None
    tables = stores[first]._obs.peek(), stores[other]._obs.peek()
    check_name_columns(*tables, f"the rows of {first!r} and {other!r}", "obs")
    ours, theirs = (table.index for table in tables)
    if ours.equals(theirs) or (isinstance(theirs, pd.RangeIndex) and is_counter(theirs)):
        return None
    order, differing = pair_names(ours, theirs)
    if differing:
        is_shard = stores[first]._matrix.shard is not None
        warn(
            f"the rows of {first!r} and {other!r} are paired by position, though their names "
            f"differ: {differing[0]!r} meets {differing[1]!r}. Put them in one order with take()"
            f"{', before you convert them' * is_shard}. If they are paired as you want, say so "
            "with `second.obs = second.obs.reset_index(drop=True)`."
        )
    return order


def _require_possible(
    store: CSRStore, output: Any, dtype: torch.dtype, device: torch.device
) -> None:
    """Raise `ValueError` if `device` lacks a kind of tensor that these batches need."""
    require_values(device, store._matrix.layout.value_type)
    require_support(device, dtype, "This dtype", "Ask for torch.float32.")
    if isinstance(output, str) and output == "csr":
        require_support(device, torch.sparse_csr, "output='csr'", "Use 'dense' or 'ranked'.")


def require_room(matrices: Iterable[BatchMatrix], n_rows: int, device: torch.device) -> None:
    """Raise `MemoryError` unless one batch of `n_rows` fits. Of sparse ones, only `index`."""
    n_bytes = n_rows * max(8, sum(matrix.output.row_bytes for matrix in matrices))
    advice = "Use a smaller batch_size, fewer columns, or output='csr'."
    require(n_bytes, device, f"A batch of {n_rows:,} rows", advice)
