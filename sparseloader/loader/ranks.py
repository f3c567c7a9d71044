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
from .callers import Caller
from .plan import Batching, Plan, Remaining, ShardPlan
from .samplers import InUnits, Order, Sampler

_WITHOUT_PREPARE = (
    "A SparseLoader splits its rows among the ranks itself. Iterate it as it is, without "
    "world_size=1 and with no DataLoader to prepare(). For Hugging Face's Trainer, use "
    "sparseloader.integrations.huggingface.Trainer."
)


@dataclass(frozen=True)
class Ranks:
    """The loader's `rank` and `world_size` arguments, completed from its caller's."""

    rank: int | None
    world_size: int | None
    #: The process group's rank and size when this was sent to a process that has no group.
    inherited: tuple[int, int] | None = None

    def resolve(self, caller: Caller) -> tuple[int, int]:
        """Asked anew each time, since a loader may be built before the group is."""
        group = caller.ranks or self.inherited or (0, 1)
        world_size = group[1] if self.world_size is None else self.world_size
        rank = self.rank
        if rank is None:
            if world_size not in (1, group[1]):
                raise ValueError(
                    f"world_size is {world_size} and this job shares its data among {group[1]} "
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
    sampler: Sampler | InUnits
    batching: Batching
    ranks: Ranks
    #: The units of an epoch, over all ranks.
    length: int
    #: Whether "all the rows" are those of one shard, which this rank goes through alone.
    is_shard: bool

    def n_steps(self, caller: Caller) -> int:
        return Plan.of(self.length, 0, self.batching, self.ranks.resolve(caller)[1]).n_steps

    def check(self, caller: Caller) -> str | None:
        """Raise if the caller would lose rows. Return a warning if it would repeat some."""
        if caller.accelerate_processes == 1:
            return None
        if self.is_shard or self.ranks.resolve(caller)[1] > 1 or not caller.accelerate_keeps_rows:
            raise _split_again(caller)
        plan = Plan.of(self.length, 0, self.batching, 1)
        if plan.tail_steps > 1:
            raise _split_again(caller)
        step = caller.accelerate_processes * (caller.batch_size or 1)
        if plan.tail_steps or plan.n_steps % step:
            return f"Accelerate may repeat rows to fill each epoch's last step. {_WITHOUT_PREPARE}"
        return None

    def plan_from(self, position: int, caller: Caller) -> Remaining:
        """This process's steps from `position` on.

        They follow the whole epoch's plan if that has a step there, so that the same batches come
        after a checkpoint, and otherwise a new plan of what is left.
        """
        rank, world_size = self.ranks.resolve(caller)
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

    sampler: Sampler | InUnits
    rank: int
    plan: ShardPlan
    digest: str

    @classmethod
    def of(cls, shard: Shard, order: Order, batching: Batching) -> Sharded:
        """Collective where a rank can't know by itself which rows the others use."""
        weighted = order.weights is not None
        is_drawn = weighted or order.shares is not None
        is_own = order.rows is not None or order.units is not None
        if shard.counts is None or is_own or (is_drawn and shard.in_group):
            row_ids = hashlib.sha256(shard.row_ids.astype("<i8").data).hexdigest()
            counts, orders = zip(
                *shard.collect((order.length, order.fingerprint + row_ids)), strict=True
            )
        else:
            counts = shard.counts
            common = replace(order, length=0, weights=None, shares=None).fingerprint
            shares = order.shares and f"{order.seed},{order.block_size},{order.shares.arguments}"
            orders = (common, shares or str(weighted))
        # A state's one position gives each rank's only through the plan, so that must stay too.
        steps = f"{counts},{batching.batch_size},{batching.drop_last}"
        own = replace(order, seed=f"{order.seed}/{shard.rank}")
        digest = state.combine(shard.digest, steps, *orders)
        return cls(own.sampler(), shard.rank, ShardPlan.of(counts, batching), digest)

    @property
    def length(self) -> int:
        return sum(self.plan.counts)

    def n_steps(self, caller: Caller) -> int:
        return self.plan.n_steps

    def check(self, caller: Caller) -> None:
        """Raise if the caller would lose rows, or give different ones to the parts of one model."""
        n_shards = len(self.plan.counts)
        if caller.accelerate_processes > 1:
            raise _split_again(caller)
        if caller.model_parallel and caller.ranks != (self.rank, n_shards):
            raise ValueError(
                f"this store is shard {self.rank} of {n_shards}, but ranks that hold parts of one "
                "model need the same rows. Load it without shard=, and with mmap=True if it is "
                "too large."
            )

    def plan_from(self, position: int, caller: Caller) -> Remaining:
        n_steps = self.plan.n_steps
        step = n_steps if position == self.length else self.plan.step_at(position)
        if step is None:
            raise ValueError(f"this loader state is damaged: no step starts at row {position:,}")
        return Remaining(self.plan, range(step, n_steps), self.rank, self.sampler)

    def fingerprint(self, matrix: Matrix) -> str:
        return self.digest


def _split_again(caller: Caller) -> RuntimeError:
    return RuntimeError(
        f"Accelerate would split this loader's batches among {caller.accelerate_processes} "
        f"processes, and rows would be lost. {_WITHOUT_PREPARE}"
    )


def share_epochs(
    shard: Shard | None, order: Order, batching: Batching, ranks: Ranks
) -> Replicated | Sharded:
    if shard is None or (ranks.world_size == 1 and not ranks.rank):
        if ranks.rank is not None and ranks.world_size is not None:
            ranks.resolve(Caller())
        if ranks.world_size is not None:  # raise now if no plan exists, not at the first batch
            Plan.of(order.length, 0, batching, ranks.world_size)
        sampler = order.sampler()
        is_shard = shard is not None and shard.world_size > 1
        return Replicated(order, sampler, batching, ranks, len(sampler), is_shard)
    if ranks.rank not in (None, shard.rank) or ranks.world_size not in (None, shard.world_size):
        raise ValueError(
            f"this store is shard {shard.rank} of {shard.world_size}, and is never split again. "
            "Leave out rank and world_size, or pass world_size=1 to go through it alone."
        )
    return Sharded.of(shard, order, batching)
