"""The files of a store folder, each with its length and a CRC-32 of every 16 MiB.

Files are read and never mapped. That keeps them out of this process's memory, and makes a cut
file an error instead of a signal.
"""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from deflate import crc32
from numpy.lib import format as npy

from ..errors import FormatError
from ..store.devices import require
from .descriptors import HeldFile, held_open
from .locations import Location
from .urls import Entry, Url

PIECE_BYTES = 1 << 24
REMEDY = "Copy the folder again, or convert its source again."
IF_REPLACED = "If the folder was moved or replaced after it was loaded, load it again."
# Read at a time, so that the CRC finds the bytes in the cache.
_STEP_BYTES = 1 << 20
# The magic string, the version and the length of the header.
_PREAMBLE_BYTES = 10
_HOST = torch.device("cpu")
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class StoredFile:
    """A file with the length and the CRCs that it should have. Without `crcs`, those it has."""

    #: Set on the result of `kept_open`, if there was a descriptor to spare.
    _held: HeldFile | None = None
    #: At a URL, what the folder's listing said of the file when it was opened.
    listed: Entry | None = None

    def __init__(self, path: Location, n_bytes: int, crcs: Sequence[int] | None = None) -> None:
        self.path, self.n_bytes = path, n_bytes
        self._first_stamp = self._stamp()
        self._intact: set[tuple[Any, int]] = set()
        self.crcs = list(
            map(self._crc, range(-(-n_bytes // PIECE_BYTES))) if crcs is None else crcs
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    def kept_open(self) -> Self:
        """The same file, held open if it can be, so that it may be replaced meanwhile."""
        try:
            held = None if isinstance(self.path, Url) else self._held or held_open(self.path)
        except _ABSENT:
            raise self.changed("is missing") from None
        twin = self if held is None else copy.copy(self)
        twin._held = held
        return twin

    def damaged(self, problem: str) -> FormatError:
        return FormatError(f"{self.path.name} {problem}. {REMEDY}", source=self.path.parent)

    def changed(self, problem: str) -> FormatError:
        """As `damaged`, where the cause may also be that the folder is another one by now."""
        message = f"{self.path.name} {problem}. {REMEDY} {IF_REPLACED}"
        return FormatError(message, source=self.path.parent)

    def read_checked(self, position: int, out: np.ndarray) -> None:
        """Fill a byte array from `position`, and check the pieces that hold it."""
        self.read_into(position, out)
        self.check(position, position + len(out))

    def read_into(self, position: int, out: np.ndarray) -> None:
        """Fill a byte array from `position`. `check` then tells whether it is right."""
        if not isinstance(self.path, Url):
            self._read(position, out)
            return
        while len(out):  # a second request may get other bytes, so check those that are used
            piece, within = divmod(position, PIECE_BYTES)
            part = _fetched_piece(self, piece)[within : within + len(out)]
            out[: len(part)] = part
            out, position = out[len(part) :], position + len(part)

    def check(self, starts: Any = 0, ends: Any = None) -> None:
        """Check the pieces that hold these ranges of bytes: once, and again if the file changes.

        Call it after reading them, so that a change in between is seen.
        """
        stamp, count = self._stamp(), len(self.crcs)
        firsts = np.atleast_1d(starts // PIECE_BYTES)
        lasts = np.atleast_1d(count if ends is None else -(-ends // PIECE_BYTES))
        ranges_open = np.cumsum(
            np.bincount(firsts, None, count + 1) - np.bincount(lasts, None, count + 1)
        )
        for piece in np.flatnonzero(ranges_open).tolist():
            if (stamp, piece) not in self._intact:
                self._compare(piece, self._crc(piece))
                self._intact.add((stamp, piece))

    @property
    def has_changed(self) -> bool:
        """Whether a file on a disk may have been written to since its folder was opened."""
        return self._stamp() != self._first_stamp

    def require_size(self, size: int | None) -> None:
        if size is not None and size != self.n_bytes:
            raise self.changed(
                f"{'is truncated' if size < self.n_bytes else 'was changed'}: it has "
                f"{size:,} bytes, and the manifest says {self.n_bytes:,}"
            )

    def _stamp(self) -> tuple[int, int] | None:
        if isinstance(self.path, Url):
            return None
        try:
            status = os.stat(self.path if self._held is None else self._held.descriptor)
        except _ABSENT:
            raise self.changed("is missing") from None
        self.require_size(status.st_size)
        return status.st_ino, status.st_mtime_ns

    @contextmanager
    def _opened(self) -> Iterator[int]:
        """The descriptor that is held, or one for this read."""
        assert isinstance(self.path, Path)
        if self._held is not None:
            yield self._held.descriptor
            return
        try:
            descriptor = os.open(self.path, _READ_ONLY)
            try:
                yield descriptor
            finally:
                os.close(descriptor)
        except _ABSENT:
            raise self.changed("is missing") from None

    def _read(self, position: int, out: np.ndarray) -> None:
        if isinstance(self.path, Url):
            self._fetch(self.path, np.array([position]), np.array([position + len(out)]), out)
            return
        with self._opened() as descriptor:
            self._read_from(descriptor, position, out)

    def _read_from(self, descriptor: int, position: int, out: np.ndarray) -> None:
        while len(out):
            if hasattr(os, "preadv"):
                count = os.preadv(descriptor, [out.data], position)
            else:  # where no descriptor is held, so none is shared
                with open(descriptor, "rb", buffering=0, closefd=False) as file:
                    file.seek(position)
                    count = file.readinto(out.data) or 0
            if not count:
                raise self.changed("was cut short after it was opened")
            out, position = out[count:], position + count

    def _fetch(self, url: Url, starts: np.ndarray, ends: np.ndarray, out: np.ndarray) -> None:
        try:
            url.read_ranges(starts, ends, out)
        except _ABSENT:
            raise self.changed("is missing") from None
        except ConnectionError:
            with suppress(OSError):
                self.require_size(url.size())  # which may be why the replies were short
            raise

    def _crc(self, piece: int) -> int:
        stop, crc = min((piece + 1) * PIECE_BYTES, self.n_bytes), 0
        step = PIECE_BYTES if isinstance(self.path, Url) else _STEP_BYTES
        buffer = np.empty(step, np.uint8)
        for start in range(piece * PIECE_BYTES, stop, step):
            self._read(start, buffer[: stop - start])
            crc = crc32(buffer[: stop - start].data, crc)
        return crc

    def _compare(self, piece: int, crc: int) -> None:
        if crc != self.crcs[piece]:
            start, stop = piece * PIECE_BYTES, min((piece + 1) * PIECE_BYTES, self.n_bytes)
            raise self.changed(
                f"is damaged or was changed: bytes {start:,} to {stop:,} have the wrong checksum"
            )


@lru_cache(maxsize=4)
def _fetched_piece(file: StoredFile, piece: int) -> np.ndarray:
    raw = np.empty(min(PIECE_BYTES, file.n_bytes - piece * PIECE_BYTES), np.uint8)
    file._read(piece * PIECE_BYTES, raw)
    file._compare(piece, crc32(raw.data))
    file._intact.add((None, piece))
    return raw


def require_unchanged(files: Sequence[StoredFile]) -> None:
    """Raise if the listing of their folder, at a URL, shows that one of these was replaced."""
    folder = files[0].path.parent
    if isinstance(folder, Url) and files[0].listed is not None:
        try:
            listing = folder.listing()
        except FileNotFoundError:
            listing = {}
        for file in files:
            if listing.get(file.path.name) != file.listed:
                raise file.changed("was replaced while it was read")


class ArrayFile(StoredFile):
    """A `.npy` file whose header agrees with the manifest. Its data starts at `offset`."""

    def __init__(
        self,
        path: Location,
        n_bytes: int,
        crcs: Sequence[int] | None,
        dtype: np.dtype,
        shape: tuple[int, ...],
    ) -> None:
        super().__init__(path, n_bytes, crcs)
        self.dtype, self.shape = dtype, shape
        #: The bytes of one step along the first axis, and those of the whole array.
        self.item_bytes = math.prod(shape[1:]) * dtype.itemsize
        self.nbytes = shape[0] * self.item_bytes
        self.offset = n_bytes - self.nbytes
        if not (0 < self.offset < 1 << 16 and self.offset % 64 == 0):
            raise self._misdescribed()
        # At a URL it would take a request of its own, which only `running_check` needs.
        self._header = None if isinstance(path, Url) else self._read_header()

    def _misdescribed(self) -> FormatError:
        problem = f"is not the {self.dtype} array of shape {self.shape} that the manifest describes"
        if isinstance(self.path, Url):  # where headers are read later
            return self.changed(f"is damaged or was changed: it {problem}")
        return self.damaged(problem)

    def _read_header(self) -> bytes:
        raw = np.empty(self.offset, np.uint8)
        self._read(0, raw)
        return self._checked_header(raw.tobytes())

    def _checked_header(self, found: bytes) -> bytes:
        """By comparison, since numpy's parser would run Python's on the file's bytes."""
        ours = _header(self.dtype, self.shape, self.offset)
        if found != ours and found != ours.replace(b")}  ", b"), }"):  # as numpy.save writes it
            raise self._misdescribed()
        return found

    def read(self, advice: str = "Use a machine with more memory.") -> np.ndarray:
        """The whole array, checked."""
        require(self.nbytes, _HOST, str(self.path), advice)
        raw = np.empty(self.n_bytes, np.uint8)
        for piece, start in enumerate(range(0, self.n_bytes, PIECE_BYTES)):
            self._read_piece(piece, raw[start : start + PIECE_BYTES])
        return raw[self.offset :].view(self.dtype).reshape(self.shape)

    def pieces(self) -> Iterator[np.ndarray]:
        """A 1-D array's values in order, checked, in bounded memory."""
        for piece, start in enumerate(range(0, self.n_bytes, PIECE_BYTES)):
            raw = np.empty(min(PIECE_BYTES, self.n_bytes - start), np.uint8)
            self._read_piece(piece, raw)
            yield raw[max(self.offset - start, 0) :].view(self.dtype)

    def _read_piece(self, piece: int, out: np.ndarray) -> None:
        self._read(piece * PIECE_BYTES, out)
        self._compare(piece, crc32(out.data))
        if piece == 0 and isinstance(self.path, Url):
            self._checked_header(out[: self.offset].tobytes())

    def running_check(self) -> Callable[[np.ndarray], None]:
        """A function to call with all the array's values in order, any number at a time."""
        position = crc = 0

        def check(values: np.ndarray) -> None:
            nonlocal position, crc
            raw = as_bytes(values)
            while len(raw):
                piece, within = divmod(position, PIECE_BYTES)
                part, raw = raw[: PIECE_BYTES - within], raw[PIECE_BYTES - within :]
                position, crc = position + len(part), crc32(part.data, crc if within else 0)
                if position % PIECE_BYTES == 0 or position == self.n_bytes:
                    self._compare(piece, crc)

        check(np.frombuffer(self._header or self._read_header(), np.uint8))
        return check

    def read_ranges(
        self, starts: np.ndarray, ends: np.ndarray, out: np.ndarray, n_threads: int
    ) -> None:
        """Fill `out` with each ``array[start:end]``, end to end and unchecked."""
        if isinstance(self.path, Url):
            self._fetch(self.path, self.positions(starts), self.positions(ends), as_bytes(out))
            return
        self._read_ranges(self.positions(starts), self.positions(ends), as_bytes(out), n_threads)
        if self._held is None:  # it may be another folder's by now, which row checksums may miss
            self.check_if_changed(starts, ends)

    def _read_ranges(
        self, starts: np.ndarray, ends: np.ndarray, raw: np.ndarray, n_threads: int
    ) -> None:
        places, done = np.append(0, np.cumsum(ends - starts)), np.zeros(len(starts), np.int64)
        assert places[-1] == len(raw)
        with self._opened() as descriptor:
            if len(starts) > 1 and hasattr(os, "preadv"):
                from ..kernels.cpu.read_ranges import read_ranges

                done = read_ranges(descriptor, starts, places, raw, n_threads)
            # The kernel tries each range once. Here a short read goes on, and a failed one raises.
            for k in np.flatnonzero(done < ends - starts):
                rest = raw[places[k] + done[k] : places[k + 1]]
                self._read_from(descriptor, int(starts[k] + done[k]), rest)

    def read_checked_ranges(
        self, starts: np.ndarray, ends: np.ndarray, out: np.ndarray, n_threads: int
    ) -> None:
        """As `read_ranges`, and checked by the CRCs of the pieces that hold them."""
        if not isinstance(self.path, Url):
            self.read_ranges(starts, ends, out, n_threads)
            self.check(self.positions(starts), self.positions(ends))
            return
        places = np.append(0, np.cumsum(ends - starts))
        for k in np.argsort(starts):
            self.read_into(int(self.positions(starts[k])), as_bytes(out[places[k] : places[k + 1]]))

    def check_if_changed(self, starts: np.ndarray, ends: np.ndarray) -> None:
        if self.has_changed:
            self.check(self.positions(starts), self.positions(ends))

    def announce(self, starts: np.ndarray, ends: np.ndarray) -> None:
        """Have the system start on these ranges, all at once, so that the disk stays busy."""
        if isinstance(self.path, Path) and len(starts) > 1 and hasattr(os, "preadv"):
            from ..kernels.cpu.read_ranges import announce

            with self._opened() as descriptor:
                announce(descriptor, self.positions(starts), self.positions(ends))

    def positions(self, items: Any) -> Any:
        return self.offset + items * self.item_bytes


class ArrayWriter:
    """Writes a `.npy` file of unknown length, a block of leading entries at a time."""

    def __init__(self, path: Path, dtype: Any, tail: tuple[int, ...] = ()) -> None:
        self.path, self.dtype, self._tail, self.length = path, np.dtype(dtype), tail, 0
        # Room for the header of any length, so that the true one can be written over it.
        self._offset = -(-len(_header(self.dtype, (2**63, *tail), _PREAMBLE_BYTES)) // 64) * 64
        path.write_bytes(bytes(self._offset))

    def append(self, values: np.ndarray) -> None:
        """Add values that the file's type holds exactly."""
        with open(self.path, "ab") as file:
            file.write(as_bytes(np.ascontiguousarray(values, self.dtype)).data)
        self.length += len(values)

    def widen(self, dtype: Any) -> None:
        """Change the type of a 1-D file to one that holds what it has so far."""
        wide = ArrayWriter(self.path.with_suffix(".wide"), dtype)
        with open(self.path, "rb") as file:
            file.seek(self._offset)
            while raw := file.read(PIECE_BYTES):
                wide.append(np.frombuffer(raw, self.dtype))
        wide.path.replace(self.path)
        self.dtype = wide.dtype

    def finish(self) -> ArrayFile:
        shape = (self.length, *self._tail)
        with open(self.path, "r+b") as file:
            file.write(_header(self.dtype, shape, self._offset))
        return ArrayFile(self.path, flushed_size(self.path), None, self.dtype, shape)


def flushed_size(path: Path) -> int:
    """The size of a file that has just been written. It is on the disk when this returns."""
    with open(path, "r+b") as file:
        os.fsync(file.fileno())
    return path.stat().st_size


def as_bytes(values: np.ndarray) -> np.ndarray:
    """A contiguous array's own memory."""
    return values.reshape(-1).view(np.uint8) if values.size else np.empty(0, np.uint8)


def _header(dtype: np.dtype, shape: tuple[int, ...], n_bytes: int) -> bytes:
    size = n_bytes - _PREAMBLE_BYTES
    fields = repr({"descr": dtype.str, "fortran_order": False, "shape": shape}).encode()
    return npy.magic(1, 0) + size.to_bytes(2, "little") + fields.ljust(size - 1) + b"\n"
