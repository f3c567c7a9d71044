import numpy as np
import pytest
import scipy.sparse as sp
import torch

import sparseloader as sl
from sparseloader.store.matrix import Matrix
from tests.matrices import as_numpy, counts
from tests.views import VIEWS, view_and_dense


def check(view, x, rtol=1e-10, atol=1e-11):
    for axis, stats in enumerate([sl.ops.column_stats(view), sl.ops.row_stats(view)]):
        assert {stats.sum.dtype, stats.mean.dtype, stats.var.dtype} == {torch.float64}
        np.testing.assert_allclose(as_numpy(stats.sum), x.sum(axis), rtol, atol)
        np.testing.assert_allclose(as_numpy(stats.mean), x.mean(axis), rtol, atol)
        np.testing.assert_allclose(as_numpy(stats.var), x.var(axis, ddof=1), rtol, atol)
        assert stats.nnz.tolist() == np.count_nonzero(x, axis).tolist()


@pytest.mark.parametrize("name", VIEWS)
def test_views_in_many_blocks(backend, device, monkeypatch, name):
    monkeypatch.setitem(Matrix.blocks.__kwdefaults__, "max_nnz", 30)
    check(*view_and_dense(name, device))


def test_rows_longer_than_a_run_on_several_threads(backend, device):
    check(*view_and_dense("logged", device, counts(150, 2500, 0.5)))


def test_entries_that_a_view_makes_zero_are_not_counted(backend, device):
    store, x = view_and_dense("raw", device)
    mask = np.arange(37) % 2
    check(store * mask, x * mask)
    check(store - 3 * mask, x - 3 * mask)


def test_a_small_spread_about_a_huge_mean(backend, device):
    store, x = view_and_dense("raw", device)
    check(sl.load(x + 1e9, device=device), x + 1e9, 1e-7)
    check(store + 1e9, x + 1e9, 1e-7)


def test_rows_that_cancel_a_huge_fill(backend, device):
    x = counts().toarray().astype(float)
    check(sl.load(x + 1e9, device=device) - 1e9, x, 1e-7)


def test_nan_stays_in_its_row_and_column(backend, device):
    x = counts().toarray().astype(float)
    x[4, 6] = np.nan
    check(sl.load(x, device=device), x)
    check(sl.load(x, device=device) + 0.5, x + 0.5)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1)])
def test_too_few_values_give_zeros(backend, device, shape):
    store = sl.load(sp.csr_matrix(shape, dtype=np.float32), device=device)
    for stats, size in zip(
        (sl.ops.row_stats(store), sl.ops.column_stats(store)), shape, strict=True
    ):
        assert stats.mean.tolist() == stats.var.tolist() == [0] * size
