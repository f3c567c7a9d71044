"""Giving another process many parts in host memory, through a few open files.

torch would share each array as a file of its own, and a process may often open only 1,024. So the
parts' arrays move into a few files, once. As with torch's way, no second copy of them is kept.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.heap import Arena
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...kernels.csr import Csr, signed
from ...kernels.packed import PackedRows
from .interface import Layout
from .packed import Packed
from .plain import Plain
from .stacks import stored

#: Parts move a file's worth at a time, so more files would need less spare memory.
_MOST_FILES = 16
_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class _SharedArray:
    file: Arena
    offset: int
    length: int
    dtype: torch.dtype

    def tensor(self) -> Tensor:
        if not self.length:
            return torch.empty(0, dtype=self.dtype, device="cpu")
        memory = self.file.buffer
        return torch.frombuffer(memory, dtype=self.dtype, count=self.length, offset=self.offset)


@dataclass(frozen=True, eq=False)
class _SharedPart:
    """It is unpickled as the part, whose `Csr` or `PackedRows` has these fields."""

    fields: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.fields,)


_shared: WeakKeyDictionary[Layout, _SharedPart] = WeakKeyDictionary()


def for_another_process(parts: Sequence[Layout]) -> list[Any]:
    """What `multiprocessing` should pickle in place of `parts`."""
    in_memory = (part for part in parts if part.in_place and part.device.type == "cpu")
    new = [part for part in dict.fromkeys(in_memory) if part not in _shared]
    if len(new) > _MOST_FILES and os.name == "posix":  # Windows has no such limit
        for first in range(_MOST_FILES):
            _share(new[first::_MOST_FILES])
    return [_shared.get(part, part) for part in parts]


def _share(parts: Sequence[Layout]) -> None:
    sources = [dict(vars(stored(part))) for part in parts]
    arrays = [field for fields in sources for field in fields.values() if isinstance(field, Tensor)]
    file, offset = Arena(sum(map(_room, arrays))), 0
    for part, fields in zip(parts, sources, strict=True):
        for name, array in fields.items():
            if isinstance(array, Tensor):
                fields[name] = _SharedArray(file, offset, len(array), array.dtype)
                moved = fields[name].tensor()
                signed(moved).copy_(signed(array))
                offset += _room(array)
                with suppress(RuntimeError):  # views of it keep its old memory anyway
                    torch.utils.swap_tensors(array, moved)
        _shared[part] = _SharedPart(fields)


def _room(array: Tensor) -> int:
    return array.nbytes + -array.nbytes % _ALIGNMENT


def _received(fields: dict[str, Any]) -> Layout:
    own: dict[str, Any] = {
        name: field.tensor() if isinstance(field, _SharedArray) else field
        for name, field in fields.items()
    }
    part = Packed(PackedRows(**own)) if "words" in own else Plain(Csr(**own))
    _shared[part] = _SharedPart(fields)  # a rank that was spawned may spawn workers
    return part
