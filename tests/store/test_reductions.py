import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparseloader as sl
from sparseloader.store.reductions import positive_median
from sparseloader.store.views import magnitudes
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
    monkeypatch.setattr(magnitudes, "_SHORTEST_PIECE", 7)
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


@pytest.mark.parametrize("width", [32, 64])
@given(data=st.data())
def test_the_median_is_numpys(width, data):
    numbers = st.floats(-(2.0**100), 2.0**100, width=width) | st.integers(-1, 3)
    values = np.array(data.draw(st.lists(numbers, min_size=1, max_size=30)), f"f{width // 8}")
    rows = data.draw(st.none() | st.lists(st.integers(0, len(values) - 1)).map(np.uint8))
    chosen = values if rows is None else values[rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(magnitudes, "_SHORTEST_PIECE", 7)
        median = positive_median(sl.load(counts())._matrix, torch.from_numpy(values), rows)
    assert median == (np.median(chosen[chosen > 0]) if (chosen > 0).any() else None)
