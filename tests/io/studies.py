"""Small studies with different genes, and what anndata makes of them together."""

import numpy as np
import pandas as pd
import pytest

import sparseloader as sl
from tests.matrices import counts

anndata = pytest.importorskip("anndata")


def study(n_rows, genes, seed=0, high=9, symbols=None):
    rng, genes = np.random.default_rng(seed), list(genes)
    obs = pd.DataFrame(
        {
            "tissue": pd.Categorical(rng.choice(["lung", "gut", f"rare{seed}"], n_rows)),
            "n_genes": rng.integers(0, 400, n_rows),
        },
        index=[f"cell{seed}_{row}" for row in range(n_rows)],
    )
    var = pd.DataFrame({} if symbols is None else {"symbol": list(symbols)}, index=genes)
    obsm = {"X_pca": rng.normal(size=(n_rows, 3)).astype(np.float32)}
    return anndata.AnnData(counts(n_rows, len(genes), 0.4, seed, high), obs, var, obsm=obsm)


def write_corpus(folder, studies, packed=()):
    for name, adata in studies.items():
        sl.convert(adata, folder / name, packed=name in packed, obsm=list(adata.obsm))
    return folder


def together(studies, join="outer"):
    """In order of name, with the columns in the order in which they first appear."""
    named = dict(sorted(studies.items()))
    whole = anndata.concat(named, join=join, label="part")
    genes = dict.fromkeys(gene for adata in named.values() for gene in adata.var_names)
    return whole[:, [gene for gene in genes if gene in whole.var_names]].copy()


def assert_same(store, adata):
    np.testing.assert_array_equal(store[:].cpu().numpy(), adata.X.toarray())
    assert list(store.var.index) == list(adata.var_names)
    assert list(store.obs.index) == list(adata.obs_names)
    for name in adata.obs:
        assert store.obs[name].tolist() == adata.obs[name].tolist(), name
    for name in store.obsm:
        np.testing.assert_array_equal(store.obsm[name], adata.obsm[name])
