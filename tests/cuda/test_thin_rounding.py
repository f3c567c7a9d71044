"""What keeps the draws of thin.cu the same as the CPU's, and the emulator can't show."""

import re

from sparseloader.kernels.cuda import runtime
from tests.cuda.exercises.thin import INSTANCES
from tests.cuda.toolchain import require_nvrtc


def float64_operations(source):
    require_nvrtc()
    from cupy.cuda.compiler import _NVRTCProgram

    program = _NVRTCProgram(source, name_expressions=INSTANCES[-1:], method="ptx")
    ptx, _ = program.compile((*runtime.OPTIONS, "-ftz=true", "-arch=compute_90"))
    return set(re.findall(r"\b((?:mul|fma|mad|div|rcp|sqrt|rsqrt)[\w.]*)\.f64", ptx.decode()))


def test_no_product_can_be_fused_or_approximated():
    """ptxas fuses only a product that has no rounding mode of its own."""
    source = runtime.source("thin.cu")
    assert float64_operations(source) - {"rcp.rn"} == {"mul.rn", "div.rn", "sqrt.rn"}
    assert "fma.rn" in float64_operations(source.replace("__dmul_rn(a, b)", "a * b"))
