"""The loader's uploads, on the simulated GPU: which stream and thread they use, and that each of
its three guards is needed."""

import threading
from concurrent.futures import wait
from itertools import cycle, product
from unittest import mock

import numpy as np
import pytest
import torch

import sparseloader as sl
from sparseloader.loader import batches
from sparseloader.prefetch import Ahead
from sparseloader.store.matrix import Matrix
from tests.cuda.simulated_gpu import StreamFault, measure, simulated_gpu
from tests.matrices import counts

pytestmark = pytest.mark.emulated

X = counts(96, 64)
EXPECTED = np.log1p(10 * X.toarray() / X.toarray().sum(1, keepdims=True).clip(1))
TIERS = {
    "plain": {"device": "cuda"},
    "packed": {"device": "cuda", "packed": True},
    "host": {"device": "cpu"},
    "host, packed": {"device": "cpu", "packed": True},
    "disk": {"mmap": True},
}
OUTPUTS = {"dense": {}, "csr": {"output": "csr"}, "ranked": {"output": "ranked", "max_length": 64}}
#: Every output of rows that stay where they are and of rows that are sent, and every tier.
PATHS = [(tier, "dense") for tier in TIERS] + list(product(["plain", "host"], ["csr", "ranked"]))


@pytest.fixture(autouse=True)
def _windows_of_4_batches(monkeypatch):
    monkeypatch.setattr(batches, "_WINDOW_BATCHES", 4)


@pytest.fixture(params=["fetch keeps up", "fetch is late"])
def either_pace(request, monkeypatch):
    """When a window is sent depends on whether it has been fetched, so both are tried."""
    is_ready = Ahead.is_ready.fget

    def is_ready_at_this_pace(ahead):
        wait(ahead._pending)
        return request.param == "fetch keeps up" and is_ready(ahead)

    monkeypatch.setattr(Ahead, "is_ready", property(is_ready_at_this_pace))


@pytest.fixture(scope="module")
def make_loader(tmp_path_factory):
    source = sl.load(X, obs={"y": np.arange(len(EXPECTED))}, device="cpu")
    folder = sl.convert(source, tmp_path_factory.mktemp("streams") / "store")

    def make(tier, output="dense"):
        view = sl.load(folder, **TIERS[tier]).normalize_total(10).log1p()
        return sl.SparseLoader(view, 8, shuffle=True, obs=["y"], device="cuda", **OUTPUTS[output])

    return make


def densified(batch):
    """A copy of the batch, made on the current stream."""
    x = batch["X"]
    if isinstance(x, tuple):
        x = torch.zeros_like(x.values).scatter_add_(1, x.columns, x.values)
    return batch["index"].clone(), batch["y"].clone(), x.to_dense().clone()


def check_epoch(copies):
    torch.cuda.synchronize()
    rows, labels, x = (torch.cat(parts).cpu().numpy() for parts in zip(*copies, strict=True))
    assert sorted(rows) == list(range(len(EXPECTED)))
    np.testing.assert_array_equal(labels, rows)
    np.testing.assert_allclose(x, EXPECTED[rows], rtol=1e-5)


def second_epoch(loader):
    list(loader)
    with measure() as cost:
        list(loader)
    return cost


@pytest.mark.parametrize(("tier", "output"), PATHS)
def test_only_the_training_thread_calls_cuda(make_loader, either_pace, tier, output):
    with simulated_gpu():
        loader = make_loader(tier, output)
        with measure() as cost:
            check_epoch([densified(batch) for batch in loader])
    assert {call.thread for call in cost.calls} == {threading.current_thread()}


@pytest.mark.parametrize(("tier", "output"), PATHS)
def test_uploads_are_on_a_side_stream(make_loader, tier, output):
    with simulated_gpu():
        cost, training = second_epoch(make_loader(tier, output)), torch.cuda.current_stream()
    assert {call.stream for call in cost.of("launch")} == {training}
    assert cost.of("upload")
    assert [call.n_bytes for call in cost.of("upload") if call.stream is training] == []


@pytest.mark.parametrize(("tier", "output"), PATHS)
def test_a_second_epoch_pins_nothing(make_loader, tier, output):
    with simulated_gpu():
        assert second_epoch(make_loader(tier, output)).count("pin") == 0


@pytest.mark.parametrize("tier", ["plain", "host", "disk"])
def test_a_capture_between_two_batches_is_not_disturbed(make_loader, monkeypatch, tier):
    """The fetch thread is held back, so that all its work on a window falls inside the capture."""
    capturing, fetched, fetch = threading.Event(), threading.Event(), batches.Batches.fetch

    def fetch_during_the_capture(*arguments):
        if threading.current_thread() is threading.main_thread():
            return fetch(*arguments)
        capturing.wait(60)
        try:
            return fetch(*arguments)
        finally:
            fetched.set()

    monkeypatch.setattr(batches.Batches, "fetch", fetch_during_the_capture)
    with simulated_gpu():
        epoch = iter(make_loader(tier))
        first = densified(next(epoch))
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            capturing.set()
            assert fetched.wait(60)
        check_epoch([first, *map(densified, epoch)])


@pytest.mark.parametrize("period", [1, 3])
@pytest.mark.parametrize(("tier", "output"), PATHS)
def test_alternating_streams_stage_each_row_once(
    make_loader, either_pace, monkeypatch, tier, output, period
):
    fetched, fetch = [], Matrix.fetch

    def counted(matrix, rows, *arguments):
        fetched.append(len(rows))
        return fetch(matrix, rows, *arguments)

    with simulated_gpu():
        loader = make_loader(tier, output)
        steady = second_epoch(loader)
        torch.cuda.synchronize()
        monkeypatch.setattr(Matrix, "fetch", counted)
        turns = cycle([torch.cuda.Stream()] * period + [torch.cuda.Stream()] * period)
        epoch, copies = iter(loader), []
        with measure() as cost:
            for _ in range(len(loader)):
                with torch.cuda.stream(next(turns)):
                    copies.append(densified(next(epoch)))
        check_epoch(copies)
    assert sum(fetched) == len(EXPECTED)
    assert cost.bytes("upload") <= 1.25 * steady.bytes("upload")
    assert cost.count("wait") == 0


@pytest.mark.parametrize("tier", ["plain", "host", "disk"])
def test_an_epoch_that_is_left_early_spoils_nothing(make_loader, either_pace, tier):
    with simulated_gpu():
        loader = make_loader(tier)
        for n_batches in (1, 2, 5):
            list(zip(range(n_batches), loader, strict=False))
        check_epoch([densified(batch) for batch in loader])


@pytest.mark.parametrize("tier", ["plain", "host"])
@pytest.mark.parametrize(
    ("owner", "guard", "fault"),
    [
        ("cuda.Stream", "wait_event", "no event or wait after the upload"),
        ("Tensor", "record_stream", "no record_stream"),
        ("cuda.Event", "synchronize", "pinned memory was overwritten"),
    ],
)
def test_each_guard_is_needed(make_loader, either_pace, tier, owner, guard, fault):
    with pytest.raises(StreamFault, match=fault), simulated_gpu():  # noqa: PT012
        loader = make_loader(tier)
        with mock.patch(f"torch.{owner}.{guard}"):
            list(loader)


@pytest.mark.parametrize(("n_columns", "batch_size"), [(64, 10**9), (2**28, 8)])
def test_a_small_store_pins_little_however_wide_it_or_its_batch_is(n_columns, batch_size):
    x = X.copy()
    x.resize(96, n_columns)
    with simulated_gpu():
        loader = sl.SparseLoader(sl.load(x, device="cpu"), batch_size, output="csr", device="cuda")
        assert sum(len(batch["X"].values()) for batch in loader) == X.nnz
        (transfer,) = loader._batches._idle_transfers
        assert 0 < max(len(buffer._memory) for buffer in transfer._buffers) <= 1 << 15
