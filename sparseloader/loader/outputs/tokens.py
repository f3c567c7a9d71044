"""Batches of tokens, and ranked batches, which are the simplest tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.csr import OUTPUT_TYPES, accumulator_type, widen
from ...kernels.draws import epoch_key
from ...kernels.tokens import WEIGHTED, TokenArrays, TokenBatch, TokenRules
from ...store.matrix import Matrix
from ...store.store import CSRStore
from ...store.window import Window
from .interface import Context, Output, launches, separate
from .vocabulary import Tokens


class RankedBatch(NamedTuple):
    """Each row's largest non-zeros, largest first, ties by column. All are `[rows, max_length]`.

    Attributes
    ----------
    columns : int64
    values : the loader's dtype
    mask : bool
        True on real entries. Elsewhere `columns` and `values` are 0.
    """

    columns: Tensor
    values: Tensor
    mask: Tensor


@dataclass(frozen=True)
class Tokenized(Output):
    rules: TokenRules
    dtype: torch.dtype
    #: The type in which values are compared: rounding them to `dtype` first would make false ties.
    exact: torch.dtype
    #: What the user asked for; None for a `RankedBatch`.
    tokens: Tokens | None = None
    _sent: dict[torch.device, TokenRules] = field(default_factory=dict)

    @classmethod
    def of(cls, store: CSRStore, dtype: torch.dtype, tokens: Tokens) -> Tokenized:
        matrix = store._matrix
        matrix.require_sparse("Tokens")
        matrix.require_columns(16, "A vocabulary")
        rules = tokens._rules(store.var.index)
        if rules.bins:
            _check_bin_type(dtype, rules.bins)
        else:
            matrix.check_output(dtype)
        if rules.select != WEIGHTED:
            return cls(rules, dtype, _exact_type(matrix, dtype), tokens)
        if not rules.bins:
            _require_weights(matrix, rules)
        # A last bit that differs between back ends must be too small to change a draw.
        return cls(rules, dtype, torch.float64, tokens)

    @classmethod
    def ranked(cls, store: CSRStore, dtype: torch.dtype, max_length: int) -> Tokenized:
        store._matrix.require_sparse("output='ranked'")
        return cls(TokenRules(max_length), dtype, _exact_type(store._matrix, dtype))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sent": {}}

    @property
    def row_bytes(self) -> int:  # type: ignore[override]
        return self.rules.length * (10 + self.dtype.itemsize)  # an id, two flags and a value

    @property
    def needs_ids(self) -> bool:  # type: ignore[override]
        return self.tokens is not None

    def batches(self, window: Window, sizes: list[int], context: Context) -> Iterator[Any]:
        device, key = window.layout.device, epoch_key(context.seed, context.epoch)
        if device not in self._sent:  # this waits, so that any stream may then read it
            self._sent[device] = self.rules.to(device)
        rules = self._sent[device]
        exact = accumulator_type(device) if self.exact == torch.float64 else self.exact
        kind: Any = TokenBatch if self.needs_ids else RankedBatch
        types = (torch.int64, self.dtype, torch.bool, torch.bool)[: len(kind._fields)]
        for plain, group in window.unpacked(sizes, context.scratch):
            write, start = plain.tokens(self.dtype, exact), 0
            rows, row_ids = plain.marked, plain.ids if self.needs_ids else plain.marked
            for parts in launches(group, self.row_bytes, window.backend.LAUNCH_BYTES):
                span = slice(start, start := start + sum(parts))
                made = [kind(*(context.empty((sum(parts), rules.length), t) for t in types))]
                write(rules, key, rows[span], row_ids[span], _arrays(made[0]))
                if len(parts) > 1:
                    made = list(map(kind, *(separate(whole, parts) for whole in made[0])))
                while made:  # no name keeps a batch, so its memory is free once the user is done
                    yield made.pop(0)
            del plain, write  # the next piece takes their memory


def _arrays(batch: TokenBatch | RankedBatch) -> TokenArrays:
    return batch if isinstance(batch, TokenBatch) else (*batch, None)


def _exact_type(matrix: Matrix, dtype: torch.dtype) -> torch.dtype:
    stored = matrix.layout.value_type
    is_large = stored.itemsize > 2 and not stored.is_floating_point
    types = (dtype, matrix.value_type, matrix.real_type(dtype))
    return torch.float64 if is_large or torch.float64 in types else torch.float32


def _check_bin_type(dtype: torch.dtype, bins: int) -> None:
    types = (*OUTPUT_TYPES, torch.int64)
    if dtype not in types:
        kind = ValueError if isinstance(dtype, torch.dtype) else TypeError
        raise kind(f"dtype must be one of {', '.join(map(str, types))}, not {dtype!r}")
    if dtype.is_floating_point and bins - 1 > (exact := 2 / torch.finfo(dtype).eps):
        raise ValueError(
            f"{dtype} holds whole numbers exactly only up to {exact:,.0f}, and bins go up to "
            f"{bins - 1:,}. Ask for a wider type, or for fewer bins."
        )


def _require_weights(matrix: Matrix, rules: TokenRules) -> None:
    """Raise unless every entry is positive and finite. Data is read only if in doubt."""
    form, stored = matrix.form, matrix.layout.value_type
    factors = (vector for name, vector in form.vectors.items() if name not in ("low", "high"))
    if (form.binarize or not stored.is_signed) and all(bool((f >= 0).all()) for f in factors):
        return
    assert rules.ids is not None
    has_id = (rules.ids >= 0).to(matrix.device)
    for block in matrix.blocks():
        y = matrix.values(block, matrix.value_type)
        columns = widen(block.csr.indices, torch.int64)
        bad = (~((y >= 0) & (y < torch.inf)) & has_id[columns]).nonzero()[:1, 0]
        if len(bad):
            row = block.span.start + int(torch.searchsorted(block.csr.indptr, bad, right=True)) - 1
            raise ValueError(
                "select='weighted' draws in proportion to the values, so none may be negative or "
                f"not finite, and row {row} has {float(y[bad]):g} in column {int(columns[bad])}"
            )
