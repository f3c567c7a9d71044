"""svmlight (LIBSVM) files, and the dialects of XGBoost, libFM and extreme classification (XMC).

Most state neither their width nor whether indices start at 0, so all files are surveyed before
any is read, and both are decided once. scikit-learn's parser isn't used: it refuses unsorted rows
and takes XGBoost's ``label:weight`` for an entry.
"""

from __future__ import annotations

import operator
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...errors import FormatError, argument, naming, warn
from ...kernels.csr import Csr
from ...store.annotations import Table
from ...store.layouts.canonical import MAX_COLUMNS, canonical, checked_shape
from ..source import Part, Request, Source
from . import Option, Probe, Reader, text

_START = re.compile(r"[\s\ufffd]*+(?:[-+\d.,eE]++\s++)?(?:qid|[-+]?\d[-+\d.eE]*+):")
_NUMBER = r"[^\s:_]++"  # `float` checks the rest, but would take 1_0 for 10
# A row with no label starts with a space. Without one, its first pair may be `label:weight`.
_ROW = re.compile(
    rf"(?:(?!qid)(?P<pair>{_NUMBER}:{_NUMBER})|\s*+(?P<labels>{_NUMBER})(?!:))?"
    rf"(?:\s*+qid:(?P<qid>[-+]?\d{{1,19}}+)(?!\S))?"
    rf"(?P<entries>(?:\s++{_NUMBER}:{_NUMBER})*+)\s*+"
)
_SIZES = re.compile(r"\s*(\d{1,40})\s+(\d{1,40})(?:\s+\d+)?\s*")
_WEIGHTS_COMMENT = "# label:weight"
_SUFFIXES = {".svm", ".svmlight", ".libsvm"}
#: Entries that are kept from the survey, over all files, so that small files are parsed once.
KEPT_NNZ = 1 << 23


@dataclass(frozen=True)
class _Rows:
    """The entries of some lines, without the pairs that start a line."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray


@dataclass
class _Survey:
    path: Path
    labels: list[tuple[float, ...]] = field(default_factory=list)
    queries: list[int] = field(default_factory=list)
    #: The row and the two numbers of each pair that starts a line, flat.
    pairs: array[float] = field(default_factory=lambda: array("d"))
    #: The first line that starts with a pair, and whether any pair is out of order as an entry.
    first_pair: str = ""
    has_unsorted_pair: bool = False
    #: Whether those pairs are `label:weight`. If not, they are entries.
    is_weighted: bool = False
    #: The rows and columns that an XMC file's first line states.
    claim: tuple[int, int] | None = None
    lowest: int = 1
    highest: int = -1
    stored: int = 0
    kept: list[_Rows] | None = field(default_factory=list)

    def count(self, indices: np.ndarray) -> None:
        self.stored += len(indices)
        self.lowest = int(indices.min(initial=self.lowest))
        self.highest = int(indices.max(initial=self.highest))

    def pair_columns(self) -> np.ndarray:
        return np.frombuffer(self.pairs).reshape(-1, 3).T


def recognises(probe: Probe) -> bool:
    if probe.container != "plain":
        return False
    lines = (line.partition("#")[0] for line in probe.head.replace("\0", "").split("\n"))
    if _START.match(next((line for line in lines if ":" in line), "")):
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
    if zero_based is None:  # XMC counts from 0, unless the last index shows otherwise
        zero_based = any(s.lowest == 0 or (s.claim and s.highest < s.claim[1]) for s in surveys)
    base, width = int(not zero_based), n_columns
    if width is None:
        width = max(0, *(s.claim[1] if s.claim else s.highest + 1 - base for s in surveys))
    is_single = all(not s.claim and all(len(row) == 1 for row in s.labels) for s in surveys)
    sources = []
    for survey in surveys:
        with naming(survey.path):
            shape = checked_shape((len(survey.labels), width))
            if survey.lowest < base:
                raise FormatError("it has the index 0, so its indices don't start at 1")
            if (needed := survey.highest + 1 - base) > width:
                raise FormatError(
                    f"it has the index {survey.highest:,}, which counting from {base} needs "
                    f"{needed:,} columns, not {width:,}. Set {argument('n_columns')} to that."
                )
        tables = Table("obs", _obs(survey, is_single)), Table.of("var", None, width)
        blocks = partial(_blocks, survey, base, width)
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
    for rows in _parsed(survey):
        survey.count(rows.indices)
        survey.kept = [*(survey.kept or []), rows] if survey.stored <= room else None
    with naming(path):
        if survey.claim and survey.claim[0] != len(survey.labels):
            raise FormatError(
                f"its first line claims {survey.claim[0]:,} rows, and it has "
                f"{len(survey.labels):,} that aren't blank. If none is missing, correct that line."
            )
        if survey.pairs and not survey.is_weighted:
            survey.is_weighted = _pairs_are_weights(survey)
    rows_with_pair, firsts, _ = survey.pair_columns()
    if survey.is_weighted:
        for row, label in zip(rows_with_pair.tolist(), firsts.tolist(), strict=True):
            survey.labels[int(row)] = (label,)
    else:
        survey.count(firsts)
    return survey


def _pairs_are_weights(survey: _Survey) -> bool:
    """Decide about pairs that start a line, where each could be an entry too."""
    if survey.claim or any(len(labels) > 1 for labels in survey.labels):
        return False  # XGBoost has one label a row, and multi-label files have rows with none
    if survey.has_unsorted_pair and (survey.pair_columns()[1] <= 1).all():
        return True
    doubt = (
        f"{survey.first_pair} could be XGBoost's label:weight, or an entry of a row with no label. "
        f"For weights, add {_WEIGHTS_COMMENT!r} as the file's first line. For rows with no label, "
        "start each with a space."
    )
    if survey.has_unsorted_pair:
        raise FormatError(doubt)
    warn(f"{survey.path}: {doubt} It is read as an entry.")
    return False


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
    if survey.is_weighted:
        rows, _, weights = survey.pair_columns()
        frame["weight"] = 1.0
        frame.loc[rows.astype(np.int64), "weight"] = weights
    return frame


def _blocks(survey: _Survey, base: int, width: int) -> Iterator[Csr]:
    pairs, top = survey.pair_columns(), 0
    for rows in _parsed(_Survey(survey.path)) if survey.kept is None else survey.kept:
        indptr, indices, data = rows.indptr, rows.indices, rows.data
        bottom = top + len(indptr) - 1
        if survey.pairs and not survey.is_weighted:
            at, firsts, seconds = pairs[:, slice(*np.searchsorted(pairs[0], [top, bottom]))]
            at = at.astype(np.int64) - top
            indices = np.insert(indices, indptr[at], firsts)
            data = np.insert(data, indptr[at], seconds)
            indptr = indptr + np.searchsorted(at, np.arange(len(indptr)))
        yield canonical(indptr, indices - base, data, width)
        top = bottom
    if top != len(survey.labels):
        raise FormatError("the file changed while it was being read")


def _parsed(survey: _Survey) -> Iterator[_Rows]:
    """The file's entries, a chunk at a time. All else that it says is put in `survey`."""
    with text.opened(survey.path) as file:
        for first, chunk in text.chunks(file):
            lines, numbers = chunk.split("\n"), array("d")
            ends, line_of_row = [0], []
            for at, line in enumerate(lines):
                try:
                    if _parse_line(line, first + at, survey, numbers):
                        ends.append(len(numbers) // 2)
                        line_of_row.append(at)
                except text.LineError as error:
                    raise text.bad_line(first + at, line, f"which is malformed: {error}") from None
            indices, data = np.frombuffer(numbers).reshape(-1, 2).T
            is_index = (indices >= 0) & (indices <= MAX_COLUMNS) & (indices == np.trunc(indices))
            for bad in np.flatnonzero(~is_index)[:1]:
                at = line_of_row[np.searchsorted(ends, bad, side="right") - 1]
                problem = f"whose index {indices[bad]:,.15g} is not a count up to {MAX_COLUMNS:,}"
                raise text.bad_line(first + at, lines[at], problem)
            if line_of_row:
                yield _Rows(np.array(ends), indices.astype(np.int64), data.copy())


def _parse_line(line: str, number: int, survey: _Survey, numbers: array[float]) -> bool:
    """Append a row's indices and values to `numbers`. False for a line that is no row."""
    content, is_first = line.partition("#")[0], not survey.labels and not survey.claim
    if not content or content.isspace():
        survey.is_weighted |= is_first and line.strip() == _WEIGHTS_COMMENT
        return False
    if is_first and (sizes := _SIZES.fullmatch(content)):
        survey.claim = int(sizes[1]), int(sizes[2])
        return False
    if not (row := _ROW.fullmatch(content)):
        raise text.LineError("a row is LABEL INDEX:VALUE INDEX:VALUE ...")
    start = len(numbers)
    numbers.extend(_floats(row["entries"].replace(":", " ").split()))
    if row["qid"]:
        if abs(int(row["qid"])) >= 2**63:
            raise text.LineError("a qid must fit 64 bits")
        survey.queries.append(int(row["qid"]))
    if row["pair"]:
        first, second = row["pair"].split(":")
        survey.pairs.extend((len(survey.labels), *_floats([first, second])))
        if first.isdigit() and float(first) > MAX_COLUMNS:
            raise text.LineError(f"an index is at most {MAX_COLUMNS:,}")
        # No index has a sign or a fraction, or comes before a qid.
        survey.is_weighted |= bool(row["qid"]) or not re.fullmatch(r"\d+|[1-9]e\+0[5-8]", first)
        survey.has_unsorted_pair |= len(numbers) > start and numbers[start] <= float(first)
        survey.first_pair = survey.first_pair or f"{row['pair'][:40]!r} on line {number:,}"
    labels = row["labels"].split(",") if row["labels"] else ()
    survey.labels.append(tuple(sorted(_floats(labels))))
    return True


def _floats(words: Sequence[str]) -> list[float]:
    try:
        return list(map(float, words))
    except ValueError as error:
        raise text.LineError(str(error)[:100]) from None
