"""What a training step through `SparseLinear` asks of a GPU, beside the loader's own work."""

import numpy as np
import pytest
import torch

import sparseloader as sl
from tests.cuda.simulated_gpu import measure, simulated_gpu
from tests.matrices import counts

pytestmark = pytest.mark.emulated

BATCHES = 6
X = counts(8 * BATCHES, 96)
VIEWS = {
    "logged": lambda store: store.normalize_total(1e4).log1p(),
    "centred": lambda store: store.normalize_total(1e4).log1p().scale(max_value=10),
    "thinned": lambda store: store.thin(0.5).normalize_total(1e4).log1p(),
    "some columns": lambda store: store.select_columns(np.arange(90), copy=False).log1p(),
}


@pytest.mark.parametrize(
    ("view", "load", "options", "launches", "operations"),
    [
        ("logged", {}, {"route": "sparse"}, 3, 5),
        ("logged", {}, {"route": "dense"}, 1, 5),
        ("logged", {"packed": True}, {"route": "sparse", "dropout": 0.1}, 3, 8),
        ("logged", {}, {"sparse": True}, 1, 8),
        ("centred", {"device": "cpu"}, {"route": "sparse"}, 3, 16),
        ("thinned", {}, {"route": "sparse"}, 3, 5),
        ("some columns", {}, {"route": "dense"}, 1, 4),
    ],
)
def test_a_step(view, load, options, launches, operations):
    with simulated_gpu():
        data = VIEWS[view](sl.load(X, **{"device": "cuda"} | load))
        loader = sl.SparseLoader(data, 8, shuffle=True, output="store", device="cuda")
        layer = sl.nn.SparseLinear(data.shape[1], 16, device="cuda", **options)
        gradient = torch.ones(8, 16, device="cuda")
        with measure() as loading:
            batches = [batch["X"] for batch in loader]
        with measure() as cost:
            for batch in batches:
                layer(batch).backward(gradient)
    for part in (loading, cost):
        assert [call.name for kind in ("wait", "download") for call in part.of(kind)] == []
    assert cost.count("launch") == launches * BATCHES
    assert cost.count("operation") <= operations * BATCHES, [c.name for c in cost.of("operation")]


def test_a_step_on_taken_rows_makes_no_wait():
    with simulated_gpu():
        view = VIEWS["centred"](sl.load(X, device="cuda"))
        layer = sl.nn.SparseLinear(X.shape[1], 16, device="cuda")
        layer(view.take([0, 1]))
        with measure() as cost:
            layer(view.take([5, 3, 9])).sum().backward()
    assert cost.count("launch")
    assert [call.name for call in cost.of("wait")] == []
