"""Which rows `Sets` gives. test_units.py has what a batch makes of them."""

import dataclasses
import runpy
import tracemalloc
from collections import Counter
from math import factorial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import sparseloader as sl
from sparseloader.bench.screens import screen_labels
from sparseloader.loader import groups
from tests.loader.screens import CONTROL, OBS, RARE, ROWS, epoch_of, screen, store_with, units_of
from tests.loader.stores import shard_of

BY = ["celltype", "pert"]
#: Around a set's size, and on both sides of the length past which a list is permuted by a key.
SIZES = [1, 2, 7, 8, 9, 16, 255, 256, 257, 1024, 1025]


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(groups, "_PIECE", 1000)


def loader_of(store, *arguments, batch_size=64, shuffle=True, loader=None, **options):
    sets = sl.Sets(*arguments, **options)
    return sl.SparseLoader(store, batch_size, shuffle=shuffle, sampler=sets, **loader or {})


def draws(loader, epochs):
    """The rows, masks and controls of many epochs, with no batches made."""
    units = np.arange(loader._share.length)
    return [loader._share.sampler.rows(units, epoch) for epoch in range(epochs)]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("size", [1, 8, 100])
@pytest.mark.parametrize("short", ["repeat", "pad", "drop"])
def test_groups_are_cut_into_sets(short, size, shuffle):
    label = np.random.default_rng(0).permutation(np.repeat(np.arange(len(SIZES)), SIZES))
    loader = loader_of(store_with(label=label), "label", size, short=short, shuffle=shuffle)
    rows, mask, _ = epoch_of(loader)
    n_sets = np.array(SIZES) // size if short == "drop" else -(-np.array(SIZES) // size)
    assert np.bincount(label[rows[:, 0]], minlength=len(SIZES)).tolist() == n_sets.tolist()
    assert len(loader) == -(-n_sets.sum() // 64)
    assert ((label[rows] == label[rows[:, :1]]) | (rows < 0)).all()
    assert len(set(rows[mask])) == mask.sum() == (mask.size if short == "drop" else len(label))
    assert np.array_equal(rows < 0, ~mask & (short == "pad"))
    if short == "repeat":  # a row comes twice in a set only if its group has no others
        assert [len(set(one)) for one in rows] == [min(size, SIZES[label[r]]) for r in rows[:, 0]]
    if not shuffle and short != "drop":
        assert rows[mask].tolist() == np.argsort(label, kind="stable").tolist()
    assert np.array_equal(epoch_of(loader)[0], rows) != shuffle


def test_draws_are_pinned():
    """Checkpoints depend on these."""
    store = store_with(pert=["ctrl"] * 300 + ["a"] * 5)
    loader = loader_of(store, "pert", 3, control=CONTROL)
    units = units_of(loader)
    assert [units[0], next(u for u in units if u[0] >= 300)] == [
        [3, 207, 145, 97, 229, 279],
        [302, 304, 303, 136, 243, 141],
    ]
    assert loader.state_dict()["fingerprint"] == "2e6c01311bddde6e96d901bd1f69709f"


def test_every_order_of_a_small_group_is_equally_likely():
    seen = Counter(tuple(d.rows[0]) for d in draws(loader_of(store_with(4), [], 4), 1500))
    assert len(seen) == factorial(4)
    assert stats.chisquare(list(seen.values())).pvalue > RARE


@pytest.mark.parametrize("n", [40, 300])
def test_any_two_rows_meet_equally_often_and_groups_are_unrelated(n):
    loader = loader_of(store_with(half=np.arange(2 * n) // n), "half", 4)
    rows = np.concatenate([d.rows for d in draws(loader, 150)])
    gaps = (rows[:, 1] - rows[:, 0]) % n
    assert stats.chisquare(np.bincount(gaps, minlength=n)[1:]).pvalue > RARE
    first = epoch_of(loader)[0]
    assert len({frozenset(one % n) for one in first}) == len(first)


def test_groups_are_those_of_pandas():
    rng = np.random.default_rng(0)
    obs = {
        "text": rng.choice(["a", "b", None], 3000),
        "dose": rng.choice([0.1, 1, np.nan], 3000),
        "flag": rng.random(3000) < 0.5,
        # With these, the combinations don't fit in 64 bits.
        **{k: pd.Categorical(rng.choice([0, 69_999], 3000), range(70_000)) for k in "wxyz"},
    }
    chosen = rng.permutation(3000)[:2500]
    store = store_with(**obs)
    rows, mask, _ = epoch_of(loader_of(store, list(obs), 50, loader={"rows": chosen}))
    expected = store.obs.iloc[chosen].groupby(list(obs), observed=True, dropna=False).ngroup()
    found = {frozenset(one[counts]) for one, counts in zip(rows, mask, strict=True)}
    assert found == {frozenset(part.index) for _, part in expected.groupby(expected)}


@pytest.mark.parametrize(
    ("options", "agree"),
    [({}, ["celltype"]), ({"match": []}, []), ({"match": ["plate"]}, ["plate"])],
    ids=str,
)
def test_partners_are_uniform_among_the_matching_controls(options, agree):
    chosen = np.arange(10, ROWS)
    loader = loader_of(screen(), BY, 4, control=CONTROL, loader={"rows": chosen}, **options)
    rows, _, controls = map(np.concatenate, zip(*draws(loader, 40), strict=True))
    pool = OBS.groupby(agree, observed=True).ngroup().to_numpy() if agree else np.zeros(ROWS)
    for one in np.unique(pool):
        expected = chosen[(OBS["pert"].iloc[chosen] == "ctrl") & (pool[chosen] == one)]
        found, seen = np.unique(controls[pool[rows] == one], return_counts=True)
        assert found.tolist() == expected.tolist()
        assert stats.chisquare(seen).pvalue > RARE


def test_partners_are_independent_and_change_without_shuffle():
    loader = loader_of(store_with(pert=["ctrl"] * 8), "pert", 4, control=CONTROL, shuffle=False)
    controls = np.stack([drawn.controls.ravel() for drawn in draws(loader, 800)])
    for a, b in [
        (controls[:, 0], controls[:, 1]),
        (controls[:, 0], controls[:, 4]),
        (controls[1:, 0], controls[:-1, 0]),
    ]:
        assert stats.chisquare(np.bincount(8 * a + b, minlength=64)).pvalue > RARE


def test_only_rows_without_a_control_fall_back():
    store = store_with(pert=list("cccxxxx"), kind=list("aabaabb"), plate=[1, 2, 1, 1, 3, 1, 2])
    options = {"control": {"pert": "c"}, "match": ["kind", "plate"]}
    rows, _, controls = map(
        np.concatenate,
        zip(*draws(loader_of(store, "pert", 1, fallback="kind", **options), 30), strict=True),
    )
    partners = [set(controls[rows == row]) for row in range(7)]
    assert partners == [{0}, {1}, {2}, {0}, {0, 1}, {2}, {2}]
    with pytest.raises(
        ValueError,
        match=r"for \(kind='a', plate=3\), \(kind='b', plate=2\)\. "
        r"These groups need one: \(pert='x'\)\.",
    ):
        loader_of(store, "pert", 1, **options)
    with pytest.raises(ValueError, match=r"for \(plate=3\)\."):
        loader_of(store, "pert", 1, fallback="plate", **options)


@pytest.mark.parametrize(
    ("control", "expected"),
    [
        ({"guide": ["n1", "n2"]}, {0, 1}),
        ({"guide": None}, {3}),
        ({"dose": 0.1}, {1, 2}),
        ({"dose": 0}, {0}),
        ({"flag": np.True_}, {0, 2}),
        ({"flag": True, "dose": [0.1, 5]}, {2}),
    ],
    ids=str,
)
def test_ways_to_name_controls(control, expected):
    dose, flag = np.array([0, 0.1, 0.1, 5], np.float32), [True, False, True, False]
    store = store_with(guide=["n1", "n2", "g", None], dose=dose, flag=flag)
    assert set(epoch_of(loader_of(store, [], 64, control=control))[2].ravel()) == expected


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (("nope", 2), {}, KeyError, "no column 'nope'.*'celltype'"),
        ((np.arange(ROWS), 2), {}, TypeError, "names of obs columns"),
        (("pert", 0), {}, ValueError, "size must be at least 1"),
        (("pert", 2.0), {}, TypeError, "size must be an int"),
        (("pert", 2**31 - 1), {}, MemoryError, "batch_size"),
        (("pert", 2), {"short": "fill"}, ValueError, "'repeat', 'pad', 'drop'"),
        (("pert", 2), {"match": "plate"}, ValueError, "give control="),
        (("pert", 2), {"control": "ctrl"}, TypeError, "must be a dict"),
        (("pert", 2), {"control": {"pert": "Ctrl"}}, ValueError, "'Ctrl'.*Available: 'ctrl'"),
        (("pert", 2), {"control": CONTROL, "match": "nope"}, KeyError, "no column 'nope'"),
        (
            ("pert", 2),
            {"control": CONTROL, "loader": {"rows": OBS["pert"] == "gene1"}},
            ValueError,
            r"`rows` of the store, there is no control row.*\(pert='gene1'\).*split",
        ),
        (("pert", 2), {"loader": {"weights": np.ones(ROWS)}}, ValueError, "balance and shares"),
        (("pert", 2), {"loader": {"balance": "plate"}}, ValueError, r"\(pert=.*differ in 'plate'"),
        (("pert", 2), {"loader": {"obs": {"mask": "pert"}}}, ValueError, "two entries.*'mask'"),
    ],
)
def test_what_is_refused(arguments, options, error, message):
    with pytest.raises(error, match=message):
        loader_of(screen(), *arguments, **options)


def test_no_sets_make_an_empty_epoch():
    for options in ({"loader": {"rows": []}, "control": CONTROL}, {"short": "drop"}):
        loader = loader_of(screen(), BY, 1000, **options)
        assert (len(loader), list(loader)) == (0, [])


def test_a_shard_names_the_controls_that_it_lacks():
    store = store_with(pert=list("cxxx"), kind=list("aaaa"))
    (without,) = (s for s in (shard_of(store, r, 2) for r in range(2)) if 0 not in s.row_ids)
    with pytest.raises(ValueError, match=r"shard \d of 2.*kind='a', pert='x'.*own controls"):
        loader_of(without, ["kind", "pert"], 2, control={"pert": "c"}, loader={"world_size": 1})


def test_groups_equally_often():
    label = np.repeat([0, 1, 2, np.nan], [1000, 12, 1, 187])
    loader = loader_of(
        store_with(label=label), "label", 4, shuffle=False, loader={"balance": "label"}
    )
    rows, mask, _ = epoch_of(loader)
    drawn = label[rows[:, 0]]
    assert len(rows) == 250 + 3 + 1 + 47
    assert set(Counter(drawn).values()) == {100, 101}
    assert set(drawn[:20]) == {0, 1, 2}
    assert (label[rows] == drawn[:, None]).all()
    assert (
        [len(set(one)) for one in rows]
        == mask.sum(1).tolist()
        == np.where(drawn == 2, 1, 4).tolist()
    )
    assert len({frozenset(one) for one in rows[drawn == 1]}) > 70  # fresh sets, not the same three


def test_labels_of_groups_in_shares():
    donor = np.repeat([0, 1, 2, 3], [600, 300, 98, 2])
    store = store_with(donor=donor, sick=np.array(list("nnyy"))[donor])
    options = {"balance": "sick", "shares": {"n": 0.3, "y": 0.7}}
    rows = epoch_of(loader_of(store, "donor", 5, short="drop", loader=options))[0]
    np.testing.assert_allclose(
        np.bincount(donor[rows[:, 0]]), 199 * np.array([0.2, 0.1, 0.7]), atol=1
    )
    options = {"balance": ["sick", "donor"], "shares": {("y", 3): 1}}
    assert set(epoch_of(loader_of(store, "donor", 5, loader=options))[0].ravel()) == {998, 999}


@pytest.mark.parametrize("held_out", [None, "pert"])
def test_a_split_gives_every_part_controls(held_out):
    obs = screen_labels(4000, n_types=3, n_perts=21)
    store = store_with(**obs)
    parts = sl.split(store, [0.75, 0.25], groups=held_out, stratify="celltype", control=CONTROL)
    assert sorted(np.concatenate(parts)) == list(range(4000))
    train, test = (obs.iloc[part] for part in parts)
    if held_out:
        assert set(train["pert"]) & set(test["pert"]) == {"ctrl"}
    assert len(test) == pytest.approx(1000, abs=100 if held_out else 2)
    found, every = (one.query("pert == 'ctrl'")["celltype"].value_counts() for one in (test, obs))
    assert ((found - every / 4).abs() < 1).all()
    for part in parts:
        controls = epoch_of(loader_of(store, BY, 8, control=CONTROL, loader={"rows": part}))[2]
        assert set(controls.ravel()) <= set(part)


def test_building_takes_few_bytes_a_row(monkeypatch):
    monkeypatch.setattr(groups, "_PIECE", 1 << 13)
    store = store_with(**screen_labels(300_000, n_types=3, n_perts=100))
    options = {"control": CONTROL, "match": ["celltype", "plate"], "fallback": "celltype"}
    builds = {
        24: lambda: loader_of(store, BY, 64, **options),
        16: lambda: sl.split(store, [0.9, 0.1], groups="pert", stratify="celltype"),
        15: lambda: sl.split(store, [0.9, 0.1], stratify="celltype"),
        14: lambda: sl.SparseLoader(store, balance="pert"),
    }
    for most, build in builds.items():
        build()
        tracemalloc.start()
        build()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < most * len(store)


def test_the_script_recovers_known_effects(monkeypatch, capsys):
    script = str(Path(__file__).parents[2] / "scripts" / "train_sets.py")
    monkeypatch.setattr("sys.argv", [script, "--cells=8000"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(script, run_name="__main__")
    assert "120 of the 120" in capsys.readouterr().out


def test_a_copy_with_other_groups_matches_on_those():
    sets = dataclasses.replace(sl.Sets("pert", 4, control=CONTROL), by=["celltype", "pert"])
    batch = next(iter(sl.SparseLoader(screen(), sampler=sets, obs="celltype")))
    assert batch["celltype"].tolist() == batch["control"]["celltype"].tolist()
