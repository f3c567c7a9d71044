"""Absent rows, which every output makes into empty ones, on every layout and tier."""

import numpy as np
import pytest
import torch

import sparseloader as sl
from sparseloader.kernels.memory import Recycler
from sparseloader.loader.outputs import choose_output
from sparseloader.loader.outputs.interface import Context
from tests.matrices import counts

X = counts(40, 30)
ROWS = np.array([-1, 7, 39, -1, -1, 0, 7, -1])
TIERS = [{}, {"packed": True}, {"mmap": True}]


def batches(store, name, device, max_length=None):
    device = torch.empty(0, device=device).device
    context = Context(0, 0, Recycler(device).empty, Recycler(device).empty)
    output = choose_output(store, name, torch.float32, max_length)
    return list(output.batches(store._matrix.window(ROWS, device), [3, 5], context))


def expected(view):
    return view[ROWS].cpu() * torch.from_numpy(ROWS >= 0)[:, None]


@pytest.fixture(params=TIERS, ids=str)
def store(request, device, tmp_path):
    return sl.load(sl.convert(X, tmp_path / "store"), device=device, **request.param)


def test_dense_rows_are_zeros_even_when_centred(store, device):
    view = store.normalize_total(10).scale()
    torch.testing.assert_close(torch.cat(batches(view, "dense", device)).cpu(), expected(view))


def test_sparse_rows_are_empty(store, device):
    view = store.normalize_total(10)
    made = [batch.cpu().to_dense() for batch in batches(view, "csr", device)]
    torch.testing.assert_close(torch.cat(made), expected(view))
    made = [batch[:].cpu() for batch in batches(view, "store", device)]
    torch.testing.assert_close(torch.cat(made), expected(view))
    lengths = torch.cat([batch.mask.cpu().sum(1) for batch in batches(view, "ranked", device, 30)])
    assert lengths.tolist() == expected(view).count_nonzero(1).tolist()


def test_a_centred_store_batch_has_zeros_there_too(store, device):
    view = store.scale()
    made = [batch[:].cpu() for batch in batches(view, "store", device)]
    torch.testing.assert_close(torch.cat(made), expected(view))
