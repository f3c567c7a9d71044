"""The files of a store folder, each with its length and a CRC-32 of every 16 MiB.

Files are read and never mapped. That keeps them out of this process's memory, and makes a cut
file an error instead of a signal.
"""

from __future__ import annotations

import copy
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from deflate import crc32
from numpy.lib import format as npy

from ..errors import FormatError
from ..store.devices import require

PIECE_BYTES = 1 << 24
REMEDY = "Copy the folder again, or convert its source again."
_IF_REPLACED = "If the folder was moved or replaced after it was loaded, load it again."
# Read at a time, so that the CRC finds the bytes in the cache.
_STEP_BYTES = 1 << 20
# The magic string, the version and the length of the header.
_PREAMBLE_BYTES = 10


class StoredFile:
    """A file with the length and the CRCs that it should have. Without `crcs`, those it has."""

    #: Set on the result of `kept_open`.
    _descriptor: int | None = None

    def __init__(self, path: Path, n_bytes: int, crcs: Sequence[int] | None = None) -> None:
        self.path, self.n_bytes = path, n_bytes
        self._first_stamp = self._stamp()
        self._intact: set[tuple[Any, int]] = set()
        self.crcs = list(
            map(self._crc, range(-(-n_bytes // PIECE_BYTES))) if crcs is None else crcs
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptor": None}

    def kept_open(self) -> Self:
        """The same file, held open where the system lets it be replaced meanwhile."""
        twin = copy.copy(self)
        if hasattr(os, "preadv"):
            with self._present():
                twin._descriptor = os.open(self.path, os.O_RDONLY)
            weakref.finalize(twin, os.close, twin._descriptor).atexit = False
        return twin

    def damaged(self, problem: str) -> FormatError:
        return FormatError(f"{self.path.name} {problem}. {REMEDY}", source=self.path.parent)

    def changed(self, problem: str) -> FormatError:
        """As `damaged`, where the cause may also be that the folder is another one by now."""
        message = f"{self.path.name} {problem}. {REMEDY} {_IF_REPLACED}"
        return FormatError(message, source=self.path.parent)

    def read_into(self, position: int, out: np.ndarray) -> None:
        """Fill a byte array from `position`, unchecked."""
        with self._reader() as read:
            while len(out):
                if not (count := read([out.data], position)):
                    raise self.changed("was cut short after it was opened")
                out, position = out[count:], position + count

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
        """Whether the file may have been written to since its folder was opened."""
        return self._stamp() != self._first_stamp

    def _stamp(self) -> tuple[int, int]:
        with self._present():
            status = os.stat(self.path if self._descriptor is None else self._descriptor)
        if status.st_size != self.n_bytes:
            raise self.changed(
                f"{'is truncated' if status.st_size < self.n_bytes else 'was changed'}: it has "
                f"{status.st_size:,} bytes, and the manifest says {self.n_bytes:,}"
            )
        return status.st_ino, status.st_mtime_ns

    def _crc(self, piece: int) -> int:
        stop, crc = min((piece + 1) * PIECE_BYTES, self.n_bytes), 0
        buffer = np.empty(_STEP_BYTES, np.uint8)
        for start in range(piece * PIECE_BYTES, stop, _STEP_BYTES):
            self.read_into(start, buffer[: stop - start])
            crc = crc32(buffer[: stop - start].data, crc)
        return crc

    def _compare(self, piece: int, crc: int) -> None:
        if crc != self.crcs[piece]:
            start, stop = piece * PIECE_BYTES, min((piece + 1) * PIECE_BYTES, self.n_bytes)
            raise self.changed(
                f"is damaged or was changed: bytes {start:,} to {stop:,} have the wrong checksum"
            )

    @contextmanager
    def _reader(self) -> Iterator[Callable[[list[Any], int], int]]:
        if self._descriptor is not None:
            yield partial(os.preadv, self._descriptor)
            return
        with self._present(), open(self.path, "rb", buffering=0) as file:

            def read(buffers: list[Any], position: int) -> int:
                file.seek(position)
                return file.readinto(*buffers) or 0

            yield read

    @contextmanager
    def _present(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise self.changed("is missing") from None


class ArrayFile(StoredFile):
    """A `.npy` file whose header agrees with the manifest. Its data starts at `offset`."""

    def __init__(
        self,
        path: Path,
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
        if not (0 < self.offset < 1 << 16 and self.offset % 64 == 0 and self._has_its_header()):
            raise self.damaged(
                f"is not the {dtype} array of shape {shape} that the manifest describes"
            )

    def _has_its_header(self) -> bool:
        """By comparison, since numpy's parser would run Python's on the file's bytes."""
        self._header = np.empty(self.offset, np.uint8)
        self.read_into(0, self._header)
        ours = _header(self.dtype, self.shape, self.offset)
        return self._header.tobytes() in (ours, ours.replace(b")}  ", b"), }"))  # or numpy.save's

    def read(self, advice: str = "Use a machine with more memory.") -> np.ndarray:
        """The whole array, checked."""
        require(self.nbytes, torch.device("cpu"), str(self.path), advice)
        values, check = np.empty(self.shape, self.dtype), self.running_check()
        raw = as_bytes(values)
        for start in range(0, len(raw), PIECE_BYTES):
            self.read_into(self.offset + start, raw[start : start + PIECE_BYTES])
            check(raw[start : start + PIECE_BYTES])
        return values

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

        check(self._header)
        return check

    def read_ranges(
        self, starts: np.ndarray, ends: np.ndarray, out: np.ndarray, n_threads: int
    ) -> None:
        """Fill `out` with each ``array[start:end]``, end to end and unchecked."""
        starts, ends, raw = self.positions(starts), self.positions(ends), as_bytes(out)
        places, done = np.append(0, np.cumsum(ends - starts)), np.zeros(len(starts), np.int64)
        assert places[-1] == len(raw)
        if self._descriptor is not None and len(starts) > 1:
            from ..kernels.cpu.read_ranges import read_ranges

            done = read_ranges(self._descriptor, starts, places, raw, n_threads)
        # The kernel tries each range once. Here a short read goes on, and a failed one raises.
        for k in np.flatnonzero(done < ends - starts):
            self.read_into(int(starts[k] + done[k]), raw[places[k] + done[k] : places[k + 1]])

    def announce(self, starts: np.ndarray, ends: np.ndarray) -> None:
        """Have the system start on these ranges, all at once, so that the disk stays busy."""
        if self._descriptor is not None and len(starts) > 1:
            from ..kernels.cpu.read_ranges import announce

            announce(self._descriptor, self.positions(starts), self.positions(ends))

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
