"""What each path asks of a GPU: our launches, torch's operations, waits and scratch memory.

A launch or an operation costs the host about as long as a small batch costs the GPU, so these
counts decide whether a GPU is kept busy. Each budget is what its path needs today.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

import sparseloader as sl
from sparseloader.kernels import cuda
from sparseloader.loader import batches
from sparseloader.prefetch import Ahead
from tests.cuda.simulated_gpu import measure, simulated_gpu
from tests.matrices import counts

pytestmark = pytest.mark.emulated

ROWS, COLUMNS, BATCH = 192, 512, 8
X = counts(ROWS, COLUMNS, density=0.4)
WINDOW_BATCHES = 8
#: An epoch's windows have 1, 4, 8, 8 and 3 batches.
BATCHES, WINDOWS = 24, 5
WINDOW_NNZ = X.nnz * WINDOW_BATCHES / BATCHES


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source = sl.load(X, obs={"kind": np.arange(ROWS) % 3}, device="cpu")
    return sl.convert(source, tmp_path_factory.mktemp("budgets") / "store")


@pytest.fixture(autouse=True)
def _in_proportion(monkeypatch):
    """As with large batches, a launch makes one. The next window is sent as early as it can be."""
    monkeypatch.setattr(cuda, "LAUNCH_BYTES", BATCH * COLUMNS * 4)
    monkeypatch.setattr(batches, "_WINDOW_BATCHES", WINDOW_BATCHES)
    monkeypatch.setattr(Ahead, "is_ready", property(lambda ahead: bool(wait(ahead._pending).done)))


class Epoch(NamedTuple):
    load: dict
    loader: dict
    #: For each batch, and for each window.
    launches: tuple[int, int]
    operations: tuple[int, int]
    #: Bytes beside the batch, for each entry of a window. A stored entry takes 3.
    scratch: float
    #: What comes before normalising.
    first: Callable = lambda store: store


def thinned(store):
    return store.thin((0.2, 0.9))


def thinned_and_selected(store):
    return thinned(store).select_columns(range(1, COLUMNS))


PLAIN, PACKED = {"device": "cuda"}, {"device": "cuda", "packed": True}
HOST, DISK = {"device": "cpu"}, {"mmap": True}
CSR, RANKED = {"output": "csr"}, {"output": "ranked", "max_length": 128}
TOKENS = {"output": sl.Tokens(128, range(COLUMNS), select="random", bins=5, start=[1], hide=0.1)}
EPOCHS = {
    "dense": Epoch(PLAIN, {}, (1, 0), (0, 1), 0.12),
    "dense, with labels": Epoch(PLAIN, {"obs": ["kind"]}, (1, 0), (0, 2), 0.16),
    "weights": Epoch(PLAIN, {"weights": np.arange(ROWS)}, (1, 0), (0, 1), 0.12),
    "balance": Epoch(PLAIN, {"balance": "kind"}, (1, 0), (0, 1), 0.12),
    "csr": Epoch(PLAIN, CSR, (1, 0), (1, 1), 0.2),
    "store": Epoch(PLAIN, {"output": "store"}, (0, 2), (1, 3), 3.4),
    "ranked": Epoch(PLAIN, RANKED, (1, 0), (0, 1), 0.12),
    "tokens": Epoch(PLAIN, TOKENS, (1, 0), (0, 1), 0.12),
    "packed": Epoch(PACKED, {}, (1, 1), (0, 4), 3.4),
    "packed, csr": Epoch(PACKED, CSR, (1, 1), (1, 4), 3.4),
    "host": Epoch(HOST, {}, (1, 0), (0, 2), 6.5),
    "host, csr": Epoch(HOST, CSR, (1, 0), (1, 2), 6.5),
    "host, packed": Epoch(HOST | {"packed": True}, {}, (1, 1), (0, 4), 5.9),
    "host, tokens": Epoch(HOST, TOKENS, (1, 0), (0, 2), 6.6),
    "packed, tokens": Epoch(PACKED, TOKENS, (1, 1), (0, 4), 3.4),
    "disk": Epoch(DISK, {}, (1, 0), (0, 2), 6.5),
    "thinned": Epoch(PLAIN, {}, (1, 4), (0, 12), 5.1, thinned),
    "thinned, tokens": Epoch(PLAIN, TOKENS, (1, 4), (0, 12), 5.3, thinned),
    "thinned, selected": Epoch(PLAIN, {}, (1, 7), (0, 16), 8.2, thinned_and_selected),
    "thinned, packed": Epoch(PACKED, {}, (1, 5), (0, 12), 5.1, thinned),
    "thinned, host": Epoch(HOST, {}, (1, 4), (0, 13), 9.8, thinned),
}


def n_bytes(x):
    if isinstance(x, tuple):
        return sum(map(n_bytes, x))
    if not isinstance(x, sl.CSRStore) and x.is_sparse_csr:
        return n_bytes((x.crow_indices(), x.col_indices(), x.values()))
    return x.nbytes


def names(cost, *kinds):
    return [call.name for kind in kinds for call in cost.of(kind)]


@pytest.mark.parametrize("path", EPOCHS)
def test_an_epoch(folder, path):
    budget = EPOCHS[path]
    with simulated_gpu():
        view = budget.first(sl.load(folder, **budget.load)).normalize_total(1e4).log1p()
        loader = sl.SparseLoader(view, BATCH, shuffle=True, device="cuda", **budget.loader)
        loader.set_epoch(1)  # in epoch 0, thinned rows have their totals already
        batch_bytes = max(n_bytes(batch["X"]) for batch in loader)
        loader.set_epoch(1)
        with measure() as cost:
            deque(loader, 0)
    for kind, each in (("launch", budget.launches), ("operation", budget.operations)):
        assert cost.count(kind) <= each[0] * BATCHES + each[1] * WINDOWS, names(cost, kind)
    assert cost.count("launch") >= WINDOWS
    assert names(cost, "wait", "download") == []
    assert cost.count("copy wait") <= WINDOWS
    assert cost.peak_bytes - batch_bytes <= budget.scratch * WINDOW_NNZ
    assert cost.kept_bytes == 0


def test_small_batches_share_a_launch(folder, monkeypatch):
    monkeypatch.setattr(cuda, "LAUNCH_BYTES", WINDOW_BATCHES * BATCH * COLUMNS * 4)
    with simulated_gpu() as launches:
        deque(sl.SparseLoader(sl.load(folder, device="cuda"), BATCH, shuffle=True), 0)
    assert len(launches) == WINDOWS


@pytest.mark.parametrize(
    ("tier", "beside_the_rows"),
    [("host", 17 * ROWS), ("disk", 17 * ROWS), ("host, packed", 33 * ROWS + 8 * COLUMNS)],
)
def test_an_epoch_uploads_each_row_once(folder, tier, beside_the_rows):
    with simulated_gpu():
        store = sl.load(folder, **EPOCHS[tier].load)
        with measure() as cost:
            deque(sl.SparseLoader(store, BATCH, shuffle=True, device="cuda"), 0)
    assert store.nbytes <= cost.bytes("upload") <= store.nbytes + beside_the_rows


class Operation(NamedTuple):
    call: Callable
    launches: int
    operations: int
    waits: int
    #: At the peak, with the result. The whole matrix is one block here.
    n_bytes: float
    matrix: Any = X


SPARSE = counts(ROWS, COLUMNS, density=0.02)
CHOSEN, LABELS = np.arange(0, COLUMNS, 8), np.arange(ROWS) % 3
OPERATIONS = {
    "row_stats": Operation(lambda s, w: sl.ops.row_stats(s), 1, 15, 1, 113 * ROWS),
    "column_stats": Operation(lambda s, w: sl.ops.column_stats(s), 1, 14, 1, 164 * COLUMNS),
    "normalize_total": Operation(lambda s, w: s.normalize_total(1e4), 1, 15, 1, 49 * ROWS),
    "to the median": Operation(lambda s, w: s.normalize_total(), 1, 15, 5, 49 * ROWS),
    "select_columns": Operation(lambda s, w: s.select_columns(CHOSEN), 0, 41, 3, 52 * X.nnz),
    "aggregate": Operation(lambda s, w: sl.ops.aggregate(s, LABELS), 1, 11, 0, 17 * X.nnz),
    "store @ W": Operation(lambda s, w: s @ w, 1, 2, 0, (4 * COLUMNS + 128) * ROWS),
    "sparse store @ W": Operation(lambda s, w: s @ w, 1, 8, 0, 19.5 * SPARSE.nnz, SPARSE),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation(name):
    budget = OPERATIONS[name]
    with simulated_gpu():
        store = sl.load(budget.matrix, device="cuda")
        weight = torch.ones(COLUMNS, 16, device="cuda")
        with measure() as cost:
            budget.call(store, weight)
    assert cost.count("launch") == budget.launches, names(cost, "launch")
    assert cost.count("operation") <= budget.operations, names(cost, "operation")
    assert cost.count("wait") <= budget.waits, names(cost, "wait")
    assert cost.peak_bytes <= budget.n_bytes
