"""What a window's rows become. Each output is one class, and one entry of `OUTPUTS`."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ...errors import listing
from ...store.arguments import whole_number
from ...store.store import CSRStore
from .dense import Dense
from .interface import Output
from .sparse import Sparse
from .stores import Stores
from .tokens import RankedBatch, Tokenized
from .vocabulary import Tokens

__all__ = ["OUTPUTS", "Output", "RankedBatch", "Tokens", "choose_output"]

#: ``of(store, dtype)`` checks that the store can be made into this output.
OUTPUTS: dict[str, Callable[..., Output]] = {
    "dense": Dense.of,
    "csr": Sparse.of,
    "ranked": Tokenized.ranked,
    "store": Stores.of,
}


def choose_output(
    store: CSRStore, name: str | Tokens, dtype: torch.dtype, max_length: int | None
) -> Output:
    """The output that the loader's arguments mean."""
    if not isinstance(name, Tokens) and (not isinstance(name, str) or name not in OUTPUTS):
        raise ValueError(f"output must be {listing(OUTPUTS)} or an sl.Tokens, not {name!r}")
    if max_length is not None and name != "ranked":
        raise ValueError("max_length is only for output='ranked'")
    if isinstance(name, Tokens):
        return Tokenized.of(store, dtype, name)
    if max_length is None and name == "ranked":
        raise ValueError("output='ranked' needs max_length, the number of entries to keep a row")
    is_rounded = name != "store" or dtype not in (torch.float16, torch.bfloat16)
    store._matrix.check_output(dtype if is_rounded else store._matrix.value_type)
    options = () if max_length is None else (whole_number("max_length", max_length, 1),)
    return OUTPUTS[name](store, dtype, *options)
