"""Choosing whether the next read of some files comes from memory or from the disk."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path


def states(folder: Path) -> dict[str, Callable[[], None] | None]:
    """The cache states that this system offers, each with what to call before every run."""
    return {"warm": None} | (
        {"cold": partial(evict, folder)} if hasattr(os, "posix_fadvise") else {}
    )


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache. On a file system in memory this does nothing."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())  # only clean pages can be dropped
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
