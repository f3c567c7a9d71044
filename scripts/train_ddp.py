"""Train a classifier on every GPU of a job, and go on from its checkpoint after a restart.

    torchrun --nproc-per-node=gpu scripts/train_ddp.py cells.h5ad celltype

Without a GPU, give a number of processes instead of `gpu`.
"""

import argparse
import gc
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import sparseloader as sl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", help="anything that sparseloader.load reads")
    parser.add_argument("label", help="the obs column to predict")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=128, help="rows for each rank")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--save-every", type=int, default=1000, help="steps")
    args = parser.parse_args()

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))  # load() uses the current GPU
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    run(args)
    # Once the DDP model is gone, leaving the group stops its threads. Any still running when
    # Python exits can abort the process.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


def run(args: argparse.Namespace) -> None:
    data = sl.load(args.file).normalize_total(1e4).log1p()
    data.obs[args.label] = data.obs[args.label].astype("category")
    train_rows, test_rows = sl.split(data, [0.9, 0.1], stratify=args.label)
    obs = {"y": args.label}
    train = sl.SparseLoader(
        data, args.batch_size, shuffle=True, drop_last=True, rows=train_rows, obs=obs
    )
    test = sl.SparseLoader(data, args.batch_size, rows=test_rows, obs=obs)

    torch.manual_seed(0)
    model = torch.nn.Linear(data.shape[1], len(train.categories["y"]), device=data.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": train}
    if args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)

    def save() -> None:
        if dist.get_rank() == 0:  # the loader's state is the same on every rank
            draft = args.checkpoint.with_suffix(".new")
            torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
            draft.replace(args.checkpoint)

    parallel = DistributedDataParallel(model)
    for epoch in range(train.state_dict()["epoch"], args.epochs):
        train.set_epoch(epoch)
        for step, batch in enumerate(train, 1):
            optimizer.zero_grad()
            cross_entropy(parallel(batch["X"]), batch["y"], ignore_index=-1).backward()
            optimizer.step()
            if step % args.save_every == 0:
                save()
        save()

        counts = torch.zeros(2, dtype=torch.int64, device=data.device)
        with torch.no_grad():
            for batch in test:
                counts[0] += (model(batch["X"]).argmax(1) == batch["y"]).sum()
                counts[1] += (batch["y"] >= 0).sum()
        dist.all_reduce(counts)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: held-out accuracy {counts[0] / counts[1]:.3f}", flush=True)


if __name__ == "__main__":
    main()
