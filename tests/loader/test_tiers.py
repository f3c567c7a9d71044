"""Layout and tier never change a result."""

import gc
import multiprocessing
import os
import pickle
import shutil
import threading
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import sparseloader as sl
from sparseloader.folder import rows as disk
from sparseloader.prefetch import THREAD_NAME
from sparseloader.store.matrix import Matrix
from tests.matrices import as_numpy, counts

MATRIX = counts(301, 203, high=30).tolil()
MATRIX[7, 11] = 40_000
MATRIX = MATRIX.tocsr()
DENSE = MATRIX.toarray()
TIERS = ["packed", "host", "host, packed", "disk", "disk, packed"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiers")
    notes = {
        "obs": {"kind": np.arange(301) % 3, "donor": list("abcdefg") * 43},
        "obsm": {"xy": DENSE[:, :2]},
    }
    for name in ("plain", "packed"):
        sl.convert(MATRIX, root / name, packed=name == "packed", **notes)
    return root


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr("sparseloader.loader.batches.FETCHED_NNZ", 4000)
    monkeypatch.setattr("sparseloader.store.window.CPU_PIECE_NNZ", 1500)
    monkeypatch.setattr("sparseloader.store.window.DEVICE_PIECE_NNZ", 1500)
    monkeypatch.setattr(disk, "_COPY_BYTES", 5000)


@pytest.fixture
def plain(folders, device):
    return sl.load(folders / "plain", device=device)


@pytest.fixture(params=TIERS)
def store(request, folders, device, backend, monkeypatch):
    tier = request.param
    folder = folders / ("packed" if "packed" in tier else "plain")
    if "host" in tier:  # from CPU to CPU, the loader would have no reason to fetch
        monkeypatch.setattr(
            Matrix,
            "is_fetched_for",
            lambda m, device: m.layout is made._matrix.layout or m.device != device,
        )
    made = sl.load(folder, device="cpu" if "host" in tier else device, mmap="disk" in tier)
    return made


def flat(batch):
    for value in batch.values():
        for part in value if isinstance(value, tuple) else [value]:
            yield part.to_dense()


def assert_same_batches(ours, theirs):
    ours, theirs = list(ours), list(theirs)
    assert len(ours) == len(theirs) > 0
    for mine, other in zip(ours, theirs, strict=True):
        assert list(mine) == list(other)
        torch.testing.assert_close(list(flat(mine)), list(flat(other)), rtol=1e-6, atol=1e-6)


CASES = {
    "raw": (lambda s: s, {"obs": ["kind", "donor"], "obsm": "xy"}),
    "in order": (lambda s: s, {"shuffle": False, "drop_last": True}),
    "blocks of a subset": (lambda s: s, {"block_size": 4, "rows": np.arange(290, 20, -1)}),
    "with replacement": (lambda s: s.normalize_total(), {"balance": "donor"}),
    "scaled": (lambda s: s.normalize_total(100).log1p().scale(max_value=3), {}),
    "two matrices": (lambda s: {"X": s.log1p().normalize_total(), "counts": s}, {}),
    "csr": (lambda s: s.tfidf(), {"output": "csr"}),
    "ranked": (lambda s: s, {"output": "ranked", "max_length": 9}),
}


@pytest.mark.parametrize(("view", "options"), CASES.values(), ids=CASES)
def test_batches_are_those_of_a_plain_store(store, plain, device, view, options):
    options = {"batch_size": 16, "shuffle": True, "device": device, **options}
    ours, theirs = (sl.SparseLoader(view(s), **options) for s in (store, plain))
    for _ in range(2):
        assert_same_batches(ours, theirs)


def test_a_state_resumes_on_another_tier(store, plain, device):
    theirs, ours = (sl.SparseLoader(s, 16, shuffle=True, device=device) for s in (plain, store))
    batches = iter(theirs)
    for _ in range(5):
        next(batches)
    ours.load_state_dict(theirs.state_dict())
    assert_same_batches(ours, batches)


def test_the_store_itself(store, device):
    assert (store.shape, store.nnz) == (MATRIX.shape, MATRIX.nnz)
    for rows in (7, [], [300, 7, -1, 7, 1], slice(None), np.array([[1, 2], [3, 4]])):
        np.testing.assert_array_equal(as_numpy(store[rows]), DENSE[rows])
    unchecked = as_numpy((store + 1).gather([999, 2, -999, 7, 301], check=False))
    np.testing.assert_array_equal(
        unchecked, (DENSE[[0, 2, 0, 7, 0]] + 1) * [[0], [1], [0], [1], [0]]
    )
    with pytest.raises(IndexError):
        store[301]
    with pytest.raises(ValueError, match="float16"):
        (store * 2).gather(0, dtype=torch.float16)
    twins = (store.materialize(), store.to(device), pickle.loads(pickle.dumps(store)))
    for twin in twins:
        assert (twin.to_scipy() != MATRIX).nnz == 0
    np.testing.assert_array_equal(as_numpy(store.take([9, 7, 9])[:]), DENSE[[9, 7, 9]])
    np.testing.assert_array_equal(as_numpy(store.select_columns([11, 2])[:]), DENSE[:, [11, 2]])


def test_operations(store):
    logged, expected = store.log1p(), np.log1p(DENSE.astype(np.float64))
    weight = torch.linspace(-1, 1, 203 * 3, device=store.device).view(203, 3)
    np.testing.assert_allclose(as_numpy(logged @ weight), expected @ as_numpy(weight), atol=1e-4)
    np.testing.assert_allclose(as_numpy(sl.ops.column_stats(logged).var), expected.var(0, ddof=1))
    groups = [DENSE[kind::3].sum(0) for kind in range(3)]
    np.testing.assert_allclose(as_numpy(sl.ops.aggregate(store, "kind")), groups)
    variances = np.linalg.eigvalsh(np.cov(expected.T))[:-4:-1]
    np.testing.assert_allclose(
        as_numpy(sl.ops.pca(logged, 3).explained_variance), variances, rtol=1e-4
    )


def fetch_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith(THREAD_NAME)]


def test_an_abandoned_pass_leaves_no_thread_or_window(folders, monkeypatch):
    windows, fetch = [], Matrix.fetch

    def watched(*arguments):
        fetched = fetch(*arguments)
        windows.append((weakref.ref(fetched.layout), threading.current_thread().name))
        return fetched

    monkeypatch.setattr(Matrix, "fetch", watched)
    loader = sl.SparseLoader(sl.load(folders / "plain", mmap=True), 16)
    gc.disable()
    try:
        batches = iter(loader)
        assert not fetch_threads()
        for _ in range(8):
            next(batches)
        assert len(fetch_threads()) == 1
        del batches
        assert not fetch_threads()
        assert all(window() is None for window, _ in windows)
        assert {name.startswith(THREAD_NAME) for _, name in windows[1:]} == {True}
    finally:
        gc.enable()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_fork_cannot_go_on_with_its_parents_iteration(folders):
    loader = sl.SparseLoader(sl.load(folders / "plain", mmap=True, device="cpu"), 16)
    batches = iter(loader)
    next(batches)

    def in_child():
        with pytest.raises(RuntimeError, match="Begin a new one"):
            list(batches)
        assert np.array_equal(np.concatenate([batch["X"] for batch in loader]), DENSE)

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert len(list(batches)) == len(loader) - 1


@pytest.fixture
def spare(folders, tmp_path):
    return lambda name: shutil.copytree(folders / name, tmp_path / name)


def overwrite(path, at, value):
    array = np.load(path, mmap_mode="r+")
    array[at] = value
    array.flush()


START = int(MATRIX.indptr[250])
DAMAGE = {
    "a column out of range": ("plain", "indices", int(MATRIX.indptr[251]) - 1, 203),
    "columns out of order": ("plain", "indices", slice(START, START + 2), [9, 8]),
    "a stored zero": ("plain", "data", START, 0),
}


@pytest.mark.parametrize(("layout", "array", "at", "value"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_row_is_an_error_when_it_is_read(spare, layout, array, at, value):
    folder = spare(layout)
    overwrite(folder / f"{array}.npy", at, value)
    store, seen = sl.load(folder, mmap=True), []
    with pytest.raises(sl.FormatError, match=rf"{folder.name}.*row 250"):
        seen.extend(sl.SparseLoader(store, 16))
    assert len(seen) >= 6
    np.testing.assert_array_equal(
        as_numpy(torch.cat([b["X"] for b in seen])), DENSE[: 16 * len(seen)]
    )
    assert not fetch_threads()
    for read in (lambda: store[250], store.materialize, lambda: sl.load(folder, shard=(0, 1))):
        with pytest.raises(sl.FormatError, match=folder.name):
            read()


@pytest.mark.parametrize(
    ("layout", "array"), [("plain", "indptr"), ("packed", "indptr"), ("packed", "word_offsets")]
)
@pytest.mark.parametrize("offset", [-1, 0, 2**40, 2**63 - 1, -(2**63)])
def test_damaged_offsets_are_refused_at_once(spare, layout, array, offset):
    folder = spare(layout)
    overwrite(folder / f"{array}.npy", 30, offset)
    with pytest.raises(sl.FormatError, match=f"{array}.npy is damaged"):
        sl.load(folder, mmap=True)


def test_a_file_cut_while_open_is_an_error(spare):
    folder = spare("plain")
    store = sl.load(folder, mmap=True)
    with (folder / "data.npy").open("r+b") as file:
        file.truncate(1000)
    with pytest.raises(sl.FormatError, match="cut short"):
        store[300]


def test_a_folder_replaced_while_open_keeps_its_rows(spare):
    folder = spare("plain")
    store = sl.load(folder, mmap=True)
    sl.convert(MATRIX[::-1], folder, overwrite=True)
    np.testing.assert_array_equal(as_numpy(store[:]), DENSE)
    with pytest.raises(sl.FormatError, match="changed"):
        pickle.loads(pickle.dumps(store))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_from_disk(folders, method):
    on_disk = sl.load(folders / "packed", mmap=True, device="cpu")
    ours, theirs = (sl.SparseLoader(on_disk, 16, shuffle=True, obsm="xy") for _ in range(2))
    assert_same_batches(
        DataLoader(ours, None, num_workers=2, multiprocessing_context=method), theirs
    )


def test_a_disk_loader_defaults_to_the_device_of_load(folders, device):
    store = sl.load(folders / "plain", mmap=True, device=device)
    assert store.device.type == "cpu"
    assert next(iter(sl.SparseLoader(store)))["X"].device == device
    with pytest.raises(ValueError, match=r"materialize\(\)"):
        store.data  # noqa: B018


@pytest.mark.parametrize("options", [{"mmap": True}, {"shard": (0, 2)}], ids=["mmap", "shard"])
def test_only_a_folder_has_tiers(options):
    with pytest.raises(ValueError, match="convert"):
        sl.load(MATRIX, **options)
