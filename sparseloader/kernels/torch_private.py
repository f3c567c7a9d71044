"""Every use of a name that torch doesn't document, each with a public way to fall back on.

If torch renames one, that costs speed and nothing else.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def openmp_team() -> tuple[Any, Any] | None:
    """The C functions that start and end a job on torch's OpenMP threads, if it has any."""
    if sys.platform == "win32":
        return None
    try:  # looking through torch's extension module finds the runtime that it is linked to
        library = ctypes.CDLL(torch._C.__file__)
        return library.GOMP_parallel_start, library.GOMP_parallel_end
    except (OSError, AttributeError):
        return None


def stream_handle(index: int) -> int:
    """The handle of a GPU's current stream, without the cost of building a `Stream`."""
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return torch.cuda.current_stream(index).cuda_stream if quick is None else quick(index)


def may_be_transformed() -> bool:
    """False only where no transform of `torch.func` is running."""
    is_active = getattr(torch._C, "_are_functorch_transforms_active", None)
    return is_active is None or is_active()


def may_keep_graph() -> bool:
    """False only in a backward pass after which the graph can't be used again."""
    keeps = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", None)
    return keeps is None or keeps()


def shared_storage(n_bytes: int) -> torch.UntypedStorage:
    """Host memory that another process can be given without a copy."""
    if hasattr(torch.UntypedStorage, "_new_shared"):
        return torch.UntypedStorage._new_shared(n_bytes)
    return torch.UntypedStorage(n_bytes, device="cpu").share_memory_()


def split_apart(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
    """Consecutive parts of a tensor that nothing else will use, each with a version counter of its
    own: with plain slices, changing one in place would spoil the backward pass of another."""
    if hasattr(Tensor, "unsafe_split_with_sizes"):
        return list(tensor.unsafe_split_with_sizes(sizes))
    return [part.data for part in tensor.split(sizes)]


def collated_type(collate: Callable[[Any], Tensor | None]) -> type[Tensor] | None:
    """A kind of tensor such that `DataLoader` first offers `collate` a list that starts with one.

    In every other way it is a plain tensor. None if torch has no means to make one.
    """
    try:
        from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

        plain = torch._C._disabled_torch_function_impl
    except (ImportError, AttributeError):
        return None

    def collate_or_stack(rows: Any, **options: Any) -> Tensor:
        whole = collate(rows)
        return collate_tensor_fn(rows, **options) if whole is None else whole

    CollatedTensor.__torch_function__ = plain  # type: ignore[assignment, method-assign]
    default_collate_fn_map[CollatedTensor] = collate_or_stack
    return CollatedTensor


class CollatedTensor(Tensor):
    pass
