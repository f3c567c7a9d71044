"""Which rows `Neighbors` gives."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from scipy import stats

import sparseloader as sl
from tests.loader.screens import GRAPH, OBS, RARE, ROWS, epoch_of, screen, store_with, units_of
from tests.loader.stores import shard_of


def check(rows, mask, graph, k):
    assert rows.shape[1] == 1 + k
    for (row, *drawn), counts in zip(rows.tolist(), mask.tolist(), strict=True):
        near = set(np.flatnonzero(graph[row]))
        n = min(k, len(near))
        assert len(set(drawn[:n]) & near) == n
        assert (drawn[n:], counts) == ([-1] * (k - n), [True] * (1 + n) + [False] * (k - n))


@pytest.mark.parametrize("k", [0, 1, 3, 20])
def test_a_row_comes_once_with_its_neighbours(k):
    rows, mask, _ = epoch_of(
        sl.SparseLoader(screen(), shuffle=True, sampler=sl.Neighbors(GRAPH, k))
    )
    assert sorted(rows[:, 0]) == list(range(ROWS)) != rows[:, 0].tolist()
    check(rows, mask, GRAPH.toarray(), k)


def test_rows_that_are_held_out_are_no_neighbours():
    chosen = np.arange(ROWS - 1, 0, -2)
    sampler = sl.Neighbors(GRAPH, 2)
    rows, mask, _ = epoch_of(sl.SparseLoader(screen(), rows=chosen, sampler=sampler))
    assert rows[:, 0].tolist() == chosen.tolist()
    check(rows, mask, GRAPH.toarray() * (np.arange(ROWS) % 2), 2)
    check(*epoch_of(sl.SparseLoader(screen(), sampler=sampler))[:2], GRAPH.toarray(), 2)


def test_a_shard_takes_its_own_graph_or_the_whole():
    shard = shard_of(screen(), 1, 2)
    own = GRAPH[shard.row_ids][:, shard.row_ids]
    for graph in (own, GRAPH):
        loader = sl.SparseLoader(shard, sampler=sl.Neighbors(graph, 2), world_size=1)
        check(*epoch_of(loader)[:2], own.toarray(), 2)
    with pytest.raises(ValueError, match=r"149 rows.*75, or of all its shards"):
        sl.SparseLoader(shard, sampler=sl.Neighbors(GRAPH[1:, 1:], 2), world_size=1)


@pytest.mark.parametrize("degree", [5, 300])
def test_neighbours_are_uniform_whatever_their_weights(degree):
    graph = np.zeros((600, 600))
    graph[:, :degree] = np.arange(1, degree + 1)
    loader = sl.SparseLoader(store_with(600), 600, sampler=sl.Neighbors(graph, 3))
    rows = np.concatenate([epoch_of(loader)[0] for _ in range(4)])
    for place in (1, 3):
        assert stats.chisquare(np.bincount(rows[:, place], minlength=degree)).pvalue > RARE
    assert (rows[:600, 1] == rows[600:1200, 1]).mean() < 0.3


def test_balance_draws_the_first_row():
    options = {"balance": "pert", "shares": {"ctrl": 1}, "sampler": sl.Neighbors(GRAPH, 2)}
    rows, mask, _ = epoch_of(sl.SparseLoader(screen(), **options))
    assert set(OBS["pert"].iloc[rows[:, 0]]) == {"ctrl"}
    check(rows, mask, GRAPH.toarray(), 2)


def test_every_form_of_a_graph_is_the_same():
    row, column = GRAPH.nonzero()
    twice = (np.r_[row, row, np.arange(ROWS)], np.r_[column, column, np.arange(ROWS)])
    messy = sp.coo_array((np.r_[np.ones(2 * len(row)), np.zeros(ROWS)], twice), GRAPH.shape)
    dense = GRAPH.toarray()
    forms = [
        GRAPH.tocsc(),
        messy,
        dense,
        torch.tensor(dense * 1.0).to_sparse(),
        sl.load(GRAPH, packed=True),
    ]
    first, *others = (
        units_of(sl.SparseLoader(screen(), sampler=sl.Neighbors(graph, 2)))
        for graph in [GRAPH, *forms]
    )
    assert others == [first] * len(forms)


@pytest.mark.parametrize(
    ("graph", "k", "error", "message"),
    [
        (GRAPH[:, 1:], 2, ValueError, r"\[rows, rows\].*\(150, 149\)"),
        (GRAPH[1:, 1:], 2, ValueError, "has 149 rows.*store's 150"),
        (sp.eye(151), 2, ValueError, "has 151 rows.*store's 150"),
        ("connectivities", 2, TypeError, "obsp"),
        (GRAPH, -1, ValueError, "k must be at least 0"),
    ],
)
def test_what_is_refused(graph, k, error, message):
    with pytest.raises(error, match=message):
        sl.SparseLoader(screen(), sampler=sl.Neighbors(graph, k))
