"""Streams, events, memory and graphs: what a GPU may still be doing while the host goes on.

Work runs at once, but is judged as if it had been put off for as long as CUDA allows. Each stream
has a vector clock, which says how much of every stream's work is sure to come before its next.
The host has one too, which only a wait advances. Two uses of the same bytes, one of them a write,
are a fault unless the clocks order them.
"""

import ctypes
import itertools
import threading
import weakref
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

_POISON = 0xCD


class StreamFault(AssertionError):
    """On a real GPU, this could give wrong numbers or spoil a graph."""


class Span(NamedTuple):
    """The bytes from `start` to `stop` of a storage."""

    storage: torch.UntypedStorage
    start: int
    stop: int

    @property
    def address(self):
        return self.storage.data_ptr() + self.start

    @property
    def size(self):
        return self.stop - self.start

    @property
    def memory(self):
        return getattr(self.storage, "_simulated_memory", None)

    def read(self):
        return ctypes.string_at(self.address, self.size)


class Call(NamedTuple):
    #: "launch" (of our kernels), "operation" (torch's), "upload", "download", "wait", "copy wait"
    #: (for an event that follows nothing but copies), "allocation", "pin" or "event".
    kind: str
    name: str
    stream: "Stream | None"
    n_bytes: int
    thread: threading.Thread


@dataclass
class Cost:
    """What was asked of the GPUs inside a `measure` block."""

    calls: list[Call] = field(default_factory=list)
    #: The most device memory held, and what was held at the end, over what was at the start.
    peak_bytes: int = 0
    kept_bytes: int = 0

    def of(self, kind):
        return [call for call in self.calls if call.kind == kind]

    def count(self, kind):
        return len(self.of(kind))

    def bytes(self, kind):
        return sum(call.n_bytes for call in self.of(kind))


class _Thread(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


class _State:
    """There is one for the process, since the code under test may keep streams and buffers."""

    def __init__(self):
        self.lock, self.thread = threading.RLock(), _Thread()
        self.streams, self.default_streams = weakref.WeakSet(), {}
        self.finished = {}  # the host's clock
        self.copies = []  # of pinned memory, unfinished: (stream, tick, what to do at the end)
        self.pinned = weakref.WeakSet()
        self.faults = []  # found where nothing can be raised
        self.costs = []
        self.capture, self.waits_raise = None, False
        self.allocated = self.peak = 0


state = _State()


@contextmanager
def measure():
    """Yields the `Cost` of the block."""
    state.costs.append(cost := Cost())
    try:
        yield cost
    finally:
        state.costs.pop()


def raise_faults():
    faults, state.faults = state.faults, []
    if faults:
        raise StreamFault(faults[0])


def _call(kind, name, stream=None, n_bytes=0):
    """Every call to CUDA passes through here."""
    raise_faults()
    thread, graph = threading.current_thread(), state.capture
    if graph is not None:
        if thread is not graph.thread and graph.mode == "global":
            graph.fault = f"{name} was called on another thread while a graph was being captured"
        elif thread is graph.thread and (kind in ("wait", "copy wait", "pin") or name == "query"):
            graph.fault = f"{name} was called while a graph was being captured"
        if graph.fault:
            raise StreamFault(graph.fault)
    for cost in state.costs:
        cost.calls.append(Call(kind, name, stream, n_bytes, thread))


def _merge(clock, other):
    for key, tick in list(other.items()):
        if tick > clock.get(key, 0):
            clock[key] = tick


def _finish(clock):
    """The host learns that all the work in `clock` is done."""
    with state.lock:
        _merge(state.finished, clock)
        copies, state.copies = state.copies, []
        for stream, tick, at_end in copies:
            if state.finished.get(stream, 0) >= tick:
                at_end()
            else:
                state.copies.append((stream, tick, at_end))
    raise_faults()


def wait(cause, clock):
    """The host stops for the GPU, and is then sure of the work in `clock`."""
    _call("wait", cause)
    if state.waits_raise:
        raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")
    _finish(clock)


# Devices, streams and events, as in `torch.cuda`.


def index_of(device):
    if isinstance(device, int):
        return device
    device = torch.device("cuda" if device is None else device)
    if device.type != "cuda":
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return state.thread.device if device.index is None else device.index


@contextmanager
def device_guard(device):
    before, index = state.thread.device, index_of(device)
    state.thread.device = before if index < 0 else index
    try:
        yield
    finally:
        state.thread.device = before


class Stream:
    _handles = itertools.count(1)

    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", index_of(device))
        self.cuda_stream, self.clock = next(self._handles), {}
        self._outer = []
        state.streams.add(self)

    def __repr__(self):
        return f"stream {self.cuda_stream} of {self.device}"

    def __enter__(self):
        index, thread = self.device.index, state.thread
        self._outer.append((thread.device, current_stream(index)))
        thread.device, thread.streams[index] = index, self
        return self

    def __exit__(self, *error):
        state.thread.device, state.thread.streams[self.device.index] = self._outer.pop()

    def follows(self, other, tick):
        """Whether this stream's next work is sure to come after `other`'s at `tick`."""
        return tick <= max(self.clock.get(other, 0), state.finished.get(other, 0))

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        _call("event", "wait_event", self)
        _merge(self.clock, event.clock)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        wait("synchronize", self.clock)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.clock, self._was_asked = {}, False

    def record(self, stream=None):
        stream = stream or current_stream()
        _call("event", "record_event", stream)
        self.clock, self._was_asked = dict(stream.clock), False

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """Unfinished work ends between the first time that it is asked about and the second."""
        _call("event", "query")
        if self._was_asked:
            _finish(self.clock)
        self._was_asked = True
        return not self._unfinished()

    def synchronize(self):
        if any(isinstance(key, _Compute) for key in self._unfinished()):
            return wait("an event that follows compute", self.clock)
        _call("copy wait", "Event.synchronize")
        _finish(self.clock)

    def _unfinished(self):
        return [key for key, tick in self.clock.items() if tick > state.finished.get(key, 0)]


class _Compute(NamedTuple):
    """A clock's key for the last work on a stream that wasn't a copy to or from the host."""

    stream: Stream


def default_stream(device=None):
    index = index_of(device)
    with state.lock:
        if index not in state.default_streams:
            state.default_streams[index] = Stream(index)
            state.default_streams[index].cuda_stream = 0
    return state.default_streams[index]


def current_stream(device=None):
    return state.thread.streams.get(index_of(device)) or default_stream(device)


def on_stream(stream):
    return nullcontext() if stream is None else stream


def synchronize(device=None):
    index, clock = index_of(device), {}
    for stream in list(state.streams):
        if stream.device.index == index:
            _merge(clock, stream.clock)
    wait("synchronize", clock)


def settle():
    """Let all work end, as between two tests, and raise any fault that is left."""
    state.capture, state.waits_raise, clock = None, False, {}
    for stream in list(state.streams):
        _merge(clock, stream.clock)
    _finish(clock)


# Memory and the work that uses it.


class _Memory:
    """One allocation on a device. It lives as long as its storage."""

    def __init__(self, stream, n_bytes):
        self.stream, self.n_bytes, self.recorded = stream, n_bytes, set()
        #: For each stream, the last (tick, name) of each (start, stop, whether it wrote).
        self.uses = defaultdict(dict)
        # torch may hand out memory that the stream's earlier work is still using.
        self.uses[stream][0, n_bytes, True] = stream.clock.get(stream, 0), "its allocation"
        self._count(n_bytes)

    def use(self, stream, name, span, writes):
        for other, uses in self.uses.items():
            for (start, stop, wrote), (tick, earlier) in () if other is stream else uses.items():
                clash = (writes or wrote) and start < span.stop and span.start < stop
                if clash and not stream.follows(other, tick):
                    raise StreamFault(
                        f"{name} on {stream} {'writes' if writes else 'reads'} memory with no "
                        f"event or wait after {earlier} on {other}"
                    )
        self.uses[stream][span.start, span.stop, writes] = stream.clock[stream], name

    def __del__(self):
        self._count(-self.n_bytes)
        for other, uses in self.uses.items():
            tick, name = max(uses.values())
            if other not in self.recorded and not self.stream.follows(other, tick):
                self._state.faults.append(
                    f"memory of {self.stream} was freed while {name} on {other} may be using it, "
                    "with no record_stream"
                )

    _state = state  # which the module may have lost by the time that the last tensor goes

    def _count(self, n_bytes):
        self._state.allocated += n_bytes
        self._state.peak = max(self._state.peak, self._state.allocated)
        for cost in self._state.costs:
            cost.kept_bytes += n_bytes
            cost.peak_bytes = max(cost.peak_bytes, cost.kept_bytes)


def allocate(storage, device):
    stream = current_stream(device)
    _call("allocation", "an allocation", stream, storage.nbytes())
    storage._simulated_memory = _Memory(stream, storage.nbytes())


def pin(storage):
    _call("pin", "pinning", n_bytes=storage.nbytes())
    with state.lock:
        state.pinned.add(storage)


def is_pinned(span):
    """By address, as CUDA tells, so that a tensor made of a pinned one's `numpy()` is too."""
    with state.lock:
        return span.storage in state.pinned or any(
            0 <= span.address - storage.data_ptr() < storage.nbytes() for storage in state.pinned
        )


def is_capturing(device=None):
    return state.capture is not None and current_stream(device) is state.capture.stream


def queue(kind, name, device, reads=(), writes=(), replay=None, n_bytes=0):
    """Put work on the current stream. If a graph takes it, `replay` is how to do it later."""
    stream = current_stream(device)
    _call(kind, name, stream, n_bytes)
    if is_capturing(device):
        state.capture.work.append((reads, writes, replay))
        return
    with state.lock:
        stream.clock[stream] = tick = stream.clock.get(stream, 0) + 1
        if kind not in ("upload", "download"):
            stream.clock[_Compute(stream)] = tick
        for spans, is_write in ((reads, False), (writes, True)):
            for span in spans:
                if span.size and span.memory is not None:
                    span.memory.use(stream, name, span, is_write)


def launch(device, name, reads, writes, run):
    """One of our kernels. Each of `reads` and `writes` is a storage, a start and a stop."""
    reads, writes = ([Span(*span) for span in spans] for spans in (reads, writes))
    queue("launch", name, device, reads, writes, run)
    if not is_capturing(device):
        run()


def hold_source(span, device):
    """An upload was queued from this pinned memory, which must stay as it is until that ends."""
    sent = span.read()

    def compare():
        if span.read() != sent:
            state.faults.append("pinned memory was overwritten before its copy was known to end")

    _at_end(device, compare)


def hold_result(span, device):
    """A download was queued into this pinned memory, which holds rubbish until that ends."""
    result = span.read()
    ctypes.memset(span.address, _POISON, span.size)
    _at_end(device, lambda: ctypes.memmove(span.address, result, span.size))


def _at_end(device, action):
    stream = current_stream(device)
    if not is_capturing(device):
        with state.lock:
            state.copies.append((stream, stream.clock[stream], action))


class CUDAGraph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.stream, self.thread = current_stream(), threading.current_thread()
        self.mode, self.work, self.fault = capture_error_mode, [], None
        state.capture = self

    def capture_end(self):
        state.capture = None
        if self.fault:
            raise StreamFault(self.fault)

    def replay(self):
        for reads, writes, replay in self.work:
            queue("operation", "a graph", self.stream.device, reads, writes)
            if replay is not None:
                with torch._C.DisableTorchFunction(), torch.no_grad():
                    replay()


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    synchronize()
    with stream or Stream():
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
