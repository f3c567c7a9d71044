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


def map_slices(fn: Callable[..., Any], *tensors: Any, dims: int | Sequence[int]) -> Any:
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
        The axes that a slice spans, in each tensor.

    Returns
    -------
    Tensor or tuple
        The other axes stay where they are. A result's axes take the places of `dims`, from the
        first; places left over vanish, and axes left over follow the last place.

    Examples
    --------
    >>> x = torch.ones(2, 5, 7, 3)
    >>> q, r = sl.ops.map_slices(torch.linalg.qr, x, dims=(1, 3))
    >>> q.shape, r.shape
    (torch.Size([2, 5, 7, 3]), torch.Size([2, 3, 7, 3]))
    >>> sl.ops.map_slices(torch.linalg.svdvals, x, dims=(1, 3)).shape
    torch.Size([2, 3, 7])
    """
    if not callable(fn) or not tensors:
        raise TypeError("map_slices() takes a function, then at least one tensor")
    inputs = _on_one_device(tensors)
    places = [_places(dims, tuple(tensor.shape)) for tensor in inputs]
    if not any(isinstance(tensor, CSRStore) for tensor in inputs):
        return _map_dense(fn, inputs, places)
    n_rows = next(len(tensor) for tensor in inputs if isinstance(tensor, CSRStore))
    if any(
        len(t.shape) > 2 or p != [len(t.shape) - 1] for p, t in zip(places, inputs, strict=True)
    ):
        raise ValueError(
            "a store is sliced only into rows, with dims=1 or -1, and beside it go only tensors "
            f"of 1 or 2 dimensions. {WAY_OUT}"
        )
    if any(len(tensor) != n_rows and not _is_one_row(tensor) for tensor in inputs):
        raise ValueError(f"the inputs must have the same rows, and have shapes {_shapes(inputs)}")
    step = max(1, BLOCK_CELLS // max(1, *(tensor.shape[-1] for tensor in inputs)))
    parts = [
        _map_dense(fn, [_rows(tensor, slice(start, start + step)) for tensor in inputs], places)
        for start in range(0, max(n_rows, 1), step)
    ]
    return _each_result(lambda *pieces: torch.cat(pieces), *parts)


def _map_dense(fn: Callable[..., Any], tensors: list[Tensor], places: list[list[int]]) -> Any:
    n_dims = len(places[0])
    last = list(range(-n_dims, 0))
    moved = [tensor.movedim(spans, last) for tensor, spans in zip(tensors, places, strict=True)]
    try:
        batch = torch.broadcast_shapes(*(tensor.shape[:-n_dims] for tensor in moved))
    except RuntimeError:
        raise ValueError(
            f"the axes outside dims don't broadcast, in tensors of shapes {_shapes(tensors)}"
        ) from None
    flat = [
        t.expand(*batch, *t.shape[-n_dims:]).reshape(math.prod(batch), *t.shape[-n_dims:])
        for t in moved
    ]
    _, home = max(zip(tensors, places, strict=True), key=lambda pair: pair[0].ndim)
    others = [axis for axis in range(len(batch) + n_dims) if axis not in home]

    def put_back(result: Tensor) -> Tensor:
        shape = result.shape[1:]
        keys = [(axis, 0) for axis in others]
        keys += [(home[min(k, n_dims - 1)], k) for k in range(len(shape))]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        return result.reshape((*batch, *shape)).permute(order)

    return _each_result(put_back, torch.vmap(fn, randomness="different")(*flat))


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


def _places(dims: Any, shape: tuple[int, ...]) -> list[int]:
    try:
        axes = [operator.index(axis) for axis in (dims if isinstance(dims, Sequence) else [dims])]
    except TypeError:
        raise TypeError(f"dims must be an int or a tuple of ints, not {dims!r}") from None
    if any(not -len(shape) <= axis < len(shape) for axis in axes):
        raise IndexError(f"dims={dims} is out of range for a tensor of shape {shape}")
    places = [axis % len(shape) for axis in axes]
    if not places or len(set(places)) < len(places):
        raise ValueError(f"dims must name one or more different axes, not {dims}")
    return places


def _rows(source: Tensor | CSRStore, span: slice) -> Tensor:
    if isinstance(source, CSRStore):
        return source.gather(span, dtype=source._matrix.value_type)
    return source if _is_one_row(source) else source[span]


def _is_one_row(source: Tensor | CSRStore) -> bool:
    """Whether this is a dense row that goes with every row of a store."""
    return isinstance(source, Tensor) and (source.ndim == 1 or len(source) == 1)


def _shapes(inputs: Sequence[Any]) -> str:
    return " and ".join(str(tuple(item.shape)) for item in inputs)
