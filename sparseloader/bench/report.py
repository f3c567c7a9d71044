"""A benchmark's results, as tables and as JSON."""

from __future__ import annotations

import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.table import Table
from rich.text import Text

from .. import __version__, kernels

_PACKAGES = (
    "torch", "numpy", "scipy", "numba", "pandas", "anndata", "scanpy", "cupy", "cupy-cuda12x",
    "cupy-cuda13x", "scvi-tools", "scdataset", "annbatch",
)  # fmt: skip


@dataclass(frozen=True)
class Comparison:
    """Contenders that did the same job in the same run.

    The fastest of `baselines` is the baseline. `floor`, if any, does only what none can avoid.
    """

    #: What tells this comparison from the suite's others, such as the workload and batch size.
    case: Mapping[str, Any]
    seconds: Mapping[str, float]
    baselines: tuple[str, ...]
    floor: str | None = None
    #: The rows, and the bytes of output, in one run of the job.
    n_rows: int | None = None
    n_bytes: int | None = None
    #: Further figures: for each contender that has any, column names with their values.
    extras: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def figures(self) -> dict[str, dict[str, float]]:
        baseline = min((self.seconds[name] for name in self.baselines), default=None)
        figures = {}
        for name, seconds in self.seconds.items():
            over_seconds = {
                "rows/s": self.n_rows,
                "GB/s": None if self.n_bytes is None else self.n_bytes / 1e9,
                "x baseline": baseline,
                "% of floor": None if self.floor is None else 100 * self.seconds[self.floor],
            }
            rates = {
                key: value / seconds for key, value in over_seconds.items() if value is not None
            }
            figures[name] = {"seconds": seconds, **rates, **self.extras.get(name, {})}
        return figures

    def to_json(self) -> dict[str, Any]:
        roles = {"baselines": list(self.baselines), "floor": self.floor}
        return {"case": dict(self.case), **roles, "contenders": self.figures()}

    def to_table(self) -> Table:
        figures = self.figures()
        columns = list(dict.fromkeys(key for row in figures.values() for key in row))
        title = Text(
            ", ".join(f"{key} {value!r}" for key, value in self.case.items()).replace("'", ""),
            "bold",
        )
        table = Table("", title=title, title_justify="left", box=box.SIMPLE_HEAD, min_width=72)
        for column in columns:
            table.add_column(column, justify="right")
        for name, row in figures.items():
            table.add_row(Text(name), *(_number(row[key]) if key in row else "" for key in columns))
        return table


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def environment(device: torch.device) -> dict[str, Any]:
    """The hardware and versions that figures were measured with."""
    versions = {"python": platform.python_version(), "sparseloader": __version__}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    hardware = {
        "cpu": _cpu_name(),
        "cpu_count": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "system": f"{platform.system()} {platform.machine()}",
    }
    backend = kernels.backend_for(device).NAME
    return {"device": str(device), "backend": backend, "hardware": hardware, "versions": versions}


def _cpu_name() -> str:
    with suppress(OSError, KeyError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        info = {key.strip(): value.strip() for key, _, value in lines}
        return f"{info['model name']} (family {info['cpu family']}, model {info['model']})"
    return platform.processor() or platform.machine()
