"""How an epoch's positions are cut into steps, and each step into one batch for each rank."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from .samplers import Drawn, InUnits, Sampler
from .schedule import Place


@dataclass(frozen=True)
class Batching:
    batch_size: int
    min_batch_size: int
    drop_last: bool
    #: What these count, for messages.
    noun: str = "rows"


@dataclass(frozen=True)
class Plan:
    """From position `origin` on: `full_steps` of whole batches, then `tail_steps` that share
    `tail_rows` evenly, the larger batches first. Batches go to the ranks in turn."""

    origin: int
    batch_size: int
    world_size: int
    full_steps: int
    tail_steps: int = 0
    tail_rows: int = 0

    @classmethod
    def of(cls, length: int, origin: int, batching: Batching, world_size: int) -> Plan:
        """The plan for positions `origin` to `length`, with as short a tail as will do."""
        size, least = batching.batch_size, batching.min_batch_size
        full, rest = divmod(length - origin, size * world_size)
        if batching.drop_last or not rest:
            return cls(origin, size, world_size, full)
        # The last step lacks `deficit` rows, and each full step can spare `spare` of them.
        deficit, spare = least * world_size - rest, (size - least) * world_size
        if deficit > full * spare:
            ranks = f" for each of {world_size} ranks" if world_size > 1 else ""
            raise ValueError(
                f"{length - origin:,} {batching.noun} can't be cut into equally many batches of "
                f"{least} to {size} {batching.noun}{ranks}. Pass drop_last=True, or change "
                "batch_size or min_batch_size."
            )
        shared = -(-deficit // spare) if deficit > 0 else 0
        return cls(
            origin, size, world_size, full - shared, shared + 1, rest + shared * size * world_size
        )

    @property
    def n_steps(self) -> int:
        return self.full_steps + self.tail_steps

    def position(self, step: int) -> int:
        """How many positions all ranks have used before `step`."""
        return int(self._start_of(step * self.world_size))

    def step_at(self, position: int) -> int | None:
        return _step_at(self, position)

    def batches(self, steps: range, rank: int) -> tuple[np.ndarray, list[int]]:
        """One rank's positions in `steps`, end to end, and the size of each batch."""
        numbers = np.arange(steps.start, steps.stop, steps.step) * self.world_size + rank
        starts = self._start_of(numbers)
        sizes = self._start_of(numbers + 1) - starts
        if self.world_size == 1 and steps.step == 1:
            return np.arange(starts[0], starts[-1] + sizes[-1]), sizes.tolist()
        shifts = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)
        return shifts + np.arange(len(shifts)), sizes.tolist()

    def _start_of(self, batch: Any) -> Any:
        whole = np.minimum(batch, self.full_steps * self.world_size)
        size, larger = divmod(self.tail_rows, max(1, self.tail_steps * self.world_size))
        return (
            self.origin
            + whole * self.batch_size
            + (batch - whole) * size
            + np.minimum(batch - whole, larger)
        )


@dataclass(frozen=True)
class ShardPlan:
    """Each rank cuts `counts[rank]` positions of its own into `n_steps` batches: whole ones if
    `whole_size` is given, and otherwise even ones that use them all."""

    counts: tuple[int, ...]
    n_steps: int
    whole_size: int | None

    @classmethod
    def of(cls, counts: tuple[int, ...], batching: Batching) -> ShardPlan:
        size, least = batching.batch_size, batching.min_batch_size
        if batching.drop_last:
            return cls(counts, min(counts) // size, size)
        n_steps = -(-max(counts) // size)
        if min(counts) < n_steps * least:
            raise ValueError(
                f"shards of {min(counts):,} and {max(counts):,} {batching.noun} can't be cut into "
                f"equally many batches of {least} to {size} {batching.noun}. Pass drop_last=True, "
                "or change batch_size or min_batch_size."
            )
        return cls(counts, n_steps, None)

    def position(self, step: int) -> int:
        """How many positions all ranks have used before `step`."""
        ranks_with = Counter(self.counts)
        return sum(n * self._own(count).position(step) for count, n in ranks_with.items())

    def step_at(self, position: int) -> int | None:
        return _step_at(self, position)

    def batches(self, steps: range, rank: int) -> tuple[np.ndarray, list[int]]:
        return self._own(self.counts[rank]).batches(steps, 0)

    def _own(self, count: int) -> Plan:
        if self.whole_size is None:
            return Plan(0, 0, 1, 0, self.n_steps, count)
        return Plan(0, self.whole_size, 1, self.n_steps)


def _step_at(plan: Plan | ShardPlan, position: int) -> int | None:
    """The step that starts at `position`, if one does."""
    step = bisect_left(range(plan.n_steps), position, key=plan.position)
    return step if plan.position(step) == position else None


@dataclass(frozen=True)
class Remaining:
    """The steps that one rank has left in an epoch."""

    plan: Plan | ShardPlan
    steps: range
    rank: int
    sampler: Sampler | InUnits

    def rows(self, steps: range, epoch: int) -> tuple[np.ndarray | Drawn, list[int]]:
        """The row numbers of some of them, end to end, and the size of each batch."""
        units, sizes = self.plan.batches(steps, self.rank)
        return self.sampler.rows(units, epoch), sizes


@dataclass
class Cursor:
    """The latest step that a pass has handed out."""

    epoch: int
    plan: Plan | ShardPlan
    length: int
    step: int = 0

    @property
    def place(self) -> Place:
        done = self.step + 1
        return Place(
            self.epoch, self.plan.position(done) if done < self.plan.n_steps else self.length
        )
