"""The rules that a GPU's tensors keep, and what torch's operations on them ask of a stream."""

from contextlib import nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from . import streams
from .streams import Span

CPU = torch.device("cpu")


def _names(text):
    return frozenset(text.split())


_WAITS = _names("""
    item tolist __bool__ __int__ __float__ __index__ nonzero argwhere masked_select equal allclose
    unique unique_consecutive bincount""")
#: All that is relied on for uint16 and uint32, beside metadata: views, allocation and copies.
_UNSIGNED = _names("""
    __getitem__ __reduce_ex__ __deepcopy__ view contiguous detach clone copy_ empty empty_like
    tolist __repr__""")
_MAY_MIX = _names("__getitem__ __setitem__ _has_compatible_shallow_copy_type")
_METADATA = _names("""
    __len__ numel size dim stride element_size data_ptr untyped_storage storage_offset is_contiguous
    is_floating_point is_complex""")
#: These work on storages, or call back into Python, so their operations aren't followed.
_UNFOLLOWED = _names("__repr__ __format__ __reduce_ex__ __deepcopy__")
#: Operations that take only the shape and type of their first argument.
_FROM_SHAPE = _names("zeros_like ones_like full_like new_zeros new_ones new_full")


def _where(tensor):
    return vars(tensor).get("_simulated_device", CPU)


def _device(value):
    device = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    return torch.device("cuda", streams.index_of(device)) if device.type == "cuda" else device


def _tensors(nest):
    if isinstance(nest, Tensor):
        return [nest]
    if isinstance(nest, tuple | list | dict):
        items = nest.values() if isinstance(nest, dict) else nest
        return [tensor for item in items for tensor in _tensors(item)]
    return []


def _placed(result, device):
    if device.type == "cuda":
        for tensor in _tensors(result):
            tensor._simulated_device = device
    return result


def _spans(nest):
    """The memory of all the tensors in `nest`."""
    spans = []
    for tensor in _tensors(nest):
        if tensor.layout == torch.sparse_coo:
            spans += _spans([tensor._indices(), tensor._values()])
        elif tensor.layout == torch.sparse_csr:
            spans += _spans([tensor.crow_indices(), tensor.col_indices(), tensor.values()])
        elif tensor.layout == torch.sparse_csc:
            spans += _spans([tensor.ccol_indices(), tensor.row_indices(), tensor.values()])
        elif torch._C._has_storage(tensor):
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            extent = 1 + sum((size - 1) * step for size, step in steps) if tensor.numel() else 0
            start, size = tensor.storage_offset(), tensor.itemsize
            spans.append(Span(tensor.untyped_storage(), start * size, (start + extent) * size))
    return spans


def _is_pinned(tensor):
    return _where(tensor) == CPU and all(map(streams.is_pinned, _spans(tensor)))


def _pinned(tensor):
    for span in _spans(tensor):
        streams.pin(span.storage)
    return tensor


def _wait(cause, device):
    streams.wait(cause, streams.current_stream(device).clock)


class _Operations(TorchDispatchMode):
    """Queues each of torch's operations on `device`, with the memory that it takes and uses."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    @classmethod
    def _should_skip_dynamo(cls):  # which takes seconds to import
        return False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)
        formal = operation._schema.arguments
        given = dict(zip((argument.name for argument in formal), args, strict=False)) | kwargs
        changed = [given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write]
        if len(changed) == 1 and streams.is_capturing(self.device):
            result = changed[0]  # a capture does no work
        else:
            result = operation(*args, **kwargs)
        reads = _spans(given)
        known = {span.storage for span in reads}
        made = [span for span in _spans(result) if span.storage not in known]
        for storage in {span.storage for span in made}:
            streams.allocate(storage, self.device)

        def replay():
            again = operation(*args, **kwargs)
            for kept, new in () if changed else zip(_tensors(result), _tensors(again), strict=True):
                kept.copy_(new)

        if (changed or made) and "empty" not in name:
            reads = [] if name in _FROM_SHAPE else reads
            streams.queue("operation", name, self.device, reads, made + _spans(changed), replay)
        return result


def _transfer(source, source_device, target, target_device, non_blocking):
    """Queue a copy between devices, whose values are already in `target`."""
    reads, writes = _spans(source), _spans(target)
    n_bytes = sum(span.size for span in writes)

    def replay():
        target.copy_(source)

    if CPU not in (source_device, target_device):  # torch makes each stream wait for the other
        here, there = map(streams.current_stream, (source_device, target_device))
        here.wait_stream(there)
        streams.queue("operation", "a copy", source_device, reads, writes, replay)
        there.wait_stream(here)
        return
    if not n_bytes:
        return
    if source_device == CPU:
        kind, device, host, hold = "upload", target_device, source, streams.hold_source
    else:
        kind, device, host, hold = "download", source_device, target, streams.hold_result
    streams.queue(kind, f"the {kind}", device, reads, writes, replay, n_bytes)
    if not non_blocking:
        _wait("a copy between devices", device)
    elif _is_pinned(host) and host.layout == torch.strided and host.is_contiguous():
        hold(*_spans(host), device)
    else:  # the driver may wait or not, so the host learns nothing
        streams.wait("a copy of pageable memory", {})


class Rules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        for kind in types:
            if not issubclass(kind, Tensor):  # a store, whose own code must keep the rules too
                with Rules():
                    return kind.__torch_function__(function, types, args, kwargs)
        if name in ("__get__", "__set__"):
            return self._attribute(function, *args)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if name == "copy_" and _where(args[0]) != _where(args[1]):
            return self._copy(*args, **kwargs)
        if name == "is_pinned":
            return _is_pinned(args[0])
        if name == "pin_memory":
            if _where(args[0]) != CPU:
                raise RuntimeError("only CPU tensors can be pinned")
            return args[0] if _is_pinned(args[0]) else _pinned(args[0].clone())
        if name in ("device", "_parse_to") or name in _METADATA:
            return function(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return _pinned(function(*args, **kwargs))

        tensors = _tensors(args[0] if name == "__deepcopy__" else (args, kwargs))
        on_gpu = [tensor for tensor in tensors if _where(tensor) != CPU]
        device = _where(on_gpu[0]) if on_gpu else CPU
        if on_gpu:
            self._check(name, args, kwargs, tensors, on_gpu)
        if kwargs.get("device") is not None:
            source, device = device, _device(kwargs["device"])
            if name in ("tensor", "as_tensor", "asarray") and source != device:
                wants_grad = kwargs.pop("requires_grad", False)
                made = _placed(function(*args, **kwargs | {"device": CPU}), source)
                moved = self._move("to", made, device)
                return moved.requires_grad_() if wants_grad else moved
            kwargs["device"] = CPU if device.type == "cuda" else device
        if device.type != "cuda" or name in _UNFOLLOWED:
            return _placed(function(*args, **kwargs), device)
        with self._in_backward(device) if name in ("backward", "grad") else _Operations(device):
            result = function(*args, **kwargs)
        return _placed(result, device)

    def _attribute(self, function, tensor, *value):
        name, device = function.__self__.__name__, _where(tensor)
        if value and name == "data":
            tensor._simulated_device = _where(value[0])
        if value or device == CPU:
            return function(tensor, *value)
        answers = {"device": device, "is_cuda": True, "is_cpu": False}
        return answers[name] if name in answers else _placed(function(tensor), device)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        source = tensor.device if tensor.is_meta else _where(tensor)
        if name != "to":
            args = (args[0] if args else name,)
        elif args and isinstance(args[0], Tensor):
            args = (_where(args[0]), args[0].dtype)
        options = {"memory_format": kwargs.pop("memory_format", torch.preserve_format)}
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        device, dtype = source if device is None else _device(device), dtype or tensor.dtype
        if dtype != tensor.dtype and source != CPU:
            _refuse_unsigned("to", [tensor.dtype, dtype])
        real = CPU if device.type == "cuda" else device
        if source == device or {source.type, device.type} - {"cpu"} != {"cuda"}:  # such as meta
            with _Operations(device) if device.type == "cuda" else nullcontext():
                return _placed(tensor.to(real, dtype, copy=copy, **options), device)
        result = tensor.to(CPU, dtype, copy=True, **options)
        if device != CPU:
            for span in _spans(result):
                streams.allocate(span.storage, device)
        elif non_blocking:
            _pinned(result)
        _transfer(tensor, source, result, device, non_blocking)
        return _placed(result, device)

    def _copy(self, target, source, non_blocking=False):
        if not streams.is_capturing():
            target.copy_(source)
        _transfer(source, _where(source), target, _where(target), non_blocking)
        return target

    def _check(self, name, args, kwargs, tensors, on_gpu):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy")
        devices = {_where(t) for t in tensors if _where(t) != CPU or t.ndim}
        index = _tensors(args[1]) if name in ("__getitem__", "__setitem__") else []
        if len(devices) > 1:
            host_by_gpu = any(_where(t) != CPU for t in index) and _where(args[0]) == CPU
            stray_values = index and name == "__setitem__" and _tensors(args[2])
            stray_values = stray_values and args[2].ndim and _where(args[2]) != _where(args[0])
            if name not in _MAY_MIX or host_by_gpu or stray_values:
                raise RuntimeError(f"{name} expected all tensors to be on one device: {devices}")
            _wait("a copy between devices", _where(on_gpu[0]))
        if name.endswith("_like") and kwargs.get("dtype"):
            _refuse_unsigned(name, [kwargs["dtype"]])
        elif name not in _UNSIGNED or index:
            _refuse_unsigned(name, [tensor.dtype for tensor in on_gpu])
        unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
        if name in _WAITS or unsized or any(t.dtype == torch.bool for t in index):
            streams.queue("download", name, _where(on_gpu[0]), _spans(on_gpu))
            _wait(name, _where(on_gpu[0]))

    @staticmethod
    def _in_backward(device):
        """Autograd calls a custom function's `backward` outside the mode, with new tensors."""
        apply = BackwardCFunction.apply

        def apply_by_the_rules(context, *gradients):
            with Rules():
                return apply(context, *_placed(gradients, device))

        return mock.patch.object(BackwardCFunction, "apply", apply_by_the_rules)


def record_stream(tensor, stream):
    """Stands in for the method, which refuses our streams before any mode sees them."""
    if _where(tensor) == CPU or tensor.layout != torch.strided:
        raise NotImplementedError("record_stream needs a strided tensor on a GPU")
    if (memory := Span(tensor.untyped_storage(), 0, 0).memory) is not None:
        memory.recorded.add(stream)


def _refuse_unsigned(name, dtypes):
    if torch.uint16 in dtypes or torch.uint32 in dtypes:
        raise NotImplementedError(f"{name} can't be relied on for uint16 or uint32 on CUDA")


def keeping_the_device(owner, name):
    """Patches a function that makes one tensor of another, unseen by the mode."""
    function = getattr(owner, name)

    def wrapper(*args, **kwargs):
        sources = _tensors((args, kwargs))
        return _placed(function(*args, **kwargs), _where(sources[0]) if sources else CPU)

    return mock.patch.object(owner, name, wrapper)
