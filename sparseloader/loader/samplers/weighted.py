"""Drawing rows with replacement: the loader's `weights` and `balance`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...kernels.cpu.compiler import claim, launch
from ...kernels.cpu.intrinsics import Pointer, advance, prefetch
from ...kernels.cpu.numbers import inlined
from ...kernels.cpu.threads import threads_for
from ...store.store import CSRStore
from ..groups import Labels, count_labels, pieces
from .shuffled import derive_key, uniform

#: Rows for each entry of the guide, at least. An entry's sums then span a cache line or two.
_GUIDED_ROWS = 4
#: How many draws early the search asks for the sums, and twice as early for the guide.
_AHEAD = 16
_GRAIN = 2048


@dataclass(frozen=True, eq=False)
class LabelWeights:
    """The weights that draw each label equally often. They are worked out for a piece at a time."""

    codes: np.ndarray
    by_code: np.ndarray

    @classmethod
    def of(cls, labels: Labels, column: Any) -> LabelWeights:
        codes, names = labels.column(column)
        counts = count_labels(codes, len(names))
        counts[-1] = 0  # a missing label is no class
        if len(codes) and not counts.any():
            raise ValueError(f"balance={column!r} needs labels, and all of these rows lack one")
        return cls(codes, np.divide(1, counts, out=np.zeros(len(counts)), where=counts > 0))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, piece: slice) -> np.ndarray:
        return self.by_code[self.codes[piece]]


class Weighted:
    """A draw `u` from ``[0, 1)`` picks the first row whose running sum is over ``u * total``.

    A binary search of all the sums would miss the cache at nearly every step. The guide holds the
    answers for evenly spaced `u`, which leaves a few neighbouring rows, and these are prefetched.
    """

    def __init__(self, weights: np.ndarray | LabelWeights, seed: int | str) -> None:
        self._seed, self._sums = seed, np.empty(len(weights))
        for piece in pieces(len(weights)):
            self._sums[piece] = weights[piece]
        self._sums /= self._sums.max(initial=0)
        np.cumsum(self._sums, out=self._sums)
        # A power of two, so that a draw's place in the guide is exact.
        size = 1 << max(len(weights) // _GUIDED_ROWS, 1).bit_length() - 1
        self._guide, total = np.empty(size + 1, np.int64), self._sums[-1:].sum()
        for piece in pieces(size + 1):
            marks = np.arange(piece.start, piece.stop) / size * total
            self._guide[piece] = np.searchsorted(self._sums, marks, side="right")

    def __len__(self) -> int:
        return len(self._sums)

    def rows(self, units: np.ndarray, epoch: int) -> np.ndarray:
        draws, rows = uniform(units, derive_key(self._seed, epoch)), np.empty(len(units), np.int64)
        arrays = map(torch.from_numpy, (self._sums, self._guide, draws, rows))
        n_threads = threads_for(64 * len(rows))  # a draw reads about a cache line
        launch(_search, n_threads, *arrays, len(self._sums), len(self._guide) - 1, len(rows))
        return rows


@inlined
def _search(
    work: Pointer, sums: Pointer, guide: Pointer, draws: Pointer, rows: Pointer,
    n_rows: int, guide_size: int, count: int,
) -> None:  # fmt: skip
    first, last = claim(work, count, _GRAIN)
    while first < last:
        for k in range(first, last):
            prefetch(advance(guide, int(draws[min(k + 2 * _AHEAD, count - 1)] * guide_size)))
            soon = advance(guide, int(draws[min(k + _AHEAD, count - 1)] * guide_size))
            prefetch(advance(sums, soon[0]))
            prefetch(advance(sums, soon[1]))
            bounds, target = advance(guide, int(draws[k] * guide_size)), draws[k] * sums[n_rows - 1]
            row, left = bounds[0], bounds[1] - bounds[0]
            while left > 1:  # the answer is from `row` to `row + left`
                half = left >> 1
                row, left = row + half * (sums[row + half - 1] <= target), left - half
            rows[k] = row + (sums[row] <= target)
        first, last = claim(work, count, _GRAIN)


def checked_weights(store: CSRStore, weights: Any, rows: np.ndarray | None) -> np.ndarray:
    """One weight for each row that may be drawn."""
    store._obs.check_order(weights, "weights")
    result = _checked(weights, len(store))[slice(None) if rows is None else rows]
    if len(result) and not result.any():
        raise ValueError("weights are all zero" + ("" if rows is None else " over `rows`"))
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
