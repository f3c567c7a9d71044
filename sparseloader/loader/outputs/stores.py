"""Batches that are small stores, with their view still fused."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import pandas as pd
import torch

from ...store.annotations import Table
from ...store.matrix import Matrix
from ...store.store import CSRStore
from ...store.views.steps import Chain
from ...store.window import Window
from .interface import Context, Output


@dataclass(frozen=True)
class Stores(Output):
    var: Table
    chain: Chain
    is_shifted: bool
    row_bytes = 0
    needs_lengths = True

    @classmethod
    def of(cls, store: CSRStore, dtype: torch.dtype) -> Stores:
        return cls(store._var, store._chain, store._matrix.fill is not None)

    def batches(self, window: Window, sizes: list[int], context: Context) -> Iterator[CSRStore]:
        if self.is_shifted and window.has_absent_rows:
            raise ValueError(
                "the sampler left a place empty, which must be zeros, and a store under a centred "
                "view can't hold a row of zeros. Use output='dense', or scale(zero_center=False)."
            )
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            obs = Table("obs", pd.DataFrame(index=pd.RangeIndex(stop - start)))
            matrix = Matrix(*window.part(start, stop).copied())
            yield CSRStore(matrix, obs, self.var, chain=self.chain)

    def shaped(self, batch: CSRStore, shape: tuple[int, ...]) -> CSRStore:
        return batch  # it has two axes, so units follow one another
