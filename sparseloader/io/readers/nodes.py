"""The groups, arrays and attributes of HDF5 and zarr, under one set of functions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...errors import FormatError
from ..source import require_claim
from . import hdf5, zarr_tree

# No codec shrinks real offsets, indices or names this much.
_MAX_RATIO = 1 << 15
_ALWAYS_BELIEVED_BYTES = 1 << 27
# A dense matrix may really be nearly all zeros, so it is believed for longer.
_DENSE_BYTES = 1 << 34
#: The newest version of each of anndata's encodings that is read here.
_NEWEST = {
    **dict.fromkeys(("anndata", "MuData", "raw", "csr_matrix", "csc_matrix"), (0, 1, 0)),
    **dict.fromkeys(("nullable-integer", "nullable-boolean", "nullable-string-array"), (0, 1, 0)),
    **dict.fromkeys(("array", "string-array", "rec-array", "categorical", "dict"), (0, 2, 0)),
    "dataframe": (0, 3, 0),
}
#: The encodings whose children are numbered: the attribute or else the array that has their
#: names, and how their keys start.
_NUMBERED = {
    ("dataframe", "0.3.0"): ("df:columns", "columns", "column"),
    ("dict", "0.2.0"): ("dict:keys", "keys", "item"),
}


class EncodingError(FormatError):
    """A part of a file that may well be valid, in an encoding that isn't read."""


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


def encoding(node: Any) -> str | None:
    """A node's `encoding-type`. A version that is newer than this reader is refused."""
    kind, version = scalar(node, "encoding-type"), scalar(node, "encoding-version")
    if kind is not None and version is not None and str(kind) in _NEWEST:
        parts = str(version).split(".")
        if not all(map(str.isdecimal, parts)) or tuple(map(int, parts)) > _NEWEST[kind]:
            raise EncodingError(
                f"{node.name!r} is a {kind} of encoding-version {version!r}, which is unsupported: "
                f"this version of sparseloader reads up to {'.'.join(map(str, _NEWEST[kind]))}"
            )
    return None if kind is None else str(kind)


def numbered(group: Any) -> list[tuple[str, str]] | None:
    """Each child's name and key, where a group keeps them apart, as anndata 0.14 can."""
    layout = _NUMBERED.get((str(encoding(group)), str(scalar(group, "encoding-version"))))
    if layout is None:
        return None
    names = attribute(group, layout[0])
    if not isinstance(names, list):
        zarr_tree.check_names(node := child(group, layout[1]))
        names = values(node).tolist()
    return [(str(name), f"{layout[2]}_{at}") for at, name in enumerate(names)]


def members(group: Any) -> dict[str, str]:
    """The key of each item of a mapping such as `layers`, by its name."""
    if (pairs := numbered(as_group(group))) is not None:
        return dict(pairs)
    keys = []
    for key in sorted(group):
        if (node := group.get(key)) is None:  # a link to nothing
            continue
        # A slash in a name makes a bare group of what comes before it.
        is_bare = is_group(node) and not node.attrs
        is_bare = is_bare and not any(part in node for part in ("indptr", "_index", "X", "obs"))
        keys += [f"{key}/{rest}" for rest in members(node)] if is_bare else [key]
    return {key: key for key in keys}


def text(value: Any) -> Any:
    if not isinstance(value, bytes):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


def fill_value(node: Any) -> Any:
    """What an array holds where nothing was written."""
    return node.fillvalue if _is_hdf5(node) else node.fill_value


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


def check_dense_claim(node: Any) -> None:
    """Refuse a dense matrix that is slow to read, when its file holds next to none of it."""
    if is_group(node) or (claimed := math.prod(node.shape) * node.dtype.itemsize) <= _DENSE_BYTES:
        return
    if _is_hdf5(node) and (node.is_virtual or node.external):
        return
    stored = node.id.get_storage_size() if _is_hdf5(node) else node.nbytes_stored()
    if claimed > _MAX_RATIO * stored:
        raise FormatError(f"{node.name!r} claims shape {node.shape}, and holds far less than that")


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
