"""Shuffled dense minibatches from a sparse matrix that stays on the GPU."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import FormatError

if TYPE_CHECKING:
    from . import nn, ops
    from .io.concat import concat
    from .io.convert import convert
    from .io.load import load
    from .kernels.tokens import TokenBatch
    from .loader.loader import SparseLoader
    from .loader.outputs import Tokens
    from .loader.samplers.neighbors import Neighbors
    from .loader.samplers.sets import Sets
    from .loader.split import split
    from .store.store import CSRStore

__version__ = "0.1.0"
__all__ = [
    "CSRStore",
    "FormatError",
    "Neighbors",
    "Sets",
    "SparseLoader",
    "TokenBatch",
    "Tokens",
    "concat",
    "convert",
    "load",
    "nn",
    "ops",
    "split",
]

# Imported on first use, so that the command line can answer without loading torch.
_HOMES = {
    "CSRStore": ".store.store",
    "Neighbors": ".loader.samplers.neighbors",
    "Sets": ".loader.samplers.sets",
    "SparseLoader": ".loader.loader",
    "TokenBatch": ".kernels.tokens",
    "Tokens": ".loader.outputs",
    "concat": ".io.concat",
    "convert": ".io.convert",
    "load": ".io.load",
    "split": ".loader.split",
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "ops"):
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
