"""Labels of rows as group numbers, on which all ranks agree."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ..store.arguments import check_row_labels
from ..store.store import CSRStore


def group_codes(store: CSRStore, by: Any, name: str) -> tuple[np.ndarray, int]:
    """Each row's group as int64, or -1 for a missing label, and the number of groups.

    `by` is a column of `obs` or one label a row. Categories keep their order; other labels sort.
    """
    labels = store._obs.column(by) if isinstance(by, str) else by
    if isinstance(labels, Tensor):
        labels = labels.detach().cpu().numpy()
    check_row_labels(name, labels, len(store))
    local, shard = pd.Categorical(labels), store._matrix.shard
    names = local.categories
    if shard is not None:
        names = pd.Index(shard.merge_labels(names.tolist()), tupleize_cols=False)
    codes = np.append(names.get_indexer(local.categories), -1)[local.codes]
    return codes.astype(np.int64), len(names)
