"""Keeping files open, as long as the process has descriptors to spare."""

from __future__ import annotations

import os
import weakref
from dataclasses import dataclass
from pathlib import Path

#: The descriptors that are held open.
_held: set[int] = set()


@dataclass(frozen=True)
class HeldFile:
    """Open until nothing refers to it."""

    descriptor: int


def held_open(path: Path) -> HeldFile | None:
    """The file, or None if it must be opened for each read.

    Such files take at most half of the process's limit. Windows holds none.
    """
    if not hasattr(os, "preadv"):
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit != resource.RLIM_INFINITY and len(_held) >= limit // 2:
        return None
    file = HeldFile(os.open(path, os.O_RDONLY))
    _held.add(file.descriptor)
    weakref.finalize(file, _release, file.descriptor).atexit = False
    return file


def _release(descriptor: int) -> None:
    _held.discard(descriptor)
    os.close(descriptor)
