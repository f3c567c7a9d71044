"""Loaders over shards, where the ranks needn't talk. test_ranks.py has the rest."""

from itertools import islice

import numpy as np
import pytest
import torch

import sparseloader as sl
from tests.loader.stores import flat, labelled, rows_of, shard_of


@pytest.fixture
def shards(device):
    store, _ = labelled(device=device)
    return [shard_of(store, rank, 3) for rank in range(3)]  # of 35, 34 and 34 rows


def loaders(shards, batch_size=17, **options):
    return [sl.SparseLoader(shard, batch_size, shuffle=True, **options) for shard in shards]


@pytest.mark.parametrize("block_size", [1, 4])
def test_each_row_comes_once_in_equally_many_steps(shards, block_size):
    _, dense = labelled()
    ranks = [list(loader) for loader in loaders(shards, obs="number", block_size=block_size)]
    assert [list(map(len, rows_of(r))) for r in ranks] == [[12, 12, 11], *[[12, 11, 11]] * 2]
    assert rows_of(ranks[1]) != rows_of(ranks[2])
    for shard, batches in zip(shards, ranks, strict=True):
        assert flat(rows_of(batches)) == list(range(len(shard)))
        assert all(torch.equal(b["X"].cpu(), dense[b["number"].cpu()]) for b in batches)


def test_drop_last_gives_whole_batches_as_long_as_all_have_one(shards):
    for loader in loaders(shards, 7, drop_last=True):
        assert (len(loader), list(map(len, rows_of(loader)))) == (4, [7] * 4)


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"balance": "kind"}], ids=str)
def test_every_rank_resumes_from_rank_0s_state(shards, options):
    expected = [[rows_of(r), rows_of(r)] for r in loaders(shards, 6, **options)]
    n_steps = len(expected[0][0])
    for done in range(n_steps + 1):
        saved = loaders(shards, 6, **options)
        seen = [rows_of(islice(loader, done)) for loader in saved]
        state = saved[0].state_dict()
        assert all(loader.state_dict() == state for loader in saved)
        assert done == n_steps or state["position"] == len(flat(*seen))
        for loader, (first, second) in zip(loaders(shards, 6, **options), expected, strict=True):
            loader.load_state_dict(state)
            assert rows_of(loader) == (first[done:] or second)


def test_a_state_is_refused_under_another_division(shards):
    state, (store, _) = loaders(shards)[0].state_dict(), labelled()
    others = [
        *loaders([shard_of(store, 0, 2), store]),
        *loaders(shards, 5),
        *loaders(shards, seed=1),
    ]
    for loader in others:
        with pytest.raises(ValueError, match="fingerprint"):
            loader.load_state_dict(state)


def test_world_size_1_goes_through_a_shard_alone(shards):
    loader = sl.SparseLoader(shards[1], 17, world_size=1, rows=np.arange(20), obs="kind")
    assert rows_of(loader) == [list(range(17)), [17, 18, 19]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 1}, "drop_last"),
        ({"batch_size": 17, "min_batch_size": 12}, "drop_last"),
        ({"rank": 1, "world_size": 3}, "never split again"),
        ({"rows": [0, 1]}, "init_process_group"),
    ],
)
def test_what_a_shard_refuses(shards, options, message):
    with pytest.raises(ValueError, match=message):
        sl.SparseLoader(shards[0], **options)


def test_several_matrices_must_be_the_same_shard(shards):
    with pytest.raises(ValueError, match="same shard"):
        sl.SparseLoader({"a": shards[1], "b": shards[2]})


def test_a_shard_keeps_the_codes_of_the_whole(tmp_path, monkeypatch):
    names = list("abcdef")
    sl.convert(np.eye(6), tmp_path / "store", obs={"name": names})
    shard = sl.load(tmp_path / "store", shard=(0, 2))
    assert sl.SparseLoader(shard.select_columns([1]), obs="name").categories == {"name": names}
    monkeypatch.setattr("sparseloader.store.shard.process_group", lambda: (0, 2))
    assert sl.SparseLoader(shard, obs="name", world_size=1).categories == {"name": names}
