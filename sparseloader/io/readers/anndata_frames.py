"""The data frames of an AnnData group, as anndata since 0.5, R, Julia and Rust write them.

Arrays and categories are read here, since anndata turns away the forms that other writers give
them and takes a second to import. Every other encoding goes to anndata's own element reader.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from ...errors import FormatError, listing
from ...store.layouts.canonical import integers
from . import nodes, zarr_tree
from .nodes import EncodingError

_PER_ROW = ("codes", "values", "mask")
_NULLABLE = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}
# How the names of the encodings that are read here start.
_READ_HERE = ("array", "string", "scalar", "numeric-scalar", "categorical", "nullable")
_R_INTEGER_NA, _R_LOGICAL_NA = -(2**31), -128


def read_frame(
    node: Any, uns: Any = None, leave_out: Callable[[EncodingError], None] | None = None
) -> pd.DataFrame:
    """A data frame. `uns` is where the oldest files keep their categories.

    A column of unknown encoding is an error, or with `leave_out` is reported there and skipped.
    """
    if (kind := nodes.encoding(node)) not in (None, "dataframe", "dict", "rec-array", "array"):
        raise EncodingError(f"{node.name!r} is encoded as {kind!r}, which is unsupported")
    if not nodes.is_group(node):
        return _from_records(node, uns)
    (label, index_key), keys = _layout(node)
    index = None
    if index_key is not None:
        index = pd.Index(_names(node, index_key), name=label, tupleize_cols=False)
    length = None if index is None else len(index)
    kept, columns = [], []
    for name, key in keys:
        try:
            columns.append(_column(node, key, length, gaps=index is not None))
            kept.append(name)
        except EncodingError as error:
            if leave_out is None:
                raise
            leave_out(error if name == key else EncodingError(f"the column {name!r}: {error}"))
    frame = pd.DataFrame(dict(enumerate(columns)), index=index)
    return frame.set_axis(pd.Index(kept), axis="columns")


def _layout(frame: Any) -> tuple[tuple[str | None, str | None], list[tuple[str, str]]]:
    """The name and key of a frame's index, and those of its columns."""
    if (pairs := nodes.numbered(frame)) is not None:
        if (at := nodes.scalar(frame, "df:index")) is None:
            return (None, None), pairs
        if not isinstance(at, int) or not 0 <= at < len(pairs):
            raise FormatError(f"{frame.name!r} has {len(pairs)} columns, and its index is {at!r}")
        label, index_key = pairs.pop(at)
        return (label or None, index_key), pairs
    index = nodes.scalar(frame, "_index") or next(
        (key for key in ("_index", "index") if key in frame), None
    )
    order = nodes.attribute(frame, "column-order")
    if order is None:
        order = [key for key in frame if key not in (index, "__categories")]
    names = order if isinstance(order, list) else [str(order)]
    names = [name for name in names if name != "" or len(names) > 1]  # R's way to write none
    return (None if index == "_index" else index, index), [(name, name) for name in names]


def _names(group: Any, key: str) -> Any:
    """An index, or a list of categories."""
    names, node = _column(group, key, gaps=False), group[key]
    zarr_tree.check_names(node.get("values") if nodes.is_group(node) else node)
    return names


def _column(frame: Any, name: str, length: int | None = None, *, gaps: bool) -> Any:
    node = nodes.child(frame, name)
    if not (nodes.encoding(node) or "array").startswith(_READ_HERE):
        column = _by_anndata(node)
    elif not nodes.is_group(node):
        nodes.check_length(node, length)
        if node.dtype.names:
            raise EncodingError(f"{node.name!r} is a table within a table")
        column = _array_column(frame, name, node, gaps)
    else:
        for key in _PER_ROW:
            if key in node:
                nodes.check_length(node[key], length)
        column = _group_column(node, gaps)
    if length is not None and len(column) != length:
        raise FormatError(f"{node.name!r} has {len(column):,} entries, for {length:,} names")
    return column


def _group_column(node: Any, gaps: bool) -> Any:
    if "codes" in node and "categories" in node:
        codes, categories = nodes.values(node["codes"], gaps=gaps), _names(node, "categories")
        return _categorical(node.name, codes, categories, nodes.scalar(node, "ordered"))
    if "values" in node and "levels" in node:  # SeuratDisk's factors, which count from 1
        codes = integers(nodes.values(node["values"]), repr(node.name)).astype(np.int64) - 1
        return _categorical(node.name, codes, nodes.values(node["levels"]), False)
    if "values" in node and "mask" in node:
        return _nullable(node, gaps)
    if encoding := nodes.scalar(node, "encoding-type"):
        raise FormatError(f"{node.name!r} is encoded as {encoding!r}, and has only {listing(node)}")
    return _by_anndata(node)


def _array_column(frame: Any, name: str, node: Any, gaps: bool) -> Any:
    array = nodes.values(node, gaps=gaps)
    if array.size != len(array):  # a matrix as a column, which R allows
        return pd.Series(list(array)).array
    array = array.ravel()
    link = node.attrs.get("categories")
    unlinked = nodes.as_group(frame["__categories"]) if "__categories" in frame else {}
    if link is not None:
        labels = frame[nodes.text(link)] if isinstance(link, str | bytes) else frame.file[link]
    elif name in unlinked and array.dtype.kind in "iu":
        labels = unlinked[name]  # R writers leave the link out
        if array.size and array.max() == labels.shape[0] and not (array == 0).any():
            array = array.astype(np.int64) - 1  # and some count from 1
    else:
        return _as_in_r(array, node.dtype, node)
    zarr_tree.check_names(labels)
    return _categorical(name, array, nodes.values(labels), nodes.scalar(labels, "ordered"))


def _as_in_r(array: np.ndarray, stored: np.dtype, node: Any) -> Any:
    """A plain column, with the factors and missing values that R's libraries write as such.

    Nothing marks a file as R's: sceasy hands R's integers, NA and all, to anndata to write.
    """
    if array.dtype.kind in "iu" and (levels := dict(stored.metadata or {}).get("enum")):
        labels = sorted(levels, key=levels.get)  # hdf5r's factors
        codes = pd.Index([levels[label] for label in labels]).get_indexer(array)
        return pd.Categorical.from_codes(codes, list(map(nodes.text, labels)))
    if array.dtype.kind == "i" and nodes.scalar(node, "storage.mode") == "logical":  # rhdf5's
        is_missing = np.isin(array, (_R_LOGICAL_NA, _R_INTEGER_NA))
        return pd.arrays.BooleanArray(array != 0, is_missing) if is_missing.any() else array != 0
    if array.dtype == object and nodes.scalar(node, "as.na"):  # rhdf5's too
        return np.where(array == "NA", np.nan, array)
    if array.dtype == np.int32 and (is_missing := array == _R_INTEGER_NA).any():
        return pd.arrays.IntegerArray(array, is_missing)
    return array


def _categorical(name: str, codes: np.ndarray, labels: Any, ordered: Any) -> pd.Categorical:
    if codes.dtype.kind == "f":
        codes = np.where(np.isnan(codes), -1, codes)
    codes = integers(codes, f"the codes of {name!r}")
    if codes.size and codes.max() >= len(labels):
        raise FormatError(f"{name!r} has the code {codes.max()}, and {len(labels):,} categories")
    categories = pd.Index(labels, tupleize_cols=False)
    if codes.size and codes.min() < -1:  # R's NA is the lowest integer
        codes = np.maximum(codes, -1)
    if categories.hasnans or not categories.is_unique:  # R allows both, and pandas neither
        renumbered, categories = categories.factorize()
        codes = np.append(renumbered, -1)[codes]
    is_ordered = ordered.lower() == "true" if isinstance(ordered, str) else bool(ordered)
    return pd.Categorical.from_codes(codes, categories, is_ordered)


def _nullable(node: Any, gaps: bool) -> Any:
    values, mask = (nodes.values(node[name], gaps=gaps) for name in ("values", "mask"))
    if mask.shape != values.shape:
        raise FormatError(f"{node.name!r} has shape {values.shape}, and its mask {mask.shape}")
    mask = mask.astype(bool)
    if nodes.scalar(node, "encoding-type") == "nullable-boolean":
        values = values.astype(bool)
    if values.dtype != object:
        return _NULLABLE.get(values.dtype.kind, pd.arrays.IntegerArray)(values, mask)
    values[mask] = None
    if nodes.scalar(node, "na-value") == "NaN":  # pandas 3 infers its default strings from these
        return np.where(mask, np.nan, values)
    return pd.array(values, dtype="string")


def _by_anndata(node: Any) -> Any:
    from anndata.io import read_elem

    encoding = nodes.scalar(node, "encoding-type")
    unknown = f"{node.name!r} has the encoding {encoding!r}, which can't be read as a column"
    try:
        with warnings.catch_warnings(action="ignore"):
            column = read_elem(node)
    except Exception as error:  # anndata exports no class for an encoding that it lacks
        raise EncodingError(unknown) from error
    if getattr(column, "ndim", None) != 1:
        raise EncodingError(unknown)
    return column


def _from_records(node: Any, uns: Any) -> pd.DataFrame:
    records = nodes.values(node)
    if not records.dtype.names:
        raise FormatError("its annotations are an array without fields, not a data frame")
    columns: dict[str, Any] = {}
    for name in records.dtype.names:
        column = nodes.decoded(np.ascontiguousarray(records[name]))
        columns[name] = _as_in_r(column, node.dtype[name], node)
        if uns is not None and column.dtype.kind in "iu" and f"{name}_categories" in uns:
            labels = nodes.values(uns[f"{name}_categories"])
            if (column < len(labels)).all():  # obs and var shared these, so they may be the other's
                columns[name] = _categorical(name, column, labels, False)
    return pd.DataFrame(columns).set_index(records.dtype.names[0])
