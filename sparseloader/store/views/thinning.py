"""The step of `CSRStore.thin`, and the checks of its rates and counts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...kernels.csr import widen
from ...kernels.memory import upload
from ...kernels.thinning import CERTAIN, MAX_COUNT
from ..annotations import Table
from ..arguments import dense_tensor, whole_number
from ..layouts.thinned import Thinned, is_redrawn
from ..layouts.value_types import ValueRange
from ..matrix import Matrix

_RATES = "a number, one for each row, or a tuple (low, high)"


@dataclass(frozen=True, eq=False)
class Thin:
    #: The two between which each row's rate is drawn; None if each row was given its own.
    limits: tuple[int, int] | None
    seed: int
    rest: bool

    @classmethod
    def of(cls, matrix: Matrix, obs: Table, rate: Any, seed: Any, rest: Any) -> tuple[Thin, Matrix]:
        """The step and its result, from the user's arguments."""
        if not isinstance(rest, bool | np.bool_):
            raise TypeError(f"rest must be True or False, not {rest!r}")
        rates = _rates(rate, matrix.shape[0])
        if isinstance(rates, Tensor):
            obs.check_order(rate, "rate")
            rates = upload(rates, matrix.device)
        limits = rates if isinstance(rates, tuple) else None
        step = cls(limits, whole_number("seed", seed), bool(rest))
        return step, step._thinned(matrix, rates)

    def __call__(self, matrix: Matrix) -> Matrix:
        if self.limits is None:
            raise ValueError(
                "this view was thinned at a rate for each row, which says nothing about other "
                "rows. Thin the other store yourself, and repeat the later steps on it."
            )
        return self._thinned(matrix, self.limits)

    def _thinned(self, matrix: Matrix, rates: Tensor | tuple[int, int]) -> Matrix:
        _require_counts(matrix)
        shard = matrix.shard
        ids = None if shard is None else upload(shard.row_ids.astype(np.int64), matrix.device)
        return replace(matrix, layout=Thinned(matrix.layout, rates, self.seed, self.rest, ids))


def _rates(rate: Any, n_rows: int) -> Tensor | tuple[int, int]:
    """A rate for each row, or the lowest and the highest, in units of ``1 / CERTAIN``."""
    try:
        given = dense_tensor("rate", rate).detach().cpu()
    except (TypeError, ValueError):
        raise TypeError(f"rate must be {_RATES}, not {type(rate).__name__}") from None
    if given.dtype == torch.bool:
        raise TypeError(f"rate must be {_RATES}, not True or False")
    shape, is_range = tuple(given.shape), isinstance(rate, tuple)
    if shape not in (((2,),) if is_range else ((), (n_rows,), (n_rows, 1))):
        found = f"a {type(rate).__name__} of shape {shape}"
        raise ValueError(f"rate must be {_RATES}, not {found}. The store has {n_rows:,} rows.")
    rates = widen(given, torch.float64).reshape(-1)
    if len(bad := rates[~((rates >= 0) & (rates <= 1))]):
        raise ValueError(f"rate is the share that is kept, from 0 to 1, and can't be {bad[0]:g}")
    if is_range and rates[0] > rates[1]:
        raise ValueError(f"rate must be (low, high), with the lower one first, not {rate}")
    units = (rates * CERTAIN).round_().long()
    return (int(units[0]), int(units[-1])) if is_range or not shape else units


def _require_counts(matrix: Matrix) -> None:
    if is_redrawn(matrix.layout):
        raise ValueError(
            "thin() takes raw counts, and these are thinned already. Thin once, at the product of "
            "the rates; or call materialize() to fix the first draw, and thin with another seed."
        )
    if not matrix.form.is_identity:
        raise ValueError(
            "thin() takes raw counts, so it must be the first step: store.thin(rate)"
            ".normalize_total(). If this view's values are counts, call materialize() first."
        )
    if not matrix.layout.value_type.is_signed:
        return
    for block in matrix.blocks():
        seen = ValueRange.of(block.csr.data)
        if not seen.whole or seen.low < 0 or seen.high > MAX_COUNT:
            values = widen(block.csr.data.cpu(), torch.float64)
            bad = values[(values < 0) | (values > MAX_COUNT) | (values != values.trunc())][0]
            raise ValueError(
                f"thin() takes raw counts, whole numbers from 0 to {MAX_COUNT:,}, and this store "
                f"holds {bad:.10g}. If its file keeps the counts elsewhere, as in a layer, load "
                "them with matrix=; `sparseloader info` lists a file's matrices."
            )
