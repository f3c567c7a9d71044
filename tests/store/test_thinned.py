"""`store.thin` and the steps after it, against the same steps on the dense thinned counts."""

import pickle
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import sparseloader as sl
from sparseloader.store import window
from tests import views
from tests.loader.stores import shard_of
from tests.matrices import as_numpy, counts

X = counts(60, 37, density=0.15, high=3)
X[2, :4] = [200, 40, 31, 32]
DENSE, RANGE = X.toarray(), (0.1, 0.7)
ROW_FACTORS, COLUMN_FACTORS = np.arange(60)[:, None] % 5 / 2, np.arange(37) % 4 / 3
CHOSEN = [30, 2, 0, 11, 2, 5, 6, 7]


def epoch_of(view, epoch, batch_size=16, **options):
    """A shuffled epoch's dense rows, back in their order."""
    loader = sl.SparseLoader(view, batch_size, shuffle=True, world_size=1, **options)
    loader.set_epoch(epoch)
    return in_order(loader, view.shape)


def in_order(batches, shape):
    rows = np.full(shape, np.nan)
    for batch in batches:
        x = batch["X"]
        if isinstance(x, tuple):  # tokens that are column numbers, and their values
            x = torch.zeros(len(x[0]), shape[1]).scatter_add_(1, x[0].cpu(), x[1].cpu())
        x = x[:] if isinstance(x, sl.CSRStore) else x.to_dense()
        rows[batch["index"].cpu()] = as_numpy(x)
    return rows


@pytest.fixture(scope="module")
def drawn():
    """The thinned counts of three epochs, from a plain store on the CPU."""
    return [epoch_of(sl.load(X, device="cpu").thin(RANGE), epoch) for epoch in range(3)]


@pytest.fixture
def store(device):
    return sl.load(X, device=device)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def logged(view):
    return view.normalize_total(20).log1p()


def logged_dense(x):
    return np.log1p(views.normalize_total(x, 20))


def test_epochs_are_independent_binomial_draws():
    view = sl.load(np.full((100, 50), 6), device="cpu").thin(0.25)
    first, second = epoch_of(view, 0).ravel(), epoch_of(view, 1).ravel()
    seen = np.bincount(np.minimum(second, 4).astype(int))
    chances = np.diff(stats.binom.cdf([-1, 0, 1, 2, 3, 6], 6, 0.25))
    assert stats.chisquare(seen, chances * second.size).pvalue > 1e-3
    assert stats.pearsonr(first, second).pvalue > 1e-3


def test_only_its_own_seed_and_the_epoch_decide(store, backend, drawn):
    view = store.thin(RANGE)
    np.testing.assert_array_equal(epoch_of(view, 2, batch_size=7, seed=5), drawn[2])
    np.testing.assert_array_equal(as_numpy(view[:]), drawn[0])
    assert (drawn[1] != drawn[2]).any()
    assert (as_numpy(store.thin(RANGE, seed=1)[:]) != drawn[0]).any()


@pytest.mark.parametrize("rate", [0.3, 0.5, 0.8, RANGE, np.linspace(0, 1, 60)], ids=np.size)
def test_the_rest_adds_up_in_every_epoch(store, rate):
    parts = {"kept": store.thin(rate, seed=3), "rest": store.thin(rate, seed=3, rest=True)}
    loader = sl.SparseLoader(parts | {"X": store}, 32, shuffle=True, dtype=torch.int32)
    for batch in [*loader, *loader]:
        assert torch.equal(batch["kept"] + batch["rest"], batch["X"])


def test_a_rate_for_each_row(store):
    rates = np.resize([0, 1, 0.4], 60)
    expected = np.where(rates[:, None] == 0.4, epoch_of(store.thin(0.4), 1), DENSE * rates[:, None])
    for given in (rates, list(rates), pd.Series(rates), torch.tensor(rates[:, None])):
        np.testing.assert_array_equal(epoch_of(store.thin(given), 1), expected)
    np.testing.assert_array_equal(epoch_of(store.thin(rates).take([5, 1]), 1), expected[[5, 1]])


def scaled_as_in_epoch_0(x, first):
    deviation = first.std(0, ddof=1)
    return ((x - first.mean(0)) / np.where(deviation == 0, 1, deviation)).clip(-3, 3)


def tfidf_as_in_epoch_0(x, first):
    x = x * (np.log(61 / (1 + (first != 0).sum(0))) + 1)
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300)


#: Each chain on a view, and on an epoch's counts `x` given those of epoch 0.
CHAINS = {
    "logged": (logged, lambda x, _: logged_dense(x)),
    "to the median": (
        lambda v: v.normalize_total(),
        lambda x, first: views.normalize_total(x, np.median(first.sum(1)[first.any(1)])),
    ),
    "the usual recipe": (
        lambda v: logged(v).select_columns(CHOSEN).scale(max_value=3),
        lambda *both: scaled_as_in_epoch_0(*(logged_dense(x)[:, CHOSEN] for x in both)),
    ),
    "selected first": (
        lambda v: logged(v.select_columns(CHOSEN)),
        lambda x, _: logged_dense(x[:, CHOSEN]),
    ),
    "weighted first": (
        lambda v: logged(v * ROW_FACTORS * COLUMN_FACTORS) * ROW_FACTORS,
        lambda x, _: logged_dense(x * ROW_FACTORS * COLUMN_FACTORS) * ROW_FACTORS,
    ),
    "normalised again": (
        lambda v: logged(v).select_columns(CHOSEN).normalize_total(3),
        lambda x, _: views.normalize_total(logged_dense(x)[:, CHOSEN], 3),
    ),
    "tfidf": (lambda v: v.tfidf(), tfidf_as_in_epoch_0),
    "binarised last": (
        lambda v: logged(v).select_columns(CHOSEN).binarize(),
        lambda x, _: x[:, CHOSEN] != 0,
    ),
    "binarised between": (
        lambda v: logged(v).binarize().normalize_total(1),
        lambda x, _: views.normalize_total(x != 0, 1),
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_later_steps_follow_each_epoch(store, backend, drawn, name):
    chain, by_numpy = CHAINS[name]
    view = chain(store.thin(RANGE))
    assert (drawn[1].any(1) > drawn[0].any(1)).any(), "a row that only epoch 0 left empty"
    assert_close(epoch_of(view, 1), by_numpy(drawn[1], drawn[0]))
    assert_close(as_numpy(view[:]), by_numpy(drawn[0], drawn[0]))
    np.testing.assert_array_equal(epoch_of(view, 0), as_numpy(view[:]))


OUTPUTS = {
    "dense": {},
    "csr": {"output": "csr"},
    "store": {"output": "store"},
    "ranked": {"output": "ranked", "max_length": 37},
    "tokens": {"output": sl.Tokens(37, range(37), select="first")},
}


@pytest.mark.parametrize("tier", ["device", "host", "disk", "corpus"])
@pytest.mark.parametrize("packed", [False, True])
def test_every_layout_tier_and_output(tmp_path, monkeypatch, device, drawn, packed, tier):
    monkeypatch.setattr(window, "CPU_PIECE_NNZ", 200)
    monkeypatch.setattr(window, "DEVICE_PIECE_NNZ", 200)
    folder = sl.convert(X, tmp_path / "store", packed=packed)
    store = sl.load(folder, device="cpu" if tier == "host" else device, mmap=tier == "disk")
    if tier == "corpus":
        head = sl.load(sl.convert(X[:20], tmp_path / "head"), mmap=True, device=device)
        store = (
            sl.concat([head, store.take(slice(20, None))])
            if packed
            else sl.concat([store.take(slice(20)), store.take(slice(20, None))])
        )
    view = logged(store.thin(RANGE))
    for options in OUTPUTS.values():
        assert_close(epoch_of(view, 2, device=device, **options), logged_dense(drawn[2]))
    selected = epoch_of(view.select_columns(CHOSEN), 1, device=device)
    assert_close(selected, logged_dense(drawn[1])[:, CHOSEN])
    assert_close(view.to_scipy().toarray(), logged_dense(drawn[0]))


def test_a_sampler_s_empty_places_are_zeros(store, drawn):
    store.obs["kind"] = np.arange(60) % 7
    sampler = sl.Sets("kind", 4, short="pad")
    loader = sl.SparseLoader(logged(store.thin(RANGE)), 5, sampler=sampler)
    loader.set_epoch(1)
    expected = np.vstack([logged_dense(drawn[1]), np.zeros(37)])
    for batch in loader:
        assert_close(as_numpy(batch["X"]), expected[batch["index"].cpu()])


def test_copies_go_on_drawing_the_same(store, device, drawn):
    view, rows = logged(store.thin(RANGE)), [59, 2, 2, 8]
    expected = logged_dense(drawn[1])
    assert_close(epoch_of(view.take(rows).take([3, 0, 1]), 1), expected[[8, 59, 2]])
    assert_close(epoch_of(pickle.loads(pickle.dumps(view.to("cpu"))).to(device), 1), expected)
    assert_close(epoch_of(view.apply_to(sl.load(X, packed=True, device=device)), 1), expected)


def test_a_shard_s_rows_are_those_of_the_whole(store, drawn):
    shard = shard_of(store, 1, 3)
    view = logged(shard.thin(RANGE))
    assert_close(epoch_of(view, 1), logged_dense(drawn[1])[shard.row_ids])
    assert_close(as_numpy(view.take([4, 0])[:]), logged_dense(drawn[0])[shard.row_ids[[4, 0]]])


def test_workers_and_a_resumed_loader_draw_the_same(drawn):
    view = logged(sl.load(X, device="cpu").thin(RANGE))
    loader, resumed = (sl.SparseLoader(view, 16, shuffle=True) for _ in range(2))
    loader.set_epoch(2)
    workers = torch.utils.data.DataLoader(loader, batch_size=None, num_workers=2)
    assert_close(in_order(workers, X.shape), logged_dense(drawn[2]))
    loader.set_epoch(1)
    begun = list(islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    assert_close(in_order([*begun, *resumed], X.shape), logged_dense(drawn[1]))


def test_all_else_sees_epoch_0(store, device, drawn, tmp_path):
    view, first = store.thin(RANGE), drawn[0]
    epoch_of(view, 1)
    view.save(tmp_path / "saved")
    for fixed in (view.materialize(), sl.load(tmp_path / "saved"), sl.load(view)):
        assert fixed.nnz == view.nnz == np.count_nonzero(first)
        np.testing.assert_array_equal(epoch_of(fixed, 1), first)
    assert_close(as_numpy(sl.ops.column_stats(view).var), first.var(0, ddof=1))
    assert_close(as_numpy(sl.ops.row_stats(view).nnz), (first != 0).sum(1))
    assert_close(as_numpy(logged(view) @ torch.eye(37, device=device)), logged_dense(first))
    assert "view: Thin" in repr(view)
    with pytest.raises(AttributeError, match="materialize"):
        _ = view.data


@pytest.mark.parametrize("other", [-1, 0.5, 2**40 + 1, 2**60 + 1])
def test_counts_among_other_values(device, drawn, other):
    """Their type is that of the store which they were taken from."""
    mixed = sl.load(np.vstack([DENSE.astype(type(other)), np.full(37, other)]), device=device)
    with pytest.raises(ValueError, match="raw counts, whole numbers from 0 to 4,294,967,295"):
        mixed.thin(0.5)
    np.testing.assert_array_equal(epoch_of(mixed.take(slice(60)).thin(RANGE), 1), drawn[1])


@pytest.mark.parametrize(
    ("rate", "error", "message"),
    [
        (1.5, ValueError, "from 0 to 1, and can't be 1.5"),
        (-0.1, ValueError, "can't be -0.1"),
        (np.full(60, np.nan), ValueError, "can't be nan"),
        ((0.2, 50), ValueError, "can't be 50"),
        ((0.9, 0.1), ValueError, "lower one first"),
        ((0.1, 0.2, 0.3), ValueError, r"not a tuple of shape \(3,\)"),
        ([0.1, 0.9], ValueError, "The store has 60 rows"),
        (np.full(37, 0.5), ValueError, "one for each row"),
        ("0.5", TypeError, "not str"),
        (None, TypeError, "not NoneType"),
        (True, TypeError, "not True or False"),
    ],
)
def test_bad_rates(rate, error, message):
    with pytest.raises(error, match=message):
        sl.load(X).thin(rate)


def test_values_near_the_end_of_a_type_warn():
    view = sl.load(np.full((2, 2), 130_000), device="cpu").thin(0.499) * 1.0
    with pytest.warns(UserWarning, match="another epoch's draw may not fit torch.float16"):
        sl.SparseLoader(view, dtype=torch.float16)
    sl.SparseLoader(view.normalize_total(1e4), dtype=torch.float16)


def test_thinned_counts_never_replace_the_folder_that_they_are_read_from(tmp_path):
    folder = sl.convert(X, tmp_path / "store")
    with pytest.raises((ValueError, FileExistsError)):
        sl.load(folder, mmap=True).thin(0.5).save(folder, overwrite=True)
    np.testing.assert_array_equal(as_numpy(sl.load(folder)[:]), DENSE)


def test_refusals():
    store = sl.load(X, obs=pd.DataFrame(index=[f"cell {k}" for k in range(60)]))
    for call, error, message in [
        (lambda: store.thin(0.5, seed=0.5), TypeError, "seed must be an int"),
        (lambda: store.thin(0.5, rest="yes"), TypeError, "True or False"),
        (lambda: store.log1p().thin(0.5), ValueError, "must be the first step"),
        (lambda: store.thin(0.5).select_columns([1]).thin(0.5), ValueError, "thinned already"),
        (lambda: (-store.thin(0.5)).normalize_total(), ValueError, "negative factor"),
        (lambda: store.thin(np.full(60, 0.5)).apply_to(store), ValueError, "rate for each row"),
        (lambda: sl.concat([store.thin(0.5), store]), ValueError, "materialize"),
    ]:
        with pytest.raises(error, match=message):
            call()
    with pytest.warns(UserWarning, match="reindex"):
        store.thin(pd.Series(0.5, store.obs.index[::-1]))
