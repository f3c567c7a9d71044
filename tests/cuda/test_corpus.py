"""What a corpus asks of a GPU doesn't depend on how many parts it has, and is never a wait."""

from collections import Counter, deque

import pytest

import sparseloader as sl
from tests.cuda.simulated_gpu import measure, simulated_gpu
from tests.io.test_concat import MIXES, assert_same_batches, store_of, study

pytestmark = pytest.mark.emulated

OUTPUTS = {"dense": lambda n: "dense", "tokens": lambda n: sl.Tokens(16, range(n))}


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("mix", MIXES)
def test_an_epoch_costs_the_same_for_any_number_of_parts(mix, output, tmp_path):
    def cost_of(copies):
        stores = [
            store_of(study(n, 24 // copies, high=300), "cuda", tier, tmp_path / f"{copies}-{n}")
            for n, tier in enumerate(MIXES[mix])
        ]
        atlas = sl.concat(stores * copies, join="inner")
        view, made = atlas.normalize_total(100).log1p(), OUTPUTS[output](atlas.shape[1])
        loader = sl.SparseLoader(view, 48, shuffle=True, device="cuda", output=made)
        with measure() as first:
            deque(loader, 0)
        with measure() as cost:
            deque(loader, 0)
        assert first.count("wait") <= 1  # as for any store, when the view's vectors are first used
        assert not first.of("download") + cost.of("wait")
        copy = atlas.materialize().normalize_total(100).log1p()
        assert_same_batches(view, copy, "cuda", output=made)
        return Counter({kind: cost.count(kind) for kind in ("launch", "operation", "upload")})

    with simulated_gpu():
        few, many = cost_of(1), cost_of(6)
    assert many == few
    launches, operations = {"dense": (1, 2), "tokens": (4, 7)}[output]  # the epoch is one window
    assert 0 < few["launch"] <= launches
    assert few["operation"] <= operations
