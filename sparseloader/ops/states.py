"""What is saved of something fitted: a nest of plain values and tensors, and a file of one.

The file is a zip archive without compression, so each member has a checksum. It holds the nest as
JSON, and each tensor as a `.npy` member. docs/recipes.md describes it.
"""

from __future__ import annotations

import io
import json
import math
import os
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import FormatError
from ..store.layouts.canonical import MAX_COLUMNS
from ..store.names import as_text
from ..store.views.steps import is_unnamed

VERSION = 1
_JSON = "state.json"
_FLOATS = (torch.float32, torch.float64)


def header(kind: str) -> dict[str, Any]:
    return {"format": f"sparseloader.{kind}", "version": VERSION}


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def of_names(names: pd.Index) -> int | list[Any]:
    """Columns' names as whole numbers, or as text and None; or just how many, if they have none."""
    if is_unnamed(names):
        return len(names)
    if names.inferred_type == "integer" and not names.hasnans:
        return [int(name) for name in names]
    absent = names.to_flat_index().isna()
    return [None if gap else str(name) for name, gap in zip(as_text(names), absent, strict=True)]


def of_var(var: pd.DataFrame) -> dict[str, Any]:
    """The index, and the columns of text that could be the names instead."""
    others = {
        label: of_names(pd.Index(column))
        for label, column in var.items()
        if isinstance(label, str)
        and pd.Index(np.asarray(column, object)).inferred_type == "string"
        and column.nunique() > 0.9 * len(column)
    }
    return {"names": of_names(var.index), "other_names": others}


class Fields:
    """Reads a mapping that came from outside. Kernels trust what passes here."""

    def __init__(self, given: Any, where: str) -> None:
        if not isinstance(given, Mapping):
            raise FormatError(f"{where} is {type(given).__name__}, and should be a mapping")
        self._given, self._where = given, where

    @classmethod
    def of(cls, state: Any, kind: str) -> Fields:
        fields = cls(state, "the state")
        found, wanted = state.get("format"), header(kind)["format"]
        if not isinstance(found, str) or found != wanted:
            raise FormatError(f"it isn't a saved {kind}: its format is {found!r}, not {wanted!r}")
        if (version := fields.whole("version", 1)) > VERSION:
            raise FormatError(
                f"it has format version {version}, and this sparseloader reads up to {VERSION}. "
                "Upgrade sparseloader."
            )
        return fields

    def damaged(self, key: str, should: str) -> FormatError:
        return FormatError(f"it is damaged: {key!r} in {self._where} should be {should}")

    def get(self, key: str, *kinds: type) -> Any:
        value = self._given.get(key, ...)
        if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
            raise self.damaged(key, " or ".join(kind.__name__ for kind in kinds))
        return value

    def is_none(self, key: str) -> bool:
        return self._given.get(key, ...) is None

    def choice(self, key: str, choices: Any) -> Any:
        if (value := self.get(key, str, type(None))) not in choices:
            raise FormatError(
                f"{key!r} in {self._where} is {value!r}, which this sparseloader doesn't know. It "
                "is damaged, or else a newer sparseloader wrote it."
            )
        return value

    def whole(self, key: str, least: float = -math.inf, most: float = math.inf) -> int:
        if not least <= (value := self.get(key, int)) <= most:
            raise self.damaged(key, f"from {least} to {most}")
        return value

    def number(self, key: str, may_be_zero: bool = False) -> float:
        value = self.get(key, float, int)
        if not 0 <= value <= np.finfo(float).max.item() or not (value or may_be_zero):
            raise self.damaged(key, "positive and finite")
        return float(value)

    def tensor(self, key: str, *shape: int | None, types: tuple[Any, ...] = _FLOATS) -> Tensor:
        """A finite copy on the host. None stands for any length."""
        value = self.get(key, Tensor)
        fits = value.ndim == len(shape) and all(
            n in (None, m) for n, m in zip(shape, value.shape, strict=True)
        )
        is_plain = value.layout == torch.strided and value.dtype in types and not value.is_meta
        if not (fits and is_plain and bool(value.isfinite().all())):
            lengths = " x ".join("any" if n is None else str(n) for n in shape)
            raise self.damaged(key, f"{lengths} finite values of {' or '.join(map(str, types))}")
        return on_host(value).contiguous()

    def names(self, key: str, length: int | None = None) -> pd.Index:
        value = self.get(key, int, list)
        if isinstance(value, int):
            names = pd.RangeIndex(self.whole(key, 0, MAX_COLUMNS))
        elif value and all(type(name) is int for name in value):
            names = pd.Index(value)
        elif all(isinstance(name, str | None) for name in value):
            names = pd.Index([np.nan if name is None else name for name in value], dtype=object)
        else:
            raise self.damaged(key, "a list of names")
        if length not in (None, len(names)):
            raise self.damaged(key, f"{length:,} names")
        return names

    def var(self, key: str, length: int | None = None) -> pd.DataFrame:
        fields = Fields(self.get(key, Mapping), repr(key))
        names, given = fields.names("names", length), fields.get("other_names", Mapping)
        others = Fields(given, "'other_names'")
        return pd.DataFrame({label: others.names(label, len(names)) for label in given}, names)


def write(state: Mapping[str, Any], path: str | os.PathLike[str], overwrite: bool) -> None:
    """The file appears whole or not at all."""
    path = Path(path).expanduser()
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Pass overwrite=True to replace it.")
    members: dict[str, bytes] = {}

    def put(tensor: Tensor) -> dict[str, str]:
        np.save(buffer := io.BytesIO(), tensor.numpy(), allow_pickle=False)
        members[name := f"{len(members)}.npy"] = buffer.getvalue()
        return {"npy": name}

    text = json.dumps(state, default=put).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            for name, data in {_JSON: text, **members}.items():
                archive.writestr(zipfile.ZipInfo(name), data)  # undated, so equal states are equal
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> Any:
    with Path(path).expanduser().open("rb") as file:
        try:
            return _state_in(zipfile.ZipFile(file), os.fstat(file.fileno()).st_size)
        except Exception as error:  # zipfile, json and numpy have many ways to fail on bad bytes
            raise FormatError(
                f"it is damaged, or wasn't written by the save() of a Recipe or a PCA: {error}"
            ) from error


def _state_in(archive: zipfile.ZipFile, n_bytes: int) -> Any:
    if sum(member.file_size for member in archive.infolist()) > n_bytes:
        raise ValueError("its members claim more bytes than it has")
    unread = set(archive.namelist())

    def fetch(mapping: dict[str, Any]) -> Any:
        if not isinstance(name := mapping.get("npy"), str):
            return mapping
        unread.remove(name)
        data = io.BytesIO(archive.read(name))  # all of it, which checks its checksum
        return torch.from_numpy(np.lib.format.read_array(data, allow_pickle=False))

    return json.loads(archive.read(_JSON), object_hook=fetch)
