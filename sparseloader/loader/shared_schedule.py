"""A schedule that a loader shares with its copies in DataLoader workers.

Workers are copies that may last only one pass, so what they learn must get back to the original.
The schedule is an ordinary object until its process is about to fork or spawn. From then on it
lives in a small temporary file, under a lock that dies with its holder. Only workers follow it
there: any other copy, such as a rank's, goes on from its own snapshot.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import asdict
from multiprocessing import context, util
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch.utils.data import get_worker_info

from .schedule import Schedule

_LIVE: weakref.WeakSet[SharedSchedule] = weakref.WeakSet()


class SharedSchedule:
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
