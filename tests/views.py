"""Each step of a lazy view beside the same step on a dense float64 array."""

import numpy as np

import sparseloader as sl
from tests.matrices import counts


def normalize_total(x, target_sum=None, fit_rows=slice(None)):
    totals = x.sum(1, keepdims=True)
    if target_sum is None:
        fitted = totals[fit_rows]
        target_sum = np.median(fitted[fitted > 0]) if (fitted > 0).any() else 1
    return x / np.where(totals == 0, 1, totals / target_sum)


def tfidf(x, fit_rows=slice(None)):
    fitted = x[fit_rows]
    x = x * (np.log((1 + len(fitted)) / (1 + (fitted != 0).sum(0))) + 1)
    lengths = np.linalg.norm(x, axis=1, keepdims=True)
    return x / np.where(lengths == 0, 1, lengths)


def scale(x, zero_center=True, max_value=None, fit_rows=slice(None)):
    mean, deviation = x[fit_rows].mean(0), x[fit_rows].std(0, ddof=1)
    x = (x - mean * zero_center) / np.where(deviation <= 1e-12 * abs(mean), 1, deviation)
    return x if max_value is None else x.clip(-max_value if zero_center else None, max_value)


#: For each kind of form: how to make it of a store, and of a dense array.
VIEWS = {
    "raw": (lambda s: s, lambda x: x),
    "logged": (lambda s: s.normalize_total(20).log1p(), lambda x: np.log1p(normalize_total(x, 20))),
    "scaled": (lambda s: s.log1p().scale(max_value=2), lambda x: scale(np.log1p(x), max_value=2)),
    "fill clipped": (
        lambda s: s.scale(max_value=0.3) * -2 + 1,
        lambda x: scale(x, max_value=0.3) * -2 + 1,
    ),
}


def view_and_dense(name, device, x=None, **options):
    x = counts() if x is None else x
    of_store, of_array = VIEWS[name]
    return of_store(sl.load(x, device=device, **options)), of_array(x.toarray().astype(float))
