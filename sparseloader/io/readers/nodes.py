"""The groups, arrays and attributes of HDF5 and zarr, under one set of functions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...errors import FormatError
from ..source import require_claim
from . import hdf5

# No codec shrinks real offsets, indices or names this much.
_MAX_RATIO = 1 << 15
_ALWAYS_BELIEVED_BYTES = 1 << 27


def is_group(node: Any) -> bool:
    return not hasattr(node, "dtype")


def _is_hdf5(node: Any) -> bool:
    return type(node).__module__.startswith("h5py")


def as_group(node: Any) -> Any:
    if not is_group(node):
        raise FormatError(f"{node.name!r} is an array where a group belongs")
    return node


def child(group: Any, name: str) -> Any:
    if name not in as_group(group):
        raise FormatError(f"{group.name!r} has no {name!r}")
    return group[name]


def attribute(node: Any, name: str, default: Any = None) -> Any:
    """An attribute as plain Python values. Julia writes bytes, and R arrays of one element."""
    value = node.attrs.get(name, default)
    if getattr(value, "shape", ()) is None:  # HDF5's empty value
        return default
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [text(item) for item in value]
    return text(value)


def scalar(node: Any, name: str, default: Any = None) -> Any:
    value = attribute(node, name, default)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def text(value: Any) -> Any:
    if not isinstance(value, bytes):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


def check_length(node: Any, length: int | None) -> None:
    """Refuse an array of another length than its row names, before anything is read."""
    if length is not None and not is_group(node) and (node.shape or (1,))[0] != length:
        raise FormatError(f"{node.name!r} has shape {node.shape}, for {length:,} names")


def sliceable(node: Any, *, gaps: bool = False) -> Any:
    """An array to slice, if the file holds what its header claims. See `hdf5.readable`."""
    if is_group(node):
        raise FormatError(f"{node.name!r} is a group where an array belongs")
    if node.shape is None:
        raise FormatError(f"{node.name!r} is HDF5's empty value where an array belongs")
    if _is_hdf5(node):
        return hdf5.readable(node, gaps=gaps)
    claimed = math.prod(node.shape) * node.dtype.itemsize
    # zarr leaves out chunks that hold only the fill value, so one missing chunk proves nothing.
    if (
        not gaps
        and claimed > _ALWAYS_BELIEVED_BYTES
        and claimed > _MAX_RATIO * node.nbytes_stored()
    ):
        raise FormatError(f"{node.name!r} claims shape {node.shape}, and holds far less than that")
    return node


def values(node: Any, *, gaps: bool = False) -> np.ndarray:
    """A whole array, at least 1-D, in native byte order and with strings as `str` objects."""
    array = sliceable(node, gaps=gaps)
    if gaps:
        n_bytes = math.prod(node.shape) * node.dtype.itemsize
        require_claim(n_bytes, f"{node.name!r} claims shape {node.shape}")
    return decoded(np.atleast_1d(array[:] if array.shape else array[()]))


def decoded(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "UT":
        return array.astype(object)
    if array.dtype.kind in "SO":
        items = array.ravel().tolist()
        try:
            items = list(map(bytes.decode, items))
        except (TypeError, UnicodeDecodeError):
            items = list(map(text, items))
        return np.fromiter(items, object, len(items)).reshape(array.shape)
    if array.dtype.names:
        return array
    labels = dict(array.dtype.metadata or {}).get("enum")
    if labels and {"FALSE", "TRUE"} <= set(labels):  # R's logicals, which may have a third value
        is_true = array == labels["TRUE"]
        known = is_true | (array == labels["FALSE"])
        return is_true if known.all() else np.where(known, is_true, np.array(None))
    return array.astype(np.dtype(array.dtype.str).newbyteorder("="), copy=False)
