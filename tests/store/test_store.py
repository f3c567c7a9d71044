import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, StackDataset, Subset, default_collate

import sparseloader as sl
from sparseloader.store import devices
from tests.matrices import as_numpy, counts

MATRIX = counts(20, 11)
DENSE = MATRIX.toarray()
NAMES = [f"g{j}" for j in range(11)]
MASK = np.arange(20) % 3 == 0


@pytest.fixture
def store(device, backend):
    obs = {"kind": pd.Categorical(list("abcd") * 5), "depth": np.arange(20)}
    var = pd.DataFrame({"length": np.arange(11) * 10}, index=NAMES)
    return sl.load(
        MATRIX, device=device, obs=obs, var=var, obsm={"xy": np.arange(40).reshape(20, 2)}
    )


def test_describes_itself(store, device, backend):
    assert (store.shape, len(store), store.nnz) == ((20, 11), 20, MATRIX.nnz)
    assert (store.device, store.backend) == (device, backend.NAME)
    assert store.nbytes == 21 * 8 + MATRIX.nnz * 3
    assert [a.dtype for a in (store.indptr, store.indices, store.data)] == [
        torch.int64,
        torch.uint16,
        torch.uint8,
    ]
    assert store.row_ids.tolist() == list(range(20))
    for fact in ("20 x 11", f"{MATRIX.nnz} non-zeros", "uint8", "'kind'", "'length'", "'xy'"):
        assert fact in repr(store)


ROWS = [
    *(3, -1, np.int16(7), np.array(4)),
    *(slice(None), slice(3, 100), slice(None, None, -3), slice(5, 5), ...),
    *([], [4, 4, -20, 19], range(2, 9, 3), MASK, MASK.tolist(), np.zeros(20, bool)),
    *(np.array([3, 1], dtype) for dtype in ("u1", "u8", ">i4")),
    *(np.arange(20)[::-2], np.array([[1, 2], [3, 4]]), np.broadcast_to(np.int64(2), 3)),
    *(pd.Series([5, 2], index=[9, 8]), pd.Series(MASK), pd.Index([1, 0])),
]


@pytest.mark.parametrize("rows", ROWS, ids=lambda rows: type(rows).__name__)
def test_rows_mean_what_they_mean_in_numpy(store, device, rows):
    batch = store[rows]
    assert (batch.dtype, batch.device, batch.shape) == (torch.float32, device, DENSE[rows].shape)
    np.testing.assert_array_equal(as_numpy(batch), DENSE[rows])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_rows_as_tensors(store, device, dtype):
    for where in {device, torch.device("cpu")}:
        rows = torch.tensor([5, 0, -2, 0, 5, 0], dtype=dtype, device=where)[::2]
        np.testing.assert_array_equal(as_numpy(store[rows]), DENSE[[5, -2, 5]])
        np.testing.assert_array_equal(as_numpy(store[list(rows)]), DENSE[[5, -2, 5]])
        np.testing.assert_array_equal(as_numpy(store[rows[1]]), DENSE[-2])
        np.testing.assert_array_equal(
            as_numpy(store[torch.tensor(MASK, device=where)]), DENSE[MASK]
        )


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        (20, IndexError, "row 20 is out of range.* 20 rows"),
        ([0, -21], IndexError, "row -21"),
        (torch.tensor([3, 20]), IndexError, "row 20"),
        ([2**70], IndexError, "out of range"),
        (np.array([2**64 - 1], np.uint64), IndexError, "out of range"),
        (MASK[:-1], IndexError, "mask"),
        ([1.0], IndexError, "float64"),
        (torch.ones(1), IndexError, "float32"),
        ((1, 2), TypeError, "select_columns"),
        ((slice(None), 2), TypeError, "tuple"),
        ("cell", TypeError, "str"),
        (None, TypeError, "NoneType"),
        (True, TypeError, "bool"),
    ],
)
def test_bad_rows_are_refused(store, rows, error, message):
    for call in (store.gather, store.take):
        with pytest.raises(error, match=message):
            call(rows)


def test_unchecked_bad_rows_are_zeros(store, device):
    shifted = store + 1
    for rows in (
        torch.tensor([2, 20, -21], device=device),
        [2, 2**70, -(2**70)],
        np.array([2, 2**64 - 1, 99], np.uint64),
    ):
        batch = as_numpy(shifted.gather(rows, check=False))
        np.testing.assert_array_equal(batch, [DENSE[2] + 1, np.zeros(11), np.zeros(11)])


def test_out_is_filled_and_autograd_knows(store, device):
    out = torch.ones(2, 11, device=device)
    loss = (out * torch.ones(11, device=device, requires_grad=True)).sum()
    assert store.gather([2, 5], out=out) is out
    np.testing.assert_array_equal(as_numpy(out), DENSE[[2, 5]])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_wrong_out_is_refused(store, device):
    for out, message in [
        (torch.empty(3, 11, device=device), "shape"),
        (torch.empty(2, 11, device=device, dtype=torch.float64), "dtype=out.dtype"),
        (torch.empty(11, 2, device=device).T, "contiguous"),
        (torch.empty(2, 11, device="meta"), "meta"),
        (torch.empty(2, 11, device=device, requires_grad=True), "gradient"),
    ]:
        with pytest.raises(ValueError, match=message):
            store.gather([0, 1], out=out)
    with pytest.raises(TypeError, match="tensor"):
        store.gather([0, 1], out=np.empty((2, 11), np.float32))


def test_output_types_that_would_change_values_are_refused(device):
    large = sl.load(np.array([[1.0, 70_000], [3, 0]], np.float32), device=device)
    with pytest.raises(ValueError, match=r"70000.*float16"):
        large.gather([1], dtype=torch.float16)
    assert large.take([1]).gather(0, dtype=torch.float16).tolist() == [3, 0]
    assert (large / 2).gather(0, dtype=torch.float16).tolist() == [0.5, 35_008]
    with pytest.raises(ValueError, match="float32"):
        sl.load(np.array([[1e300]]), device=device)[0]
    with pytest.raises(ValueError, match="int32"):
        sl.load(np.array([[2**31]]), device=device).gather(0, dtype=torch.int32)
    for fractions in (sl.load(np.array([[0.5]]), device=device), large.log1p()):
        with pytest.raises(ValueError, match="integer data"):
            fractions.gather(0, dtype=torch.int32)
    with pytest.raises(ValueError, match="bfloat16"):
        large.gather(0, dtype=torch.uint8)


def test_stored_nan_and_infinity_are_no_overflow(device):
    values = np.array([[np.inf, -np.inf, np.nan, 0.1]], np.float32)
    batch = sl.load(values, device=device).gather([0], dtype=torch.float16)
    np.testing.assert_array_equal(batch.cpu().numpy(), values.astype(np.float16))


@pytest.mark.parametrize("shape", [(0, 5), (4, 0), (0, 0), (3, 2)])
def test_matrices_with_nothing_in_them(device, backend, shape):
    store = sl.load(sp.csr_matrix(shape), device=device)
    for same in (
        store,
        store.take(slice(None)),
        store.select_columns(slice(None)),
        store.normalize_total().log1p(),
    ):
        assert same[:].shape == same.to_scipy().shape == same.to_torch().shape == shape
        assert not same[:].any()
        assert sum(len(batch["X"]) for batch in sl.SparseLoader(same, 2, shuffle=True)) == shape[0]


def assert_holds(store, expected):
    """The store is canonical, and equal to `expected`."""
    ours, theirs = store.to_scipy(), sp.csr_matrix(expected)
    assert ours.shape == theirs.shape
    for name in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))


@given(rows=st.lists(st.integers(-20, 19), max_size=30))
def test_take(store, rows):
    taken = store.take(rows)
    assert_holds(taken, DENSE[rows])
    pd.testing.assert_frame_equal(taken.obs, store.obs.iloc[rows])
    np.testing.assert_array_equal(taken.obsm["xy"], store.obsm["xy"][rows])


@given(columns=st.lists(st.integers(-11, 10), max_size=30))
def test_select_columns(store, columns):
    selected = store.select_columns(columns)
    assert_holds(selected, DENSE[:, columns])
    pd.testing.assert_frame_equal(selected.var, store.var.iloc[columns])


def test_select_columns_by_name_and_mask(store):
    assert_holds(store.select_columns(["g7", "g0"]), DENSE[:, [7, 0]])
    assert_holds(store.select_columns("g7"), DENSE[:, [7]])
    assert_holds(store.select_columns(store.var.index[::-1]), DENSE[:, ::-1])
    assert_holds(store.select_columns(store.var["length"] > 70), DENSE[:, 8:])
    with pytest.raises(KeyError, match=r"'new'.*Available: 'g0'"):
        store.select_columns(["g1", "new"])
    with pytest.raises(IndexError, match="column 11"):
        store.select_columns([11])
    with pytest.raises(ValueError, match="'error' or 'zero'"):
        store.select_columns(["g1"], missing="skip")
    padded = (store + 1).select_columns(["new", "g1"], missing="zero")
    assert padded.var.index.tolist() == ["new", "g1"]
    np.testing.assert_array_equal(as_numpy(padded[:]), np.c_[np.zeros(20), DENSE[:, 1] + 1])


def test_var_keeps_its_types_beside_absent_columns(store, tmp_path):
    anndata = pytest.importorskip("anndata")
    store.var["flag"], store.var["length"] = True, 2**60 + 1
    padded = store.select_columns(["new", "g1"], missing="zero")
    padded.to_anndata().write_h5ad(tmp_path / "padded.h5ad")
    var = anndata.read_h5ad(tmp_path / "padded.h5ad").var
    assert var.to_dict("list") == {"length": [None, 2**60 + 1], "flag": [None, True]}
    assert store.var.dtypes.tolist() == [np.int64, bool]


def test_a_vocabulary_that_matches_nothing_warns(store):
    with pytest.warns(UserWarning, match="none of the names 'CD4', 'CD8A'"):
        assert_holds(store.select_columns(["CD4", "CD8A"], missing="zero"), np.zeros((20, 2)))


def test_columns_with_no_order_are_refused(store):
    with pytest.raises(TypeError, match=r"list or array of names.*not set"):
        store.select_columns({"g1", "g2"})


def test_a_new_store_has_its_own_annotations_and_a_view_shares_them(store):
    for new in (store.select_columns([0, 1]), store.take([0, 1])):
        new.obs.iloc[0, 1], new.var.iloc[0, 0], new.obs["extra"] = -1, -1, 0
    store.log1p().obs["shared"] = 0
    assert store.obs.columns.tolist() == ["kind", "depth", "shared"]
    assert (store.obs.iloc[0, 1], store.var.iloc[0, 0]) == (0, 0)


@pytest.mark.parametrize(
    ("kind", "use"),
    [
        ("var", lambda store, path: store.select_columns(["g1"])),
        ("var", lambda store, path: store.save(path)),
        ("obs", lambda store, path: store.take([0])),
        ("obs", lambda store, path: store.save(path)),
        ("obs", lambda store, path: sl.SparseLoader(store, obs=["kind"])),
    ],
)
@pytest.mark.filterwarnings("ignore:The inplace keyword")  # pandas 3.1 deprecates it
def test_annotations_shortened_in_place_are_refused(store, tmp_path, kind, use):
    store.save(tmp_path / "whole")
    for edited in (sl.load(tmp_path / "whole", device=store.device), store):
        frame = getattr(edited, kind)
        whole = frame.copy()
        frame.drop(frame.index[0], inplace=True)
        with pytest.raises(ValueError, match=f"{kind} was changed in place"):
            use(edited, tmp_path / "out")
        setattr(edited, kind, whole)
        assert_holds(edited.take([0]).select_columns(["g1"]), DENSE[:1, 1:2])


def test_a_repeated_name_is_ambiguous(store):
    store.var = store.var.set_axis(["twin", "twin", *NAMES[2:]])
    assert_holds(store.select_columns(["g4"]), DENSE[:, [4]])
    with pytest.raises(ValueError, match=r"ambiguous.*'twin'"):
        store.select_columns(["twin"])


def test_selecting_changes_the_index_width_both_ways(device, backend):
    wide = counts(5, 70_001, 0.01)
    narrow = sl.load(wide, device=device).select_columns(np.arange(70_000, 4_464, -1))
    assert narrow.indices.dtype == torch.uint16
    assert_holds(narrow, wide[:, 70_000:4_464:-1].toarray())
    again = np.r_[np.arange(65_536), 0]
    assert narrow.select_columns(again).indices.dtype == torch.int32
    assert_holds(narrow.select_columns(again), wide[:, 70_000:4_464:-1].toarray()[:, again])


@pytest.mark.parametrize("rows", [None, np.array([2, 2, 19, 1, 0, 7])])
def test_blocks_cover_the_rows_in_bounded_pieces(store, rows):
    blocks = list(store._matrix.blocks(rows, max_nnz=6, max_rows=3))
    assert all(b.csr.n_rows == 1 or (b.csr.nnz <= 6 and b.csr.n_rows <= 3) for b in blocks)
    dense = np.zeros((20 if rows is None else 6, 11))
    for block in blocks:
        arrays = (a.cpu().numpy() for a in (block.csr.data, block.csr.indices, block.csr.indptr))
        dense[block.span] += sp.csr_matrix(tuple(arrays), (block.csr.n_rows, 11)).toarray()
    np.testing.assert_array_equal(dense, DENSE if rows is None else DENSE[rows])


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([200, 100], np.float32),
        ([-3, 0.5], np.float32),
        ([70_000, 2**24], np.float32),
        ([2**24 + 1, 1], np.float64),
        ([0.1, 1], np.float64),
        ([2**53 + 1, 1], np.int64),
    ],
)
def test_exports_are_wide_and_exact(device, backend, values, dtype):
    store = sl.load(np.array([values]), device=device)
    exported, tensor = store.to_scipy(), store.to_torch()
    assert exported.dtype == dtype
    assert (exported + exported).data.tolist() == [2 * value for value in values]
    assert (tensor.layout, tensor.device) == (torch.sparse_csr, device)
    assert tensor.to_dense().tolist() == [values]


def test_exports_share_no_memory(device):
    store = sl.load(np.array([[0.1, 0.2]], np.float32), device=device)
    store.to_scipy().data[:] = 9
    store.to_torch().values().fill_(9)
    assert torch.equal(store[0].cpu(), torch.tensor([0.1, 0.2]))


def test_to_anndata(store):
    pytest.importorskip("anndata")
    adata = store.log1p().to_anndata()
    np.testing.assert_allclose(adata.X.toarray(), np.log1p(DENSE), rtol=1e-6)
    assert (adata.var_names.tolist(), adata.obs["kind"].tolist()) == (NAMES, list("abcd") * 5)
    adata.obs["depth"] = 0
    assert store.obs["depth"].tolist() == list(range(20))


def test_to_cupy(store, device):
    if device.type == "cuda":
        np.testing.assert_array_equal(store.to_cupy().get().toarray(), DENSE)
    else:
        with pytest.raises(ValueError, match="on a GPU"):
            store.to_cupy()


def test_to(store, device):
    assert store.to(device) is store
    np.testing.assert_allclose(
        as_numpy(store.normalize_total(1).to("cpu").to(device)[2]),
        DENSE[2] / DENSE[2].sum(),
        rtol=1e-6,
    )
    for name in ("gpu", "cuda:99"):
        with pytest.raises(ValueError, match="cpu"):
            store.to(name)
    with pytest.raises(TypeError, match="float16 is not a device"):
        store.to(torch.float16)


def test_copies_and_pickles(store):
    view = store.normalize_total().log1p()
    expected = view[:]
    for twin in (pickle.loads(pickle.dumps(view)), copy.deepcopy(view)):
        assert torch.equal(twin[:], expected)


def test_what_cannot_fit_is_refused_before_allocating(store, monkeypatch):
    monkeypatch.setattr(devices, "_CHECKED_BYTES", 0)
    monkeypatch.setattr(devices, "free_bytes", lambda device: 100)
    with pytest.raises(MemoryError, match=r"880 bytes.*100 bytes.*fewer rows"):
        store[:]
    for too_much in (store.to_scipy, lambda: store.take(slice(None))):
        with pytest.raises(MemoryError, match="100 bytes"):
            too_much()


def test_a_dense_result_of_terabytes_is_refused(device):
    if devices.free_bytes(device) is None:
        pytest.skip("this system doesn't tell its free memory")
    with pytest.raises(MemoryError, match=r"4\.00 TB"):
        sl.load(sp.csr_matrix((10**6, 10**6)), device=device)[:]


def test_a_plain_dataloader_gathers_once_a_batch(store, monkeypatch):
    gathered, gather = [], store.gather
    monkeypatch.setattr(store, "gather", lambda rows: gathered.append(gather(rows)) or gathered[-1])
    batches = list(DataLoader(store, batch_size=8, sampler=range(19, -1, -1)))
    assert len(batches) == len(gathered) == 3
    assert all(
        batch is made and type(batch) is torch.Tensor
        for batch, made in zip(batches, gathered, strict=True)
    )
    np.testing.assert_array_equal(as_numpy(torch.cat(batches)), DENSE[::-1])


def test_other_collate_functions_and_wrappers_get_rows(store):
    def first(dataset, **options):
        return next(iter(DataLoader(dataset, batch_size=3, **options)))

    def drop_last_row(rows):
        rows.pop()
        return default_collate(rows)

    np.testing.assert_array_equal(as_numpy(first(store, collate_fn=torch.stack)), DENSE[:3])
    np.testing.assert_array_equal(as_numpy(first(store, collate_fn=drop_last_row)), DENSE[:2])
    np.testing.assert_array_equal(as_numpy(first(Subset(store, [9, 2, 4]))), DENSE[[9, 2, 4]])
    x, y = first(StackDataset(store, list(range(20))))
    assert (type(x), y.tolist()) == (torch.Tensor, [0, 1, 2])
    np.testing.assert_array_equal(as_numpy(x), DENSE[:3])


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_plain_dataloader_with_workers():
    dense = counts(200, 700).toarray()
    batches = list(DataLoader(sl.load(dense, device="cpu"), batch_size=32, num_workers=1))
    np.testing.assert_array_equal(torch.cat(batches).numpy(), dense)
