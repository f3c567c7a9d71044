import numpy as np
import pytest
import scipy.linalg
import torch

from sparseloader.ops import map_slices, slices
from tests.matrices import as_numpy
from tests.views import view_and_dense


@pytest.fixture
def x(device):
    return torch.tensor(np.random.default_rng(0).normal(size=(2, 4, 3, 4)), device=device)


@pytest.mark.parametrize(
    ("fn", "reference"),
    [(torch.linalg.inv, np.linalg.inv), (torch.linalg.matrix_exp, scipy.linalg.expm)],
)
def test_matrix_functions(x, fn, reference):
    result = as_numpy(map_slices(fn, x, dims=(1, 3)))
    for a, c in np.ndindex(2, 3):
        np.testing.assert_allclose(result[a, :, c], reference(as_numpy(x[a, :, c])), 0, 1e-9)


def test_tuples_keep_their_names(x):
    qr = map_slices(torch.linalg.qr, x, dims=(1, 2))
    torch.testing.assert_close(map_slices(torch.matmul, qr.Q, qr.R, dims=(1, 2)), x)
    svd = map_slices(torch.linalg.svd, x, dims=(1, 2))
    assert [t.shape for t in svd] == [(2, 4, 4, 4), (2, 3, 4), (2, 3, 3, 4)]
    np.testing.assert_allclose(
        as_numpy(svd.S[1, :, 2]), scipy.linalg.svdvals(as_numpy(x[1, ..., 2]))
    )
    named = map_slices(lambda m: {"both": [m.sum(), m]}, x, dims=(0, 1))
    torch.testing.assert_close(named, {"both": [x.sum((0, 1)), x]})


@pytest.mark.parametrize(
    ("fn", "dims", "whole"),
    [
        (torch.sum, (1, 3), lambda x: x.sum((1, 3))),
        (lambda m: m.sum(0), (0, 2), lambda x: x.sum(0).transpose(0, 1)),
        (lambda m: m.cumsum(0), (3, 0), lambda x: x.cumsum(3)),
        (lambda m: m.sum(1), (-1, 0), lambda x: x.sum(0)),
        (lambda v: v.outer(v[:2]), 1, lambda x: x[:, :, None] * x[:, None, :2]),
        (torch.sum, (0, 1, 2, 3), torch.sum),
    ],
)
def test_where_the_axes_of_a_result_go(x, fn, dims, whole):
    torch.testing.assert_close(map_slices(fn, x, dims=dims), whole(x))


def test_one_call_with_broadcasting_and_gradients(x):
    calls = []

    def product(a, b):
        calls.append((a.shape, b.shape))
        return a @ b

    weight = x[0, :, 0, :2].clone().requires_grad_()
    result = map_slices(product, x, weight, dims=(-2, -1))
    assert calls == [((3, 4), (4, 2))]
    torch.testing.assert_close(result, x @ weight)
    assert torch.autograd.gradcheck(lambda w: map_slices(product, x, w, dims=(-2, -1)), weight)
    assert map_slices(torch.linalg.inv, x[:0], dims=(1, 3)).shape == (0, 4, 3, 4)
    torch.testing.assert_close(map_slices(torch.add, x, as_numpy(x[:1]), dims=1), x + x[:1])


def test_the_rows_of_a_store(device, monkeypatch):
    monkeypatch.setattr(slices, "BLOCK_CELLS", 300)
    view, x = view_and_dense("scaled", device)
    top = map_slices(lambda a, b: (a * b).topk(2), view, x, dims=1)
    np.testing.assert_allclose(as_numpy(top.values), -np.sort(-x * x)[:, :2], 1e-5)
    for weights in (x[3], x[3:4]):
        dots = map_slices(lambda a, b: (a * b).sum(), view, weights, dims=-1)
        np.testing.assert_allclose(as_numpy(dots), x @ x[3], 1e-5, 1e-5)
    with pytest.raises(ValueError, match="only into rows"):
        map_slices(torch.sum, view, dims=0)


def test_bad_arguments(x):
    with pytest.raises(IndexError, match=r"\(2, 4, 3, 4\)"):
        map_slices(torch.sum, x, dims=4)
    with pytest.raises(ValueError, match="different axes"):
        map_slices(torch.sum, x, dims=(3, -1))
    with pytest.raises(ValueError, match=r"\(2, 4, 3, 4\) and \(2, 4, 2, 4\)"):
        map_slices(torch.add, x, x[:, :, :2], dims=1)
    with pytest.raises(ValueError, match=f"{x.device} and meta"):
        map_slices(torch.add, x, x.to("meta"), dims=1)
    with pytest.raises(TypeError, match="at least one tensor"):
        map_slices(torch.sum, dims=0)


def test_each_tensor_with_its_own_dims(x):
    vectors, numbers = x[0, :, :, 0], x[0, 0, :, 0]  # [4, 3] and [3], beside matrices [2, 4, 3]
    found = map_slices(torch.matmul, x[..., 0], vectors, dims=[(0, 1), (0,)])
    torch.testing.assert_close(found, torch.einsum("ijb,jb->ib", x[..., 0], vectors))
    torch.testing.assert_close(
        map_slices(torch.mul, numbers, vectors, dims=[(), 0]), numbers * vectors
    )
    torch.testing.assert_close(map_slices(torch.add, x, x, dims=[1, 3]), 2 * x)
    torch.testing.assert_close(map_slices(torch.sum, x, dims=[1, 3]), x.sum((1, 3)))
    with pytest.raises(ValueError, match="for 1 tensors, and there are 2"):
        map_slices(torch.add, x, x, dims=[(1, 3)])


def test_own_dims_beside_a_store(device, monkeypatch):
    monkeypatch.setattr(slices, "BLOCK_CELLS", 900)
    view, x = view_and_dense("logged", device)
    each = np.random.default_rng(0).normal(size=(37, 60, 2)).astype(np.float32)
    found = map_slices(torch.matmul, view, each, dims=[(1,), (0, 2)])
    np.testing.assert_allclose(as_numpy(found), np.einsum("nm,mnk->nk", x, each), 1e-4, 1e-5)
    found = map_slices(torch.matmul, view, each[:, 0], dims=[(1,), (0, 1)])
    np.testing.assert_allclose(as_numpy(found), x @ each[:, 0], 1e-4, 1e-5)
