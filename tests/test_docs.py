"""Every example in the manual runs, and every link in it leads somewhere."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sparseloader as sl
from sparseloader.bench.synthetic import labelled_counts
from sparseloader.store.views.transforms import Transforms

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """A page's runnable blocks, each padded so that a traceback gives the page's line numbers."""
    text = page.read_text()
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        before = text[: block.start(1)].splitlines()
        if not before[-2].startswith("<!-- not run: "):
            yield "\n" * len(before) + block[1]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name
)
@pytest.mark.filterwarnings(
    "default"
)  # the examples run Lightning and scvi-tools, which warn freely
def test_examples_run(page, tmp_path, monkeypatch):
    anndata = pytest.importorskip("anndata")
    matrix, labels = labelled_counts(600, 500, 60, n_labels=4)
    donors = np.array([f"donor{row % 6}" for row in range(600)])
    obs = pd.DataFrame(
        {"celltype": labels, "donor": donors}, [f"cell{i}" for i in range(600)], dtype="category"
    )
    var = pd.DataFrame(index=[f"gene{j}" for j in range(500)])
    obsm = {"X_pca": np.random.default_rng(0).normal(size=(600, 10)).astype(np.float32)}
    monkeypatch.chdir(tmp_path)
    anndata.AnnData(matrix, obs, var, obsm=obsm).write_h5ad("pbmc.h5ad")
    namespace = {"__name__": "example"}
    for code in examples(page):
        exec(compile(code, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_api_page_names_everything_public():
    text = (ROOT / "docs" / "api.md").read_text()
    members = [
        name
        for cls in (sl.CSRStore, Transforms, sl.SparseLoader)
        for name in vars(cls)
        if name[0] != "_"
    ]
    assert [
        name
        for name in [*sl.__all__, *sl.ops.__all__, *members]
        if not re.search(rf"\b{name}\b", text)
    ] == []
