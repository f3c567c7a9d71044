"""Train a cell-type classifier through sparseloader, and time its steps beside scipy's."""

from __future__ import annotations

import argparse
import sys

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import cross_entropy

import sparseloader as sl
from sparseloader.bench.contenders import Job, sparseloader
from sparseloader.bench.report import Comparison
from sparseloader.bench.suites import training
from sparseloader.bench.suites.loader import compare
from sparseloader.bench.synthetic import labelled_counts

BATCH_SIZE = 128
HIDDEN = 128
STEPS = 400
TIMED_ROWS = 20_000


def train(data: sl.CSRStore, label: str, rows: np.ndarray) -> torch.nn.Module:
    loader = sl.SparseLoader(
        data, BATCH_SIZE, shuffle=True, obs={"y": label}, rows=rows, output="store"
    )
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        sl.nn.SparseLinear(data.shape[1], HIDDEN),
        torch.nn.ReLU(),
        torch.nn.Linear(HIDDEN, len(loader.categories["y"])),
    ).to(data.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    epochs = -(-STEPS // len(loader))
    for epoch in range(1, epochs + 1):
        total = torch.zeros((), device=data.device)
        for batch in loader:
            loss = cross_entropy(model(batch["X"]), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        if epoch % max(1, epochs // 4) == 0:
            print(f"  epoch {epoch}: loss {total / len(loader):.4f}")
    return model


@torch.no_grad()
def accuracy(model: torch.nn.Module, data: sl.CSRStore, label: str, rows: np.ndarray) -> float:
    loader = sl.SparseLoader(data, 1024, obs={"y": label}, rows=rows, output="store")
    right = sum((model(batch["X"]).argmax(1) == batch["y"]).sum() for batch in loader)
    return float(right) / len(rows)


def choose_label(obs: pd.DataFrame, label: str | None) -> str:
    candidates = [name for name in obs if 2 <= obs[name].nunique() <= min(500, len(obs) // 4)]
    if label in obs or (label is None and candidates):
        return label or candidates[0]
    problem = "obs has no column of labels" if label is None else f"obs has no column {label!r}"
    raise ValueError(f"{problem}. Its columns: {list(obs)}")


def demo(file: str | None, label: str | None) -> None:
    if file is None:
        matrix, labels = labelled_counts(10_000, 10_000, 700, n_labels=8)
        store = sl.load(matrix, obs={"celltype": labels})
    else:
        store = sl.load(file)
    print(store)
    print(f"{store.nbytes / max(1, store.nnz):.2f} bytes a non-zero (scipy takes 8)\n")

    label = choose_label(store.obs, label)
    store.obs[label] = store.obs[label].astype("category")
    sample = store.take(slice(TIMED_ROWS))
    matrix = sample.to_scipy().astype(np.float32)
    is_counts = bool((matrix.data >= 0).all())
    data = store.normalize_total(1e4).log1p() if is_counts else store
    rows = np.random.default_rng(0).permutation(np.flatnonzero(store.obs[label].notna()))
    held_out, fitted = np.split(rows, [max(1, len(rows) // 5)])
    if not len(fitted):
        raise ValueError(f"obs[{label!r}] labels too few rows to train on")
    print(f"Training a classifier of {label!r} on {len(fitted):,} cells, through SparseLinear")
    score = accuracy(train(data, label, fitted), data, label, held_out)
    print(f"Held-out accuracy: {score:.1%} on {len(held_out):,} cells\n")

    print(f"Shuffled batches of {BATCH_SIZE}{', normalised and logged' if is_counts else ''}:")
    job = Job(matrix, BATCH_SIZE, store.device, normalised=is_counts)
    report(compare(job, {"sparseloader": sparseloader(job, sample)}, repeats=5))
    print(f"Whole training steps, with a first layer of {HIDDEN}:")
    report(training.compare(job, sample, 3, {}, HIDDEN))


def report(timed: Comparison) -> None:
    figures = timed.figures()
    ours, scipy = figures["sparseloader"], max(figures[name]["rows/s"] for name in timed.baselines)
    print(f"  sparseloader {ours['rows/s']:12,.0f} rows/s, {ours['x baseline']:.1f} times scipy")
    print(f"  scipy        {scipy:12,.0f} rows/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/demo.sh", description=__doc__)
    parser.add_argument("file", nargs="?", help="an h5ad file; by default, synthetic counts")
    parser.add_argument("label", nargs="?", help="the obs column to predict")
    try:
        demo(**vars(parser.parse_args()))
    except (ValueError, OSError, MemoryError, ImportError) as error:
        sys.exit(f"error: {error}")
