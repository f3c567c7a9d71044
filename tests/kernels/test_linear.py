from dataclasses import replace
from importlib import import_module

import pytest
import scipy.sparse as sp
import torch

from tests.cuda.exercises.gather import as_csr
from tests.cuda.exercises.linear import check
from tests.matrices import counts

cpu = import_module("sparseloader.kernels.cpu.linear")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_edge_of_a_square(backend, device, dtype):
    for n_outputs, n_columns in [(1, 1), (1, 48), (7, 15), (16, 16), (17, 37), (64, 33), (150, 70)]:
        check(backend, device, counts(9, n_columns, 0.3 + (n_columns == 1)), n_outputs, dtype)


def test_many_tiles_and_stripes(monkeypatch):
    monkeypatch.setattr(cpu, "_TILE_BYTES", 8192)
    monkeypatch.setattr(cpu, "_SORTED_ENTRIES", 1)
    check(cpu, "cpu", counts(300, 2501, 0.1), 200)
    check(cpu, "cpu", counts(4, 9001, 0.002)[[0, 1, 3]], 20)  # a tile of many runs


def test_entries_that_crowd_into_a_few_columns(monkeypatch):
    monkeypatch.setattr(cpu, "_SORTED_ENTRIES", 1)
    full, empty = counts(90, 70, 1.0), sp.csr_matrix((90, 3000), dtype="float32")
    check(cpu, "cpu", sp.hstack([empty, full, empty], "csr"), 16)


@pytest.mark.parametrize("n_columns", [65_536, 70_001])
def test_columns_past_the_signed_and_unsigned_16_bit_ranges(backend, device, n_columns):
    x = counts(5, n_columns, 0.002)[[0, 1, 3, 4]].tolil()
    x[0, -1] = 5
    check(backend, device, x.tocsr(), 3)


def test_cpu_results_are_the_same_bits_on_any_number_of_threads():
    csr = as_csr(counts(301, 700), "cpu")
    csr = replace(csr, data=csr.data.float() / 7)
    weight, gradient = torch.randn(144, 700), torch.randn(301, 144)
    results, before = [], torch.get_num_threads()
    try:
        for n_threads in (1, 2, 7):
            torch.set_num_threads(n_threads)
            results.append((cpu.linear(csr, weight), torch.empty_like(weight)))
            cpu.linear_gradient(csr, gradient, results[-1][1])
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        assert all(map(torch.equal, other, results[0]))
