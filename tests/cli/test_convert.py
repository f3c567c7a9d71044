import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sparseloader as sl
from sparseloader.cli import main
from sparseloader.io.convert import compare_sampled_rows
from sparseloader.io.opening import Options, open_source
from tests.io.files import assert_holds, write_h5ad
from tests.matrices import counts

X = counts(20, 4, 0.6)


def run(*arguments):
    with pytest.raises(SystemExit) as exited:
        main(["convert", *map(str, arguments)])
    return exited.value.code


def test_joins_and_prints_a_summary(tmp_path, capsys):
    a, b = (write_h5ad(tmp_path / genes, X, list(genes)) for genes in ("abcd", "dcbx"))
    out, names = tmp_path / "out", tmp_path / "names.txt"
    assert "--join inner" in run(a, b, out)
    assert run(a, b, out, "--join", "inner") == 0
    assert_holds(sl.load(out), np.vstack([X[:, 1:].toarray(), X[:, 2::-1].toarray()]))
    summary = capsys.readouterr().out
    assert all(part in summary for part in ("40 x 3", "uint8", "GPU, plain", "source_file"))
    assert "--overwrite" in run(a, out)
    names.write_text("c\r\nnew\r\n")
    assert run(a, out, "--overwrite", "--packed", "--columns", names, "--missing", "zero") == 0
    assert_holds(sl.load(out), X[:, [2, 2]].toarray() * [1, 0])
    assert "stored as packed" in capsys.readouterr().out


def test_a_mistyped_file_of_columns_is_no_column(tmp_path):
    source, out = write_h5ad(tmp_path / "a", X), tmp_path / "out"
    assert "no file genes.txt" in run(source, out, "--columns", "genes.txt", "--missing", "zero")
    assert not out.exists()


def test_help_spells_out_every_flag(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert run("--help") == 0
    text = capsys.readouterr().out
    assert "--feature-types" in text
    assert "…" not in text


def test_the_script_loads_and_compares(tmp_path, device):
    script = Path(__file__).parents[2] / "scripts" / "h5ad_to_gpu.py"
    command = [
        sys.executable,
        script,
        write_h5ad(tmp_path / "a", X),
        "out",
        "--device",
        str(device),
    ]
    assert "20 sampled rows match" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_the_comparison_can_fail(device):
    with pytest.raises(sl.FormatError, match="row 0 differs"):
        compare_sampled_rows(sl.load(2 * X, device=device), open_source(X, Options()))


def test_errors_name_flags_and_leave_the_names_of_files_alone(tmp_path):
    source, out = write_h5ad(tmp_path / "genome=.h5ad", X), tmp_path / "out"
    assert run(source, out, "--n-columns", 3) == (
        f"error: --n-columns is for svmlight files, and {source} is not one"
    )
    assert run(source, out, "--matrix", "raw").startswith(f"error: {source}: there is no matrix")
    message = run(source, out, "--columns", "gene1,new")
    assert message.startswith(f"error: {source}: no columns named 'new'.")
    assert "--missing zero" in message
    with pytest.raises(KeyError, match="missing='zero'"):
        sl.load(source, columns=["gene1", "new"])
