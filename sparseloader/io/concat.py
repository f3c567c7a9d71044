"""`concat`: one store over several, with no copy of their rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..errors import listing
from ..store.corpus import join_matrices
from ..store.stacking import concat_obs
from ..store.store import CSRStore
from ..store.views.steps import Chain
from .columns import ColumnChoice, column_maps
from .joining import stacked_obsm
from .source import Source


def concat(
    stores: Sequence[CSRStore] | Mapping[str, CSRStore], *, join: str | None = None
) -> CSRStore:
    """One store over the rows of several, in order. No row is copied.

    The parts may be plain or packed, on a GPU, in host memory or on disk, and may differ in value
    type and columns. Each stays where it is. ``obs["part"]`` names the part that a row is in.
    If they aren't all on one device, the result's `device` is the CPU, and a loader makes its
    batches on the first GPU that a part uses.

    Parameters
    ----------
    stores
        A mapping from names to stores, or a list, whose parts are named ``"0"``, ``"1"`` and so on.
        Views can be joined if they differ only in the factors of their rows, as those of
        ``normalize_total(1e4).log1p()`` do. Shards can be joined with others of the same rank.
    join
        What to do if the parts' columns differ, as for `load`. ``"inner"`` keeps the names that all
        have, and ``"outer"`` keeps every name, with zeros where a part lacks it. By default only
        their order may differ.

    Returns
    -------
    CSRStore
        `[rows of all parts, joined columns]`.

    Examples
    --------
    >>> lung = sl.load(np.array([[1, 2]]), var=pd.DataFrame(index=["A", "B"]), device="cpu")
    >>> gut = sl.load(np.array([[3, 4]]), var=pd.DataFrame(index=["C", "A"]), device="cpu")
    >>> atlas = sl.concat({"lung": lung, "gut": gut}, join="outer")
    >>> atlas[:]
    tensor([[1., 2., 0.],
            [4., 0., 3.]])
    >>> atlas.obs["part"].tolist()
    ['lung', 'gut']
    """
    if join not in (None, "inner", "outer"):
        raise ValueError(f"join must be 'inner', 'outer' or None, not {join!r}")
    parts = _named(stores)
    sources = [
        Source(f"the part {name!r}", s.shape, lambda: iter(()), None, s._obs, s._var, s._obsm)
        for name, s in parts.items()
    ]
    var, maps = column_maps(sources, ColumnChoice(join))
    matrix = join_matrices({str(name): store._matrix for name, store in parts.items()}, maps)
    obs = concat_obs([store._obs for store in parts.values()], list(parts))
    is_cut = matrix.is_view or any(store._chain.changes_values for store in parts.values())
    return CSRStore(matrix, obs, var.copy(), stacked_obsm(sources, None), Chain(is_cut=is_cut))


def _named(stores: Sequence[CSRStore] | Mapping[str, CSRStore]) -> dict[str, CSRStore]:
    if isinstance(stores, Mapping):
        parts = dict(stores)
    elif isinstance(stores, CSRStore | str | bytes | set | frozenset) or not hasattr(
        stores, "__iter__"
    ):
        raise TypeError(
            f"concat() takes a list of stores or a mapping by name, not {type(stores).__name__}"
        )
    else:
        parts = {str(number): store for number, store in enumerate(stores)}
    if not parts:
        raise ValueError("concat() needs at least one store")
    for name, store in parts.items():
        if not isinstance(store, CSRStore):
            raise TypeError(
                f"concat() takes stores, and the part {name!r} is {type(store).__name__}. "
                "Call load() on it first."
            )
    if None in parts or len({str(name) for name in parts}) < len(parts):
        raise ValueError(f"the parts need names that tell them apart, not {listing(parts)}")
    return parts
