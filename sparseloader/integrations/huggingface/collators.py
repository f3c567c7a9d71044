"""From a loader's batch to the keyword arguments of a model."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from ...errors import listing
from ...kernels.tokens import TokenBatch
from ...loader.batches import Batch
from ...loader.loader import SparseLoader

#: The label that Hugging Face's losses leave out.
IGNORED = -100

Inputs = dict[str, Any]


def masked_lm_inputs(batch: Batch, mask_token_id: int, *, key: str = "X") -> dict[str, Tensor]:
    """A batch of tokens, as a masked language model such as `BertForMaskedLM` takes it.

    Parameters
    ----------
    batch
        From a loader whose `output` is a `Tokens` with `hide` above 0.
    mask_token_id
        The id that the model sees in place of each hidden token.
    key
        Which of the batch's keys holds the tokens.

    Returns
    -------
    dict
        ``"input_ids"``, ``"attention_mask"`` and ``"labels"``, each int64 `[rows, length]`. A
        label is the true id where a token is hidden, and -100 elsewhere.

    Examples
    --------
    >>> tokens = sl.Tokens(4, [5, 6, 7], start=[2], hide=1.0)
    >>> loader = sl.SparseLoader(sl.load(np.array([[1, 0, 3]]), device="cpu"), output=tokens)
    >>> inputs = masked_lm_inputs(next(iter(loader)), mask_token_id=1)
    >>> inputs["input_ids"], inputs["labels"]
    (tensor([[2, 1, 1, 0]]), tensor([[-100,    7,    5, -100]]))
    """
    tokens = batch.get(key)
    if not isinstance(tokens, TokenBatch):
        raise TypeError(
            f"this batch has no tokens under {key!r}. Build the loader with output=sl.Tokens(...), "
            f"or pass key= (the batch has {listing(batch)})."
        )
    return {
        "input_ids": tokens.ids.masked_fill(tokens.hidden, mask_token_id),
        "attention_mask": tokens.mask.long(),
        "labels": torch.where(tokens.hidden, tokens.ids, IGNORED),
    }


def default_collator(
    loader: SparseLoader, parameters: Collection[str], drops_unused: bool, mask_token_id: int | None
) -> Callable[[Batch], Inputs]:
    """Passes a batch's keys by name, to a model whose `forward` has these `parameters`."""
    matrices = loader._batches.matrices
    asked = {key: getattr(one.output, "tokens", None) for key, one in matrices.items()}
    hide = {  # of the tokens that the model doesn't take whole
        key: tokens.hide
        for key, tokens in asked.items()
        if tokens is not None and (key not in parameters or key == "input_ids")
    }
    tokens_key = next(iter(hide)) if len(hide) == 1 and "input_ids" in parameters else None
    label_key = next((key for key in ("labels", "label") if key in loader._batches.labels), None)
    is_masked_lm = tokens_key is not None and hide[tokens_key] > 0 and label_key is None

    if drops_unused and tokens_key is None and not any(key in parameters for key in matrices):
        raise ValueError(
            f"the model's forward() takes none of the loader's matrices: {listing(matrices)}. Pass "
            "data_collator=, a function from a batch to the model's keyword arguments."
        )
    if is_masked_lm and mask_token_id is None:
        raise ValueError(
            "the loader hides tokens, and no id is known to put in their place. Pass "
            "data_collator=functools.partial(masked_lm_inputs, mask_token_id=...), or set "
            "mask_token_id in the model's config."
        )

    def collate(batch: Batch) -> Inputs:
        inputs = dict(batch)
        if label_key is not None:
            labels = inputs.pop(label_key)
            is_coded = label_key in loader.categories  # a missing label's code is -1
            inputs["labels"] = labels.masked_fill(labels < 0, IGNORED) if is_coded else labels
        if tokens_key is not None:
            tokens = inputs.pop(tokens_key)
            if is_masked_lm and mask_token_id is not None:
                inputs |= masked_lm_inputs(batch, mask_token_id, key=tokens_key)
            else:
                inputs |= {"input_ids": tokens.ids, "attention_mask": tokens.mask.long()}
        if drops_unused:
            return {key: inputs[key] for key in inputs if key in parameters or key == "labels"}
        return inputs

    return collate
