"""What the framework that reads a loader will do with its batches.

Frameworks tell an iterable dataset nothing. Accelerate splits its items among the ranks again, and
Lightning keeps to itself which ranks share a batch. So the loader looks for their objects among
its callers, which imports none of them. A forked worker still has its parent's stack, and a
spawned one is sent the parent's `Caller`.
"""

from __future__ import annotations

import inspect
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader, default_collate

_DATALOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_ACCELERATE = "accelerate.data_loader"
_HUGGING_FACE = "sparseloader.integrations.huggingface.feed"


@dataclass
class Caller:
    #: This process's rank among those that get different rows, and their number, if known.
    ranks: tuple[int, int] | None = None
    #: Whether several processes hold parts of one model, and so need the same rows.
    model_parallel: bool = False
    #: Whether every epoch is to be the same, as for Lightning's `overfit_batches`.
    overfits: bool = False

    #: Whether there is a DataLoader, and its `batch_size`, if its items are this loader's batches.
    is_dataloader: bool = False
    batch_size: int | None = None
    #: Whether it is a StatefulDataLoader that will discard its workers once they have their state.
    discards_workers: bool = False
    #: What to tell the user about its options.
    warning: str | None = None

    #: Whether Accelerate has begun a pass, in which it counts epochs and reads a batch ahead.
    is_accelerate_pass: bool = False
    #: How many processes Accelerate splits the batches among.
    accelerate_processes: int = 1
    #: Whether it hands on every row, if this process reads all of them in batches of one size.
    accelerate_keeps_rows: bool = False


def find_caller(loader: object) -> Caller:
    caller = Caller()
    if dist.is_available() and dist.is_initialized():
        caller.ranks = dist.get_rank(), dist.get_world_size()
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__")
        if module in _DATALOADERS and not caller.is_dataloader:
            _note_dataloader(caller, frame.f_locals.get("self"), loader)
        elif module == _ACCELERATE:
            _note_accelerate(caller, frame.f_locals.get("self"), frame.f_code.co_name)
        elif module in _TRAINERS and "self" in frame.f_locals:
            _note_trainer(caller, frame.f_locals["self"])
            break
        elif module == _HUGGING_FACE:
            feed: Any = frame.f_locals.get("self")
            if getattr(feed, "loader", None) is loader:
                caller.ranks, caller.model_parallel = feed.ranks, feed.model_parts > 1
                break
    return caller


def trainer_ranks(trainer: Any) -> tuple[int, int] | None:
    """The rank and number of replicas that a Lightning Trainer would give its own sampler."""
    with suppress(RuntimeError):  # a model-parallel strategy knows only once it is set up
        found = getattr(trainer.strategy, "distributed_sampler_kwargs", None)
        return (found["rank"], found["num_replicas"]) if found else (0, 1)
    return None


def _note_trainer(caller: Caller, trainer: Any) -> None:
    caller.overfits = trainer.overfit_batches > 0
    if ranks := trainer_ranks(trainer):
        caller.ranks, caller.model_parallel = ranks, ranks[1] < trainer.world_size


def _note_dataloader(caller: Caller, dataloader: Any, loader: object) -> None:
    if not isinstance(dataloader, DataLoader):
        return
    caller.is_dataloader, dataset = True, dataloader.dataset
    if type(dataset).__module__ == _ACCELERATE:
        dataset = getattr(dataset, "dataset", dataset)
    if dataset is loader and (size := dataloader.batch_size):
        caller.batch_size = size
        if size > 1 or dataloader.collate_fn is default_collate:
            caller.warning = (
                f"a DataLoader with batch_size={size} takes each of a SparseLoader's batches for "
                "one row. Iterate the loader as it is, or pass batch_size=None. For Hugging "
                "Face's Trainer, use sparseloader.integrations.huggingface.Trainer."
            )
    state = getattr(dataloader, "next_iter_state", None) or {}
    if state and dataloader.num_workers > 1 and not getattr(dataloader, "in_order", True):
        caller.warning = (
            "with in_order=False a SparseLoader resumes after the furthest batch that you have "
            "had, and skips earlier ones that hadn't come. Leave in_order at True."
        )
    caller.discards_workers = bool(
        state.get("_iterator_finished") and not state.get("_steps_since_snapshot")
    )


def _note_accelerate(caller: Caller, wrapper: Any, method: str) -> None:
    kinds = {kind.__name__ for kind in type(wrapper).__mro__}
    if method == "__iter__" and kinds & {"DataLoaderDispatcher", "DataLoaderShard"}:
        caller.is_accelerate_pass = True
    if "DataLoaderDispatcher" in kinds and method != "__init__":
        caller.accelerate_processes = wrapper.state.num_processes
        caller.accelerate_keeps_rows = not wrapper.split_batches  # it rounds each share down
    elif "DataLoaderShard" in kinds and method != "__init__":
        _note_accelerate(caller, wrapper.dataset, method)
    elif "IterableDatasetShard" in kinds:
        caller.accelerate_processes = wrapper.num_processes
        caller.accelerate_keeps_rows = wrapper.batch_size is not None
