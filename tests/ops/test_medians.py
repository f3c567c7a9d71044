import numpy as np
import pytest
import scipy.sparse as sp
import torch

import sparseloader as sl
from sparseloader.ops import medians
from tests.matrices import as_numpy, counts
from tests.torchrun import torchrun
from tests.views import VIEWS, view_and_dense


def by_numpy(dense, empty=1.0):
    with np.errstate(invalid="ignore"):
        return np.array([np.median(c[c != 0]) if c.any() else empty for c in dense.T])


def assert_near(found, dense, **options):
    assert found.dtype == torch.float64
    np.testing.assert_allclose(as_numpy(found), by_numpy(dense, **options), rtol=0.005)


def awkward(seed=0):
    """Columns of every scale and density, of one sign or both."""
    rng, shape = np.random.default_rng(seed), (700, 60)
    x = rng.lognormal(rng.uniform(-200, 200, 60), np.geomspace(1e-3, 30, 60), shape)
    x *= np.where(rng.random(shape) < np.resize([0, 1, 0.5], 60), -1, 1)
    return x * (rng.random(shape) < rng.permutation(np.geomspace(1e-3, 1, 60)))


@pytest.fixture
def passes(monkeypatch):
    made, count = [], medians._count
    monkeypatch.setattr(medians, "_count", lambda *given: made.append(0) or count(*given))
    return made


@pytest.mark.parametrize("name", VIEWS)
def test_every_view(device, backend, small_blocks, name):
    view, dense = view_and_dense(name, device)
    assert_near(sl.ops.column_medians(view), dense)


@pytest.mark.parametrize("all_bins", [1, 1 << 22])
def test_any_scale_and_sign(device, backend, monkeypatch, all_bins):
    monkeypatch.setattr(medians, "_ALL_BINS", all_bins)
    x = awkward()
    assert_near(sl.ops.column_medians(sl.load(x, device=device), empty=-7), x, empty=-7)


def test_many_strips_of_columns(device):
    x = counts(40, 3000, density=0.5, high=200)
    assert_near(sl.ops.column_medians(sl.load(x, device=device)), x.toarray())


def test_extreme_values(device, backend):
    columns = [
        [-1, 1.0001, 0, 0],  # middle values that nearly cancel
        [-3, -2, 2, 9],
        [np.inf, np.inf, 1, 0],
        [-np.inf, 5, np.inf, 0],
        [-np.inf, np.inf, 0, 0],
        [np.nan, 1, 2, 0],
        [1.7e308, 1.6e308, 1.5e308, 0],
        [1e-310, 2e-310, 5e-324, 0],
        [5e-324, 0, 0, 0],
        [0, 0, 0, 0],
    ]
    x = np.array(columns).T
    assert_near(sl.ops.column_medians(sl.load(x, device=device), empty=np.nan), x, empty=np.nan)


def test_counts_are_exact_and_few_passes_do(passes):
    x = counts(2000, 50, density=0.5).toarray().astype(float)
    x[::7] *= 300
    store = sl.load(x, device="cpu")
    np.testing.assert_array_equal(sl.ops.column_medians(store), by_numpy(x))
    assert len(passes) <= 2
    passes.clear()
    normalised = store.normalize_total(1e4)
    ranked_by = normalised / sl.ops.column_medians(normalised)
    assert len(passes) == 2
    np.testing.assert_allclose(by_numpy(as_numpy(ranked_by[:])), 1, rtol=0.005)


@pytest.mark.parametrize("options", [{}, {"mmap": True}], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_every_layout_and_tier(tmp_path, device, packed, options):
    folder = sl.convert(counts(), tmp_path / "store", packed=packed)
    store = sl.load(folder, device=device, **options)
    both = sl.concat([store, store.take([2, 5])]).select_columns([9, 3, 9], copy=False)
    for view in (store, store.thin(0.5).normalize_total(7), both.log1p()):
        assert_near(sl.ops.column_medians(view), as_numpy(view[:]))


@pytest.mark.parametrize("name", ["logged", "scaled"])
def test_fit_rows(device, name):
    (view, dense), rows = view_and_dense(name, device), [7, 2, 2, 30, 1]
    assert_near(sl.ops.column_medians(view, fit_rows=rows), dense[rows])


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (2, 2)])
def test_no_entries(device, shape):
    store = sl.load(sp.csr_matrix((4, shape[1])), device=device).take(np.arange(shape[0]))
    assert sl.ops.column_medians(store).tolist() == [1.0] * shape[1]


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes a store"):
        sl.ops.column_medians(np.ones((2, 2)))
    with pytest.raises(TypeError, match="empty must be a number"):
        sl.ops.column_medians(sl.load(counts()), empty="1")


_JOB = """
import sys
import torch.distributed as dist
import sparseloader as sl
from tests.torchrun import report

dist.init_process_group("gloo")
shard = sl.load(sys.argv[1], shard=True, device="cpu")
on_one_rank = range(40 * dist.get_rank())
report([sl.ops.column_medians(shard, fit_rows=rows).tolist() for rows in (None, on_one_rank)])
"""


def test_shards_agree_on_the_whole(tmp_path):
    x = awkward(1)
    folder = sl.convert(x, tmp_path / "store")
    (tmp_path / "job.py").write_text(_JOB)
    first, second = torchrun(tmp_path / "job.py", folder, folder=tmp_path)
    assert first == second
    for found, rows in zip(first, (..., sl.load(folder, shard=(1, 2)).row_ids[:40]), strict=True):
        assert_near(torch.tensor(found, dtype=torch.float64), x[rows])
