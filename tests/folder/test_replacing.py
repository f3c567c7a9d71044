"""`convert` loses nothing: not to a kill, a full disk or a mistyped path."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import sparseloader as sl
from sparseloader.folder import replacing
from tests.io.files import assert_holds, write_h5ad

OLD, NEW = np.eye(3), np.full((40, 50), 300)

# Each conversion runs in a fork, which is killed at its n-th step on the file system or has its
# files limited to n bytes. What is left is reported for each n.
FAULTS = """
import json, os, resource, shutil, signal, sys
import numpy as np, torch
import sparseloader as sl
from sparseloader.folder import replacing
from sparseloader.folder.reading import Folder

fault, parent, can_swap = sys.argv[1], sys.argv[2], sys.argv[3] == "True"
out, old, new = f"{parent}/out", np.eye(3), np.full((40, 50), 300)
torch.set_num_threads(1)
if not can_swap:
    replacing._exchange = lambda *paths: False

def kill_at(n):
    def hook(event, arguments):
        nonlocal n
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir"):
            n -= 1
            if n < 0:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

def holds(path):
    try:
        rows = sl.load(path, device="cpu").to_scipy().toarray()
    except sl.FormatError:
        return "refused"
    if os.path.isdir(path):
        Folder.open(replacing.Path(path)).verify()
    return "old" if np.array_equal(rows, old) else "new" if np.array_equal(rows, new) else "wrong"

status, n = 1, 0
while status:
    sl.convert(old, out, overwrite=True)
    before = os.listdir(parent)
    if (pid := os.fork()) == 0:
        if fault == "kill":
            kill_at(n)
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (n * 200, n * 200))
        try:
            sl.convert(new, out, overwrite=True)
        except OSError:
            os._exit(28)
        os._exit(0)
    status, n = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), n + 1
    others = [holds(top) for top, _, _ in os.walk(parent) if top not in (parent, out)]
    report = {"status": status, "out": holds(out), "others": others, "before": before}
    print(json.dumps(report), flush=True)
"""


def run_faults(fault, folder, can_swap=True):
    command = [sys.executable, "-c", FAULTS, fault, folder, str(can_swap)]
    return [json.loads(line) for line in subprocess.check_output(command).splitlines()]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("can_swap", [True, False])
def test_a_kill_at_any_step_leaves_one_whole_store(can_swap, tmp_path):
    runs = run_faults("kill", tmp_path, can_swap)
    assert {run["out"] for run in runs if run["status"] == -9} == {"old", "new"}
    assert {run["status"] for run in runs[:-1]} == {-9}
    assert not any("wrong" in run["others"] for run in runs)
    assert all(run["before"] == ["out"] for run in runs)  # the next conversion clears up


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_full_disk_leaves_the_old_store_and_nothing_else(tmp_path):
    *failed, last = run_faults("full", tmp_path)
    assert len(failed) > 10
    assert all((run["status"], run["out"], run["others"]) == (28, "old", []) for run in failed)
    assert last["out"] == "new"


def test_an_existing_store_needs_overwrite(tmp_path):
    out = sl.convert(OLD, tmp_path / "new" / "out")
    with pytest.raises(FileExistsError, match="overwrite"):
        sl.convert(NEW, out)
    with pytest.raises(sl.FormatError):
        sl.convert(np.ones(3), out, overwrite=True)
    assert_holds(sl.load(out), OLD)
    (link := tmp_path / "link").symlink_to(out)
    sl.convert(NEW, link, overwrite=True)
    assert_holds(sl.load(out), NEW)
    assert (link.is_symlink(), os.listdir(out.parent)) == (True, ["out"])


def test_only_a_store_is_ever_replaced(tmp_path):
    source, store = write_h5ad(tmp_path / "a.h5ad", NEW), sl.convert(OLD, tmp_path / "store")
    (other := tmp_path / "other").mkdir()
    (other / "manifest.json").write_text('{"name": "a web app"}')
    (link := tmp_path / "link").symlink_to(store)
    noted = sl.convert(OLD, tmp_path / "noted")
    (noted / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for given, out, cause in (
        (source, source, "input"),
        (source, tmp_path, "input"),
        ([source, link], store, "input"),
        (store, store / "inner", "inside the input"),
        (NEW, source, "not a store"),
        (source, other, "not a store"),
        (source, noted, "notes.txt"),
    ):
        with pytest.raises(FileExistsError, match=cause):
            sl.convert(given, out, overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_running_conversion_is_neither_cleared_away_nor_let_to_overwrite(tmp_path):
    def race():
        with replacing.staged(tmp_path / "out", False, []) as (folder, _):
            sl.convert(NEW, tmp_path / "out")
            assert folder.is_dir()

    with pytest.raises(FileExistsError):
        race()
    assert_holds(sl.load(tmp_path / "out"), NEW)


def test_what_only_has_the_name_of_part_of_a_store_is_left_alone(tmp_path):
    (mine := tmp_path / ".out.previous").mkdir()
    with pytest.raises(FileNotFoundError):
        sl.load(tmp_path / "out")
    out = sl.convert(OLD, tmp_path / "out")
    np.save(out / "columns.npy", [7])
    with pytest.raises(FileExistsError, match=r"columns\.npy"):
        sl.convert(NEW, out, overwrite=True)
    with pytest.raises(FileExistsError, match=r"columns\.npy is a file"):
        sl.convert(NEW, out / "columns.npy" / "inner")
    assert (mine.is_dir(), np.load(out / "columns.npy").tolist()) == (True, [7])


def test_long_names_that_start_alike_leave_each_other_s_work_alone(tmp_path, monkeypatch):
    first, second, lock = tmp_path / ("a" * 60), tmp_path / ("a" * 61), replacing.filelock.FileLock

    def before_the_first_is_locked(*arguments):
        monkeypatch.undo()
        work = list(tmp_path.iterdir())
        sl.convert(NEW, second)
        assert work[0].is_dir()
        return lock(*arguments)

    monkeypatch.setattr(replacing.filelock, "FileLock", before_the_first_is_locked)
    assert_holds(sl.load(sl.convert(OLD, first)), OLD)
