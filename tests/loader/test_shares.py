"""`balance` with `shares`."""

import tracemalloc
from itertools import islice

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import sparseloader as sl
from sparseloader.loader import groups
from sparseloader.loader.samplers import shares
from tests.loader.screens import RARE, store_with
from tests.loader.stores import flat, rows_of, shard_of

PART = np.repeat(["b", "a", None, "c", "a"], [1000, 2000, 100, 60, 2840])
SHARES = {"a": 0.2, "b": 0.5, "c": 0.3}
STORE = store_with(part=PART)


def make(store=STORE, batch_size=1000, **options):
    return sl.SparseLoader(store, batch_size, **{"balance": "part", "shares": SHARES} | options)


def drawn(loader):
    return np.concatenate(rows_of(loader))


@pytest.mark.parametrize("block_size", [1, 8])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (SHARES, [0.2, 0.5, 0.3]),
        (pd.Series({"c": 3, "a": 1, "gone": 0}), [0.25, 0, 0.75]),
        ("equal", [1 / 3] * 3),
    ],
    ids=["dict", "series", "equal"],
)
def test_each_label_gets_its_share_to_within_a_block(given, expected, block_size):
    chosen = np.arange(5999, 399, -1)
    rows = drawn(make(shares=given, block_size=block_size, rows=chosen))
    counts = [(PART[rows] == label).sum() for label in "abc"]
    assert sum(counts) == len(rows) == 5600
    assert rows.min() >= 400
    assert np.abs(counts - 5600 * np.array(expected)).max() <= block_size
    assert len(set(PART[rows[:100]])) == np.count_nonzero(expected)


@pytest.mark.parametrize("block_size", [1, 16])
def test_the_rows_of_a_label_are_equally_likely(block_size):
    sampler = make(block_size=block_size)._share.sampler
    seen = np.stack(
        [np.bincount(sampler.rows(np.arange(6000), e), minlength=6000) for e in range(200)]
    )
    for label, share in SHARES.items():
        own = seen[:, label == PART]
        assert own.sum(0).all()
        # At the ends too, where a block goes round. Epochs are independent, and rows aren't.
        for row in (0, 1, 30, -1):
            assert stats.ttest_1samp(own[:, row], 6000 * share / own.shape[1]).pvalue > RARE


def test_a_block_is_neighbours_that_share_the_label():
    store = store_with(part=np.repeat(["a", "b"], [190_000, 10_000]))
    loader = make(store, 16 * 256, shares={"a": 0.9, "b": 0.1}, block_size=16)
    rows = np.unique(next(iter(loader))["index"])
    runs = np.diff(np.flatnonzero(np.r_[True, np.diff(rows) > 1, True]))
    assert len(runs) > 200
    assert np.sort(runs)[2] >= 16


@pytest.mark.parametrize("block_size", [1, 8])
def test_a_table_of_scattered_labels_gives_the_same_rows(block_size, monkeypatch):
    store = store_with(part=np.random.default_rng(0).permutation(PART))
    by_runs = make(store, block_size=block_size)
    monkeypatch.setattr(shares, "_FEW_RUNS", 100)
    monkeypatch.setattr(groups, "_PIECE", 700)
    by_table = make(store, block_size=block_size)
    assert by_table._share.order.shares.table is not None
    assert rows_of(by_table) == rows_of(by_runs)


def test_long_runs_need_no_table():
    store = store_with(part=pd.Categorical.from_codes(np.arange(10**6) // 10**4, range(100)))
    make(store, shares="equal")
    tracemalloc.start()
    loader = make(store, shares="equal")
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < len(store) / 20
    assert len(loader) == 1000


@pytest.mark.parametrize("block_size", [1, 4])
def test_ranks_resume_under_another_world_size(block_size):
    whole, first = rows_of(make(block_size=block_size)), make(block_size=block_size)
    list(islice(first, 2))
    ranks = [make(batch_size=70, block_size=block_size, rank=r, world_size=3) for r in range(3)]
    for loader in ranks:
        loader.load_state_dict(first.state_dict())
    assert flat(*map(rows_of, ranks)) == flat(whole[2:])
    for other in ({"shares": "equal"}, {"seed": 1}, {"block_size": 2}):
        with pytest.raises(ValueError, match=r"fingerprint.*shares"):
            make(**{"block_size": block_size} | other).load_state_dict(first.state_dict())


def test_draws_are_pinned():
    """Checkpoints depend on these."""
    assert [drawn(make(block_size=size))[:4].tolist() for size in (1, 8)] == [
        [290, 116, 1092, 353],
        [5559, 265, 706, 259],
    ]
    assert make().state_dict()["fingerprint"] == "265f2046fd8f10504985a567190428e2"


def test_shards_need_not_talk():
    shards = [shard_of(STORE, rank, 2) for rank in range(2)]
    state = make(shards[0]).state_dict()
    loader = make(shards[1])
    loader.load_state_dict(state)
    assert (PART[shards[1].row_ids[drawn(loader)]] == "b").sum() == pytest.approx(1500, abs=1)
    with pytest.raises(ValueError, match="fingerprint"):
        make(shards[1], shares="equal").load_state_dict(state)


def test_no_rows_make_an_empty_epoch():
    assert list(make(rows=[])) == []


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"balance": None}, ValueError, "shares needs balance"),
        ({"shares": [0.5, 0.5]}, TypeError, "dict"),
        ({"shares": {"a": "1"}}, TypeError, "numbers"),
        ({"shares": {"a": -1, "b": 2}}, ValueError, "negative"),
        ({"shares": {"a": np.nan}}, ValueError, "NaN"),
        ({"shares": {"a": 0}}, ValueError, "all zero"),
        ({"shares": {"A": 1}}, ValueError, "'A'.*Available: 'a', 'b', 'c'"),
        ({"shares": {"a": 0.7}}, ValueError, "sum to 0.7 and leave out 'b', 'c'"),
        ({"rows": np.arange(3000)}, ValueError, "'c', and `rows` of the store has no"),
        ({"rows": [3000]}, ValueError, "lack one"),
        ({"shares": None, "block_size": 2}, ValueError, "shares='equal'"),
    ],
)
def test_bad_shares(options, error, message):
    with pytest.raises(error, match=message):
        make(**options)


def test_a_state_says_that_a_corpus_has_gained_a_part():
    parts = {name: sl.load(np.eye(4) * (k + 1), device="cpu") for k, name in enumerate("abc")}
    before = sl.SparseLoader(sl.concat({name: parts[name] for name in "ab"}), shuffle=True)
    with pytest.raises(ValueError, match=r"corpus has gained 1 part.*'a', 'b', 'c'"):
        sl.SparseLoader(sl.concat(parts), shuffle=True).load_state_dict(before.state_dict())


def test_labels_as_pandas_gives_them():
    store = store_with(dose=np.float32([0.1, 0.1, 0.1, 1]), kind=["a", None, None, "a"])

    def drawn(**options):
        return next(iter(sl.SparseLoader(store, **options)))["index"].flatten().tolist()

    assert set(drawn(balance="dose", shares={0.1: 1})) <= {0, 1, 2}
    assert drawn(balance=["dose"], shares=store.obs[3:][["dose"]].value_counts()) == [3] * 4
    both = ["dose", "kind"]
    assert set(drawn(sampler=sl.Sets(both, 1), balance=both, shares={(0.1, np.nan): 1})) <= {1, 2}
