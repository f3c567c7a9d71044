"""`SparseLoader`: its arguments, its epochs and its state."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from ..store.devices import DeviceLike, resolve_device
from ..store.indexing import host_rows
from ..store.store import CSRStore
from . import state
from .arguments import choose_outputs, named_stores, require_distinct_keys, whole_number
from .feed import Batch, Feed, Window
from .labels import Names, encode_annotations, keyed
from .order import Order
from .plan import Batching, Plan
from .ranks import Ranks
from .sampling import sampling_weights
from .schedule import Pass, Schedule
from .shared_schedule import SharedSchedule
from .state import Place


class SparseLoader(IterableDataset[Batch]):
    """Minibatches of a store's rows, as dicts of tensors on the device.

    A batch has ``"X"``, ``"index"`` (the rows' numbers in the store) and one entry for each of
    `obs` and `obsm`. It is the caller's to keep or change. Iterate the loader directly, or wrap
    it in ``DataLoader(loader, batch_size=None)``. Each pass is the next epoch, and the order is a
    pure function of `seed` and the epoch, the same on every device.

    Parameters
    ----------
    store
        A store or view, or a dict of them over the same rows, whose keys replace ``"X"``. The
        first one's annotations are used.
    batch_size
        Rows in a batch, for each rank.
    shuffle, seed
        Whether to shuffle each epoch, and with which seed. All ranks must pass the same one.
    drop_last
        Leave out the rows that don't fill a last step.
    min_batch_size
        Where a last batch would be smaller than this, the last few share their rows evenly.
    obs, obsm
        Names of annotations to put in each batch, or a dict from batch keys to names. Labels
        become int64 codes, with -1 for missing; floats become float32, and integers int64.
    categories
        The names that codes stand for, by batch key: another loader's `categories`.
    rows
        Use only these rows, given as for `CSRStore.gather`. Nothing is copied.
    weights, balance
        Draw each epoch with replacement: in proportion to one weight for each row of the store,
        or equally from each label of the `obs` column `balance`.
    dtype
        The type of the matrix's values in a batch.
    output, max_length
        ``"dense"``; ``"csr"`` for a torch CSR tensor; or ``"ranked"`` for each row's
        `max_length` largest values, as a named tuple of `columns`, `values` and `mask`.
    device
        Where batches are made; by default, where the store is.
    block_size
        Shuffle runs of this many neighbouring rows, which a disk reads faster.
    rank, world_size
        By default those of `torch.distributed`. Every row goes to one rank, and all ranks make
        equally many steps. ``world_size=1`` gives this process every row.

    Attributes
    ----------
    categories : dict
        For each batch key that holds codes, the list of names that they stand for.

    Examples
    --------
    >>> store = sl.load(np.eye(3), obs={"kind": ["b", "a", "b"]}, device="cpu")
    >>> loader = sl.SparseLoader(store, batch_size=2, obs={"y": "kind"})
    >>> next(iter(loader))
    {'X': tensor([[1., 0., 0.],
            [0., 1., 0.]]), 'index': tensor([0, 1]), 'y': tensor([1, 0])}
    >>> len(loader), loader.categories
    (2, {'y': ['a', 'b']})
    """

    def __init__(
        self,
        store: CSRStore | Mapping[str, CSRStore],
        batch_size: int = 128,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        min_batch_size: int = 1,
        obs: Names = (),
        obsm: Names = (),
        categories: Mapping[str, Sequence[Any]] | None = None,
        rows: Any = None,
        weights: Any = None,
        balance: str | None = None,
        dtype: torch.dtype = torch.float32,
        output: str = "dense",
        max_length: int | None = None,
        device: DeviceLike = None,
        block_size: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        stores = named_stores(store)
        first = next(iter(stores.values()))
        self._batching = Batching(
            whole_number("batch_size", batch_size, 1),
            whole_number("min_batch_size", min_batch_size, 1, batch_size),
            bool(drop_last),
        )
        self._ranks = Ranks(
            None if rank is None else whole_number("rank", rank, 0),
            None if world_size is None else whole_number("world_size", world_size, 1),
        )
        if rank is not None and world_size is not None:
            self._ranks.resolve()

        chosen = None if rows is None else host_rows(rows, len(first))
        drawn = sampling_weights(first, weights, balance, chosen)
        if whole_number("block_size", block_size, 1) > 1 and drawn is not None:
            raise ValueError("weights and balance draw single rows, so block_size must be 1")
        length = len(first) if chosen is None else len(chosen)
        seed, block_size = whole_number("seed", seed), operator.index(block_size)
        self._order = Order(length, bool(shuffle), seed, chosen, drawn, block_size)

        obs, obsm = keyed(obs, "obs"), keyed(obsm, "obsm")
        require_distinct_keys([*stores, "index", *obs, *obsm])
        labels, self.categories = encode_annotations(first, obs, obsm, categories, chosen)
        target = first.device if device is None else resolve_device(device)
        self._feed = Feed(choose_outputs(stores, output, dtype, max_length), labels, target)
        self._schedule = SharedSchedule(Schedule(length))
        #: The pass that last made a batch in this process, unless the schedule has moved since.
        self._cursor: Cursor | None = None
        #: In a worker, a loaded state that its next pass takes up.
        self._worker_resume: Place | None = None

    def __len__(self) -> int:
        """The number of batches in a whole epoch, on each rank."""
        return self._plan(0).n_steps

    @property
    def sampler(self) -> SparseLoader:
        """The loader itself, for code that calls ``loader.sampler.set_epoch``."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Make every pass this epoch, until one completes. Ranks should call it each epoch."""
        epoch = whole_number("epoch", epoch, 0)
        with self._schedule.edit() as schedule:
            schedule.set_epoch(epoch)
        self._cursor = None

    def state_dict(self) -> dict[str, Any]:
        """A small JSON-able dict of where the loader is, the same on every rank."""
        with self._schedule.edit() as schedule:
            place, workers = Place(schedule.epoch, schedule.start), schedule.workers
        if self._cursor is not None and (workers is None or get_worker_info() is not None):
            place = self._cursor.place
        elif workers == "open":
            raise RuntimeError(
                "DataLoader workers are part of the way through this epoch, and only the "
                "DataLoader knows how far. Checkpoint through torchdata's StatefulDataLoader."
            )
        elif workers == "complete":
            place = Place(place.epoch - 1, self._order.length)
        return state.write(place, self._fingerprint)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass continue from a `state_dict`, under any world size."""
        place = state.read(state_dict, self._fingerprint, self._order.length)
        self._cursor = None
        if place.origin is None:
            with self._schedule.edit() as schedule:
                schedule.resume(place.epoch, place.position)
        elif get_worker_info() is not None:
            self._worker_resume = place
        else:
            raise ValueError("this is one worker's state: load it through its StatefulDataLoader")

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        return self._own_pass() if worker is None else self._worker_pass(worker)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ranks": self._ranks.for_another_process()}

    def _own_pass(self) -> Iterator[Batch]:
        rank, _ = self._ranks.resolve()
        with self._schedule.edit() as schedule:
            this = schedule.begin()
        plan, step = self._plan_from(this.start)
        self._cursor = Cursor(this, plan, range(step, plan.n_steps), self._order.length, False)
        yield from self._run(self._cursor, rank)

    def _worker_pass(self, worker: Any) -> Iterator[Batch]:
        """Workers take the steps in turn. They prefetch at once, so the pass is fixed here."""
        if not self._feed.on_host:
            raise RuntimeError(
                "this loader makes its batches on the GPU, where DataLoader workers aren't needed "
                "and can't run. Use num_workers=0, or iterate the loader directly."
            )
        resume, self._worker_resume = self._worker_resume, None
        with self._schedule.edit() as schedule:
            token, epoch = worker.seed - worker.id, None if resume is None else resume.epoch
            this = schedule.join(token, worker.id, worker.num_workers, epoch)
        if resume is None:
            plan, step = self._plan_from(this.start)
            step += worker.id
        else:
            plan, step = self._plan_from(resume.position, resume.origin or 0)
        steps = range(step, plan.n_steps, worker.num_workers)
        self._cursor = Cursor(this, plan, steps, self._order.length, True)
        return self._run(self._cursor, self._ranks.resolve()[0])

    def _run(self, cursor: Cursor, rank: int) -> Iterator[Batch]:
        # The cursor moves, and the epoch completes, before a batch is handed out: a training
        # loop may stop after the last one without asking for more.
        def complete() -> None:
            with self._schedule.edit() as schedule:
                schedule.complete(cursor.this)

        def window(steps: range) -> Window:
            positions, sizes = cursor.plan.batches(steps, rank)
            return self._order(cursor.this.epoch, positions), sizes

        steps, last = cursor.steps, cursor.plan.n_steps - 1
        if cursor.plan.position(last + 1) <= cursor.this.start:  # nothing is left for anyone
            complete()
        n_steps = len(steps)
        with closing(
            self._feed.batches(window, steps, self._batching.batch_size, cursor.in_worker)
        ) as batches:
            for done in range(1, n_steps + 1):
                made = [next(batches)]
                cursor.done, self._cursor = done, cursor
                if done == n_steps and steps[-1] == last:
                    complete()
                yield made.pop()  # no name keeps it, so its memory is free once the user is done

    def _plan(self, origin: int) -> Plan:
        return Plan.of(self._order.length, origin, self._batching, self._ranks.resolve()[1])

    def _plan_from(self, position: int, origin: int = 0) -> tuple[Plan, int]:
        """A plan and its step that starts at `position`: the whole epoch's if it has one, so that
        the same batches follow a checkpoint, and otherwise a new plan of what is left."""
        with suppress(ValueError):  # what is left may have a plan where the whole has none
            plan = self._plan(origin)
            step = plan.step_at(position)
            if step is not None:
                return plan, step
        return self._plan(position), 0

    @cached_property
    def _fingerprint(self) -> str:
        matrix, _ = next(iter(self._feed.matrices.values()))
        return state.combine(state.data_fingerprint(matrix), self._order.fingerprint)


@dataclass
class Cursor:
    """How far a pass has come: `done` of this process's `steps` have been handed out."""

    this: Pass
    plan: Plan
    steps: range
    length: int
    in_worker: bool
    done: int = 0

    @property
    def place(self) -> Place:
        left = self.steps[self.done :]
        position = self.plan.position(left[0]) if left else self.length
        return Place(self.this.epoch, position, self.plan.origin if self.in_worker else None)
