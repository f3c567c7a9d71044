"""Matrix Market files.

scipy's parser gets the text a chunk at a time, each under a header that is true of that chunk.
So memory is bounded, and nothing is ever allocated for what the file's own header claims.
"""

from __future__ import annotations

import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from inspect import signature
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.io

from ...errors import FormatError, naming
from ...kernels.csr import Csr
from ...store.layouts.canonical import checked_shape
from ..arrays import Dense
from ..sorting import Entries, sorted_blocks
from ..source import Part, Request, Source, unannotated
from . import Option, Probe, Reader, text

_FIELDS = {
    "real": "real",
    "double": "real",
    "integer": "integer",
    "unsigned-integer": "unsigned-integer",
    "pattern": "pattern",
}
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")
_NUMBER = rb"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eEdD][-+]?\d+)?|(?i:nan|inf|infinity))"
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_PLAINER = bytes.maketrans(b"dD\t", b"ee ")  # Fortran writes exponents with a D
# From 1.15 scipy has this choice, and later versions warn unless it is made.
_AS_ARRAY = {"spmatrix": False} if "spmatrix" in signature(scipy.io.mmread).parameters else {}


@dataclass(frozen=True)
class Header:
    layout: str
    field: str
    symmetry: str
    shape: tuple[int, int]
    #: How many lines of entries follow, and the number of the first.
    n_entries: int
    first_line: int


def recognises(probe: Probe) -> bool:
    return probe.container == "plain" and _has_banner(probe.head)


def _has_banner(head: str) -> bool:
    return head.lstrip().lower().startswith(("%%matrixmarket", "%matrixmarket"))


def read(path: Path, request: Request, transpose: bool = False) -> Source:
    with text.opened(path) as file:
        header = _header(file)
        with open(path, "rb") as raw:
            ratio = {b"\x1f\x8b": text.MAX_DEFLATE_RATIO, b"%%": 1}.get(raw.read(2), np.inf)
            size = raw.seek(0, io.SEEK_END)
        if 2 * header.n_entries > size * ratio:
            raise FormatError(
                f"its header claims {header.n_entries:,} entries, more than {size:,} bytes can "
                "hold. It may have been cut short."
            )
        shape = checked_shape(header.shape[::-1] if transpose else header.shape)

    def blocks() -> Iterator[Csr]:
        with naming(path):
            if header.layout == "array":
                dense = _dense(path, header)
                yield from Dense(shape, dense.T if transpose else dense).blocks(None)
                return
            pieces = _entries(path, header, request.scratch)
            if transpose:
                pieces = ((columns, rows, data) for rows, columns, data in pieces)
            yield from sorted_blocks(pieces, shape, request.scratch)

    is_exact = header.layout == "coordinate" and header.symmetry == "general" and ratio == 1
    # A compressed file's claim can't be checked before it is read, so nothing is sized by it.
    return unannotated(str(path), shape, blocks, header.n_entries if is_exact else None)


def parts(path: Path) -> list[Part]:
    with text.opened(path) as file:
        header = _header(file)
    stored_as = "coo" if header.layout == "coordinate" else "dense"
    return [Part({}, stored_as, header.field, claimed=header.n_entries)]


_TRANSPOSE = Option("transpose", "Matrix Market files", lambda value: bool(value) or None)
READER = Reader("Matrix Market", recognises, read, parts, (_TRANSPOSE,))


def _header(file: IO[str]) -> Header:
    lines = ((number, line.strip()) for number, line in enumerate(iter(file.readline, ""), 1))
    banner = next((line for _, line in lines if line), "")
    words = banner.lower().split()
    if len(words) < 5 or not _has_banner(banner) or words[1] != "matrix":
        raise FormatError(f"{banner[:80]!r} is not the first line of a Matrix Market matrix")
    layout, field, symmetry = words[2:5]
    if layout not in ("coordinate", "array") or field not in _FIELDS or symmetry not in _SYMMETRIES:
        raise FormatError(
            f"it is a {' '.join(words[2:5])!r} matrix, and a store holds real numbers "
            "in coordinate or array form"
        )
    number, line = next(((n, line) for n, line in lines if line and line[0] != "%"), (0, ""))
    if len(line.split()) != (3 if layout == "coordinate" else 2) or not re.fullmatch(
        r"[0-9\s]+", line
    ):
        raise FormatError(f"{line[:80]!r} is where the numbers of rows, columns and entries belong")
    n_rows, n_columns, *count = map(int, line.split())
    if symmetry != "general" and n_rows != n_columns:
        raise FormatError(f"it is {symmetry} but not square: {n_rows:,} x {n_columns:,}")
    if (field, symmetry) == ("unsigned-integer", "skew-symmetric"):
        raise FormatError("it is skew-symmetric, which unsigned integers can't be")
    triangle = n_rows * (n_rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    n_entries = count[0] if count else n_rows * n_columns if symmetry == "general" else triangle
    return Header(layout, _FIELDS[field], symmetry, (n_rows, n_columns), n_entries, number + 1)


def _entries(path: Path, header: Header, scratch: Path | None) -> Iterator[Entries]:
    """The entries that the file lists, and those that its symmetry implies."""
    has_lower = has_upper = False
    is_skew = header.symmetry == "skew-symmetric"
    for rows, columns, data in _listed(path, header):
        yield rows, columns, data
        if header.symmetry == "general":
            continue
        off = rows != columns
        if is_skew and data[~off].any():
            raise FormatError("it is declared skew-symmetric, and has a value on its diagonal")
        has_lower |= bool((rows > columns).any())
        has_upper |= bool((rows < columns).any())
        yield columns[off], rows[off], -data[off] if is_skew else data[off]
    if has_lower and has_upper:
        _refuse_mirrored_pairs(path, header, scratch)


def _refuse_mirrored_pairs(path: Path, header: Header, scratch: Path | None) -> None:
    """An entry may be listed on either side of the diagonal. On both, it would count twice."""
    # Fold the triangles together. A sum's low half counts lower entries, and its high half upper.
    upper = np.int64(1 << 32)
    folded = (
        (np.maximum(rows, columns), np.minimum(rows, columns), np.where(rows < columns, upper, 1))
        for rows, columns, _ in _listed(path, header)
    )
    top = 0
    for block in sorted_blocks(folded, header.shape, scratch):
        sums = block.data.numpy().astype(np.int64)
        for at in np.flatnonzero((sums > upper) & (sums % upper > 0))[:1]:
            row = top + int(np.searchsorted(block.indptr.numpy(), at, side="right"))
            column = int(block.indices.numpy()[at]) + 1
            raise FormatError(
                f"it is declared {header.symmetry}, so it must list only one triangle, and it has "
                f"both ({row}, {column}) and ({column}, {row}). If it lists the whole matrix, "
                f"change {header.symmetry!r} to 'general' in its first line."
            )
        top += block.n_rows


def _listed(path: Path, header: Header) -> Iterator[Entries]:
    as_listed = replace(header, symmetry="general")
    for line, chunk, count in _bodies(path, header):
        matrix = _parse(as_listed, line, chunk, f"{header.shape[0]} {header.shape[1]} {count}")
        yield matrix.row, matrix.col, matrix.data


def _dense(path: Path, header: Header) -> np.ndarray:
    body = b"".join(chunk[:-1] for _, chunk, _ in _bodies(path, header)) + b"\n"
    if not header.n_entries:
        return np.zeros(header.shape)
    return np.asarray(_parse(header, header.first_line, body, "{} {}".format(*header.shape)))


def _chunks(path: Path, header: Header) -> Iterator[tuple[int, bytes]]:
    with text.opened(path) as file:
        if _header(file) != header:
            raise FormatError("the file changed while it was being read")
        yield from text.chunks(file, header.first_line)


def _bodies(path: Path, header: Header) -> Iterator[tuple[int, bytes, int]]:
    """Chunks of well-formed entries, each with its first line's number and its count of entries.

    scipy ignores whatever follows a number, and so would read ``1,5`` as 1.
    """
    total = 0
    for line, chunk in _chunks(path, header):
        if b"%" in chunk:
            chunk = re.sub(rb"%[^\n]*", b"", chunk)
        count = _count_entries(chunk, line, header)
        chunk = chunk.translate(_PLAINER).replace(b" +", b" ").replace(b"\n+", b"\n")
        total += count
        if total > header.n_entries:
            raise FormatError(
                f"it has more entries than the {header.n_entries:,} that its header declares. "
                "If they all belong, correct the count in the size line."
            )
        if count:
            yield line, chunk.removeprefix(b"+"), count
    if total < header.n_entries:
        raise FormatError(
            f"its header declares {header.n_entries:,} entries, and it has only {total:,}. "
            "It may have been truncated."
        )


def _count_entries(chunk: bytes, first_line: int, header: Header) -> int:
    """Check each line. With every run of digits cut to one zero, few lines differ."""
    codes = np.frombuffer(chunk.translate(_DIGITS_AS_ZERO), np.uint8)
    is_digit = codes == ord("0")
    outlines = codes[:-1][~(is_digit[:-1] & is_digit[1:])].tobytes().split(b"\n")
    names = ["ROW", "COLUMN"] * (header.layout == "coordinate")
    names += ["VALUE"] * (header.field != "pattern")
    entry = rb"[ \t]+".join(_NUMBER if name == "VALUE" else b"0" for name in names)
    counts = {outline: n for outline, n in Counter(outlines).items() if outline.strip(b" \t")}
    for outline in counts:
        if not re.fullmatch(entry, outline.strip(b" \t")):
            at = outlines.index(outline)
            shown = chunk.split(b"\n", at + 1)[at][:80].decode()
            raise FormatError(f"line {first_line + at:,} is {shown!r}, not {' '.join(names)}")
    return sum(counts.values())


def _parse(header: Header, first_line: int, body: bytes, sizes: str) -> Any:
    field = header.field
    if field.endswith("integer") and body.translate(None, b"0123456789 \t\n-"):
        field = "real"  # R writes 100000 as 1e+05, even under "integer"

    def parse(lines: bytes, symmetry: str, sizes: str) -> Any:
        head = f"%%MatrixMarket matrix {header.layout} {field} {symmetry}\n{sizes}\n"
        return scipy.io.mmread(io.BytesIO(head.encode() + lines), **_AS_ARRAY)

    def parse_some(lines: bytes) -> None:
        if count := sum(bool(line.strip()) for line in lines.splitlines()):
            sizes = f"{count} 1" if header.layout == "array" else f"{n_rows} {n_columns} {count}"
            parse(lines, "general", sizes)

    n_rows, n_columns = header.shape
    try:
        return parse(body, header.symmetry, sizes)
    except (ValueError, OverflowError) as error:  # the form of each line has been checked
        raise FormatError(
            f"{text.refused_line(parse_some, body, first_line)} has an index out of bounds for "
            f"{n_rows:,} x {n_columns:,}, counting from 1, or a value out of range for {field!r}"
        ) from error
