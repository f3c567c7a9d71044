"""10x Genomics matrices, from Cell Ranger 1 on.

An mtx folder has a Matrix Market file and two lists of names, under any prefix. An HDF5 file is
features by barcodes, compressed by barcode: the same arrays as CSR with cells for rows.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...errors import FormatError, argument, listing
from ...folder.manifest import names_the_format
from ...kernels.csr import Csr
from ...store.annotations import Table
from ...store.layouts.canonical import checked_shape
from ..arrays import Compressed
from ..source import ChoiceError, Part, Request, Source, blaming, choose, with_columns
from . import Option, Probe, Reader, checked_names, hdf5, matrix_market, nodes, text

_TSV_COLUMNS = ("gene_symbols", "feature_types", "chromosome", "start", "end")
_COMPRESSED = r"(\.gz|\.bz2|\.xz)?"
_ARRAYS = ("indptr", "indices", "data")
_NOT_ANNOTATIONS = {*_ARRAYS, "shape", "barcodes", "genes", "gene_names", "_all_tag_keys", "id"}
# The names that scanpy gives them.
_RENAMED = {"name": "gene_symbols", "feature_type": "feature_types"}


def _is_folder(probe: Probe) -> bool:
    is_possible = probe.container in ("folder", "absent") and not names_the_format(probe.path)
    return is_possible and bool(_matrices_at(probe.path))


def _matrices_at(path: Path) -> list[Path]:
    """The matrices in a folder. A path that doesn't exist is taken as the start of their names."""
    folder, start = (path, "") if path.is_dir() else (path.parent, path.name)
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    found: dict[str, Path] = {}  # a file beside its own gzipped copy counts once
    # Only a separator may follow a prefix, or sample S1 would stand for S11.
    rest = ".*" if not start else "([._ -]?matrix.*)" + "?" * ("matrix" in start.lower())
    for name in names:
        match = re.fullmatch(rf"(?is)({re.escape(start)}{rest}\.mtx){_COMPRESSED}", name)
        if match and not name.startswith("._"):
            found.setdefault(match[1], folder / name)
    return list(found.values())


def _read_folder(path: Path, request: Request, **chosen: Any) -> Source:
    matrix, prefix = _sample(path)
    barcodes_file = _beside(matrix, prefix, "barcodes.tsv")
    features_file = _beside(matrix, prefix, "features.tsv", "genes.tsv", "peaks.bed")
    barcodes, features = _lines(barcodes_file, '","'), _lines(features_file, ",", ";")
    if "peaks.bed" in features_file.name:
        features = [["{}:{}-{}".format(*row)] * 2 + ["Peaks"] for row in features if len(row) > 2]
    source = matrix_market.read(matrix, request, transpose=True)
    shape = len(barcodes), len(features)
    if source.shape != shape == source.shape[::-1]:  # written by hand, with cells for rows
        source = matrix_market.read(matrix, request)
    if source.shape != shape:
        raise FormatError(
            f"{matrix.name} has {source.shape[1]:,} features and "
            f"{source.shape[0]:,} barcodes, but {features_file.name} has {shape[1]:,} lines and "
            f"{barcodes_file.name} {shape[0]:,}. Those files take one name a line, with no header."
        )
    obs, var = Table("obs", _frame(barcodes, ())), Table("var", _frame(features, _TSV_COLUMNS))
    return _with_features(replace(source, name=str(path), obs=obs, var=var), **chosen)


def _folder_parts(path: Path) -> list[Part]:
    return matrix_market.parts(_sample(path)[0])


def _sample(path: Path) -> tuple[Path, str]:
    matrices = _matrices_at(path)
    listed = " ".join(os.listdir(matrices[0].parent)).lower()

    def is_sample(name: str) -> bool:
        barcodes = name.partition(".mtx")[0].replace("matrix", "barcodes") + ".tsv"
        return "matrix.mtx" in name or ("matrix" in name and barcodes in listed)

    named = [matrix for matrix in matrices if is_sample(matrix.name.lower())] or matrices
    prefixes = [re.sub(rf"(?i)(matrix)?\.mtx{_COMPRESSED}$", "", matrix.name) for matrix in named]
    if len(named) > 1:
        prefixes = [prefix or "matrix" for prefix in prefixes]
        raise FormatError(
            "it holds several samples. Give the folder followed by one's prefix, "
            f"or a list of such paths: {listing(str(named[0].parent / p) for p in prefixes)}"
        )
    return named[0], prefixes[0]


def _beside(matrix: Path, prefix: str, *endings: str) -> Path:
    """The matrix's list of names, by the first of `endings` that some file has."""
    names = sorted(os.listdir(matrix.parent))
    before, word, after = prefix.rpartition("matrix")
    for ending in endings if word else ():  # the sample's name comes last: matrix_S1.mtx
        pattern = re.escape(before + ending.replace(".", f"{after}.")) + _COMPRESSED
        if found := [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]:
            return matrix.parent / found[0]
    # The name that shares most of the matrix's wins: S1_counts.mtx goes with S1_barcodes.tsv.
    cuts = [match.start() for match in re.finditer("[._-]", prefix)]
    for stem in (prefix, *(prefix[:cut] for cut in reversed(cuts)), ""):
        for ending in endings:
            start = rf"{re.escape(stem)}[._-]?" if stem else ""
            pattern = start + re.escape(ending).replace("tsv", "(tsv|txt)") + _COMPRESSED
            if found := [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]:
                return matrix.parent / max(found, key=lambda name: name.startswith(stem))
    raise FormatError(
        f"a 10x folder needs {' or '.join(endings[:2])} beside {matrix.name}, under the same "
        "prefix. To read the matrix without names, give the path of that file."
    )


def _lines(path: Path, *wrong_separators: str) -> list[list[str]]:
    rows = text.table(path)
    marks = (*wrong_separators, '" "')  # the last is what R's write.table puts between fields
    if rows and all(len(row) == 1 and any(mark in row[0] for mark in marks) for row in rows):
        raise FormatError(
            f"its fields must be separated by tabs, and line 1 is {rows[0][0]!r}", source=path
        )
    return rows


def _frame(rows: list[list[str]], names: tuple[str, ...]) -> pd.DataFrame:
    width = max((at + 1 for row in rows for at, field in enumerate(row) if field), default=1)
    columns = {
        names[at - 1] if at <= len(names) else f"column_{at + 1}": [
            row[at] if at < len(row) else "" for row in rows
        ]
        for at in range(1, width)
    }
    return pd.DataFrame(columns, index=pd.Index([row[0] for row in rows]))


def _is_hdf5(probe: Probe) -> bool:
    if probe.container != "hdf5":
        return False
    with hdf5.opened(probe.path) as file:
        return "X" not in file and bool(_matrix_groups(file))


def _matrix_groups(file: Any) -> list[str]:
    """``["matrix"]`` since Cell Ranger 3, and before that one group for each genome."""
    groups = {name: node for name, node in file.items() if node and nodes.is_group(node)}
    found = sorted(n for n, group in groups.items() if "barcodes" in group and "indptr" in group)
    return ["matrix"] if "matrix" in found else found


def _read_hdf5(
    path: Path,
    request: Request,
    genome: str | None = None,
    feature_types: tuple[str, ...] | None = None,
) -> Source:
    with hdf5.opened(path) as file, blaming(path, "pandas"):
        names = _matrix_groups(file)
        name = names[0]
        if names != ["matrix"] and (genome is not None or len(names) > 1):
            if genome is None:
                raise ChoiceError(
                    "it holds several genomes. "
                    f"Choose one with {argument('genome')}: {listing(names)}"
                )
            choose("genome", genome, names)
            name, genome = genome, None
        group = file[name]
        matrix = _matrix(group)
        obs = _annotations(group, "barcodes", matrix.shape[0])
        if "features" in group:
            var = _annotations(group["features"], "id", matrix.shape[1])
        else:
            var = _annotations(group, "genes", matrix.shape[1])[[]]
            if "gene_names" in group:
                var["gene_symbols"] = nodes.values(group["gene_names"])

    def blocks() -> Iterator[Csr]:
        with hdf5.opened(path) as file:
            yield from _matrix(file[name]).blocks(request.scratch)

    source = Source(
        str(path), matrix.shape, blocks, matrix.stored, Table("obs", obs), Table("var", var)
    )
    return _with_features(source, genome, feature_types)


def _hdf5_parts(path: Path) -> list[Part]:
    with hdf5.opened(path) as file:
        types = {name: str(_matrix(file[name]).data.dtype) for name in _matrix_groups(file)}
    return [Part({} if n == "matrix" else {"genome": n}, "csr", t) for n, t in types.items()]


def _matrix(group: Any) -> Compressed:
    shape = checked_shape(nodes.values(nodes.child(group, "shape"))[::-1])
    return Compressed(
        "csr", shape, *(nodes.sliceable(nodes.child(group, name)) for name in _ARRAYS)
    )


def _annotations(group: Any, index: str, length: int) -> pd.DataFrame:
    """A frame of the group's arrays that have one entry for each of the names in `index`."""
    if nodes.sliceable(nodes.child(group, index)).shape != (length,):
        raise FormatError(
            f"{group[index].name!r} has shape {group[index].shape}, and the matrix needs {length:,}"
        )
    names = [
        n
        for n in group
        if n not in _NOT_ANNOTATIONS and getattr(group[n], "shape", None) == (length,)
    ]
    names.sort(key=lambda name: (name != "name", name))
    renamed = _RENAMED if index == "id" else {}
    columns = {renamed.get(name, name): nodes.values(group[name], gaps=True) for name in names}
    return pd.DataFrame(columns, index=pd.Index(nodes.values(group[index])))


def _with_features(
    source: Source, genome: str | None = None, feature_types: tuple[str, ...] | None = None
) -> Source:
    var = source.var.frame
    keep = np.ones(len(var), bool)
    if genome is not None:
        genomes = var["genome"] if "genome" in var else pd.Series([], dtype=object)
        choose("genome", genome, genomes[genomes != ""].unique())
        keep &= (genomes == genome).to_numpy()
    if feature_types is not None:
        # Before Cell Ranger 3 there were only genes.
        kinds = var.get("feature_types", pd.Series("Gene Expression", var.index))
        for kind in feature_types:
            choose("feature type", kind, kinds.unique())
        keep &= kinds.isin(feature_types).to_numpy()
    return source if keep.all() else with_columns(source, np.flatnonzero(keep))


_OPTIONS = (
    Option("genome", "10x files"),
    Option("feature_types", "10x files", partial(checked_names, "feature_types")),
)
FOLDER = Reader("10x mtx folder", _is_folder, _read_folder, _folder_parts, _OPTIONS)
HDF5 = Reader("10x HDF5", _is_hdf5, _read_hdf5, _hdf5_parts, _OPTIONS)
