"""Finding the matrices of an AnnData group, in every layout since anndata 0.5."""

from __future__ import annotations

from typing import Any

from ...errors import FormatError, argument, listing
from ...store.layouts.canonical import checked_shape
from ..arrays import Compressed, Dense, Stored
from ..source import choose
from . import nodes, zarr_tree


def matrix_paths(root: Any, wanted: str | None = None) -> dict[str, str]:
    """Each value that `matrix=` may take, and where that matrix is.

    If X or raw is `wanted` and there, the layers aren't looked at, so an odd one does no harm.
    """
    paths = {"X": "X", "raw": "raw.X" if "raw.X" in root else "raw/X"}
    if wanted in paths and _holds_matrix(root, paths[wanted]):
        return {wanted: paths[wanted]}
    paths = {name: path for name, path in paths.items() if _holds_matrix(root, path)}
    if "layers" in root and nodes.is_group(root["layers"]):
        for name, key in nodes.members(root["layers"]).items():
            if _holds_matrix(root, f"layers/{key}"):
                paths[f"layers/{name}"] = f"layers/{key}"
    return paths


def _holds_matrix(root: Any, path: str) -> bool:
    node = root
    for name in path.split("/"):
        if not nodes.is_group(node) or (node := node.get(name)) is None:
            return False
    return nodes.scalar(node, "encoding-type") != "null" and (
        nodes.is_group(node) or bool(node.shape)
    )


def choose_matrix(wanted: str, available: list[str]) -> None:
    if wanted == "X" and "X" not in available:
        remedy = f"Choose one with {argument('matrix')}: {listing(available, 50)}"
        raise FormatError(
            f"it has no matrix X. {remedy if available else 'Nor has it raw or layers.'}"
        )
    choose("matrix", wanted, available)


def stated_layout(group: Any) -> Any:
    return nodes.scalar(group, "encoding-type") or nodes.scalar(group, "h5sparse_format")


def stored_matrix(node: Any, shape: tuple[int, int] | None = None) -> Stored:
    """The matrix at a node. `shape`, from the annotations, stands in for missing attributes."""
    nodes.encoding(node)
    if not nodes.is_group(node):
        sides = node.shape
        if len(sides) == 1 and shape is not None and 1 in shape:  # old anndata flattened these
            return Dense(shape, nodes.values(node).reshape(shape))
        return Dense(checked_shape(sides), nodes.sliceable(node, gaps=True))
    layout = stated_layout(node)
    if layout not in (None, "csr", "csc", "csr_matrix", "csc_matrix"):
        raise nodes.EncodingError(
            f"{node.name!r} is encoded as {layout!r}, and only CSR, CSC and arrays are supported"
        )
    stated = nodes.attribute(node, "shape", nodes.attribute(node, "h5sparse_shape"))
    if stated is None and "shape" in node:
        stated = nodes.values(node["shape"])
    if stated is None and shape is None:
        raise FormatError(f"{node.name!r} doesn't state its shape")
    shape = checked_shape(shape if stated is None else stated)
    indptr, indices = (nodes.sliceable(nodes.child(node, name)) for name in ("indptr", "indices"))
    data = nodes.child(node, "data")
    # A matrix of ones needs none of its values written.
    is_ones = not nodes.is_group(data) and data.dtype.kind in "biuf" and nodes.fill_value(data) == 1
    data = nodes.sliceable(data, gaps=bool(is_ones))
    if layout is None:
        if shape[0] == shape[1]:
            raise FormatError(f"{node.name!r} is square and doesn't say whether it is CSR or CSC")
        layout = "csc" if indptr.shape == (shape[1] + 1,) else "csr"
    matrix = Compressed(layout[:3], shape, indptr, indices, data)
    zarr_tree.check_matrix(matrix)
    return matrix
