import pytest
import torch

import sparseloader as sl
from scripts import demo
from sparseloader.bench.contenders import Job, sparseloader
from sparseloader.bench.suites import crossover, training
from sparseloader.bench.synthetic import labelled_counts
from sparseloader.bench.workloads import Settings
from tests.matrices import counts

CPU = torch.device("cpu")


def test_the_crossover_times_each_route():
    first = next(crossover.run(Settings(CPU, repeats=1, scale=0.01)))
    assert list(first.seconds) == ["auto", "sparse", "dense"]
    assert first.baselines == ("sparse", "dense")


@pytest.mark.parametrize("fault", ["result", "gradient"])
def test_a_wrong_layer_is_not_timed(fault):
    job, layer = Job(counts(), 16, CPU, normalised=True), sl.nn.SparseLinear(37, 8)
    if fault == "result":
        layer.register_forward_hook(lambda _, __, out: out + 0.01)
    else:
        layer.weight.register_hook(lambda gradient: gradient * 1.01)
    loop = (layer, training.Training.of(layer, job), sparseloader(job, output="store"))
    with pytest.raises(RuntimeError, match="wrong step"):
        training.time_steps(job, {"ours": loop}, 1)


def test_the_demo_learns_through_the_layer(monkeypatch):
    monkeypatch.setattr(demo, "STEPS", 30)
    matrix, labels = labelled_counts(640, 500, 40, n_labels=4)
    view = sl.load(matrix, obs={"y": labels}, device="cpu").normalize_total(1e4).log1p()
    rows = view.row_ids
    model = demo.train(view, "y", rows[128:])
    assert isinstance(model[0], sl.nn.SparseLinear)
    assert demo.accuracy(model, view, "y", rows[:128]) > 0.9
