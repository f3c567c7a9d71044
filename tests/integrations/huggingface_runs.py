"""Small runs of the Trainer, for test_huggingface.py in one process and as a torchrun job."""

import os
from functools import partial

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy, dropout
from torch.nn.utils import parameters_to_vector

import sparseloader as sl
from sparseloader.integrations.huggingface import Trainer, masked_lm_inputs
from tests.loader.stores import labelled, shard_of
from tests.torchrun import report

N_ROWS, N_COLUMNS = 103, 37
MASK, CLS, FIRST_GENE = 1, 2, 3
SAVED_AT = 4


class Classifier(torch.nn.Linear):
    """Records its training rows. Dropout makes its weights depend on the random state."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(N_COLUMNS, 3)
        self.seen = []

    def forward(self, X, index, labels=None):
        if self.training:
            self.seen.append(index.tolist())
        logits = super().forward(dropout(X.log1p(), 0.2, self.training))
        loss = {} if labels is None else {"loss": cross_entropy(logits, labels)}
        return loss | {"logits": logits}


def bert(kind=transformers.BertForMaskedLM, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1} | options
    config = transformers.BertConfig(
        vocab_size=FIRST_GENE + N_COLUMNS, num_hidden_layers=1, mask_token_id=MASK, **sizes
    )
    return kind(config)


class SummingBert(transformers.BertForMaskedLM):
    """Divides by the number of labels that it is told, as newer models do and BERT doesn't."""

    def forward(self, input_ids, attention_mask, labels, **kwargs):
        logits = super().forward(input_ids, attention_mask).logits
        loss = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return {"loss": loss / kwargs["num_items_in_batch"]}


BERTS = transformers.BertForMaskedLM, SummingBert


def one_step(store, batch_size, n_ranks, kind):
    """The loss and the gradient of one step that takes in every row."""
    model = bert(kind, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    before = parameters_to_vector(model.parameters())
    every = -(-N_ROWS // (batch_size * n_ranks))
    plain = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "max_steps": 1}
    args = arguments(gradient_accumulation_steps=every, logging_steps=1, **plain)
    loss = Trainer(model, args, train_dataset=tokens_of(store, batch_size)).train().training_loss
    return loss, (before - parameters_to_vector(model.parameters())).tolist()


def loader_of(store, batch_size=10, **options):
    return sl.SparseLoader(store, batch_size, obs={"labels": "kind"}, **options)


def tokens_of(store, batch_size=10, hide=0.2, **options):
    tokens = sl.Tokens(12, FIRST_GENE + np.arange(N_COLUMNS), start=[CLS], hide=hide)
    return sl.SparseLoader(store, batch_size, output=tokens, **options)


def arguments(folder="unused", **options):
    defaults = {"num_train_epochs": 2, "learning_rate": 0.01, "save_strategy": "no"}
    return transformers.TrainingArguments(
        str(folder), use_cpu=True, report_to=[], disable_tqdm=True, **defaults | options
    )


def train(loader, folder, resume=None, model=None, kind=Trainer, **options):
    """What a run saw and learnt. Its collator draws, and notes each batch that was made."""
    made = []

    def collate(batch):
        made.append(batch["index"].tolist())
        if "labels" not in batch:
            return masked_lm_inputs(batch, MASK)
        return batch | {"X": batch["X"] + torch.rand(N_COLUMNS)}

    model = model or Classifier()
    saving = {} if resume else {"save_strategy": "steps", "save_steps": SAVED_AT}
    trainer = kind(model, arguments(folder, **saving | options), collate, loader)
    trainer.train(resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    assert getattr(model, "seen", made) == made
    return {
        "rows": made,
        "weights": torch.cat([p.flatten() for p in model.parameters()]).tolist(),
        "steps": trainer.state.global_step,
        "rate": trainer.lr_scheduler.get_last_lr()[0],
    }


def scores(result):
    hits = result.predictions.argmax(1) == result.label_ids
    return {"accuracy": hits.mean(), "n": len(hits)}


def predict(loader, kind=Trainer):
    trainer = kind(Classifier(), arguments(), compute_metrics=scores)
    predictions, labels, metrics = trainer.predict(loader)
    return {"logits": predictions.tolist(), "labels": labels.tolist(), "metrics": metrics}


class TensorParallel(Trainer):
    """Takes its two processes for the halves of one model."""

    def get_tp_size(self):
        return 2


def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except (ValueError, RuntimeError) as error:
        return str(error)


def main():
    arguments()  # joins the process group
    store, _ = labelled()
    shard = shard_of(store, int(os.environ["RANK"]), 2)
    shuffled = partial(loader_of, shuffle=True)
    runs = {
        "plain": (lambda: shuffled(store), Classifier, {}),
        "accumulated": (lambda: shuffled(store, 4), Classifier, {"gradient_accumulation_steps": 3}),
        "shards": (lambda: shuffled(shard), Classifier, {"dataloader_num_workers": 2}),
        "max_steps": (lambda: shuffled(store), Classifier, {"max_steps": 15}),
        "tokens": (lambda: tokens_of(store, shuffle=True), bert, {}),
    }
    result = {}
    for name, (loader, model, options) in runs.items():
        result[name] = [
            train(loader(), name, resume, model(), **options)
            for resume in (None, f"{name}/checkpoint-{SAVED_AT}")
        ]
    result["from one rank"] = train(shuffled(store), "unused", f"one/checkpoint-{SAVED_AT}")
    result["tensor parallel"] = train(shuffled(store), "parts", kind=TensorParallel)["rows"]
    result["one step"] = [one_step(store, 20, 2, kind) for kind in BERTS]

    result["predicted"] = {
        "uneven": predict(loader_of(store)),
        "shuffled": predict(shuffled(store)),
        "shards": predict(loader_of(shard)),
        "alone": predict(loader_of(store, world_size=1)),
        "batches of one": predict(loader_of(store, 1, rows=range(5))),
        "one row": predict(loader_of(store, rows=[7])),
        "chosen rows": predict(loader_of(store, 2, rows=[9, 3, 50, 4, 8])),
        "tensor parallel": predict(loader_of(store), TensorParallel),
    }
    trainer = Trainer(Classifier(), arguments())
    trainer.preprocess_logits_for_metrics = lambda x, y: (x.argmax(1) == y, x[:, : len(x)])
    result["ragged"] = [part.tolist() for part in trainer.predict(loader_of(store)).predictions]
    loaders = {"large": tokens_of(store), "small": tokens_of(store, 1)}
    result["masked"] = Trainer(bert(), arguments(), eval_dataset=loaders).evaluate()
    result["masked"] |= TensorParallel(bert(SummingBert), arguments()).evaluate(
        tokens_of(store), metric_key_prefix="eval_split"
    )
    result["refused"] = {
        "alone": refusal(train, loader_of(store, world_size=1), "unused"),
        "shard alone": refusal(predict, loader_of(shard, world_size=1)),
        "one row": refusal(train, loader_of(store, rows=[7]), "unused"),
        "shard of a split model": refusal(train, loader_of(shard), "unused", kind=TensorParallel),
        "now shards": refusal(train, shuffled(shard), "unused", f"plain/checkpoint-{SAVED_AT}"),
        "stock": refusal(train, loader_of(store), "unused", kind=transformers.Trainer),
    }
    report(result)


if __name__ == "__main__":
    main()
