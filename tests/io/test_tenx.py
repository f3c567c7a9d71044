"""10x HDF5 files and mtx folders."""

import gzip
import io
import shutil

import h5py
import numpy as np
import pytest
import scipy.io

import sparseloader as sl
from tests.io.files import assert_holds
from tests.matrices import counts

pytestmark = pytest.mark.usefixtures("small_blocks")
X = counts(30, 6, 0.5).astype(np.int32)
IDS, SYMBOLS = [f"ENSG{j}" for j in range(6)], ["NA", "A", "A", "007", "CD3", "CD4"]
KINDS, BARCODES = ["Gene Expression"] * 4 + ["Antibody Capture"] * 2, [f"B{i}-1" for i in range(30)]


def write_group(file, name, matrix, **arrays):
    rows = matrix[:, ::-1].sorted_indices()  # so that indices descend, as Cell Ranger 3's do
    arrays |= {"indptr": rows.indptr, "indices": 5 - rows.indices, "data": rows.data}
    for key, values in (arrays | {"shape": matrix.shape[::-1], "barcodes": BARCODES}).items():
        file[f"{name}/{key}"] = np.array(values, "S") if isinstance(values, list) else values


def write_folder(folder, prefix="", matrix=X, encode=str.encode, suffix=""):
    body = io.BytesIO()
    scipy.io.mmwrite(body, matrix.T)
    features = "\n".join(map("\t".join, zip(IDS, SYMBOLS, KINDS, strict=True)))
    texts = {"matrix.mtx": body.getvalue().decode(), "features.tsv": features}
    for name, text in (texts | {"barcodes.tsv": "\n".join(BARCODES) + "\n\n"}).items():
        (folder / f"{prefix}{name}{suffix}").write_bytes(encode(text))


def test_hdf5_since_cell_ranger_3(device, tmp_path):
    features = {
        "id": IDS,
        "name": SYMBOLS,
        "feature_type": KINDS,
        "genome": list("hhmm") + [""] * 2,
    }
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        arrays = {f"features/{key}": values for key, values in features.items()}
        write_group(file, "matrix", X, filtered_barcodes=np.arange(30) < 4, **arrays)
    store = sl.load(path, device=device)
    assert_holds(store, X)
    assert (list(store.var.index), list(store.var["gene_symbols"])) == (IDS, SYMBOLS)
    assert (list(store.obs.index), store.obs["filtered_barcodes"].sum()) == (BARCODES, 4)
    assert_holds(sl.load(path, feature_types="Antibody Capture"), X[:, 4:])
    assert_holds(sl.load(path, genome="m", feature_types=["Gene Expression"]), X[:, 2:4])
    with pytest.raises(ValueError, match="Available: 'Gene Expression', 'Antibody Capture'"):
        sl.load(path, feature_types="Peaks")


def test_hdf5_with_a_group_for_each_genome(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        write_group(file, "hg19", X, genes=IDS, gene_names=SYMBOLS)
        write_group(file, "mm10", 2 * X, genes=IDS, gene_names=SYMBOLS)
    store = sl.load(path, genome="mm10", feature_types="Gene Expression")
    assert_holds(store, 2 * X)
    assert list(store.var["gene_symbols"]) == SYMBOLS
    with pytest.raises(sl.FormatError, match="'hg19', 'mm10'"):
        sl.load(path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prefix": "GSM1_a.[b]_", "suffix": ".gz", "encode": lambda s: gzip.compress(s.encode())},
        {"encode": lambda s: s.replace("\n", "\r\n").encode("utf-8-sig")},
        {"matrix": X.T},
    ],
    ids=["plain", "geo", "windows", "cells for rows"],
)
def test_folders(options, device, tmp_path):
    write_folder(tmp_path, **options)
    store = sl.load(tmp_path, device=device)
    assert_holds(store, X)
    assert list(store.obs.index) == BARCODES
    assert store.var.reset_index().to_numpy().T.tolist() == [IDS, SYMBOLS, KINDS]
    assert_holds(sl.load(tmp_path, feature_types="Gene Expression"), X[:, :4])


def test_a_folder_of_several_samples(tmp_path):
    write_folder(tmp_path, "GSM1_")
    write_folder(tmp_path, "GSM10_", 2 * X)
    with pytest.raises(sl.FormatError, match=r"several samples.*GSM10_"):
        sl.load(tmp_path)
    assert_holds(sl.load(tmp_path / "GSM1"), X)
    assert_holds(sl.load(tmp_path / "GSM10_"), 2 * X)
    assert_holds(sl.load(tmp_path / "GSM1_matrix.mtx"), X.T)


def test_a_folder_whose_files_disagree(tmp_path):
    write_folder(tmp_path)
    (tmp_path / "barcodes.tsv").write_text("\n".join(["header", *BARCODES]))
    with pytest.raises(sl.FormatError, match=r"30 barcodes.*barcodes\.tsv 31"):
        sl.load(tmp_path)
    (tmp_path / "features.tsv").write_text("\n".join(f"{name},x" for name in IDS))
    with pytest.raises(sl.FormatError, match="separated by tabs"):
        sl.load(tmp_path)
    (tmp_path / "barcodes.tsv").unlink()
    with pytest.raises(sl.FormatError, match=r"needs barcodes\.tsv"):
        sl.load(tmp_path)


def test_a_prefix_names_one_sample_and_no_other(tmp_path):
    samples = {"S11{}": 1, "S2{}": 2, "S22{}": 3, "{}": 4, "G_{}_a": 5, "G_{}_b": 6}
    for name, value in samples.items():
        (tmp_path / f"{name.format('matrix')}.mtx").write_text(
            f"%%MatrixMarket matrix coordinate integer general\n1 1 1\n1 1 {value}\n"
        )
        (tmp_path / f"{name.format('features')}.tsv").write_text(f"gene{value}\tA\n")
        (tmp_path / f"{name.format('barcodes')}.tsv").write_text(f"cell{value}\n")
    with pytest.raises(FileNotFoundError):
        sl.load(tmp_path / "S1")
    with pytest.raises(sl.FormatError, match=r"several samples.*G_matrix_a"):
        sl.load(tmp_path)
    for start, value in {"S2": 2, "matrix": 4, "G_matrix_b": 6}.items():
        store = sl.load(tmp_path / start)
        assert_holds(store, [[value]])
        assert (store.obs.index[0], store.var.index[0]) == (f"cell{value}", f"gene{value}")


@pytest.mark.parametrize(
    ("matrix", "features", "barcodes"),
    [
        ("GSM1_raw_counts.mtx", "GSM1_genes.tsv", "GSM1_raw_barcodes.tsv"),
        ("cells_x_genes.mtx", "cells_x_genes.genes.txt", "cells_x_genes.barcodes.txt"),
        ("GSM1_matrix.mtx", "GSM1_genes.tsv", "GSM1_barcodes.tsv"),
        ("GSM1_matrix.mtx", "GSM1_peaks.tsv", "barcodes.tsv"),
    ],
)
def test_the_nearest_names_go_with_a_matrix(matrix, features, barcodes, tmp_path):
    write_folder(tmp_path)
    for old, new in {"matrix.mtx": matrix, "features.tsv": features}.items():
        (tmp_path / old).rename(tmp_path / new)
    (tmp_path / "barcodes.tsv").rename(tmp_path / barcodes)
    (tmp_path / "features.tsv").write_text("\n".join("uvwxyz"))  # shared by other samples
    (tmp_path / "GSM_features.tsv").write_text("\n".join("abcdef"))
    store = sl.load(tmp_path)
    assert_holds(store, X)
    assert list(store.obs.index) == BARCODES
    assert list(store.var.index) == (list("uvwxyz") if "peaks" in features else IDS)


@pytest.mark.parametrize(("file", "names"), [("features.tsv", IDS), ("barcodes.tsv", BARCODES)])
def test_names_that_r_separated_by_spaces_are_refused(file, names, tmp_path):
    write_folder(tmp_path)
    (tmp_path / file).write_text("".join(f'"{at}" "{name}"\n' for at, name in enumerate(names)))
    with pytest.raises(sl.FormatError, match=f"{file}: .*separated by tabs"):
        sl.load(tmp_path)


@pytest.mark.parametrize("form", ["tar", "gztar", "zip"])
def test_an_archive_of_a_folder_must_be_unpacked(form, tmp_path):
    (tmp_path / "sample").mkdir()
    write_folder(tmp_path / "sample")
    with pytest.raises(sl.FormatError, match=r"(?i)unpack"):
        sl.load(shutil.make_archive(tmp_path / "a", form, tmp_path, "sample"))
