"""Epochs, `set_epoch` and saved states, in one process."""

import json
from itertools import islice

import numpy as np
import pytest

import sparseloader as sl
from tests.loader.stores import flat, labelled, rows_of


@pytest.fixture
def make(device):
    store, _ = labelled(device=device)
    return lambda **options: sl.SparseLoader(
        **{"store": store, "batch_size": 10, "shuffle": True, **options}
    )


@pytest.fixture
def epochs(make):
    loader = make()
    return [rows_of(loader) for _ in range(4)]


def state_after(loader, n_batches):
    list(islice(loader, n_batches))
    return json.loads(json.dumps(loader.state_dict()))


def test_each_pass_is_the_next_epoch(make, epochs):
    assert len({str(epoch) for epoch in epochs}) == 4
    loader = make()
    unused = iter(loader)
    assert rows_of(islice(loader, 1)) == epochs[0][:1]
    assert rows_of(loader) == epochs[1]
    assert rows_of(unused) == epochs[2]
    assert rows_of(make(seed=1)) not in epochs


def test_set_epoch_holds_until_a_pass_completes(make, epochs):
    loader = make()
    early = iter(loader)
    loader.sampler.set_epoch(2)
    assert rows_of(islice(early, 3)) == rows_of(islice(loader, 3)) == epochs[2][:3]
    assert rows_of(islice(loader, len(loader))) == epochs[2]  # never asked for one more
    assert rows_of(loader) == epochs[3]
    loader.set_epoch(0)
    assert rows_of(loader) == epochs[0]


def test_two_passes_at_once_are_independent(make, epochs):
    loader = make()
    pairs = list(zip(loader, loader, strict=True))
    assert [rows_of(one) for one in zip(*pairs, strict=True)] == epochs[:2]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": False},
        {"drop_last": True},
        {"min_batch_size": 9},
        {"balance": "kind"},
        {"block_size": 4},
        {"rows": np.arange(5, 90, 2)},
        {"rank": 1, "world_size": 3, "min_batch_size": 7},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_same_batches_follow_any_state(make, options):
    whole = make(**options)
    first, second = rows_of(whole), rows_of(whole)
    for done in range(len(first)):
        loader = make(**options)
        loader.load_state_dict(state_after(make(**options), done))
        assert len(loader) == len(first)
        assert [rows_of(loader), rows_of(loader)] == [first[done:], second]


@pytest.mark.parametrize("set_first", [False, True])
def test_set_epoch_of_the_saved_epoch_keeps_the_place(make, epochs, set_first):
    state, loader = state_after(make(), 4), make()
    if set_first:
        loader.set_epoch(0)
    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert loader.state_dict() == state
    assert rows_of(loader) == epochs[0][4:]
    loader.load_state_dict(state)
    loader.set_epoch(2)
    assert rows_of(loader) == epochs[2]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("beyond", [0, 1])
def test_a_state_after_the_last_batch(make, epochs, drop_last, beyond):
    saved = make(drop_last=drop_last)
    state, second = state_after(saved, len(saved) + beyond), epochs[1][: len(saved)]
    for named, expected in [(None, [second]), (0, [[], second]), (1, [second])]:
        loader = make(drop_last=drop_last)
        loader.load_state_dict(state)
        if named is not None:
            loader.set_epoch(named)
        assert [rows_of(loader) for _ in expected] == expected


@pytest.mark.parametrize("worlds", [(2, 3, 1), (3, 1, 2), (1, 4, 4)])
def test_no_row_is_lost_or_repeated_across_world_sizes(make, worlds):
    state, seen = make().state_dict(), []
    for world_size, n_steps in zip(worlds, (2, 1, None), strict=True):
        ranks = [make(batch_size=7, rank=r, world_size=world_size) for r in range(world_size)]
        for loader in ranks:
            loader.load_state_dict(state)
            seen.append(rows_of(islice(loader, n_steps)))
        state = ranks[0].state_dict()
        assert all(loader.state_dict() == state for loader in ranks)
        assert state["position"] == len(flat(*seen))
        assert len(set(map(len, seen[-world_size:]))) == 1
    assert flat(*seen) == list(range(103))


def test_a_tail_too_short_for_the_new_world_is_an_error_each_time(make):
    loader = make(rank=0, world_size=4)
    loader.load_state_dict(state_after(make(), 10))
    for _ in range(2):
        with pytest.raises(ValueError, match="drop_last"):
            next(iter(loader))


def test_another_fingerprint_is_refused(make, device):
    state = state_after(make(), 3)
    store, dense = labelled(device=device)
    dense[2, 0] += 1
    others = [
        {"seed": 1},
        {"shuffle": False},
        {"rows": np.arange(103)[::-1]},
        {"balance": "kind"},
        {"block_size": 2},
        {"store": sl.load(dense.numpy(), device=device)},
        {"store": store.take(np.arange(103)[::-1])},
    ]
    for options in others:
        with pytest.raises(ValueError, match="fingerprint"):
            make(**options).load_state_dict(state)
    same = make(store=store.to("cpu").log1p(), batch_size=4)
    same.load_state_dict(state)
    assert len(flat(rows_of(same))) == 73


def test_a_state_from_version_1_still_loads(device):
    loader = sl.SparseLoader(sl.load(np.eye(10), device=device), 4, shuffle=True)
    loader.load_state_dict(
        {"version": 1, "epoch": 1, "position": 4, "fingerprint": "9c65bc199344902bc975b939a1890581"}
    )
    assert rows_of(loader) == [[1, 8, 6, 9], [3, 7]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"position": 104}, "damaged"),
        ({"epoch": -1}, "damaged"),
        ({"position": "3"}, "damaged"),
    ],
)
def test_bad_states(make, change, message):
    with pytest.raises(ValueError, match=message):
        make().load_state_dict(make().state_dict() | change)
    with pytest.raises(ValueError, match="lacks"):
        make().load_state_dict({})
