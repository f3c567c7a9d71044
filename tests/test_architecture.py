"""Imports point one way, and importing the package is cheap."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from itertools import groupby
from pathlib import Path

import pytest

import sparseloader as sl
from tests.matrices import counts

PACKAGE = Path(sl.__file__).parent
FLOORS = [
    {"errors", "prefetch"},
    {"kernels"},
    {"store"},
    {"folder"},
    {"io"},
    {"loader", "ops"},
    {"nn"},
    {"bench", "integrations"},
    {"cli"},
]
FLOOR_OF = {place: floor for floor, places in enumerate(FLOORS) for place in places}
#: One-line delegates, each importing inside its function.
UPWARD = {("store/store.py", "io"), ("store/views/operators.py", "ops")}
OPTIONAL = [
    "anndata",
    "cupy",
    "h5py",
    "hdf5plugin",
    "lightning",
    "ray",
    "s3fs",
    "scanpy",
    "scvi",
    "sklearn",
    "skmisc",
    "torchdata",
    "transformers",
    "zarr",
]


def places_imported(path):
    home = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), home)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("sparseloader."))


def test_imports_point_down():
    upward = set()
    for path in PACKAGE.glob("*/**/*.py"):
        own = path.relative_to(PACKAGE).parts[0]
        for place in set(places_imported(path)) - {own, "__version__"}:
            if FLOOR_OF[place] >= FLOOR_OF[own]:
                upward.add((path.relative_to(PACKAGE).as_posix(), place))
    assert upward == UPWARD


def test_the_public_names():
    assert sl.__all__ == [
        "CSRStore",
        "FormatError",
        "Neighbors",
        "Sets",
        "SparseLoader",
        "TokenBatch",
        "Tokens",
        "concat",
        "convert",
        "load",
        "nn",
        "ops",
        "split",
    ]
    assert all(getattr(sl, name).__doc__ for name in sl.__all__)
    with pytest.raises(AttributeError, match="Loader"):
        sl.Loader  # noqa: B018


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from sparseloader import *", OPTIONAL),
        ("import sparseloader.cli", [*OPTIONAL, "numba", "numpy", "pandas", "scipy", "torch"]),
    ],
    ids=["package", "command line"],
)
def test_nothing_is_imported_before_it_is_used(code, absent):
    code += "\nimport sys; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=PACKAGE.parent, capture_output=True, text=True, check=True
    )
    assert "sparseloader" in done.stdout.split()
    assert set(absent) & set(done.stdout.split()) == set()


@pytest.mark.parametrize(("mmap", "most"), [(False, 30), (True, 55)], ids=["memory", "disk"])
def test_a_first_batch_changes_file_only_so_often(mmap, most, tmp_path):
    store = sl.load(sl.convert(counts(2000, 500), tmp_path / "store"), device="cpu", mmap=mmap)
    loader, files = sl.SparseLoader(store, shuffle=True), []
    list(loader)
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    try:
        next(batches := iter(loader))
    finally:
        sys.setprofile(None)
    batches.close()
    visits = [
        Path(file).name for file, _ in groupby(f for f in files if f.startswith(str(PACKAGE)))
    ]
    assert "gather.py" in visits
    assert len(visits) - 1 <= most, visits
