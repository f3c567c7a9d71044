"""The promise to folders: what the first release wrote opens, and is still what is written."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sparseloader as sl
from sparseloader.folder.reading import Folder
from tests.io.files import assert_holds

#: `digests` of the folders that commit 10c45e2 writes for `write`. They must never change.
RELEASED = {
    ("plain", "counts"): ("5eca801764c7b34d", "dcf097369c6efe70"),
    ("plain", "fractions"): ("7faf992f78fabcb1", "cd45de6d403445a5"),
    ("plain", "wide"): ("b8096b4dc904ea09", "fb85b869d17b5c45"),
    ("packed", "counts"): ("20da385af48d3c04", "5bbf4b723200d59b"),
    ("packed", "fractions"): ("3556306572d21323", "3a2a747127f8efe4"),
    ("packed", "wide"): ("d1e9a7357eb16268", "6bf5382eb9fef3f2"),
}


def write(out, layout, values):
    """A folder made without random numbers, whose streams numpy doesn't promise to keep."""
    n_rows, n_columns = (40, 70_000) if values == "wide" else (300, 90)
    cells = np.arange(n_rows * n_columns).reshape(n_rows, n_columns)
    dense = cells**2 % 1009 * (cells**2 % 1009 < 5 + cells % n_columns % 97 * 4)
    obs = pd.DataFrame(
        {
            "kind": pd.Categorical.from_codes(
                cells[:, 0] % 7 - 1, pd.Index(list("fedcba"), object)
            ),
            "n": np.arange(n_rows, dtype=np.int64),
        },
        pd.Index([f"cell{row}" for row in range(n_rows)], object),
    )
    obs.columns = obs.columns.astype(object)
    var = pd.DataFrame(index=pd.RangeIndex(n_columns), columns=pd.Index([], object))
    obsm = {"xy": dense[:, :2].astype(np.float32)}
    matrix = dense / 7 if values == "fractions" else dense
    return sl.convert(matrix, out, packed=layout == "packed", obs=obs, var=var, obsm=obsm)


def digests(folder):
    """Of the arrays and of the manifest. The bytes of Parquet files are pyarrow's to choose."""
    manifest = json.loads((folder / "manifest.json").read_bytes())
    names = [name for name in manifest["files"] if name.endswith(".npy")]
    arrays = b"".join((folder / name).read_bytes() for name in names)
    manifest["files"] = {name: name in names and entry for name, entry in manifest["files"].items()}
    # The first release ignores a key that it doesn't know.
    for key in ("sha256", "row_checksums", "var_sha256"):
        manifest.pop(key, None)
    return tuple(
        hashlib.sha256(b).hexdigest()[:16] for b in (arrays, json.dumps(manifest).encode())
    )


@pytest.mark.parametrize(("layout", "values"), RELEASED)
def test_folders_are_written_as_released(layout, values, tmp_path):
    assert digests(write(tmp_path / "a", layout, values)) == RELEASED[layout, values]


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_format_1_opens_for_good(layout, device):
    """These folders were written once and must never be written again."""
    folder = Path(__file__).parent / "format1" / layout
    Folder.open(folder).verify()
    store = sl.load(folder, device=device)
    assert_holds(store, np.arange(12 * 7).reshape(12, 7) ** 2 % 5 * 100)
    assert store.obs["kind"].cat.categories.tolist() == ["b", "a", "unused"]
    assert store.obs["kind"].cat.codes.tolist() == [1, 0, -1] * 4
    assert store.obs["dose"].cat.categories.tolist() == [10, 1]
    assert store.obs["age"].fillna(-1).tolist() == [1, -1, 3] * 4
    assert store.obs["any"].tolist() == [1, "é", (2.5, None)] * 4
    assert (store.obs.index[11], list(store.var.index)) == ("cell11", list("abcdefg"))
    assert store.obsm["X_pca"].ravel().tolist() == list(range(24))
    assert len(os.listdir(folder)) == len(Folder.open(folder).manifest["files"]) + 1
