"""Where a folder is: on a disk, or at a URL."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from .urls import Url

#: Both have ``/``, `name` and `parent`, and are safe to print.
Location = Path | Url

_URL = re.compile(r"(\w+::)*[a-zA-Z][\w+.-]+://")
_LOCAL = re.compile(r"(file|local)://")


def is_url(source: Any) -> bool:
    return isinstance(source, Url) or (isinstance(source, str) and bool(_URL.match(source)))


def locate(source: Any, storage_options: Mapping[str, Any] | None = None) -> Location:
    """A path or a URL as given by the user. A ``file://`` URL is a path. Nothing is read."""
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    if isinstance(source, Url):
        return source
    if not is_url(source):
        if storage_options:
            raise ValueError(f"storage_options= is for URLs, and {source} is not one")
        return Path(os.fsdecode(source)).expanduser()
    if _LOCAL.match(source):
        path = source.partition("://")[2]  # fsspec takes it as it is, and `Path.as_uri` escapes it
        return Path(path if os.path.exists(path) else unquote(path)).expanduser()
    return Url(source, dict(storage_options or {}))


def entries(folder: Location) -> dict[str, bool]:
    """For each name in a folder, in order, whether it is a folder itself.

    Raises `FileNotFoundError` or `NotADirectoryError` if there is no such folder.
    """
    if isinstance(folder, Url):
        found = {name: entry.is_folder for name, entry in folder.listing().items()}
    else:
        with os.scandir(folder) as listed:
            found = {entry.name: entry.is_dir() for entry in listed}
    return dict(sorted(found.items()))
