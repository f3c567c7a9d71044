"""Short training loops: the loader matters for a small model, and fades behind a large one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice, pairwise, repeat

import torch
from torch import nn

from ..contenders import Contender, Job, scipy_baselines, sparseloader
from ..report import Comparison
from ..timing import race
from ..workloads import Settings

#: Each model's hidden layers.
MODELS = {"linear": (), "one layer of 128": (128,), "two layers of 1024": (1024, 1024)}
FLOOR = "floor: one batch, reused"
_CLASSES = 16
#: The multiply-adds in the forward passes of one timed run, which decides its number of steps.
_WORK = {"cpu": 4e10, "cuda": 4e13}


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in settings.workloads("atlas"):
        matrix, batch_size = workload.matrix(), max(settings.batch_sizes_of(workload))
        job = Job(
            matrix, batch_size, settings.device, settings.dtype, bool((matrix.data >= 0).all())
        )
        baselines = scipy_baselines(job)
        contenders = {"sparseloader": sparseloader(job), **baselines}
        for name, contender in contenders.items():
            job.check(name, contender)
        first = next(iter(contenders["sparseloader"]()))
        contenders[FLOOR] = lambda first=first: repeat(first)  # type: ignore[misc]
        size = len(first[1])
        for name, hidden in MODELS.items():
            widths = (matrix.shape[1], *hidden, _CLASSES)
            work = size * sum(a * b for a, b in pairwise(widths))
            steps = int(
                max(1, min(matrix.shape[0] // size, _WORK.get(job.device.type, 4e11) // work))
            )
            runs = {
                label: _training(job, widths, contender, steps)
                for label, contender in contenders.items()
            }
            case = {"workload": workload.name, "batch": size, "model": name, "steps": steps}
            yield Comparison(
                case,
                race(runs, settings.repeats, job.device),
                tuple(baselines),
                FLOOR,
                steps * size,
            )


def _training(
    job: Job, widths: tuple[int, ...], contender: Contender, steps: int
) -> Callable[[], None]:
    torch.manual_seed(0)
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    model = nn.Sequential(*layers[:-1]).to(job.device, job.dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    labels = torch.randint(_CLASSES, (job.batch_size,), device=job.device)

    def run() -> None:
        for _, batch in islice(contender(), steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), labels[: len(batch)]).backward()
            optimizer.step()

    return run
