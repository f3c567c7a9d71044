"""Valid HDF5 and zarr files that few writers make: each is read, or is called unsupported."""

import ctypes
import json
import warnings

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import sparseloader as sl
from sparseloader.io.describing import describe
from tests.io.files import assert_holds, replace_dataset, write_frame, write_h5ad, write_matrix
from tests.io.test_anndata_files import write_zarr
from tests.matrices import counts

pytestmark = pytest.mark.usefixtures("small_blocks")
X = counts()
CELLS, GENES = (
    np.array([f"{k}{i}" for i in range(n)], object) for k, n in zip("cg", X.shape, strict=True)
)


@pytest.fixture
def path(tmp_path):
    return write_h5ad(tmp_path / "a.h5ad", X)


def write_numbered(root, key, items, is_frame=False):
    """A mapping or a data frame as anndata writes it with ``compat="0.14"``."""
    write_elem = pytest.importorskip("anndata").io.write_elem
    kind, version, attribute, array, prefix = (
        ("dataframe", "0.3.0", "df:columns", "columns", "column")
        if is_frame
        else ("dict", "0.2.0", "dict:keys", "keys", "item")
    )
    group = root.create_group(key)
    group.attrs.update({"encoding-type": kind, "encoding-version": version})
    for at, values in enumerate(items.values()):
        if isinstance(values, dict):
            write_numbered(group, f"{prefix}_{at}", values, is_frame=True)
        else:
            write_elem(group, f"{prefix}_{at}", values)
    if isinstance(root, h5py.Group):
        write_elem(group, array, np.array(list(items), object))
    else:
        group.attrs[attribute] = list(items)
    if is_frame:
        group.attrs.update({"df:index": 0, "df:shape": [len(values), len(items)]})


@pytest.mark.parametrize("form", ["h5ad", "zarr"])
def test_the_numbered_keys_of_anndata_0_14(form, tmp_path):
    path, kinds = tmp_path / "a", pd.Categorical(list("ab") * 30)
    with warnings.catch_warnings(action="ignore"):
        root = h5py.File(path, "w") if form == "h5ad" else write_zarr(path, X)
        if form == "h5ad":
            write_matrix(root, "X", X)
        write_numbered(root, "obs", {"": CELLS, "CD4/CD8": kinds, "_index": np.ones(60)}, True)
        write_numbered(root, "var", {"id": GENES}, True)
        write_numbered(root, "layers", {"item_1": 2 * X, "a/b": 3 * X})
        write_numbered(root, "obsm", {"p/q": {"": CELLS, "n": np.arange(60)}})
        getattr(root, "close", lambda: None)()
    store = sl.load(path, obsm="p/q")
    expected = pd.DataFrame({"CD4/CD8": kinds, "_index": np.ones(60)}, index=CELLS)
    pd.testing.assert_frame_equal(store.obs, expected)
    pd.testing.assert_index_equal(store.var.index, pd.Index(GENES, name="id"))
    np.testing.assert_array_equal(store.obsm["p/q"][:, 0], np.arange(60))
    assert_holds(sl.load(path, matrix="layers/item_1"), 2 * X)
    assert_holds(sl.load(path, matrix="layers/a/b"), 3 * X)
    assert [m["obsm"] for m in describe(path)["matrices"]] == [["p/q"]] * 3


@pytest.mark.parametrize(
    ("node", "kind", "options"),
    [
        ("/", "anndata", {}),
        ("X", "csr_matrix", {}),
        ("var", "dataframe", {}),
        ("var/_index", "string-array", {}),
        ("layers", "dict", {"matrix": "layers/a"}),
        ("obsm", "dict", {"obsm": "a"}),
        ("obsm/a", "array", {"obsm": "a"}),
    ],
)
def test_an_unknown_encoding_version_is_named(node, kind, options, path):
    with h5py.File(path, "r+") as file:
        file["layers/a"] = file["obsm/a"] = X.toarray()
        file[node].attrs.update({"encoding-type": kind, "encoding-version": "0.9.0"})
    with pytest.raises(sl.FormatError, match=r"encoding-version '0\.9\.0', which is unsupported"):
        sl.load(path, **options)
    if options:
        assert_holds(sl.load(path), X)


def test_slashes_in_keys_and_an_awkward_array(path):
    with h5py.File(path, "r+") as file:
        del file["obs"]
        write_frame(file, "obs", CELLS, **{"CD4/CD8": np.arange(60)})
        file["obsm/a/b"], file["obsm/airr/node0-data"] = np.ones((60, 2)), np.ones(99)
        file["obsm/airr"].attrs["encoding-type"] = "awkward-array"
    store = sl.load(path, obsm="a/b")
    assert (list(store.obs), store.obsm["a/b"].shape) == (["CD4/CD8"], (60, 2))
    assert describe(path)["matrices"][0]["obsm"] == ["a/b", "airr"]
    with pytest.raises(sl.FormatError, match="'awkward-array', which is unsupported"):
        sl.load(path, obsm="airr")


def view_values(path, name, length=X.nnz):
    """Make the matrix's values a virtual dataset over the file `name`."""
    layout = h5py.VirtualLayout((X.nnz,), X.dtype)
    layout[:length] = h5py.VirtualSource(name, "values", (X.nnz + 99,))[:length]
    with h5py.File(path, "r+") as file:
        del file["X/data"]
        file.create_virtual_dataset("X/data", layout)


@pytest.mark.parametrize("fault", [None, "half written", "short", "unmapped", "view of half"])
def test_a_virtual_array_needs_all_that_it_shows(fault, path):
    with h5py.File(path.with_name("100%.h5"), "w") as file:
        name = "inner" if fault == "view of half" else "values"
        length = X.nnz // 2 if fault == "short" else X.nnz + 99  # the last 99 are never written
        written = X.nnz if fault in (None, "unmapped") else X.nnz // 2
        file.create_dataset(name, (length,), X.dtype, chunks=(16,))[:written] = X.data[:written]
        if fault == "view of half":
            layout = h5py.VirtualLayout((length,), X.dtype)
            layout[:] = h5py.VirtualSource(".", name, (length,))
            file.create_virtual_dataset("values", layout)
    view_values(path, "100%%.h5", X.nnz - 9 * (fault == "unmapped"))
    if fault is None:
        assert_holds(sl.load(path), X)
        return
    with pytest.raises(sl.FormatError, match=r"X/data.*holds less than that"):
        sl.load(path)


def test_edge_chunks_that_were_left_unfiltered(path):
    library = ctypes.CDLL(h5py.h5p.__file__)  # h5py doesn't offer this option of HDF5's
    if not hasattr(library, "H5Pset_chunk_opts"):
        pytest.skip("HDF5's own functions can't be reached")
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((7, 5))
    properties.set_shuffle()
    properties.set_deflate(4)
    assert library.H5Pset_chunk_opts(ctypes.c_int64(properties.id), 2) >= 0
    with h5py.File(path, "w", libver="latest") as file:
        h5py.h5d.create(
            file.id, b"X", h5py.h5t.IEEE_F32LE, h5py.h5s.create_simple(X.shape), properties
        )
        file["X"][:] = X.toarray()
        corner = np.pad(file["X"][56:, 35:], (0, 3))
        assert file["X"].id.read_direct_chunk((56, 35)) == (0, corner.tobytes())
    assert_holds(sl.load(path), X)


def test_a_vast_dense_matrix_that_was_never_written_is_refused(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", (10**6, 10**6), "f4", chunks=(100, 100))
    with pytest.raises(sl.FormatError, match="holds far less than that"):
        sl.load(path)


def test_ones_that_were_left_to_the_fill_value(tmp_path):
    ones = X.sign()
    write_zarr(tmp_path / "a", ones, chunks=(32,), fill_value=1)
    assert_holds(sl.load(tmp_path / "a"), ones)
    path = write_h5ad(tmp_path / "a.h5ad", ones)
    replace_dataset(path, "X/data", shape=(X.nnz,), dtype="f4", chunks=(32,), fillvalue=1)
    assert_holds(sl.load(path), ones)

    one_entry = sp.csr_matrix(([5], ([0], [1])), (99, 2))
    write_zarr(tmp_path / "b", one_entry, chunks=(32,), fill_value=1)
    assert_holds(sl.load(tmp_path / "b"), one_entry)

    mixed = 2 * X
    mixed.data[32:64] = 1
    write_zarr(tmp_path / "c", mixed, chunks=(32,), fill_value=1)
    with pytest.warns(UserWarning, match="32 values are read as 1s, its fill value"):
        assert_holds(sl.load(tmp_path / "c"), mixed)


@pytest.mark.parametrize(
    "change",
    [
        {
            "chunk_grid": {
                "name": "rectilinear",
                "configuration": {"kind": "inline", "chunk_shapes": [[9, X.nnz - 9]]},
            }
        },
        {"codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "future"}]},
        {"data_type": "bfloat3"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_the_installed_zarr_lacks_is_unsupported(change, tmp_path):
    write_zarr(tmp_path / "a", X)
    file = tmp_path / "a/X/data/zarr.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(sl.FormatError, match="unsupported by zarr"):
        sl.load(tmp_path / "a")
    file.write_text("{")
    with pytest.raises(sl.FormatError, match="damaged"):
        sl.load(tmp_path / "a")


def test_stored_zeros_load_through_anndata_as_the_error_says(tmp_path):
    anndata, matrix = pytest.importorskip("anndata"), X.copy()
    matrix.data[:] = 0
    with warnings.catch_warnings(action="ignore"):
        anndata.AnnData(matrix).write_zarr(tmp_path / "a")
        in_memory = anndata.read_zarr(tmp_path / "a")
    with pytest.raises(sl.FormatError, match=r"anndata\.read_zarr\(path\)"):
        sl.load(tmp_path / "a")
    assert_holds(sl.load(in_memory), matrix)
