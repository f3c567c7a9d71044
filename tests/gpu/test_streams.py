"""Streams, devices, waits and graphs: on a real GPU, or on the simulation."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import sparseloader as sl
from sparseloader.loader import batches as batch_path
from tests.matrices import counts

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype"),
]

X = counts(300, 101)
DENSE = X.toarray()
LOGGED = np.log1p(10 * DENSE / DENSE.sum(1, keepdims=True).clip(1))
TIERS = {
    "plain": {"device": "cuda"},
    "packed": {"device": "cuda", "packed": True},
    "host": {"device": "cpu"},
}


def keep_busy():
    """Hold up the current stream, so that work wrongly put on another one overtakes it."""
    torch.cuda._sleep(200_000_000)


@contextmanager
def no_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_epoch(batches, expected=DENSE):
    rows = torch.cat([batch["index"] for batch in batches]).cpu().numpy()
    assert sorted(rows) == list(range(len(expected)))
    x = torch.cat([batch["X"].to_dense() for batch in batches])
    np.testing.assert_allclose(x.cpu(), expected[rows], rtol=1e-5)


def test_a_gather_joins_the_current_stream():
    store = sl.load(X, device="cuda")
    rows, later = torch.zeros(4, dtype=torch.int64, device="cuda"), torch.arange(4, 8).cuda()
    out = store[rows]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        rows.copy_(later)
        store.gather(rows, out=out, check=False)
        np.testing.assert_array_equal(out.cpu(), DENSE[4:8])


def test_a_loader_follows_a_change_of_stream():
    loader = sl.SparseLoader(sl.load(X, device="cuda"), 100, shuffle=True)
    list(loader)
    torch.cuda.synchronize()
    iterator, copies = iter(loader), []
    for number in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            if number == 0:
                keep_busy()
            copies.append({key: value.clone() for key, value in next(iterator).items()})
    torch.cuda.synchronize()
    check_epoch(copies)


@pytest.mark.parametrize("tier", TIERS)
def test_uploads_run_ahead_of_a_busy_gpu_and_spoil_nothing(monkeypatch, tier):
    """The host goes through many windows, and their memory, before the first batch is made."""
    monkeypatch.setattr(batch_path, "_WINDOW_BATCHES", 2)
    loader = sl.SparseLoader(sl.load(X, **TIERS[tier]), 16, shuffle=True, device="cuda")
    list(loader)
    keep_busy()
    check_epoch(list(loader))


@pytest.mark.parametrize("tier", TIERS)
def test_a_graph_can_be_captured_between_any_two_batches(monkeypatch, tier):
    monkeypatch.setattr(batch_path, "_WINDOW_BATCHES", 2)
    loader = sl.SparseLoader(sl.load(X, **TIERS[tier]), 32, shuffle=True, device="cuda")
    count, batches = torch.zeros(1, device="cuda").add_(0), []
    for batch in loader:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            count.add_(1)
        graph.replay()
        batches.append(batch)
    assert count.item() == len(loader)
    check_epoch(batches)


def test_pinned_rows_may_be_reused_at_once():
    store, rows = sl.load(X, device="cuda"), torch.arange(4, 8).pin_memory()
    store[rows]
    keep_busy()
    out = store[rows]
    rows.zero_()
    np.testing.assert_array_equal(out.cpu(), DENSE[4:8])


def test_a_new_thread_can_gather():
    store = sl.load(X, device="cuda")
    rows = torch.arange(4, 8, device="cuda")
    out = torch.zeros_like(store[rows])
    with ThreadPoolExecutor(1) as thread:
        thread.submit(store.gather, rows, out=out, check=False).result()
    np.testing.assert_array_equal(out.cpu(), DENSE[4:8])


def test_a_second_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    first, second = sl.load(X, device="cuda:0"), sl.load(X, device="cuda:1")
    for store, options in [(second, {}), (first, {}), (first, {"device": "cuda:1"})]:
        batches = list(sl.SparseLoader(store, 64, shuffle=True, **options))
        assert batches[0]["X"].device == torch.device(options.get("device", store.device))
        assert torch.cuda.current_device() == 0
        check_epoch(batches)
    np.testing.assert_array_equal(second.take([5, 2])[:].cpu(), DENSE[[5, 2]])


@pytest.mark.parametrize("output", ["dense", "csr", "ranked"])
@pytest.mark.parametrize("tier", TIERS)
def test_an_epoch_never_waits(tier, output):
    view = sl.load(X, obs={"y": np.arange(300)}, **TIERS[tier]).normalize_total(10).log1p()
    options = {"output": output, "max_length": 5 if output == "ranked" else None}
    loader = sl.SparseLoader(view, 64, shuffle=True, obs=["y"], device="cuda", **options)
    list(loader)
    with no_waits():
        batches = list(loader)
    assert all(torch.equal(batch["y"], batch["index"]) for batch in batches)
    if output != "ranked":
        check_epoch(batches, LOGGED)


def test_only_checking_rows_that_are_on_the_gpu_waits():
    store, rows = sl.load(X, device="cuda"), torch.arange(4, 8, device="cuda")
    store[0]
    with no_waits():
        outs = [store[[4, 5, 6, 7]], store[4:8], store.gather(rows, check=False)]
        with pytest.raises(RuntimeError, match="synchronizing"):
            store[rows]
    for out in outs:
        np.testing.assert_array_equal(out.cpu(), DENSE[4:8])


def test_a_gather_can_be_captured_in_a_graph():
    view = sl.load(X, device="cuda").normalize_total(10).log1p()
    rows = torch.zeros(4, dtype=torch.int64, device="cuda")
    out = view[rows]  # compiles the kernel, which a capture couldn't
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        view.gather(rows, out=out, check=False)
    for chosen in ([4, 2, 299, -1], [9, 9, 0, 1]):
        rows.copy_(torch.tensor(chosen))
        graph.replay()
        np.testing.assert_allclose(out.cpu(), LOGGED[chosen], rtol=1e-5)


def test_cupy_takes_and_gives_a_matrix():
    exported = sl.load(X, device="cuda").to_cupy()
    np.testing.assert_array_equal(exported.toarray().get(), DENSE)
    np.testing.assert_array_equal(sl.load(exported)[:].cpu(), DENSE)
