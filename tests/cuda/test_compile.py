"""Every kernel through CuPy's own NVRTC call, for each architecture, and its machine code."""

import io
import re
import subprocess
from functools import cache

import pytest

from sparseloader.kernels.csr import OUTPUT_TYPES, VALUE_TYPES
from sparseloader.kernels.cuda import launchers, runtime
from tests.cuda import exercises
from tests.cuda.toolchain import cuda_tool, require_nvrtc

ARCHITECTURES = ["75", "80", "90", "100", "120"]


def compile_source(source, names, architecture):
    """The cubin, and what the compiler said."""
    require_nvrtc()
    from cupy._core.core import assemble_cupy_compiler_options
    from cupy.cuda.compiler import _NVRTCProgram

    options = (
        *assemble_cupy_compiler_options(runtime.OPTIONS),
        "-ftz=true",  # this and the next two are added on the way from RawModule to NVRTC
        f"-arch=sm_{architecture}",
        "--device-as-default-execution-space",
        "--ptxas-options=-v",
    )
    log = io.StringIO()
    cubin, _ = _NVRTCProgram(source, name_expressions=names, method="cubin").compile(options, log)
    return cubin + b"\0", log.getvalue()  # CuPy drops the last byte


@cache
def compile_file(file, architecture):
    return compile_source(runtime.source(file), exercises.for_file(file).INSTANCES, architecture)


def local_bytes(log):
    """For each kernel, the bytes of its stack frame, spill stores and spill loads."""
    pattern = r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
    return [sum(map(int, numbers)) for numbers in re.findall(pattern, log)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("file", exercises.FILES)
def test_compiles_without_warnings_or_local_memory(file, architecture):
    _, log = compile_file(file, architecture)
    assert "warning" not in log.lower(), log
    assert len(local_bytes(log)) >= len(exercises.for_file(file).INSTANCES), log
    assert not any(local_bytes(log)), log


def test_local_memory_is_noticed():
    source = """template <int N> __global__ void planted(int* x) {
        int array[N];
        for (int k = 0; k < N; ++k) array[x[k]] = k;
        *x = array[x[N]];
    }"""
    assert all(local_bytes(compile_source(source, ["planted<64>"], "90")[1]) or [0])


def gather_listings(architecture, folder):
    """The machine code of each instantiation."""
    cubin = folder / "gather.cubin"
    cubin.write_bytes(compile_file("gather.cu", architecture)[0])
    listing = subprocess.check_output([cuda_tool("nvdisasm"), "--print-code", cubin], text=True)
    kernels = re.split(r"^\.text\.\w+:$", listing, flags=re.MULTILINE)[1:]
    assert len(kernels) == len(exercises.for_file("gather.cu").INSTANCES)
    return kernels


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gather_stores_16_bytes_at_a_time(architecture, tmp_path):
    for code in gather_listings(architecture, tmp_path):
        assert re.search(r"\bSTG\.E[\w.]*\.128\b", code)
        assert re.search(r"\bLDS[\w.]*\.128\b", code)


def test_gather_asks_for_two_entries_at_once(tmp_path):
    """A branch among the four loads would wait for one before the next is issued."""
    for code in gather_listings("90", tmp_path):
        scatter = code.split("BAR.SYNC")[1]
        assert re.findall(r"\b(LDG|BRA)\b", scatter[scatter.index("LDG") :])[:4] == ["LDG"] * 4


def test_gather_can_fill_an_h100():
    """Eight blocks a multiprocessor hide the memory's latency, and leave 32 registers a thread."""
    _, log = compile_file("gather.cu", "90")
    used = dict(re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", log, re.DOTALL))
    in_float32 = [int(count) for name, count in used.items() if "fEv" in name]
    assert in_float32
    assert max(in_float32) <= 32, used


def test_gather_instances_cover_every_type():
    names = exercises.for_file("gather.cu").INSTANCES
    index, value, out, real = map(set, zip(*(n[7:-1].split(", ") for n in names), strict=True))
    assert index == {"unsigned short", "int"}
    assert value == {launchers.C_TYPE[dtype] for dtype in VALUE_TYPES}
    assert out == {launchers.C_TYPE[dtype] for dtype in OUTPUT_TYPES}
    assert real == {"float", "double"}
