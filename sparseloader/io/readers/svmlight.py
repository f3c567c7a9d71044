"""svmlight (LIBSVM) files, by scikit-learn's parser, a chunk at a time.

They state neither their width nor whether indices start at 0, so all files are surveyed before
any is read, and both are decided once.
"""

from __future__ import annotations

import io
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...errors import FormatError, naming
from ...kernels.csr import Csr
from ...store.annotations import Table
from ...store.layouts.canonical import canonical, checked_indptr, checked_shape
from ..source import Part, Request, Source
from . import Option, Probe, Reader, text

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


def recognises(probe: Probe) -> bool:
    if probe.container != "plain":
        return False
    lines = [line.partition("#")[0] for line in probe.head.split("\n")]
    first = next((line for line in lines if ":" in line), None)
    if first is not None and _LINE.fullmatch(" ".join(first.split()[:2]).rstrip(":")):
        return True
    return bool(_SUFFIXES.intersection(map(str.lower, Path(str(probe.path)).suffixes)))


def read(path: Path, request: Request, **options: Any) -> Source:
    return read_all([path], request, **options)[0]


def read_all(
    paths: Sequence[Path],
    request: Request,
    zero_based: bool | None = None,
    n_columns: int | None = None,
) -> list[Source]:
    surveys: list[_Survey] = []
    for path in paths:
        surveys.append(_survey(path, KEPT_NNZ - sum(s.stored for s in surveys)))
    has_zero = any(survey.lowest == 0 for survey in surveys)
    base = 0 if (has_zero if zero_based is None else zero_based) else 1
    width = n_columns
    if width is None:
        width = max(0, *(survey.highest + 1 - base for survey in surveys))
    is_single = all(len(labels) == 1 for survey in surveys for labels in survey.labels)
    sources = []
    for survey in surveys:
        with naming(survey.path):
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


def _checked_base(zero_based: Any) -> bool | None:
    if zero_based not in ("auto", True, False):
        raise ValueError(f"zero_based must be True, False or None, not {zero_based!r}")
    return None if zero_based == "auto" else bool(zero_based)


def _checked_width(n_columns: Any) -> int:
    if operator.index(n_columns) < 0:
        raise ValueError(f"n_columns can't be negative, and is {n_columns}")
    return operator.index(n_columns)


READER = Reader(
    "svmlight",
    recognises,
    read,
    parts=lambda path: [Part({}, "csr", "float64")],
    options=(
        Option("zero_based", "svmlight files", _checked_base),
        Option("n_columns", "svmlight files", _checked_width),
    ),
    read_all=read_all,
)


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
            raise FormatError(
                "some of its rows have a qid, and others have none", source=survey.path
            )
        frame["qid"] = np.array(survey.queries, np.int64)
    return frame


def _blocks(path: Path, kept: list[Any] | None, base: int, shape: tuple[int, int]) -> Iterator[Csr]:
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

    def parse(lines: bytes) -> Any:
        return load_svmlight_file(
            io.BytesIO(lines), zero_based=True, multilabel=True, query_id=True
        )

    with text.opened(path) as file:
        for first_line, chunk in text.chunks(file):
            try:
                parsed = parse(chunk)
            except (ValueError, OverflowError, IndexError) as error:
                line = text.refused_line(parse, chunk, first_line)
                raise FormatError(f"{line} is malformed: {error}") from error
            yield parsed
