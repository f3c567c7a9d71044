"""What is installed, which back end each device gets, and whether its kernels are right."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch

from .. import kernels
from ..bench.synthetic import synthetic_counts
from ..io.concat import concat
from ..io.load import load
from ..kernels import portable
from ..kernels.csr import Csr, accumulator_type, offsets_of, signed
from ..kernels.cuda.availability import cupy_builds, installation_fix
from ..kernels.thinning import CERTAIN, Thinning
from ..kernels.tokens import SELECTIONS, WEIGHTED, TokenRules
from ..store.devices import format_bytes
from ..store.layouts.packing import pack
from ..store.layouts.parts import trimmed
from ..store.layouts.plain import Plain
from ..store.matrix import Matrix
from ..store.store import CSRStore

# Odd, and wider than two of the CUDA gather's tiles.
_SHAPE, _NNZ_PER_ROW = (400, 9001), 400
# So few entries for its width that CUDA adds its columns by another kernel.
_WIDE_SHAPE, _WIDE_NNZ_PER_ROW = (400, 60_000), 10
_ROWS = np.array([7, 0, 399, 7, 212, 1, 58])
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    is_fault: bool = False


def devices() -> list[torch.device]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    apple = [torch.device("mps", 0)] if torch.backends.mps.is_available() else []
    return [_CPU, *(torch.device("cuda", index) for index in range(count)), *apple]


def installation() -> Iterator[Finding]:
    """How torch and CuPy fit together. Nothing here is a fault until a GPU is let down by it."""
    version = torch.version.cuda
    if torch.version.hip is not None:
        found = "" if torch.cuda.is_available() else ", and finds no GPU: see `rocminfo`"
        yield Finding("ROCm", f"torch is built for {torch.version.hip}{found}")
        return
    if sys.platform == "darwin":
        found = "finds" if torch.backends.mps.is_available() else "doesn't find"
        yield Finding("MPS", f"torch {found} an Apple GPU")
        return
    if version is None:
        yield Finding(
            "CUDA", "this build of torch has none; on an NVIDIA GPU, install one that has"
        )
        return
    found = "" if torch.cuda.is_available() else ", and finds no GPU: see `nvidia-smi`"
    yield Finding("CUDA", f"torch is built for {version}{found}")
    fix = installation_fix(version, cupy_builds())
    yield Finding("CuPy", f"needed on a GPU. {fix}" if fix else "suits this torch")


def examine(device: torch.device) -> Iterator[Finding]:
    """The device, its back end, and each of its kernels against the portable one on the CPU."""
    with warnings.catch_warnings():  # the same words come as a finding
        warnings.filterwarnings("ignore", "sparseloader is using its slower portable")
        backend = kernels.backend_for(device)
    yield Finding(str(device), f"{_describe(device)}, {backend.NAME} back end")
    if backend is portable and (problem := kernels.problem(device)):
        yield Finding("  kernels", problem, is_fault=True)

    # Made inside the checks, since making them takes the CPU's kernels, which may be the fault.
    raw = cache(lambda: load(synthetic_counts(*_SHAPE, _NNZ_PER_ROW), device=_CPU))
    scaled = cache(lambda: raw().normalize_total().log1p().scale(max_value=10))
    wide = cache(lambda: load(synthetic_counts(*_WIDE_SHAPE, _WIDE_NNZ_PER_ROW), device=_CPU))
    checks: dict[str, Callable[[], None]] = {
        "gather": lambda: _check_gather(raw()._matrix, torch.float32, device),
        "gather, transformed": lambda: _check_gather(scaled()._matrix, torch.float32, device),
        "gather, bfloat16": lambda: _check_gather(scaled()._matrix, torch.bfloat16, device),
        "sparse rows": lambda: _check_sparse_rows(scaled()._matrix, device),
        "row sums": lambda: _check_moments(scaled()._matrix, 1, device),
        "column sums": lambda: _check_moments(scaled()._matrix, 0, device),
        "column sums, wide": lambda: _check_moments(wide()._matrix, 0, device),
        "take": lambda: _check_take(raw()._matrix, device),
        "unpack": lambda: _check_unpack(raw()._matrix, device),
        "thin": lambda: _check_thin(device),
        "tokens": lambda: _check_tokens(raw()._matrix, device),
        "parts": lambda: _check_parts(raw(), device),
        "linear": lambda: _check_linear(raw()._matrix, device),
    }
    if device.type not in ("cpu", "cuda"):  # `SparseLinear` takes the dense route there
        del checks["linear"]
    for name, check in checks.items():
        try:
            check()
        except Exception as error:  # whatever it is, it is what the user came to learn
            yield Finding(f"  {name}", f"{type(error).__name__}: {error}", is_fault=True)
        else:
            yield Finding(f"  {name}", "ok")


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{torch.get_num_threads()} threads" if device == _CPU else device.type
    gpu = torch.cuda.get_device_properties(device)
    architecture = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return f"{gpu.name}, {architecture}, {format_bytes(gpu.total_memory)}"


def _check_gather(matrix: Matrix, dtype: torch.dtype, device: torch.device) -> None:
    rows = torch.from_numpy(_ROWS)
    expected = torch.full((len(rows), matrix.shape[1]), torch.nan, dtype=dtype)
    actual = expected.to(device, copy=True)
    portable.gather(_csr(matrix), matrix.form, dtype, torch.float32)(rows, expected)
    moved = matrix.to(device)
    moved.backend.gather(_csr(moved), moved.form, dtype, torch.float32)(rows.to(device), actual)
    tolerance = max(1e-5, torch.finfo(dtype).eps)
    torch.testing.assert_close(actual.cpu(), expected, rtol=tolerance, atol=1e-5)


def _check_sparse_rows(matrix: Matrix, device: torch.device) -> None:
    rows = torch.from_numpy(_ROWS)
    offsets = offsets_of(_csr(matrix).indptr.diff()[rows])
    expected = torch.full((int(offsets[-1]),), -1), torch.full((int(offsets[-1]),), torch.nan)
    actual = [array.to(device, copy=True) for array in expected]
    types, moved = (torch.float32, torch.float32), matrix.to(device)
    portable.sparse_rows(_csr(matrix), matrix.form, *types)(rows, offsets, *expected)
    run = moved.backend.sparse_rows(_csr(moved), moved.form, *types)
    run(rows.to(device), offsets.to(device), *actual)
    torch.testing.assert_close([array.cpu() for array in actual], expected, rtol=1e-5, atol=1e-5)


def _check_moments(matrix: Matrix, axis: int, device: torch.device) -> None:
    expected, moved = portable.moments(_csr(matrix), matrix.form, axis, None), matrix.to(device)
    actual = moved.backend.moments(_csr(moved), moved.form, axis, None).cpu().double()
    tolerance = torch.finfo(accumulator_type(device)).eps ** 0.5
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def _check_take(matrix: Matrix, device: torch.device) -> None:
    _compare_rows(matrix.to(device).layout.read(_ROWS), _csr(matrix))


def _check_unpack(matrix: Matrix, device: torch.device) -> None:
    packed = pack(lambda: [_csr(matrix)], matrix.shape[1], device)
    _compare_rows(packed.read(_ROWS), _csr(matrix))


def _check_thin(device: torch.device) -> None:
    """Counts of every size must get the very same draws."""
    counts = np.geomspace(1, 2**32 - 1, 1 << 14).round().reshape(-1, 64).T
    drawn = []
    for backend, place in ((portable, _CPU), (kernels.backend_for(device), device)):
        csr = _csr(load(counts, device=place)._matrix)  # anew, since the draw is made in place
        how = Thinning(0, torch.arange(csr.n_rows, device=place), 0, CERTAIN, None, False)
        kept = trimmed(backend.thin(csr, None, how, csr)).csr
        drawn.append([signed(array).cpu() for array in (kept.indptr, kept.indices, kept.data)])
    torch.testing.assert_close(drawn[1], drawn[0], rtol=0, atol=0)


def _check_tokens(matrix: Matrix, device: torch.device) -> None:
    """Every selection must make the very same draws."""
    types = (torch.int64, torch.float32, torch.bool, torch.bool)
    for select in range(len(SELECTIONS)):
        rules = TokenRules(300, select=select, random_ties=True, bins=51, hide=2**30)
        real, made = torch.float64 if select == WEIGHTED else torch.float32, []
        if real.itemsize > accumulator_type(device).itemsize:
            continue
        for backend, place in ((portable, _CPU), (kernels.backend_for(device), device)):
            rows = torch.from_numpy(_ROWS).to(place)
            out: Any = [rows.new_ones(len(rows), rules.length, dtype=kind) for kind in types]
            run = backend.tokens(_csr(matrix.to(place)), matrix.form, torch.float32, real)
            run(rules, 0, rows, rows, out)
            made.append([array.cpu() for array in out])
        torch.testing.assert_close(made[1], made[0], rtol=0, atol=0)


def _check_parts(store: CSRStore, device: torch.device) -> None:
    """The store twice, end to end, with its columns backwards."""
    backwards, rows = np.arange(store.shape[1])[::-1], _ROWS + len(store)
    view = concat([store.to(device)] * 2).select_columns(backwards, copy=False)
    expected = store.to_scipy()[_ROWS][:, backwards].toarray()
    np.testing.assert_array_equal(view[rows].cpu(), expected)
    np.testing.assert_array_equal(view.take(rows).to_scipy().toarray(), expected)


def _check_linear(matrix: Matrix, device: torch.device) -> None:
    """Small whole numbers, whose sums are exact in any order."""
    csr, generator = _csr(matrix), torch.Generator().manual_seed(0)
    csr, made = replace(csr, data=csr.data.float()), []
    shapes = ((24, csr.n_columns), (csr.n_rows, 24))
    dense = [torch.randint(-3, 4, shape, generator=generator).float() for shape in shapes]
    for backend, place in ((portable, _CPU), (kernels.backend_for(device), device)):
        rows = _csr(Matrix(Plain(csr)).to(place))
        weight, gradient = (array.to(place) for array in dense)
        out = torch.full_like(weight, torch.nan)
        backend.linear_gradient(rows, gradient, out)
        made.append([backend.linear(rows, weight).cpu(), out.cpu()])
    torch.testing.assert_close(made[1], made[0], rtol=0, atol=0)


def _compare_rows(taken: Csr, whole: Csr) -> None:
    for actual, array in ((taken.indices, whole.indices), (taken.data, whole.data)):
        expected = torch.empty(taken.nnz, dtype=array.dtype)
        portable.take(whole.indptr, array, torch.from_numpy(_ROWS), taken.indptr.cpu(), expected)
        torch.testing.assert_close(signed(actual).cpu(), signed(expected), rtol=0, atol=0)


def _csr(matrix: Matrix) -> Csr:
    assert matrix.layout.csr is not None
    return matrix.layout.csr
