"""`CSRStore`, the public face of a matrix and its annotations. Arguments are checked here."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import NotPlainError, listing, warn
from ..kernels.csr import Csr
from ..kernels.memory import Recycler
from . import exports
from .annotations import RowArrays, Table, take_with_gaps
from .dense import GatheredRows, dense_rows
from .devices import DeviceLike, format_bytes, resolve_device
from .indexing import host_rows, is_labelled_mask, resolve_columns
from .matrix import Matrix
from .names import check_name_columns
from .views import steps
from .views.operators import Operators
from .views.steps import Chain
from .views.thinning import Thin

if TYPE_CHECKING:
    import anndata
    import scipy.sparse


class CSRStore(Operators):
    """A sparse matrix on one device, with its annotations. `sparseloader.load` makes one.

    Its values never change. A transform returns a lazy view: another `CSRStore` that shares
    these arrays and annotations, and is worked out inside the kernels that read it.

    Examples
    --------
    >>> store = sl.load(np.array([[1, 0, 3], [0, 2, 0]]), device="cpu")
    >>> store[[1, 0]]
    tensor([[0., 2., 0.],
            [1., 0., 3.]])
    >>> store.normalize_total(1)[0]
    tensor([0.2500, 0.0000, 0.7500])
    """

    def __init__(
        self,
        matrix: Matrix,
        obs: Table,
        var: Table,
        obsm: Mapping[str, np.ndarray] | None = None,
        chain: Chain | None = None,
    ) -> None:
        if not isinstance(matrix, Matrix):
            raise TypeError("a CSRStore is made by sparseloader.load(source)")
        self._matrix, self._obs, self._var = matrix, obs, var
        self._obsm, self._chain = dict(obsm or {}), chain or Chain()
        self._memory = Recycler(matrix.device)

    def _with(self, matrix: Matrix, **changes: Any) -> Self:
        parts = {"obs": self._obs, "var": self._var, "obsm": self._obsm, "chain": self._chain}
        changed: dict[str, Any] = parts | changes
        return type(self)(matrix, **changed)

    def _then(self, step: steps.Step, result: Matrix | None = None) -> Self:
        obs, var = self._obs, self._var
        if isinstance(step, steps.SelectColumns):  # a new store, whose tables are its own
            obs, var = obs.copy(), Table("var", take_with_gaps(self.var, step.columns, step.names))
        chain = self._chain.then(self.var.index, step)
        return self._with(result or step(self._matrix), obs=obs, var=var, chain=chain)

    # What it is

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return self._matrix.shape

    def __len__(self) -> int:
        return self._matrix.layout.n_rows

    @property
    def nnz(self) -> int:
        """How many entries it has. A view that leaves some out reads its rows once to count."""
        return self._matrix.nnz

    @property
    def nbytes(self) -> int:
        """The bytes of the stored values and all their index structures."""
        return self._matrix.layout.nbytes

    @property
    def device(self) -> torch.device:
        """Where the rows are kept."""
        return self._matrix.device

    @property
    def backend(self) -> str:
        """Which kernels read it: ``"cuda"``, ``"cpu"`` or ``"portable"``."""
        return self._matrix.backend.NAME

    @property
    def obs(self) -> pd.DataFrame:
        """Annotations of the rows."""
        return self._obs.frame

    @obs.setter
    def obs(self, frame: pd.DataFrame) -> None:
        self._obs = self._obs.replaced_by(frame, self.shape[0])

    @property
    def var(self) -> pd.DataFrame:
        """Annotations of the columns, indexed by their names."""
        return self._var.frame

    @var.setter
    def var(self, frame: pd.DataFrame) -> None:
        self._var = self._var.replaced_by(frame, self.shape[1])

    @property
    def obsm(self) -> Mapping[str, np.ndarray]:
        """Per-row arrays, by name."""
        return MappingProxyType(RowArrays(self._obsm))

    @property
    def row_ids(self) -> np.ndarray:
        """The rows' numbers in the whole matrix, of which a shard holds only some."""
        shard = self._matrix.shard
        return np.arange(len(self)) if shard is None else shard.row_ids.copy()

    @property
    def indptr(self) -> Tensor:
        """int64 `[rows + 1]`: where each row's entries start. Kernels trust it, so don't write."""
        return self._plain("indptr").indptr

    @property
    def indices(self) -> Tensor:
        """`[nnz]` column numbers: uint16 up to 65,536 columns, else int32. Don't write to it."""
        return self._plain("indices").indices

    @property
    def data(self) -> Tensor:
        """`[nnz]` values, in the narrowest type that holds them exactly. Don't write to it."""
        return self._plain("data").data

    def _plain(self, name: str) -> Csr:
        csr = self._matrix.layout.csr
        if csr is None or not self._matrix.form.is_identity:
            raise NotPlainError(
                f"`{name}` exists only on a plain, untransformed store: call materialize() for one"
            )
        return csr

    def __repr__(self) -> str:
        layout, (n_rows, n_columns) = self._matrix.layout, self.shape
        parts, is_packed = self._matrix.parts, all(leaf.is_packed for leaf in layout.leaves)
        kept = f"{len(parts):,} parts, " * (len(parts) > 1)
        kept += "packed, " * is_packed + "read from disk, " * layout.on_disk
        nnz = f"{'' if layout.exact_lengths else 'up to '}{layout.nnz:,}"
        devices = " and ".join(sorted({str(leaf.device) for leaf in layout.leaves}))
        lines = [
            f"CSRStore {n_rows:,} x {n_columns:,}, {nnz} non-zeros of "
            f"{str(layout.value_type).removeprefix('torch.')}, "
            f"{kept}{format_bytes(self.nbytes)} on {devices} ({self.backend} back end)"
        ]
        if self._matrix.is_view:
            names = [type(step).__name__ for _, step in self._chain.links]
            lines.append(f"view: {' > '.join(names) or 'that of its parts'}")
        tables = {"obs": self._obs.names, "var": self._var.names, "obsm": list(self._obsm)}
        lines += [f"{kind}: {listing(names)}" for kind, names in tables.items() if names]
        return "\n  ".join(lines)

    # Dense rows

    def gather(
        self,
        rows: Any,
        *,
        dtype: torch.dtype = torch.float32,
        out: Tensor | None = None,
        check: bool = True,
    ) -> Tensor:
        """Rows as a dense tensor on the store's device. ``store[rows]`` is short for this.

        Parameters
        ----------
        rows
            An int, slice, list, array, tensor or boolean mask, with numpy's meaning.
        dtype
            float32, float16, bfloat16, float64, or int32 for integer data. It is an error if
            any value of the store is too large for it.
        out
            A contiguous tensor of the result's shape and `dtype` to write into.
        check
            Raise `IndexError` for a row out of range. For rows given on the GPU that costs one
            wait; without the check such a row comes back as zeros.

        Returns
        -------
        Tensor
            `[len(rows), columns]`, or `[columns]` for an int.
        """
        if is_labelled_mask(rows):
            rows = self._rows(rows, "rows")
        return dense_rows(self._matrix, rows, dtype, out, check, self._memory)

    def __getitem__(self, rows: Any) -> Tensor:
        return self.gather(rows)

    def __getitems__(self, rows: Sequence[int]) -> list[Tensor]:
        return GatheredRows(self.gather(list(rows)))

    # New stores

    def take(self, rows: Any) -> Self:
        """A new store of these rows, given as for `gather`, with their annotations."""
        numbers = self._rows(rows, "rows")
        obsm = {name: array[numbers] for name, array in self._obsm.items()}
        obs, var = self._obs.take(numbers), self._var.copy()
        return self._with(self._matrix.take(numbers), obs=obs, var=var, obsm=obsm)

    def select_columns(
        self, columns: Any, *, missing: str = "error", by: str | None = None, copy: bool = True
    ) -> Self:
        """A new store of these columns, in this order. Earlier steps keep their meaning.

        Parameters
        ----------
        columns
            Names from ``var.index``, column numbers or a boolean mask.
        missing
            ``"error"``, or ``"zero"`` to give each absent name a column of zeros.
        by
            ``"name"`` or ``"number"``, to say what integers mean where the names are integers too.
            By default they are numbers.
        copy
            If False, the result is a view: nothing is copied, a packed store stays packed and one
            on disk stays there, and the kernels map the columns as they read.
        """
        self._matrix.require_columns(32, "A selection out")
        if (
            by is None
            and self._chain.began_unnamed
            and isinstance(columns, list | tuple | np.ndarray)
        ):
            # Its integer names are only what is left of the first column numbers.
            by = "number" if np.asarray(columns).dtype.kind in "iu" else None
        numbers, names = resolve_columns(columns, self.var.index, missing, by)
        return self._then(steps.SelectColumns(numbers, names, missing, bool(copy)))

    def to(self, device: DeviceLike) -> Self:
        """The store on `device`; itself if it is already there."""
        matrix = self._matrix.to(resolve_device(device))
        return self if matrix is self._matrix else self._with(matrix)

    def materialize(self) -> Self:
        """A plain store of this view's values: float32, or float64 if the data is."""
        is_cut = self._chain.is_cut or self._matrix.is_view
        return self._with(self._matrix.materialize(), chain=Chain(is_cut=is_cut))

    # Lazy views

    def thin(self, rate: Any, *, seed: int = 0, rest: bool = False) -> Self:
        """A view of raw counts in which each `x` becomes a draw from Binomial(`x`, `rate`).

        A loader draws anew in each epoch, and anything else sees epoch 0. This must be the first
        step. A `normalize_total` after it uses each epoch's own totals.

        Parameters
        ----------
        rate
            The share that is kept, from 0 to 1: a number, one for each row, or a tuple
            ``(low, high)`` from which each row's is drawn uniformly in each epoch.
        seed
            With the epoch, the row and the column, it decides the draw. A loader's seed doesn't.
        rest
            Give what the same draw takes away, so that the two views add up to the counts.

        Examples
        --------
        >>> store = sl.load(np.array([[10, 0, 3], [0, 200, 1]]), device="cpu")
        >>> store.thin(0.5)[:] + store.thin(0.5, rest=True)[:]
        tensor([[ 10.,   0.,   3.],
                [  0., 200.,   1.]])
        """
        return self._then(*Thin.of(self._matrix, self._obs, rate, seed, rest))

    def normalize_total(self, target_sum: float | None = None, *, fit_rows: Any = None) -> Self:
        """A view in which every row sums to `target_sum`. Rows that sum to zero stay as they are.

        Parameters
        ----------
        target_sum
            By default, the median of the positive totals of `fit_rows`.
        fit_rows
            The rows that statistics are fitted on; by default all.
        """
        target_sum = _positive("target_sum", target_sum)
        return self._then(
            *steps.NormalizeTotal.fit(self._matrix, target_sum, self._fit_rows(fit_rows))
        )

    def log1p(self) -> Self:
        """A view of ``log(1 + x)``."""
        return self._then(steps.Log1p())

    def binarize(self) -> Self:
        """A view with 1 in place of every value that is not zero."""
        return self._then(steps.Binarize())

    def tfidf(self, *, fit_rows: Any = None) -> Self:
        """A view weighted as by scikit-learn's default `TfidfTransformer`, fitted on `fit_rows`."""
        return self._then(steps.TfIdf.fit(self._matrix, self._fit_rows(fit_rows)))

    def scale(
        self, zero_center: bool = True, max_value: float | None = None, *, fit_rows: Any = None
    ) -> Self:
        """A view whose columns have variance 1 over `fit_rows`. Constant ones aren't divided.

        Parameters
        ----------
        zero_center
            Subtract each column's mean. The store stays sparse; its batches don't.
        max_value
            Clip at this value and, if centred, at its negative.
        fit_rows
            The rows that statistics are fitted on; by default all.
        """
        if not isinstance(zero_center, bool | np.bool_):
            raise TypeError(
                f"zero_center must be True or False, not {zero_center!r}. To clip, pass max_value=."
            )
        max_value = _positive("max_value", None if max_value == math.inf else max_value)
        return self._then(
            steps.Scale.fit(self._matrix, zero_center, max_value, self._fit_rows(fit_rows))
        )

    def apply_to(self, other: CSRStore) -> CSRStore:
        """Repeat this view's steps on `other`, with the statistics that were fitted here.

        Columns are matched by name, and those that this view never had are dropped first.
        """
        if not isinstance(other, CSRStore):
            raise TypeError(f"apply_to() takes a store from load(), not {type(other).__name__}")
        if not self._chain.links:
            warn(
                "this store has no step to apply, so the other one keeps its values. A store "
                "that was materialised or saved has none: call apply_to() on the view that it "
                "was made from. Just to match columns, use select_columns(store.var.index)."
            )
        elif self._chain.is_cut and not other._chain.is_cut:
            warn(
                "only the steps after materialize() are applied. For the earlier ones, first call "
                "apply_to() on the view that was materialised, and materialize() its result."
            )
        for step in self._chain.plan_for(other.var.index, self.var.index):
            other = other._then(step)
        check_name_columns(self.var, other.var, "the two stores' columns", "var")
        return other

    def _rows(self, rows: Any, argument: str) -> np.ndarray:
        if is_labelled_mask(rows):
            self._obs.check_order(rows, f"the mask `{argument}`")
        return host_rows(rows, len(self))

    def _fit_rows(self, fit_rows: Any) -> np.ndarray | None:
        if fit_rows is None:
            return None
        rows = self._rows(fit_rows, "fit_rows")
        if not len(rows) and self._matrix.shard is None:  # other shards may have some
            raise ValueError("fit_rows is empty, so there is nothing to fit statistics on")
        return rows

    # Leaving

    def to_scipy(self) -> scipy.sparse.csr_matrix:
        """A copy on the host, in float32 or the next type that holds the values exactly."""
        return exports.to_scipy(self._matrix)

    def to_torch(self) -> Tensor:
        """A copy as a torch CSR tensor on the store's device, typed as by `to_scipy`."""
        return exports.to_torch(self._matrix)

    def to_cupy(self) -> Any:
        """A copy of a GPU store as a `cupyx.scipy.sparse.csr_matrix`, typed as by `to_scipy`."""
        return exports.to_cupy(self._matrix)

    def to_anndata(self) -> anndata.AnnData:
        """A copy as an AnnData, with `obs`, `var` and `obsm`."""
        import anndata

        obs, var = (
            frame.set_axis(frame.index.astype(str)).copy() for frame in (self.obs, self.var)
        )
        obsm = {name: np.array(array) for name, array in self._obsm.items()}
        return anndata.AnnData(self.to_scipy(), obs=obs, var=var, obsm=obsm)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a store folder that `load` opens. A view is saved as its values."""
        from ..io.convert import convert

        convert(self, path, overwrite=overwrite)


def _positive(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, Tensor | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number or None, not {type(value).__name__}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return float(value)
