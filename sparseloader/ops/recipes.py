"""`Recipe`: a view's fitted steps without its data, to be saved beside a model."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import fields as fields_of
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import FormatError, naming
from ..kernels.thinning import CERTAIN
from ..store.store import CSRStore
from ..store.views import steps
from ..store.views.chain import inputs_of, repeat
from ..store.views.functions import FUNCTIONS, Function, Map
from ..store.views.steps import Chain, SelectColumns, Step
from ..store.views.thinning import Thin
from ..store.views.transforms import require_store
from ..store.views.weighting import NORMS, Normalize, TfIdf, Threshold
from . import states
from .states import Fields
from .statistics import matrix_of


class Recipe:
    """The steps of a view, with what they fitted and the names of their columns, but no rows.

    Parameters
    ----------
    view
        The result of any chain of steps, unless it has `map` or a vector with a value for each row.

    Examples
    --------
    >>> import pandas as pd
    >>> genes = pd.DataFrame(index=["A", "B"])
    >>> train = sl.load(np.array([[1, 3], [6, 2]]), var=genes, device="cpu")
    >>> state = sl.ops.Recipe(train.normalize_total()).state_dict()
    >>> query = sl.load(np.array([[2, 1]]), var=pd.DataFrame(index=["B", "A"]), device="cpu")
    >>> sl.ops.Recipe.from_state_dict(state).apply_to(query)[0]
    tensor([2., 4.])
    """

    def __init__(self, view: CSRStore) -> None:
        matrix, chain = matrix_of(view, "Recipe"), view._chain
        if matrix.is_view and not chain.links:
            raise ValueError(
                "this store's steps were taken before it was joined or loaded again, and aren't "
                "known. Make the recipe from the view that they gave."
            )
        self._read(_state_of(chain, view.var))

    def _read(self, state: Any) -> None:
        fields, links = Fields.of(state, "Recipe"), []
        columns = fields.names("columns")
        for number, given in enumerate(fields.get("steps", list), 1):
            own = Fields(given, f"step {number}")
            if "columns" in given:
                columns = own.names("columns", len(columns))
            step = _STEPS[own.choice("step", _STEPS)][1](own, len(columns))
            links.append((columns, step))
            columns = step.names if isinstance(step, SelectColumns) else columns
        self._chain = Chain(tuple(links), fields.get("is_cut", bool))
        self._var = fields.var("var", len(columns))

    @property
    def columns(self) -> pd.Index:
        """The names of the columns that the steps read."""
        return inputs_of(self._chain, self._var.index)[-1]

    @property
    def result_columns(self) -> pd.Index:
        """The names of the result's columns."""
        return self._var.index

    def __repr__(self) -> str:
        names = " > ".join(_NAMES[type(step)] for _, step in self._chain.links) or "no steps"
        return f"Recipe from {len(self.columns):,} columns to {len(self._var):,}: {names}"

    def apply_to(self, other: CSRStore, *, missing: str | None = None) -> CSRStore:
        """Repeat the steps on `other`, on its device. See `CSRStore.apply_to` for `missing`."""
        require_store(other)
        return repeat(self._chain, self._var, other, missing)

    def state_dict(self) -> dict[str, Any]:
        """Plain values and CPU tensors, which ``torch.load(weights_only=True)`` takes."""
        return _state_of(self._chain, self._var)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Recipe:
        """The inverse of `state_dict`. A damaged or newer state is a `FormatError`."""
        recipe = cls.__new__(cls)
        recipe._read(state)
        return recipe

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one small file, without pickle, that `Recipe.load` reads."""
        states.write(self.state_dict(), path, overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Recipe:
        """Read what `save` wrote. A damaged or newer file is a `FormatError`."""
        with naming(path):
            return cls.from_state_dict(states.read(path))


def _state_of(chain: Chain, var: pd.DataFrame) -> dict[str, Any]:
    first = known = chain.links[0][0] if chain.links else var.index
    saved = []
    for columns, step in chain.links:
        saved.append(_saved(step))
        if not columns.equals(known):  # the user renamed them between two steps
            saved[-1]["columns"] = states.of_names(columns)
        known = step.names if isinstance(step, SelectColumns) else columns
    content = {"columns": states.of_names(first), "steps": saved, "var": states.of_var(var)}
    return states.header("Recipe") | content | {"is_cut": chain.is_cut}


def _saved(step: Any) -> dict[str, Any]:
    if type(step) not in _NAMES or (isinstance(step, Thin) and step.limits is None):
        cause = "the function of map()" if isinstance(step, Map) else "a value for each row"
        raise ValueError(
            f"a recipe can't hold {cause}. Make one of the steps before that one, and after "
            "materialize() another of the later steps, and take that step yourself between the two."
        )
    values = {field.name: getattr(step, field.name) for field in fields_of(step)}
    if isinstance(step, SelectColumns):
        values["numbers"] = torch.from_numpy(values.pop("columns").astype(np.int64))
    return {"step": _NAMES[type(step)]} | {name: _plain(value) for name, value in values.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return states.on_host(value)
    if isinstance(value, pd.Index):
        return states.of_names(value)
    if isinstance(value, tuple | dict):
        return list(value) if isinstance(value, tuple) else dict(value)
    return value


def _select_columns(fields: Fields, width: int) -> Step:
    names = fields.names("names")
    numbers = fields.tensor("numbers", len(names), types=(torch.int64,)).numpy()
    if ((numbers < -1) | (numbers >= width)).any():
        raise fields.damaged("numbers", f"from -1 to {width - 1}")
    missing = fields.choice("missing", ("error", "zero"))
    return SelectColumns(numbers, names, missing, fields.get("copy", bool))


def _scale(fields: Fields, width: int) -> Step:
    mean = None if fields.is_none("mean") else fields.tensor("mean", width)
    deviation = fields.tensor("deviation", width)
    if not bool((deviation > 0).all()):
        raise fields.damaged("deviation", "positive")
    max_value = None if fields.is_none("max_value") else fields.number("max_value")
    return steps.Scale(mean, deviation, max_value)


def _tfidf(fields: Fields, width: int) -> Step:
    idf = None if fields.is_none("idf") else fields.tensor("idf", width)
    return TfIdf(idf, fields.choice("norm", (*NORMS, None)), fields.get("sublinear_tf", bool))


def _thin(fields: Fields, width: int) -> Step:
    limits = fields.get("limits", list)
    if [type(limit) for limit in limits] != [int, int] or not 0 <= limits[0] <= limits[
        1
    ] <= CERTAIN:
        raise fields.damaged("limits", f"two rising whole numbers from 0 to {CERTAIN}")
    return Thin(tuple(limits), fields.whole("seed"), fields.get("rest", bool))


def _function(fields: Fields, width: int) -> Step:
    args, kwargs = tuple(fields.get("args", list)), dict(fields.get("kwargs", dict))
    if not all(isinstance(value, int | float | str | None) for value in (*args, *kwargs.values())):
        raise fields.damaged("args", "numbers")
    step = Function(fields.choice("name", FUNCTIONS), args, kwargs)
    try:
        step.of(torch.zeros(1, dtype=torch.float64, device="cpu"))
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise FormatError(f"it is damaged: {step.name} doesn't take these arguments") from error
    return step


#: Each step's name in a state, its class, and how to read it given the number of columns before it.
#: It is written as the fields of its class, so renaming one of those changes the format.
_STEPS: dict[str, tuple[type, Callable[[Fields, int], Step]]] = {
    "select_columns": (SelectColumns, _select_columns),
    "thin": (Thin, _thin),
    "normalize_total": (
        steps.NormalizeTotal,
        lambda fields, _: steps.NormalizeTotal(fields.number("target_sum")),
    ),
    "normalize": (Normalize, lambda fields, _: Normalize(fields.choice("norm", NORMS))),
    "log1p": (steps.Log1p, lambda *_: steps.Log1p()),
    "binarize": (steps.Binarize, lambda *_: steps.Binarize()),
    "threshold": (Threshold, lambda fields, _: Threshold(fields.number("threshold", True))),
    "tfidf": (TfIdf, _tfidf),
    "scale": (steps.Scale, _scale),
    "multiply": (
        steps.MultiplyColumns,
        lambda fields, width: steps.MultiplyColumns(fields.tensor("factor", width)),
    ),
    "add": (steps.Add, lambda fields, width: steps.Add(fields.tensor("shift", width))),
    "function": (Function, _function),
}
_NAMES = {kind: name for name, (kind, _) in _STEPS.items()}
