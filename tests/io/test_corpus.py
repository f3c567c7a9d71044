"""Real files from many writers, against the values that their reference readers find."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest

import sparseloader as sl

NEEDS = {"zarr": "zarr", "svmlight": "sklearn", "h5ad": "hdf5plugin"}
REFUSED = {
    "truncated.h5ad": "truncated",
    "anndata_0_11_no_x.h5ad": "no matrix X",
    "more_entries_than_header.mtx": "more entries than",
    "mudata_container.h5mu": "modality=: 'mod1', 'mod2'",
    "cellranger_1_2_two_genomes.h5": "genome=: 'another_genome', 'hg19_chr21'",
}
KINDS = ["h5ad", "zarr", "10x_h5", "10x_mtx", "mtx", "npz", "svmlight"]


def entries(corpus, kind):
    if kind in NEEDS:
        pytest.importorskip(NEEDS[kind])
    files = json.loads((corpus / "manifest.json").read_text())["files"]
    return [entry for entry in files if entry["kind"] == kind]


def choices(entry):
    """Each way to load a file, with what it must give."""
    for genome, reference in entry.get("reference_by_genome", {}).items():
        yield {"genome": genome}, reference
    if entry["name"] not in REFUSED:
        reference = entry.get("reference") or entry["reference_without_uns"]
        numeric = [key for key in reference.get("obsm_keys", []) if key != "df"]  # it has strings
        yield {"obsm": numeric or None}, reference
        if "raw" in reference:
            yield {"matrix": "raw"}, reference["raw"]
        for name, layer in reference.get("layers", {}).items():
            yield {"matrix": f"layers/{name}"}, layer


def assert_matches(store, reference):
    found = store.to_scipy().astype(np.float64).tocoo()
    assert (list(store.shape), store.nnz) == (reference["shape"], reference["nnz"])
    finite = np.isfinite(found.data)
    assert np.isnan(found.data).sum() == reference.get("n_nan", 0)
    total = reference.get("finite_sum", reference["sum"])
    weighted = found.data * (found.row % 97 + 1) * (found.col % 89 + 1)
    assert found.data[finite].sum() == pytest.approx(total, rel=1e-10, abs=1e-9)
    assert weighted[finite].sum() == pytest.approx(reference["position_weighted_sum"], rel=1e-10)
    if "obs_columns" in reference:
        assert [n for n in store.obs if n != "label"] == reference["obs_columns"]


@pytest.mark.parametrize("kind", KINDS)
def test_valid_files_load_and_convert(corpus, kind, device, tmp_path):
    cases = [(e["name"], *choice) for e in entries(corpus, kind) for choice in choices(e)]
    assert cases
    for name, options, reference in cases:
        store = sl.load(corpus / name, device=device, **options)
        assert_matches(store, reference)
        out = sl.convert(corpus / name, tmp_path / "out", overwrite=True, **options)
        again = sl.load(out, device=device)
        assert_matches(again, reference)
        assert again.data.dtype == store.data.dtype
        pd.testing.assert_frame_equal(again.obs, store.obs)
        pd.testing.assert_frame_equal(again.var, store.var)
        assert list(again.obsm) == list(options.get("obsm") or [])
        for key, array in store.obsm.items():
            np.testing.assert_array_equal(again.obsm[key], array)


@pytest.mark.parametrize(("name", "cause"), REFUSED.items())
def test_the_rest_are_refused_with_the_cause(corpus, name, cause):
    with pytest.raises(sl.FormatError, match=f"{name}: .*{cause}"):
        sl.load(corpus / name)


def test_annotations_are_those_that_anndata_reads(corpus):
    anndata = pytest.importorskip("anndata")
    for entry in entries(corpus, "h5ad"):
        if entry["name"] in REFUSED or entry["name"].startswith("r_writer"):
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = anndata.read_h5ad(corpus / entry["name"])
        dense = [k for k, v in expected.obsm.items() if isinstance(v, np.ndarray)]
        store = sl.load(corpus / entry["name"], obsm=dense)
        for ours, theirs in ((store.obs, expected.obs), (store.var, expected.var)):
            assert (list(ours.index), ours.index.name) == (list(theirs.index), theirs.index.name)
            ours = ours.set_axis(theirs.index)
            pd.testing.assert_frame_equal(ours, theirs, check_column_type=False, obj=entry["name"])
        for key in dense:
            np.testing.assert_array_equal(store.obsm[key], expected.obsm[key])


def test_labels_of_the_r_writer_get_their_names_back(corpus):
    obs = sl.load(corpus / "r_writer_seurat_pbmc_small.h5ad").obs
    assert obs["letter.idents"].value_counts().to_dict() == {"A": 53, "B": 27}
    assert set(obs["orig.ident"]) == {"SeuratProject"}


def test_one_modality_of_mudata(corpus):
    h5py = pytest.importorskip("h5py")
    store = sl.load(corpus / "mudata_container.h5mu", modality="mod2", device="cpu")
    with h5py.File(corpus / "mudata_container.h5mu") as file:
        np.testing.assert_array_equal(store[:], file["mod/mod2/X"][:])
        assert list(store.var.index) == list(file["mod/mod2/var/buzz"].asstr()[:])


def test_labelled_counts_take_three_bytes_an_entry(corpus, device):
    store = sl.load(corpus / "pbmc_facs_counts_labelled.h5ad", device=device)
    assert store.nbytes / store.nnz <= 3.1
