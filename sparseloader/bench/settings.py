"""What the user asked a benchmark to run on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch

from .workloads import Workload, find_workload

_find = cache(find_workload)


@dataclass(frozen=True)
class Settings:
    device: torch.device
    #: Workload names or files. Empty leaves the choice to each suite.
    names: tuple[str, ...] = ()
    #: Empty leaves the choice to each workload.
    batch_sizes: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    repeats: int = 5
    #: Multiplies the number of rows of synthetic workloads.
    scale: float = 1.0

    def workloads(self, *defaults: str) -> list[Workload]:
        """The workloads that the user named, or else the suite's `defaults`."""
        return [_find(name, self.scale) for name in self.names or defaults]

    def batch_sizes_of(self, workload: Workload) -> tuple[int, ...]:
        return self.batch_sizes or workload.batch_sizes
