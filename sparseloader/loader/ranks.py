"""Which share of each step is this process's."""

from __future__ import annotations

from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from typing import Any

from ..store.shard import process_group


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
