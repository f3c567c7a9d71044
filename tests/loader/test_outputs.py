import numpy as np
import pytest
import scipy.sparse as sp
import torch

import sparseloader as sl
from tests.loader.stores import labelled
from tests.matrices import counts


def ranked_by_numpy(dense, length):
    columns, values = np.zeros((len(dense), length), int), np.zeros((len(dense), length))
    for slot, row in enumerate(dense):
        present = np.flatnonzero(row)
        top = present[np.argsort(-row[present], kind="stable")][:length]
        columns[slot, : len(top)], values[slot, : len(top)] = top, row[top]
    return columns, values


def test_csr(backend, device):
    store, dense = labelled(device=device)
    view = store.normalize_total(10).log1p()
    expected = (dense * 10 / dense.sum(1, keepdim=True).clamp(min=1)).log1p()
    batches = list(sl.SparseLoader({"X": view, "counts": store}, 9, shuffle=True, output="csr"))
    for batch in batches:
        x, rows = batch["X"], batch["index"].cpu()
        assert (x.layout, x.dtype, x.device) == (torch.sparse_csr, torch.float32, device)
        parts = (x.crow_indices(), x.col_indices(), x.values())
        torch.sparse_csr_tensor(*parts, x.shape, check_invariants=True)
        torch.testing.assert_close(x.to_dense().cpu(), expected[rows])
        assert torch.equal(batch["counts"].to_dense().cpu(), dense[rows])
        for part in parts:
            part.zero_()  # the batches that follow don't notice


@pytest.mark.parametrize("shape", [(37,), (103, 1)])
def test_csr_holds_no_entry_that_a_factor_cancels(backend, device, shape):
    store, dense = labelled(device=device)
    factors = np.resize([2, 0, 1], shape)
    for view, matrix in [(store, dense), (store.log1p(), dense.log1p())]:
        for batch in sl.SparseLoader(view * factors, 9, shuffle=True, output="csr"):
            x = batch["X"]
            expected = sp.csr_array((matrix.numpy() * factors)[batch["index"].tolist()])
            np.testing.assert_array_equal(x.crow_indices().cpu(), expected.indptr)
            np.testing.assert_array_equal(x.col_indices().cpu(), expected.indices)
            np.testing.assert_allclose(x.values().cpu(), expected.data, rtol=1e-6)


@pytest.mark.parametrize("length", [1, 6, 900])
def test_ranked(backend, device, length):
    store, dense = labelled(device=device)
    factors = np.resize([1, -0.5, 0, 4, 0.25], 37)  # with negatives, and zeros that aren't ranked
    for view, matrix in [(store, dense.numpy()), (store * factors, dense.numpy() * factors)]:
        loader = sl.SparseLoader(view, 20, shuffle=True, output="ranked", max_length=length)
        for batch in list(loader):
            x = batch["X"]
            assert x._fields == ("columns", "values", "mask")
            assert [part.dtype for part in x] == [torch.int64, torch.float32, torch.bool]
            columns, values = ranked_by_numpy(matrix[batch["index"].tolist()], length)
            np.testing.assert_array_equal(x.columns.cpu(), columns)
            np.testing.assert_array_equal(x.values.cpu(), values)
            np.testing.assert_array_equal(x.mask.cpu(), values != 0)
            for part in x:
                part.zero_()


@pytest.mark.parametrize(
    ("row", "dtype"),
    [
        ([300, 301], torch.bfloat16),
        ([2**24, 2**24 + 1], torch.int32),
        ([1, 1 + 1e-12], torch.float),
    ],
)
@pytest.mark.filterwarnings("ignore:torch.bfloat16 holds whole numbers")
def test_rounding_makes_no_ties(backend, device, row, dtype):
    store = sl.load(np.array([row]), device=device)
    (batch,) = sl.SparseLoader(store, output="ranked", max_length=2, dtype=dtype)
    assert batch["X"].columns.tolist() == [[1, 0]]
    expected = torch.tensor([row[::-1]], dtype=torch.float64).to(dtype)
    torch.testing.assert_close(batch["X"].values.cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"output": "csr"}, {"output": "ranked", "max_length": 3}])
def test_a_centred_view_is_not_sparse(device, options):
    with pytest.raises(ValueError, match="zero_center=False"):
        sl.SparseLoader(labelled(device=device)[0].scale(), **options)


def test_a_large_csr_batch_can_be_changed_in_place():
    x = counts(256, 900)
    first, second = (b["X"] for b in sl.SparseLoader(sl.load(x, device="cpu"), output="csr"))
    np.testing.assert_array_equal(first.add_(second).to_dense(), (x[:128] + x[128:]).toarray())
