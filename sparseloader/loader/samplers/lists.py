"""Lists of rows, and draws from them: a group's rows, a row's controls, a row's neighbours.

A draw is worked out from a key and the list's number, so an epoch needs no table and no
preparation. Saved loader states depend on every constant here.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numba import int64, uint32, uint64

from ...kernels.cpu.compiler import launch
from ...kernels.cpu.intrinsics import Pointer, advance, on_stack
from ...kernels.cpu.numbers import inlined
from ..groups import count_labels, pieces
from .shuffled import KEY_WORDS, MIN_DOMAIN, fraction, permute_in_place, split_mix, start_of

#: A list of up to this many draws is shuffled outright, which costs a step for each of its rows.
#: A longer one goes through a keyed permutation, which costs several for each row that is drawn.
_SHORT_DRAWS = 4
_SEARCHED_TOGETHER = 256


@dataclass(frozen=True, eq=False)
class Lists:
    """List `g` is ``members[offsets[g] : offsets[g + 1]]``."""

    offsets: np.ndarray
    members: np.ndarray

    @classmethod
    def of(cls, ids: np.ndarray, n_lists: int, rows: np.ndarray | None = None) -> Lists:
        """Each of `rows`, or each position, in the list that `ids` gives; in none for -1."""
        offsets = np.concatenate([[0], np.cumsum(count_labels(ids, n_lists))])
        members = np.empty(len(ids), row_type(len(ids) if rows is None else rows.max(initial=0)))
        cursors = offsets[:-1].copy()
        for piece in pieces(len(ids)):
            own = np.arange(piece.start, piece.stop) if rows is None else rows[piece]
            members[next_slots(cursors, ids[piece])] = own
        return cls(offsets[:-1], members)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, lists: np.ndarray) -> Lists:
        lengths = self.offsets[lists + 1] - self.offsets[lists]
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        shifts = np.repeat(self.offsets[lists] - offsets[:-1], lengths)
        return Lists(offsets, self.members[shifts + np.arange(len(shifts))])

    def draw(
        self, lists: np.ndarray, starts: np.ndarray, size: int, *,
        key: np.ndarray | None, salts: np.ndarray, wrap: bool = False,
    ) -> np.ndarray:  # fmt: skip
        """`[len(lists), size]` rows: those of each list from its place in `starts` on.

        With `key`, the list is first shuffled, in the same way wherever its salt is the same. Past
        its end come -1, or with `wrap` its first rows again.
        """
        rows = np.empty((len(lists), size), np.int64)
        order = np.empty(max(_SHORT_DRAWS * size, MIN_DOMAIN), np.int64)
        keys = torch.uint32 if key is None else torch.from_numpy(key)
        arrays = map(torch.from_numpy, (self.offsets, self.members, lists, starts, salts))
        launch(
            _draw, 1, *arrays, keys, torch.from_numpy(order), torch.from_numpy(rows),
            len(lists), size, len(order), int(key is not None), int(wrap),
        )  # fmt: skip
        return rows

    def partners(
        self, rows: np.ndarray, list_of_row: np.ndarray, key: np.ndarray, salts: np.ndarray
    ) -> np.ndarray:
        """For each of `[len(salts), size]` rows, a uniform draw from its list; -1 for -1."""
        drawn = np.empty_like(rows)
        arrays = (self.offsets, self.members, list_of_row, rows, salts, key, drawn)
        launch(_partners, 1, *map(torch.from_numpy, arrays), *rows.shape)
        return drawn


def row_type(largest: int) -> type[np.signedinteger]:
    return np.int32 if largest < 2**31 else np.int64


def next_slots(cursors: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """``cursors[id]`` for each of `ids` in turn, which then grows by one: a counting sort."""
    slots = ids.astype(np.int64)
    launch(_next_slots, 1, *map(torch.from_numpy, (cursors, slots)), len(cursors), len(slots))
    return slots


def list_at(starts: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Which list each place is in: ``searchsorted(starts, places, "right") - 1``, but faster."""
    lists = np.zeros(len(places), np.int64)
    launch(_list_at, 1, *map(torch.from_numpy, (starts, places, lists)), len(starts), len(places))
    return lists


@inlined
def _list_at(
    work: Pointer, starts: Pointer, places: Pointer, lists: Pointer, n_lists: int, count: int
) -> None:
    """Many binary searches take each step together, so that none waits for its own last load."""
    for first in range(0, count, _SEARCHED_TOGETHER):
        left = n_lists
        while left > 1:
            half = left >> 1
            for k in range(first, min(first + _SEARCHED_TOGETHER, count)):
                lists[k] += half & -int64(starts[lists[k] + half] <= places[k])
            left -= half


@inlined
def _next_slots(work: Pointer, cursors: Pointer, slots: Pointer, n_lists: int, count: int) -> None:
    for k in range(count):
        cursor = advance(cursors, slots[k] + n_lists * (slots[k] < 0))
        slots[k] = cursor[0]
        cursor[0] += 1


@inlined
def _draw(
    work: Pointer, offsets: Pointer, members: Pointer, lists: Pointer, starts: Pointer,
    salts: Pointer, key: Pointer, order: Pointer, rows: Pointer,
    count: int, size: int, short: int, shuffles: int, wraps: int,
) -> None:  # fmt: skip
    round_keys = on_stack(key, KEY_WORDS)
    for unit in range(count):
        first, start = offsets[lists[unit]], starts[unit]
        n, out = offsets[lists[unit] + 1] - first, advance(rows, unit * size)
        n_drawn = size if wraps and n else min(size, n - start)
        place = start
        for k in range(n_drawn):
            out[k] = place
            place = place + 1 if place + 1 < n else 0
        if shuffles:
            stream = split_mix(start_of(key), salts[unit])
            if n <= short:
                _shuffle_first(order, n, min(n, start + size), stream)
                for k in range(n_drawn):
                    out[k] = order[out[k]]
            else:
                for k in range(KEY_WORDS):
                    round_keys[k] = uint32(split_mix(stream, k) >> uint64(32))
                bits = 1
                while 4 << 2 * bits <= n:
                    bits += 1
                permute_in_place(work, out, n_drawn, n, bits, -(-n >> bits), round_keys)
        for k in range(n_drawn):
            out[k] = members[first + out[k]]
        for k in range(n_drawn, size):
            out[k] = -1


@inlined
def _shuffle_first(order: Pointer, n: int, count: int, stream: int) -> None:
    """The first `count` steps of Fisher and Yates's shuffle of ``range(n)``."""
    for k in range(n):
        order[k] = k
    for k in range(count):
        other = k + int(fraction(split_mix(stream, k)) * (n - k))
        order[k], order[other] = order[other], order[k]


@inlined
def _partners(
    work: Pointer, offsets: Pointer, members: Pointer, list_of_row: Pointer, rows: Pointer,
    salts: Pointer, key: Pointer, drawn: Pointer, count: int, size: int,
) -> None:  # fmt: skip
    for unit in range(count):
        stream = split_mix(start_of(key), salts[unit])
        own, out = advance(rows, unit * size), advance(drawn, unit * size)
        for k in range(size):
            out[k] = -1
            if own[k] >= 0:
                ends = advance(offsets, list_of_row[own[k]])
                place = int(fraction(split_mix(stream, k)) * (ends[1] - ends[0]))
                out[k] = members[ends[0] + place]
