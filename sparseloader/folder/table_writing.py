"""Writing `obs` or `var` as Parquet files, a row group at a time."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..store.annotations import Table
from ..store.pieces import lengthened
from .encodings import Description, encode, to_json
from .tables import file_names

# Minima and maxima would be two fifths of the work of writing.
_PARQUET = {"compression": "zstd", "write_page_checksum": True, "write_statistics": False}
#: A row group lists all of a column's labels if there are no more, and else only its own. Were all
#: always listed, labels that grow with the rows, such as barcodes, would take quadratic work.
_MOST_LISTED = 1 << 12


class _NeedsJsonError(Exception):
    """A field was begun as text, and a later row holds something that text can't."""


def write_table(folder: Path, table: Table) -> Description:
    """Write the two files of a table, and return its description for the manifest."""
    as_json: set[str] = set()
    while True:
        try:
            return _write(folder, table, as_json)
        except _NeedsJsonError as error:
            as_json.add(error.args[0])


def _write(folder: Path, table: Table, as_json: set[str]) -> Description:
    values_path, categories_path = (folder / name for name in file_names(table.kind))
    is_numbered, writer = table.reader.is_numbered, None
    with ExitStack() as stack:
        for group in lengthened(table.pieces()):
            levels = map(
                group.index.get_level_values, range(0 if is_numbered else group.index.nlevels)
            )
            columns = [*group.items(), *((level.name, level) for level in levels)]
            if writer is None:
                n_columns, labels, first = group.shape[1], group.columns, group.index[:2].copy()
                fields = _fields(table.kind, [name for name, _ in columns], n_columns, as_json)
            arrays = pa.table(
                {f.field: f.encoded(c) for f, (_, c) in zip(fields, columns, strict=True)}
            )
            if writer is None:
                file = stack.enter_context(open(values_path, "wb"))
                # Names of rows seldom repeat, so a dictionary of them is work for nothing.
                names = [f.field for f in fields[n_columns:] if f.labels is None]
                repeating = [f.field for f in fields if f.field not in names]
                writer = pq.ParquetWriter(file, arrays.schema, use_dictionary=repeating, **_PARQUET)
                stack.enter_context(writer)
            writer.write_table(arrays)
    lists = {
        f.field: pa.LargeListArray.from_arrays([0, len(f.labels)], f.labels)
        for f in fields
        if f.labels is not None
    }
    with open(categories_path, "wb") as file:
        pq.write_table(pa.table(lists), file, **_PARQUET)
    described = [f.description for f in fields]
    description = {"columns": described[:n_columns], "labels": _describe_labels(labels)}
    if not is_numbered:
        return description | {"index": described[n_columns:]}
    counter = {"start": first.start, "step": first.step, "name": to_json(first.name)}
    return description | {"range": counter}


def _fields(kind: str, names: list[Any], n_columns: int, as_json: set[str]) -> list[_Field]:
    """A field for each column, and then for each level of the index."""
    fields: dict[str, _Field] = {}
    for at, name in enumerate(names):
        fallback = f"_column_{at}" if at < n_columns else "_index"
        # A dot would make a nested name of it. The true name is in the description.
        is_usable = isinstance(name, str) and name.isprintable() and name != ""
        field = name.replace(".", "_") if is_usable else fallback
        while field in fields:
            field += "_"
        fields[field] = _Field(kind, name, field, field in as_json)
    return list(fields.values())


class _Field:
    """Encodes the pieces of one column alike. Its description is final after the last one."""

    def __init__(self, kind: str, name: Any, field: str, as_json: bool) -> None:
        self.field, self._kind, self._name, self._as_json = field, kind, name, as_json
        self.description: Description = {}
        #: Its categories, if it has any.
        self.labels: pa.Array | None = None
        self._has_gaps = False

    def encoded(self, column: pd.Series | pd.Index) -> pa.Array:
        try:
            names = {"name": to_json(self._name), "field": self.field}
            if isinstance(column.dtype, pd.CategoricalDtype):
                return self._categorical(column.array, names)
            array, description = encode(column, self._as_json)
        except TypeError as error:
            raise TypeError(f"{self._kind}[{self._name!r}]: {error}") from error
        self.description = self.description or names | description
        settled, own = (d.get("dense", d) for d in (self.description, description))
        self._as_json = settled["encoding"] == "json"
        if own["encoding"] != settled["encoding"]:
            raise _NeedsJsonError(self.field)
        if own["encoding"] == "text" and array.null_count:  # a null stands for one missing value
            if self._has_gaps and own["missing"] != settled["missing"]:
                raise _NeedsJsonError(self.field)
            settled["missing"], self._has_gaps = own["missing"], True
        return array

    def _categorical(self, column: pd.Categorical, names: Description) -> pa.Array:
        if self.labels is None:
            self.labels, listed = encode(column.categories)
            own = {"encoding": "categorical", "ordered": bool(column.ordered), "categories": listed}
            self.description = names | own
        codes, labels, gaps = column.codes, self.labels, column.codes < 0
        if self.description["categories"]["encoding"] != "text":
            return pa.array(codes, mask=gaps)
        if len(labels) > _MOST_LISTED:
            codes, used = pd.factorize(codes.clip(0))
            labels = labels.take(used)
        # As labels, so that any reader of Parquet shows them.
        return pa.DictionaryArray.from_arrays(pa.array(codes.astype(np.int32), mask=gaps), labels)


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
