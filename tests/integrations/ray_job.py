"""Everything that the tests do on Ray, on one cluster. `test_ray.py` starts it, and judges it."""

import contextlib
import io
import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import ray
import scipy.sparse as sp

SCRIPT = Path(__file__).parents[2] / "scripts" / "convert_on_ray.py"


def convert(*arguments):
    """The script's exit status, what it printed, and which folder each part is afterwards."""
    sys.argv, output = [str(SCRIPT), *arguments], io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        except SystemExit as end:
            status = end.code
    written = {
        path.parent.name: path.stat().st_mtime_ns for path in Path("atlas").glob("*/manifest.json")
    }
    return {"status": status, "output": output.getvalue(), "parts": written}


def conversions():
    inputs, runs = ["in/a.npz", "in/b.v2.npz", "in/broken.npz", "in/c.npz", "in/d.npz"], {}
    runs["first"] = convert(*inputs, "in/absent.npz", "atlas")
    runs["one name"] = convert("in/e.npz", "in/a.npz", "other/a.npz", "atlas")
    runs["a taken name"] = convert("other/a.npz", "atlas")
    runs["other options"] = convert("in/a.npz", "atlas", "--packed")

    os.truncate("atlas/b.v2/data.npy", 130)
    os.remove("atlas/c/manifest.json")
    shutil.move("atlas/d", "atlas/.d.partial-0123")
    sp.save_npz("in/broken.npz", sp.load_npz("in/e.npz"))
    Path("files.txt").write_text("\n".join([*inputs, "", "z=other/a.npz", "in/a.npz"]) + "\n")
    runs["second"] = convert("@files.txt", "atlas")
    runs["third"] = convert("@files.txt", "atlas")
    runs["overwrite"] = convert("in/a.npz", "atlas", "--packed", "--overwrite")
    return runs


def train(config):
    import ray.train.torch
    import torch

    import sparseloader as sl

    seen = {}
    for way, options in {"shard": {"shard": True}, "disk": {"mmap": True}}.items():
        store = sl.load(config["atlas"], device=ray.train.torch.get_device(), **options)
        loader = sl.SparseLoader(store, 16, shuffle=True)
        model = ray.train.torch.prepare_model(torch.nn.Linear(store.shape[1], 1))
        optimizer, epochs = torch.optim.SGD(model.parameters(), 1e-4), []
        for epoch in range(2):
            loader.set_epoch(epoch)
            epochs.append([])
            for batch in loader:
                optimizer.zero_grad()
                model(batch["X"]).square().mean().backward()
                optimizer.step()
                rows = np.asarray(store.row_ids)[batch["index"].cpu()]
                epochs[-1].append({"rows": rows.tolist(), "X": batch["X"].tolist()})
        seen[way] = {"epochs": epochs, "weights": model.module.weight.tolist()}
    rank = ray.train.get_context().get_world_rank()
    Path(config["atlas"]).with_name(f"rank{rank}.json").write_text(json.dumps(seen))


def join_group(meeting_place):
    import ray.train
    import torch.distributed as dist

    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    dist.init_process_group("gloo", meeting_place, rank=rank, world_size=size)


def training():
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer

    meeting_place = Path("rendezvous").absolute().as_uri()

    class Backend(TorchConfig().backend_cls):
        """Workers meet in a file. Torch's TCP store listens on every interface, and asks DNS."""

        def on_start(self, worker_group, backend_config):
            worker_group.execute(join_group, meeting_place)

    class Config(TorchConfig):
        backend_cls = Backend

    TorchTrainer(
        train,
        torch_config=Config(),
        train_loop_config={"atlas": os.path.abspath("atlas")},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=os.path.abspath("runs")),
    ).fit()


if __name__ == "__main__":
    cluster = ray.init(
        "local",  # never one that is running already
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # of TPUs, Ray would ask the cloud's metadata server
        object_store_memory=80 << 20,
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=sys.argv[1],
    )
    try:
        assert cluster.address_info["node_ip_address"] == "127.0.0.1"
        Path("conversions.json").write_text(json.dumps(conversions()))
        training()
    finally:
        ray.shutdown()
