"""The loader's `weights` and `balance` arguments as one weight for each row that it may draw."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Tensor

from ..store.labels import encode_labels
from ..store.store import CSRStore


def sampling_weights(
    store: CSRStore, weights: Any, balance: str | None, rows: np.ndarray | None
) -> np.ndarray | None:
    if weights is not None and balance is not None:
        raise ValueError("give weights or balance, not both")
    chosen = slice(None) if rows is None else rows
    if balance is not None:
        if not isinstance(balance, Hashable):
            raise TypeError(f"balance is the name of one obs column, not {type(balance).__name__}")
        codes = encode_labels(store._obs.column(balance))[0][chosen].astype(np.int64) + 1
        result = 1 / np.bincount(codes)[codes]
        result[codes == 0] = 0  # a missing label is no class
        problem = f"balance={balance!r} needs labels, and all of these rows lack one"
    elif weights is not None:
        result = _checked(weights, len(store))[chosen]
        problem = "weights are all zero" + ("" if rows is None else " over `rows`")
    else:
        return None
    if len(result) and not result.any():
        raise ValueError(problem)
    return result


def _checked(weights: Any, n_rows: int) -> np.ndarray:
    if isinstance(weights, Tensor):
        weights = weights.detach().cpu().double().numpy()
    try:
        weights = np.array(weights, np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"weights must be numbers, one for each row: {error}") from None
    if weights.shape != (n_rows,):
        raise ValueError(
            f"weights has shape {weights.shape}, and needs one weight for each of the store's "
            f"{n_rows:,} rows, also when `rows` is given"
        )
    bad = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if len(bad):
        raise ValueError(
            f"weights can't be negative, NaN or infinite, and row {bad[0]} has {weights[bad[0]]}"
        )
    return weights
