import os
import re
import subprocess
import sys
from pathlib import Path

import h5py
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


NAMES = ["A", "CD4", "CD4 TotalA", "x"]
WANTED = ["CD4", "NEW", "A"]


@pytest.fixture
def chosen(tmp_path):
    """Convert with these flags. Gives the store's columns, or the message."""
    source, out = write_h5ad(tmp_path / "a", X, NAMES), tmp_path / "out"

    def chosen(*flags):
        if message := run(source, out, "--overwrite", "--missing", "zero", *flags):
            return message
        names = list((store := sl.load(out)).var.index)
        padded = np.pad(X.toarray(), [(0, 0), (0, 1)])
        assert_holds(store, padded[:, [NAMES.index(n) if n in NAMES else -1 for n in names]])
        return names

    return chosen


@pytest.mark.parametrize(
    "typed",
    [
        "CD4, NEW, A,",
        "CD4 NEW A",
        "CD4;NEW;A",
        "CD4\nNEW\nA",
        '"CD4", "NEW", "A"',
        "'CD4','NEW','A'",
        "['CD4', 'NEW', 'A']",
        'c("CD4", "NEW", "A")',
    ],
)
def test_columns_however_they_are_typed(typed, chosen):
    assert chosen("--columns", typed) == WANTED


def test_names_that_look_like_something_else(chosen, tmp_path):
    assert chosen("--columns", "CD4 TotalA") == ["CD4 TotalA"]
    assert chosen("--columns", "[CLS],A", "--columns", "x,[SEP]") == ["[CLS]", "A", "x", "[SEP]"]
    for names in (["x", "A"], ["<pad>", "A"], ["#N/A", "A"], ["A", "A TotalB", "CD4 TotalB", "x"]):
        (tmp_path / "list").write_text("\n".join(names))
        assert chosen("--columns", tmp_path / "list") == names


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffCD4 \r\n\r\nNEW\r\nA",
        "gene_name\nCD4\nNEW\nA\n",
        "# markers\nCD4\nNEW\nA\n",
        "0\nCD4\nNEW\nA\n",
        ",0\n0,CD4\n1,NEW\n2,A\n",
        "0\tCD4\n1\tNEW\n2\tA\n",
        ",mean\nCD4,1\nNEW,2\nA,3\n",
        '"","x"\n"1","CD4"\n"2","NEW"\n"3","A"\n',
        '"x"\n"1" "CD4"\n"2" "NEW"\n"3" "A"\n',
        "p_val\tlogFC\nCD4\t0.1\t2\nNEW\t0.1\t2\nA\t0.1\t2\n",
        "E1\tCD4\tgene\nE2\tNEW\tgene\nE3\tA\tgene\n",
        "Report\n\nscore;gene\n1,5;CD4\n2;NEW\n3;A\n;\n",
        "CD4,\nNEW,\nA\n",
        "CD4,NEW,A\n",
        "CD4\tNEW\tA",
        "CD4 NEW A",
        '[\n "CD4",\n "NEW",\n "A"\n]',
    ],
)
def test_a_file_of_columns_however_it_was_saved(content, chosen, tmp_path):
    (tmp_path / "list").write_bytes(content.encode())
    assert chosen("--columns", tmp_path / "list") == WANTED


def test_columns_from_a_pipe(chosen):
    read, write = os.pipe()
    with open(read), open(write, "w") as pipe:
        pipe.write("\n".join(WANTED))
        pipe.close()
        assert chosen("--columns", f"/dev/fd/{read}") == WANTED


@pytest.mark.parametrize("given", ["lists/genes", "GENES.TXT", "my genes.lst", "a,b.txt", "."])
def test_any_mistyped_path_is_refused(given, chosen):
    assert f"no file {given}" in chosen("--columns", given)


@pytest.mark.filterwarnings("default::UserWarning")
@pytest.mark.parametrize("name", ["Z", "AC004556.1"])
def test_one_absent_name_is_a_column_of_zeros(name, chosen, tmp_path, capsys):
    assert chosen("--columns", name) == [name]
    assert f"warning: --columns: there is no file {name}" in capsys.readouterr().err
    (tmp_path / "list").write_text(name)
    assert chosen("--columns", tmp_path / "list") == [name]
    assert f"its only name, {name!r}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "no names"),
        (b"gene\n", "only one line"),
        (b"NEW\nCD4, A\nx\n", "line of its own"),
        (b'[1] "A" "CD4"\n[3] "x"\n', "as R prints"),
        (b"1\tCD4\n2\t\n3\tA\n", "name 2 of the list is empty"),
        ("CD4\nA".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_a_file_of_columns_that_is_refused(content, cause, chosen, tmp_path):
    (path := tmp_path / "list").write_bytes(content)
    message = chosen("--columns", path)
    assert message.startswith(f"error: {path}: ")
    assert cause in message


def test_typed_columns_that_are_refused(chosen):
    assert "no names" in chosen("--columns", ",")
    assert "commas between them" in chosen("--columns", "A x,NEW")


@pytest.mark.filterwarnings("default::UserWarning")
@pytest.mark.parametrize(
    ("content", "doubt", "mended"),
    [
        ("markers\nCD4\nA", "'markers', at its top", "CD4\nA"),
        ("HVG\nCD4\nA", "'HVG', at its top", "CD4\nA"),
        ("GENE_SYM\nCD4\nA", "'GENE_SYM', at its top", "CD4\nA"),
        ("CD4,1\nA,2\nTotal,3", "'Total', at its end", "CD4,1\nA,2"),
        ("CD4 TotalB\nA TotalB", "split at their spaces", "CD4\tTotalB\nA\tTotalB"),
        ("CD4,NEW\nA,x", "other fields name columns too: 'x'", "CD4\nA\nx"),
    ],
)
def test_a_doubt_is_one_plain_line(content, doubt, mended, chosen, tmp_path, capsys):
    (path := tmp_path / "list").write_text(content)
    chosen("--columns", path)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"warning: {path}: ")
    assert doubt in line
    path.write_text(mended)
    assert chosen("--columns", path) == re.findall(r"(?m)^\w+", mended)
    assert not capsys.readouterr().err


def test_other_flags_take_commas_too(tmp_path):
    source, out = write_h5ad(tmp_path / "a", X), tmp_path / "out"
    with h5py.File(source, "r+") as file:
        for name in ("p", "q", "p,q"):
            file[f"obsm/{name}"] = np.ones((20, 2))
    for typed, kept in (("q, p", ["p", "q"]), ("p,q", ["p,q"])):
        assert run(source, out, "--overwrite", "--obsm", typed) == 0
        assert sorted(sl.load(out).obsm) == kept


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
