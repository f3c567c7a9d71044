"""A model that records its batches, and the torchrun job of test_lightning.py."""

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy as FabricParallel
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import sparseloader as sl
from sparseloader.integrations.lightning import SparseDataModule
from tests.loader.stores import labelled, rows_of, shard_of
from tests.torchrun import report


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(37, 3)
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(batch["number"].tolist())
        return cross_entropy(self.linear(batch["X"]), batch["kind"])

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated.append(batch["number"].tolist())

    def test_step(self, batch):
        self.validated.append(batch["number"].tolist())

    def predict_step(self, batch):
        return batch["index"]

    def configure_model(self):
        """A model-parallel strategy insists on this. Which rows come doesn't depend on it."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def data(store, batch_size=20, **options):
    options = {"split": (0.8, 0.2), "obs": ["kind", "number"], **options}
    return SparseDataModule(store, batch_size, **options)


def bare(store, **options):
    return sl.SparseLoader(store, 20, **{"shuffle": True, "obs": ["kind", "number"], **options})


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "devices": 1, "enable_checkpointing": "callbacks" in options}
    return Trainer(max_epochs=3, **quiet | defaults | options)


def fit(source, checkpoint=None, **options):
    model = Recorder()
    trainer(**options).fit(model, source, ckpt_path=checkpoint)
    weights = model.linear.weight.tolist()
    return {"trained": model.trained, "validated": model.validated, "weights": weights}


def saver(folder, **when):
    name = {"filename": "{step}", "auto_insert_metric_name": False}
    return [ModelCheckpoint(folder, save_top_k=-1, **name, **when)]


def model_parallel(source, data=1, tensor=2):
    strategy = ModelParallelStrategy(data_parallel_size=data, tensor_parallel_size=tensor)
    try:
        return fit(source, strategy=strategy, devices=2)
    except ValueError as error:
        return str(error)


def main():
    store, _ = labelled()
    ddp, result = {"strategy": "ddp", "devices": 2}, {}
    for name, source in {
        "whole": store,
        "shard": lambda: shard_of(store, dist.get_rank(), 2),
    }.items():
        first = fit(data(source, 10), callbacks=saver(name, every_n_train_steps=7), **ddp)
        result[name] = {"first": first, "resumed": fit(data(source, 10), f"{name}/7.ckpt", **ddp)}
    result["tensor"] = {
        "module": model_parallel(data(store)),
        "bare": model_parallel(bare(store)),
        "workers": model_parallel(DataLoader(bare(store), None, num_workers=1)),
        "shard": model_parallel(data(shard_of(store, dist.get_rank(), 2))),
        "data": model_parallel(bare(store), data=2, tensor=1),
    }
    result["one device"] = [fit(source) for source in (data(store), bare(store))]
    result["overfit"] = fit(data(store), overfit_batches=2, **ddp)
    fabric = Fabric(accelerator="cpu", **ddp)
    fabric.launch()
    through_fabric = fabric.setup_dataloaders(DataLoader(bare(store), batch_size=None))
    result["fabric"] = [rows_of(through_fabric) for _ in range(2)]
    fabric = Fabric(accelerator="cpu", devices=2, strategy=FabricParallel(None, 1, 2))
    fabric.launch()
    ranks = fabric.strategy.distributed_sampler_kwargs
    shared = bare(store, rank=ranks["rank"], world_size=ranks["num_replicas"])
    result["fabric, tensor"] = rows_of(shared)
    report(result)


if __name__ == "__main__":
    main()
