"""The CPU back end's threads and disk cache, mostly in fresh processes."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import sparseloader as sl
from sparseloader.kernels.cpu import compiler
from tests.matrices import counts

GATHER = """
import numpy as np, torch, sparseloader as sl
torch.set_num_threads(2)
dense = np.arange(300 * 500).reshape(300, 500) % 7
def gathers_right():
    return np.array_equal(sl.load(dense, device="cpu")[:].numpy(), dense)
"""


def python(code, cwd=Path(sl.__file__).parents[1], **env):
    env = {name: value for name, value in (os.environ | env).items() if value is not None}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=cwd, env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("n_threads", [1, 2, 5])
def test_callers_on_many_threads_get_their_own_rows(monkeypatch, openmp, n_threads):
    if not openmp:
        monkeypatch.setattr(compiler._threads, "_team", None)
        # A board that is made without the team must not be left for a test that has one.
        monkeypatch.setattr(compiler._threads, "_idle_boards", [])
    monkeypatch.setattr(torch, "get_num_threads", lambda: n_threads)
    matrix = counts(300, 700)
    store, dense = sl.load(matrix, device="cpu"), matrix.toarray()
    batches = np.random.default_rng(0).integers(0, 300, (24, 200))
    with ThreadPoolExecutor(3) as pool:
        for rows, batch in zip(batches, pool.map(store.gather, batches), strict=True):
            np.testing.assert_array_equal(batch.numpy(), dense[rows])


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize(
    "before_fork", ["assert gathers_right()", "pass"], ids=["used", "not imported"]
)
def test_a_fork_after_openmp_neither_hangs_nor_aborts(before_fork):
    # The child stays clear of torch's own parallel operations, which would hang.
    python(f"""
import os, signal, torch
torch.set_num_threads(2)
torch.ones(1 << 22).sum()
def gathers_right():
    from sparseloader.kernels import cpu
    from sparseloader.kernels.csr import Csr
    from sparseloader.kernels.form import Form
    one = torch.tensor([1], dtype=torch.uint8)
    csr, out = Csr(torch.tensor([0, 1]), one.to(torch.uint16), one, 5000), torch.empty(64, 5000)
    cpu.gather(csr, Form(), torch.float32, torch.float32)(torch.zeros(64, dtype=torch.int64), out)
    return out.numpy().sum() == 64 and out.numpy()[:, 1].all()
{before_fork}
if not os.fork():
    signal.alarm(120)
    os._exit(0 if gathers_right() else 1)
assert os.wait()[1] == 0
""")


def test_a_read_only_install_caches_in_the_users_folder(tmp_path):
    package = shutil.copytree(
        Path(sl.__file__).parent,
        tmp_path / "sparseloader",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for init in list(package.rglob("__init__.py")):
        (init.parent / "__pycache__").touch()  # stops even root, which permissions don't

    def run(cache):
        homes = {"HOME": str(cache), "XDG_CACHE_HOME": str(cache), "NUMBA_CACHE_DIR": None}
        return python(GATHER + "assert gathers_right()", tmp_path, NUMBA_DEBUG_CACHE="1", **homes)

    assert "data saved" in run(tmp_path / "cache").stdout
    second = run(tmp_path / "cache").stdout
    assert "data loaded" in second
    assert "data saved" not in second

    (tmp_path / "nowhere").touch()
    assert run(tmp_path / "nowhere").stderr.count("Set NUMBA_CACHE_DIR") == 1


def test_a_damaged_cache_is_compiled_again_and_mended(tmp_path):
    code = """
import pathlib, os, torch
from sparseloader.kernels.cpu import compiler
def run():
    compiler._specialise.cache_clear()
    out = torch.zeros(1)
    compiler.launch(compiler._rehearsal, 1, torch.full((1,), 2.0).half(), out)
    assert out.item() == 2
    print("next")
run()
for pattern in ("*.nbi", "*.nbc"):
    for damage in (lambda data: b"", lambda data: data[:-9], lambda data: bytes(len(data))):
        (file,) = pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).rglob(pattern)
        file.write_bytes(damage(file.read_bytes()))
        run()
        run()
"""
    cache = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CACHE_LOCATOR_CLASSES": None}
    done = python(code, NUMBA_DEBUG_CACHE="1", PYTHONWARNINGS="error", **cache)
    compiled = ["data saved" in run for run in done.stdout.split("next\n")[:-1]]
    assert compiled == [True] + [True, False] * 6


def test_no_private_module_of_numba_is_imported():
    for path in Path(sl.__file__).parent.rglob("*.py"):
        assert not re.search(r"numba\.(_[a-z]|core|np|cpython|misc)", path.read_text()), path


@pytest.mark.parametrize(
    "rename",
    [
        "numba.extending.models = object()",
        "del numba.core.base.BaseContext.make_tuple",
    ],
    ids=["model", "context"],
)
def test_a_rename_in_numba_costs_speed_and_one_warning(tmp_path, rename):
    code = f"import numba.extending\n{rename}\nfrom sparseloader import *\n{GATHER}"
    code += "assert gathers_right() and gathers_right()\n"
    code += "assert load(dense, device='cpu').backend == 'portable'"
    cache = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CACHE_LOCATOR_CLASSES": None}
    assert python(code, **cache).stderr.count("Warning: sparseloader is using its slower") == 1


def test_a_gather_survives_its_store_moving_to_shared_memory():
    matrix = counts(300, 700)
    store = sl.load(matrix, device="cpu")
    store[0]
    for array in (store.indptr, store.indices, store.data):
        array.share_memory_()
    litter = [np.full(matrix.nnz, 255, np.uint8) for _ in range(8)]  # may reuse the old memory
    np.testing.assert_array_equal(store[:].numpy(), matrix.toarray())
    assert all((array == 255).all() for array in litter)
