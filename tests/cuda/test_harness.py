"""The emulator's own rules, on kernels written to break them."""

import pytest
import torch

from sparseloader.kernels.cuda import runtime
from tests.cuda.emulator import KernelFault, emulate
from tests.cuda.toolchain import missing

pytestmark = pytest.mark.emulated


def run(body, mode="shuffled", parameters="int* out"):
    source = f"__global__ void planted({parameters}) {{ const int t = threadIdx.x; {body} }}"
    out = torch.zeros(runtime.THREADS, dtype=torch.int32)
    with emulate(mode, lambda *_: source):
        runtime.load("take.cu", "planted", out.device)(2, 0, (out.data_ptr(),))
    return out.tolist()


def test_threads_run_in_the_order_asked_for():
    body = "static int turn; out[turn++ % 256] = t;"
    forward, reverse, shuffled = (run(body, mode) for mode in ("forward", "reverse", "shuffled"))
    assert forward == reverse[::-1] == sorted(shuffled) == list(range(256))
    assert shuffled not in (forward, reverse)


def test_warp_functions():
    lanes = run(
        "out[t] = __shfl_up_sync(~0u, t, 2) + 1000 * __shfl_sync(~0u, t, 3, 16)"
        " + 1000000 * __popc(__ballot_sync(~0u, t < 40));"
    )
    votes = [32] * 32 + [8] * 32 + [0] * 192
    assert lanes == [
        (t - 2 if t % 32 >= 2 else t) + 1000 * (t // 16 * 16 + 3) + 1000000 * votes[t]
        for t in range(256)
    ]


def test_shared_memory_is_poisoned_for_each_block():
    body = "__shared__ int x[256]; out[t] = x[t]; x[t] = 0;"
    assert set(run(body)) == {0xCDCDCDCD - 2**32}


@pytest.mark.parametrize(
    ("body", "mode", "report"),
    [
        ("if (t % 2) __ballot_sync(~0u, 1); __syncthreads();", "forward", "deadlock"),
        ("if (t < 32) __syncthreads();\nelse __syncthreads();", "forward", "different barriers"),
        ("__shared__ int x; x += 1; out[t] = x;", "thread", "data race"),
        ("out[t] = 1; __ballot_sync(~0u, 1); if (!t) out[1] = 2;", "thread", "data race"),
    ],
    ids=["missing-lane", "divergent-barrier", "plain-add", "ballot-as-barrier"],
)
def test_a_broken_rule_is_reported(body, mode, report):
    with pytest.raises(KernelFault, match=report):
        run(body, mode)


def test_a_parameter_that_cupy_would_pack_wrongly_is_refused():
    with pytest.raises(RuntimeError, match=r"Parameter<int>"):
        run("", parameters="int n")


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_missing_tool_skips_except_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="no g") as raised:
        missing("no g++")
    assert raised.type is outcome.Exception
