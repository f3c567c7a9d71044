import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch

import sparseloader as sl
from tests import views
from tests.matrices import as_numpy, counts


def named(x, device, order=slice(None)):
    names = np.array([f"g{j}" for j in range(x.shape[1])])
    return sl.load(x[:, order], device=device, var=pd.DataFrame(index=names[order]))


def exact(view):
    return as_numpy(view.gather(slice(None), dtype=torch.float64))


def random_step(rng, x):
    """A step as a function of a store, and its result on `x`."""
    (n_rows, n_columns), signed = x.shape, (x < 0).any()
    rows = rng.permutation(n_rows)[: max(n_rows * 3 // 4, 12)]
    factors, center = [0, 0.5, 1, 2, 3, -1.5], bool(rng.integers(2))
    per_column, per_row = rng.choice(factors, n_columns), rng.choice(factors, (n_rows, 1))
    columns, limit = (
        rng.integers(0, n_columns, max(8, n_columns - 2)),
        [None, 0.31, 2.1][rng.integers(3)],
    )
    shift = rng.normal(size=n_columns)
    steps = [
        (lambda s: s.binarize(), lambda: (x != 0) * 1.0),
        (lambda s: s.tfidf(fit_rows=rows), lambda: views.tfidf(x, rows)),
        (
            lambda s: s.scale(center, limit, fit_rows=rows),
            lambda: views.scale(x, center, limit, rows),
        ),
        (lambda s: s.select_columns(columns), lambda: x[:, columns]),
        (lambda s: s.take(rows), lambda: x[rows]),
        (lambda s: s * per_column, lambda: x * per_column),
        (lambda s: s * abs(per_column), lambda: x * abs(per_column)),
        (lambda s: abs(per_row) * s, lambda: x * abs(per_row)),
        (lambda s: shift - s, lambda: shift - x),
    ]
    if not signed:  # totals that cancel and logs of negatives have no stable answer
        steps += 2 * [
            (lambda s: s.log1p(), lambda: np.log1p(x)),
            (
                lambda s: s.normalize_total(fit_rows=rows),
                lambda: views.normalize_total(x, None, rows),
            ),
        ]
    step, result = steps[rng.integers(len(steps))]
    return step, result()


def test_random_chains_are_right_or_refused(backend, device):
    fused = 0
    for seed in range(150):
        rng = np.random.default_rng(seed)
        x = counts(48, 20, 0.4, seed).toarray().astype(float)
        view = sl.load(x, device=device)
        for _ in range(6):
            step, result = random_step(rng, x)
            try:
                view, x = step(view), result
            except ValueError as error:
                assert "materialize()" in str(error)  # noqa: PT017
                continue
            fused += 1
            np.testing.assert_allclose(exact(view), x, 1e-9, 1e-9, err_msg=f"seed {seed}")
        np.testing.assert_allclose(as_numpy(view[:]), x, 1e-5, 3e-5)
        weight = rng.normal(size=(x.shape[1], 2))
        np.testing.assert_allclose(as_numpy(view @ weight), x @ weight, 1e-9, 1e-8)
        np.testing.assert_allclose(
            as_numpy(sl.ops.row_stats(view).var), x.var(1, ddof=1), 1e-7, 1e-8
        )
    assert fused > 700


def test_the_promised_chains_fuse(backend, device):
    x = counts().toarray().astype(float)
    store, columns = sl.load(x, device=device), [30, 2, 3, 11]
    logged = np.log1p(views.normalize_total(x, 100))
    cases = [
        (
            store.normalize_total(100).log1p().select_columns(columns).scale(),
            views.scale(logged[:, columns]),
        ),
        (store.log1p().normalize_total(), views.normalize_total(np.log1p(x))),
        (store.binarize().tfidf().log1p(), np.log1p(views.tfidf(1.0 * (x != 0)))),
    ]
    for view, expected in cases:
        np.testing.assert_allclose(as_numpy(view[:]), expected, 0, 1e-5)
    assert cases[2][0]._matrix.layout is store._matrix.layout


def test_tfidf_agrees_with_scikit_learn(backend, device):
    text = pytest.importorskip("sklearn.feature_extraction.text")
    x, other = counts().astype(float), counts(seed=1).astype(float)
    fitted = text.TfidfTransformer().fit(x[10:])
    view = sl.load(x, device=device).tfidf(fit_rows=slice(10, None))
    np.testing.assert_allclose(exact(view), fitted.transform(x).toarray(), 0, 1e-12)
    applied = view.apply_to(sl.load(other, device=device))
    np.testing.assert_allclose(exact(applied), fitted.transform(other).toarray(), 0, 1e-12)


def test_empty_rows_and_constant_columns_give_zeros(backend, device):
    x = np.array([[0, 0.1, 7], [0, 0.1, 7], [0, 0.1, 7]])
    assert not exact(sl.load(x, device=device).scale()).round(12).any()
    # Equal but for the rounding of each row's factor.
    proportional = sl.load(np.outer(np.arange(1, 50), [1, 2, 7]), device=device)
    assert not exact(proportional.normalize_total(1e4).log1p().scale()).round(9).any()
    for shape in [(3, 4), (1, 4), (0, 4), (3, 0)]:
        store = sl.load(sp.csr_matrix(shape, dtype=np.float32), device=device)
        view = store.tfidf().normalize_total().log1p().scale(max_value=3)
        np.testing.assert_array_equal(exact(view), np.zeros(shape), strict=True)


def test_scaling_a_large_mean_keeps_float32_accuracy(backend, device):
    x = counts().toarray().astype(float) + 60_000
    np.testing.assert_allclose(
        as_numpy(sl.load(x, device=device).scale()[:]), views.scale(x), 0, 1e-5
    )


def recipe(store, rows=None):
    logged = store.normalize_total(fit_rows=rows).log1p().tfidf(fit_rows=rows)
    return logged.select_columns(["g9", "g2", "g30"]).scale(max_value=2, fit_rows=rows) * 2


def test_held_out_rows_have_no_effect_and_apply_to_treats_others_alike(device):
    train, test = counts().toarray(), counts(25, seed=1, high=200).toarray()
    fitted = recipe(named(train, device))
    together = exact(recipe(named(np.vstack([train, test]), device), np.arange(85) < 60))
    np.testing.assert_allclose(together[:60], exact(fitted), 0, 1e-12)
    with_extra = np.hstack([test, np.ones((25, 2))])
    shuffled = named(with_extra, device, np.random.default_rng(0).permutation(39))
    for other in (named(test, device), sl.load(test, device=device), shuffled):
        applied = pickle.loads(pickle.dumps(fitted)).apply_to(other)
        assert applied.var.index.tolist() == ["g9", "g2", "g30"]
        np.testing.assert_allclose(exact(applied), together[60:], 0, 1e-12)


def test_apply_to_fills_a_vocabulary_as_the_view_did(device):
    x = counts().toarray()
    view = named(x, device).select_columns(["g5", "new", "g30"], missing="zero").log1p()
    applied = view.apply_to(named(x, device, slice(20)))
    np.testing.assert_allclose(exact(applied), np.log1p(x[:, [5]]) * [1, 0, 0], 1e-6)


def test_apply_to_fills_a_vocabulary_that_the_fitted_store_had_whole(device):
    x = counts().toarray()
    view = named(x, device).select_columns(["g5", "g30"], missing="zero").log1p()
    applied = view.apply_to(named(x, device, slice(20)))
    np.testing.assert_allclose(exact(applied), np.log1p(x[:, [5]]) * [1, 0], 1e-6)


def test_a_limit_is_not_taken_for_zero_center(device):
    with pytest.raises(TypeError, match="max_value="):
        sl.load(counts(), device=device).scale(10)


def test_apply_to_refuses_what_it_cannot_repeat(device):
    x = counts().toarray()
    store = named(x, device)
    with pytest.raises(KeyError, match="'g36'"):
        recipe(store).apply_to(named(x, device, slice(36)))
    with pytest.raises(ValueError, match=r"37 columns.*36"):
        recipe(store).apply_to(sl.load(x[:, 1:], device=device))
    with pytest.raises(ValueError, match="per-row"):
        (store * np.ones((60, 1))).apply_to(store)


def test_materialize_is_the_way_past_a_chain_that_does_not_fuse(backend, device):
    x = counts().toarray()
    view = sl.load(x, device=device).log1p() * (np.arange(37) % 2)
    for attempt in (view.log1p, lambda: view.data, view.scale().binarize):
        with pytest.raises((ValueError, AttributeError), match=r"materialize\(\)"):
            attempt()
    plain, expected = view.materialize(), np.log1p(x) * (np.arange(37) % 2)
    assert len(plain.data) == np.count_nonzero(expected)
    np.testing.assert_allclose(exact(plain.log1p()), np.log1p(expected), 1e-6)
    for export in (view.scale().materialize, view.scale().to_scipy):
        with pytest.raises(ValueError, match="turns zeros into other values"):
            export()


def test_values_too_large_for_the_output_are_judged_after_the_transform(device):
    store = sl.load(np.array([[1e6, 0], [1, 2]]), device=device)
    for view in (store.log1p(), store.binarize(), store.scale(), store / 100):
        assert view.gather([0, 1], dtype=torch.float16).isfinite().all()
    for view in (store * 0.1, store.log1p() * 1e4, store.binarize() - 7e4):
        with pytest.raises(ValueError, match="float16"):
            view.gather([1], dtype=torch.float16)


def test_statistics_that_are_not_finite_name_their_place(device):
    store = sl.load(np.array([[1, 2], [3, np.inf]]), device=device)
    for step, place in [
        (store.normalize_total, "row 1"),
        (store.tfidf, "row 1"),
        (store.scale, "column 1"),
    ]:
        with pytest.raises(ValueError, match=place):
            step()
