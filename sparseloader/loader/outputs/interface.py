"""What an output is, and how it cuts what one launch made into batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...kernels.torch_private import split_apart
from ...store.layouts.interface import Allocate
from ...store.window import Window

# A batch that the user keeps holds on to the others of its launch.
_MAX_BATCHES_A_LAUNCH = 64
#: BLAS picks its kernel, and so its rounding, by an operand's address. Batches all start at a
#: multiple of this, or a resumed run, whose launches begin elsewhere, would end with other weights.
ALIGNMENT = 64


@dataclass(frozen=True)
class Context:
    """What stays the same for an output throughout a pass."""

    #: A random draw must be a function of these two and of `Window.row_ids`, and of nothing else.
    seed: int
    epoch: int
    #: Memory on the device: for what goes into a batch, and for temporaries.
    empty: Allocate
    scratch: Allocate


class Output(ABC):
    """Makes batches of one matrix, whatever its layout and tier, and whichever rows are asked."""

    #: The size of a batch's row, or 0 if that depends on the row.
    row_bytes: int
    #: Hints of what to send along with a window: whether it uses a plain window's `offsets`,
    #: `pieces` or `read`, and whether it uses `ids`.
    needs_lengths = needs_ids = False

    @abstractmethod
    def batches(self, window: Window, sizes: list[int], context: Context) -> Iterator[Any]:
        """One batch for each of `sizes`. Each is made when it is asked for, and then let go."""

    def shaped(self, batch: Any, shape: tuple[int, ...]) -> Any:
        """A batch, a tensor or a named tuple of them, with its rows as units of this shape."""
        if isinstance(batch, Tensor):
            return batch.view(*shape, *batch.shape[1:])
        return type(batch)(*(self.shaped(part, shape) for part in batch))


def launches(sizes: list[int], row_bytes: int, budget: int) -> list[list[int]]:
    """The sizes of the batches that each launch makes."""
    fit = budget // max(1, max(sizes) * row_bytes)
    together = min(max(1, fit), _MAX_BATCHES_A_LAUNCH)
    return [sizes[start : start + together] for start in range(0, len(sizes), together)]


def stay_aligned(sizes: list[int], row_bytes: int) -> bool:
    return not any(size * row_bytes % ALIGNMENT for size in set(sizes[:-1]))


def separate(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
    """`split_apart`, with a copy where a part of floats would not be aligned."""
    if tensor.is_floating_point():
        if not stay_aligned(sizes, tensor.nbytes // sum(sizes)):
            return [part.clone() for part in tensor.split_with_sizes(sizes)]
        if tensor.data_ptr() % ALIGNMENT:  # numpy's memory
            tensor = tensor.clone()
    return split_apart(tensor, sizes)
