"""`SparseLinear` against `nn.Linear` on the dense rows."""

import copy
import pickle
import weakref
from importlib import import_module

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparseloader as sl
from sparseloader.nn import SparseLinear
from sparseloader.nn.routes import is_sparse_quicker
from tests.matrices import counts
from tests.views import VIEWS, view_and_dense

inputs = import_module("sparseloader.nn.inputs")
ROWS, COLUMNS = counts().shape
ROUTES = {"sparse": {"route": "sparse"}, "dense": {"route": "dense"}, "lookup": {"sparse": True}}
routes = pytest.mark.parametrize("options", ROUTES.values(), ids=ROUTES)


def pair(device="cpu", n_columns=COLUMNS, dtype=None, bias=True, **options):
    made = []
    for kind, more in ((SparseLinear, options), (nn.Linear, {})):
        torch.manual_seed(0)
        made.append(kind(n_columns, 19, bias, device, dtype, **more))
    return made


def weight_gradient(layer):
    if not layer.sparse:
        return layer.weight.grad
    assert layer.embedding.weight.grad.is_sparse
    return layer.embedding.weight.grad.to_dense().T


def assert_same(ours, theirs, given, dense, tolerance=2e-5):
    dense = torch.as_tensor(dense, dtype=theirs.weight.dtype, device=theirs.weight.device)
    ours.zero_grad(), theirs.zero_grad()
    outs = ours(given), theirs(dense)
    factors = torch.randn(outs[1].shape, dtype=outs[1].dtype, device=dense.device)
    for out in outs:
        out.mul_(factors).sum().backward()  # in place, as an activation may be
    pairs = [outs, (weight_gradient(ours), theirs.weight.grad)]
    pairs += [] if ours.bias is None else [(ours.bias.grad, theirs.bias.grad)]
    for got, expected in pairs:
        largest = float(expected.detach().abs().max()) if expected.numel() else 0
        assert_close(got.cpu(), expected.cpu(), rtol=0, atol=tolerance * largest)


@routes
@pytest.mark.parametrize("view", VIEWS)
def test_results_and_gradients(backend, device, view, options):
    assert_same(*pair(device, **options), *view_and_dense(view, device))


@routes
@pytest.mark.parametrize("tier", ["packed", "disk", "plain"])
def test_a_store_of_many_blocks(tier, options, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "BLOCK_NNZ", 30)
    monkeypatch.setitem(inputs.BLOCK_CELLS, "cpu", 7 * COLUMNS)
    source = sl.convert(counts(), tmp_path / "store", packed=tier == "packed")
    of_store, of_array = VIEWS["scaled"]
    view = of_store(sl.load(source, device="cpu", mmap=tier == "disk"))
    assert_same(*pair(**options), view, of_array(counts().toarray().astype(float)))


@routes
def test_a_dense_tensor_of_any_shape(options):
    dense = torch.randn(3, 5, COLUMNS)
    assert_same(*pair(bias=False, **options), dense, dense)


@routes
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.03)])
def test_weights_of_other_types(device, options, dtype, tolerance):
    assert_same(*pair(device, dtype=dtype, **options), *view_and_dense("scaled", device), tolerance)


@routes
def test_autocast(options):
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(*pair(**options), *view_and_dense("logged", "cpu"), 0.03)


def test_a_large_fill_doesnt_cancel_the_result():
    x = counts(density=1.0)[4:].toarray() + 30_000
    view = sl.load(x, device="cpu") - 30_000.5
    assert_same(*pair(route="sparse"), view, x - 30_000.5)


@routes
@pytest.mark.parametrize("n_rows", [0, 4])
def test_a_store_with_nothing_in_it(device, options, n_rows):
    x = sp.csr_matrix((n_rows, COLUMNS), dtype=np.float32)
    assert_same(*pair(device, **options), sl.load(x, device=device), x.toarray())


@pytest.mark.parametrize("sparse", [False, True])
def test_the_same_start_and_state(sparse):
    ours, theirs = pair(sparse=sparse)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for layer in (ours, theirs):
        torch.manual_seed(5)
        layer.reset_parameters()
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)

    other = nn.Sequential(nn.Linear(COLUMNS, 19))
    for assign, place in ((False, "cpu"), (True, "meta")):
        model = nn.Sequential(SparseLinear(COLUMNS, 19, device=place, sparse=sparse))
        model.load_state_dict(other.state_dict(), assign=assign)
        assert all(parameter.is_contiguous() for parameter in model.parameters())
        assert_same(model[0], other[0], *view_and_dense("raw", "cpu"))
    other[0].load_state_dict(ours.state_dict())
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same(twin, other[0], *view_and_dense("raw", "cpu"))


@pytest.mark.parametrize("sparse", [False, True])
def test_safetensors(sparse, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    ours, theirs = SparseLinear(COLUMNS, 19, sparse=sparse), nn.Linear(COLUMNS, 19)
    files.save_model(ours, tmp_path / "layer")
    theirs.load_state_dict(files.load_file(tmp_path / "layer"))
    assert torch.equal(ours.weight, theirs.weight)


def train(layer, given, optimizer, steps=3):
    def closure():
        optimizer.zero_grad()
        loss = (layer(given) - 1).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return nn.utils.parameters_to_vector(layer.parameters())


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.Adam(p, fused=True),
        lambda p: torch.optim.AdamW(p, foreach=True),
        lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, fused=True),
        lambda p: torch.optim.LBFGS(p, max_iter=2),
    ],
    ids=["fused Adam", "AdamW", "fused SGD", "LBFGS"],
)
def test_an_optimiser_goes_on_from_nn_linears_checkpoint(make):
    view, dense = view_and_dense("logged", "cpu", counts(40, 1000))  # a gradient that is recycled
    # In float64, since LBFGS divides by small differences of gradients.
    ours, theirs = pair(n_columns=1000, dtype=torch.float64, route="sparse")
    dense = torch.tensor(dense)
    optimizers = make(ours.parameters()), make(theirs.parameters())
    train(theirs, dense, optimizers[1], 1)
    ours.load_state_dict(theirs.state_dict())
    optimizers[0].load_state_dict(copy.deepcopy(optimizers[1].state_dict()))
    got, expected = train(ours, view, optimizers[0]), train(theirs, dense, optimizers[1])
    assert_close(got, expected, rtol=0, atol=1e-9)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
def test_a_sparse_gradient_steps_as_embedding_bags_does(kind):
    x = counts(9, 500, 0.02)[3:]
    layer = SparseLinear(500, 4, bias=False, sparse=True)
    bag = nn.EmbeddingBag(500, 4, mode="sum", sparse=True)
    bag.load_state_dict({"weight": layer.weight.T})
    entries = [torch.from_numpy(a) for a in (x.indices, x.indptr[:-1], x.data)]
    bag.forward = lambda given, forward=bag.forward: forward(*given)
    got = train(layer, sl.load(x, device="cpu"), kind(layer.parameters(), lr=0.01))
    assert_close(got, train(bag, entries, kind(bag.parameters(), lr=0.01)))
    assert layer.embedding.weight.grad._nnz() == len(set(x.indices))


@pytest.mark.parametrize("route", ["sparse", "dense"])
def test_a_gradients_memory_is_reused_only_once_it_is_let_go(route):
    store = sl.load(counts(9, 2000), device="cpu")
    layer = SparseLinear(2000, 64, route=route)
    layer(store).sum().backward()
    kept, before = layer.weight.grad, layer.weight.grad.clone()
    addresses = set()
    for _ in range(4):
        layer.zero_grad()
        layer(store * 2).sum().backward()
        addresses.add(layer.weight.grad.data_ptr())
    assert torch.equal(kept, before)
    assert len(addresses) == 1
    assert layer.weight.grad.untyped_storage().resizable() is False  # ours, and not a copy of it
    layer(store).sum().backward()
    assert_close(layer.weight.grad, 3 * before)


@routes
@pytest.mark.parametrize("view", ["logged", "scaled"])
@pytest.mark.parametrize("block_nnz", [100, 10_000])
def test_dropout_drops_each_input_and_the_gradient_knows_which(
    device, options, view, block_nnz, monkeypatch
):
    monkeypatch.setattr(inputs, "BLOCK_NNZ", block_nnz)
    store, dense = view_and_dense(view, device)
    dense = torch.tensor(dense).float()
    layer = SparseLinear(COLUMNS, COLUMNS, False, device, dropout=0.25, **options)
    layer.load_state_dict({"weight": torch.eye(COLUMNS, device=device)})
    torch.manual_seed(0)
    out, factors = layer(store), torch.randn(ROWS, COLUMNS)
    out.backward(factors.to(device))
    seen = out.detach().cpu()
    assert_close(seen, (seen != 0) * dense / 0.75)
    assert float((seen == 0)[dense != 0].float().mean()) == pytest.approx(0.25, abs=0.06)
    assert_close(weight_gradient(layer).cpu(), factors.T @ seen, rtol=1e-4, atol=1e-4)
    assert not torch.equal(layer(store).cpu(), seen)
    torch.manual_seed(0)
    assert torch.equal(layer(store).cpu(), seen)
    assert_close(layer.eval()(store).cpu(), dense, rtol=1e-5, atol=1e-5)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # torch's own forward mode uses it
@pytest.mark.parametrize("route", ["sparse", "dense"])
def test_higher_derivatives_and_torch_func(route):
    view, dense = view_and_dense("scaled", "cpu", counts(6, 5, 0.5))
    layer = SparseLinear(5, 3, bias=False, dtype=torch.float64, route=route)

    def ours(weight):
        return torch.func.functional_call(layer, {"weight": weight}, (view,)).sin()

    assert torch.autograd.gradgradcheck(ours, layer.weight)
    weights = torch.randn(4, 3, 5, dtype=torch.float64)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        expected = torch.vmap(transform(lambda w: (torch.tensor(dense) @ w.T).sin()))(weights)
        assert_close(torch.vmap(transform(ours))(weights), expected)


def twice_over(layer, given):
    loss = (layer(given).sin() * layer(given)).sum()
    loss.backward(retain_graph=True)
    loss.backward()


def negated_lazily(layer, given):
    layer(given).backward(torch._neg_view(torch.ones(ROWS, 19)))


def after_other_rows(layer, given):
    torch.cat([torch.ones(2, 19), layer(given)]).sgn().sum().backward()


USES = {
    "twice over": twice_over,
    "a sign that is a flag": negated_lazily,
    "zeros without memory": lambda layer, given: layer(given).sgn().sum().backward(),
    "a slice of such zeros": after_other_rows,
}


@pytest.mark.parametrize("route", ["sparse", "dense"])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_whatever_autograd_hands_back(route, use):
    (ours, theirs), (view, dense) = pair(route=route), view_and_dense("logged", "cpu")
    use(ours, view)
    use(theirs, torch.tensor(dense).float())
    assert_close(ours.weight.grad, theirs.weight.grad, rtol=1e-4, atol=1e-3)


@routes
def test_checkpointing_drops_the_same_inputs(options):
    view, gradients = view_and_dense("logged", "cpu")[0], []
    for run in (lambda f: f(), lambda f: checkpoint(f, use_reentrant=False)):
        layer = pair(dropout=0.5, **options)[0]
        run(lambda layer=layer: layer(view).sin()).sum().backward()
        gradients.append(weight_gradient(layer))
    assert torch.equal(*gradients)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_forward_mode_sees_the_same_inputs_dropped(monkeypatch):
    monkeypatch.setattr(inputs, "BLOCK_NNZ", 100)
    layer, view = pair(bias=False, dropout=0.5)[0], view_and_dense("logged", "cpu")[0]
    with torch.no_grad(), forward_ad.dual_level():
        weight = forward_ad.make_dual(layer.weight.clone(), layer.weight.clone())
        out = torch.func.functional_call(layer, {"weight": weight}, (view,))
        assert_close(*forward_ad.unpack_dual(out))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_loss_that_is_kept_doesnt_keep_its_batch(dropout):
    batch = next(iter(sl.SparseLoader(view_and_dense("logged", "cpu")[0], 6, output="store")))["X"]
    loss, matrix = pair(dropout=dropout)[0](batch).sum(), weakref.ref(batch._matrix)
    del batch
    loss.backward(retain_graph=True)
    assert matrix() is not None
    loss.backward()
    assert matrix() is None
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()


def test_a_weight_that_would_be_ignored_is_refused():
    layer, view = pair(sparse=True)[0], view_and_dense("logged", "cpu")[0]
    zeros = torch.zeros(19, COLUMNS)
    with pytest.raises(AttributeError, match=r"embedding\.weight"):
        torch.func.functional_call(layer, {"weight": zeros}, (view,))
    out = torch.func.functional_call(layer, {"embedding.weight": zeros.T}, (view,))
    assert_close(out, layer.bias.expand_as(out))


def test_the_route_follows_density_type_and_device():
    def is_sparse(density, device="cpu", dtype=torch.float32):
        nnz = int(1024 * 20_000 * density)
        return is_sparse_quicker((1024, 20_000), nnz, 128, dtype, torch.device(device))

    assert [is_sparse(density) for density in (0.003, 0.075, 0.6)] == [True, True, False]
    assert [is_sparse(density, "cuda") for density in (0.003, 0.015, 0.075)] == [True, True, False]
    assert not is_sparse(0.015, "cuda", torch.bfloat16)
    assert not is_sparse(0.003, "mps")


def test_bad_input():
    store = sl.load(counts(), device="cpu")
    with pytest.raises(ValueError, match="takes 5 columns, and the store has 37"):
        SparseLinear(5, 3)(store)
    with pytest.raises(ValueError, match="store is on cpu and the layer on meta"):
        SparseLinear(COLUMNS, 3, device="meta")(store)
    with pytest.raises(TypeError, match="not csr_matrix"):
        SparseLinear(COLUMNS, 3)(counts())
    for options, error in [
        ({"dropout": 1.5}, ValueError),
        ({"dropout": "0.1"}, TypeError),
        ({"route": "fast"}, ValueError),
        ({"route": "dense", "sparse": True}, ValueError),
    ]:
        with pytest.raises(error, match=next(iter(options))):
            SparseLinear(5, 3, **options)
