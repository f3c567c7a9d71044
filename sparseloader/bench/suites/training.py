"""Whole training steps with fused Adam: a batch, a first layer, a small head, and the update."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...io.load import load
from ...nn import SparseLinear
from ...store.store import CSRStore
from ..contenders import Contender, Job, require, scipy_baselines, sparseloader
from ..report import Comparison
from ..timing import race
from ..workloads import Settings

OURS, DENSE, BAG = "sparseloader", "our dense batches, nn.Linear", "our CSR batches, EmbeddingBag"
WIDTHS = (128, 512)
_CLASSES = 16
_CHECKED_OUTPUTS = 4
#: A timed run has as many steps as fit in this, for every million cells of the matrix, and in all.
_SECONDS_A_MILLION, _SECONDS = 0.002, 0.2


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in settings.workloads("atlas", "forum", "hvg", "atac"):
        matrix = workload.matrix()
        store = load(matrix, device=settings.device)
        for batch_size in settings.batch_sizes_of(workload):
            job = Job(matrix, batch_size, settings.device, settings.dtype, workload.is_counts)
            for width in WIDTHS:
                yield compare(job, store, settings.repeats, {"workload": workload.name}, width)


def compare(
    job: Job, store: CSRStore, repeats: int, case: dict[str, Any], width: int = WIDTHS[0]
) -> Comparison:
    """The seconds of one step. The baseline is scipy's loop, with `nn.Linear`."""
    torch.manual_seed(0)
    ours = SparseLinear(job.matrix.shape[1], width, device=job.device, dtype=job.dtype)
    # One weight and one optimiser serve all but EmbeddingBag: on atac they take gigabytes.
    linear = nn.Linear(ours.in_features, width, device="meta")
    linear.weight, linear.bias = ours.weight, ours.bias
    shared, bag = Training.of(ours, job), _Bag(linear)
    baselines = scipy_baselines(job)
    loops = {
        OURS: (ours, shared, sparseloader(job, store, output="store")),
        DENSE: (linear, shared, sparseloader(job, store)),
        BAG: (bag, Training.of(bag, job), sparseloader(job, store, output="csr")),
        **{name: (linear, shared, batches) for name, batches in baselines.items()},
    }
    seconds = time_steps(job, loops, repeats)
    extras = {OURS: {"x dense": seconds[DENSE] / seconds[OURS]}}
    extras[OURS]["x EmbeddingBag"] = seconds[BAG] / seconds[OURS]
    size = min(job.batch_size, job.matrix.shape[0])
    case = case | {"batch": size, "outputs": width}
    return Comparison(case, seconds, tuple(baselines), n_rows=size, extras=extras)


@dataclass(frozen=True)
class Training:
    """What follows a first layer."""

    head: nn.Module
    optimizer: torch.optim.Optimizer
    labels: Tensor

    @classmethod
    def of(cls, layer: Any, job: Job) -> Training:
        last = nn.Linear(len(layer.bias), _CLASSES, device=job.device, dtype=job.dtype)
        # Slowly, so that no unit dies: Adam's averages of its zeros would become denormal numbers.
        optimizer = torch.optim.Adam([*layer.parameters(), *last.parameters()], 1e-6, fused=True)
        labels = torch.randint(_CLASSES, (job.batch_size,), device=job.device)
        return cls(nn.Sequential(nn.ReLU(), last), optimizer, labels)

    def steps(self, layer: nn.Module, batches: Iterator[Any], count: int) -> None:
        for _, batch in islice(batches, count):
            scores = self.head(layer(batch))
            nn.functional.cross_entropy(scores, self.labels[: len(scores)]).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


def time_steps(
    job: Job, loops: Mapping[str, tuple[nn.Module, Training, Contender]], repeats: int
) -> dict[str, float]:
    """Each loop's seconds a step, once its first layer has been checked."""
    budget = min(_SECONDS, _SECONDS_A_MILLION * math.prod(job.matrix.shape) / 1e6)
    runs: dict[str, Callable[[], object]] = {}
    counts = {}
    for name, (layer, training, contender) in loops.items():
        batches = _whole_batches(job, contender)
        _check(name, job, layer, *next(batches))
        steps = partial(training.steps, layer, batches)
        steps(1)
        start = time.perf_counter()
        steps(1)
        float(training.labels[0])  # a GPU has then finished
        counts[name] = max(1, int(budget / (time.perf_counter() - start)))
        runs[name] = partial(steps, counts[name])
    return {name: total / counts[name] for name, total in race(runs, repeats, job.device).items()}


def _whole_batches(job: Job, contender: Contender) -> Iterator[tuple[Any, Any]]:
    """Epoch after epoch, each without its short last batch."""
    while True:
        yield from islice(contender(), max(1, job.matrix.shape[0] // job.batch_size))


def _check(name: str, job: Job, layer: Any, rows: Any, batch: Any) -> None:
    """The first few outputs, and their weights' gradient, against scipy's in float64."""
    numbers = torch.as_tensor(rows).cpu().numpy()
    x = job.matrix[numbers].astype(np.float64)
    if job.normalised:
        x.data = np.log1p(x.data * np.repeat(job.factors[numbers], np.diff(x.indptr)))
    out = layer(batch)
    factors = torch.randn_like(out)
    out.backward(factors)
    weights = (layer.weight, layer.weight.grad)
    by_output = (*(w.T if isinstance(layer, _Bag) else w for w in weights), layer.bias[:, None])
    weight, gradient, bias, got, factor = (
        array.detach()[:_CHECKED_OUTPUTS].cpu().double().numpy().T
        for array in (*by_output, out.T, factors.T)
    )
    layer.zero_grad()
    tolerance = max(1e-4, 16 * torch.finfo(job.dtype).eps)
    for made, right in ((got, x @ weight + bias), (gradient, x.T @ factor)):
        largest = np.abs(np.nan_to_num(right, posinf=0, neginf=0)).max()
        require(np.allclose(made, right, 0, tolerance * largest, True), f"{name} made a wrong step")


class _Bag(nn.Module):
    """`nn.EmbeddingBag` as a first layer, with a dense gradient, which fused Adam needs."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = nn.Parameter(linear.weight.detach().T.contiguous())
        self.bias = nn.Parameter(linear.bias.detach().clone())

    def forward(self, batch: Tensor) -> Tensor:
        return self.bias + nn.functional.embedding_bag(
            batch.col_indices(), self.weight, batch.crow_indices(), mode="sum",
            per_sample_weights=batch.values(), include_last_offset=True,
        )  # fmt: skip
