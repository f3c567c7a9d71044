"""10x Genomics mtx folders: a Matrix Market file and two lists of names, under any prefix."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from ...errors import FormatError, listing
from ...store.annotations import Table
from ..source import Part, Request, Source, blaming
from . import matrix_market, text
from .tenx_features import with_features

_TSV_COLUMNS = ("gene_symbols", "feature_types", "chromosome", "start", "end")
_PACKED = r"(\.gz|\.bz2|\.xz)?"


def matrices_at(path: Path) -> list[Path]:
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


def read(path: Path, request: Request) -> Source:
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
    return with_features(
        replace(source, name=str(path), obs=obs, var=var), request.genome, request.feature_types
    )


def parts(path: Path) -> list[Part]:
    return matrix_market.parts(_sample(path)[0])


def _sample(path: Path) -> tuple[Path, str]:
    matrices = matrices_at(path)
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
    """The matrix's list of names, by the first of `endings` that some file has."""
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
