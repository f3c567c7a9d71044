"""Check the recipes of docs/models.md against the models' own code, on real cells.

    python scripts/compare_tokens.py cells.h5ad [--time]

What is deterministic must be equal, and what is random must pass two-sample tests. Each model is
checked at its own length, and at one that cuts half of the cells. It needs the `test-base` extra.
The originals pin other versions of torch and much else, so pip installs them without their
dependencies into the folder `--originals`, and only their tokenizers are imported.
"""

import argparse
import re
import sys
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
import original_tokenizers as originals
import pandas as pd
import torch
from original_tokenizers import CLS, EOS, MASKED, PAD, Cells, Epoch
from scipy import stats
from torch.nn.functional import pad

import sparseloader as sl

MANUAL = Path(__file__).parents[1] / "docs" / "models.md"
#: A run makes about 30 tests, so about one correct run in 300 fails one by chance.
LEAST_P = 1e-4

Arrays = dict[str, np.ndarray]
#: What was checked, whether it held, and the figure behind that.
Check = tuple[str, bool, str]


def recipe(model: str, cells: Cells, length: int | None = None) -> SimpleNamespace:
    """The names that the manual's code for `model` defines, run on these cells."""
    section = MANUAL.read_text().partition(f"\n## {model}\n")[2]
    code = section.partition("```python\n")[2].partition("```")[0]
    if length is not None:
        code = re.sub(r"Tokens\(\d+", f"Tokens({length}", code)
    store = sl.load(cells.counts, var=pd.DataFrame(index=cells.genes), device="cpu")
    names = {"sl": sl, "torch": torch, "store": store, "vocabulary": cells.vocabulary}
    names |= {"pad": PAD, "masked": MASKED, "cls": CLS, "eos": EOS}
    exec(code, names)
    return SimpleNamespace(**names)


def original(model: str, cells: Cells, ours: SimpleNamespace, folder: Path) -> Epoch:
    length = ours.tokens.length
    if model == "Geneformer":
        tokens = originals.geneformer_tokens(cells, length, np.asarray(ours.medians), folder)
        return originals.geneformer_masking(cells, tokens)
    if model == "UCE":
        return originals.uce(cells, length, ours.chromosome.numpy(), ours.position.numpy(), folder)
    if model == "scFoundation":
        return originals.scfoundation(cells)
    return getattr(originals, model.lower().replace("-", "_"))(cells, length)


def joined(batches: Iterable[dict[str, Any]], length: int, padding: dict[str, int]) -> Arrays:
    """An epoch's batches end to end, each padded to `length`."""
    batches = list(batches)
    return {
        key: torch.cat(
            [
                pad(b[key], (0, max(0, length - b[key].shape[1])), value=padding.get(key, 0))
                for b in batches
            ]
        ).numpy()
        for key in batches[0]
    }


def equal(what: str, ours: Any, theirs: Any, tolerance: float = 0) -> Check:
    same = np.isclose(np.asarray(ours, float), np.asarray(theirs, float), rtol=tolerance, atol=0)
    return what, bool(same.all()), f"{same.sum():,} of {same.size:,}"


def same_distribution(what: str, ours: np.ndarray, theirs: np.ndarray) -> Check:
    """Of numbers: a Kolmogorov-Smirnov test."""
    p = stats.ks_2samp(ours, theirs).pvalue
    return what, p > LEAST_P, f"p = {p:.2g}, of {len(ours):,}"


def same_shares(what: str, ours: np.ndarray, theirs: np.ndarray) -> Check:
    """Of small whole numbers: a chi-squared test, with the rare ones pooled."""
    size = max(ours.max(), theirs.max()) + 1
    table = np.array([np.bincount(side.astype(int), minlength=size) for side in (ours, theirs)])
    rare = table.sum(0) < 20
    table = np.c_[table[:, ~rare], table[:, rare].sum(1)]
    p = stats.chi2_contingency(table[:, table.any(0)]).pvalue
    return what, p > LEAST_P, f"p = {p:.2g}, of {len(ours):,}"


def by_id(cells: Cells) -> np.ndarray:
    """The counts as `[cells, token ids]`."""
    counts, ids = cells.known()
    table = np.zeros((counts.shape[0], 4 + len(cells.vocabulary)), np.float32)
    table[:, ids] = counts.toarray()
    return table


def hiding(ours: np.ndarray, theirs: np.ndarray, genes: np.ndarray) -> Iterator[Check]:
    yield equal("only genes are hidden", ours & ~genes, theirs & ~genes)
    yield same_shares("the share hidden", ours[genes], theirs[genes])
    shares = [hidden.sum(1) / genes.sum(1) for hidden in (ours, theirs)]
    yield same_distribution("each cell's share hidden", *shares)


def geneformer(cells: Cells, made: Any, ours: Arrays, theirs: Arrays) -> Iterator[Check]:
    sides = ours, theirs
    hidden = [side["labels"] != -100 for side in sides]
    ids = [np.where(h, s["labels"], s["input_ids"]) for h, s in zip(hidden, sides, strict=True)]
    scores, known = by_id(cells).astype(float), cells.ids >= 0
    scores[:, cells.ids[known]] /= np.asarray(made.medians, float)[known]
    yield equal("special tokens and padding", *(np.minimum(side, 4) for side in ids))
    yield equal("attention mask", ours["attention_mask"], theirs["attention_mask"])
    yield equal("no gene twice", *((np.diff(np.sort(side)) != 0).sum(1) for side in ids))
    ranked = [np.take_along_axis(scores, side, 1) for side in ids]
    what, holds, figure = equal("each place has that gene, or one tied with it", *ranked, 1e-6)
    yield what, holds, f"{figure}; {np.mean((ids[0] == ids[1])[ids[0] > EOS]):.1%} that gene"
    yield from hiding(*hidden, ids[0] > EOS)
    shown = [
        (2 * (side["input_ids"] == MASKED) + (side["input_ids"] == side["labels"]))[where]
        for side, where in zip(sides, hidden, strict=True)
    ]
    yield same_shares("masked, kept or replaced", *shown)


def subsets(cells: Cells, ours: np.ndarray, theirs: np.ndarray) -> Iterator[Check]:
    counts, ids = cells.known()
    lengths = np.diff(counts.indptr)
    is_cut = lengths > ours.shape[1] - 1
    yield equal("special tokens and padding", np.minimum(ours, 4), np.minimum(theirs, 4))
    if not is_cut.all():
        yield equal("the genes of the cells that fit, in order", ours[~is_cut], theirs[~is_cut])
    if is_cut.any():
        place = np.full((len(ours), ids.max() + 1), -1, np.int32)  # of each gene within its row
        rows = np.repeat(np.arange(len(ours)), lengths)
        place[rows, ids[counts.indices]] = np.arange(counts.nnz) - counts.indptr[rows]
        kept = [
            np.sort(np.take_along_axis(place, side[:, 1:], 1)[is_cut]) for side in (ours, theirs)
        ]
        gaps = [np.diff(side, prepend=-1).ravel() for side in kept]
        yield equal("a subset has the cell's own genes, once each", gaps[0] > 0, gaps[1] > 0)
        yield same_distribution(
            "where in the row they are", *((k / lengths[is_cut, None]).ravel() for k in kept)
        )
        yield same_shares("the gaps between them", *(np.maximum(gap, 0) for gap in gaps))


def per_gene(ids: np.ndarray, values: np.ndarray, width: int) -> np.ndarray:
    """`values` as `[cells, token ids]`, with 0 for the genes that weren't taken."""
    table = np.zeros((len(ids), width), np.float32)
    np.put_along_axis(table, ids, np.where(ids > EOS, values, 0), 1)
    return table


def scgpt(cells: Cells, made: Any, ours: Arrays, theirs: Arrays) -> Iterator[Check]:
    yield from subsets(cells, ours["gene"], theirs["gene"])
    genes, width = ours["gene"] > EOS, 4 + len(cells.vocabulary)
    yield equal("values of cls and padding", ours["expr"][~genes], theirs["expr"][~genes])
    bounds = []
    for rule in ("left", "right"):
        longest = int(np.diff(cells.counts.indptr).max())
        tokens = sl.Tokens(longest, cells.vocabulary, select="first", bins=51, bin_rule=rule)
        whole = next(iter(sl.SparseLoader(made.store, len(made.store), output=tokens)))["X"]
        bounds.append(per_gene(whole.ids.numpy(), whole.values.numpy(), width))
    spreads, inside = [], []
    for side in (ours, theirs):
        left, high = (np.take_along_axis(bound, side["gene"], 1)[genes] for bound in bounds)
        low, bins = np.minimum(left, high), side["expr"][genes]
        inside.append((low <= bins) & (bins <= high))
        spreads.append((bins - low + torch.rand(len(bins)).numpy()) / (high - low + 1))
    # numpy's quantiles are rounded, and ours are exact.
    figure = f"{inside[1].sum():,} of {len(inside[1]):,}"
    yield "bins within our rules' range", inside[0].all() and inside[1].mean() > 0.999, figure
    yield same_distribution("where in that range", *spreads)
    yield same_shares("the bins", *(side["expr"][genes].astype(int) for side in (ours, theirs)))
    yield from hiding(ours["masked_expr"] == -1, theirs["masked_expr"] == -1, genes)


def tahoe_x1(cells: Cells, made: Any, ours: Arrays, theirs: Arrays) -> Iterator[Check]:
    yield from subsets(cells, ours["gene"], theirs["gene"])
    genes, counts = ours["gene"] > EOS, by_id(cells)
    sides = ours, theirs
    yield equal("values of cls and padding", *(side["expr_target"][~genes] for side in sides))
    bins = [per_gene(side["gene"], side["expr_target"], counts.shape[1]) for side in sides]
    both = (bins[0] > 0) & (bins[1] > 0)
    rows, ids = np.nonzero(both & (bins[0] != bins[1]))
    # An edge lies exactly on the first of some equal counts if 49 * below / (n - 1) is whole.
    below = np.array(
        [
            np.sum((counts[r] > 0) & (counts[r] < counts[r, i]))
            for r, i in zip(rows, ids, strict=True)
        ]
    )
    on_edge = below * 49 % ((counts > 0).sum(1)[rows] - 1) == 0
    holds = bool(np.all(on_edge & (bins[1][rows, ids] - bins[0][rows, ids] == 1)))
    figure = f"{both.sum() - len(rows):,} of {both.sum():,} equal"
    yield "bins, but for rounding where an edge lies on a count", holds, figure
    yield equal("-1 where hidden", *(side["gen_mask"] == (side["expr"] == -1) for side in sides))
    yield equal("only genes are hidden", *(side["gen_mask"] & ~genes for side in sides))
    p = stats.binomtest(int(ours["gen_mask"].sum()), int(genes.sum()), 0.5).pvalue
    off = np.abs(theirs["gen_mask"].sum(1) - genes.sum(1) / 2).max()
    figure = f"ours p = {p:.2g}; theirs within {off:g} of half in each cell"
    yield "half are hidden", p > LEAST_P and off <= 2, figure


def uce(cells: Cells, made: Any, ours: Arrays, theirs: Arrays) -> Iterator[Check]:
    sentences, counts = [ours["sentence"], theirs["sentence"]], by_id(cells)
    draws = [s[(s > EOS) & (s < made.n_tokens)].reshape(len(s), -1) for s in sentences]
    drawn = [np.take_along_axis(counts, side, 1) for side in draws]
    yield equal("draws are the cell's own genes", drawn[0] > 0, drawn[1] > 0)
    yield same_shares("how often each gene is drawn", *(side.ravel() for side in draws))
    yield same_shares("the counts of those drawn", *(side.ravel().astype(int) for side in drawn))
    distinct = [(np.diff(np.sort(side)) != 0).sum(1) for side in draws]
    p = stats.wilcoxon(*distinct).pvalue
    yield "each cell's number of distinct genes", p > LEAST_P, f"p = {p:.2g}, of {len(counts):,}"
    yield same_shares("the first chromosome", *(s[:, 1] - made.n_tokens for s in sentences))

    shuffled = np.random.default_rng(0).permuted(draws[1], axis=1)
    again = made.collate({"X": SimpleNamespace(ids=torch.from_numpy(shuffled))})
    yield equal("the mask, given their draws", again["mask"], theirs["mask"])
    ordered = []
    for sentence in (again["sentence"].numpy(), sentences[1]):
        latest = np.where(sentence >= made.n_tokens, np.arange(sentence.shape[1]), 0)
        chromosome = np.take_along_axis(sentence, np.maximum.accumulate(latest, 1), 1)
        order = np.where(sentence == PAD, 1 << 40, chromosome).argsort(1, kind="stable")
        ordered.append(np.take_along_axis(sentence, order, 1))
    yield equal("the sentence, given their draws, chromosome by chromosome", *ordered)


def tensors(cells: Cells, made: Any, ours: Arrays, theirs: Arrays) -> Iterator[Check]:
    for key in ours:
        yield equal(key, ours[key], theirs[key], 1e-6 if key == "x" else 0)


CHECKS = {
    "Geneformer": geneformer,
    "scGPT": scgpt,
    "Tahoe-x1": tahoe_x1,
    "UCE": uce,
    "TranscriptFormer": tensors,
    "scFoundation": tensors,
}


def read_cells(file: str, most: int) -> Cells:
    """Evenly spaced cells. The vocabulary has nine in ten of the genes, and ten others."""
    store, rng = sl.load(file, device="cpu"), np.random.default_rng(0)
    rows = np.unique(np.linspace(0, len(store) - 1, most).astype(int))
    counts = store.take(rows).to_scipy().astype(np.float32)
    if (counts.data < 0).any() or (counts.data % 1).any():
        sys.exit(f"{file} doesn't hold raw counts")
    genes = [f"G{column}" for column in range(counts.shape[1])]
    known = [*rng.permutation(genes)[: len(genes) * 9 // 10], *(f"ABSENT{i}" for i in range(10))]
    cells = Cells(counts, genes, {str(gene): 4 + i for i, gene in enumerate(known)})
    cells.counts = counts[np.diff(cells.known()[0].indptr) > 1]  # some originals fail on the rest
    return cells


def print_times(name: str, n_cells: int, contenders: list[Epoch], repeats: int) -> None:
    """The contenders take turns, after an epoch each to warm up. Each one's best is kept."""
    seconds = np.zeros((repeats + 1, len(contenders), 2))
    for repeat, side in np.ndindex(seconds.shape[:2]):
        start = np.array([time.perf_counter(), time.process_time()])
        for _ in contenders[side]():
            pass
        seconds[repeat, side] = [time.perf_counter(), time.process_time()] - start
    wall, cpu = seconds[1:].min(0).T / n_cells * 1e6
    figures = [f"{one:.1f} ({busy:.1f})" for one, busy in zip(wall, cpu, strict=True)]
    print(f"| {name} | {' | '.join(figures)} | {wall[0] / wall[1]:.1f} |", flush=True)


def time_all(models: list[str], cells: Cells, folder: Path, repeats: int) -> None:
    print("\nMicroseconds a cell on the clock (and of CPU time). Originals use one process.")
    print("| model | original | recipe | its loader alone | original / recipe |")
    print("|---|---|---|---|---|")
    for model in models:
        made = recipe(model, cells)
        theirs = {model: original(model, cells, made, folder)}
        if model == "Geneformer":  # which tokenizes once, and only masks in each epoch
            medians = np.asarray(made.medians)
            tokens = originals.geneformer_tokens(cells, made.tokens.length, medians, folder)()
            theirs["Geneformer, from saved tokens"] = originals.geneformer_masking(
                cells, tokens.copy
            )
        ours = [partial(map, made.collate, made.loader), partial(iter, made.loader)]
        for name, epoch in theirs.items():
            print_times(name, cells.counts.shape[0], [epoch, *ours], repeats)


def check_all(models: list[str], cells: Cells, folder: Path) -> int:
    """Print every check, and return how many failed."""
    n_failed, median = 0, int(np.median(np.diff(cells.known()[0].indptr)))
    padding = dict.fromkeys(["expr", "masked_expr", "expr_target"], -2) | {"labels": -100}
    padding |= {
        "x": 103,
        "encoder_position_gene_ids": len(cells.vocabulary) + 2,
        "padding_label": 1,
    }
    for model in models:
        for length in [None] if model in ("UCE", "scFoundation") else [None, median + 2]:
            made = recipe(model, cells, length)
            ours = joined(map(made.collate, made.loader), 0, {})
            width = next(iter(ours.values())).shape[1]
            theirs = joined(original(model, cells, made, folder)(), width, padding)
            print(f"{model}, length {made.tokens.length:,}")
            for what, holds, figure in CHECKS[model](cells, made, ours, theirs):
                print(f"  {'ok    ' if holds else 'FAILED'} {what}: {figure}", flush=True)
                n_failed += not holds
    return n_failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", help="raw counts, in anything that sparseloader.load reads")
    parser.add_argument("--cells", type=int, default=1000, help="use at most this many")
    parser.add_argument("--models", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--time", action="store_true", help="time both, after the checks")
    parser.add_argument("--repeats", type=int, default=3, help="timed epochs")
    default = Path(__file__).parents[1] / "build" / "originals"
    parser.add_argument("--originals", type=Path, default=default, help="where to install them")
    args = parser.parse_args()

    cells = read_cells(args.file, args.cells)
    originals.install(args.originals)
    print(
        f"{cells.counts.shape[0]:,} cells, {len(cells.genes):,} genes, {cells.counts.nnz:,} counts"
    )
    np.random.seed(0)  # noqa: NPY002  (the originals draw from it)
    torch.manual_seed(0)
    with TemporaryDirectory() as folder:
        if n_failed := check_all(args.models, cells, Path(folder)):
            sys.exit(f"{n_failed} check(s) failed")
        if args.time:
            time_all(args.models, cells, Path(folder), args.repeats)


if __name__ == "__main__":
    main()
