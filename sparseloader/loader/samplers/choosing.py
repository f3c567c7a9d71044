"""The order that a loader's arguments mean."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ...store.arguments import whole_number
from ...store.shard import Shard
from ...store.store import CSRStore
from ..groups import Labels
from . import Order
from .neighbors import Neighbors, NeighborUnits
from .sets import Sets, SetUnits
from .shares import Shares, checked_shares
from .units import UserUnits
from .weighted import LabelWeights, checked_weights


def choose_order(
    store: CSRStore, rows: np.ndarray | None, shard: Shard | None, *,
    sampler: Any, shuffle: bool, seed: int, block_size: int,
    weights: Any, balance: Any, shares: Any,
) -> Order:  # fmt: skip
    """With `shard`, this is collective where only some of its ranks might find a fault."""
    block_size = whole_number("block_size", block_size, 1)
    if weights is not None and balance is not None:
        raise ValueError("give weights or balance, not both")
    if shares is not None and balance is None:
        raise ValueError("shares needs balance=, the name of the obs column that holds its labels")
    checked_shares(shares)
    order = Order(len(store) if rows is None else len(rows), shuffle, seed, block_size=block_size)
    with _raising_on_all_ranks(None if sampler is None and shares is None else shard):
        if isinstance(sampler, Sets):
            if weights is not None:
                raise ValueError(
                    "weights are for single rows. To weigh sets, use balance and shares."
                )
            sets = SetUnits(sampler, Labels(store, rows), shuffle, balance, shares)
            shuffle = shuffle or balance is not None
            return replace(order, length=sets.length, shuffle=shuffle, units=sets)
        if isinstance(sampler, Neighbors):
            order = replace(order, units=NeighborUnits(sampler, store, rows))
        elif sampler is not None:
            if weights is not None or balance is not None:
                raise ValueError(
                    "weights and balance draw rows, and your sampler already does. Leave them out."
                )
            own = UserUnits(sampler, len(store), rows)
            return replace(order, length=own.length, units=own)
        return _of_rows(replace(order, rows=rows), store, weights, balance, shares)


def _of_rows(order: Order, store: CSRStore, weights: Any, balance: Any, shares: Any) -> Order:
    if isinstance(balance, list) and len(balance) == 1:
        (balance,) = balance
    if not isinstance(balance, Hashable):
        raise TypeError(f"balance is the name of one obs column, not {type(balance).__name__}")
    if order.block_size > 1 and order.rows is not None and (order.shuffle or shares is not None):
        order.rows.sort()  # a block is neighbours in the store, whatever the order of `rows`
    if shares is not None:
        return replace(order, shares=Shares.of(Labels(store, order.rows), balance, shares))
    if weights is None and balance is None:
        return order
    if order.block_size > 1:
        remedy = "" if balance is None else ". To draw blocks, add shares='equal'."
        raise ValueError(f"weights and balance draw single rows, so block_size must be 1{remedy}")
    if balance is not None:
        return replace(order, weights=LabelWeights.of(Labels(store, order.rows), balance))
    return replace(order, weights=checked_weights(store, weights, order.rows))


@contextmanager
def _raising_on_all_ranks(shard: Shard | None) -> Iterator[None]:
    """If one rank alone raised, the others would wait for it."""
    if shard is None or not shard.in_group:
        yield
        return
    try:
        yield
    except ValueError as error:
        shard.collect(str(error))
        raise
    if problem := next(filter(None, shard.collect(None)), None):
        raise ValueError(problem)
