"""svmlight (LIBSVM) files, by scikit-learn's parser, a chunk at a time.

They state neither their width nor whether indices start at 0, so all files are surveyed before
any is read, and both are decided once.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...errors import FormatError
from ...kernels.csr import Csr
from ...store.annotations import Table
from ...store.layouts.canonical import canonical, checked_indptr, checked_shape
from ..source import Part, Request, Source, blaming
from . import text

_LINE = re.compile(r"\s*[-+0-9.,eE]*(\s*(qid|\d+):\S+)*\s*")
_SUFFIXES = {".svm", ".svmlight", ".libsvm"}
#: Entries that are kept from the survey, over all files, so that small files are parsed once.
KEPT_NNZ = 1 << 23


@dataclass
class _Survey:
    path: Path
    labels: list[tuple[float, ...]] = field(default_factory=list)
    queries: list[int] = field(default_factory=list)
    lowest: int = 1
    highest: int = -1
    stored: int = 0
    kept: list[Any] | None = field(default_factory=list)


def recognises(path: Path, head: str) -> bool:
    lines = [line.partition("#")[0] for line in head.split("\n")]
    first = next((line for line in lines if ":" in line), None)
    if first is not None and _LINE.fullmatch(" ".join(first.split()[:2]).rstrip(":")):
        return True
    return bool(_SUFFIXES.intersection(map(str.lower, Path(str(path)).suffixes)))


def parts(path: Path) -> list[Part]:
    return [Part({}, "csr", "float64")]


def read(path: Path, request: Request) -> Source:
    return read_all([path], request)[0]


def read_all(paths: Sequence[Path], request: Request) -> list[Source]:
    surveys: list[_Survey] = []
    for path in paths:
        surveys.append(_survey(path, KEPT_NNZ - sum(s.stored for s in surveys)))
    has_zero = any(survey.lowest == 0 for survey in surveys)
    base = 0 if (has_zero if request.zero_based is None else request.zero_based) else 1
    width = request.n_columns
    if width is None:
        width = max(0, *(survey.highest + 1 - base for survey in surveys))
    is_single = all(len(labels) == 1 for survey in surveys for labels in survey.labels)
    sources = []
    for survey in surveys:
        with blaming(survey.path):
            shape = checked_shape((len(survey.labels), width))
            if survey.lowest < base:
                raise FormatError("it has the index 0, which zero_based=False rules out")
            if survey.highest - base >= width:
                raise FormatError(
                    f"it has the index {survey.highest:,}, which counting from {base} needs "
                    f"{survey.highest + 1 - base:,} columns, and n_columns is {width:,}"
                )
        tables = Table("obs", _obs(survey, is_single)), Table.of("var", None, width)
        blocks = partial(_blocks, survey.path, survey.kept, base, shape)
        sources.append(Source(str(survey.path), shape, blocks, survey.stored, *tables))
    return sources


def _survey(path: Path, room: int) -> _Survey:
    survey = _Survey(path)
    for rows, labels, queries in _parsed(path):
        survey.labels += labels
        survey.queries += queries.tolist()
        survey.stored += rows.nnz
        if rows.nnz:
            survey.lowest = min(survey.lowest, int(rows.indices.min()))
            survey.highest = max(survey.highest, int(rows.indices.max()))
        survey.kept = [*(survey.kept or []), rows] if survey.stored <= room else None
    return survey


def _obs(survey: _Survey, is_single: bool) -> pd.DataFrame:
    labels: Any = np.fromiter(survey.labels, object, len(survey.labels))
    if is_single:
        labels = np.array(survey.labels, np.float64).reshape(-1)
        if (np.abs(labels) < 2**53).all() and (labels == np.trunc(labels)).all():
            labels = labels.astype(np.int64)  # classes, which a loader should hand over as integers
    frame = pd.DataFrame({"label": labels})
    if survey.queries:
        if len(survey.queries) != len(frame):
            raise FormatError(f"{survey.path}: some of its rows have a qid, and others have none")
        frame["qid"] = np.array(survey.queries, np.int64)
    return frame


def _blocks(path: Path, kept: list[Any] | None, base: int, shape: tuple[int, int]) -> Iterator[Csr]:
    with blaming(path):
        for rows in (parsed[0] for parsed in _parsed(path)) if kept is None else kept:
            indptr = checked_indptr(rows.indptr, rows.nnz)
            yield canonical(indptr, rows.indices - base, rows.data, shape[1])


def _parsed(path: Path) -> Iterator[tuple[Any, list[tuple[float, ...]], np.ndarray]]:
    try:
        from sklearn.datasets import load_svmlight_file
    except ImportError as error:
        raise ImportError(
            f"{path} is an svmlight file, which needs scikit-learn: "
            "pip install 'sparseloader[svmlight]'"
        ) from error
    parse = partial(load_svmlight_file, zero_based=True, multilabel=True, query_id=True)
    with text.opened(path) as file:
        for first_line, chunk in text.chunks(file):
            try:
                parsed = parse(io.BytesIO(chunk))
            except (ValueError, OverflowError) as error:
                lines = chunk.splitlines(keepends=True)
                at = _first_refused(parse, lines)
                shown = lines[at].strip()[:80].decode()
                raise FormatError(
                    f"line {first_line + at:,} ({shown!r}) is malformed: {error}"
                ) from error
            yield parsed


def _first_refused(parse: Any, lines: list[bytes]) -> int:
    """The parser doesn't say which line it refused, so halve the lines until one is left."""
    low, high = 0, len(lines)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            parse(io.BytesIO(b"".join(lines[low:middle])))
            low = middle
        except (ValueError, OverflowError):
            high = middle
    return low
