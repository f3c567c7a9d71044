import numpy as np
import pytest
import scipy.sparse as sp
import torch

import sparseloader as sl
from sparseloader.ops import blockwise, decomposition, eigenpairs
from tests.matrices import as_numpy, counts
from tests.views import VIEWS, view_and_dense


@pytest.fixture(params=["covariance", "randomised"])
def method(request, monkeypatch):
    if request.param == "randomised":
        monkeypatch.setattr(decomposition, "COVARIANCE_COLUMNS", 0)
    return request.param


def clustered(n_rows=150, n_columns=90):
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.2, 2, (4, n_columns))[rng.choice(4, n_rows, p=[0.5, 0.25, 0.15, 0.1])]
    x = rng.poisson(rates).astype(np.float32)
    x[1], x[:, 4] = 0, 0
    return sp.csr_matrix(x)


def exact(x, k):
    _, singular, components = np.linalg.svd(x - x.mean(0), full_matrices=False)
    signs = np.sign(components[np.arange(len(components)), abs(components).argmax(1)])
    return singular[:k] ** 2 / (len(x) - 1), (components * signs[:, None])[:k]


@pytest.mark.parametrize("name", VIEWS)
def test_agrees_with_a_dense_svd(route, method, device, name):
    view, x = view_and_dense(name, device, clustered())
    fitted, (variance, components) = sl.ops.pca(view, 3), exact(x, 3)
    tolerance = 1e-5 if method == "covariance" else 3e-3
    assert (fitted.components.dtype, fitted.components.device) == (torch.float32, device)
    np.testing.assert_allclose(as_numpy(fitted.explained_variance), variance, 1e-4)
    ratio = variance / x.var(0, ddof=1).sum()
    np.testing.assert_allclose(as_numpy(fitted.explained_variance_ratio), ratio, 1e-4)
    np.testing.assert_allclose(abs(as_numpy(fitted.components)), abs(components), 0, tolerance)
    np.testing.assert_allclose(as_numpy(fitted.mean), x.mean(0), 0, 1e-6)
    ours = as_numpy(fitted.components)
    assert (ours.max(1) == abs(ours).max(1)).all()
    for data in (view, view[:], x):
        np.testing.assert_allclose(
            as_numpy(fitted.transform(data)), (x - x.mean(0)) @ ours.T, 0, 1e-4
        )
    assert fitted.transform(view[:].view(3, 50, 90)).shape == (3, 50, 3)


def test_a_wide_matrix_of_noise_stays_sparse_and_still_converges(monkeypatch):
    x = counts(400, 6000, 0.01)[3:]
    for dense_way in ("dense_blocks", "gram"):
        monkeypatch.delattr(blockwise, dense_way)
    view = sl.load(x, device="cpu").scale()
    x = x.toarray().astype(float)
    x = (x - x.mean(0)) / np.where(x.any(0), x.std(0, ddof=1), 1)
    fitted = sl.ops.pca(view, 20)
    variance = np.linalg.eigvalsh(x @ x.T)[::-1][:20] / (len(x) - 1)
    np.testing.assert_allclose(as_numpy(fitted.explained_variance), variance, 1e-3)
    torch.testing.assert_close(fitted.components @ fitted.components.T, torch.eye(20))
    assert torch.equal(sl.ops.pca(view, 20).components, fitted.components)
    assert not torch.equal(sl.ops.pca(view, 20, seed=1).components, fitted.components)


def test_says_when_it_has_not_converged(device, monkeypatch):
    monkeypatch.setattr(decomposition, "COVARIANCE_COLUMNS", 0)
    monkeypatch.setattr(eigenpairs, "_MAX_PASSES", 2)
    with pytest.warns(RuntimeWarning, match="stopped after 2 passes"):
        sl.ops.pca(sl.load(counts(200, 200), device=device), 3)


def test_a_huge_mean_does_not_drown_the_variance(route, method, device):
    x = clustered().toarray().astype(float)
    x[:, 7] += 1e9 + 0.1
    store = sl.load(x, device=device)
    fitted = sl.ops.pca(store, 3)
    assert fitted.components.dtype == torch.float64
    np.testing.assert_allclose(as_numpy(fitted.explained_variance), exact(x, 3)[0], 1e-4)
    scores = (x - x.mean(0)) @ as_numpy(fitted.components).T
    np.testing.assert_allclose(as_numpy(fitted.transform(store)), scores, 0, 1e-5)


@pytest.mark.parametrize("rank", [0, 1])
def test_more_components_than_the_data_has_directions(method, device, rank):
    x = np.zeros((20, 100))
    x[:10, :5] = rank
    fitted = sl.ops.pca(sl.load(x, device=device), 4)
    np.testing.assert_allclose(as_numpy(fitted.explained_variance), exact(x, 4)[0], 1e-6, 1e-10)
    np.testing.assert_allclose(
        as_numpy(fitted.components @ fitted.components.T), np.eye(4), 0, 1e-6
    )
    assert fitted.explained_variance_ratio.sum().item() == pytest.approx(rank)


def test_fit_rows(route, method, device):
    view, x = view_and_dense("logged", device, clustered())
    rows = np.random.default_rng(0).permutation(150)[:100]
    fitted = sl.ops.pca(view, 2, fit_rows=rows)
    np.testing.assert_allclose(as_numpy(fitted.explained_variance), exact(x[rows], 2)[0], 1e-4)
    np.testing.assert_allclose(as_numpy(fitted.mean), x[rows].mean(0), 0, 1e-6)


def test_bad_input(device):
    store = sl.load(counts(), device=device)
    store.var = store.var.set_axis([f"g{j}" for j in range(37)])
    for k, error in [(0, ValueError), (38, ValueError), (2.0, TypeError)]:
        with pytest.raises(error, match="n_components"):
            sl.ops.pca(store, k)
    for seed, error in [(-1, ValueError), (None, TypeError)]:
        with pytest.raises(error, match="seed must"):
            sl.ops.pca(store, 2, seed=seed)
    with pytest.raises(TypeError, match="takes a store"):
        sl.ops.pca(counts(), 2)
    with pytest.raises(ValueError, match="column 1 has NaN"):
        sl.ops.pca(sl.load(np.array([[1, np.nan], [2, 0]]), device=device), 1)
    fitted = sl.ops.pca(store, 2)
    for narrow in (store.select_columns([0, 1]), store[:][:, :2]):
        with pytest.raises(ValueError, match=r"37 columns.*\(60, 2\)"):
            fitted.transform(narrow)
    with pytest.raises(ValueError, match=r"'g36' in this store and was 'g0'"):
        fitted.transform(store.select_columns(slice(None, None, -1)))


def test_a_fit_moves_to_where_the_batches_are(device):
    store = sl.load(clustered(), device="cpu")
    fitted = sl.ops.pca(store, 3)
    scores = fitted.to(device).transform(store[:].to(device))
    torch.testing.assert_close(scores.cpu(), fitted.transform(store), rtol=0, atol=1e-4)
    moved = fitted.to("meta")
    assert all(value.is_meta for value in vars(moved).values() if torch.is_tensor(value))
    assert moved.transform(torch.empty(7, 90, device="meta")).shape == (7, 3)
    with pytest.raises(ValueError, match="on meta and the store on cpu: move"):
        moved.transform(store)
