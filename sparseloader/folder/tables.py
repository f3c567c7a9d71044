"""`obs` and `var` as Parquet files, described in the manifest and read a column at a time."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import FormatError, naming
from .encodings import Description, decode, encode, from_json, is_null, to_json
from .files import StoredFile

# How pyarrow, pandas and Python refuse values or descriptions that they can't make sense of.
_REFUSALS = (
    pa.ArrowException, ArithmeticError, AttributeError, LookupError, RecursionError, TypeError,
    ValueError,
)  # fmt: skip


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


class _CheckedStream(io.RawIOBase):
    """A file for pyarrow, of which only the pieces that it reads are checked."""

    def __init__(self, file: StoredFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self._file.n_bytes)[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        start, left = self._position, max(self._file.n_bytes - self._position, 0)
        raw = np.empty(left if size is None or size < 0 else min(size, left), np.uint8)
        if not len(raw):
            return b""
        self._file.read_into(start, raw)
        self._position += len(raw)
        self._file.check(start, self._position)
        return raw.tobytes()


@dataclass(frozen=True)
class TableReader:
    """The `ReadTable` of a folder. It holds no open file, and notices if the folder is replaced."""

    values: StoredFile
    categories: StoredFile
    description: Description
    length: int

    @property
    def names(self) -> list[Any]:
        with self._decoding():
            return [from_json(column["name"]) for column in self.description["columns"]]

    def __call__(self, names: Sequence[str] | None) -> pd.DataFrame:
        places = None if names is None else [self.names.index(name) for name in names]
        with self._decoding():
            columns, levels = self.description["columns"], self.description.get("index", [])
            if places is not None:
                columns, levels = [columns[at] for at in places], []
            wanted = [*columns, *levels]
            fields = [str(d["field"]) for d in wanted]
            categorical = [str(d["field"]) for d in wanted if d["encoding"] == "categorical"]
        values = _read(self.values, fields, self.length)
        labels = _read(self.categories, categorical, 1)
        with self._decoding():
            decoded = [
                _decode_categorical(values[d["field"]], labels[d["field"]][0].values, d)
                if d["encoding"] == "categorical"
                else decode(values[d["field"]].combine_chunks(), d)
                for d in wanted
            ]
            frame = pd.DataFrame(
                dict(enumerate(decoded[: len(columns)])), pd.RangeIndex(self.length)
            )
            if names is not None:
                return frame.set_axis(pd.Index(names, object, tupleize_cols=False), axis="columns")
            frame.index, frame.columns = self._index(decoded[len(columns) :]), self._labels()
        return frame

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        """Only the libraries can tell what a description may hold. The checksums were right, so
        the message doesn't call the folder damaged."""
        with naming(self.values.path.parent):
            try:
                yield
            except (FormatError, MemoryError):
                raise
            except _REFUSALS as error:
                raise FormatError(
                    f"this version can't decode {self.values.path.name} as the manifest describes "
                    f"it ({type(error).__name__}: {error})"
                ) from error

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


def _read(file: StoredFile, fields: list[str], n_rows: int) -> pa.Table:
    if not fields:
        return pa.table({})
    try:
        parquet = pq.ParquetFile(_CheckedStream(file.kept_open()), pre_buffer=False)
        if parquet.metadata.num_rows != n_rows:
            raise file.damaged(f"has {parquet.metadata.num_rows:,} rows, not {n_rows:,}")
        return parquet.read(fields, use_threads=False)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        # pyarrow's own OSErrors have no number.
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise file.damaged(f"can't be read as Parquet ({error})") from error
