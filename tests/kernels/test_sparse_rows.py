"""Sparse rows and stored values on each back end, against scipy."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sparseloader.kernels import cpu, portable
from sparseloader.kernels.form import Form
from tests.cuda.exercises.gather import as_csr, awkward, full_form
from tests.cuda.exercises.sparse_rows import check

ROWS = [5, 0, 1, 1, 2, 3, 4, 2, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("n_columns", [1, 37, 9001])
def test_rows_match_scipy(backend, device, monkeypatch, n_columns, dtype):
    monkeypatch.setattr(portable.rows, "PIECE", 1000)
    x = awkward(n_columns)
    for form in (Form(), full_form(*x.shape)):
        check(backend, device, x, form, ROWS * 9, dtype)


@pytest.mark.parametrize("rows", [[], [1], [1, 1]], ids=str)
def test_no_rows_or_only_empty_ones(backend, device, rows):
    check(backend, device, awkward(37), Form(), rows)
    check(backend, device, sp.csr_matrix((3, 5), dtype=np.uint8), Form(), rows)


def test_wide_rows_of_large_integers_stay_exact(backend, device):
    x = awkward(70_000, np.int32)
    x.data += 2**24
    check(backend, device, x, Form(), ROWS, torch.int32)


def test_a_call_on_the_cpu_makes_no_torch_operation():
    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            raise AssertionError(function)

    x = awkward(37)
    run = cpu.sparse_rows(as_csr(x), full_form(*x.shape), torch.float32, torch.float32)
    batch = torch.tensor([2]), torch.tensor([0, 37]), torch.zeros(37).long(), torch.empty(37)
    with Refuse():
        run(*batch)
    assert batch[2].tolist() == list(range(37))
