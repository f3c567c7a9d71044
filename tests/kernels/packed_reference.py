"""The packed format in Python integers, written from docs/packed.md, and matrices to try it on."""

import ctypes
import mmap
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from sparseloader.kernels.csr import Csr, index_type
from sparseloader.kernels.packed import PackedRows
from sparseloader.store.layouts.interface import host_offsets

LENGTHS = [0, 1, 31, 32, 33, 63, 64, 65, 255, 256, 257, 0, 1023, 1024, 1025, 2100]
_GUARD = 64
_POISON = 0x7B


def encode_row(ranks, bits):
    gaps = [rank - before - 1 for before, rank in zip([-1, *ranks], ranks, strict=False)]
    widths, body = [], b""
    for start in range(0, len(ranks), 32):
        for fields in (gaps[start : start + 32], [b - 1 for b in bits[start : start + 32]]):
            width = max(fields).bit_length()
            widths.append(64 if width > 32 else width)
            number = sum(field << k * widths[-1] for k, field in enumerate(fields))
            body += number.to_bytes(-(-len(fields) * widths[-1] // 32) * 4, "little")
    return bytes(widths) + bytes(-len(widths) % 4) + body


def decode_row(row, length):
    """The ranks and the values' bits."""
    at, ranks, bits = -(-length // 64) * 4, [-1], []
    for k, width in enumerate(row[: -(-length // 32) * 2]):
        count = min(32, length - k // 2 * 32)
        size = -(-count * width // 32) * 4
        number, at = int.from_bytes(row[at : at + size], "little"), at + size
        for lane in range(count):
            field = (number >> lane * width) % 2**width + 1
            (bits if k % 2 else ranks).append(field if k % 2 else ranks[-1] + field)
    assert at == len(row)
    return ranks[1:], bits


def encode(rows, n_columns, value_type, columns=(), device="cpu"):
    """`rows` holds each row's ranks and bits."""
    encoded = [encode_row(*row) for row in rows]
    arrays = (
        host_offsets(np.array([len(ranks) for ranks, _ in rows], np.int64)),
        host_offsets(np.array([len(row) // 4 for row in encoded], np.int64)),
        np.frombuffer(b"".join(encoded), "<u4").copy(),
        np.array(columns, np.uint16 if index_type(n_columns) == torch.uint16 else np.int32),
    )
    return PackedRows(*(torch.from_numpy(a).to(device) for a in arrays), n_columns, value_type)


def decode(packed):
    words, indptr, offsets = packed.words.numpy(), packed.indptr.tolist(), packed.word_offsets
    return [
        decode_row(words[offsets[i] : offsets[i + 1]].tobytes(), indptr[i + 1] - indptr[i])
        for i in range(packed.n_rows)
    ]


def random_rows(n_columns, size, lengths=LENGTHS, seed=0):
    """Rows with every width of value that `size` bytes allow, and gaps from none to the widest."""
    rng, rows, width = np.random.default_rng(seed), [], 0
    for number, length in enumerate(min(length, n_columns) for length in lengths):
        span = min(n_columns, length << number % 5) if number % 2 else n_columns
        ranks = np.sort(rng.choice(span, length, replace=False)).tolist()
        bits = []
        for start in range(0, length, 32):
            top = min(2**width, 2 ** (8 * size) - 1)
            bits += rng.integers(1, top, min(32, length - start), np.uint64, True).tolist()
            width = (width + 1) % (8 * size + 1)
        rows.append((ranks, bits))
    return [*rows, ([n_columns - 1], [2 ** (8 * size) - 1])]


def permutation(n_columns):
    return np.random.default_rng(n_columns).permutation(n_columns)


def canonical(rows, columns=()):
    """The columns and bits of all entries, each row in the order of its columns."""
    entries = [
        entry
        for ranks, bits in rows
        for entry in sorted(zip(columns[ranks] if len(columns) else ranks, bits, strict=True))
    ]
    return [int(column) for column, _ in entries], [bits for _, bits in entries]


def unpacked(backend, packed, chosen):
    """What `backend` makes of these rows, written into poisoned memory between guards."""
    chosen, device = np.array(chosen, np.int64), packed.device
    indptr = host_offsets(np.diff(packed.indptr.cpu().numpy())[chosen])
    nnz, types = int(indptr[-1]), (index_type(packed.n_columns), packed.value_type)
    memory = [
        torch.full(((nnz + 2 * _GUARD) * t.itemsize,), _POISON, dtype=torch.uint8, device=device)
        for t in types
    ]
    arrays = (m.view(t)[_GUARD:-_GUARD] for m, t in zip(memory, types, strict=True))
    out = Csr(torch.from_numpy(indptr).to(device), *arrays, packed.n_columns)
    backend.unpack(packed, torch.from_numpy(chosen).to(device), out)
    for m, t in zip(memory, types, strict=True):
        guards = torch.cat([m[: _GUARD * t.itemsize], m[-_GUARD * t.itemsize :]])
        assert (guards == _POISON).all(), "the decoder wrote outside its output"
    bits = out.data.cpu().numpy().view(f"u{out.data.itemsize}")
    return out.indices.cpu().numpy().tolist(), bits.tolist()


def check_unpack(backend, device, n_columns, value_type, renumbered, lengths=LENGTHS):
    rows = random_rows(n_columns, value_type.itemsize, lengths)
    columns = permutation(n_columns) if renumbered else ()
    chosen = [*permutation(len(rows)), 2, 2]
    packed = encode(rows, n_columns, value_type, columns, device)
    assert unpacked(backend, packed, chosen) == canonical([rows[i] for i in chosen], columns)


def check_far_offsets(backend):
    """Rows that lie past 2**32 words, into an output past 2**32 entries."""
    first, rows, columns = 2**32 + 5, random_rows(300, 1, [40, 300]), permutation(300)
    near = encode(rows, 300, torch.uint8, columns)
    words = _untouched(first + len(near.words), torch.uint32)
    words[first:] = near.words
    size = first + int(near.indptr[-1])
    out = Csr(
        near.indptr + first, _untouched(size, torch.uint16), _untouched(size, torch.uint8), 300
    )
    far = replace(near, word_offsets=near.word_offsets + first, words=words)
    backend.unpack(far, torch.arange(3), out)
    assert (out.indices[first:].tolist(), out.data[first:].tolist()) == canonical(rows, columns)


def _untouched(size, dtype):
    """Zeros that take no memory until they are written."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's MAP_NORESERVE")
    memory = mmap.mmap(-1, size * dtype.itemsize, flags=mmap.MAP_PRIVATE | 0x4000)
    return torch.frombuffer(memory, dtype=dtype)


def before_a_guard_page(array):
    """A copy of a tensor, such that to touch the byte after it ends the process."""
    if sys.platform == "win32" or not array.numel():
        return array
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    guard = ctypes.c_void_p(memory.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[size - array.nbytes : size].view(array.dtype).copy_(array)
