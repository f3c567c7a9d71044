"""Shuffled orders, as keyed permutations that are worked out place by place, with no table.

The permutation is a Feistel network on the two digits of ``high * 2**bits + low``. The digits'
ranges are chosen so that their product only just exceeds `n`; a result past `n` goes through again
(cycle walking). Saved loader states depend on every constant here.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import int64, uint32, uint64

from ...kernels.cpu.compiler import launch
from ...kernels.cpu.intrinsics import Pointer, advance, on_stack
from ...kernels.cpu.numbers import inlined

_RUN = 1024
_ROUNDS = 6  # each changes both digits
KEY_WORDS = 2 * _ROUNDS
MIN_DOMAIN = 256  # digits of a bit or two would favour some permutations of a tiny range
#: With `block_size`, the rows of this many blocks are shuffled together.
MIXED_BLOCKS = 256


@dataclass(frozen=True)
class Shuffled:
    """Every row once, in a new order each epoch."""

    length: int
    seed: int | str

    def __len__(self) -> int:
        return self.length

    def rows(self, units: np.ndarray, epoch: int) -> np.ndarray:
        return permute(units, self.length, derive_key(self.seed, epoch))


@dataclass(frozen=True)
class ShuffledBlocks(Shuffled):
    """Shuffles runs of neighbouring rows, then the rows within each `MIXED_BLOCKS` of them."""

    block_size: int

    def rows(self, units: np.ndarray, epoch: int) -> np.ndarray:
        size, n, key = self.block_size, self.length, derive_key(self.seed, epoch)
        blocks, within = np.divmod(mix_blocks(units, n, size, self.seed, epoch), size)
        whole = blocks < n // size
        blocks[whole] = permute(blocks[whole], n // size, key)
        # Rotating the rows moves the blocks' borders, and the short last block, every epoch.
        rotation = int(uniform(np.zeros(1, np.int64), key)[0] * n)
        return (blocks * size + within + rotation) % n


def mix_blocks(units: np.ndarray, n: int, size: int, seed: int | str, epoch: int) -> np.ndarray:
    """Where these rising positions of `n` go, if each `MIXED_BLOCKS` blocks are shuffled."""
    span = size * MIXED_BLOCKS
    last_group = max(n // span - 1, 0)  # it takes the remainder too, so that none is small
    groups = np.minimum(units // span, last_group)
    names, firsts = np.unique(groups, return_index=True)
    mixed = np.empty_like(units)
    for group, first, stop in zip(names.tolist(), firsts, [*firsts[1:], None], strict=True):
        start, length = group * span, n - group * span if group == last_group else span
        group_key = derive_key(seed, epoch, group)
        mixed[first:stop] = start + permute(units[first:stop] - start, length, group_key)
    return mixed


def derive_key(*parts: int | str) -> np.ndarray:
    """Round keys from a seed, an epoch and so on. Keys of nearby parts are unrelated."""
    digest = hashlib.blake2b(",".join(map(str, parts)).encode(), digest_size=8 * _ROUNDS).digest()
    return np.frombuffer(digest, "<u4").astype(np.uint32)


def permute(positions: np.ndarray, n: int, key: np.ndarray) -> np.ndarray:
    """Where the permutation of ``range(n)`` under `key` sends each of `positions`."""
    domain = max(n, MIN_DOMAIN)
    bits = (domain - 1).bit_length() // 2
    result = np.array(positions, np.int64)
    places, keys = torch.from_numpy(result), torch.from_numpy(key)
    launch(permute_in_place, 1, places, result.size, n, bits, -(-domain >> bits), keys)
    return result


def uniform(positions: np.ndarray, key: np.ndarray) -> np.ndarray:
    """An independent draw from ``[0, 1)`` for each position: SplitMix64, started from `key`."""
    draws = np.empty(len(positions))
    arrays = map(torch.from_numpy, (np.require(positions, np.int64, ["C", "W"]), key, draws))
    launch(_uniform, 1, *arrays, len(draws))
    return draws


@inlined
def _uniform(work: Pointer, positions: Pointer, key: Pointer, draws: Pointer, count: int) -> None:
    start = start_of(key)
    for k in range(count):
        draws[k] = fraction(split_mix(start, positions[k]))


@inlined
def start_of(key: Pointer) -> Any:
    return uint64(key[0]) << uint64(32) | uint64(key[1])


@inlined
def split_mix(start: Any, position: int) -> Any:
    z = uint64(position) * uint64(0x9E37_79B9_7F4A_7C15) + start
    z = (z ^ z >> uint64(30)) * uint64(0xBF58_476D_1CE4_E5B9)
    z = (z ^ z >> uint64(27)) * uint64(0x94D0_49BB_1331_11EB)
    return z ^ z >> uint64(31)


@inlined
def fraction(bits: Any) -> float:
    """In ``[0, 1)``. Times a whole number below 2**53, it stays below that number."""
    return int64(bits >> uint64(11)) * 2.0**-53


@inlined
def _mix(x: Any, key: Any) -> Any:
    x = uint32(uint32(x ^ key) * uint32(0x85EB_CA6B))
    x = uint32(uint32(x ^ x >> uint32(15)) * uint32(0xC2B2_AE35))
    return uint32(x ^ x >> uint32(16))


@inlined
def _round(
    high: Pointer, low: Pointer, mixed: Pointer, count: int, bits: int, n_high: int, keys: Pointer
) -> None:
    """One round over many places. Short loops vectorise, and hide the multiplier's latency."""
    size, mask, high_key, low_key = uint32(n_high), uint32((1 << bits) - 1), keys[0], keys[1]
    for k in range(count):
        mixed[k] = _mix(low[k], high_key)
    for k in range(count):
        moved = uint32(high[k] + uint32(uint64(mixed[k]) * uint64(size) >> uint64(32)))
        high[k] = min(moved, uint32(moved - size))  # modulo size
    for k in range(count):
        low[k] = uint32(low[k] + _mix(high[k], low_key)) & mask


@inlined
def permute_in_place(
    work: Pointer, places: Pointer, count: int, n: int, bits: int, n_high: int, keys: Pointer
) -> None:
    high, low, mixed = on_stack(keys, _RUN), on_stack(keys, _RUN), on_stack(keys, _RUN)
    pending = on_stack(keys, _RUN)
    for start in range(0, count, _RUN):
        run, n_pending = advance(places, start), min(_RUN, count - start)
        for k in range(n_pending):
            pending[k], high[k], low[k] = k, uint64(run[k]) >> bits, run[k] & (1 << bits) - 1
        while n_pending:
            for turn in range(_ROUNDS):
                _round(high, low, mixed, n_pending, bits, n_high, advance(keys, 2 * turn))
            tried, n_pending = n_pending, 0
            for k in range(tried):
                place = run[pending[k]] = int64(high[k]) << bits | int64(low[k])
                if place >= n:
                    pending[n_pending] = pending[k]
                    high[n_pending], low[n_pending] = high[k], low[k]
                    n_pending += 1
