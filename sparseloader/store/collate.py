"""Letting a plain `DataLoader` yield a gathered batch without stacking it again.

The loader hands what `__getitems__` returns to a collate function, which expects a list of rows
and picks a method by the type of the first. So the rows are real views, for any collate function
of the user's, and the first has a type of its own, for which the default one returns the batch.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map


class _FirstRow(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class GatheredRows(list[Tensor]):
    def __init__(self, dense: Tensor) -> None:
        super().__init__(dense.unbind())
        if self:
            self[0] = self[0].as_subclass(_FirstRow)
        self.dense, self.original = dense, tuple(self)


def _collate(rows: Any, **options: Any) -> Tensor:
    untouched = (
        isinstance(rows, GatheredRows)
        and len(rows) == len(rows.original)
        and all(map(operator.is_, rows, rows.original))
    )
    return rows.dense if untouched else collate_tensor_fn(rows, **options)


default_collate_fn_map[_FirstRow] = _collate
