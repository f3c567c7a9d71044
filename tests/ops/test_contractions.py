"""`torch.bmm` and `torch.einsum` with a store, against the same call on its dense rows."""

import pytest
import torch

from tests.matrices import counts
from tests.tiers import TIERS, on_tier
from tests.views import view_and_dense

N, M = 60, 37
PRODUCTS = [
    ("bkn,nm->bkm", (2, 3, N), 1),
    ("bnk,nm->mkb", (2, N, 3), 1),
    ("nm,bmk->bnk", (2, M, 3), 0),
    ("n m, b k m -> k n b", (2, 3, M), 0),
    ("nm,m", (M,), 0),
    ("zn,nA", (2, N), 1),
    ("...n,nm->...m", (2, 3, N), 1),
    ("...m,mk", (M, 3), 0),
    ("bkkn,...nm->m", (2, 3, 3, N), 1),
]


@pytest.mark.parametrize(("equation", "shape", "at"), PRODUCTS)
def test_einsum_and_its_gradient(equation, shape, at, device):
    view, x = view_and_dense("logged", device)
    generator = torch.Generator().manual_seed(0)
    dense = torch.randn(shape, dtype=torch.float64, generator=generator).to(device).requires_grad_()
    found, expected = (
        torch.einsum(equation, *([matrix, dense] if at == 0 else [dense, matrix]))
        for matrix in (view, torch.tensor(x, device=device))
    )
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(y.square().sum(), dense) for y in (found, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("tier", TIERS)
def test_bmm_on_every_tier(tier, device, tmp_path):
    store = on_tier(tier, counts(), device, tmp_path)
    left = torch.arange(6.0 * N, device=store.device).reshape(2, 3, N)
    right = torch.arange(6.0 * M, device=store.device).reshape(2, M, 3)
    batch = torch.tensor(counts().toarray(), device=store.device).expand(2, N, M)
    torch.testing.assert_close(torch.bmm(left, store), torch.bmm(left, batch))
    torch.testing.assert_close(left.bmm(store), torch.bmm(left, batch))
    torch.testing.assert_close(torch.bmm(store, right), torch.bmm(batch, right))


def test_what_is_no_product_is_refused():
    store, dense = view_and_dense("raw", "cpu")[0], torch.ones(N, M)
    for equation in ("nm,nm->nm", "nm,nm->n", "nm,nm", "nm,ab->nmab", "nm,nk->k", "nn,nk->k"):
        with pytest.raises(TypeError, match="must be their product"):
            torch.einsum(equation, store, dense)
    for operands in (["nm->n", store], ["nm,km", store, store], ["nm,nk,nk", store, dense, dense]):
        with pytest.raises(TypeError, match="one store and one dense"):
            torch.einsum(*operands)
    for equation in ("nmk,nk->m", "nm,nk->mz", "nm,nk->mm", "nm;nk", "nm,mk->nk"):
        with pytest.raises(ValueError, match=r"operand|must have length"):
            torch.einsum(equation, store, dense)
    with pytest.raises(ValueError, match="3-D"):
        torch.bmm(dense.T, store)
