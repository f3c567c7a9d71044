"""Files on a disk, which stay open only while the process has descriptors to spare."""

from __future__ import annotations

import os
import weakref
from pathlib import Path

import numpy as np

#: The descriptors that are held open.
_held: set[int] = set()
_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class OpenFile:
    """A file that is open until `close`, or until nothing refers to it."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, _FLAGS)

    def __enter__(self) -> OpenFile:
        return self

    def __exit__(self, *error: object) -> None:
        if self.descriptor not in _held:
            os.close(self.descriptor)

    def read(self, position: int, out: np.ndarray) -> int:
        """Read into a byte array. Returns how many bytes there were."""
        if hasattr(os, "preadv"):
            return os.preadv(self.descriptor, [out.data], position)
        with open(self.descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(position)
            return file.readinto(out.data) or 0


def held_open(path: Path) -> OpenFile | None:
    """The file, open until nothing refers to it; or None if it must be opened for each read.

    Such files take at most half of the process's limit. Windows holds none.
    """
    if not hasattr(os, "preadv"):
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit != resource.RLIM_INFINITY and len(_held) >= limit // 2:
        return None
    file = OpenFile(path)
    _held.add(file.descriptor)
    weakref.finalize(file, _release, file.descriptor).atexit = False
    return file


def _release(descriptor: int) -> None:
    _held.discard(descriptor)
    os.close(descriptor)
