"""The package on a simulated GPU: no tensor on the wrong device, no operation that uint16 lacks
there, and no wait in an epoch."""

import numpy as np
import pytest
import torch

import sparseloader as sl
from tests.cuda.simulated_gpu import simulated_gpu
from tests.gpu import test_streams as on_gpu
from tests.matrices import counts

pytestmark = pytest.mark.emulated

X = counts(40, 300, density=0.02, high=999)  # uint16 values, and sparse enough for sparse products
OBS = {"kind": ["a", "b"] * 20}


@pytest.fixture
def gpu():
    with simulated_gpu() as launches:
        yield launches


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda x: x + torch.ones(3), "one device"),
        (lambda x: x.diff() + torch.ones(2, device="cuda:1"), "one device"),
        (lambda x: torch.ones(3)[x], "one device"),
        (lambda x: x.numpy(), "numpy"),
        (lambda x: x.short().view(torch.uint16)[x], "uint16"),
        (lambda x: int(x.sum()), "synchronizing"),
        (lambda x: x[x > 0], "synchronizing"),
        (lambda x: x.repeat_interleave(x), "synchronizing"),
        (lambda x: torch.ones(3).to("cuda", non_blocking=True), "synchronizing"),
    ],
)
def test_a_planted_fault_is_caught(gpu, fault, error):
    with on_gpu.no_waits(), pytest.raises((RuntimeError, TypeError), match=error):
        fault(torch.arange(3, device="cuda"))


def first_batch(store, **options):
    loader = sl.SparseLoader(store, 8, shuffle=True, obs=["kind"], **options)
    return next(iter(loader))["X"]


USES = {
    "rows": lambda store: store[torch.tensor([3, -1], device=store.device)],
    "mask": lambda store: store[torch.arange(40, device=store.device) < 3],
    "take": lambda store: store.take([5, 2, 5])[:],
    "select_columns": lambda store: store.select_columns([7, 2, 7])[:],
    "scale": lambda store: store.normalize_total().log1p().scale(max_value=3)[:5],
    "tfidf": lambda store: store.binarize().tfidf().log1p()[:5],
    "arithmetic": lambda store: (store * np.arange(40)[:, None] / 2 + torch.ones(300))[:5],
    "materialize": lambda store: (store * 2).materialize()[:5],
    "to_scipy": lambda store: torch.tensor(store.to_scipy().toarray(), device=store.device),
    "to_torch": lambda store: store.to_torch().to_dense(),
    "there and back": lambda store: store.log1p().to("cpu").to(store.device)[:5],
    "dense": first_batch,
    "csr": lambda store: first_batch(store, output="csr").to_dense(),
    "ranked": lambda store: first_batch(store, output="ranked", max_length=4).values,
    "row_stats": lambda store: sl.ops.row_stats(store).var,
    "column_stats": lambda store: sl.ops.column_stats(store).var,
    "aggregate": lambda store: sl.ops.aggregate(store, "kind"),
    "matmul": lambda store: store @ torch.ones(300, 2, device=store.device),
    "matmul from the left": lambda store: torch.ones(2, 40, device=store.device) @ store,
    "pca": lambda store: sl.ops.pca(store, 2).transform(store).abs(),
}


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize("use", USES)
def test_the_second_gpu_gives_what_the_portable_back_end_does(monkeypatch, use, packed):
    with monkeypatch.context() as patch:
        patch.setattr(sl.kernels, "backend_for", lambda device: sl.kernels.portable)
        expected = USES[use](sl.load(X, device="cpu", obs=OBS))
    with simulated_gpu():
        actual = USES[use](sl.load(X, device="cuda:1", obs=OBS, packed=packed))
        assert actual.device == torch.device("cuda:1")
        actual = actual.cpu()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("output", ["dense", "csr", "ranked"])
@pytest.mark.parametrize("tier", on_gpu.TIERS)
def test_an_epoch_never_waits(gpu, tier, output):
    on_gpu.test_an_epoch_never_waits(tier, output)
    assert gpu


def test_only_checking_rows_that_are_on_the_gpu_waits(gpu):
    on_gpu.test_only_checking_rows_that_are_on_the_gpu_waits()


def test_a_second_device(gpu):
    on_gpu.test_a_second_device()
