"""`obs` columns and `obsm` arrays as numbers that go into batches."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import listing
from ..store.labels import encode_labels, names_on_all_ranks
from ..store.shard import Shard
from ..store.store import CSRStore

Names = str | Iterable[str] | Mapping[str, str]


@dataclass(frozen=True, eq=False)
class RowValues:
    """One value or array for each row, kept narrow, and widened to `dtype` a window at a time."""

    values: Tensor | np.ndarray
    dtype: torch.dtype
    #: The value of row -1.
    absent: int

    @property
    def row_bytes(self) -> int:
        return int(np.prod(self.values.shape[1:])) * self.dtype.itemsize

    @property
    def on_host(self) -> bool:
        return not isinstance(self.values, Tensor)

    def take(self, rows: np.ndarray, has_absent: bool) -> Tensor:
        """The values of `rows`, if they are on the host."""
        assert not isinstance(self.values, Tensor)
        taken = self.values.take(np.maximum(rows, 0) if has_absent else rows, axis=0)
        taken = np.asarray(taken.astype(_NUMPY_TYPE[self.dtype], copy=False))
        if has_absent:
            taken[rows < 0] = self.absent
        return torch.from_numpy(taken)

    def look_up(self, index: Tensor, has_absent: bool) -> Tensor:
        """The same, if they are on the device of `index`."""
        assert isinstance(self.values, Tensor)
        if not has_absent:
            return self.values.index_select(0, index).to(self.dtype)
        taken = self.values.index_select(0, index.clamp(min=0)).to(self.dtype)
        return taken.masked_fill_((index < 0).view(-1, *[1] * (taken.ndim - 1)), self.absent)


_NUMPY_TYPE = {torch.int64: np.int64, torch.float32: np.float32}


def keyed(names: Names | None, argument: str) -> dict[str, str]:
    """Batch keys, each with the name that it takes its values from."""
    if names is None:
        return {}
    if not isinstance(names, Iterable):
        raise TypeError(
            f"{argument} must be a name, a list of names or a dict, not {type(names).__name__}"
        )
    if isinstance(names, Set):  # its order differs from one process to the next
        names = sorted(names, key=str)
    if isinstance(names, Mapping):
        pairs = list(names.items())
    else:
        pairs = [(n, n) for n in ([names] if isinstance(names, str | pd.DataFrame) else names)]
    for _, name in pairs:
        if isinstance(name, Tensor) or not isinstance(name, Hashable):
            raise TypeError(
                f"a loader's {argument} takes names, not {type(name).__name__} values. Give "
                f"those to the store first, as in load(matrix, {argument}={{'name': values}})."
            )
    return dict(pairs)


def encode_annotations(
    store: CSRStore,
    obs: dict[str, str],
    obsm: dict[str, str],
    categories: Mapping[str, Sequence[Any]] | None,
    rows: np.ndarray | None,
    device: torch.device,
    shard: Shard | None,
) -> tuple[dict[str, RowValues], dict[str, list[Any]]]:
    """The values for each batch key, and the names behind the codes of those that are labels.

    The values are kept on `device`. With `shard`, the codes are the same on all its ranks.
    """
    if not isinstance(categories, Mapping | None):
        raise TypeError(f"categories must be a dict of lists, not {type(categories).__name__}")
    categories = categories or {}
    matched = any(key in categories or name in categories for key, name in obs.items())
    arrays, found = {}, {}
    for key, name in obs.items():
        column = store._obs.column(name)
        given = categories.get(key, categories.get(name))
        if given is None and _is_number(column):
            arrays[key] = _numbers(column)
            continue
        if categories and not matched:
            raise KeyError(f"categories names {listing(categories)}, and obs only {listing(obs)}")
        agreed = names_on_all_ranks(shard, column) if given is None and shard else given
        codes, names = encode_labels(column, agreed, rows)
        # Numbers that pandas holds as objects are told by the names, on which all ranks agree.
        if given is None and _are_numbers(names) and store._obs.stored_column(name).dtype == object:
            numbers = pd.array(names).take(codes, allow_fill=True)
            arrays[key] = _numbers(pd.Series(numbers, name=name))
        else:
            arrays[key], found[key] = codes, names
    for key, name in obsm.items():
        if name not in store.obsm:
            raise KeyError(f"obsm has no array {name!r}. Available: {listing(store.obsm, 50)}")
        arrays[key] = store._obsm[name]
    return {k: _row_values(k, a, device, -1 if k in obs else 0) for k, a in arrays.items()}, found


def _is_number(column: pd.Series) -> bool:
    return column.dtype.kind in "biuf"


def _are_numbers(names: list[Any]) -> bool:
    kinds = ("boolean", "integer", "floating", "mixed-integer-float")
    return pd.api.types.infer_dtype(names) in kinds and pd.array(names).dtype.kind in "biuf"


def _numbers(column: pd.Series) -> np.ndarray:
    """A missing float is NaN, and a missing integer or boolean is -1."""
    if column.dtype.kind == "f":
        return column.to_numpy(np.float32, copy=True, na_value=np.nan)
    if column.dtype.kind == "u" and len(column) and column.fillna(0).max() >= 2**63:
        raise ValueError(f"obs[{column.name!r}] has values too large for int64")
    if isinstance(column.dtype, np.dtype):
        return column.to_numpy(copy=True)
    numbers = column.astype("Int64")
    if numbers.hasnans and (numbers == -1).any():
        raise ValueError(
            f"obs[{column.name!r}] has both missing values and -1, which stands for missing. "
            "Fill them in, or make the column float."
        )
    return numbers.to_numpy(np.int64, copy=True, na_value=-1)


def _row_values(key: str, array: np.ndarray, device: torch.device, absent: int) -> RowValues:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{key!r} holds {array.dtype} values, and a batch takes only numbers")
    dtype = torch.float32 if array.dtype.kind == "f" else torch.int64
    if device.type == "cpu":
        return RowValues(array, dtype, absent)
    signed = np.promote_types(array.dtype, np.int8)
    kept = signed if signed.kind == "i" else _NUMPY_TYPE[dtype]
    return RowValues(torch.from_numpy(np.array(array, kept, order="C")).to(device), dtype, absent)
