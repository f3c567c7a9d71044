"""The seurat_v3 flavours of `highly_variable`, against scanpy."""

import sys
import warnings

import numpy as np
import pytest
import scipy.sparse as sp

import sparseloader as sl
from tests.tiers import TIERS, on_tier

pytest.importorskip("skmisc")
with warnings.catch_warnings(action="ignore"):
    sc = pytest.importorskip("scanpy")


def deep_counts():
    """So deep that no scores tie, since scanpy puts ties in no set order. Outliers get clipped."""
    rng = np.random.default_rng(0)
    x = rng.poisson(rng.gamma(rng.uniform(0.5, 3, 400), rng.lognormal(2.5, 0.7, 400), (240, 400)))
    x[1], x[:, 5:8], x[::3, 10:40] = 0, 0, 0
    x[rng.integers(2, 240, 40), np.arange(40, 80)] = 5000
    return sp.csr_matrix(x.astype(np.float64))


X, BATCH = deep_counts(), np.array(list("abc") * 80)


def by_scanpy(n_top, flavor="seurat_v3", rows=slice(None), **options):
    data = sc.AnnData(X[rows], obs={"batch": BATCH[rows]})
    sc.pp.highly_variable_genes(data, flavor=flavor, n_top_genes=n_top, **options)
    return np.flatnonzero(data.var["highly_variable"]).tolist()


@pytest.mark.parametrize("flavor", ["seurat_v3", "seurat_v3_paper"])
@pytest.mark.parametrize("batch_key", [None, "batch"])
def test_the_same_genes(backend, flavor, batch_key):
    store = sl.load(X, device="cpu", obs={"batch": BATCH})
    for n_top in (1, 60, 200, 500):
        found = sl.ops.highly_variable(store, n_top, flavor=flavor, batch_key=batch_key)
        assert found.tolist() == by_scanpy(n_top, flavor, batch_key=batch_key)


@pytest.mark.parametrize("tier", TIERS)
def test_fit_rows_and_span_on_every_tier(tier, device, tmp_path):
    store, rows = on_tier(tier, X, device, tmp_path), np.arange(239, 60, -1)
    labels = np.where(np.arange(240) < 20, "d", BATCH)
    found = sl.ops.highly_variable(
        store, 50, "seurat_v3", batch_key=labels, span=0.5, fit_rows=rows
    )
    assert found.device == store.device
    assert found.tolist() == by_scanpy(50, rows=rows, batch_key="batch", span=0.5)


def test_bad_input(monkeypatch):
    store = sl.load(X, device="cpu")
    with pytest.warns(UserWarning, match="take raw counts"):
        sl.ops.highly_variable(store.log1p(), 5, "seurat_v3")
    cases = [
        (store.select_columns([0, 1]), {}, "no loess curve"),
        (store * 0, {}, "no loess curve"),
        (store.binarize(), {"fit_rows": [0, 2]}, "no loess curve"),
        (store, {"fit_rows": [0]}, "at least 2 rows"),
        (store, {"span": 0}, "span is a share"),
        (-store, {}, "negative"),
        (store.scale(), {}, r"before scale\(\)"),
        (store, {"flavor": "v3"}, "flavor must be one of"),
    ]
    for view, options, message in cases:
        with pytest.raises(ValueError, match=message):
            sl.ops.highly_variable(view, 5, **{"flavor": "seurat_v3", **options})
    monkeypatch.setitem(sys.modules, "skmisc.loess", None)
    with pytest.raises(ImportError, match=r"sparseloader\[loess\]"):
        sl.ops.highly_variable(store, 5, "seurat_v3")
