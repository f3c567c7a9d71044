"""Reading text files whatever their compression, byte order mark and line ends."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ...errors import FormatError
from ..source import blaming

#: No deflated stream inflates by more than this.
MAX_DEFLATE_RATIO = 1032
CHUNK_CHARACTERS = 1 << 24
_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


@contextmanager
def decompressed(path: Path) -> Iterator[IO[bytes]]:
    with blaming(path, "gzip", "bz2", "lzma", "encodings"), open(path, "rb") as raw:
        magic = raw.peek(8)
        opener = next((f for start, f in _DECOMPRESSORS.items() if magic.startswith(start)), None)
        try:
            yield raw if opener is None else opener(raw)
        except EOFError as error:
            raise FormatError(
                "the compressed file is truncated. Download or copy it again."
            ) from error


@contextmanager
def opened(path: Path, errors: str = "replace") -> Iterator[IO[str]]:
    with decompressed(path) as stream:
        is_wide = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        stream.seek(0)
        with io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", errors) as text:
            yield text


def chunks(text: IO[str], line: int = 1) -> Iterator[tuple[int, bytes]]:
    """The rest of `text` as whole lines in ASCII, each chunk with the number of its first line."""
    while chunk := text.read(CHUNK_CHARACTERS):
        chunk += text.readline()
        yield line, chunk.encode("ascii", "replace") + b"\n"
        line += chunk.count("\n")


def refused_line(parse: Callable[[bytes], Any], chunk: bytes, first_line: int) -> str:
    """The number and text of the first bad line of a chunk, found by halving it."""
    lines = chunk.splitlines(keepends=True)
    low, high = 0, len(lines)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            parse(b"".join(lines[low:middle]))
            low = middle
        except (ValueError, OverflowError, IndexError):
            high = middle
    return f"line {first_line + low:,} ({lines[low].strip()[:80].decode()!r})"


def table(path: Path) -> list[list[str]]:
    """The fields of each line of a tab-separated file. All stay text: ``NA`` is a gene's name."""
    with opened(path, "surrogateescape") as text:
        content = text.read()
    try:
        content.encode()
    except UnicodeEncodeError:
        content = content.encode(errors="surrogateescape").decode("cp1252", "replace")
    lines = (line for line in content.split("\n") if line.strip())
    return [[_unquoted(field.strip()) for field in line.split("\t")] for line in lines]


def _unquoted(field: str) -> str:
    return (
        field[1:-1].replace('""', '"') if len(field) > 1 and field[0] == field[-1] == '"' else field
    )
