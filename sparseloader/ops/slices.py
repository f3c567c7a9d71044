"""`map_slices`: a function of one slice, applied to all of them by `torch.vmap`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..store.arguments import dense_tensor
from ..store.store import CSRStore
from ..store.views.operators import WAY_OUT
from .blockwise import BLOCK_CELLS


def map_slices(
    fn: Callable[..., Any], *tensors: Any, dims: int | Sequence[int | Sequence[int]]
) -> Any:
    """Apply `fn` to every slice that spans `dims`, as one batched call.

    Parameters
    ----------
    fn
        Takes one slice of each tensor, with its axes in the order of `dims`, and returns a tensor
        or a tuple of them. It runs under `torch.vmap`, so it must be made of torch operations
        and can't branch on values.
    *tensors
        Tensors on one device, or arrays. Their other axes broadcast against each other. A store
        is sliced into rows (``dims=1``), and takes one call for each block of them.
    dims
        The axes that a slice spans, in every tensor. A list of tuples, as in ``[(0,), (0, 1)]``,
        gives each tensor its own; with ``()``, a tensor's slices are single numbers.

    Returns
    -------
    Tensor or tuple
        The other axes stay where they are. A result's axes take the places of `dims`, from the
        first; places left over vanish, and axes left over follow the last place. Where the
        tensors' `dims` differ, the places are those in the tensor with the most other axes, or of
        several such, with the most axes in all. Beside a store, its rows come first.

    Examples
    --------
    >>> x = torch.ones(2, 5, 7, 3)
    >>> q, r = sl.ops.map_slices(torch.linalg.qr, x, dims=(1, 3))
    >>> q.shape, r.shape
    (torch.Size([2, 5, 7, 3]), torch.Size([2, 3, 7, 3]))
    >>> sl.ops.map_slices(torch.linalg.svdvals, x, dims=(1, 3)).shape
    torch.Size([2, 3, 7])
    >>> vectors, matrices = torch.ones(4, 9), torch.ones(4, 6, 9)
    >>> sl.ops.map_slices(torch.matmul, vectors, matrices, dims=[(0,), (0, 1)]).shape
    torch.Size([6, 9])
    """
    if not callable(fn) or not tensors:
        raise TypeError("map_slices() takes a function, then at least one tensor")
    inputs = _on_one_device(tensors)
    places = _places_of_each(dims, inputs)
    if any(isinstance(tensor, CSRStore) for tensor in inputs):
        return _map_rows(fn, inputs, places)
    return _map_dense(fn, inputs, places)


def _map_rows(fn: Callable[..., Any], inputs: list[Any], places: list[list[int]]) -> Any:
    """`_map_dense` for each block of the stores' rows."""
    n_rows, sources = next(len(t) for t in inputs if isinstance(t, CSRStore)), []
    for source, spans in zip(inputs, places, strict=True):
        is_store, n_others = isinstance(source, CSRStore), source.ndim - len(spans)
        if spans != [1] if is_store else n_others > 1:
            raise ValueError(
                "a store is sliced only into rows, with dims=1 or -1, and a tensor beside it may "
                f"have one axis outside its dims, for those rows. {WAY_OUT}"
            )
        if not is_store:
            source = _slices_last(source, spans)
            source = source if n_others else source[None]
        if len(source) != n_rows and not _is_one_row(source):
            raise ValueError(
                f"the inputs must have the same rows, and have shapes {_shapes(inputs)}"
            )
        sources.append(source)
    sizes = [math.prod(source.shape[1:]) for source in sources if not _is_one_row(source)]
    step = max(1, BLOCK_CELLS // max(1, *sizes))
    places = [list(range(1, source.ndim)) for source in sources]
    parts = [
        _map_dense(fn, [_rows(source, slice(start, start + step)) for source in sources], places)
        for start in range(0, max(n_rows, 1), step)
    ]
    return _each_result(lambda *pieces: torch.cat(pieces), *parts)


def _map_dense(fn: Callable[..., Any], tensors: list[Tensor], places: list[list[int]]) -> Any:
    moved = [_slices_last(tensor, spans) for tensor, spans in zip(tensors, places, strict=True)]
    outer = [t.shape[: t.ndim - len(spans)] for t, spans in zip(moved, places, strict=True)]
    try:
        batch = torch.broadcast_shapes(*outer)
    except RuntimeError:
        raise ValueError(
            f"the axes outside dims don't broadcast, in tensors of shapes {_shapes(tensors)}"
        ) from None
    count, flat, in_dims = math.prod(batch), [], []
    for tensor, own in zip(moved, outer, strict=True):
        # A slice that goes with all the others is passed once, and not copied for each.
        inner, is_shared = tensor.shape[len(own) :], math.prod(own) == 1 < count
        in_dims.append(None if is_shared else 0)
        flat.append(
            tensor.reshape(inner)
            if is_shared
            else tensor.expand((*batch, *inner)).reshape((count, *inner))
        )
    _, home = max(zip(outer, places, strict=True), key=lambda pair: tuple(map(len, pair)))
    home = home or [len(batch)]
    others = [axis for axis in range(len(batch) + len(home)) if axis not in home]

    def put_back(result: Tensor) -> Tensor:
        shape = result.shape[1:]
        keys = [(axis, 0) for axis in others]
        keys += [(home[min(k, len(home) - 1)], k) for k in range(len(shape))]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        return result.reshape((*batch, *shape)).permute(order)

    return _each_result(put_back, torch.vmap(fn, tuple(in_dims), randomness="different")(*flat))


def _slices_last(tensor: Tensor, spans: list[int]) -> Tensor:
    return tensor.permute([*(axis for axis in range(tensor.ndim) if axis not in spans), *spans])


def _each_result(change: Callable[..., Tensor], *results: Any) -> Any:
    """`change` of the tensors that stand at the same place in `results`, in the same container."""
    first = results[0]
    if isinstance(first, Tensor):
        return change(*results)
    if isinstance(first, dict):
        return {key: _each_result(change, *(r[key] for r in results)) for key in first}
    items = [_each_result(change, *parts) for parts in zip(*results, strict=True)]
    return getattr(type(first), "_make", type(first))(items)


def _on_one_device(given: Sequence[Any]) -> list[Any]:
    devices = {item.device for item in given if isinstance(item, Tensor | CSRStore)}
    if len(devices) > 1:
        raise ValueError(f"the inputs are on {' and '.join(sorted(map(str, devices)))}")
    device = next(iter(devices), None)
    return [
        item if isinstance(item, CSRStore) else dense_tensor("each input", item, True).to(device)
        for item in given
    ]


def _places_of_each(dims: Any, inputs: list[Any]) -> list[list[int]]:
    if not isinstance(dims, list | tuple) or not any(isinstance(d, Sequence) for d in dims):
        if isinstance(dims, Sequence) and not dims:
            raise ValueError(f"dims must name one or more different axes, not {dims}")
        dims = [dims] * len(inputs)
    if len(dims) != len(inputs):
        raise ValueError(
            f"dims={dims} has axes for {len(dims)} tensors, and there are {len(inputs)}"
        )
    return [_places(own, tuple(tensor.shape)) for own, tensor in zip(dims, inputs, strict=True)]


def _places(dims: Any, shape: tuple[int, ...]) -> list[int]:
    try:
        axes = [operator.index(axis) for axis in (dims if isinstance(dims, Sequence) else [dims])]
    except TypeError:
        raise TypeError(
            f"dims must be an int, a tuple of ints or a list of those, not {dims!r}"
        ) from None
    if any(not -len(shape) <= axis < len(shape) for axis in axes):
        raise IndexError(f"dims={dims} is out of range for a tensor of shape {shape}")
    places = [axis % len(shape) for axis in axes]
    if len(set(places)) < len(places):
        raise ValueError(f"dims must name one or more different axes, not {dims}")
    return places


def _rows(source: Tensor | CSRStore, span: slice) -> Tensor:
    if isinstance(source, CSRStore):
        return source.gather(span, dtype=source.dtype)
    return source if _is_one_row(source) else source[span]


def _is_one_row(source: Tensor | CSRStore) -> bool:
    """Whether this is a dense row that goes with every row of a store."""
    return isinstance(source, Tensor) and len(source) == 1


def _shapes(inputs: Sequence[Any]) -> str:
    return " and ".join(str(tuple(item.shape)) for item in inputs)
