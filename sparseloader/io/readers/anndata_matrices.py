"""Finding the matrices of an AnnData group, in every layout since anndata 0.5."""

from __future__ import annotations

from typing import Any

from ...errors import FormatError, argument, listing
from ...store.layouts.canonical import checked_shape
from ..arrays import Compressed, Dense, Stored
from ..source import choose
from . import nodes, zarr_tree


def matrix_paths(root: Any) -> dict[str, str]:
    """Each value that `matrix=` may take, and where that matrix is."""
    paths = {"X": "X", "raw": "raw.X" if "raw.X" in root else "raw/X"}
    if "layers" in root and nodes.is_group(root["layers"]):
        paths |= {path: path for path in _layer_paths(root["layers"], "layers")}
    return {name: path for name, path in paths.items() if _holds_matrix(root, path)}


def _layer_paths(group: Any, path: str) -> list[str]:
    paths = []
    for name in sorted(group):
        if (node := group.get(name)) is None:  # a link to nothing
            continue
        is_folder = nodes.is_group(node) and "indptr" not in node and not node.attrs
        # A slash in a layer's name makes a bare group of what comes before it.
        paths += _layer_paths(node, f"{path}/{name}") if is_folder else [f"{path}/{name}"]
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
    if not nodes.is_group(node):
        sides = node.shape
        if len(sides) == 1 and shape is not None and 1 in shape:  # old anndata flattened these
            return Dense(shape, nodes.values(node).reshape(shape))
        return Dense(checked_shape(sides), nodes.sliceable(node, gaps=True))
    layout = stated_layout(node)
    if layout not in (None, "csr", "csc", "csr_matrix", "csc_matrix"):
        raise FormatError(f"{node.name!r} is encoded as {layout!r}, not as CSR, CSC or an array")
    stated = nodes.attribute(node, "shape", nodes.attribute(node, "h5sparse_shape"))
    if stated is None and "shape" in node:
        stated = nodes.values(node["shape"])
    if stated is None and shape is None:
        raise FormatError(f"{node.name!r} doesn't state its shape")
    shape = checked_shape(shape if stated is None else stated)
    indptr, indices, data = (
        nodes.sliceable(nodes.child(node, name)) for name in ("indptr", "indices", "data")
    )
    if layout is None:
        if shape[0] == shape[1]:
            raise FormatError(f"{node.name!r} is square and doesn't say whether it is CSR or CSC")
        layout = "csc" if indptr.shape == (shape[1] + 1,) else "csr"
    matrix = Compressed(layout[:3], shape, indptr, indices, data)
    zarr_tree.check_matrix(matrix)
    return matrix
