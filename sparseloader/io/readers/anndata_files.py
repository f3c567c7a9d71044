"""AnnData and MuData on disk. HDF5 and zarr hold the same tree, so one reader serves both."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...errors import FormatError, argument, listing, warn
from ...kernels.csr import Csr
from ...store.annotations import Table
from ...store.pieces import Names, PieceReader, piece_lengths, spans
from ..source import ChoiceError, Part, Request, Source, blaming, choose
from . import Option, Probe, Reader, hdf5, nodes, zarr_tree
from .anndata_frames import OpenFrame, as_frame, read_frame
from .anndata_matrices import choose_matrix, matrix_paths, stated_layout, stored_matrix
from .obsm import checked_array

Opener = Callable[[Path], AbstractContextManager[Any]]


def _recognises(opened: Opener, mudata: bool, probe: Probe) -> bool:
    if not (probe.container == "hdf5" if opened is hdf5.opened else zarr_tree.recognises(probe)):
        return False
    with opened(probe.path) as root:
        is_anndata = any(name in root for name in ("X", "obs", "var", "layers", "raw.X", "mod"))
        return is_anndata and not is_loom(root) and _is_mudata(root) == mudata


def is_loom(root: Any) -> bool:
    """Its `layers` would pass for AnnData's, and are genes by cells."""
    return "row_attrs" in root and "X" not in root


def _is_mudata(root: Any) -> bool:
    return "mod" in root and "X" not in root


def _read(opened: Opener, path: Path, request: Request, modality: str | None = None) -> Source:
    with opened(path) as file:
        root = _modality(file, modality)
        paths = matrix_paths(root, request.matrix)
        choose_matrix(request.matrix, list(paths))
        where = paths[request.matrix]
        if request.matrix == "raw" and "raw" in root:
            nodes.encoding(root["raw"])
        var_path = where.replace("X", "var") if request.matrix == "raw" else "var"
        obs, var = (
            (_Streamed.of(kind, opened, path, modality, root, key) if streams else None)
            or _read_table(kind, root, key, path)
            for kind, key, streams in (
                ("obs", "obs", request.streams_obs),
                ("var", var_path, request.streams_var),
            )
        )
        expected = None if obs is None or var is None else (obs.length, var.length)
        matrix = stored_matrix(root[where], expected)
        shape, stored = matrix.shape, matrix.stored
        tables = _table("obs", obs, shape, 0), _table("var", var, shape, 1)
        obsm, labels = {}, {}
        for name in request.obsm or request.shared_obsm:
            with suppress(*() if request.obsm else (FormatError,)), blaming(path, "pandas"):
                array = _obsm_array(root, name, shape[0])
                obsm[name] = checked_array(name, array, shape[0], FormatError)
                if isinstance(array, pd.DataFrame):
                    labels[name] = array.columns
                    tables[0].check_order(array, f"obsm[{name!r}] of {path}")

    def blocks() -> Iterator[Csr]:
        with opened(path) as file:
            node = _modality(file, modality)[where]
            nodes.check_dense_claim(node)
            matrix = stored_matrix(node, expected)
            if (matrix.shape, matrix.stored) != (shape, stored):
                raise FormatError("the file changed while it was being read")
            yield from matrix.blocks(request.scratch)

    return Source(str(path), shape, blocks, stored, *tables, obsm, labels)


def _parts(opened: Opener, path: Path) -> list[Part]:
    found = []
    with opened(path) as file:
        for modality in sorted(_modalities(file)) if _is_mudata(file) else [None]:
            root = _modality(file, modality)
            obsm: tuple[str, ...] = ()
            with suppress(nodes.EncodingError):
                obsm = tuple(_obsm_names(root))
            for name, where in matrix_paths(root).items():
                choice = ({"modality": modality} if modality else {}) | {"matrix": name}
                found.append(Part(choice, *_kept_as(root[where]), obsm))
        if not found:
            choose_matrix("X", [])
    return found


def _reader(name: str, opened: Opener, mudata: bool) -> Reader:
    quietly = zarr_tree.quietly()
    return Reader(
        name,
        quietly(partial(_recognises, opened, mudata)),
        quietly(partial(_read, opened)),
        quietly(partial(_parts, opened)),
        options=(Option("modality", "h5mu files"),) if mudata else (),
        has_layers=True,
        has_obsm=True,
    )


H5AD = _reader("h5ad", hdf5.opened, mudata=False)
H5MU = _reader("h5mu", hdf5.opened, mudata=True)
ZARR = _reader("AnnData zarr", zarr_tree.opened, mudata=False)
MUDATA_ZARR = _reader("MuData zarr", zarr_tree.opened, mudata=True)


def _kept_as(node: Any) -> tuple[str, str]:
    """A matrix's layout and value type."""
    if not nodes.is_group(node):
        return "dense", str(node.dtype)
    layout = str(stated_layout(node) or "sparse").removesuffix("_matrix")
    return layout, str(nodes.child(node, "data").dtype)


def _modalities(root: Any) -> dict[str, str]:
    group = nodes.as_group(root["mod"])
    return dict(nodes.numbered(group) or ((key, key) for key in group))


def _modality(root: Any, wanted: str | None) -> Any:
    nodes.encoding(root)
    if not _is_mudata(root):
        return root
    names = sorted(keys := _modalities(root))
    if wanted is None and len(names) != 1:
        raise ChoiceError(
            "it is a MuData file. "
            f"Choose a modality with {argument('modality')}: {listing(names, 50)}"
        )
    choose("modality", names[0] if wanted is None else wanted, names)
    group = nodes.as_group(nodes.child(root["mod"], keys[wanted or names[0]]))
    nodes.encoding(group)
    return group


def _leave_out(path: Path, error: FormatError) -> None:
    warn(f"{path}: {error}. It is left out.")


def _read_table(kind: str, root: Any, key: str, path: Path) -> Table | None:
    if key not in root:
        return None
    uns = nodes.as_group(root["uns"]) if not nodes.is_group(root[key]) and "uns" in root else None
    with blaming(path, "pandas"):  # which checks that the arrays of a column go together
        frame = read_frame(root[key], uns, partial(_leave_out, path))
    is_absent = frame.shape == (0, 0) and isinstance(frame.index, pd.RangeIndex)
    return None if is_absent else Table(kind, frame)


def _table(kind: str, table: Table | None, shape: tuple[int, int], axis: int) -> Table:
    if table is None:
        return Table.of(kind, None, shape[axis])
    if table.length != shape[axis]:
        raise FormatError(f"the matrix has shape {shape}, and {kind} has {table.length:,} entries")
    return table


@dataclass(frozen=True, eq=False)
class _Streamed(PieceReader):
    """A table that stays in its file."""

    opened: Opener
    path: Path
    modality: str | None
    key: str
    length: int
    kept: tuple[str, ...]

    @classmethod
    def of(
        cls, kind: str, opened: Opener, path: Path, modality: str | None, root: Any, key: str
    ) -> Table | None:
        """None for the forms that are read whole: one array, no index, or a name used twice."""
        if key not in root or not nodes.is_group(root[key]):
            return None
        with blaming(path, "pandas"):
            frame = OpenFrame(root[key])
            if not frame.length or len(set(frame.names)) < len(frame.names):
                return None
            columns = frame.columns(None, partial(_leave_out, path))
        kept = tuple(sys.intern(str(name)) for name, _ in columns)
        return Table(kind, cls(opened, path, modality, key, frame.length, kept))

    @property
    def names(self) -> list[Any]:
        return list(self.kept)

    def may_mix_types(self, name: Any) -> bool:
        return False

    def pieces(self, names: Names, rows: np.ndarray | None, index: bool) -> Iterator[pd.DataFrame]:
        with ExitStack() as stack:
            with zarr_tree.quietly():
                file = stack.enter_context(self.opened(self.path))
                stack.enter_context(blaming(self.path, "pandas"))
                frame = OpenFrame(nodes.child(_modality(file, self.modality), self.key))
                if frame.length != self.length or not set(self.kept) <= set(frame.names):
                    raise FormatError("the file changed while it was being read")
                columns = frame.columns(self.kept if names is None else names)
            lengths = piece_lengths(self.length)
            for at, start, own in [*spans(lengths, rows)] or [(0, 0, rows)]:
                length = lengths[at] if own is None else int(own.max(initial=0)) + 1
                run = slice(start, start + length)
                with zarr_tree.quietly():
                    labels = frame.index(run) if index else pd.RangeIndex(length)
                    piece = as_frame([(name, _typed(read(run))) for name, read in columns], labels)
                yield piece if own is None else piece.take(own)


def _typed(values: Any) -> Any:
    """Missing values alone are text too, as they are in a column's other pieces."""
    is_untyped = values.dtype == object and pd.isna(values[:1]).all() and pd.isna(values).all()
    return pd.array(values, pd.Series([""]).dtype) if is_untyped else values


def _obsm_names(root: Any) -> dict[str, str]:
    if "obsm" not in root:
        return {}
    if nodes.is_group(root["obsm"]):
        return nodes.members(root["obsm"])
    return {name: name for name in root["obsm"].dtype.names or ()}


def _obsm_array(root: Any, name: str, n_rows: int) -> Any:
    """An array, a data frame or a sparse matrix."""
    keys = _obsm_names(root)
    if not any(key.startswith(f"{name}/") for key in keys.values()):  # else a bare data frame
        choose("obsm array", name, keys)
    if not nodes.is_group(root["obsm"]):
        return nodes.values(root["obsm"])[name]
    node = nodes.child(root["obsm"], keys.get(name, name))
    kind = nodes.encoding(node)
    if nodes.is_group(node):
        is_sparse = kind != "dataframe" and "indptr" in node
        return stored_matrix(node) if is_sparse else read_frame(node)
    if (node.shape or ())[:1] != (n_rows,):
        raise FormatError(f"obsm[{name!r}] has shape {node.shape}, for {n_rows:,} rows")
    return nodes.values(node, gaps=True)
