import numpy as np
import pandas as pd
import pytest
import torch

import sparseloader as sl
from tests.matrices import as_numpy, counts
from tests.views import VIEWS, view_and_dense

LABELS = np.random.default_rng(0).choice(np.array(["t", "b", "nk", None]), 60)
LABELS[7] = "alone"


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("func", ["sum", "mean", "var", "count_nonzero"])
def test_agrees_with_pandas_in_category_order(backend, small_blocks, device, name, func):
    labels = pd.Categorical(LABELS, categories=["t", "unused", "nk", "alone", "b"])
    view, x = view_and_dense(name, device, obs={"type": labels})
    frame = pd.DataFrame(x != 0 if func == "count_nonzero" else x)
    expected = frame.groupby(labels, observed=False).agg(func.replace("count_nonzero", "sum"))
    result = sl.ops.aggregate(view, "type", func)
    assert result.dtype == (torch.int64 if func == "count_nonzero" else torch.float64)
    np.testing.assert_allclose(as_numpy(result), expected.fillna(0), 0, 1e-11)


def test_other_labels_are_sorted(device):
    store, x = view_and_dense("raw", device)
    numbers = (np.arange(60) * 7 % 3 - 1) * 10
    expected = [x[numbers == label].sum(0) for label in (-10, 0, 10)]
    names = np.array(["a", "b", "c"])[numbers // 10 + 1]
    for by in (numbers, numbers.tolist(), torch.tensor(numbers), pd.Series(names), list(names)):
        np.testing.assert_array_equal(as_numpy(sl.ops.aggregate(store, by)), expected)
    assert sl.ops.aggregate(store, [None] * 60).shape == (0, 37)
    assert sl.ops.aggregate(store.take([]), []).shape == (0, 37)


def test_bad_arguments_list_the_choices(device):
    store = sl.load(counts(), device=device, obs={"type": LABELS})
    with pytest.raises(KeyError, match="Available: 'type'"):
        sl.ops.aggregate(store, "kind")
    with pytest.raises(ValueError, match="'sum', 'mean'"):
        sl.ops.aggregate(store, "type", "median")
    with pytest.raises(ValueError, match=r"60 rows.*\(59,\)"):
        sl.ops.aggregate(store, LABELS[1:])
