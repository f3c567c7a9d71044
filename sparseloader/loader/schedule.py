"""Which epoch the next pass over a loader is, and where in it that pass starts."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

_REMEMBERED_CREWS = 8
_PREFETCH = 2  # batches that a DataLoader asks of each worker in advance, by default
_NEVER = -1  # the revision of a pass whose end doesn't move the schedule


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
    first_worker: int = 0


@dataclass
class Crew:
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
    crews: list[Crew] = field(default_factory=list)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Schedule:
        crews = [Crew(**c | {"this": c["this"] and Pass(*c["this"])}) for c in fields["crews"]]
        return replace(cls(**fields), crews=crews)

    def set_epoch(self, epoch: int) -> None:
        self._move(epoch, self.start if epoch == self.epoch else 0, pinned=True)

    def resume(self, epoch: int, position: int) -> None:
        """A `set_epoch` that agrees with the state holds, whichever of the two came first."""
        if self.pinned and self.epoch == epoch + 1 and position == self.length:
            self._move(self.epoch, 0, pinned=True)
        else:
            self._move(epoch, position, pinned=self.pinned and self.epoch == epoch)

    def begin(self) -> Pass:
        self.workers = None
        if self.pinned:
            return Pass(self.epoch, self.start, self.revision)
        finished = 0 < self.start == self.length
        epoch, start = (self.epoch + 1, 0) if finished else (self.epoch, self.start)
        self._move(epoch + 1, 0, pinned=False)
        return Pass(epoch, start, self.revision)

    def complete(self, done: Pass) -> None:
        if done.revision == self.revision:
            by_workers = self.workers is not None
            self._move(done.epoch + 1, 0, pinned=False)
            self.workers = "complete" if by_workers else None

    def join(
        self, token: str, worker: int, n_workers: int, n_steps: int, resumed: Place | None
    ) -> Crew:
        """Add a worker to those that share `token`. The first of them begins their pass; or, if
        they were given states, the last, since only all the states together say where it starts.
        """
        crew = next((c for c in reversed(self.crews) if c.token == token), None)
        if crew is None or worker in crew.joined:
            crew = Crew(self.crews[-1].serial + 1 if self.crews else 0, token)
            self.crews = [*self.crews[-_REMEMBERED_CREWS:], crew]
        crew.joined.append(worker)
        if resumed is not None:
            crew.resumed.append([*resumed, worker])
            if len(crew.joined) == n_workers:
                crew.this, self.workers = self._begin_resumed(crew, n_workers, n_steps), "open"
        elif crew.this is None:
            crew.this, self.workers = self.begin(), "open"
        return crew

    def pass_of(self, serial: int) -> Pass | None:
        return next((crew.this for crew in self.crews if crew.serial == serial), None)

    def _begin_resumed(self, crew: Crew, n_workers: int, n_steps: int) -> Pass:
        # A worker's state is the place after its own latest batch. So the furthest is the
        # loader's, and the DataLoader turns next to the worker after that one.
        epoch, position, last_worker = max(crew.resumed)
        self.resume(epoch, position)
        finished = position == self.length
        if finished and not self.pinned:
            self.set_epoch(epoch + 1)
        this = self.begin()._replace(first_worker=(last_worker + 1) % n_workers)
        # If its loop had ended too, StatefulDataLoader discards these workers and starts others,
        # which must find the same pass: it stays pinned, and mustn't complete by prefetching alone.
        if finished and (this.start or n_steps <= _PREFETCH * n_workers):
            return this._replace(revision=_NEVER)
        return this

    def _move(self, epoch: int, start: int, pinned: bool) -> None:
        self.epoch, self.start, self.pinned, self.workers = epoch, start, pinned, None
        self.revision += 1
