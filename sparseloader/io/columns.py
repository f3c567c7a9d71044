"""Keeping and reordering the columns of a source while it is read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from .. import kernels
from ..kernels.csr import Csr
from ..store.annotations import Table, take_with_gaps
from ..store.indexing import resolve_columns
from .source import Source


def selected(source: Source, columns: Any, missing: str) -> Source:
    """The source with the columns that a user gave by name, number or mask."""
    try:
        return with_columns(source, *resolve_columns(columns, source.var.frame.index, missing))
    except (KeyError, IndexError, ValueError) as error:
        cause = str(error.args[0]).replace(
            "select_columns(names, missing='zero')", "missing='zero'"
        )
        raise type(error)(f"{source.name}: {cause}") from None


def with_columns(source: Source, numbers: np.ndarray, names: pd.Index | None = None) -> Source:
    """The source whose column `k` is ``numbers[k]``; -1, which needs `names`, is an empty one."""
    var = source.var.frame
    names = var.index[numbers] if names is None else names
    if np.array_equal(numbers, np.arange(source.shape[1])):
        return replace(source, var=Table("var", var.set_axis(names)))
    chosen, read = torch.from_numpy(numbers.astype(np.int64)), source.blocks

    def blocks() -> Iterator[Csr]:
        backend = kernels.backend_for(torch.device("cpu"))
        return (backend.select_columns(block, chosen) for block in read())

    keeps_all = np.array_equal(np.sort(numbers[numbers >= 0]), np.arange(source.shape[1]))
    return replace(
        source,
        shape=(source.shape[0], len(numbers)),
        blocks=blocks,
        stored=source.stored if keeps_all else None,
        var=Table("var", take_with_gaps(var, numbers, names)),
    )
