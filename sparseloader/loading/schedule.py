"""Which epoch the next pass over a loader is, and where in it that pass starts."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

_REMEMBERED_CREWS = 8


class Pass(NamedTuple):
    epoch: int
    start: int
    #: Tells a pass that completes whether `set_epoch` or a loaded state has overtaken it.
    revision: int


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
    #: The passes that some workers have yet to join: their token, the pass, and who has joined.
    crews: list[tuple[int, Pass, list[int]]] = field(default_factory=list)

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

    def join(self, token: int, worker: int, n_workers: int, resumed_epoch: int | None) -> Pass:
        """The pass of the workers that share `token`. The first of them to ask begins it.

        Workers that were each given a state go on in its epoch, from places of their own.
        """
        crew = next((c for c in reversed(self.crews) if c[0] == token and worker not in c[2]), None)
        if crew is None:
            if resumed_epoch is not None:
                self.resume(resumed_epoch, 0)
            crew = (token, self.begin(), [])
            self.crews = [*(c for c in self.crews[-_REMEMBERED_CREWS:] if c[0] != token), crew]
            self.workers = "open"
        crew[2].append(worker)
        if len(crew[2]) == n_workers:
            self.crews.remove(crew)
        return Pass(*crew[1])

    def complete(self, done: Pass) -> None:
        if done.revision == self.revision:
            by_workers = self.workers is not None
            self._move(done.epoch + 1, 0, pinned=False)
            self.workers = "complete" if by_workers else None

    def _move(self, epoch: int, start: int, pinned: bool) -> None:
        self.epoch, self.start, self.pinned, self.workers = epoch, start, pinned, None
        self.revision += 1
