"""`manifest.json`: what a store folder holds, sealed with a hash of itself."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from ..errors import FormatError
from .files import REMEDY

MANIFEST = "manifest.json"
FORMAT = "sparseloader"
VERSION = 1
#: Every name that a file of a store can have. No other string of a manifest becomes a path.
FILE_NAME = re.compile(
    r"manifest\.json|(indptr|indices|data|word_offsets|words|columns|obsm\.[0-9]+)\.npy"
    r"|(obs|var)(\.categories)?\.parquet"
)


def serialised(content: dict[str, Any]) -> bytes:
    """The manifest's bytes: `content`, after the format's name and before the seal."""
    body = {"format": FORMAT, "format_version": VERSION} | content
    body.pop("sha256", None)
    return (json.dumps(body | {"sha256": _seal(body)}, indent=1) + "\n").encode()


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise FormatError(f"it has no {MANIFEST}, so it is not a whole store folder. {REMEDY}")
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
    except ValueError as error:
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
    if content.get("sha256") != _seal({k: v for k, v in content.items() if k != "sha256"}):
        raise FormatError(f"{MANIFEST} was edited or is damaged: its checksum is wrong. {REMEDY}")
    return content


def names_the_format(folder: Path) -> bool:
    """Whether a folder's manifest, whole or not, is a store's."""
    try:
        with open(folder / MANIFEST, "rb") as file:
            return re.search(rb'"format":\s*"sparseloader"', file.read(1 << 20)) is not None
    except OSError:
        return False


def _seal(body: dict[str, Any]) -> str:
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
