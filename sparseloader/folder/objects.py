"""Python objects in annotations, as JSON that gives back the same types. Nothing is pickled."""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
# Types that a string describes in full: how to write it, and how to read it.
_AS_TEXT: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (Decimal, str, Decimal),
    "timestamp": (pd.Timestamp, pd.Timestamp.isoformat, pd.Timestamp),
    "timedelta": (pd.Timedelta, pd.Timedelta.isoformat, pd.Timedelta),
    "datetime": (dt.datetime, dt.datetime.isoformat, dt.datetime.fromisoformat),
    "date": (dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "time": (dt.time, dt.time.isoformat, dt.time.fromisoformat),
    "na": (type(pd.NA), str, lambda _: pd.NA),
    "nat": (type(pd.NaT), str, lambda _: pd.NaT),
}
_TAGS = {kind: tag for tag, (kind, _, _) in _AS_TEXT.items()}


def to_json(value: Any) -> Any:
    """JSON's own types as they are, and any other as ``{tag: content}``."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, str):
        return str.__str__(value) if kind is not np.str_ else str(value)
    if kind in _TAGS:
        return {_TAGS[kind]: _AS_TEXT[_TAGS[kind]][1](value)}
    if kind is list:
        return [to_json(item) for item in value]
    if kind in _CONTAINERS.values():
        return {kind.__name__: [to_json(item) for item in value]}
    if kind is dict:
        return {"dict": [[to_json(key), to_json(item)] for key, item in value.items()]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUO":
        return {"numpy": [value.dtype.str, list(value.shape), to_json(value.ravel().tolist())]}
    raise TypeError(f"a store folder can't hold {kind.__name__} objects. Convert them to strings.")


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag in _AS_TEXT:
        return _AS_TEXT[tag][2](content)
    if tag == "numpy":
        dtype, shape, items = from_json(content)
        return np.fromiter(items, dtype, len(items)).reshape(shape)[()]
    return {**_CONTAINERS, "dict": dict}[tag](from_json(content))
