"""Normalising, thresholds and tf-idf, against scikit-learn."""

from itertools import product

import numpy as np
import pytest
import scipy.sparse as sp

import sparseloader as sl
from tests.matrices import as_numpy, counts
from tests.store.test_thinned import epoch_of
from tests.tiers import TIERS, on_tier

preprocessing = pytest.importorskip("sklearn.preprocessing")
text = pytest.importorskip("sklearn.feature_extraction.text")

X = counts()
SIGNED = sp.csr_matrix(X.multiply(np.linspace(-1, 1, 37, dtype=np.float32)))


def assert_close(store, expected):
    np.testing.assert_allclose(as_numpy(store[:]), expected.toarray(), 1e-5, 1e-7)


@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
def test_normalize_is_lazy(norm, backend, device):
    store = sl.load(X, device=device)
    for view in (store, -store.log1p(), sl.load(SIGNED, device=device)):
        assert_close(view.normalize(norm), preprocessing.normalize(view.to_scipy(), norm))
        assert view.normalize(norm)._matrix.layout is view._matrix.layout


@pytest.mark.parametrize("threshold", [0, 0.1, 1, 2.5, 100])
def test_thresholds(threshold, device):
    for x in (X, SIGNED, X * np.float32(0.1)):
        store = sl.load(x, device=device)
        binary = store.binarize(threshold=threshold)
        assert_close(binary, preprocessing.binarize(x, threshold=threshold))
        assert (binary._matrix.layout is store._matrix.layout) == (x is X and threshold < 1)


def test_every_option_of_tfidf(device):
    other, flag = counts(seed=1), [True, False]
    for norm, *flags in product(["l1", "l2", None], flag, flag, flag):
        options = dict(zip(["use_idf", "smooth_idf", "sublinear_tf"], flags, strict=True))
        fitted = text.TfidfTransformer(norm=norm, **options).fit(X[:40])
        view = sl.load(X, device=device).tfidf(norm=norm, fit_rows=slice(40), **options)
        assert_close(view, fitted.transform(X))
        assert_close(view.apply_to(sl.load(other, device=device)), fitted.transform(other))


def test_a_column_that_no_fitted_row_has_gets_no_weight():
    view = sl.load(np.array([[1, 0], [2, 5]])).tfidf(smooth_idf=False, norm=None, fit_rows=[0])
    assert view[:].tolist() == [[1, 0], [2, 0]]


@pytest.mark.parametrize("tier", TIERS)
def test_every_tier(tier, device, tmp_path):
    store = on_tier(tier, X, device, tmp_path)
    assert_close(store.normalize("l1"), preprocessing.normalize(X, "l1"))
    assert_close(store.binarize(threshold=3), preprocessing.binarize(X, threshold=3))
    options = {"sublinear_tf": tier != "thinned"}
    assert_close(store.tfidf(**options), text.TfidfTransformer(**options).fit_transform(X))


def test_thinned_views_follow_the_epoch_or_refuse(device):
    thinned = sl.load(X, device=device).thin(0.6)
    drawn = epoch_of(thinned, 2)
    for norm in ("l1", "l2"):
        found = epoch_of(thinned.normalize(norm), 2)
        np.testing.assert_allclose(found, preprocessing.normalize(drawn, norm), 1e-5)
    np.testing.assert_array_equal(epoch_of(thinned.binarize(threshold=2.5), 2), drawn > 2.5)
    steps = [
        lambda view: view.normalize("max"),
        lambda view: (-view).normalize("l1"),
        lambda view: view.log1p().binarize(threshold=1),
        lambda view: view.tfidf(sublinear_tf=True),
    ]
    for step in steps:
        with pytest.raises(ValueError, match=r"each epoch's draw.*materialize"):
            step(thinned)
        step(thinned.materialize())


def test_bad_arguments():
    store = sl.load(SIGNED)
    with pytest.raises(ValueError, match="'l1', 'l2', 'max', not 'l3'"):
        store.normalize("l3")
    with pytest.raises(ValueError, match="at least 0"):
        store.binarize(threshold=-1)
    with pytest.raises(TypeError, match="sublinear_tf must be True or False"):
        store.tfidf(sublinear_tf="no")
    with pytest.raises(ValueError, match="negative"):
        store.tfidf(sublinear_tf=True)
