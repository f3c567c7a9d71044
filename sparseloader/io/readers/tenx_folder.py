"""A Matrix Market file with two lists of names beside it: which files, and which way round."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from ...errors import FormatError, listing, warn
from ...folder.manifest import names_the_format
from ...store.annotations import Table
from ..source import Part, Request, Source
from . import Probe, matrix_market, tenx_lists

_COMPRESSED = r"(?:\.gz|\.bz2|\.xz)?"
_BARCODES, _FEATURES = ("barcodes.tsv",), ("features.tsv", "genes.tsv", "peaks.bed")
_CELLS, _GENES = "(?:cell|barcode)s?", "(?:gene|feature|peak)s?"
_BY = "[ ._-]?(?:x|by)[ ._-]?"
#: How a matrix's name or comments say what its rows are. Only Cell Ranger writes metadata_json.
_ROWS_ARE = {
    "cells": re.compile(rf"(?i){_CELLS}{_BY}{_GENES}|rows ?(?:=|:|are) ?{_CELLS}"),
    "features": re.compile(rf"(?i){_GENES}{_BY}{_CELLS}|rows ?(?:=|:|are) ?{_GENES}|metadata_json"),
}
#: What a user adds to a square matrix's name. It plays no part in finding the files.
_MARKS = {"cells": ".cells_x_genes", "features": ".genes_x_cells"}


def recognises(probe: Probe) -> bool:
    is_possible = probe.container in ("folder", "absent") and not names_the_format(probe.path)
    return is_possible and bool(_matrices_at(probe.path))


def named_matrices(folder: Path) -> list[Path]:
    """The matrices in a folder that have both lists of names beside them."""
    return [m for m in _matrices_at(folder) if _beside(m, _BARCODES) and _beside(m, _FEATURES)]


def parts(path: Path) -> list[Part]:
    return matrix_market.parts(_chosen_matrix(path))


def read(path: Path, request: Request) -> Source:
    matrix = _chosen_matrix(path)
    barcodes = tenx_lists.read_barcodes(_required(matrix, _BARCODES))
    features = tenx_lists.read_features(_required(matrix, _FEATURES))
    samples = [m for m in _matrices_at(path) if _beside(m, _BARCODES) not in (None, barcodes.path)]
    if samples:
        warn(
            f"{path}: {matrix.name} is read, but other matrices there have barcodes of their own. "
            f"To say which you mean, give {_choices([matrix, *samples])}"
        )
    has_cells_for_rows = _rows_are(matrix, barcodes, features) == "cells"
    source = matrix_market.read(matrix, request, transpose=not has_cells_for_rows)
    obs, var = tenx_lists.frames(barcodes, features, source.shape)
    return replace(source, name=str(path), obs=Table("obs", obs), var=Table("var", var))


def _rows_are(matrix: Path, barcodes: tenx_lists.Names, features: tenx_lists.Names) -> str:
    """The lists' lengths decide, unless the matrix is square."""
    header = matrix_market.header_of(matrix)
    shapes = {"features": header.shape[::-1], "cells": header.shape}
    fitting = [rows for rows, (n, m) in shapes.items() if barcodes.fits(n) and features.fits(m)]
    if not fitting:
        raise FormatError(
            f"{matrix.name} has {header.shape[0]:,} features and {header.shape[1]:,} barcodes, or "
            f"the reverse, but {features.path.name} has {len(features.rows):,} lines and "
            f"{barcodes.path.name} {len(barcodes.rows):,}. Those files take one name a line."
        )
    said = [rows for rows, mark in _MARKS.items() if f"{mark}.mtx" in matrix.name.lower()] or [
        rows for rows, how in _ROWS_ARE.items() if how.search(f"{matrix.name} {header.comments}")
    ]
    if len(fitting) == 1:
        if said and fitting[0] not in said:
            warn(
                f"{matrix}: its name or comments say that its rows are {said[0]}, but the lists "
                f"fit only if they are {fitting[0]}, and it is read so. If that is right, "
                f"rename it to {_marked(matrix, fitting[0])!r}."
            )
        return fitting[0]
    if len(said) == 1:
        return said[0]
    if features.path.name.startswith(f"{_stem(matrix)}.genes.txt"):  # kallisto's naming
        return "cells"
    if header.shape[0] > 1 and header.symmetry != "symmetric":
        warn(
            f"{matrix}: the lists fit it either way round, and nothing says whether its rows are "
            f"features or cells. It is read as 10x writes it. Rename it to "
            f"{_marked(matrix, 'cells')!r} if its rows are cells, or to "
            f"{_marked(matrix, 'features')!r} if they are features."
        )
    return "features"


def _stem(matrix: Path) -> str:
    marks = "|".join(map(re.escape, _MARKS.values()))
    return re.sub(rf"(?i)(?:{marks})?\.mtx{_COMPRESSED}$", "", matrix.name)


def _prefix(matrix: Path) -> str:
    return re.sub("(?i)matrix$", "", _stem(matrix))


def _marked(matrix: Path, rows: str) -> str:
    return _stem(matrix) + _MARKS[rows] + matrix.name[matrix.name.lower().rindex(".mtx") :]


def _matrices_at(path: Path) -> list[Path]:
    """The matrices in a folder. A path that doesn't exist is taken as the start of their names."""
    folder, start = (path, "") if path.is_dir() else (path.parent, path.name)
    found: dict[str, Path] = {}  # a file beside its own gzipped copy counts once
    for name in sorted(os.listdir(folder)) if folder.is_dir() else []:
        match = re.fullmatch(rf"(?is)(.*\.mtx){_COMPRESSED}", name)
        if match and not name.startswith("._") and not (folder / name).is_dir():
            found.setdefault(match[1], folder / name)
    if not start:
        return [*found.values()]
    # Only a separator may follow a prefix, or sample S1 would stand for S11.
    prefixed = re.compile(rf"(?is){re.escape(start)}[._ -]?matrix.*")
    return (
        [m for name, m in found.items() if start in (name, name[:-3], name[:-4])]
        or [m for m in found.values() if _stem(m).lower() == start.lower()]
        or [m for m in found.values() if prefixed.fullmatch(m.name)]
    )


def _chosen_matrix(path: Path) -> Path:
    """Beside 10x's own ``matrix.mtx``, other programs leave further matrices of the same cells."""
    matrices = _matrices_at(path)
    listed = " ".join(os.listdir(matrices[0].parent)).lower()

    def is_sample(stem: str) -> bool:
        barcodes = stem.replace("matrix", "barcodes") + ".tsv"
        return stem.endswith("matrix") or ("matrix" in stem and barcodes in listed)

    named = [matrix for matrix in matrices if is_sample(_stem(matrix).lower())] or matrices
    if len(named) > 1:
        raise FormatError(f"it holds several samples or matrices. Give {_choices(named)}")
    return named[0]


def _choices(matrices: list[Path]) -> str:
    def path_to(matrix: Path) -> str:
        if _beside(matrix, _BARCODES) and _beside(matrix, _FEATURES):
            for start in (_prefix(matrix), _stem(matrix), f"{_stem(matrix)}."):
                path = matrix.parent / start
                if not path.exists() and _matrices_at(path) == [matrix]:
                    return str(path)
        return str(matrix)  # which is read without names

    return f"one of these paths, or a list of them: {listing(map(path_to, matrices))}"


def _required(matrix: Path, endings: tuple[str, ...]) -> Path:
    if found := _beside(matrix, endings):
        return found
    raise FormatError(
        f"a 10x folder needs {' or '.join(endings[:2])} beside {matrix.name}, under the same "
        "prefix. To read the matrix without names, give the path of that file."
    )


def _beside(matrix: Path, endings: tuple[str, ...]) -> Path | None:
    """The matrix's list of names, by the first of `endings` that some file has."""
    names, prefix = sorted(os.listdir(matrix.parent)), _prefix(matrix)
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
    return None
