import sys

import pytest
import torch

from sparseloader.kernels.memory import Recycler

SHAPE = (64, 1024)


@pytest.fixture
def recycler():
    return Recycler(torch.device("cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint16], ids=str)
def test_memory_is_aligned_and_reused_once_dropped(recycler, dtype):
    first = recycler.empty(SHAPE, dtype)
    assert (first.shape, first.dtype, first.data_ptr() % 64) == (SHAPE, dtype, 0)
    address = first.data_ptr()
    del first
    assert len(recycler._idle) == 1
    assert recycler.empty(SHAPE, dtype).data_ptr() == address


HOLDERS = {
    "itself": lambda t: t,
    "a view": lambda t: t[3, 5:],
    "detached": lambda t: t.detach(),
    "data": lambda t: t.data,
    "numpy": lambda t: t.numpy()[2:].T,
    "a storage": lambda t: t.untyped_storage(),
    "dlpack": lambda t: t.__dlpack__(),
    "a graph": lambda t: (t * torch.ones(1024, requires_grad=True)).sum(),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_memory_is_not_reused_while_anything_refers_to_it(recycler, hold):
    first = recycler.empty(SHAPE, torch.float32)
    address, held = first.data_ptr(), hold(first)
    del first
    assert recycler.empty(SHAPE, torch.float32).data_ptr() != address
    del held


def test_a_tensor_in_shared_memory_keeps_its_values(recycler):
    shared = recycler.empty(SHAPE, torch.float32).fill_(1).share_memory_()
    recycler.empty(SHAPE, torch.float32).fill_(2)
    assert (shared == 1).all()


def test_few_idle_buffers_are_kept(recycler):
    tensors = [recycler.empty(SHAPE, torch.float32) for _ in range(20)]
    tensors.clear()
    assert len(recycler._idle) == 3


def test_giving_memory_back_runs_no_python_code_that_could_swallow_ctrl_c(recycler):
    tensor, calls = recycler.empty(SHAPE, torch.float32), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    del tensor
    sys.setprofile(None)
    assert (len(recycler._idle), calls) == (1, [])
