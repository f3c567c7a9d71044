"""Pretrain a tiny BERT to guess the hidden genes of each cell, as Geneformer does.

    python scripts/pretrain_bert.py cells.h5ad
    torchrun --nproc-per-node=gpu scripts/pretrain_bert.py cells.h5ad --out runs

It needs the `huggingface` extra. With `--out`, it saves checkpoints and goes on from the last.
"""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import BertConfig, BertForMaskedLM, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

import sparseloader as sl
from sparseloader.integrations.huggingface import Trainer, masked_lm_inputs

PAD, MASK, CLS, EOS, FIRST_GENE = range(5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", help="raw counts, in anything that sparseloader.load reads")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=32, help="cells for each rank")
    parser.add_argument("--length", type=int, default=64, help="tokens for each cell")
    parser.add_argument("--genes", type=int, default=1000, help="use the most often detected")
    parser.add_argument("--out", type=Path, help="the folder for checkpoints and the model")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        pretrain(args, args.out or Path(scratch))


def pretrain(args: argparse.Namespace, folder: Path) -> None:
    every = max(1, args.steps // 5)
    settings = TrainingArguments(  # this picks the rank's GPU, so it comes before loading
        str(folder),
        max_steps=args.steps,
        learning_rate=5e-3,
        warmup_steps=args.steps // 20,
        logging_steps=every,
        save_steps=every,
        save_strategy="steps" if args.out else "no",
        save_total_limit=2,
        ddp_find_unused_parameters=False,
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
        disable_tqdm=True,
    )
    normalised = sl.load(args.file, device=settings.device).normalize_total(1e4)
    ranked = normalised / sl.ops.column_medians(normalised)
    detected = sl.ops.column_stats(normalised).nnz.cpu().numpy()
    genes = np.argsort(-detected, kind="stable")[: args.genes]
    ids = np.full(len(detected), -1)
    ids[genes] = FIRST_GENE + np.arange(len(genes))

    tokens = sl.Tokens(args.length, ids, start=[CLS], end=[EOS], pad=PAD, hide=0.15)
    train_rows, test_rows = sl.split(ranked, [0.9, 0.1])
    train = sl.SparseLoader(ranked, args.batch_size, shuffle=True, rows=train_rows, output=tokens)
    test = sl.SparseLoader(ranked, args.batch_size, rows=test_rows, output=tokens)

    set_seed(0)
    config = BertConfig(
        vocab_size=FIRST_GENE + len(genes),
        max_position_embeddings=args.length,
        pad_token_id=PAD,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    collator = partial(masked_lm_inputs, mask_token_id=MASK)
    trainer = Trainer(BertForMaskedLM(config), settings, collator, train, test)
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if folder.exists() else None)
    after = trainer.evaluate()["eval_loss"]
    if args.out:
        trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"held-out loss: {before:.3f} untrained, {after:.3f} after {args.steps} steps")
    trainer.end()


if __name__ == "__main__":
    main()
