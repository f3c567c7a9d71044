"""Functions of a store's values and arithmetic between stores, against torch on dense rows."""

import math
import operator
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from torch.nn import functional

import sparseloader as sl
from sparseloader.store.views import entrywise
from sparseloader.store.views.functions import FUNCTIONS
from tests.loader.stores import shard_of
from tests.matrices import counts
from tests.store.test_peak_memory import Peak
from tests.tiers import TIERS, on_tier

X, Y = counts(), counts(seed=1, density=0.4)
ARGUMENTS = {
    "clamp": (-0.2, 0.3),
    "clamp_max": (0.3,),
    "clamp_min": (-0.2,),
    "fmod": (0.3,),
    "pow": (3,),
    "remainder": (0.3,),
    "threshold": (0.3, 0),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setitem(entrywise.BLOCK_NNZ, "cpu", 200)
    monkeypatch.setattr(entrywise, "_DEVICE_BLOCK_NNZ", 200)


def dense(x):
    return torch.from_numpy(x.toarray())


def assert_holds(store, expected):
    """Also that its rows are canonical."""
    found = store.to_scipy()
    assert found.has_canonical_format
    assert found.data.all()
    np.testing.assert_allclose(found.toarray(), np.asarray(expected.cpu()), 1e-6, 1e-7)


def test_every_function_and_method(device):
    view = sl.load(X, device=device) * np.linspace(-0.1, 0.1, 37)
    for name, function in FUNCTIONS.items():
        args = ARGUMENTS.get(name, ())
        assert_holds(function(view, *args), function(view[:], *args))
        if hasattr(torch.Tensor, name):
            assert_holds(getattr(view, name)(*args), function(view[:], *args))


SPELLINGS = """
    abs(-s); s**2; s**0.5; s**np.float32(2); s**torch.tensor(2); +s; np.sqrt(s); np.power(s,3);
    np.arcsinh(s); np.clip(s,0,4); np.clip(s,a_min=None,a_max=4); np.round(s/7,1); np.minimum(4,s);
    torch.clip(s,max=4); torch.special.expm1(s/9); torch.sqrt(input=s); torch.nn.ReLU()(s*-1);
    functional.gelu(s,approximate='tanh'); torch.minimum(s,torch.tensor(4.)); np.multiply(s,s)
"""


@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_other_spellings():
    store, known = sl.load(X, device="cpu"), {"np": np, "torch": torch, "functional": functional}
    for text in map(str.strip, SPELLINGS.split(";")):
        assert_holds(eval(text, known, {"s": store}), eval(text, known, {"s": dense(X)}))
    assert_holds(store.map(np.sqrt), dense(X).sqrt())


def test_numpy_functions_that_are_no_ufuncs():
    x = np.array([[0, np.nan, -2.5], [np.inf, 0, 1.5]], np.float32)
    store = sl.load(x, device="cpu")
    np.testing.assert_array_equal(np.nan_to_num(store)[:], np.nan_to_num(x))
    assert np.nan_to_num(store, nan=7, posinf=9)[:].tolist() == [[0, 7, -2.5], [9, 0, 1.5]]
    np.testing.assert_array_equal(np.fix(store)[:], np.trunc(x))


@pytest.mark.parametrize("tier", TIERS)
def test_every_tier(tier, device, tmp_path):
    store = on_tier(tier, X, device, tmp_path)
    other = sl.load(Y, device=store.device)
    assert_holds(store.map(lambda x: x.mul_(x > 4)), dense(X) * (dense(X) > 4))
    assert_holds(store + other, dense(X + Y))
    assert_holds(other * store.log1p(), dense(Y) * dense(X).log1p())
    assert_holds(store, dense(X))
    assert store.sqrt()._matrix.shard is store._matrix.shard


@pytest.mark.parametrize(
    "apply", [operator.add, operator.sub, operator.mul, torch.maximum, torch.minimum]
)
def test_arithmetic_between_stores(apply, backend, device):
    odd = Y.copy()
    odd.data[:3] = np.inf, np.nan, -0.5
    for x, y in [(X, odd), (X, X), (X * 0, Y), (Y, X * 0), (X[:0], Y[:0]), (X[:, :0], Y[:, :0])]:
        result = apply(sl.load(x, device=device), sl.load(y, device=device))
        assert_holds(result, apply(dense(x), dense(y)))


@pytest.mark.parametrize("width", [60_000, 2**31 - 1])
def test_the_last_columns_of_wide_stores(width, device):
    x, y = (
        sp.csr_matrix(([1, 2, 3], columns, [0, 1, 3]), (2, width))
        for columns in ([width - 1, 0, width - 2], [width - 1, 5, width - 1])
    )
    found = (sl.load(x, device=device) + sl.load(y, device=device)).to_scipy()
    assert (found != x + y).nnz == 0


@pytest.mark.parametrize("value", [255, -128, 65_535, 2**26 + 1])
def test_integers_stay_exact(value, device):
    store = sl.load(np.array([[value, 0]]), device=device)
    cases = [
        (store + store, 2 * value),
        (store * store, value**2),
        (store**2, value**2),
        (store.map(lambda x: x * -3), -3 * value),
        (sl.load(np.array([[1, 0]]), device=device) - store, 1 - value),
        (abs(store), abs(value)),
    ]
    for result, expected in cases:
        assert result.to_scipy().data.tolist() == [expected]
    assert abs(store).sqrt().dtype == torch.float32


def test_whole_arrays_on_the_device(device):
    seen = []
    sl.load(X, device=device).map(lambda x: seen.append((len(x), x.device)) or x)
    assert len(seen) <= 4 + X.nnz // 200
    assert {where for _, where in seen} == {device}


def test_a_centred_view_is_taken_if_its_zeros_come_back(device):
    store = sl.load(X, device=device)
    assert_holds(torch.relu(store.scale()), store.scale()[:].relu())
    assert_holds((store + 1).map(torch.log), dense(X).log1p())
    with pytest.raises(ValueError, match="zeros are -"):
        abs(store.scale())
    with pytest.raises(ValueError, match="turns zeros into other values"):
        store + store.scale()


def test_bad_functions():
    store, weight = sl.load(X, device="cpu"), torch.ones((), requires_grad=True)
    cases = [
        (torch.exp, "turns 0 into 1"),
        (lambda x: x / x, "turns 0 into nan"),
        (lambda x: x - x.mean(), "each value on its own"),
        (torch.sum, "one value for each"),
        (lambda x: x * weight, "no gradient"),
        (math.sqrt, "many of the store's values at once"),
    ]
    for fn, message in cases:
        with pytest.raises(ValueError, match=message):
            store.map(fn)
    for power in (0, -1):
        with pytest.raises(ValueError, match="would be dense"):
            store**power
    with pytest.raises(TypeError, match="fixed numbers"):
        store**weight


def named(x, rows, columns):
    obs, var = (pd.DataFrame(index=[f"n{k}" for k in names]) for names in (rows, columns))
    return sl.load(x, device="cpu", obs=obs, var=var)


def test_names_are_matched_or_the_user_is_told():
    rng, first = np.random.default_rng(0), named(X, range(60), range(37))
    rows, columns = rng.permutation(60), rng.permutation(37)
    second = named(Y[rows][:, columns], rows, columns)
    assert_holds(first - second, dense(X - Y))
    assert_holds(first + second.normalize_total(), first[:] + sl.load(Y).normalize_total()[:].cpu())
    assert (first - second).obs.index.equals(first.obs.index)
    with pytest.warns(UserWarning, match="rows are paired by position.*'n0' meets 'n1'"):
        first + named(Y, range(1, 61), range(37))
    with pytest.warns(UserWarning, match="columns are paired by position"):
        first + named(Y, range(60), range(1, 38))
    with pytest.raises(ValueError, match=r"\(60, 37\) and \(5, 37\)"):
        first + first.take(slice(5))
    with pytest.raises(ValueError, match="shards with different rows"):
        shard_of(first, 0, 2) + shard_of(first, 1, 2)


def test_a_thinned_view_gives_epoch_0(device):
    store = sl.load(X, device=device)
    assert_holds(store.thin(0.5) + store.thin(0.5, rest=True), dense(X))
    assert_holds(store.thin(0.5).sqrt(), store.thin(0.5)[:].sqrt())


def test_functions_are_steps_of_a_chain():
    store, other = sl.load(X, device="cpu"), sl.load(Y, device="cpu")
    view = store.map(lambda x: x * x).clamp(max=50).log1p()
    assert_holds(view.apply_to(other), dense(Y).square().clamp(max=50).log1p())
    copy = pickle.loads(pickle.dumps(view))
    assert_holds(copy, view[:])
    with pytest.raises(ValueError, match="pickled"):
        copy.apply_to(other)
    for cut in (store.sqrt().materialize(), store.sqrt() + store):
        with pytest.warns(UserWarning, match="only the steps after"):
            cut.log1p().apply_to(other)


def test_memory_is_that_of_the_result(monkeypatch):
    monkeypatch.setitem(entrywise.BLOCK_NNZ, "cpu", 1 << 14)
    a, b = (sl.load(counts(2000, 2000, seed=seed), device="cpu") for seed in (0, 1))
    for make in (a.sqrt, lambda: a + b):
        make()
        with Peak() as peak:
            result = make()
        # Joining reserves the result beside its pieces.
        assert peak.n_bytes < 2 * result.nbytes + 100 * 2**14


def test_what_frameworks_ask_for():
    store = sl.load(X, device="cpu")
    assert (store.ndim, store.dim(), np.ndim(store), np.size(store)) == (2, 2, 2, 60 * 37)
    assert (store.size(), store.size(0), store.size(-1)) == (torch.Size([60, 37]), 60, 37)
    assert store.dtype == store.log1p().dtype == store[:].dtype
    assert sl.load(np.array([[0.1]]), device="cpu").dtype == torch.float64
    with pytest.raises(IndexError, match="2 axes"):
        store.size(2)
    row, label = torch.utils.data.TensorDataset(store, torch.arange(60))[2]
    assert (row.tolist(), label) == (dense(X)[2].tolist(), 2)
