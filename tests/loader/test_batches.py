"""What is in a batch, and that it belongs to the user."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from torch.utils.data import DataLoader, IterableDataset

import sparseloader as sl
from tests.loader.stores import flat, labelled, rows_of
from tests.matrices import counts

WIDE = 2100  # so that a batch of 16 rows is large enough for its memory to be reused


def test_batches_hold_their_rows(backend, device):
    store, dense = labelled(device=device)
    loader = sl.SparseLoader(store, 10, shuffle=True, obs=["number"])
    batches = list(loader)
    assert isinstance(loader, IterableDataset)
    assert [len(batch["X"]) for batch in batches] == [10] * 10 + [3]
    assert len(loader) == 11
    assert flat(rows_of(batches)) == list(range(103))
    for batch in batches:
        assert list(batch) == ["X", "index", "number"]
        assert {tensor.device for tensor in batch.values()} == {device}
        assert (batch["X"].dtype, batch["index"].dtype) == (torch.float32, torch.int64)
        assert torch.equal(batch["X"].cpu(), dense[batch["index"].cpu()])
        assert torch.equal(batch["number"], batch["index"])


def test_an_epoch_of_many_windows(device):
    store, dense = labelled(3000, 5, device)
    batches = list(sl.SparseLoader(store, 2, shuffle=True))
    index = torch.cat([batch["index"] for batch in batches]).cpu()
    assert index.sort().values.tolist() == list(range(3000))
    assert torch.equal(torch.cat([batch["X"] for batch in batches]).cpu(), dense[index])


@pytest.mark.parametrize("batch_size", [5, 16])
def test_floats_are_aligned_like_fresh_tensors(backend, device, batch_size):
    # A matrix product rounds differently at other addresses, which an exact resume would notice.
    store, _ = labelled(device=device)
    store.obs["depth"] = 0.5
    ranked = sl.SparseLoader(store, batch_size, output="ranked", max_length=3)
    tensors = [batch["X"].values for batch in ranked]
    for batch in sl.SparseLoader(store, batch_size, obs="depth"):
        tensors += [batch["X"], batch["depth"]]
    assert {tensor.data_ptr() % 64 for tensor in tensors} == {0}


def test_a_dataloader_passes_batches_through(device):
    store, _ = labelled(device=device)
    direct, inner = (sl.SparseLoader(store, 10, shuffle=True) for _ in range(2))
    wrapped = DataLoader(inner, batch_size=None)
    assert len(wrapped) == 11
    assert [rows_of(wrapped) for _ in range(2)] == [rows_of(direct) for _ in range(2)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int32])
def test_dtype(device, dtype):
    store, dense = labelled(device=device)
    (batch,) = sl.SparseLoader(store, 200, dtype=dtype)
    torch.testing.assert_close(batch["X"].cpu(), dense.to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize(
    "rows", [[5, 3, 3, -1], slice(10, 50, 3), np.arange(103) % 4 == 0, torch.tensor([9, 2]), []]
)
def test_rows_keep_the_stores_numbers(device, rows):
    store, _ = labelled(device=device)
    expected = np.arange(103)[rows].tolist()
    loader = sl.SparseLoader(store, 3, rows=rows, obs="number")
    assert [n for batch in loader for n in batch["number"].tolist()] == expected
    assert flat(rows_of(sl.SparseLoader(store, 3, rows=rows, shuffle=True))) == sorted(expected)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"batch_size": 34}, [34, 34, 34, 1]),
        ({"batch_size": 34, "drop_last": True}, [34, 34, 34]),
        ({"batch_size": 34, "min_batch_size": 2}, [34, 34, 18, 17]),
        ({"batch_size": 200, "drop_last": True}, []),
    ],
)
def test_the_last_batches(device, options, sizes):
    loader = sl.SparseLoader(labelled(device=device)[0], **options)
    assert (len(loader), list(map(len, rows_of(loader)))) == (len(sizes), sizes)


@pytest.mark.parametrize("output", [{}, {"output": "csr"}, {"output": "ranked", "max_length": 2}])
def test_stores_with_nothing_in_them(device, output):
    for shape, n_batches in [((0, 4), 0), ((5, 0), 3), ((5, 4), 3)]:
        loader = sl.SparseLoader(sl.load(np.zeros(shape), device=device), 2, shuffle=True, **output)
        assert [len(list(loader)), len(list(loader))] == [n_batches] * 2
        loader.load_state_dict(loader.state_dict())


def test_several_matrices(backend, device):
    store, dense = labelled(device=device)
    stores = {"logged": store.log1p(), "counts": store, "few": store.select_columns([4, 0])}
    for batch in sl.SparseLoader(stores, 16, shuffle=True):
        expected = dense[batch["index"].cpu()]
        torch.testing.assert_close(batch["logged"].cpu(), expected.log1p())
        assert torch.equal(batch["counts"].cpu(), expected)
        assert torch.equal(batch["few"].cpu(), expected[:, [4, 0]])


def test_obs_of_every_type(device):
    obs = pd.DataFrame(
        {
            "category": pd.Categorical(["z", None, "a"], ["z", "unused", "a"]),
            "text": ["b", "a", None],
            "string": pd.array([None, "y", "x"], "string"),
            "numbered": pd.Categorical([30, 10, 30]),
            "float": [0.5, np.nan, 2.0],
            "small": np.array([1, 200, 3], np.uint8),
            "large": [2**40, -5, 0],
            "nullable": pd.array([4, None, 6], "Int32"),
            "flag": [True, False, True],
        }
    )
    loader = sl.SparseLoader(sl.load(np.eye(3), obs=obs, device=device), obs=list(obs))
    (batch,) = loader
    floats = batch.pop("float").cpu()
    torch.testing.assert_close(floats, torch.tensor([0.5, np.nan, 2.0]), equal_nan=True)
    del batch["X"]
    assert {tensor.dtype for tensor in batch.values()} == {torch.int64}
    assert {key: tensor.tolist() for key, tensor in batch.items()} == {
        "index": [0, 1, 2],
        "category": [0, -1, 2],
        "text": [1, 0, -1],
        "string": [-1, 1, 0],
        "numbered": [1, 0, 1],
        "small": [1, 200, 3],
        "large": [2**40, -5, 0],
        "nullable": [4, -1, 6],
        "flag": [1, 0, 1],
    }
    assert loader.categories == {
        "category": ["z", "unused", "a"],
        "text": ["a", "b"],
        "string": ["x", "y"],
        "numbered": [10, 30],
    }


@pytest.mark.parametrize("shard", [None, (0, 2), (1, 2)])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.25, 7.5, None, 3], torch.tensor([0.25, 7.5, np.nan, 3])),
        ([None, 2**60 + 1, np.nan, None], torch.tensor([-1, 2**60 + 1, -1, -1])),
        ([True, None, True, True], torch.tensor([1, -1, 1, 1])),
    ],
)
def test_numbers_held_as_objects_are_not_codes(tmp_path, device, shard, values, expected):
    sl.convert(np.eye(4), tmp_path / "store", obs={"y": pd.Series(values, dtype=object)})
    store = sl.load(tmp_path / "store", device=device, shard=shard)
    loader = sl.SparseLoader(store, obs=["y"])
    (batch,) = loader
    torch.testing.assert_close(
        batch["y"].cpu(), expected[store.row_ids], rtol=0, atol=0, equal_nan=True
    )
    assert loader.categories == {}


def test_categories_carry_over_to_another_store(device):
    first = sl.load(np.eye(3), obs={"kind": ["a", "b", "c"]}, device=device)
    second = sl.load(np.eye(4), obs={"kind": ["c", None, "a", "new"]}, device=device)
    train = sl.SparseLoader(first, obs={"y": "kind"})
    options = {"obs": {"y": "kind"}, "categories": train.categories}
    test = sl.SparseLoader(second, rows=[0, 1, 2], **options)
    assert next(iter(test))["y"].tolist() == [2, -1, 0]
    assert test.categories == {"y": ["a", "b", "c"]}
    with pytest.raises(ValueError, match="'new'"):
        sl.SparseLoader(second, **options)


def test_categories_given_as_a_tensor(device):
    store = sl.load(np.eye(3), obs={"y": [30, 10, 30]}, device=device)
    loader = sl.SparseLoader(store, obs=["y"], categories={"y": torch.tensor([30, 20, 10])})
    assert next(iter(loader))["y"].tolist() == [0, 2, 0]
    assert repr(loader.categories) == "{'y': [30, 20, 10]}"


def test_obsm(device):
    obsm = {
        "pca": np.arange(12.0).reshape(6, 2),
        "grid": np.arange(24, dtype="u2").reshape(6, 2, 2),
    }
    store = sl.load(np.eye(6), device=device)
    store = store._with(store._matrix, obsm=obsm)
    for batch in sl.SparseLoader(store, 4, shuffle=True, obsm={"z": "pca", "grid": "grid"}):
        rows = batch["index"].tolist()
        assert (batch["z"].dtype, batch["grid"].dtype) == (torch.float32, torch.int64)
        assert batch["z"].tolist() == obsm["pca"][rows].tolist()
        assert batch["grid"].tolist() == obsm["grid"][rows].tolist()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"store": counts()}, TypeError, "load"),
        ({"store": {}}, ValueError, "at least one"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": 2.0}, TypeError, "batch_size"),
        ({"batch_size": 4, "min_batch_size": 5}, ValueError, "min_batch_size"),
        ({"seed": None}, TypeError, "seed"),
        ({"obs": ["nope"]}, KeyError, "'kind', 'number'"),
        ({"obs": {"y": np.arange(103)}}, TypeError, "takes names"),
        ({"obs": pd.DataFrame({"number": np.zeros(103)})}, TypeError, "takes names"),
        ({"obsm": {"z": torch.ones(103, 2)}}, TypeError, "takes names"),
        ({"obsm": ["nope"]}, KeyError, "obsm"),
        ({"obs": {"index": "kind"}}, ValueError, "'index'"),
        ({"obs": "kind", "categories": {"typo": ["a"]}}, KeyError, "typo"),
        ({"obs": "kind", "categories": {"kind": list("abca")}}, ValueError, "repeat"),
        ({"obs": "kind", "categories": {"kind": set("abc")}}, TypeError, "order"),
        ({"obs": "kind", "categories": {"kind": {"a": 2, "b": 1, "c": 0}}}, TypeError, "order"),
        ({"balance": np.arange(103)}, TypeError, "one obs column"),
        ({"output": "ranked", "max_length": 2**40}, MemoryError, "103 rows"),
        ({"rows": [103]}, IndexError, "103"),
        ({"dtype": torch.int8}, ValueError, "float32"),
        ({"output": "coo"}, ValueError, "'ranked'"),
        ({"output": "ranked"}, ValueError, "max_length"),
        ({"output": "ranked", "max_length": 0}, ValueError, "max_length"),
        ({"max_length": 5}, ValueError, "ranked"),
        ({"block_size": 0}, ValueError, "block_size"),
        ({"block_size": 4, "balance": "kind"}, ValueError, "block_size"),
        ({"rank": 2, "world_size": 2}, ValueError, "out of range"),
        ({"rank": 0, "world_size": 104}, ValueError, "drop_last"),
        ({"device": "nowhere"}, ValueError, "not a device"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        sl.SparseLoader(**{"store": labelled()[0], **options})


def test_a_batch_that_cannot_fit_is_refused_at_once():
    store = sl.load(sp.csr_matrix((100_000, 10**8), dtype=np.float32), device="cpu")
    with pytest.raises(MemoryError, match=r"40,000,000,000,000 bytes.*batch_size"):
        sl.SparseLoader(store, 100_000)
    assert len(sl.SparseLoader(store, 100_000, output="csr")) == 1


def test_a_set_of_names_has_one_order():
    obs = {name: np.arange(3) for name in "abcdefgh"}
    loader = sl.SparseLoader(sl.load(np.eye(3), obs=obs), obs=set(obs))
    assert list(next(iter(loader))) == ["X", "index", *obs]


def test_a_pass_begun_in_inference_mode_can_be_trained_on(device):
    store, dense = labelled(device=device)
    batches = iter(sl.SparseLoader(store, 16))
    with torch.inference_mode():
        next(batches)
    weight = torch.ones(store.shape[1], device=device, requires_grad=True)
    (next(batches)["X"] @ weight).sum().backward()
    assert torch.equal(weight.grad.cpu(), dense[16:32].sum(0))


def test_stores_must_have_the_same_rows():
    with pytest.raises(ValueError, match="'b' has 50"):
        sl.SparseLoader({"a": labelled()[0], "b": labelled(50)[0]})


@pytest.mark.parametrize(
    "keep",
    [
        lambda x: x,
        lambda x: x[:, :],
        lambda x: x.detach(),
        lambda x: x.cpu().numpy(),
        lambda x: x.share_memory_(),
        torch.from_dlpack,
    ],
    ids=["tensor", "view", "detached", "numpy", "shared", "dlpack"],
)
def test_what_is_kept_is_never_overwritten(backend, device, keep):
    store, dense = labelled(200, WIDE, device)
    loader = sl.SparseLoader(store, 16, shuffle=True)
    kept = [(batch["index"], keep(batch["X"])) for n, batch in enumerate(loader) if n % 2]
    for _ in loader:
        pass
    for index, x in kept:
        assert torch.equal(torch.as_tensor(x).cpu(), dense[index.cpu()])


def test_memory_is_reused_but_never_once_shared():
    loader = sl.SparseLoader(labelled(50, WIDE)[0], 600, rows=np.arange(6000) % 50)
    # Were a batch's memory given back to the system, the array after it would take its place.
    seen = [(batch["X"].data_ptr(), np.empty((700, WIDE), np.float32)) for batch in loader]
    assert len({address for address, _ in seen}) <= 3
    for batch in loader:
        assert not batch["X"].is_shared()
        batch["X"].share_memory_()


def test_changing_a_batch_changes_nothing_else(backend, device):
    store, dense = labelled(200, WIDE, device)
    rows = np.arange(200)
    loader = sl.SparseLoader(store, 16, obs=["number"], rows=rows)
    rows[:] = 0
    for _ in range(2):
        for start, batch in zip(range(0, 200, 16), loader, strict=True):
            assert torch.equal(batch["X"].cpu(), dense[start : start + 16])
            expected = list(range(start, min(start + 16, 200)))
            assert batch["index"].tolist() == batch["number"].tolist() == expected
            for tensor in batch.values():
                tensor.fill_(7)


def test_backward_survives_later_batches_and_changes_to_them(backend, device):
    store, dense = labelled(200, WIDE, device)
    weight = torch.ones(WIDE, device=device, requires_grad=True)
    table = torch.ones(200, device=device, requires_grad=True)
    batches = iter(sl.SparseLoader(store, 16, obs=["number"]))
    first = next(batches)
    loss = (first["X"] @ weight).sum() + table[first["index"]].sum() + table[first["number"]].sum()
    del first
    for batch in batches:
        for tensor in batch.values():
            tensor.add_(1)
    loss.backward()
    assert torch.equal(weight.grad.cpu(), dense[:16].sum(0))
    assert table.grad.tolist() == [2] * 16 + [0] * 184


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_a_loader_of_its_own(device, clone):
    loader = sl.SparseLoader(labelled(device=device)[0], 10, shuffle=True)
    first = rows_of(loader)
    twin = clone(loader)
    assert rows_of(twin) == rows_of(loader) != first
    batches = iter(loader)
    next(batches)
    twin = clone(loader)
    next(batches)
    assert [one.state_dict()["position"] for one in (twin, loader)] == [10, 20]


def test_a_pickle_made_on_one_rank_does_not_keep_that_rank(monkeypatch):
    loader = sl.SparseLoader(labelled()[0], 10)
    with monkeypatch.context() as patch:
        for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
            patch.setattr(torch.distributed, name, lambda value=value: value)
        assert len(loader) == 6
        saved = pickle.dumps(loader)
    assert flat(rows_of(pickle.loads(saved))) == list(range(103))


def test_blocks_are_neighbours_in_the_store_whatever_the_order_of_rows():
    store, _ = labelled(5000, 3)
    rows = np.random.default_rng(0).permutation(5000)
    loader = sl.SparseLoader(store, 4 * 256, shuffle=True, rows=rows, block_size=4)
    batches = rows_of(loader)
    assert flat(batches) == list(range(5000)) != rows.tolist()
    assert (np.diff(sorted(batches[0])) > 1).sum() <= 256


def test_the_loader_imports_no_framework():
    code = (
        "import sys, sparseloader as sl, sparseloader.integrations; sl.SparseLoader, sl.split;"
        "assert not {'lightning', 'scvi', 'torchdata', 'anndata'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
