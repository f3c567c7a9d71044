"""What fitting a view takes beyond the store, by counting torch's and numpy's bytes."""

import tracemalloc
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sparseloader as sl

N_ROWS = 3_000_000


class Peak(TorchDispatchMode):
    """The most that new tensors and arrays held at once."""

    def __enter__(self):
        self.n_bytes = self._in_tensors = 0
        super().__enter__()
        torch.ones(0)  # a mode's first operation imports much of torch
        tracemalloc.start()
        return self

    def __exit__(self, *error):
        self._change(0)
        tracemalloc.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for storage in _storages(result) - _storages((args, kwargs)):
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, n_bytes):
        now, highest = tracemalloc.get_traced_memory()
        self.n_bytes = max(self.n_bytes, self._in_tensors + max(highest, now + n_bytes))
        self._in_tensors += n_bytes
        tracemalloc.reset_peak()


def _storages(nest):
    return {leaf.untyped_storage() for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)}


def test_the_count_sees_both_libraries_and_forgets_what_is_freed():
    with Peak() as peak:
        for _ in range(3):
            torch.ones(10**6, dtype=torch.float64).numpy() + np.ones(1)
    assert 16e6 <= peak.n_bytes < 17e6


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("tall"), np.random.default_rng(0)
    values = rng.integers(1, 200, 2 * N_ROWS, np.uint8)
    x = sp.csr_matrix((values, np.tile([1, 6], N_ROWS), np.arange(N_ROWS + 1) * 2), (N_ROWS, 9))
    for name in ("plain", "packed"):
        sl.convert(x, root / name, packed=name == "packed")
    return root


def bytes_a_row(store, use):
    use(store.take(slice(100)))  # compiles the kernels
    with Peak() as peak:
        use(store)
    return peak.n_bytes / N_ROWS


@pytest.mark.parametrize(("layout", "mmap"), [("plain", False), ("packed", True)])
def test_normalize_total_takes_16_bytes_a_row(folders, backend, device, layout, mmap):
    store = sl.load(folders / layout, device=device, mmap=mmap)
    assert 8 < bytes_a_row(store, lambda s: s.normalize_total().log1p()[:8]) <= 16


@pytest.mark.parametrize(
    ("use", "most"),
    [
        (lambda s: s.normalize_total(1e4)[:8], 16),
        (lambda s: s.normalize_total(fit_rows=slice(1, None))[:8], 16),
        (lambda s: s.tfidf()[:8], 16),
        (lambda s: sl.ops.row_stats(s + 1), 32 + 8),
    ],
    ids=["target_sum", "fit_rows", "tfidf", "row_stats"],
)
def test_others_take_little_more_than_their_results(folders, backend, device, use, most):
    assert 8 < bytes_a_row(sl.load(folders / "plain", device=device), use) <= most
