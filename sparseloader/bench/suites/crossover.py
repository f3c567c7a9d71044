"""`SparseLinear`'s two routes over a sweep of density, beside the one that it picks.

It makes its own matrices. Where "auto" is slower than the baseline, `nn/routes.py` is off.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import torch

from ...io.load import load
from ...nn import SparseLinear
from ..contenders import Job, sparseloader
from ..report import Comparison
from ..synthetic import synthetic_counts
from ..workloads import Settings
from .training import WIDTHS, Training, time_steps

_DENSITIES = {"cpu": (0.1, 0.2, 0.3, 0.5), "cuda": (0.001, 0.003, 0.01, 0.02, 0.04, 0.08)}
#: On a GPU, a narrower step is all the host's time, whatever the route.
_COLUMNS = {"cpu": 10_000, "cuda": 200_000}
_ROWS = 4096
_ROUTES = ("sparse", "dense")


def run(settings: Settings) -> Iterator[Comparison]:
    device = settings.device
    n_rows, n_columns = (
        max(16, round(size * min(1, settings.scale)))
        for size in (_ROWS, _COLUMNS.get(device.type, 0))
    )
    for density in _DENSITIES.get(device.type, ()):
        matrix = synthetic_counts(n_rows, n_columns, max(1, round(density * n_columns)))
        store = load(matrix, device=device)
        for batch_size, width in product(settings.batch_sizes or (1024,), WIDTHS):
            job, loops = Job(matrix, batch_size, device, settings.dtype, normalised=True), {}
            for route in ("auto", *_ROUTES):
                torch.manual_seed(0)
                layer = SparseLinear(n_columns, width, True, device, job.dtype, route=route)
                batches = sparseloader(job, store, output="store")
                loops[route] = (layer, Training.of(layer, job), batches)
            size = min(batch_size, n_rows)
            case = {"density": density, "columns": n_columns, "batch": size, "outputs": width}
            yield Comparison(case, time_steps(job, loops, settings.repeats), _ROUTES, n_rows=size)
