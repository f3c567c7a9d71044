"""`load` of matrices that are already in memory."""

import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparseloader as sl
from sparseloader.store import devices
from sparseloader.store.layouts import plain
from tests.io.files import assert_holds
from tests.matrices import counts

pytestmark = [
    pytest.mark.usefixtures("small_blocks"),
    pytest.mark.filterwarnings("ignore:Sparse (.* tensor support|invariant checks)"),
]
X = counts(60, 36)


@pytest.mark.parametrize("kind", ["matrix", "array"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_every_scipy_format(layout, kind, device):
    options = {"blocksize": (4, 3)} if layout == "bsr" else {}
    matrix = getattr(sp, f"{layout}_{kind}")(X.toarray(), **options)
    store = sl.load(matrix, device=device)
    assert_holds(store, X)
    assert (store.indices.dtype, store.data.dtype) == (torch.uint16, torch.uint8)


TENSORS = {
    "strided": lambda t: t,
    "transposed": lambda t: t.T.contiguous().T,
    "coo": torch.Tensor.to_sparse,
    "hybrid": lambda t: t.to_sparse(1),
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda t: t.to_sparse_bsr((4, 3)),
    "bsc": lambda t: t.to_sparse_bsc((4, 3)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.bool])
@pytest.mark.parametrize("layout", TENSORS)
def test_every_torch_layout(layout, dtype, device):
    dense = torch.from_numpy(X.toarray() / 3).to(device, dtype)
    tensor = TENSORS[layout](dense.clone().requires_grad_(dtype == torch.float32))
    assert_holds(sl.load(tensor, device=device), dense.double().cpu().numpy())


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_cupyx(layout):
    sparse = pytest.importorskip("cupyx.scipy.sparse")
    assert_holds(sl.load(sparse.csr_matrix(X).asformat(layout)), X)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", ">i4", "u8", "f2", ">f4", "g"])
def test_numpy_types_and_strides(dtype, device):
    dense = X.toarray().astype(dtype)[::-1, ::2]
    dense.flags.writeable = False
    assert_holds(sl.load(dense, device=device), dense.astype(float))


@pytest.mark.parametrize("shape", [(0, 0), (0, 5), (5, 0), (1, 1)])
@pytest.mark.parametrize("make", [np.zeros, sp.csr_array, sp.csc_array, sp.coo_array])
def test_empty_matrices(shape, make, device, tmp_path):
    assert_holds(sl.load(make(shape), device=device), np.zeros(shape))
    assert_holds(sl.load(sl.convert(make(shape), tmp_path / "a"), device=device), np.zeros(shape))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([255.0], torch.uint8),
        ([127, -1], torch.int8),
        ([256.0], torch.uint16),
        ([255, -1], torch.int16),
        ([65536.0], torch.int32),
        ([2**31], torch.uint32),
        ([2**53 + 1], torch.int64),
        ([0.5, np.nan, -np.inf], torch.float16),
        ([0.5, 2049], torch.float32),
        ([np.float32(0.1)], torch.float32),
        ([0.1], torch.float64),
        ([0.5, 2**24 + 1], torch.float64),
        ([2.0**70], torch.float32),
    ],
)
@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array, sp.csc_array])
def test_type_is_the_narrowest_exact_one_wherever_values_lie(
    values, dtype, layout, device, tmp_path
):
    dense = np.ones((400, 1), np.array(values).dtype)
    dense[np.linspace(399, 0, len(values)).astype(int), 0] = values
    for source in (layout(dense), sl.convert(layout(dense), tmp_path / "a")):
        store = sl.load(source, device=device)
        assert store.data.dtype == dtype
        np.testing.assert_array_equal(store.data.cpu().numpy(), dense[:, 0])


@given(st.integers(0, 2**16), st.sampled_from([1, 7, 70_000]), st.sampled_from(["u1", "i1", "f4"]))
def test_unsorted_repeated_and_zero_entries(seed, width, dtype):
    rng = np.random.default_rng(seed)
    rows, columns = (
        np.sort(rng.integers(0, 40, 300)),
        width - 1 - rng.integers(0, min(width, 9), 300),
    )
    data = rng.choice([0, 1, -1, 100], 300).astype(dtype)
    expected = sp.coo_array((data.astype(float), (rows, columns)), (41, width)).tocsr()
    expected.eliminate_zeros()
    matrix = sp.csr_array((data, columns, np.searchsorted(rows, np.arange(42))), (41, width))
    for source in (matrix, sp.coo_array((data, (rows, columns)), (41, width))):
        before = pickle.dumps(source)
        found = sl.load(source, device="cpu").to_scipy()
        for name in ("indptr", "indices", "data"):
            np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))
        assert pickle.dumps(source) == before


def test_a_store_shares_no_memory_with_its_source():
    matrix = sp.csr_array(([1, 2], [0, 70_000], [0, 2]), dtype=np.uint8)
    matrix.indptr, matrix.indices = matrix.indptr.astype("i8"), matrix.indices.astype("i4")
    obs, embedding = pd.DataFrame({"a": [1]}), np.ones((1, 2))
    store = sl.load(matrix, device="cpu", obs=obs, obsm={"e": embedding})
    matrix.data[:] = matrix.indices[:] = matrix.indptr[:] = embedding[:] = obs.loc[0, "a"] = 9
    assert (store.indptr.tolist(), store.indices.tolist()) == ([0, 2], [0, 70_000])
    assert (store.data.tolist(), store.obs["a"][0], store.obsm["e"].sum()) == ([1, 2], 1, 2)


@pytest.mark.parametrize("layout", ["csr", "csc", "bsr"])
@pytest.mark.parametrize(
    ("array", "at", "value", "cause"),
    [
        ("indptr", 0, 1, "starts at 1"),
        ("indptr", 5, -(2**31), "falls.*overflow"),
        ("indptr", -1, 10**6, "past the"),
        ("indices", 7, -1, "index -1 is out of range"),
        ("indices", 7, 65_536 + 3, "index 65,539 is out of range"),
    ],
)
def test_malformed_structure_is_refused(layout, array, at, value, cause):
    matrix = X.asformat(layout, copy=True)
    getattr(matrix, array)[at] = value
    with pytest.raises(sl.FormatError, match=cause):
        sl.load(matrix)


def test_malformed_tensors_are_refused():
    coo = torch.sparse_coo_tensor([[9], [0]], [1.0], (2, 2), check_invariants=False)
    with pytest.raises(sl.FormatError, match="row index 9"):
        sl.load(coo)


@pytest.mark.parametrize(
    ("source", "options", "error", "cause"),
    [
        (np.ones(3), {}, ValueError, "2-D"),
        (np.ones((2, 2), complex), {}, ValueError, "real numbers"),
        (np.array([["a"]]), {}, ValueError, "real numbers"),
        (np.full((1, 1), 2**64 - 1, np.uint64), {}, ValueError, "exactly"),
        ([[1, 2]], {}, TypeError, "numpy.array"),
        ({}, {}, TypeError, "not dict"),
        ([], {}, ValueError, "empty"),
        ("no such file.h5ad", {}, FileNotFoundError, "no such file"),
        (X, {"matrix": "raw"}, KeyError, "Available: 'X'"),
        (X, {"genome": "mm10"}, ValueError, "for 10x files"),
        (X, {"join": "left"}, ValueError, "'inner', 'outer'"),
        (X, {"obs": {"a": [1]}}, ValueError, "60 rows"),
        (X, {"obsm": {"a": np.ones((2, 2))}}, ValueError, "60 rows"),
        (X, {"obsm": ["a"]}, KeyError, "no obsm array 'a'"),
        (X, {"columns": [36]}, IndexError, "out of range"),
        (X, {"mmap": True}, ValueError, "sparseloader convert"),
    ],
)
def test_bad_arguments(source, options, error, cause):
    with pytest.raises(error, match=cause):
        sl.load(source, **options)


def test_columns_by_name(device):
    var = pd.DataFrame({"n": range(36)}, index=["twice", "twice", *(f"g{j}" for j in range(2, 36))])
    store = sl.load(X, device=device, var=var, columns=["g9", "new", "g2"], missing="zero")
    assert_holds(store, X.toarray()[:, [9, 0, 2]] * [1, 0, 1])
    assert list(store.var.index) == ["g9", "new", "g2"]
    assert (store.var["n"].dtype, store.var["n"].tolist()) == ("Int64", [9, pd.NA, 2])
    with pytest.raises(KeyError, match="'new'"):
        sl.load(X, var=var, columns=["new"])
    with pytest.raises(ValueError, match="ambiguous"):
        sl.load(X, var=var, columns=["twice"])


def test_anndata_with_its_views_and_backed_files(device, tmp_path):
    anndata = pytest.importorskip("anndata")
    whole = anndata.AnnData(X, layers={"twice": 2 * X.toarray()}, obsm={"s": X[:, :3]})
    whole.obs["n"], whole.raw = np.arange(60), whole
    adata = whole[10:50, :9]
    store = sl.load(adata, device=device, obsm="s")
    assert_holds(store, X[10:50, :9])
    pd.testing.assert_frame_equal(store.obs, whole.obs[10:50])
    np.testing.assert_array_equal(store.obsm["s"], X[10:50, :3].toarray())
    assert_holds(sl.load(adata, device=device, matrix="raw"), X[10:50])
    assert_holds(sl.load(adata, device=device, matrix="layers/twice"), 2 * X[10:50, :9])
    assert adata.is_view
    whole.write_h5ad(tmp_path / "a.h5ad")
    backed = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    assert_holds(sl.load(backed, device=device), X)
    assert_holds(sl.load(backed, device=device, matrix="raw"), X)
    backed.file.close()


def test_a_bare_matrix_needs_no_anndata(monkeypatch):
    monkeypatch.setitem(sys.modules, "anndata", None)
    assert_holds(sl.load(X), X)


def test_what_cannot_fit_is_refused_with_the_other_tiers(monkeypatch):
    monkeypatch.setattr(devices, "_CHECKED_BYTES", 0)
    monkeypatch.setattr(devices, "free_bytes", lambda device: 1500)
    needed = 8 * 61 + 3 * X.nnz
    with pytest.raises(
        MemoryError, match=rf"{needed:,} bytes.*1,500 bytes.*packed=True.*mmap=True"
    ):
        sl.load(X, device="cpu")


def test_off_the_host_a_late_wide_value_means_reading_again_not_a_second_copy(monkeypatch):
    monkeypatch.setattr(plain, "KEPT_BYTES", 0)
    blocks = [
        sl.load(np.full((2, 3), value), device="cpu")._matrix.layout.csr for value in (1, 300)
    ]
    allocated = []
    monkeypatch.setattr(
        plain,
        "empty",
        lambda *args: (
            allocated.append(args[1]) or torch.empty(args[0], dtype=args[1], device=args[2])
        ),
    )
    layout = plain.stream_plain(lambda: iter(blocks), (4, 3), 12, torch.device("meta"))
    assert allocated == [torch.uint16, torch.uint8, torch.uint16, torch.uint16]
    assert layout.offsets.tolist() == [0, 3, 6, 9, 12]
