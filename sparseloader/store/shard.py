"""One rank's share of a matrix's rows, and how the ranks put their results together."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from torch import Tensor

# Rows are dealt in runs, so that a rank reads only its own part of the disk, but in so many
# that every stretch of the file is shared evenly.
_LONGEST_RUN = 64
_FEWEST_RUNS = 4096


@dataclass(frozen=True, eq=False)
class Shard:
    rank: int
    world_size: int
    #: This rank's rows, as numbers in the whole.
    row_ids: np.ndarray
    #: How many rows each rank has; None after `take`, when only the ranks themselves know.
    counts: tuple[int, ...] | None
    #: Identifies the whole, whatever its layout. It is the same on every rank.
    digest: str

    @classmethod
    def of(cls, n_rows: int, rank: int, world_size: int, digest: str) -> Shard:
        """Rank `rank`'s share. Shares differ in size by at most one row.

        Each `world_size` runs in a row go one to each rank, rotated by a hash of where they are,
        so no pattern in the file lines up with a rank. Saved loader states depend on this.
        """
        run = min(max(n_rows // (world_size * _FEWEST_RUNS), 1), _LONGEST_RUN)
        in_runs = n_rows - n_rows % (run * world_size)
        in_singles = n_rows - n_rows % world_size
        last = in_singles + np.arange(rank, min(rank + 1, n_rows - in_singles))
        parts = [
            _deal(0, in_runs, run, rank, world_size),
            _deal(in_runs, in_singles, 1, rank, world_size),
            last,
        ]
        counts = tuple(n_rows // world_size + (r < n_rows % world_size) for r in range(world_size))
        return cls(rank, world_size, np.concatenate(parts), counts, digest)

    def take(self, rows: np.ndarray) -> Shard:
        return replace(self, row_ids=self.row_ids[rows], counts=None)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of every rank's `tensor`. All ranks must call this."""
        if self.world_size == 1:
            return tensor
        self._require_group()
        device = _reachable(tensor.device)
        total = tensor.to(device, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total)
        return total.to(tensor.device)

    def collect(self, item: Any) -> list[Any]:
        """Every rank's `item`, in rank order. All ranks must call this."""
        items = [item] * self.world_size
        if self.world_size > 1:
            self._require_group()
            dist.all_gather_object(items, item)
        return items

    def merge_labels(self, own: list[Any]) -> list[Any]:
        """The labels of all ranks: in the order of a rank that has them all, or else sorted.
        All ranks must call this."""
        lists = self.collect(own)
        longest, every = max(lists, key=len), [name for names in lists for name in names]
        return longest if set(longest) >= set(every) else pd.Categorical(every).categories.tolist()

    @property
    def in_group(self) -> bool:
        """Whether `torch.distributed` reaches the other shards."""
        return process_group() == (self.rank, self.world_size)

    def _require_group(self) -> None:
        if not self.in_group:
            group = process_group()
            found = (
                "is not initialised" if group is None else f"makes it rank {group[0]} of {group[1]}"
            )
            raise ValueError(
                f"this store is shard {self.rank} of {self.world_size}, and this step needs all "
                f"the shards, but torch.distributed {found}. Call init_process_group() first, "
                "or give a loader world_size=1 to go through this shard alone."
            )


def process_group() -> tuple[int, int] | None:
    """This process's rank and world size in `torch.distributed`, if that is initialised."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def _reachable(device: torch.device) -> torch.device:
    """`device` if the process group has a back end for it, or else the nearest that has.

    The back end's name doesn't say: a bare `init_process_group()` calls it "undefined", and
    registers only the machine's accelerator.
    """
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    if device.type in kinds:
        return device
    return torch.device("cpu" if "cpu" in kinds else kinds[0])


def _deal(start: int, stop: int, run: int, rank: int, world_size: int) -> np.ndarray:
    rounds = np.arange(start, stop, run * world_size)
    mixed = (rounds.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E37_79B9_7F4A_7C15)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8_FEB8_6659_FD93)
    turn = (mixed >> np.uint64(32)).astype(np.int64)
    return ((rounds + (turn + rank) % world_size * run)[:, None] + np.arange(run)).ravel()
