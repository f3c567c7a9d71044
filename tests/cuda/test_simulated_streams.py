"""The simulation's streams: each fault is planted, and each is then mended in the usual way."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numba
import pytest
import torch

import sparseloader as sl
from tests.cuda.simulated_gpu import StreamFault, measure, simulated_gpu
from tests.matrices import counts

pytestmark = pytest.mark.emulated

with_and_without_the_fault = pytest.mark.parametrize("mended", [False, True])


@contextmanager
def simulation(fault=None, mended=False):
    """Yields a side stream. Unless it is `mended`, the block must have this `fault`."""
    expects = nullcontext() if mended or not fault else pytest.raises(StreamFault, match=fault)
    with expects, simulated_gpu():
        yield torch.cuda.Stream()


def upload(host, stream):
    with torch.cuda.stream(stream):
        return host.to("cuda", non_blocking=True)


def pinned(n=8):
    return torch.zeros(n, dtype=torch.int64, pin_memory=True)


USES = {
    "operation": lambda x: x + 1,
    "view": lambda x: x[2:].view(torch.int32).sum(),
    "in place": lambda x: x.zero_(),
    "download": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "other device": lambda x: x.to("cuda:1"),
    "kernel": lambda x: sl.load(counts(), device="cuda").gather(x, check=False),
}


@with_and_without_the_fault
@pytest.mark.parametrize("use", USES)
def test_an_upload_is_used_without_its_event(use, mended):
    with simulation("no event or wait after the upload", mended) as side:
        x = upload(pinned(), side)
        x.record_stream(torch.cuda.current_stream())
        if mended:
            torch.cuda.current_stream().wait_event(side.record_event())
        USES[use](x)


def test_an_event_covers_only_the_work_before_it():
    with simulation("no event or wait") as side:
        event = side.record_event()
        x = upload(pinned(), side)
        torch.cuda.current_stream().wait_event(event)
        x.sum()


@with_and_without_the_fault
def test_a_kernels_output_is_read_on_another_stream(mended):
    with simulation("reads memory with no event or wait after gather", mended) as side:
        store, rows = sl.load(counts(), device="cuda"), torch.tensor([1, 2], device="cuda")
        out = store.gather(rows, check=False)
        if mended:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            store.gather(rows, check=False)  # two streams may read the same memory
            out.cpu()


@with_and_without_the_fault
def test_a_buffer_is_refilled_while_another_stream_reads_it(mended):
    with simulation("writes memory with no event or wait after sum", mended) as side:
        x = torch.ones(16, dtype=torch.int64).cuda()
        x[:8].sum()
        with torch.cuda.stream(side):
            (x[8:] if mended else x[7:15]).copy_(pinned(), non_blocking=True)
        torch.cuda.synchronize()


def test_new_memory_may_still_be_in_use_on_its_own_stream():
    with simulation("after its allocation") as side:
        torch.cuda._sleep(1)
        x = torch.empty(8, dtype=torch.int64, device="cuda")
        with torch.cuda.stream(side):
            x.copy_(pinned(), non_blocking=True)


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait_stream", "synchronize"])
def test_memory_is_freed_while_another_stream_uses_it(remedy):
    with simulation("freed while sum .* no record_stream", mended=remedy) as side:
        x, main = upload(pinned(), side)[2:], torch.cuda.current_stream()
        main.wait_stream(side)
        x.sum()
        if remedy == "record_stream":
            x.record_stream(main)
        elif remedy == "wait_stream":
            side.wait_stream(main)
        elif remedy == "synchronize":
            main.synchronize()
        del x


@numba.njit
def _fill(array):
    array[3] = 7


WRITES = {
    "torch": lambda host: host.fill_(7),
    "numpy": lambda host: host.numpy().fill(7),
    "numba": lambda host: _fill(host.numpy()),
}


@with_and_without_the_fault
@pytest.mark.parametrize("write", WRITES)
def test_pinned_memory_is_refilled_before_its_copy_ends(write, mended):
    with simulation("pinned memory was overwritten", mended) as side:
        buffer = torch.zeros(128, dtype=torch.uint8, pin_memory=True)
        first, second = buffer.view(torch.int64).split(8)
        upload(first, side)
        event = side.record_event()
        WRITES[write](second)
        torch.cuda.current_stream().wait_event(event)  # which holds up no host thread
        if mended:
            event.synchronize()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(WRITES[write], first).result()


def test_an_event_is_unfinished_when_first_asked():
    with simulation() as side:
        host = pinned()
        upload(host, side)
        event = side.record_event()
        assert [event.query(), event.query()] == [False, True]
        host.fill_(7)


def test_a_download_holds_rubbish_until_it_ends():
    with simulation():
        host = torch.arange(3, device="cuda").to("cpu", non_blocking=True)
        assert host.tolist() != [0, 1, 2]
        torch.cuda.synchronize()
        assert host.tolist() == [0, 1, 2]


def test_being_pinned_belongs_to_the_memory():
    with simulation():
        host = pinned()
        assert host[2:].view(torch.uint8).is_pinned()
        assert torch.from_numpy(host.numpy()[2:]).is_pinned()
        assert not host.clone().is_pinned()


CALLS = {
    "pin": lambda host, event: pinned(),
    "allocate": lambda host, event: torch.empty(3, device="cuda"),
    "query": lambda host, event: event.query(),
    "synchronize": lambda host, event: event.synchronize(),
    "copy": lambda host, event: host.to("cuda", non_blocking=True),
    "nothing": lambda host, event: host[2:].view(torch.uint8).numpy().fill(1),
}


@pytest.mark.parametrize("mode", ["global", "thread_local"])
@pytest.mark.parametrize("call", CALLS)
def test_another_thread_calls_cuda_during_a_capture(call, mode):
    with simulation("another thread", mended=call == "nothing" or mode != "global") as side:
        host, event = pinned(), side.record_event()
        capture = torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode=mode)
        with capture, ThreadPoolExecutor(1) as thread:
            thread.submit(CALLS[call], host, event)  # its error is lost, and the capture spoiled


def test_a_wait_spoils_a_capture():
    with simulation("item was called while"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda").item()


def test_a_graph_works_when_it_is_replayed():
    with simulation():
        x, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x.add_(1) * 2
        assert x.tolist() == [0, 0]
        graph.replay()
        graph.replay()
        assert y.tolist() == [4, 4]


def test_costs_are_counted():
    with simulation() as side, measure() as cost:
        x = upload(pinned(100), side)
        side.record_event().synchronize()
        y = (x[:50] + 1).view(5, 10) * 2
        assert (cost.count("wait"), cost.count("copy wait")) == (0, 1)
        side.wait_stream(torch.cuda.current_stream())
        side.record_event().synchronize()
        assert (cost.count("wait"), cost.count("copy wait")) == (1, 1)
    assert [call.name for call in cost.of("operation")] == ["add", "mul"]
    assert [(call.stream, call.n_bytes) for call in cost.of("upload")] == [(side, 800)]
    assert (cost.bytes("pin"), cost.peak_bytes, cost.kept_bytes) == (800, 1600, 800 + y.nbytes)
