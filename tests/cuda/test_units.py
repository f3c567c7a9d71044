"""What sets with controls ask of a GPU, beside plain batches of as many rows."""

from collections import deque

import pytest
import torch

import sparseloader as sl
from sparseloader.loader import batches
from tests.cuda.simulated_gpu import measure, simulated_gpu
from tests.loader.screens import CONTROL, X, samplers, screen, units_of

pytestmark = pytest.mark.emulated


@pytest.fixture(autouse=True)
def _windows_of_4_batches(monkeypatch):
    monkeypatch.setattr(batches, "_WINDOW_BATCHES", 4)


def second_epoch(loader):
    deque(loader, 0)
    with measure() as cost:
        deque(loader, 0)
    return cost


@pytest.mark.parametrize("tier", ["cuda", "cpu"])
@pytest.mark.parametrize(("short", "more"), [("repeat", 1), ("pad", 4)])
def test_an_epoch_never_waits_and_costs_no_operation_a_batch(tier, short, more):
    sets = sl.Sets("pert", 4, short=short, control=CONTROL)
    options = {"shuffle": True, "obs": "pert", "device": "cuda"}
    with simulated_gpu():
        store, training = screen(tier), torch.cuda.current_stream()
        loader = sl.SparseLoader(store, 4, sampler=sets, **options)
        plain = sl.SparseLoader(store, 32, rows=torch.arange(32 * len(loader)) % 150, **options)
        ours, theirs = second_epoch(loader), second_epoch(plain)
    n_windows = len(list(loader._batches.cut(range(len(loader)))))
    assert ours.count("launch") == theirs.count("launch") == n_windows < len(loader)
    assert ours.count("operation") <= theirs.count("operation") + more * n_windows
    assert ours.count("wait") == ours.count("download") == ours.count("pin") == 0
    assert all(call.stream is not training for call in ours.of("upload"))


def test_rows_and_controls_stay_together_while_the_stream_changes():
    def make(device):
        return sl.SparseLoader(screen(device), 4, sampler=samplers()["sets"], obs="number")

    with simulated_gpu():
        loader, streams, made = make("cuda"), [torch.cuda.Stream(), torch.cuda.Stream()], []
        upcoming = iter(loader)
        for step in range(len(loader)):
            with torch.cuda.stream(streams[step // 3 % 2]):
                made.append(batch := next(upcoming))
                for part in (batch, batch["control"]):
                    rows = part["number"].cpu().numpy()
                    assert (
                        part["X"].tolist() == (X.toarray()[rows] * (rows >= 0)[..., None]).tolist()
                    )
        torch.cuda.synchronize()
        assert units_of(made) == units_of(make("cpu"))
