"""The torchrun job of test_accelerate.py: the manual's recipes, and what is refused."""

import warnings
from operator import itemgetter

import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset

import sparseloader as sl
from tests.loader.stores import labelled, rows_of, shard_of
from tests.torchrun import report

EPOCHS = 2
SAVED_AFTER = 8  # steps: two into the second epoch


def loader_of(store, batch_size=10, **options):
    return sl.SparseLoader(store, batch_size, shuffle=True, obs="kind", **options)


def train(store, resume):
    accelerator = Accelerator(cpu=True, step_scheduler_with_optimizer=False)
    loader = loader_of(store)
    torch.manual_seed(0)
    model = torch.nn.Linear(store.shape[1], 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, EPOCHS * len(loader))
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state("checkpoint")
    steps, rates = [], []
    for epoch in range(loader.state_dict()["epoch"], EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(cross_entropy(model(batch["X"]), batch["kind"]))
            optimizer.step()
            scheduler.step()
            steps.append(batch["index"].tolist())
            rates += scheduler.get_last_lr()
            if len(steps) == SAVED_AFTER:
                accelerator.save_state("checkpoint")
    gathered = []
    for batch in sl.SparseLoader(store, 10):
        gathered += accelerator.gather_for_metrics(batch["index"].tolist(), use_gather_object=True)
    weights = accelerator.unwrap_model(model).weight.tolist()
    return {"steps": steps, "rates": rates, "weights": weights, "gathered": gathered}


class Classifier(torch.nn.Linear):
    def __init__(self):
        super().__init__(37, 3)
        self.seen = []

    def forward(self, X, kind, index):
        self.seen.append(index.flatten().tolist())
        return {"loss": cross_entropy(super().forward(X).reshape(-1, 3), kind.flatten())}


class LoaderTrainer(transformers.Trainer):
    def get_train_dataloader(self):
        return self.train_dataset


def hugging_face(kind, loader, checkpoint=None, **options):
    arguments = transformers.TrainingArguments(
        "trainer",
        num_train_epochs=EPOCHS,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        save_strategy="epoch",
        **options,
    )
    model = Classifier()
    kind(model, arguments, train_dataset=loader).train(checkpoint)
    return model.seen


class Wrapper(IterableDataset):
    """A user's dataset, which hides the loader's `set_epoch` and length."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def prepared(dataset, batch_size=None, workers=0, **configuration):
    collate = itemgetter(0) if batch_size else None
    dataloader = DataLoader(dataset, batch_size, num_workers=workers, collate_fn=collate)
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration))
    return rows_of(accelerator.prepare(dataloader))


def outcome(function, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            rows = function(*arguments, **options)
        except RuntimeError as error:
            return {"error": str(error)}
    ours = [str(one.message) for one in caught if "SparseLoader" in str(one.message)]
    return {"rows": rows, "warnings": ours}


def main():
    store, _ = labelled()
    result = {"whole": train(store, resume=False), "resumed": train(store, resume=True)}
    shard = shard_of(store, Accelerator(cpu=True).process_index, 2)
    ways = {
        "dispatched": {},
        "dispatched from workers": {"workers": 1},
        "sharded": {"batch_size": 1, "dispatch_batches": False},
        "sharded in workers": {"batch_size": 1, "dispatch_batches": False, "workers": 1},
        "sharded, no batch size": {"dispatch_batches": False},
        "split": {"batch_size": 1, "split_batches": True},
        "stateful": {"use_stateful_dataloader": True},
    }
    loaders = {
        "default": lambda: loader_of(store),
        "shard": lambda: loader_of(shard),
        "shard alone": lambda: loader_of(shard, world_size=1),
        "alone": lambda: loader_of(store, world_size=1),
        "alone, even": lambda: loader_of(store, world_size=1, rows=range(100)),
    }
    result["prepared"] = {
        name: {way: outcome(prepared, make(), **options) for way, options in ways.items()}
        for name, make in loaders.items()
    }
    result["refused"] = {
        "uneven tail": outcome(prepared, loader_of(store, world_size=1, min_batch_size=9)),
        "wrapped": outcome(prepared, Wrapper(loader_of(store)), **ways["sharded"]),
        "trainer": outcome(hugging_face, transformers.Trainer, loader_of(store)),
        "trainer, sharded": outcome(
            hugging_face,
            transformers.Trainer,
            loader_of(store),
            accelerator_config={"dispatch_batches": False},
        ),
    }
    result["trainer"] = outcome(hugging_face, LoaderTrainer, loader_of(store))
    result["trainer, resumed"] = hugging_face(
        LoaderTrainer, loader_of(store), "trainer/checkpoint-6"
    )
    report(result)


if __name__ == "__main__":
    main()
