import json

import h5py
import pandas as pd
import pytest
import torch

import sparseloader as sl
from sparseloader.cli import main
from sparseloader.io import arrays, describing, fitting
from tests.io.files import write_h5ad, write_matrix
from tests.matrices import counts

X = counts()


@pytest.fixture
def info(capsys):
    def info(path, *flags, status=0):
        with pytest.raises(SystemExit) as exited:
            main(["info", str(path), *flags])
        assert exited.value.code == status
        printed = capsys.readouterr().out
        return json.loads(printed) if flags else printed

    return info


def test_lists_each_matrix_with_its_true_size(info, tmp_path):
    with h5py.File(path := write_h5ad(tmp_path / "a.h5ad", X), "r+") as file:
        write_matrix(file, "layers/big", X.toarray() * 1000)
    described = info(path, "--json")
    assert (described["format"], described["disk_bytes"]) == ("h5ad", path.stat().st_size)
    assert [matrix["stored_as"] for matrix in described["matrices"]] == ["csr", "dense"]
    for matrix in described["matrices"]:
        store = sl.load(path, **matrix["choice"])
        assert (matrix["shape"], matrix["nnz"]) == (list(X.shape), X.nnz)
        assert (matrix["plain_bytes"], matrix["estimated"]) == (store.nbytes, ["packed_bytes"])


def test_the_calls_it_suggests_load_that_matrix_in_that_layout(info, tmp_path):
    with h5py.File(file := write_h5ad(tmp_path / "a.h5ad", X), "r+") as opened:
        write_matrix(opened, "layers/big", X * 1000)
    for path in (file, sl.convert(X, tmp_path / "packed", packed=True)):
        for matrix in info(path, "--json")["matrices"]:
            for tier in (tier for tier in matrix["tiers"] if tier["place"] == "host"):
                store = eval(tier["how"], {"load": sl.load, "path": path})
                assert (store.nbytes == matrix["plain_bytes"]) != tier["packed"]
                assert store.to_scipy().max() == X.max() * (1000 if "big" in str(matrix) else 1)


def test_a_large_matrix_is_sampled_and_says_so(info, tmp_path, monkeypatch):
    monkeypatch.setattr(describing, "SCANNED_NNZ", 100)
    monkeypatch.setattr(arrays, "BLOCK_NNZ", 50)
    for matrix in (X, X.tocsc()):
        assert f"about {X.nnz} non-zeros" in info(write_h5ad(tmp_path / "a.h5ad", matrix))


def test_a_bad_layer_hides_no_other(info, tmp_path):
    with h5py.File(path := write_h5ad(tmp_path / "a.h5ad", X), "r+") as file:
        write_matrix(file, "layers/short", X[:5])
    printed = info(path, status=1)
    assert "60 x 37" in printed
    assert "obs has 60 entries" in printed


def test_says_which_tier_fits(info, tmp_path, monkeypatch):
    folder = sl.convert(X, tmp_path / "a")
    free = sl.load(folder).nbytes - 1
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(fitting, "resolve_device", torch.device)
    monkeypatch.setattr(
        fitting, "free_bytes", lambda device: free if device.type == "cuda" else 10**9
    )
    (matrix,) = info(folder, "--json")["matrices"]
    assert matrix["fits_gpu"] is False
    assert [tier["fits"] for tier in matrix["tiers"]] == [False, True, True, True, True]
    advice = fitting.advice((10**6, 37), 10**10, torch.uint8, torch.device("cuda"), False)
    assert advice.endswith("the first that fits is load(folder, mmap=True).")


def test_names_stay_text(info, tmp_path):
    obs = {"[/bold][red]x": range(60), "\x1b[2J\nfake": range(60)}
    printed = info(sl.convert(X, tmp_path / "\x1b[31m", obs=obs))
    assert r"'[/bold][red]x', '\x1b[2J\nfake'" in printed
    assert "\x1b" not in printed


def verify(path):
    with pytest.raises(SystemExit) as exited:
        main(["verify", str(path)])
    return exited.value.code


def test_verify_names_the_damaged_file(tmp_path, capsys):
    folder = sl.convert(counts(), tmp_path / "a", obs={"n": range(60)})
    assert verify(folder) == 0
    assert "OK" in capsys.readouterr().out
    whole = (folder / "obs.parquet").read_bytes()
    (folder / "obs.parquet").write_bytes(whole[:50] + bytes([whole[50] ^ 1]) + whole[51:])
    assert "obs.parquet is damaged" in verify(folder)
    assert "not a store folder" in verify(folder / "data.npy")


@pytest.fixture
def corpus(tmp_path):
    for name, genes in (("a", range(37)), ("b", range(3, 40)), ("c", range(37))):
        var = pd.DataFrame(index=[f"g{gene}" for gene in genes])
        values, obs = X * (300 if name == "b" else 1), {name: range(60)}
        sl.convert(values, tmp_path / "atlas" / name, obs=obs, var=var, packed=name == "c")
    return tmp_path / "atlas"


def test_a_corpus_is_described_as_it_loads(info, corpus):
    described = info(corpus, "--json")
    (matrix,) = described["matrices"]
    (how,) = (t["how"] for t in matrix["tiers"] if t["place"] == "host" and not t["packed"])
    store = eval(how, {"load": sl.load, "path": corpus})
    assert (matrix["shape"], matrix["nnz"]) == ([180, 40], store.nnz)
    assert matrix["obs"] == list(store.obs) == ["a", "b", "c", "part"]
    assert matrix["plain_bytes"] >= store.nbytes
    assert [part["stored_as"] for part in described["parts"]] == ["plain", "plain", "packed"]
    assert f"  c  60 x 37, {X.nnz} non-zeros, packed" in info(corpus)


def test_verify_names_every_damaged_part(corpus, capsys):
    assert verify(corpus) == 0
    assert "3 parts" in capsys.readouterr().out
    for file in (corpus / "a" / "data.npy", corpus / "c" / "obs.parquet"):
        whole = file.read_bytes()
        file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert "2 of its 3 parts failed: 'a', 'c'" in verify(corpus)
    assert "obs.parquet is damaged" in capsys.readouterr().err


def test_a_url_is_described_and_verified(info, corpus):
    system = pytest.importorskip("fsspec").filesystem("memory")
    system.put(str(corpus), "/described", recursive=True)
    try:
        there, here = info("memory://described", "--json"), info(corpus, "--json")
        assert (there["disk_bytes"], there["parts"]) == (here["disk_bytes"], here["parts"])
        assert verify("memory://described") == verify("memory://described/a") == 0
    finally:
        system.rm("/described", recursive=True)
