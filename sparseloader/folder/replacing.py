"""Building a folder beside its place and putting it there in one step, so that nothing is lost."""

from __future__ import annotations

import contextlib
import ctypes
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import filelock

from ..errors import FormatError, listing
from .manifest import FILE_NAME, MANIFEST, file_entries, names_the_format, read_manifest

# What file browsers leave behind, and nobody misses.
_LITTER = {".DS_Store", "Thumbs.db"}
# These mark a folder that is one whole input, ours or zarr's, to which nothing may be added.
_SEALS = (MANIFEST, "zarr.json", ".zgroup")


class OccupiedError(FileExistsError, ValueError):
    """The place of the output holds something that must not be replaced."""


def set_aside(out: Path) -> Path:
    """Where the old store waits, on a file system that can't swap two folders in one step."""
    return out.parent / f".{out.name}.previous"


@contextlib.contextmanager
def staged(out: Path, overwrite: bool, inputs: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    """An empty folder that becomes `out` if the block ends well, and a folder for scratch files."""
    out = out.resolve()
    if not out.exists() and names_the_format(set_aside(out)):
        set_aside(out).rename(out)
    _check_replaceable(out, overwrite, inputs)
    out.parent.mkdir(parents=True, exist_ok=True)
    # Parts of a corpus convert side by side, and none may take another's work for abandoned.
    is_long, mark = len(out.name) > 50, zlib.crc32(os.fsencode(out.name))
    prefix = f".{out.name[:41]}-{mark:08x}.partial-" if is_long else f".{out.name}.partial-"
    _remove_abandoned(out.parent, prefix)
    work = out.parent / f"{prefix}{secrets.token_hex(8)}"
    work.mkdir()
    lock = filelock.FileLock(work / "lock")
    try:
        with contextlib.suppress(OSError, NotImplementedError):  # a file system without locks
            lock.acquire(timeout=0)
        (work / "store").mkdir()
        yield work / "store", work
        _sync(work / "store")
        _check_replaceable(out, overwrite, inputs)  # hours may have passed
        _commit(work / "store", out)
        _sync(out.parent)
    finally:
        lock.release()
        _remove(work)


def _check_replaceable(out: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    for path in inputs:
        is_sealed = any((path / name).is_file() for name in _SEALS)
        if is_sealed and path.resolve() in out.parents:
            raise OccupiedError(f"{out} is inside the input {path}. Choose another path.")
    if not out.exists():
        if file := next((place for place in out.parents if place.is_file()), None):
            raise OccupiedError(f"{out} can't be made, since {file} is a file.")
        return
    for path in (path.resolve() for path in inputs):
        if any(place.exists() and place.samefile(out) for place in (path, *path.parents)):
            raise OccupiedError(
                f"{out} is or holds an input, and is never replaced. Choose another path."
            )
    entries = (
        [entry for entry in out.iterdir() if entry.name not in _LITTER] if out.is_dir() else None
    )
    if entries is None or (entries and not names_the_format(out)):
        raise OccupiedError(
            f"{out} exists and is not a store folder, so not even overwrite replaces it. "
            "Choose another path."
        )
    if not overwrite:
        raise OccupiedError(f"{out} exists. To replace it, say overwrite=True, or --overwrite.")
    try:
        is_own: Callable[[str], object] = {MANIFEST, *file_entries(read_manifest(out))}.__contains__
    except FormatError:  # a damaged store may be replaced too
        is_own = FILE_NAME.fullmatch
    foreign = [e.name for e in entries if e.is_dir() or not is_own(e.name)]
    if foreign:
        raise OccupiedError(
            f"{out} holds files that are no part of a store, which overwrite would lose: "
            f"{listing(sorted(foreign))}. Move them away first."
        )


def _commit(new: Path, out: Path) -> None:
    """Afterwards, whatever was at `out` is in the folder that `new` was in."""
    aside = set_aside(out)
    if os.path.isdir(aside) and names_the_format(aside):  # from a run that died just before its end
        aside.rename(new.with_name("older"))
    if not out.exists():
        new.rename(out)
    elif not _exchange(new, out):
        out.rename(aside)  # should we die here, `load` and `convert` look for it there
        try:
            new.rename(out)
        finally:
            aside.rename(new if out.exists() else out)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    if sys.platform not in ("linux", "darwin"):
        return False
    libc, names = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    at_cwd, swap = -100, 2  # AT_FDCWD; RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(at_cwd, names[0], at_cwd, names[1], swap) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(*names, swap) == 0


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """Remove what killed conversions left. A living one holds its lock."""
    for work in [parent / name for name in os.listdir(parent) if name.startswith(prefix)]:
        with contextlib.suppress(OSError, NotImplementedError):  # filelock's Timeout is an OSError
            with filelock.FileLock(work / "lock", timeout=0):
                # Should the lock not reach its owner's machine, the owner now fails as a whole.
                work = work.rename(parent / f"{prefix}{secrets.token_hex(8)}")
            _remove(work)


def _remove(work: Path) -> None:
    for manifest in work.glob(f"*/{MANIFEST}"):  # first, so that no half of a store ever opens
        with contextlib.suppress(OSError):
            manifest.unlink()
    shutil.rmtree(work, ignore_errors=True)


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every system can sync a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
