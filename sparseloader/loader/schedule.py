"""Which epoch the next pass over a loader is, and where in it that pass starts."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from multiprocessing import context, util
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from torch.utils.data import get_worker_info

_REMEMBERED_GROUPS = 8


class Place(NamedTuple):
    """A place in the stream of batches: `position` rows of `epoch` have been handed out."""

    epoch: int
    position: int


class Pass(NamedTuple):
    epoch: int
    start: int
    #: Tells a pass that completes whether `set_epoch` or a loaded state has overtaken it.
    revision: int
    #: The DataLoader worker that makes the first batch.
    first_worker: int


@dataclass
class WorkerGroup:
    """The DataLoader workers that make one pass together."""

    serial: int
    token: str
    joined: list[int] = field(default_factory=list)
    #: For each worker that was given a state: its epoch, its position, and the worker's number.
    resumed: list[list[int]] = field(default_factory=list)
    this: Pass | None = None


@dataclass
class Schedule:
    """The next pass is `epoch`, from `start`. All fields are JSON, for sharing with workers."""

    length: int
    epoch: int = 0
    start: int = 0
    #: After `set_epoch`, every pass is the same until one completes.
    pinned: bool = False
    revision: int = 0
    #: Whether the latest pass was made by workers, and if so whether it is "open" or "complete".
    workers: str | None = None
    groups: list[WorkerGroup] = field(default_factory=list)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Schedule:
        groups = [
            WorkerGroup(**c | {"this": c["this"] and Pass(*c["this"])}) for c in fields["groups"]
        ]
        return replace(cls(**fields), groups=groups)

    def set_epoch(self, epoch: int) -> None:
        self._move(epoch, self.start if epoch == self.epoch else 0, pinned=True)

    def resume(self, epoch: int, position: int) -> None:
        """A `set_epoch` that agrees with the state holds, whichever of the two came first."""
        if self.pinned and self.epoch == epoch + 1 and position == self.length:
            self._move(self.epoch, 0, pinned=True)
        else:
            self._move(epoch, position, pinned=self.pinned and self.epoch == epoch)

    @property
    def upcoming(self) -> Place:
        """Where the next pass starts. Unless pinned, an epoch's end is the next one's start."""
        if 0 < self.start == self.length and not self.pinned:
            return Place(self.epoch + 1, 0)
        return Place(self.epoch, self.start)

    def begin(self, first_worker: int = 0) -> Pass:
        place, self.workers = self.upcoming, None
        if not self.pinned:
            self._move(place.epoch + 1, 0, pinned=False)
        return Pass(*place, self.revision, first_worker)

    def complete(self, done: Pass) -> None:
        if done.revision == self.revision:
            by_workers = self.workers is not None
            self._move(done.epoch + 1, 0, pinned=False)
            self.workers = "complete" if by_workers else None

    def join(
        self, token: str, worker: int, n_workers: int, resumed: Place | None, discarded: bool
    ) -> WorkerGroup:
        """Add a worker to those that share `token`. The first of them begins their pass; or, if
        they were given states, the last, since only all the states together say where it starts.

        Workers that will be `discarded` only bring their states, and leave the pass to the next.
        """
        group = next((c for c in reversed(self.groups) if c.token == token), None)
        if group is None or worker in group.joined:
            group = WorkerGroup(self.groups[-1].serial + 1 if self.groups else 0, token)
            self.groups = [*self.groups[-_REMEMBERED_GROUPS:], group]
        group.joined.append(worker)
        if resumed is None:
            if group.this is None:
                group.this, self.workers = self.begin(), "open"
            return group
        group.resumed.append([*resumed, worker])
        if len(group.joined) == n_workers:
            # A worker's state is the place after its own latest batch. So the furthest is the
            # loader's, and the DataLoader turns next to the worker after that one.
            epoch, position, last_worker = max(group.resumed)
            self.resume(epoch, position)
            if not discarded:
                group.this, self.workers = self.begin((last_worker + 1) % n_workers), "open"
        return group

    def pass_of(self, serial: int) -> Pass | None:
        return next((group.this for group in self.groups if group.serial == serial), None)

    def _move(self, epoch: int, start: int, pinned: bool) -> None:
        self.epoch, self.start, self.pinned, self.workers = epoch, start, pinned, None
        self.revision += 1


_LIVE: weakref.WeakSet[SharedSchedule] = weakref.WeakSet()


class SharedSchedule:
    """A schedule that a loader shares with its copies in DataLoader workers.

    Workers are copies that may last only one pass, so what they learn must get back to the
    original. The schedule is an ordinary object until its process is about to fork or spawn. From
    then on it lives in a small temporary file, under a lock that dies with its holder. Only
    workers follow it there: any other copy, such as a rank's, goes on from its own snapshot.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._owner = schedule, os.getpid()
        self._file: Path | None = None
        _LIVE.add(self)

    @contextlib.contextmanager
    def edit(self) -> Iterator[Schedule]:
        self._claim()
        if self._file is None:
            if self._owner != os.getpid():
                raise RuntimeError(
                    "DataLoader workers agree on epochs through a temporary file, and none could "
                    "be written. Set TMPDIR to a writable folder, or use num_workers=0."
                )
            yield self._schedule
            return
        with FileLock(self._file.with_suffix(".lock")):
            self._schedule = _read(self._file)
            yield self._schedule
            _write(self._file, self._schedule)

    def publish(self) -> None:
        """Put the schedule where workers will find it, and bring the snapshot up to date."""
        self._claim()
        if self._owner != os.getpid():
            return
        with contextlib.suppress(OSError):  # `edit` reports it, if a worker does come
            if self._file is None:
                folder = Path(tempfile.mkdtemp(prefix="sparseloader-"))
                # Unlike atexit, this runs in multiprocessing's children, and only in the owner.
                util.Finalize(self, shutil.rmtree, (folder, True), exitpriority=-1)
                _write(folder / "schedule.json", self._schedule)
                self._file = folder / "schedule.json"
            else:
                self._schedule = _read(self._file)

    def _claim(self) -> None:
        if self._owner != os.getpid() and get_worker_info() is None:
            self._owner, self._file = os.getpid(), None

    def __getstate__(self) -> dict[str, Any]:
        if context.get_spawning_popen() is not None:
            self.publish()
            return vars(self)
        with self.edit() as schedule:  # a deep copy or a pickle is a loader of its own
            return {"_schedule": schedule, "_owner": None, "_file": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _owner=state["_owner"] or os.getpid())
        _LIVE.add(self)


def _read(file: Path) -> Schedule:
    return Schedule.from_json(json.loads(file.read_text()))


def _write(file: Path, schedule: Schedule) -> None:
    draft = file.with_suffix(".new")
    draft.write_text(json.dumps(asdict(schedule)))
    draft.replace(file)


def _publish_all() -> None:
    for shared in list(_LIVE):
        shared.publish()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_publish_all)
