"""The whole recipe, and the choice of genes, against scanpy."""

import warnings

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import sparseloader as sl
from tests.matrices import as_numpy, counts

with warnings.catch_warnings(action="ignore"):
    sc = pytest.importorskip("scanpy")

pytestmark = pytest.mark.filterwarnings(
    "ignore:zero-centering a sparse", "ignore:Some cells have zero counts"
)


def expression(n_rows=240, n_columns=400):
    """Overdispersed counts with an empty row, empty columns, and columns that a batch lacks."""
    rng = np.random.default_rng(0)
    shape = rng.uniform(0.2, 3, n_columns)
    x = rng.poisson(rng.gamma(shape, rng.lognormal(-1, 1.3, n_columns), (n_rows, n_columns)))
    x[1], x[:, 5:8], x[::3, 10:40] = 0, 0, 0
    return sp.csr_matrix(x.astype(np.float64))


def logged_by_scanpy(x, **obs):
    data = sc.AnnData(x.copy(), obs=obs or None)
    sc.pp.normalize_total(data, target_sum=1e4)
    sc.pp.log1p(data)
    return data


@pytest.mark.parametrize("n_top", [1, 60, 300])
@pytest.mark.parametrize("batch_key", [None, "batch"])
def test_the_same_genes(backend, device, batch_key, n_top):
    x, batch = expression(), np.array(list("abc") * 80)
    data = logged_by_scanpy(x, batch=batch)
    table = sc.pp.highly_variable_genes(data, n_top_genes=n_top, batch_key=batch_key, inplace=False)
    theirs = np.flatnonzero(table["highly_variable"])
    lazy = sl.load(x, device=device, obs={"batch": batch}).normalize_total(1e4).log1p()
    for logged in (lazy, sl.load(data.X, device=device, obs={"batch": batch})):
        ours = sl.ops.highly_variable(logged, n_top, batch_key=batch_key)
        assert (ours.dtype, ours.device) == (torch.int64, device)
        assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("batch_key", [None, "batch"])
def test_fit_rows_picks_as_on_those_rows_alone(small_blocks, device, batch_key):
    x, batch, rows = expression(), np.array(list("abc") * 80), np.arange(239, 60, -1)
    batch[:20] = "d"
    data = logged_by_scanpy(x[rows], batch=batch[rows])
    table = sc.pp.highly_variable_genes(data, n_top_genes=50, batch_key=batch_key, inplace=False)
    logged = sl.load(x, device=device, obs={"batch": batch}).normalize_total(1e4).log1p()
    ours = sl.ops.highly_variable(logged, 50, batch_key=batch_key, fit_rows=rows)
    assert ours.tolist() == np.flatnonzero(table["highly_variable"]).tolist()


@pytest.mark.parametrize("batch_key", [None, "batch"])
def test_the_order_of_the_rows_breaks_no_tie(device, batch_key):
    x, batch = expression(n_columns=45), np.array(list("abc") * 80)  # many bins of two
    choices = []
    for seed in range(3):
        rows = np.random.default_rng(seed).permutation(240)
        store = sl.load(x[rows], device=device, obs={"batch": batch[rows]})
        logged = store.normalize_total(1e4).log1p()
        picks = (sl.ops.highly_variable(logged, n, batch_key=batch_key) for n in range(4, 24))
        choices.append([pick.tolist() for pick in picks])
    assert choices[0] == choices[1] == choices[2]


def test_constant_columns_are_never_picked(device):
    x = expression().toarray()
    x[:, 0] = 3
    picked = sl.ops.highly_variable(sl.load(x, device=device).log1p(), 1000)
    assert picked.tolist() == np.flatnonzero(x.std(0)).tolist()


def test_bad_input_is_refused(device):
    store = sl.load(counts(), device=device)
    with pytest.raises(ValueError, match=r"log1p\(\) on counts"):
        sl.ops.highly_variable(store * 1000, 5)
    with pytest.raises(ValueError, match="before scale"):
        sl.ops.highly_variable(store.log1p().scale(), 5)
    for batch_key, rows in [(None, [2]), (np.arange(60), None)]:
        with pytest.raises(ValueError, match="at least 2 rows"):
            sl.ops.highly_variable(store.log1p(), 5, batch_key=batch_key, fit_rows=rows)
    with pytest.raises(ValueError, match="n_top"):
        sl.ops.highly_variable(store.log1p(), 0)


@pytest.mark.parametrize("zero_center", [True, False])
@pytest.mark.parametrize("max_value", [None, 1.5])
def test_normalising_and_scaling(backend, device, zero_center, max_value):
    x = expression()
    data = sc.AnnData(x.toarray())
    sc.pp.normalize_total(data)
    sc.pp.log1p(data)
    sc.pp.scale(data, zero_center=zero_center, max_value=max_value)
    view = sl.load(x, device=device).normalize_total().log1p().scale(zero_center, max_value)
    np.testing.assert_allclose(as_numpy(view[:]), data.X, 0, 1e-5)


def test_the_recipe_on_real_counts(corpus, device):
    x = sc.read_h5ad(corpus / "pbmc_facs_counts_labelled.h5ad").X
    data = logged_by_scanpy(sp.csr_matrix(x, dtype=np.float32))
    sc.pp.highly_variable_genes(data, n_top_genes=2000)
    logged = sl.load(x, device=device).normalize_total(1e4).log1p()
    genes = sl.ops.highly_variable(logged, 2000).cpu().numpy()
    scores = data.var["dispersions_norm"].to_numpy()
    disputed = np.setxor1d(genes, np.flatnonzero(data.var["highly_variable"]))
    assert len(genes) == 2000
    np.testing.assert_allclose(scores[disputed], scores[genes].min(), 0, 1e-5)

    data = data[:, genes].copy()
    sc.pp.scale(data, max_value=10)
    scaled = logged.select_columns(genes).scale(max_value=10)
    np.testing.assert_allclose(as_numpy(scaled[:]), data.X, 0, 1e-4)
    variance = np.linalg.eigvalsh(np.cov(data.X.T))[::-1][:50]
    np.testing.assert_allclose(as_numpy(sl.ops.pca(scaled, 50).explained_variance), variance, 1e-5)
