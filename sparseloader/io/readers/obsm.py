"""Per-row arrays of any kind, as the dense numpy arrays that a store keeps."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch

from ...errors import warn
from ...store.devices import format_bytes, require
from ..arrays import Stored

# A sparse array is made dense without a word while it stays this small, or grows this little.
_SMALL_BYTES, _SMALL_GROWTH = 1 << 16, 4


def checked_array(name: str, given: Any, n_rows: int, error: type[ValueError]) -> np.ndarray:
    """A copy of an array, a data frame or a sparse matrix that has one row of numbers a row."""
    if isinstance(given, Stored):
        if given.shape[0] != n_rows:
            raise error(f"obsm[{name!r}] has shape {given.shape}, for {n_rows:,} rows")
        given = _dense(name, given)
    elif isinstance(given, pd.DataFrame):
        given = _frame_values(name, given)
    elif np.ma.is_masked(given):
        given = given.astype(np.result_type(given.dtype, np.float32)).filled(np.nan)
    copy = np.array(given, order="C")
    if copy.dtype.kind not in "biuf":
        raise error(f"obsm[{name!r}] must hold numbers, not {copy.dtype} values")
    if copy.shape[:1] != (n_rows,):
        raise error(f"obsm[{name!r}] has shape {copy.shape}, for {n_rows:,} rows")
    return copy.astype(copy.dtype.newbyteorder("="), copy=False)


def check_exact(name: str, parts: Iterable[Any], dtype: np.dtype) -> None:
    """Warn if `dtype`, the common type of `parts`, rounds their 64-bit integers."""
    for part in parts if dtype.kind == "f" else ():
        is_wide = part.dtype.kind in "iu" and part.dtype.itemsize == 8 and part.size
        if is_wide and max(int(part.max()), -int(part.min())) > 2**53:
            warn(
                f"obsm[{name!r}] becomes {dtype}, to hold all of its parts, and that rounds its "
                "integers past 2**53. Keep those in obs, or in an array of their own."
            )
            return


def _frame_values(name: str, frame: pd.DataFrame) -> np.ndarray:
    values = frame.to_numpy()
    if values.dtype == object and all(map(pd.api.types.is_numeric_dtype, frame.dtypes)):
        values = frame.to_numpy(np.float64, na_value=np.nan)
    check_exact(name, (column.dropna() for _, column in frame.items()), values.dtype)
    return values


def _dense(name: str, matrix: Stored) -> np.ndarray:
    item_bytes = matrix.data.dtype.itemsize
    n_bytes = matrix.shape[0] * matrix.shape[1] * item_bytes
    remedy = (
        "To keep it sparse, load it as a store of its own and give the loader both: "
        f"SparseLoader({{'x': store, {name!r}: load(matrix)}})."
    )
    require(n_bytes, torch.device("cpu"), f"A dense copy of the sparse obsm[{name!r}]", remedy)
    sparse_bytes = (matrix.stored or 0) * (item_bytes + 4) + 4 * matrix.shape[0]
    if n_bytes > max(_SMALL_BYTES, _SMALL_GROWTH * sparse_bytes):
        warn(
            f"obsm[{name!r}] is sparse, and is kept as a dense array: "
            f"{format_bytes(sparse_bytes)} become {format_bytes(n_bytes)}. {remedy}"
        )
    dense, top = np.zeros(matrix.shape, matrix.data.dtype), 0
    for block in matrix.blocks(None):
        rows = np.repeat(np.arange(top, top + block.n_rows), np.diff(block.indptr.numpy()))
        dense[rows, block.indices.numpy()] = block.data.numpy()
        top += block.n_rows
    return dense
