import operator

import numpy as np
import pandas as pd
import pytest
import torch

import sparseloader as sl
from tests.matrices import as_numpy, counts
from tests.views import view_and_dense

PER_COLUMN = np.linspace(-2, 3, 37) + 0.01
PER_ROW = np.linspace(-1, 4, 60)[:, None] + 0.01


@pytest.fixture
def store(device):
    return sl.load(counts(), device=device)


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor, np.ndarray.tolist])
def test_arithmetic_broadcasts_as_numpy_does(device, kind):
    store, x = view_and_dense("logged", device)
    for value in (np.array(2.5), PER_COLUMN, PER_COLUMN[None], PER_ROW):
        shifts = [] if value is PER_ROW else [operator.add, operator.sub]
        for apply in (operator.mul, operator.truediv, *shifts):
            result = apply(store, kind(value))[:]
            np.testing.assert_allclose(as_numpy(result), apply(x, value), 1e-5, 1e-6)
            if apply is not operator.truediv:
                result = apply(kind(value), store)[:]
                np.testing.assert_allclose(as_numpy(result), apply(value, x), 1e-5, 1e-6)


def test_torch_and_numpy_functions_give_views(store):
    x, vector = counts().toarray(), torch.tensor(PER_COLUMN)
    cases = [
        (torch.log1p(store), np.log1p(x)),
        (np.log1p(store), np.log1p(x)),
        (torch.neg(store), -x),
        (torch.div(store, 4), x / 4),
        (torch.sub(vector, store), PER_COLUMN - x),
        (np.subtract(store, PER_COLUMN), x - PER_COLUMN),
        (np.float32(3) * store, 3 * x),
        (pd.Series(PER_COLUMN) * store, PER_COLUMN * x),
    ]
    for view, expected in cases:
        assert view._matrix.layout is store._matrix.layout
        np.testing.assert_allclose(as_numpy(view[:]), expected, 1e-5, 1e-6)
    product = torch.matmul(store, vector.to(store.device))
    np.testing.assert_allclose(as_numpy(product), x @ PER_COLUMN)


def test_a_flat_vector_is_per_column_on_a_square_store(device):
    store = sl.load(np.ones((2, 2)), device=device)
    assert (store * [2, 3])[:].tolist() == [[2, 3], [2, 3]]
    assert (store * [[2], [3]])[:].tolist() == [[2, 2], [3, 3]]


def test_a_view_keeps_its_own_copy_of_an_operand(store):
    factor = torch.ones(37, dtype=torch.float64, device=store.device)
    view = store * factor
    factor.zero_()
    assert torch.equal(view[:], store[:])


REFUSED = """
    np.asarray(s); np.array([s,s]); np.exp(s); np.sum(s); np.add.reduce(s); np.concatenate([s,s]);
    np.ones(37)/s; np.log1p(s,out=np.ones(s.shape)); torch.exp(s); torch.sum(s); torch.cat([s,s]);
    torch.tensor(s); torch.as_tensor(s); torch.add(s,1,alpha=2); torch.div(torch.ones(37),s);
    torch.nn.functional.relu(s,True); list(s); reversed(s); s/s; s**s; 1/s; 2**s; s//2; s%2;
    s>0; s!=0; s==0; s==torch.ones(37); s*1j; s*'a'; s*counts()
"""


@pytest.mark.parametrize("expression", [text.strip() for text in REFUSED.split(";")])
def test_anything_else_is_refused_with_the_way_out(store, monkeypatch, expression):
    monkeypatch.delattr(sl.CSRStore, "gather")
    with pytest.raises(TypeError, match=r"store\[rows\].*to_scipy"):
        eval(expression, globals(), {"s": store})


@pytest.mark.parametrize("name", ["toarray", "to_dense", "T", "sum"])
def test_array_methods_are_absent_and_name_the_way_out(store, name):
    with pytest.raises(AttributeError, match=rf"no `{name}`.*store\[rows\].*to_scipy"):
        getattr(store, name)


def test_other_attribute_errors_keep_their_message(store):
    with pytest.raises(AttributeError, match="no attribute 'shap'"):
        _ = store.shap
    with pytest.raises(ValueError, match=r"materialize\(\)"):
        _ = store.log1p().indptr


def test_stores_are_still_found_in_lists_and_sets(store):
    assert store in [None, store * 2, store]
    assert store != store * 1
    assert len({store, store, store * 2}) == 2


def test_bad_operands(store):
    with pytest.raises(ValueError, match=r"\(60,\).*\(60, 37\)"):
        store * np.ones(60)
    with pytest.raises(ValueError, match=f"{store.device}.*meta"):
        store * torch.ones(37, device="meta")
    with pytest.raises(ValueError, match="per-row"):
        store + PER_ROW
    with pytest.raises(ValueError, match="no gradient"):
        store * torch.ones(37, requires_grad=True)
    for make in (lambda: store / 0, lambda: store + np.nan, lambda: store * 1e200 * 1e200):
        with pytest.raises(ValueError, match="finite"):
            make()
