"""How the ranks share an epoch: by dealing out one order, or each from a shard of its own."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace

from ..store.matrix import Matrix
from ..store.shard import Shard
from . import state
from .order import Order
from .plan import Batching, Plan, ShardPlan
from .ranks import Ranks


@dataclass(frozen=True, eq=False)
class Dealt:
    """Every rank has all the rows and the same order, and takes its part of each step."""

    order: Order
    batching: Batching
    ranks: Ranks

    @property
    def length(self) -> int:
        """The rows of an epoch, over all ranks."""
        return self.order.length

    @property
    def rank(self) -> int:
        return self.ranks.resolve()[0]

    @property
    def n_steps(self) -> int:
        return self._plan(0).n_steps

    def plan_from(self, position: int) -> tuple[Plan, int]:
        """A plan and its step that starts at `position`: the whole epoch's if it has one, so that
        the same batches follow a checkpoint, and otherwise a new plan of what is left."""
        with suppress(ValueError):  # what is left may have a plan where the whole has none
            plan = self._plan(0)
            step = plan.step_at(position)
            if step is not None:
                return plan, step
        return self._plan(position), 0

    def fingerprint(self, matrix: Matrix) -> str:
        return state.combine(state.data_fingerprint(matrix), self.order.fingerprint)

    def _plan(self, origin: int) -> Plan:
        return Plan.of(self.length, origin, self.batching, self.ranks.resolve()[1])


@dataclass(frozen=True, eq=False)
class Sharded:
    """Every rank has rows and an order of its own, and they have only their steps in common."""

    order: Order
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
        return cls(own, shard.rank, ShardPlan.of(counts, batching), digest)

    @property
    def length(self) -> int:
        return sum(self.plan.counts)

    @property
    def n_steps(self) -> int:
        return self.plan.n_steps

    def plan_from(self, position: int) -> tuple[ShardPlan, int]:
        step = self.n_steps if position == self.length else self.plan.step_at(position)
        if step is None:
            raise ValueError(f"this loader state is damaged: no step starts at row {position:,}")
        return self.plan, step

    def fingerprint(self, matrix: Matrix) -> str:
        return self.digest


def share_epochs(
    shard: Shard | None, order: Order, batching: Batching, ranks: Ranks
) -> Dealt | Sharded:
    if shard is None or (ranks.world_size == 1 and not ranks.rank):
        if ranks.rank is not None and ranks.world_size is not None:
            ranks.resolve()
        if ranks.world_size is not None:  # what can be refused already, is
            Plan.of(order.length, 0, batching, ranks.world_size)
        return Dealt(order, batching, ranks)
    if ranks.rank not in (None, shard.rank) or ranks.world_size not in (None, shard.world_size):
        raise ValueError(
            f"this store is shard {shard.rank} of {shard.world_size}, and is never split again. "
            "Leave out rank and world_size, or pass world_size=1 to go through it alone."
        )
    return Sharded.of(shard, order, batching)
