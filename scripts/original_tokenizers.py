"""Runs the foundation models' own code on some cells, for compare_tokens.py.

Each function does what needs doing once, and returns another that makes an epoch's batches.
"""

import importlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import anndata
import numpy as np
import pandas as pd
import scanpy  # noqa: F401  (before any module is stood in for)
import scipy.sparse as sp
import torch
from tokenizers import Tokenizer, models
from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

VERSIONS = {
    "helical": "3.1.4",
    "modelgenerator": "0.1.3.post0",
    "scgpt": "0.2.4",
    "tahoe_x1": "1.0.0",
    "transcriptformer": "0.6.1",
    "uce_model": "0.1.4",
}
PAD, MASKED, CLS, EOS = range(4)
SPECIAL = {"<pad>": PAD, "<mask>": MASKED, "<cls>": CLS, "<eos>": EOS}
BATCH_SIZE = 64

Epoch = Callable[[], Iterator[dict[str, Any]]]


@dataclass
class Cells:
    counts: sp.csr_matrix
    genes: list[str]
    vocabulary: dict[str, int]

    @property
    def ids(self) -> np.ndarray:
        """Each column's token id, or -1."""
        return np.array([self.vocabulary.get(gene, -1) for gene in self.genes])

    def known(self) -> tuple[sp.csr_matrix, np.ndarray]:
        """The columns that have an id, and those ids."""
        ids = self.ids
        return self.counts[:, ids >= 0].sorted_indices(), ids[ids >= 0]

    def to_anndata(self) -> anndata.AnnData:
        var = pd.DataFrame({"ensembl_id": self.genes}, index=self.genes)
        return anndata.AnnData(self.counts.copy(), var=var)

    def batches(self) -> Iterator[range]:
        rows = range(self.counts.shape[0])
        return (rows[start : start + BATCH_SIZE] for start in rows[::BATCH_SIZE])


def install(folder: Path) -> None:
    """Put the packages in `folder`, without their dependencies, and that on the import path."""
    absent = [
        f"{name}=={version}"
        for name, version in VERSIONS.items()
        if not (folder / f"{name}-{version}.dist-info").exists()
    ]
    if absent:
        options = ["--no-deps", "--ignore-requires-python", "--upgrade", "--target", str(folder)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *absent], check=True)
    sys.path.append(str(folder))


def _module(name: str, unused: tuple[str, ...] = ()) -> Any:
    """One module, without running its packages' `__init__.py`, which import whole models.

    Mocks stand in for the modules in `unused`, which it imports for work that isn't asked of it.
    """
    parts = name.split(".")
    for package in (".".join(parts[:end]) for end in range(1, len(parts))):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            sys.modules[package] = bare = ModuleType(package)
            bare.__path__, bare.logger = spec.submodule_search_locations, MagicMock()
    sys.modules.update({other: MagicMock() for other in unused})
    try:
        return importlib.import_module(name)
    finally:
        for other in unused:
            del sys.modules[other]


def geneformer_tokens(
    cells: Cells, length: int, medians: np.ndarray, folder: Path
) -> Callable[[], list[np.ndarray]]:
    module = _module("helical.models.geneformer.geneformer_tokenizer", ("datasets",))
    module.Dataset.from_dict = dict
    files = {
        "gene_median_file": dict(zip(cells.genes, medians.tolist(), strict=True)),
        "token_dictionary_file": SPECIAL | cells.vocabulary,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    tokenizer = module.TranscriptomeTokenizer(
        model_input_size=length,
        special_token=True,
        collapse_gene_ids=False,
        gene_mapping_file=None,
        **{name: folder / name for name in files},
    )
    adata = cells.to_anndata()
    return lambda: tokenizer.create_dataset(*tokenizer.tokenize_anndata(adata))["input_ids"]


def geneformer_masking(cells: Cells, tokens: Callable[[], list[np.ndarray]]) -> Epoch:
    words = Tokenizer(models.WordLevel(SPECIAL | cells.vocabulary))
    special = {f"{name[1:-1]}_token": name for name in SPECIAL}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, **special)
    collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.15)

    def epoch() -> Iterator[dict[str, Any]]:
        made = tokens()
        for rows in cells.batches():
            yield collator([{"input_ids": made[row].tolist()} for row in rows])

    return epoch


def scgpt(cells: Cells, length: int) -> Epoch:
    module = _module("scgpt.data_collator")
    return _collated(cells, module.DataCollator(pad_token_id=PAD, pad_value=-2, max_length=length))


def tahoe_x1(cells: Cells, length: int) -> Epoch:
    unused = ("composer", "composer.utils", "tahoe_x1.tokenizer", "tahoe_x1.utils")
    collator = _module("tahoe_x1.data.collator", unused).DataCollator(
        SimpleNamespace(get_stoi=lambda: SPECIAL | cells.vocabulary),
        pad_token_id=PAD,
        pad_value=-2,
        mlm_probability=0.5,
        max_length=length,
    )
    return _collated(cells, collator)


def _collated(cells: Cells, collator: Callable[..., Any]) -> Epoch:
    """Both models train from files that hold each cell's ids and counts, after a `cls`."""
    counts, ids = cells.known()
    genes = [torch.from_numpy(np.r_[CLS, ids[row.indices]]) for row in counts]
    values = [torch.from_numpy(np.r_[-2, row.data]).float() for row in counts]
    return lambda: (
        collator([{"genes": genes[row], "expressions": values[row].clone()} for row in rows])
        for rows in cells.batches()
    )


def uce(
    cells: Cells, length: int, chromosome: np.ndarray, position: np.ndarray, folder: Path
) -> Epoch:
    module, (counts, ids) = _module("uce.eval_data"), cells.known()
    settings = SimpleNamespace(
        sample_size=length,
        pad_length=1536,
        pad_token_idx=PAD,
        cls_token_idx=CLS,
        chrom_token_right_idx=EOS,
        CHROM_TOKEN_OFFSET=len(chromosome),
    )
    counts.astype(np.int64).toarray().tofile(folder / "cells_counts.npz")
    files = [folder / name for name in ("ids", "chromosomes", "positions")]
    torch.save({"cells": torch.from_numpy(ids)}, files[0])
    pd.to_pickle({"cells": chromosome[ids]}, files[1])
    pd.to_pickle({"cells": position[ids]}, files[2])
    shapes = {"cells": counts.shape}
    dataset = module.MultiDatasetSentences(["cells"], shapes, settings, *files, f"{folder}/")
    collator = module.MultiDatasetSentenceCollator(settings)
    batches = lambda: (collator([dataset[row] for row in rows]) for rows in cells.batches())  # noqa: E731
    return lambda: ({"sentence": made[0].long(), "mask": made[1].bool()} for made in batches())


def transcriptformer(cells: Cells, length: int) -> Epoch:
    module, adata = _module("transcriptformer.data.dataloader"), cells.to_anndata()
    vocabulary = {"[PAD]": PAD, "unknown": MASKED} | cells.vocabulary

    def epoch() -> Iterator[dict[str, Any]]:
        data = module.AnnDataset([adata], vocabulary, max_len=length, clip_counts=30).data
        yield {"gene_token_indices": data.gene_token_indices, "gene_counts": data.gene_counts}

    return epoch


def scfoundation(cells: Cells) -> Epoch:
    package = "modelgenerator.huggingface_models.scfoundation"
    module = _module(f"{package}.load_scfoundation", (f"{package}.pretrainmodels",))
    module.pd = pd  # which it uses without importing
    frame = pd.DataFrame(cells.counts.toarray(), columns=cells.genes)
    counts = module.main_gene_selection(frame, list(cells.vocabulary))[0].to_numpy()
    config = {"pad_token_id": 103, "seq_len": counts.shape[1] + 2}

    def epoch() -> Iterator[dict[str, Any]]:
        for rows in cells.batches():
            part = counts[rows.start : rows.stop]
            totals = part.sum(1, keepdims=True)
            columns = [np.log1p(part / totals * 1e4), np.full_like(totals, 4), np.log10(totals)]
            x = torch.from_numpy(np.hstack(columns)).float()
            values, ids, padding, *_ = module.getEncoerDecoderData(x, x, config)
            yield {"x": values, "encoder_position_gene_ids": ids, "padding_label": padding}

    return epoch
