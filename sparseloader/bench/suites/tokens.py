"""Whole shuffled epochs of three models' tokens, against numpy a row at a time.

The baseline is given each row's total and each column's median and id, as the loader is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ...io.load import load
from ...kernels.tokens import TokenBatch
from ...loader.loader import SparseLoader
from ...loader.outputs import Tokens
from ...store.store import CSRStore
from ..contenders import TARGET_SUM, Job, drain, from_loader, require
from ..report import Comparison
from ..timing import race
from ..workloads import Settings

BASELINE = "numpy, a row at a time"
_CLS, _EOS, _FIRST_ID = 1, 2, 3
_HIDE, _BINS = 0.15, 51
_CHECKED_ROWS = 256
#: The baseline's time is scaled up from this many rows, or an epoch would take half a minute.
_BASELINE_ROWS = 16_384

#: From a row's number, columns and counts, and room for `k`: the columns and values selected.
Select = Callable[[int, np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Model:
    view: CSRStore
    tokens: Tokens
    select: Select


def _ids(job: Job) -> np.ndarray:
    return _FIRST_ID + np.random.default_rng(0).permutation(job.matrix.shape[1])


def _geneformer(job: Job, store: CSRStore, rng: np.random.Generator) -> Model:
    inverse_medians = rng.uniform(0.5, 2, store.shape[1]).astype(np.float32)

    def select(row: int, columns: np.ndarray, counts: np.ndarray, k: int) -> Any:
        values = counts * job.factors[row] * inverse_medians.take(columns)
        order = (-values).argsort()[:k]  # the faster sort, though it doesn't keep ties in order
        return columns.take(order), values.take(order)

    tokens = Tokens(2048, _ids(job), start=[_CLS], end=[_EOS], hide=_HIDE)
    return Model(store.normalize_total(TARGET_SUM) * inverse_medians, tokens, select)


def _scgpt(job: Job, store: CSRStore, rng: np.random.Generator) -> Model:
    levels = np.linspace(0, 1, _BINS - 1)

    def select(row: int, columns: np.ndarray, counts: np.ndarray, k: int) -> Any:
        values = np.log1p(counts * job.factors[row])
        edges = np.quantile(values, levels)
        if len(values) > k:
            kept = rng.choice(len(values), k, replace=False, shuffle=False)
            columns, values = columns.take(kept), values.take(kept)
        left, right = edges.searchsorted(values, "left"), edges.searchsorted(values, "right")
        return columns, np.ceil(left + rng.random(len(values)) * (right - left))

    tokens = Tokens(1200, _ids(job), select="random", bins=_BINS, start=[_CLS], hide=_HIDE)
    return Model(store.normalize_total(TARGET_SUM).log1p(), tokens, select)


def _uce(job: Job, store: CSRStore, rng: np.random.Generator) -> Model:
    def select(row: int, columns: np.ndarray, counts: np.ndarray, k: int) -> Any:
        values = np.log1p(counts)
        sums = values.cumsum(dtype=np.float64)
        drawn = sums.searchsorted(rng.random(k) * sums[-1])
        return columns.take(drawn), values.take(drawn)

    tokens = Tokens(1025, _ids(job), select="weighted", start=[_CLS], hide=_HIDE)
    return Model(store.log1p(), tokens, select)


MODELS = {"Geneformer": _geneformer, "scGPT": _scgpt, "UCE": _uce}


def run(settings: Settings) -> Iterator[Comparison]:
    for workload in settings.workloads("atlas"):
        if workload.is_counts:
            matrix = workload.matrix()
            store = load(matrix, device=settings.device)
            for batch_size in settings.batch_sizes_of(workload):
                job = Job(matrix, batch_size, settings.device, settings.dtype)
                for name in MODELS:
                    case = {"workload": workload.name, "tokens": name}
                    yield compare(name, job, store, settings.repeats, case)


def compare(name: str, job: Job, store: CSRStore, repeats: int, case: dict[str, Any]) -> Comparison:
    rng = np.random.default_rng(0)
    model = MODELS[name](job, store, rng)
    loader = SparseLoader(
        model.view, job.batch_size, shuffle=True, dtype=job.dtype, output=model.tokens, world_size=1
    )
    make = partial(_numpy_batch, job, model, _ids(job), rng)
    batches = job.shuffled_rows(0)[: max(1, _BASELINE_ROWS // job.batch_size)]
    batch = next(iter(loader))
    _check(job, model, batch, make(batch["index"].cpu().numpy()))

    def numpy_epoch() -> Iterator[tuple[np.ndarray, Any]]:
        for rows in batches:
            ids, values, mask, hidden = (array.to(job.device) for array in make(rows))
            yield rows, TokenBatch(ids, values.to(job.dtype), mask, hidden)

    runs = {"sparseloader": drain(from_loader(loader)), BASELINE: drain(numpy_epoch)}
    seconds = race(runs, repeats, job.device)
    seconds[BASELINE] *= len(store) / sum(map(len, batches))
    return Comparison(case | {"batch": job.batch_size}, seconds, (BASELINE,), n_rows=len(store))


def _numpy_batch(
    job: Job, model: Model, table: np.ndarray, rng: np.random.Generator, rows: np.ndarray
) -> TokenBatch:
    matrix, tokens = job.matrix, model.tokens
    shape, first, n_end = (len(rows), tokens.length), len(tokens.start), len(tokens.end)
    ids, values, mask, hidden = (np.zeros(shape, t) for t in (np.int64, np.float32, bool, bool))
    ids[:, :first] = tokens.start
    spans = zip(
        rows.tolist(), matrix.indptr[rows].tolist(), matrix.indptr[rows + 1].tolist(), strict=True
    )
    for slot, (row, start, stop) in enumerate(spans):
        columns, chosen = matrix.indices[start:stop], matrix.data[start:stop]
        if stop > start:
            columns, chosen = model.select(row, columns, chosen, tokens.length - first - n_end)
        last = first + len(columns)
        ids[slot, first:last], values[slot, first:last] = table.take(columns), chosen
        if n_end:
            ids[slot, last : last + n_end] = tokens.end
        mask[slot, : last + n_end] = True
        hidden[slot, first:last] = rng.random(len(columns), np.float32) < tokens.hide
    return TokenBatch(*map(torch.from_numpy, (ids, values, mask, hidden)))


def _check(job: Job, model: Model, batch: dict[str, Any], theirs: TokenBatch) -> None:
    """The two draw differently, so they must agree in distribution, and on all that is certain."""
    ours = TokenBatch(*(array.cpu() for array in batch["X"]))
    same = torch.equal(ours.mask, theirs.mask)
    n_tokens = int(ours.mask.sum())
    for made, right in ((ours.hidden, theirs.hidden), (ours.values, theirs.values)):
        made, right = made[ours.mask].double(), right[ours.mask].double()
        error = (
            8 * right.std(correction=0) / n_tokens**0.5 + torch.finfo(job.dtype).eps * right.mean()
        )
        same = same and bool((made.mean() - right.mean()).abs() <= error + 8 / n_tokens)
    table = _ids(job)
    for row, ids in zip(batch["index"].tolist()[:_CHECKED_ROWS], ours.ids.numpy(), strict=False):
        same &= bool(np.isin(ids[ids >= _FIRST_ID], table[job.matrix[row].indices]).all())
    if model.tokens.select == "top":
        tolerance = max(1e-6, torch.finfo(job.dtype).eps)
        same = same and torch.allclose(ours.values.float(), theirs.values, tolerance, 0)
    require(same, "sparseloader made wrong tokens")
