"""Layouts end to end, each through a map of its columns, and perhaps only some of their rows.

A corpus, a lazy choice of columns and a lazy choice of rows are all this one layout, and any
nesting of them is flattened into it. Its parts are plain or packed, in memory or on disk. If they
are all in the memory of one device, kernels read them in place. Otherwise rows are fetched.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...kernels.csr import Csr, index_type, signed
from ...kernels.form import Form
from ...kernels.interface import Gather
from ...kernels.memory import empty
from ...kernels.parts import Parts, Source, map_type, table_of
from .column_map import ColumnMap
from .interface import Allocate, Layout, host_offsets
from .parts import Maps, PartRows
from .plain import Plain
from .sharing import for_another_process
from .stacks import Stack, stack_of, stored

_HOST = torch.device("cpu")
_STEP = 1 << 20


class Joined(Layout):
    """The rows of `parts`, or those of them that are `chosen`. `combining.py` makes one.

    Each part's columns go through its entry of `maps`, or stay as they are for None.
    """

    def __init__(
        self,
        parts: Sequence[Layout],
        maps: Sequence[ColumnMap | None],
        n_columns: int,
        value_type: torch.dtype,
        chosen: np.ndarray | None = None,
    ) -> None:
        self.parts, self.maps, self.chosen = parts, maps, chosen
        self.n_columns, self.value_type = n_columns, value_type
        self.starts = host_offsets(np.array([part.n_rows for part in parts]))
        self.n_rows = int(self.starts[-1]) if chosen is None else len(chosen)
        devices = {part.device for part in parts}
        self.device = parts[0].device if len(devices) == 1 else _HOST
        self.on_disk = any(part.on_disk for part in parts)
        self.is_spread = len(devices) > 1
        effects = [(False,) * 3, *(own.effects for own in set(maps) if own is not None)]
        drops, adds, repeats = map(any, zip(*effects, strict=True))
        self._effects = drops, adds, repeats
        self.exact_lengths = not any(self._effects)
        if devices != {_HOST}:  # now, since making these waits for the device
            _ = self._in_place if self.in_place else (self._maps, self._all_lengths)

    def __reduce__(self) -> tuple[Any, ...]:
        return Joined, (self.parts, self.maps, self.n_columns, self.value_type, self.chosen)

    @property
    def leaves(self) -> Sequence[Layout]:
        return self.parts

    @cached_property
    def loader_device(self) -> torch.device:
        devices = (part.loader_device for part in self.parts)
        return next((device for device in devices if device.type != "cpu"), _HOST)

    @cached_property
    def nnz(self) -> int:  # type: ignore[override]
        if self.chosen is not None:
            return int(self._lengths.sum(dtype=np.int64))
        gains = np.diff(self.starts) @ self._gains
        return sum(part.nnz for part in self.parts) + int(gains)

    @cached_property
    def nbytes(self) -> int:  # type: ignore[override]
        """With `chosen`, the share of the parts' bytes that these rows have of their entries."""
        whole = sum(part.nbytes for part in self.parts)
        if self.chosen is None:
            return whole
        return min(whole, whole * self.nnz // max(1, sum(part.nnz for part in self.parts)))

    @property
    def offsets(self) -> np.ndarray:
        return host_offsets(self._lengths)

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self._lengths[rows].astype(np.int64)

    def take(self, rows: np.ndarray, allocate: Allocate | None = None) -> Layout:
        if self._is_one_part:
            return self.parts[0].take(self._among_all(rows), allocate)
        if self.in_place:
            return self._in_place.take(rows, allocate)
        fetched = self._fetched(rows, _HOST, allocate)
        return fetched if fetched.csr else fetched.take(np.arange(len(rows)), allocate)

    def fetch(self, rows: np.ndarray, device: torch.device, allocate: Allocate | None) -> Layout:
        if self._is_one_part or self.device != _HOST:
            return self.take(rows, allocate)
        return self._fetched(rows, device, allocate)

    def read(self, rows: np.ndarray | slice, allocate: Allocate | None = None) -> Csr:
        numbers = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        return self.take(numbers, allocate).read(slice(0, len(numbers)), allocate)

    def read_at(self, index: Tensor, indptr: Tensor, nnz: int, allocate: Allocate | None) -> Csr:
        return self._in_place.read_at(index, indptr, nnz, allocate)

    def gather(self, form: Form, dtype: torch.dtype, real: torch.dtype) -> Gather | None:
        return self._in_place.gather(form, dtype, real) if self.in_place else None

    def moved(self, move: Callable[[Tensor], Tensor]) -> Joined:
        """Only the chosen rows are copied."""
        parts, chosen = self.parts, None
        if self.chosen is not None:
            distinct, places = np.unique(self.chosen.astype(np.int64), return_inverse=True)
            chosen = None if np.array_equal(distinct, self.chosen) else places
            spans = pairwise(distinct.searchsorted(self.starts))
            parts = (  # type: ignore[assignment]
                part.take(distinct[first:last] - start)
                for part, start, (first, last) in zip(parts, self.starts, spans, strict=False)
            )
        parts = [part.moved(move) for part in parts]
        return Joined(parts, self.maps, self.n_columns, self.value_type, chosen)

    @property
    def _is_one_part(self) -> bool:
        return len(self.parts) == 1 and self.maps[0] is None

    def _among_all(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.chosen is None else self.chosen[rows].astype(np.int64)

    @cached_property
    def _gains(self) -> np.ndarray:
        return np.array([0 if own is None else own.gain for own in self.maps])

    @cached_property
    def _lengths(self) -> np.ndarray:
        return self._all_lengths if self.chosen is None else self._all_lengths[self.chosen]

    @cached_property
    def _all_lengths(self) -> np.ndarray:
        """The most entries that each row of the parts may have, mostly in a byte or two."""
        pieces = [np.zeros(0, np.uint8)]
        for part, gain in zip(self.parts, self._gains.tolist(), strict=True):
            for start in range(0, part.n_rows, _STEP):
                lengths = part.lengths(np.arange(start, min(start + _STEP, part.n_rows))) + gain
                pieces.append(lengths.astype(np.min_scalar_type(lengths.max())))
        return np.concatenate(pieces)

    @cached_property
    def _maps(self) -> Maps:
        dtype = map_type(self.n_columns, max(part.n_columns for part in self.parts))
        return Maps(self.maps, [part.renumbering for part in self.parts], dtype)

    def _rows_of(
        self,
        sources: Sequence[Source],
        runs: np.ndarray,
        chosen: np.ndarray | None,
        lengths: np.ndarray,
        device: torch.device,
    ) -> PartRows:
        def put(array: np.ndarray) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(array, np.int64)).to(device)

        maps = signed(self._maps.host).to(device).view(self._maps.host.dtype)
        arrays = (sources, put(runs), maps, None if chosen is None else put(chosen))
        shape, table = (len(lengths), self.n_columns), table_of(sources).to(device)
        parts = Parts(*arrays, *shape, self.value_type, *self._effects, table)
        return PartRows(parts, self._maps, lengths, self.exact_lengths)

    @cached_property
    def _in_place(self) -> PartRows:
        used = np.flatnonzero(np.diff(self.starts))
        firsts = (self.starts[used], used, np.zeros_like(used))
        runs = np.column_stack([*firsts, self._maps.starts[used]])
        sources = [stored(part) for part in self.parts]
        return self._rows_of(sources, runs, self.chosen, self._lengths, self.device)

    @cached_property
    def _stacks(self) -> tuple[list[Stack], np.ndarray, np.ndarray]:
        """The parts, grouped by how they are stored; each part's stack, and its number there."""
        kinds: dict[Any, list[int]] = {}
        for number, part in enumerate(self.parts):
            types = (part.value_type, index_type(part.n_columns))
            kinds.setdefault((type(part), part.is_packed, part.device, types), []).append(number)
        stacks: list[Stack] = []
        stack_numbers, places = np.empty((2, len(self.parts)), np.int64)
        for members in kinds.values():
            stack_numbers[members], places[members] = len(stacks), np.arange(len(members))
            stacks.append(stack_of([self.parts[number] for number in members]))
        return stacks, stack_numbers, places

    def _fetched(self, rows: np.ndarray, device: torch.device, allocate: Allocate | None) -> Layout:
        """These rows as they are stored. Those that are on the GPU `device` stay where they are,
        and the others are copied to the host, into one source for each stack."""
        allocate = allocate or partial(empty, device=_HOST)
        rows, places = self._among_all(rows), None
        if (np.diff(rows) < 0).any():
            rows, places = np.unique(rows, return_inverse=True)
        part = self.starts.searchsorted(rows, "right") - 1
        rows = rows - self.starts[part]
        stacks, stack_numbers, place_in_stack = self._stacks

        sources: list[Source] = []
        source, lengths = np.empty_like(rows), self._gains[part]
        for number in np.unique(stack_numbers[part]):
            stack, own = stacks[number], np.flatnonzero(stack_numbers[part] == number)
            members = place_in_stack[part[own]]
            if stack.parts[0].device == device != _HOST:
                used, source[own] = np.unique(members, return_inverse=True)
                source[own] += len(sources)
                sources += [stored(stack.parts[member]) for member in used]
                lengths[own] = self._all_lengths[self.starts[part[own]] + rows[own]]
            else:
                sources.append(stack.take(members, rows[own], allocate))
                source[own], rows[own] = len(sources) - 1, np.arange(len(own))
                lengths[own] += np.diff(sources[-1].indptr.numpy())

        only = sources[0] if len(sources) == 1 and places is None else None
        if (
            isinstance(only, Csr)
            and (only.device, only.data.dtype) == (_HOST, self.value_type)
            and only.n_columns == self.n_columns
            and (self._maps.starts[part] < 0).all()
        ):
            return Plain(only)  # nothing is left to map or convert
        firsts = np.flatnonzero(np.diff(part, prepend=-1) | np.diff(rows, prepend=-1) - 1)
        fields = (firsts, source[firsts], rows[firsts], self._maps.starts[part[firsts]])
        lengths = lengths if places is None else lengths[places]
        return self._rows_of(sources, np.column_stack(fields), places, lengths, _HOST)


def _reduce_for_another_process(joined: Joined) -> tuple[Any, ...]:
    rebuild, (parts, *rest) = joined.__reduce__()
    return rebuild, (for_another_process(parts), *rest)


ForkingPickler.register(Joined, _reduce_for_another_process)
