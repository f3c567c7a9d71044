"""Accelerate and Hugging Face's Trainer give every row, or an error that names the way."""

from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

import sparseloader as sl
from tests.loader.stores import flat, labelled, rows_of
from tests.torchrun import torchrun

accelerate = pytest.importorskip("accelerate")

EVERY_ROW = list(range(103))
# With world_size=1 the split is Accelerate's alone, and these ways lose no row.
WHOLE_WAYS = ["dispatched", "dispatched from workers", "sharded", "sharded in workers", "stateful"]


def make(**options):
    return sl.SparseLoader(labelled()[0], 10, shuffle=True, **options)


def two_epochs(rank):
    loader = make(rank=rank, world_size=2)
    return rows_of(loader) + rows_of(loader)


def is_refusal(outcome):
    return "Iterate it as it is" in outcome.get("error", "")


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    job = Path(__file__).with_name("accelerate_job.py")
    return torchrun(job, folder=tmp_path_factory.mktemp("job"))


def test_two_ranks_follow_the_recipes(reports):
    for rank, report in enumerate(reports):
        whole, resumed = report["whole"], report["resumed"]
        assert whole["steps"] == two_epochs(rank)
        assert whole["gathered"] == EVERY_ROW
        np.testing.assert_allclose(whole["rates"], np.linspace(0.01, 0, 13)[1:], atol=1e-12)
        assert (resumed["steps"], resumed["rates"]) == (whole["steps"][8:], whole["rates"][8:])
        assert resumed["weights"] == reports[0]["whole"]["weights"]


def test_two_ranks_both_refuse_to_be_split_again(reports):
    for report in reports:
        outcomes = report["refused"] | {
            (name, way): outcome
            for name, ways in report["prepared"].items()
            for way, outcome in ways.items()
            if not (name.startswith("alone") and way in WHOLE_WAYS)
        }
        assert len(outcomes) == 29
        assert [case for case, outcome in outcomes.items() if not is_refusal(outcome)] == []


@pytest.mark.parametrize("way", WHOLE_WAYS)
def test_two_ranks_of_a_loader_that_leaves_the_split_to_accelerate(reports, way):
    even, padded = (
        [r["prepared"][name][way] for r in reports] for name in ("alone, even", "alone")
    )
    assert flat(*(rank["rows"] for rank in even)) == list(range(100))
    assert [rank["warnings"] for rank in even] == [[], []]
    assert sorted(set(flat(*(rank["rows"] for rank in padded)))) == EVERY_ROW
    assert [["repeat rows" in text for text in rank["warnings"]] for rank in padded] == [[True]] * 2


def test_two_ranks_of_a_trainer_that_is_given_the_loader(reports):
    for rank, report in enumerate(reports):
        assert report["trainer"] == {"rows": two_epochs(rank), "warnings": []}
        assert report["trainer, resumed"] == two_epochs(rank)[6:]


@pytest.fixture(params=[True, False], ids=["dispatched", "not dispatched"])
def prepare(request):
    configuration = accelerate.DataLoaderConfiguration(dispatch_batches=request.param)
    accelerator = accelerate.Accelerator(dataloader_config=configuration)
    return lambda loader: accelerator.prepare(DataLoader(loader, batch_size=None))


def test_one_process_keeps_the_epoch_that_was_loaded_or_set(prepare):
    direct, loader = make(), make()
    prepared = prepare(loader)
    assert rows_of(prepared) == rows_of(direct)
    direct.set_epoch(3)
    list(islice(direct, 4))
    state = direct.state_dict()
    direct.load_state_dict(state)
    loader.load_state_dict(state)
    assert [rows_of(prepared), rows_of(prepared)] == [rows_of(direct), rows_of(direct)]
    assert loader.state_dict() == direct.state_dict()
    loader.set_epoch(0)
    assert rows_of(prepared) == rows_of(make())


def test_one_process_warns_of_a_state_that_is_ahead(prepare):
    loader = make()
    list(islice(prepare(loader), 3))
    with pytest.warns(UserWarning, match="reads ahead"):
        assert loader.state_dict()["position"] > 30
