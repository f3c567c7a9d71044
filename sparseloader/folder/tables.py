"""`obs` and `var` as Parquet files, described in the manifest and read a column at a time."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import FormatError
from ..io.source import blaming
from .encodings import Description, decode, encode, is_null
from .files import StoredFile
from .objects import from_json, to_json

# Past this size, a read of some columns relies on Parquet's checksums of their pages.
_ALWAYS_VERIFIED_BYTES = 1 << 26


def file_names(kind: str) -> tuple[str, str]:
    return f"{kind}.parquet", f"{kind}.categories.parquet"


def write_table(folder: Path, kind: str, frame: pd.DataFrame) -> Description:
    """Write the two files of a table, and return its description for the manifest."""
    fields: dict[str, pa.Array] = {}
    categories: dict[str, pa.Array] = {}

    def add(column: pd.Series | pd.Index, name: Any, fallback: str) -> Description:
        # A dot would make a nested name of it. The true name is in the description.
        is_usable = isinstance(name, str) and name.isprintable() and name != ""
        field = name.replace(".", "_") if is_usable else fallback
        while field in fields:
            field += "_"
        try:
            if isinstance(column.dtype, pd.CategoricalDtype):
                fields[field], categories[field], description = _encode_categorical(column.array)
            else:
                fields[field], description = encode(column)
            return {"name": to_json(name), "field": field, **description}
        except TypeError as error:
            raise TypeError(f"{kind}[{name!r}]: {error}") from error

    columns = [
        add(column, name, f"_column_{at}") for at, (name, column) in enumerate(frame.items())
    ]
    index = frame.index
    description: Description = {"columns": columns, "labels": _describe_labels(frame.columns)}
    if isinstance(index, pd.RangeIndex):
        description["range"] = {
            "start": index.start,
            "step": index.step,
            "name": to_json(index.name),
        }
    else:
        levels = map(index.get_level_values, range(index.nlevels))
        description["index"] = [add(level, level.name, "_index") for level in levels]
    for name, table in zip(file_names(kind), (fields, categories), strict=True):
        with open(folder / name, "wb") as file:
            pq.write_table(pa.table(table), file, compression="zstd", write_page_checksum=True)
    return description


def _describe_labels(labels: pd.Index) -> Description:
    if labels.nlevels > 1:
        kind = "levels"
    elif labels.dtype == object or isinstance(labels.dtype, pd.StringDtype):
        kind = labels.dtype.name
    elif labels.dtype.kind == "i" and labels.equals(pd.RangeIndex(len(labels))):
        kind = "range"
    else:
        kind = "inferred"
    return {"kind": kind, "names": to_json(list(labels.names))}


def _encode_categorical(column: pd.Categorical) -> tuple[pa.Array, pa.Array, Description]:
    labels, description = encode(column.categories)
    array = pa.array(column.codes, mask=column.codes < 0)
    if description["encoding"] == "text":  # so that any reader of Parquet shows the labels
        array = pa.DictionaryArray.from_arrays(array.cast(pa.int32()), labels)
    listed = pa.LargeListArray.from_arrays([0, len(labels)], labels)
    return (
        array,
        listed,
        {"encoding": "categorical", "ordered": bool(column.ordered), "categories": description},
    )


def _decode_categorical(
    array: pa.ChunkedArray, labels: pa.Array, description: Description
) -> pd.Series:
    categories = _as_index(decode(labels, description["categories"]))
    pieces = [np.empty(0, np.int8)]
    for chunk in array.chunks:  # each row group has a dictionary of its own
        is_text = pa.types.is_dictionary(chunk.type)
        codes = (chunk.indices if is_text else chunk).fill_null(-1).to_numpy()
        if is_text:
            known = categories.get_indexer(chunk.dictionary.to_numpy(zero_copy_only=False))
            codes = np.append(known, -1).astype(np.min_scalar_type(-len(categories) - 1))[codes]
        if not np.array_equal(codes < 0, is_null(chunk)):
            raise FormatError(
                f"{description['field']!r} has labels that aren't among its categories"
            )
        pieces.append(codes)
    return pd.Series(
        pd.Categorical.from_codes(np.concatenate(pieces), categories, description["ordered"])
    )


def _as_index(column: pd.Series, name: Any = None) -> pd.Index:
    return pd.Index(column.array, dtype=column.dtype, name=name, tupleize_cols=False)


def stamp(path: Path | int) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class TableReader:
    """The `ReadTable` of a folder. It holds no open file, and notices if the folder is replaced."""

    values: StoredFile
    categories: StoredFile
    description: Description
    length: int
    #: `stamp` of `values` when the folder was opened.
    opened_as: tuple[int, int, int]

    @property
    def names(self) -> list[Any]:
        return [from_json(column["name"]) for column in self.description["columns"]]

    def __call__(self, names: Sequence[str] | None) -> pd.DataFrame:
        columns, levels = self.description["columns"], self.description.get("index", [])
        if names is not None:
            columns, levels = [columns[self.names.index(name)] for name in names], []
        with blaming(self.values.path.parent):
            decoded = self._columns([*columns, *levels], whole=names is None)
            frame = pd.DataFrame(
                dict(enumerate(decoded[: len(columns)])), pd.RangeIndex(self.length)
            )
            if names is not None:
                return frame.set_axis(pd.Index(names, object, tupleize_cols=False), axis="columns")
            frame.index, frame.columns = self._index(decoded[len(columns) :]), self._labels()
        return frame

    def _columns(self, wanted: list[Description], whole: bool) -> list[pd.Series]:
        values = self._read(self.values, [d["field"] for d in wanted], whole)
        if wanted and len(values) != self.length:
            raise FormatError(
                f"{self.values.path.name} has {len(values):,} rows, not {self.length:,}"
            )
        categorical = [d["field"] for d in wanted if d["encoding"] == "categorical"]
        labels = self._read(self.categories, categorical, whole=True)
        return [
            _decode_categorical(values[d["field"]], labels[d["field"]][0].values, d)
            if d["encoding"] == "categorical"
            else decode(values[d["field"]].combine_chunks(), d)
            for d in wanted
        ]

    def _read(self, stored: StoredFile, fields: list[str], whole: bool) -> pa.Table:
        if not fields:
            return pa.table({})
        try:
            stored.check_size()
            with open(stored.path, "rb") as file:
                is_small = stored.n_bytes <= _ALWAYS_VERIFIED_BYTES
                if whole or is_small or stamp(file.fileno()) != self.opened_as:
                    stored.verify(file)
                parquet = pq.ParquetFile(file, page_checksum_verification=True)
                return parquet.read(fields, use_threads=False)
        except FormatError as error:
            raise FormatError(
                f"{error} Annotations are read when first used, so if the folder has been moved "
                "or replaced since it was loaded, load it again."
            ) from None

    def _index(self, levels: list[pd.Series]) -> pd.Index:
        if "range" in self.description:
            start, step, name = (
                self.description["range"][key] for key in ("start", "step", "name")
            )
            return pd.RangeIndex(start, start + step * self.length, step, name=from_json(name))
        names = [from_json(level["name"]) for level in self.description["index"]]
        indexes = list(map(_as_index, levels, names))
        return indexes[0] if len(indexes) == 1 else pd.MultiIndex.from_arrays(indexes)

    def _labels(self) -> pd.Index:
        labels = self.description["labels"]
        kind, names = labels["kind"], from_json(labels["names"])
        if kind == "levels":
            return pd.MultiIndex.from_tuples(self.names, names=names)
        if kind == "range":
            return pd.RangeIndex(len(self.names), name=names[0])
        # pandas infers "str" from the names, unless there are none.
        dtype = {"object": object, "string": "string", "str": None if self.names else str}.get(kind)
        return pd.Index(self.names, dtype, name=names[0], tupleize_cols=False)
