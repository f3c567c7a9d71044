"""`manifest.json`: what a store folder holds, sealed with a hash of itself."""

from __future__ import annotations

import hashlib
import json
import re
import stat
from typing import Any

from ..errors import FormatError
from .files import REMEDY
from .locations import Location
from .urls import Url

MANIFEST = "manifest.json"
FORMAT = "sparseloader"
VERSION = 1
_MOST_BYTES = 1 << 26
#: Every name that a file of a store can have. No other string of a manifest becomes a path.
FILE_NAME = re.compile(
    r"manifest\.json|(indptr|indices|data|word_offsets|words|columns|obsm\.[0-9]+)\.npy"
    r"|(rows|obsm\.[0-9]+)\.checksums\.npy|(obs|var)(\.categories)?\.parquet"
)


def serialised(content: dict[str, Any]) -> bytes:
    """The manifest's bytes: `content`, after the format's name and before the seal."""
    body = {"format": FORMAT, "format_version": VERSION} | content
    body.pop("sha256", None)
    text = json.dumps(body | {"sha256": _seal(body)}, indent=1) + "\n"
    if len(text) > _MOST_BYTES:
        raise ValueError(
            "a folder's manifest holds 64 MiB at most. Keep fewer obs and var columns."
        )
    return text.encode()


def read_manifest(folder: Location) -> dict[str, Any]:
    raw = _first_bytes(folder / MANIFEST, _MOST_BYTES + 1)
    if raw is None:
        raise FormatError(f"it has no {MANIFEST}, so it is not a whole store folder. {REMEDY}")
    if len(raw) > _MOST_BYTES:
        raise FormatError(f"its {MANIFEST} is over 64 MiB, which that of a store folder never is")
    try:
        content = json.loads(raw)
        seal = _seal(content) if isinstance(content, dict) else None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{MANIFEST} is truncated or damaged ({error}). {REMEDY}") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise FormatError(f"its {MANIFEST} is not that of a store folder")
    version = content.get("format_version")
    if type(version) is int and version > VERSION:
        raise FormatError(
            f"it has format version {version}, which is newer than this sparseloader reads "
            f"({VERSION}). Upgrade sparseloader."
        )
    if version != VERSION:
        raise FormatError(f"its format version, {version!r}, is unknown. {REMEDY}")
    if content.get("sha256") != seal:
        raise FormatError(f"{MANIFEST} was edited or is damaged: its checksum is wrong. {REMEDY}")
    return content


def field(entry: Any, key: str, kind: type) -> Any:
    """``entry[key]`` of a part of a manifest, which must be of this type. No int is negative."""
    value = entry.get(key) if isinstance(entry, dict) else None
    if type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**63):
        raise FormatError(f"its manifest is malformed: it has no valid {key!r}. {REMEDY}")
    return value


def file_entries(manifest: dict[str, Any]) -> dict[str, Any]:
    """What the manifest says of each other file. The first release knows only those of `files`."""
    added = field(manifest, "row_checksums", dict) if "row_checksums" in manifest else {}
    return {**field(manifest, "files", dict), **added}


def is_as_written(folder: Location, content: dict[str, Any]) -> bool:
    """Whether a folder's manifest has the very bytes that `content` is written as."""
    return _first_bytes(folder / MANIFEST, _MOST_BYTES + 1) == serialised(content)


def names_the_format(folder: Location) -> bool:
    """Whether a folder's manifest, whole or not, is a store's."""
    try:
        raw = _first_bytes(folder / MANIFEST, 1 << 20)
    except OSError:
        if isinstance(folder, Url):  # a failed request says nothing of the folder
            raise
        return False
    return raw is not None and re.search(rb'"format":\s*"sparseloader"', raw) is not None


def _first_bytes(file: Location, most: int) -> bytes | None:
    """None if there is no such file."""
    try:
        if isinstance(file, Url):
            return file.read_start(most, ending=b"}\n")
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            return None
        with open(file, "rb") as opened:
            return opened.read(min(most, status.st_size))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def _seal(content: dict[str, Any]) -> str:
    body = {key: value for key, value in content.items() if key != "sha256"}
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
