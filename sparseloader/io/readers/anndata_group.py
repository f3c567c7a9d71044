"""AnnData and MuData on disk. HDF5 and zarr hold the same tree, so one reader serves both."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...errors import FormatError, listing
from ...kernels.csr import Csr
from ...store.annotations import Table
from ..source import ChoiceError, Part, Request, Source, choose
from . import nodes
from .anndata_frames import read_frame
from .anndata_matrices import choose_matrix, matrix_paths, stated_layout, stored_matrix
from .memory import dense_copy, frame_values, per_row_arrays

Opener = Callable[[Path], AbstractContextManager[Any]]


def recognises(root: Any) -> bool:
    return any(name in root for name in ("X", "obs", "var", "layers", "raw.X", "mod"))


def is_mudata(root: Any) -> bool:
    return "mod" in root and "X" not in root


def read(opened: Opener, path: Path, request: Request) -> Source:
    with opened(path) as file:
        root = _modality(file, request.modality)
        paths = matrix_paths(root)
        choose_matrix(request.matrix, list(paths))
        where = paths[request.matrix]
        var_path = where.replace("X", "var") if request.matrix == "raw" else "var"
        obs, var = _frame(root, "obs", path), _frame(root, var_path, path)
        expected = None if obs is None or var is None else (len(obs), len(var))
        matrix = stored_matrix(root[where], expected)
        shape, stored = matrix.shape, matrix.stored
        tables = _table("obs", obs, shape, 0), _table("var", var, shape, 1)
        for name in request.obsm or ():
            choose("obsm array", name, _obsm_names(root))
        arrays = {name: _obsm_array(root["obsm"], name, shape[0]) for name in request.obsm or ()}
        try:
            obsm = per_row_arrays(arrays, shape[0])
        except ValueError as error:
            raise FormatError(str(error)) from None

    def blocks() -> Iterator[Csr]:
        with opened(path) as file:
            matrix = stored_matrix(_modality(file, request.modality)[where], expected)
            if (matrix.shape, matrix.stored) != (shape, stored):
                raise FormatError("the file changed while it was being read")
            yield from matrix.blocks(request.scratch)

    return Source(str(path), shape, blocks, stored, *tables, obsm)


def parts(opened: Opener, path: Path) -> list[Part]:
    found = []
    with opened(path) as file:
        for modality in sorted(file["mod"]) if is_mudata(file) else [None]:
            root = _modality(file, modality)
            for name, where in matrix_paths(root).items():
                choice = ({"modality": modality} if modality else {}) | {"matrix": name}
                found.append(Part(choice, *_kept_as(root[where]), tuple(_obsm_names(root))))
        if not found:
            choose_matrix("X", [])
    return found


def _kept_as(node: Any) -> tuple[str, str]:
    """A matrix's layout and value type."""
    if not nodes.is_group(node):
        return "dense", str(node.dtype)
    layout = str(stated_layout(node) or "sparse").removesuffix("_matrix")
    return layout, str(nodes.child(node, "data").dtype)


def _modality(root: Any, wanted: str | None) -> Any:
    if not is_mudata(root):
        return root
    names = sorted(root["mod"])
    if wanted is None and len(names) != 1:
        raise ChoiceError(
            f"it is a MuData file. Choose a modality with modality=: {listing(names, 50)}"
        )
    choose("modality", names[0] if wanted is None else wanted, names)
    return root["mod"][wanted or names[0]]


def _frame(root: Any, key: str, path: Path) -> pd.DataFrame | None:
    def leave_out(error: FormatError) -> None:
        warnings.warn(f"{path}: {error}. It is left out.", stacklevel=1)

    if key not in root:
        return None
    uns = root["uns"] if not nodes.is_group(root[key]) and "uns" in root else None
    frame = read_frame(root[key], uns, leave_out)
    return None if frame.shape == (0, 0) and isinstance(frame.index, pd.RangeIndex) else frame


def _table(kind: str, frame: pd.DataFrame | None, shape: tuple[int, int], axis: int) -> Table:
    if frame is None:
        return Table.of(kind, None, shape[axis])
    if len(frame) != shape[axis]:
        raise FormatError(f"the matrix has shape {shape}, and {kind} has {len(frame):,} entries")
    return Table(kind, frame)


def _obsm_names(root: Any) -> list[str]:
    if "obsm" not in root:
        return []
    return (
        sorted(root["obsm"])
        if nodes.is_group(root["obsm"])
        else list(root["obsm"].dtype.names or ())
    )


def _obsm_array(obsm: Any, name: str, n_rows: int) -> np.ndarray:
    if not nodes.is_group(obsm):
        return nodes.values(obsm)[name]
    node = obsm[name]
    is_frame = nodes.scalar(node, "encoding-type") == "dataframe"
    if nodes.is_group(node) and (is_frame or "indptr" not in node):
        return frame_values(read_frame(node))
    array = stored_matrix(node) if nodes.is_group(node) else node
    if array.shape[:1] != (n_rows,):
        raise FormatError(f"obsm[{name!r}] has shape {array.shape}, for {n_rows:,} rows")
    return dense_copy(array) if nodes.is_group(node) else nodes.values(node, gaps=True)
