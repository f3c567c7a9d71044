"""The files of a store folder, each with its length and a CRC-32 of every 16 MiB.

Pieces are checked apart, so threads can share a file. A CRC costs far less than reading the
bytes does, so loading checks it too.
"""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from ..errors import FormatError
from ..io.compression import crc32
from ..kernels.csr import signed
from ..kernels.memory import empty
from ..prefetch import map_ahead

PIECE_BYTES = 1 << 24
REMEDY = "Copy the folder again, or convert its source again."
# Read at a time, so that the checksum and the checks find the bytes in the cache.
_STEP_BYTES = 1 << 21
# The magic string, the version and the length of the header.
_PREAMBLE_BYTES = 10

#: ``check(values, start)`` sees every stretch of an array, overlapping the last by one element.
Check = Callable[[np.ndarray, int], None]


@dataclass(frozen=True)
class StoredFile:
    path: Path
    n_bytes: int
    checksums: tuple[int, ...]

    @classmethod
    def of(cls, path: Path) -> StoredFile:
        """A file that has just been written. It is on the disk when this returns."""
        with open(path, "r+b", buffering=0) as file:
            os.fsync(file.fileno())
            return cls(path, path.stat().st_size, tuple(_checksums(file)))

    def check_size(self) -> None:
        if not self.path.is_file():
            raise FormatError(f"{self.path.name} is missing. {REMEDY}")
        found = self.path.stat().st_size
        if found != self.n_bytes:
            raise FormatError(
                f"{self.path.name} {'is truncated' if found < self.n_bytes else 'was changed'}: it "
                f"has {found:,} bytes, and the manifest says {self.n_bytes:,}. {REMEDY}"
            )

    def verify(self, file: IO[bytes]) -> None:
        found = list(_checksums(file))
        for piece in range(len(self.checksums)):
            self.compare(piece, found[piece] if len(found) == len(self.checksums) else None)

    def compare(self, piece: int, checksum: int | None) -> None:
        if checksum != self.checksums[piece]:
            start = piece * PIECE_BYTES
            raise FormatError(
                f"{self.path.name} is damaged or was changed: the checksum of its bytes {start:,} "
                f"to {min(start + PIECE_BYTES, self.n_bytes):,} is wrong. {REMEDY}"
            )


def _checksums(file: IO[bytes]) -> Iterator[int]:
    buffer = memoryview(bytearray(_STEP_BYTES))
    while True:
        checksum = size = 0
        while count := file.readinto(buffer[: PIECE_BYTES - size]):  # type: ignore[attr-defined]
            checksum, size = crc32(buffer[:count], checksum), size + count
        if not size:
            return
        yield checksum


@dataclass(frozen=True)
class ArrayFile:
    """A `.npy` file whose header agrees with the manifest. Its data starts at `offset`."""

    file: StoredFile
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    @classmethod
    def opened(cls, file: StoredFile, dtype: np.dtype, shape: tuple[int, ...]) -> ArrayFile:
        with open(file.path, "rb") as stream:
            try:
                is_first_version = npy.read_magic(stream) == (1, 0)
                header = npy.read_array_header_1_0(stream) if is_first_version else None
            except Exception:  # numpy's parser raises whatever Python's does
                header = None
            offset = stream.tell()
        n_bytes = offset + math.prod(shape) * dtype.itemsize
        if header != (shape, False, dtype) or n_bytes != file.n_bytes or offset % 64:
            raise FormatError(
                f"{file.path.name} is not the {dtype} array of shape {shape} that the manifest "
                f"describes. {REMEDY}"
            )
        return cls(file, dtype, shape, offset)

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def nbytes(self) -> int:
        return self.file.n_bytes - self.offset

    def __getitem__(self, span: slice) -> np.ndarray:
        """Some elements, unchecked."""
        start, stop, _ = span.indices(self.shape[0])
        values = np.empty(max(stop - start, 0), self.dtype)
        with open(self.path, "rb", buffering=0) as stream:
            stream.seek(self.offset + start * self.dtype.itemsize)
            self._fill(stream, values.view(np.uint8))
        return values

    def read(self, device: torch.device, check: Check | None = None) -> Tensor:
        """The whole array, flat and checked. A GPU gets it through a few pieces of host memory."""
        dtype = torch.from_numpy(np.empty(0, self.dtype)).dtype
        out = empty((math.prod(self.shape),), dtype, device)
        for start, piece in self._pieces(check, out.numpy() if device.type == "cpu" else None):
            if device.type != "cpu":
                signed(out)[start : start + len(piece)] = signed(torch.from_numpy(piece))
        return out

    def verify(self, check: Check | None = None) -> None:
        for _ in self._pieces(check, None):
            pass

    def _pieces(self, check: Check | None, out: np.ndarray | None) -> Iterator[tuple[int, Any]]:
        size = self.dtype.itemsize

        def read_piece(piece: int) -> tuple[int, np.ndarray]:
            first, last = (
                (min(max(at * PIECE_BYTES, self.offset), self.file.n_bytes) - self.offset) // size
                for at in (piece, piece + 1)
            )
            values = np.empty(last - first, self.dtype) if out is None else out[first:last]
            with open(self.path, "rb", buffering=0) as stream:
                stream.seek(piece * PIECE_BYTES)
                checksum = crc32(stream.read(0 if piece else self.offset))
                for start in range(0, len(values), _STEP_BYTES // size):
                    stop = start + _STEP_BYTES // size
                    raw = values[start:stop].view(np.uint8)
                    self._fill(stream, raw)
                    checksum = crc32(raw.data, checksum)
                    if check is not None:
                        check(values[max(start - 1, 0) : stop], first + max(start - 1, 0))
            self.file.compare(piece, checksum)
            if check is not None and first:
                check(self[first - 1 : first + 1], first - 1)
            return first, values

        return map_ahead(read_piece, range(len(self.file.checksums)), PIECE_BYTES)

    def _fill(self, stream: io.RawIOBase, raw: np.ndarray) -> None:
        while len(raw):
            count = stream.readinto(raw.data)
            if not count:
                raise FormatError(f"{self.path.name} is truncated. {REMEDY}")
            raw = raw[count:]


class ArrayWriter:
    """Writes a `.npy` file of unknown length, a block of leading entries at a time."""

    def __init__(self, path: Path, dtype: Any, tail: tuple[int, ...] = ()) -> None:
        self.path, self.dtype, self._tail, self.length = path, np.dtype(dtype), tail, 0
        # Room for the header of any length, so that the true one can be written over it.
        self._offset = -(-(len(self._fields(2**63)) + _PREAMBLE_BYTES + 1) // 64) * 64
        path.write_bytes(self._header(0))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.length, *self._tail

    def append(self, values: np.ndarray) -> None:
        """Add values that the file's type holds exactly."""
        with open(self.path, "ab") as file:
            file.write(np.ascontiguousarray(values, self.dtype).reshape(-1).view(np.uint8).data)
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
        with open(self.path, "r+b") as file:
            file.write(self._header(self.length))
        return ArrayFile(StoredFile.of(self.path), self.dtype, self.shape, self._offset)

    def _fields(self, length: int) -> bytes:
        fields = {"descr": self.dtype.str, "fortran_order": False, "shape": (length, *self._tail)}
        return repr(fields).encode()

    def _header(self, length: int) -> bytes:
        size = self._offset - _PREAMBLE_BYTES
        fields = self._fields(length).ljust(size - 1) + b"\n"
        return npy.magic(1, 0) + size.to_bytes(2, "little") + fields
