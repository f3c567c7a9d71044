"""Writing input files by hand, so that a test can give them any oddity."""

import h5py
import numpy as np
import scipy.sparse as sp
import torch

TEXT = h5py.string_dtype()


def write_matrix(group, name, matrix, **storage):
    if not sp.issparse(matrix):
        group.create_dataset(name, data=matrix, **storage)
        return
    node = group.create_group(name)
    node.attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": matrix.shape})
    for key in ("indptr", "indices", "data"):
        node.create_dataset(key, data=getattr(matrix, key), **(storage if key != "indptr" else {}))


def write_frame(group, name, index, **columns):
    node = group.create_group(name)
    node.attrs.update({"_index": "_index", "column-order": np.array(list(columns), TEXT)})
    node["_index"] = np.array(index, TEXT)
    for key, values in columns.items():
        node[key] = values


def write_h5ad(path, matrix, genes=None, **storage):
    with h5py.File(path, "w") as file:
        write_matrix(file, "X", matrix, **storage)
        write_frame(file, "obs", [f"cell{i}" for i in range(matrix.shape[0])])
        write_frame(file, "var", genes or [f"gene{j}" for j in range(matrix.shape[1])])
    return path


def replace_dataset(path, name, values=None, **options):
    with h5py.File(path, "r+") as file:
        del file[name]
        file.create_dataset(name, data=values, **options)


def assert_holds(store, expected):
    """The store has these values, in canonical rows."""
    expected = expected.toarray() if sp.issparse(expected) else np.asarray(expected)
    assert (store.shape, store.nnz) == (expected.shape, np.count_nonzero(expected))
    rows = store.to_scipy()
    assert rows.has_canonical_format
    np.testing.assert_array_equal(rows.toarray(), expected)
    assert store.materialize().indptr.dtype == torch.int64
