"""Letting a plain `DataLoader` yield a gathered batch without stacking it again.

The loader hands what `__getitems__` returns to a collate function, which expects a list of rows
and picks a method by the type of the first. So the rows are real views, for any collate function
of the user's, and the first has a type of its own, for which the default one returns the batch.
"""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor

from ..kernels.torch_private import collated_type


class GatheredRows(list[Tensor]):
    def __init__(self, dense: Tensor) -> None:
        super().__init__(dense.unbind())
        if self and _FIRST_ROW is not None:
            self[0] = self[0].as_subclass(_FIRST_ROW)
        self.dense, self.original = dense, tuple(self)


def _whole_batch(rows: Any) -> Tensor | None:
    untouched = (
        isinstance(rows, GatheredRows)
        and len(rows) == len(rows.original)
        and all(map(operator.is_, rows, rows.original))
    )
    return rows.dense if untouched else None


_FIRST_ROW = collated_type(_whole_batch)
