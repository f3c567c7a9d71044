from dataclasses import replace

import numpy as np
import pytest
import torch

import sparseloader as sl
from sparseloader.kernels.cpu import products
from tests.matrices import as_numpy, counts

TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-11}


def operands(x, k, dtype, device):
    """The kernels' matrix, and dense `[columns, k]` and `[rows, k]` tensors."""
    csr = sl.load(x, device=device)._matrix.layout.csr
    rng = np.random.default_rng(1)
    dense = (torch.tensor(rng.normal(size=(n, k)), dtype=dtype, device=device) for n in x.shape)
    return replace(csr, data=csr.data.to(dtype)), *reversed(list(dense))


def check_both_products(backend, x, k, dtype, device):
    csr, right, left = operands(x, k, dtype, device)
    cases = ((backend.matmul, x, right, left), (backend.matmul_transposed, x.T, left, right))
    for kernel, sparse, dense, start in cases:
        guarded = torch.cat([start[:1], start, start[:1]])
        kernel(csr, dense, guarded[1:-1])
        expected = as_numpy(start) + sparse @ as_numpy(dense)
        np.testing.assert_allclose(as_numpy(guarded[1:-1]), expected, 0, TOLERANCE[dtype])
        assert torch.equal(guarded[[0, -1]], start[[0, 0]])


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_vector_and_every_panel_width(backend, device, dtype):
    for k in [1, *(lines * 64 // dtype.itemsize for lines in (*range(1, 10), 19))]:
        check_both_products(backend, counts(), k, dtype, device)


@pytest.mark.parametrize("lines", [4, 8])
@pytest.mark.parametrize("k", [1, 176])
def test_many_tiles_and_row_groups(backend, device, monkeypatch, lines, k):
    monkeypatch.setattr(products, "_TILE_BYTES", 100)
    monkeypatch.setattr(products, "_SHORTEST_RUN", 2)
    monkeypatch.setattr(products, "_LINES", lines)
    check_both_products(backend, counts(2500, 211, 0.1), k, torch.float32, device)


@pytest.mark.parametrize("n_columns", [65_536, 70_001])
def test_columns_past_the_signed_and_unsigned_16_bit_ranges(backend, device, n_columns):
    x = counts(9, n_columns, 0.002)[[0, 1, 3, 4]].tolil()
    x[0, -1] = 5
    check_both_products(backend, x.tocsr(), 16, torch.float32, device)


@pytest.mark.parametrize("shape", [(60, 37), (1, 1), (900, 301)])
def test_gram(backend, device, shape):
    x = counts(*shape, density=0.3 if shape[0] > 1 else 1)
    csr, *_ = operands(x, 1, torch.float64, device)
    out = torch.ones(shape[1], shape[1], dtype=torch.float64, device=device)
    backend.gram(csr, out)
    np.testing.assert_array_equal(np.triu(as_numpy(out)), np.triu((x.T @ x).toarray() + 1))


def test_cpu_results_are_the_same_bits_on_any_number_of_threads():
    csr, right, left = operands(counts(700, 500), 144, torch.float32, "cpu")
    wide = replace(csr, data=csr.data.double() / 7)
    results, before = [], torch.get_num_threads()
    try:
        for n_threads in (1, 2, 5):
            torch.set_num_threads(n_threads)
            outs = torch.zeros_like(left), torch.zeros_like(right), wide.data.new_zeros(500, 500)
            products.matmul(csr, right, outs[0])
            products.matmul_transposed(csr, left, outs[1])
            products.gram(wide, outs[2])
            results.append(outs)
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        assert all(map(torch.equal, other, results[0]))
