"""Stores whose rows can be told apart, and ways to read a loader's epochs."""

from dataclasses import replace

import numpy as np
import torch

import sparseloader as sl
from sparseloader.store.shard import Shard
from tests.matrices import counts


def labelled(n_rows=103, n_columns=37, device="cpu"):
    """A store, and its dense matrix."""
    matrix = counts(n_rows, n_columns)
    obs = {"kind": np.array(list("abc"))[np.arange(n_rows) % 7 % 3], "number": np.arange(n_rows)}
    return sl.load(matrix, obs=obs, device=device), torch.from_numpy(matrix.toarray())


def shard_of(store, rank, world_size):
    shard = Shard.of(len(store), rank, world_size, "whole")
    own = store.take(shard.row_ids)
    return own._with(replace(own._matrix, shard=shard))


def rows_of(batches):
    """Each batch's row numbers."""
    return [batch["index"].tolist() for batch in batches]


def flat(*passes):
    """All the row numbers in these results of `rows_of`, sorted."""
    return sorted(row for batches in passes for batch in batches for row in batch)
