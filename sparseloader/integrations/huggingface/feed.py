"""A loader in the place of the DataLoader that a Trainer would build."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from ...loader.batches import Batch
from ...loader.loader import SparseLoader
from ...loader.plan import Remaining
from ...loader.ranks import Sharded
from .collators import Inputs


@dataclass
class Feed:
    """The model's inputs for each of one rank's batches.

    Called from these methods, the loader takes its rank from `ranks` (see `loader/callers.py`).
    """

    loader: SparseLoader
    collate: Callable[[Batch], Inputs]
    device: torch.device
    #: This process's rank among those that get different rows, and their number.
    ranks: tuple[int, int]
    #: How many processes hold parts of one model, and so share each of those ranks.
    model_parts: int

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Inputs]:
        yield from map(self.inputs, self.loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def inputs(self, batch: Batch) -> Inputs:
        return self.collate(send_to_device(batch, self.device))

    @property
    def n_rows(self) -> int:
        """In an epoch, over all ranks."""
        return self.loader._share.length

    @property
    def batch_size(self) -> int:
        return self.loader._batching.batch_size

    def steps_from(self, position: int) -> Remaining:
        return self.loader._share.plan_from(position, self.loader._caller())

    def loader_ranks(self) -> tuple[int, int]:
        """The rank and world size that the loader follows, given its own arguments."""
        share, caller = self.loader._share, self.loader._caller()
        if isinstance(share, Sharded):
            return share.rank, len(share.plan.counts)
        return share.ranks.resolve(caller)

    def require_own_rows(self) -> None:
        """Raise unless the loader splits its rows among the ranks as the Trainer does."""
        if (found := self.loader_ranks()) != self.ranks:
            raise ValueError(
                "this loader has the rows of rank {} of {}, and the Trainer needs those of rank {} "
                "of {}. Build the loader without rank and world_size, from a store that is whole "
                "or loaded with shard=True.".format(*found, *self.ranks)
            )

    def place(self) -> dict[str, Any]:
        """The loader's state, with an epoch's end written as the next one's start."""
        state = self.loader.state_dict()
        if state["position"] == self.n_rows:
            state |= {"epoch": state["epoch"] + 1, "position": 0}
        return state

    def move(self, epoch: int, position: int) -> None:
        state = self.loader.state_dict() | {"epoch": epoch, "position": position}
        self.loader.load_state_dict(state)


@dataclass
class EvaluationFeed(Feed):
    """The same, for a copy of a loader that goes through epoch 0 each time."""

    #: If the loader gives this process every batch: its rank and the number that take them in turn.
    turns: tuple[int, int] = (0, 1)
    #: Whether to give no batch, though `len` says otherwise.
    is_idle: bool = False

    def __len__(self) -> int:
        return -(-len(self.loader) // self.turns[1])

    def __iter__(self) -> Iterator[Inputs]:
        return (self.inputs(batch) for batch, _ in self.steps())

    def steps(self) -> Iterator[tuple[Batch, bool]]:
        """Each step's batch, and whether it counts. A rank with no batch left repeats another's,
        since a sharded model needs every rank in every step."""
        if self.is_idle:
            return
        self.loader.set_epoch(1)  # forgets a place within epoch 0
        self.loader.set_epoch(0)
        batches, (rank, n_ranks) = iter(self.loader), self.turns
        while step := list(islice(batches, n_ranks)):
            yield step[min(rank, len(step) - 1)], rank < len(step)

    def splits_evenly(self) -> bool:
        """Whether the loader can give every rank a batch in every step."""
        try:
            len(self.loader)
        except ValueError:
            return False
        return True

    @property
    def is_whole(self) -> bool:
        """Whether this process can read every row."""
        share = self.loader._share
        return not isinstance(share, Sharded) and not share.is_shard

    @property
    def is_in_order(self) -> bool:
        share = self.loader._share
        return not isinstance(share, Sharded) and not share.order.shuffle

    def row_numbers(self, batch: Batch) -> Tensor:
        """In the whole store, of the first row of each of the batch's units."""
        index = batch["index"].reshape(len(batch["index"]), -1)[:, 0]
        shard = next(iter(self.loader._batches.matrices.values())).matrix.shard
        if shard is not None:
            index = torch.from_numpy(shard.row_ids[index.cpu().numpy()].astype(np.int64))
        return index.to(self.device)
