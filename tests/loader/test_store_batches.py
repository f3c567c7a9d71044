"""``output="store"``, against the dense batches of the same loader."""

import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import sparseloader as sl
from sparseloader.loader.outputs import stores
from sparseloader.store import window
from tests.matrices import counts

OBS = {"kind": np.arange(60) % 7}
VAR = pd.DataFrame(index=[f"gene {j}" for j in range(37)])
LAYOUTS = {
    "plain": lambda path, device: sl.load(path, device=device),
    "packed": lambda path, device: sl.load(path, device=device, packed=True),
    "disk": lambda path, device: sl.load(path, mmap=True),
    "thinned": lambda path, device: sl.load(path, device=device).thin(0.5),
    "mapped": lambda path, device: sl.load(path, mmap=True, columns=np.arange(36, 2, -2)),
    "joined": lambda path, device: sl.concat(
        [sl.load(path, device=device), sl.load(path, device=device, packed=True)]
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    store = sl.load(counts(), obs=OBS, var=VAR, device="cpu")
    return sl.convert(store, tmp_path_factory.mktemp("stores") / "store")


def scaled(store):
    return store.normalize_total(20).log1p().scale(max_value=2)


def both(view, batch_size=8, **options):
    keys = {"X": view, "dense": view}
    return sl.SparseLoader(keys, batch_size, shuffle=True, output={"X": "store"}, **options)


def assert_same_rows(batches):
    """All batches are held at once, so one that shared another's memory would be found out."""
    assert batches
    for batch in batches:
        store, dense = batch["X"], batch["dense"].flatten(0, -2)
        assert (store.shape, store.device) == (dense.shape, dense.device)
        for route in ("sparse", "dense"):
            layer = sl.nn.SparseLinear(store.shape[1], 3, device=store.device, route=route)
            assert_close(layer(store).cpu(), layer(dense).cpu())
        assert_close(store[:].cpu(), dense.cpu())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(folder, device, layout, monkeypatch):
    for name in ("CPU_PIECE_NNZ", "DEVICE_PIECE_NNZ"):
        monkeypatch.setattr(window, name, 200)
    store = LAYOUTS[layout](folder, device)
    assert_same_rows(list(both(scaled(store), device=device)))
    batches = list(both(store, device=device))
    assert_same_rows(batches)
    for batch in batches:
        assert batch["X"].nnz == len(batch["X"].data) == int(batch["dense"].count_nonzero())
        assert_close(batch["X"].to("cpu")[:], batch["dense"].cpu())


@pytest.mark.parametrize("view", [scaled, lambda store: store.log1p()], ids=["centred", "logged"])
def test_units_follow_one_another_and_an_empty_place_is_zeros(folder, device, view):
    sets = sl.Sets(["kind"], 4, short="pad")
    batches = list(both(view(sl.load(folder, device=device)), 2, sampler=sets))
    assert {bool(batch["mask"].all()) for batch in batches} == {True, False}
    assert_same_rows(batches)


def test_a_batch_is_a_whole_store(folder):
    view = sl.load(folder, device="cpu").normalize_total(20).log1p()
    first, second, *_ = (batch["X"] for batch in sl.SparseLoader(view, 8, output="store"))
    first.obs["mine"] = 1
    assert (first.obs.shape, second.obs.shape) == ((8, 1), (8, 0))
    assert first.var.index.equals(VAR.index)
    assert "NormalizeTotal > Log1p" in repr(first)
    assert_close(second.select_columns(["gene 5"])[:], view[8:16][:, [5]])
    assert_close(second @ torch.ones(37), view[8:16].sum(1))
    torch.save(second, file := io.BytesIO())
    for twin in (
        pickle.loads(pickle.dumps(second)),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert torch.equal(twin[:], view[8:16])


def test_dtype_rounds_nothing():
    store = sl.load(np.array([[1001, 0], [0, 70_000]]), device="cpu")

    def first(view, dtype):
        return next(iter(sl.SparseLoader(view, 2, output="store", dtype=dtype)))["X"]

    for dtype in (torch.float16, torch.bfloat16):
        assert first(store, dtype)[:].tolist() == [[1001, 0], [0, 70_000]]
    assert first(store.log1p(), torch.float64).to_scipy()[0, 0] == pytest.approx(
        np.log(1002), 1e-14
    )
    with pytest.raises(ValueError, match="dtype must be"):
        first(store, torch.bool)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers(folder):
    loader = both(scaled(sl.load(folder, device="cpu")))
    batches = list(DataLoader(loader, None, num_workers=2, multiprocessing_context="fork"))
    assert sorted(torch.cat([batch["index"] for batch in batches]).tolist()) == list(range(60))
    assert_same_rows(batches)
    assert batches[0]["X"].var is batches[2]["X"].var  # it was read once
    assert batches[0]["X"].var.index.equals(VAR.index)


def test_a_worker_sends_little_and_moves_nothing_that_kernels_read(monkeypatch):
    view = scaled(sl.load(counts(8, 5000), var={"length": np.arange(5000)}, device="cpu"))
    batch = next(iter(sl.SparseLoader(view, 4, output="store")))["X"]
    monkeypatch.setattr(stores, "get_worker_info", lambda: "a worker")
    message = ForkingPickler.dumps(batch)
    assert torch.equal(pickle.loads(message)[:], view[:4])
    assert len(message) < 5000
    assert not any(vector.is_shared() for vector in view._matrix.form.vectors.values())


@pytest.mark.gpu
def test_pinning_and_moving_make_no_wait(folder):
    from torch.utils.data._utils.pin_memory import pin_memory

    batch = next(iter(both(scaled(sl.load(folder, device="cpu")), device="cpu")))
    layer = sl.nn.SparseLinear(37, 3, device="cuda")
    pinned = pin_memory(batch)["X"]
    assert pinned._matrix.layout.csr.data.is_pinned()
    torch.cuda.set_sync_debug_mode("error")
    try:
        outs = [layer(store.to("cuda", non_blocking=True)) for store in (pinned, batch["X"])]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for out in outs:
        assert_close(out.cpu(), layer(batch["dense"].cuda()).cpu())
