"""How the ranks share an epoch: by splitting one order, or each from a shard of its own."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.context import get_spawning_popen
from typing import Any

from ..store.matrix import Matrix
from ..store.shard import Shard, process_group
from . import state
from .plan import Batching, Plan, Remaining, ShardPlan
from .samplers import Order, Sampler


@dataclass(frozen=True)
class Ranks:
    """The loader's `rank` and `world_size` arguments, completed from `torch.distributed`."""

    rank: int | None
    world_size: int | None
    #: The process group's rank and size when this was sent to a worker, which has no group.
    inherited: tuple[int, int] | None = None

    def resolve(self) -> tuple[int, int]:
        """Asked anew each time, since a loader may be built before the group is."""
        group = process_group() or self.inherited or (0, 1)
        world_size = group[1] if self.world_size is None else self.world_size
        rank = self.rank
        if rank is None:
            if world_size not in (1, group[1]):
                raise ValueError(
                    f"world_size is {world_size} and torch.distributed has {group[1]} "
                    "rank(s), so pass rank= as well"
                )
            rank = 0 if world_size == 1 else group[0]
        if rank >= world_size:
            raise ValueError(f"rank {rank} is out of range for a world_size of {world_size}")
        return rank, world_size

    def __reduce__(self) -> tuple[Any, ...]:
        # Any other pickle may outlive the job, and would then give one rank's rows as if all.
        spawning = get_spawning_popen() is not None
        inherited = (process_group() or self.inherited) if spawning else None
        return Ranks, (self.rank, self.world_size, inherited)


@dataclass(frozen=True, eq=False)
class Replicated:
    """Every rank has all the rows and the same order, and takes its part of each step."""

    order: Order
    sampler: Sampler
    batching: Batching
    ranks: Ranks
    #: The units of an epoch, over all ranks.
    length: int

    @property
    def n_steps(self) -> int:
        return Plan.of(self.length, 0, self.batching, self.ranks.resolve()[1]).n_steps

    def plan_from(self, position: int) -> Remaining:
        """This process's steps from `position` on.

        They follow the whole epoch's plan if that has a step there, so that the same batches come
        after a checkpoint, and otherwise a new plan of what is left.
        """
        rank, world_size = self.ranks.resolve()
        with suppress(ValueError):  # what is left may have a plan where the whole has none
            plan = Plan.of(self.length, 0, self.batching, world_size)
            step = plan.step_at(position)
            if step is not None:
                return Remaining(plan, range(step, plan.n_steps), rank, self.sampler)
        plan = Plan.of(self.length, position, self.batching, world_size)
        return Remaining(plan, range(plan.n_steps), rank, self.sampler)

    def fingerprint(self, matrix: Matrix) -> str:
        return state.combine(state.data_fingerprint(matrix), self.order.fingerprint)


@dataclass(frozen=True, eq=False)
class Sharded:
    """Every rank has rows and an order of its own, and they have only their steps in common."""

    sampler: Sampler
    rank: int
    plan: ShardPlan
    digest: str

    @classmethod
    def of(cls, shard: Shard, order: Order, batching: Batching) -> Sharded:
        """Collective where a rank can't know by itself which rows the others use."""
        weighted = order.weights is not None
        if shard.counts is None or order.rows is not None or (weighted and shard.in_group):
            row_ids = hashlib.sha256(shard.row_ids.astype("<i8").data).hexdigest()
            counts, orders = zip(
                *shard.collect((order.length, order.fingerprint + row_ids)), strict=True
            )
        else:
            counts = shard.counts
            orders = (replace(order, length=0, weights=None).fingerprint, str(weighted))
        # A state's one position gives each rank's only through the plan, so that must stay too.
        steps = f"{counts},{batching.batch_size},{batching.drop_last}"
        own = replace(order, seed=f"{order.seed}/{shard.rank}")
        digest = state.combine(shard.digest, steps, *orders)
        return cls(own.sampler(), shard.rank, ShardPlan.of(counts, batching), digest)

    @property
    def length(self) -> int:
        return sum(self.plan.counts)

    @property
    def n_steps(self) -> int:
        return self.plan.n_steps

    def plan_from(self, position: int) -> Remaining:
        step = self.n_steps if position == self.length else self.plan.step_at(position)
        if step is None:
            raise ValueError(f"this loader state is damaged: no step starts at row {position:,}")
        return Remaining(self.plan, range(step, self.n_steps), self.rank, self.sampler)

    def fingerprint(self, matrix: Matrix) -> str:
        return self.digest


def share_epochs(
    shard: Shard | None, order: Order, batching: Batching, ranks: Ranks
) -> Replicated | Sharded:
    if shard is None or (ranks.world_size == 1 and not ranks.rank):
        if ranks.rank is not None and ranks.world_size is not None:
            ranks.resolve()
        if ranks.world_size is not None:  # raise now if no plan exists, not at the first batch
            Plan.of(order.length, 0, batching, ranks.world_size)
        sampler = order.sampler()
        return Replicated(order, sampler, batching, ranks, len(sampler))
    if ranks.rank not in (None, shard.rank) or ranks.world_size not in (None, shard.world_size):
        raise ValueError(
            f"this store is shard {shard.rank} of {shard.world_size}, and is never split again. "
            "Leave out rank and world_size, or pass world_size=1 to go through it alone."
        )
    return Sharded.of(shard, order, batching)
