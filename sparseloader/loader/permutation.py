"""A keyed permutation of ``range(n)`` that is worked out place by place, with no table.

It is a Feistel network on the two digits of ``high * 2**bits + low``. The digits' ranges are
chosen so that their product only just exceeds `n`; a result past `n` goes through again (cycle
walking). Saved loader states depend on every constant here.
"""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import torch
from numba import int64, uint32, uint64

from ..kernels.cpu.compiler import launch
from ..kernels.cpu.intrinsics import advance, on_stack
from ..kernels.cpu.numbers import inlined

_RUN = 1024
_ROUNDS = 6  # each changes both digits
_MIN_DOMAIN = 256  # digits of a bit or two would favour some permutations of a tiny range


def derive_key(*parts: int | str) -> np.ndarray:
    """Round keys from a seed, an epoch and so on. Keys of nearby parts are unrelated."""
    digest = hashlib.blake2b(",".join(map(str, parts)).encode(), digest_size=8 * _ROUNDS).digest()
    return np.frombuffer(digest, "<u4").astype(np.uint32)


def permute(positions: np.ndarray, n: int, key: np.ndarray) -> np.ndarray:
    """Where the permutation of ``range(n)`` under `key` sends each of `positions`."""
    domain = max(n, _MIN_DOMAIN)
    bits = (domain - 1).bit_length() // 2
    result = np.array(positions, np.int64)
    places, keys = torch.from_numpy(result), torch.from_numpy(key)
    launch(_permute, 1, places, result.size, n, bits, -(-domain >> bits), keys)
    return result


def uniform(positions: np.ndarray, key: np.ndarray) -> np.ndarray:
    """An independent draw from ``[0, 1)`` for each position: SplitMix64, started from `key`."""
    start = np.uint64(int(key[0]) << 32 | int(key[1]))
    z = positions.astype(np.uint64) * np.uint64(0x9E37_79B9_7F4A_7C15) + start
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58_476D_1CE4_E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D0_49BB_1331_11EB)
    return ((z ^ z >> np.uint64(31)) >> np.uint64(11)) * 2.0**-53


@inlined
def _mix(x: Any, key: Any) -> Any:
    x = uint32(uint32(x ^ key) * uint32(0x85EB_CA6B))
    x = uint32(uint32(x ^ x >> uint32(15)) * uint32(0xC2B2_AE35))
    return uint32(x ^ x >> uint32(16))


@inlined
def _round(high: Any, low: Any, mixed: Any, count: int, bits: int, n_high: int, keys: Any) -> None:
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
def _permute(work: Any, places: Any, count: int, n: int, bits: int, n_high: int, keys: Any) -> None:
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
