"""An evaluation in which every row counts once, though the ranks' batches differ in size."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from .collators import IGNORED, Inputs
from .feed import EvaluationFeed


def evaluate(
    trainer: Any,
    feed: EvaluationFeed,
    predict: Callable[[Inputs], tuple[Any, Any, Any]],
    loss_weight: Callable[[Inputs], Tensor | None],
    keeps_outputs: bool,
) -> EvalLoopOutput:
    """Run `predict`, which gives a batch's loss, logits and labels, and gather what it gives.

    A batch's loss is a mean over `loss_weight` items, or over its rows where that is None.
    """
    args, accelerator = trainer.args, trainer.accelerator
    is_first_part = args.process_index % feed.model_parts == 0
    n_steps, n_rows = len(feed), 0
    metrics: dict[str, Any] = {}
    steps, row_numbers, losses, weights = [], [], [], []

    for step, (batch, counts) in enumerate(feed.steps(), 1):
        counts = counts and is_first_part
        rows = feed.row_numbers(batch)
        n_rows += len(rows) * counts
        inputs = feed.inputs(batch)
        weight = loss_weight(inputs)
        loss, logits, labels = predict(dict(inputs))
        if loss is not None:
            losses.append(loss.float())
            weights.append((rows.new_full((), len(rows)) if weight is None else weight) * counts)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)

        own = {"predictions": logits, "label_ids": labels}
        if logits is not None and loss is not None and "loss" in args.include_for_metrics:
            own["losses"] = loss.repeat(len(rows))
        if logits is not None and "inputs" in args.include_for_metrics:
            main_input = getattr(trainer.model, "main_input_name", "input_ids")
            own["inputs"] = inputs if args.batch_eval_metrics else inputs[main_input]
        gather = partial(_gather, accelerator, counts)
        outputs = _map_leaves(gather, own)
        if args.batch_eval_metrics and _can_score(trainer, outputs):
            metrics = trainer.compute_metrics(
                EvalPrediction(**outputs), compute_result=step == n_steps
            )
        steps.append(_map_leaves(nested_numpify, outputs) if keeps_outputs else {})
        if keeps_outputs and logits is not None and not feed.is_in_order:
            row_numbers.append(gather(rows).cpu().numpy())
        trainer.control = trainer.callback_handler.on_prediction_step(
            args, trainer.state, trainer.control
        )

    if args.eval_do_concat_batches:
        order = np.argsort(np.concatenate(row_numbers), kind="stable") if row_numbers else None
        outputs = _map_leaves(partial(_concatenate, order), *steps)
    else:
        outputs = {key: [s[key] for s in steps] for key in steps[0] if steps[0][key] is not None}
    if not args.batch_eval_metrics and _can_score(trainer, outputs):
        metrics = trainer.compute_metrics(EvalPrediction(**outputs))
    metrics = dict(denumpify_detensorize(metrics))
    if losses:
        metrics["loss"] = _weighted_mean(
            *map(accelerator.gather, map(torch.stack, (losses, weights)))
        )
    n_rows = int(accelerator.gather(torch.tensor([n_rows], device=args.device)).sum())
    return EvalLoopOutput(outputs.get("predictions"), outputs.get("label_ids"), metrics, n_rows)


def _can_score(trainer: Any, outputs: Mapping[str, Any]) -> bool:
    needed = trainer.compute_metrics, outputs.get("predictions"), outputs.get("label_ids")
    return all(one is not None for one in needed)


def _map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """`function` of the arrays at each place in these nested dicts, tuples and lists."""
    first = trees[0]
    if isinstance(first, Mapping):
        return {key: _map_leaves(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple | list):
        parts = [_map_leaves(function, *same) for same in zip(*trees, strict=True)]
        return getattr(first, "_make", type(first))(parts)
    return function(*trees) if isinstance(first, Tensor | np.ndarray) else first


def _gather(accelerator: Accelerator, counts: bool, own: Tensor) -> Tensor:
    """The rows of all the ranks whose batches count, in rank order, padded to the widest."""
    own = torch.atleast_1d(own).to(accelerator.device)
    if accelerator.num_processes == 1:
        return own
    shape = torch.tensor([[len(own) * counts, *own.shape]], device=own.device)
    shapes = accelerator.gather(shape).cpu()
    padded = own.new_full(shapes[:, 1:].amax(0).tolist(), IGNORED if own.is_signed() else 0)
    padded[tuple(map(slice, own.shape))] = own
    parts = accelerator.gather(padded).split(len(padded))
    return torch.cat([part[:size] for part, size in zip(parts, shapes[:, 0].tolist(), strict=True)])


def _concatenate(order: np.ndarray | None, *steps: np.ndarray) -> np.ndarray:
    """One array, as wide as the widest step. If it has an entry for each row, in this order."""
    if steps[0].ndim > 1 and len(widths := {step.shape[1] for step in steps}) > 1:
        rest = [(0, 0)] * (steps[0].ndim - 2)
        steps = tuple(
            np.pad(step, [(0, 0), (0, max(widths) - step.shape[1]), *rest], constant_values=IGNORED)
            for step in steps
        )
    whole = np.concatenate(steps)
    return whole[order] if order is not None and len(whole) == len(order) else whole


def _weighted_mean(losses: Tensor, weights: Tensor) -> float:
    losses, weights = losses.cpu().double(), weights.cpu()
    counted = weights > 0  # a batch with no label has a loss of NaN
    return float((losses * weights)[counted].sum() / weights.sum())
