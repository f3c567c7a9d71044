"""`SparseLinear` and its batches under `torch.compile`, DDP and Lightning."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import sparseloader as sl
from tests.views import view_and_dense


class Model(nn.Module):
    def __init__(self, kind=sl.nn.SparseLinear, **options):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = kind(37, 16, **options), nn.Linear(16, 2)

    def forward(self, batch):
        return self.last(self.first(batch["X"]).relu()).square().mean()


def loader(output):
    return sl.SparseLoader(view_and_dense("logged", "cpu")[0], 6, shuffle=True, output=output)


def trained(model, output):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in loader(output):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    return list(model.state_dict().values())


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # dynamo's own look at a tensor
@pytest.mark.parametrize("kind", ["module", "sequential", "lookup"])
def test_a_compiled_model_is_compiled_once(kind):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model = Model(sparse=kind == "lookup")
    if kind == "sequential":
        model.first = nn.Sequential(model.first, nn.Identity())
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        got = trained(torch.compile(model, backend=backend), "store")
    assert_close(got, trained(Model(nn.Linear), "dense"))
    assert len(graphs) == 1 or kind == "sequential"


def test_a_dense_input_compiles_whole():
    torch.compiler.reset()
    model = torch.compile(Model(), backend="eager", fullgraph=True)
    assert_close(trained(model, "dense"), trained(Model(nn.Linear), "dense"))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("as_view", [False, True])
def test_ddp(sparse, as_view, capfd):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = Model(sparse=sparse)
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_view)
        got = trained(wrapped, "store")
    finally:
        dist.destroy_process_group()
    assert_close(got, trained(Model(nn.Linear), "dense"))
    assert "strides" not in capfd.readouterr().err


@pytest.mark.filterwarnings("ignore")
def test_lightning_moves_a_batch_and_finds_its_size():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            self.log("rows", float(len(batch["X"])), on_epoch=True, on_step=False)
            return self.model(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False,
        enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(module, loader("store"))
    assert trainer.callback_metrics["rows"] == 6
    assert_close(list(module.state_dict().values()), trained(Model(nn.Linear), "dense"))
