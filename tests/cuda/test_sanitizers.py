"""The shipped kernels under ASan, UBSan and TSan, with planted faults as controls."""

import re

import pytest

from sparseloader.kernels.cuda import runtime
from tests.cuda import exercises
from tests.cuda.emulator import SANITIZERS, KernelFault, emulate

pytestmark = pytest.mark.emulated

BARRIERS = [
    pytest.param(file, match.span(), id=f"{file}-{number}")
    for file in exercises.FILES
    for number, match in enumerate(re.finditer(r"__sync(threads|warp)\(\);", runtime.source(file)))
]


@pytest.mark.parametrize("sanitizer", SANITIZERS)
@pytest.mark.parametrize("file", exercises.FILES)
def test_kernel_is_clean(file, sanitizer):
    with emulate(sanitizer) as launches:
        exercises.for_file(file).exercise("cpu")
    assert launches


@pytest.mark.parametrize(("file", "span"), BARRIERS)
def test_a_missing_barrier_is_caught(file, span):
    def edit(name, source):
        return f"{source[: span[0]]};{source[span[1] :]}" if name == file else source

    with emulate("thread", edit), pytest.raises(KernelFault, match="data race"):
        exercises.for_file(file).exercise("cpu")


@pytest.mark.parametrize(
    ("file", "right", "wrong", "report"),
    [
        ("gather.cu", "tail + thread < width", "tail + thread <= width", "heap-buffer-overflow"),
        ("gather.cu", "Vector*>(target + head)", "Vector*>(target)", "misaligned address"),
        ("gather.cu", "/ PER_VECTOR + 1;", "/ PER_VECTOR + 2;", "heap-buffer-overflow"),
        ("gather.cu", "int range[2]", "int range[1]", "out of bounds|global-buffer-overflow"),
        ("gather.cu", "row < n_rows;", "row < 100;", "AddressSanitizer"),
        ("take.cu", "k < length", "k <= length", "heap-buffer-overflow"),
        ("sparse_rows.cu", "columns[to + at]", "columns[to + at + 1]", "heap-buffer-overflow"),
        ("moments.cu", "j < n_columns - left", "j <= n_columns - left", "heap-buffer-overflow"),
    ],
    ids=["past-end", "misaligned", "dynamic", "static", "row", "take", "sparse-rows", "moments"],
)
def test_a_planted_memory_fault_is_caught(file, right, wrong, report):
    def edit(name, source):
        assert source.count(right) == 1, "the kernel has changed: plant this fault anew"
        return source.replace(right, wrong)

    with emulate("address", edit), pytest.raises(KernelFault, match=report):
        exercises.for_file(file).exercise("cpu")


def test_a_sum_that_is_not_atomic_is_caught():
    def edit(name, source):
        return source.replace("atomicAdd(out + column, shifted)", "out[column] += shifted")

    with emulate("thread", edit), pytest.raises(KernelFault, match="data race"):
        exercises.for_file("moments.cu").exercise("cpu")
