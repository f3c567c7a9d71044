"""The architecture page's recipes: a sampler and an output that know nothing of the rest."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import sparseloader as sl
from sparseloader.loader.outputs import OUTPUTS, Output
from sparseloader.loader.samplers import Order
from tests.matrices import counts

X = counts(90, 20)


@dataclass(frozen=True)
class Rotated:
    length: int

    def __len__(self):
        return self.length

    def rows(self, units, epoch):
        return (units + epoch) % self.length


@dataclass(frozen=True)
class Described(Output):
    """Each row's length and number in the whole, and the seed and the epoch."""

    row_bytes, needs_lengths = 32, True

    def batches(self, window, sizes, context):
        csr, _ = window.read(context.scratch)
        rows = torch.stack([csr.indptr.diff().cpu(), torch.from_numpy(window.row_ids)], 1)
        for part in rows.split(sizes):
            yield part, context.seed, context.epoch


@pytest.mark.parametrize("tier", [{}, {"packed": True}, {"mmap": True}, {"shard": (1, 2)}], ids=str)
def test_a_new_sampler_and_output_work_on_every_tier(tier, device, tmp_path, monkeypatch):
    monkeypatch.setattr(Order, "sampler", lambda order: Rotated(order.length))
    monkeypatch.setitem(OUTPUTS, "described", lambda store, dtype: Described())
    store = sl.load(sl.convert(X, tmp_path / "store"), device=device, **tier)
    loader = sl.SparseLoader(store, 8, seed=5, output="described")
    loader.set_epoch(3)
    parts, seeds, epochs = zip(*(batch["X"] for batch in loader), strict=True)
    rows = np.roll(store.row_ids, -3)
    np.testing.assert_array_equal(torch.cat(parts), np.c_[X.getnnz(1)[rows], rows])
    assert (set(seeds), set(epochs)) == ({5}, {3})
