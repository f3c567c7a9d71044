"""10x Genomics matrices: HDF5 files and mtx folders, from Cell Ranger 1 on.

They are features by barcodes, compressed by barcode: the same arrays as CSR with cells for rows.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...errors import FormatError
from ...kernels.csr import Csr
from ...store.annotations import Table
from ...store.indexing import listing
from ..canonical import checked_shape
from ..columns import with_columns
from ..layouts import Compressed
from ..source import ChoiceError, Part, Request, Source, blaming, choose
from . import hdf5, matrix_market, nodes, text

_ARRAYS = ("indptr", "indices", "data")
_NOT_ANNOTATIONS = {*_ARRAYS, "shape", "barcodes", "genes", "gene_names", "_all_tag_keys", "id"}
# The names that scanpy gives them.
_RENAMED = {"name": "gene_symbols", "feature_type": "feature_types"}
_TSV_COLUMNS = ("gene_symbols", "feature_types", "chromosome", "start", "end")
_PACKED = r"(\.gz|\.bz2|\.xz)?"


def matrix_groups(file: Any) -> list[str]:
    """``["matrix"]`` since Cell Ranger 3, and before that one group for each genome."""
    groups = ((name, file.get(name)) for name in sorted(file))
    found = [
        n
        for n, g in groups
        if g is not None and nodes.is_group(g) and "barcodes" in g and "indptr" in g
    ]
    return ["matrix"] if "matrix" in found else found


def read_hdf5(path: Path, request: Request) -> Source:
    with hdf5.opened(path) as file:
        names = matrix_groups(file)
        name, genome = names[0], request.genome
        if names != ["matrix"] and (genome is not None or len(names) > 1):
            if genome is None:
                raise ChoiceError(
                    f"it holds several genomes. Choose one with genome=: {listing(names)}"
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
    return _filtered(source, genome, request.feature_types)


def hdf5_parts(path: Path) -> list[Part]:
    with hdf5.opened(path) as file:
        return [
            Part(
                {} if name == "matrix" else {"genome": name},
                "csr",
                str(_matrix(file[name]).data.dtype),
            )
            for name in matrix_groups(file)
        ]


def _matrix(group: Any) -> Compressed:
    shape = checked_shape(nodes.values(nodes.child(group, "shape"))[::-1])
    return Compressed(
        "csr", shape, *(nodes.sliceable(nodes.child(group, name)) for name in _ARRAYS)
    )


def _annotations(group: Any, index: str, length: int) -> pd.DataFrame:
    """A frame of the group's arrays that have one entry for each of the names in `index`."""
    if nodes.child(group, index).shape != (length,):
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


def _filtered(source: Source, genome: str | None, feature_types: tuple[str, ...] | None) -> Source:
    var = source.var.frame
    keep = np.ones(len(var), bool)
    with blaming(source.name):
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


def folder_matrices(path: Path) -> list[Path]:
    """The matrices in a folder. A path that doesn't exist is taken as the start of their names."""
    folder, start = (path, "") if path.is_dir() else (path.parent, path.name)
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    found: dict[str, Path] = {}  # a file beside its own gzipped copy counts once
    # Only a separator may follow a prefix, or sample S1 would stand for S11.
    rest = ".*" if not start else "([._ -]?matrix.*)" + "?" * ("matrix" in start.lower())
    for name in names:
        match = re.fullmatch(rf"(?is)({re.escape(start)}{rest}\.mtx){_PACKED}", name)
        if match and not name.startswith("._"):
            found.setdefault(match[1], folder / name)
    return list(found.values())


def read_folder(path: Path, request: Request) -> Source:
    matrix, prefix = _sample(path)
    with blaming(path):
        barcodes_file = _beside(matrix, prefix, "barcodes.tsv")
        features_file = _beside(matrix, prefix, "features.tsv", "genes.tsv", "peaks.bed")
    barcodes, features = _lines(barcodes_file, '","'), _lines(features_file, ",", ";")
    if "peaks.bed" in features_file.name:
        features = [["{}:{}-{}".format(*row)] * 2 + ["Peaks"] for row in features if len(row) > 2]
    source = matrix_market.read(matrix, replace(request, transpose=True))
    shape = len(barcodes), len(features)
    if source.shape != shape == source.shape[::-1]:  # written by hand, with cells for rows
        source = matrix_market.read(matrix, replace(request, transpose=False))
    if source.shape != shape:
        raise FormatError(
            f"{path}: {matrix.name} has {source.shape[1]:,} features and "
            f"{source.shape[0]:,} barcodes, but {features_file.name} has {shape[1]:,} lines and "
            f"{barcodes_file.name} {shape[0]:,}. Those files take one name a line, with no header."
        )
    obs, var = Table("obs", _frame(barcodes, ())), Table("var", _frame(features, _TSV_COLUMNS))
    return _filtered(
        replace(source, name=str(path), obs=obs, var=var), request.genome, request.feature_types
    )


def folder_parts(path: Path) -> list[Part]:
    return matrix_market.parts(_sample(path)[0])


def _sample(path: Path) -> tuple[Path, str]:
    matrices = folder_matrices(path)
    listed = " ".join(os.listdir(matrices[0].parent)).lower()

    def is_sample(name: str) -> bool:
        barcodes = name.partition(".mtx")[0].replace("matrix", "barcodes") + ".tsv"
        return "matrix.mtx" in name or ("matrix" in name and barcodes in listed)

    named = [matrix for matrix in matrices if is_sample(matrix.name.lower())] or matrices
    prefixes = [re.sub(rf"(?i)(matrix)?\.mtx{_PACKED}$", "", matrix.name) for matrix in named]
    if len(named) > 1:
        prefixes = [prefix or "matrix" for prefix in prefixes]
        raise FormatError(
            f"{path}: it holds several samples. Give the folder followed by one's prefix, "
            f"or a list of such paths: {listing(str(named[0].parent / p) for p in prefixes)}"
        )
    return named[0], prefixes[0]


def _beside(matrix: Path, prefix: str, *endings: str) -> Path:
    names = sorted(os.listdir(matrix.parent))
    before, word, after = prefix.rpartition("matrix")
    for ending in endings if word else ():  # the sample's name comes last: matrix_S1.mtx
        pattern = re.escape(before + ending.replace(".", f"{after}.")) + _PACKED
        if found := [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]:
            return matrix.parent / found[0]
    # The name that shares most of the matrix's wins: S1_counts.mtx goes with S1_barcodes.tsv.
    cuts = [match.start() for match in re.finditer("[._-]", prefix)]
    for stem in (prefix, *(prefix[:cut] for cut in reversed(cuts)), ""):
        for ending in endings:
            start = rf"{re.escape(stem)}[._-]?" if stem else ""
            pattern = start + re.escape(ending).replace("tsv", "(tsv|txt)") + _PACKED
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
            f"{path}: its fields must be separated by tabs, and line 1 is {rows[0][0]!r}"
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
