import numpy as np
import pytest

import sparseloader as sl
from tests.loader import screens
from tests.loader.stores import flat, labelled, rows_of
from tests.torchrun import torchrun

pytest.importorskip("lightning")

from tests.integrations import lightning_job
from tests.integrations.lightning_job import Recorder, bare, data, fit, saver, trainer

pytestmark = [
    pytest.mark.filterwarnings("ignore:GPU available but not used"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
]


@pytest.fixture
def store():
    return labelled()[0]


def test_fit_gives_the_loaders_own_epochs(device):
    store, _ = labelled(device=device)
    result = fit(data(store, stratify="kind", seed=3), accelerator=device.type)
    train, validation = sl.split(store, (0.8, 0.2), stratify="kind", seed=3)
    loader = sl.SparseLoader(store, 20, shuffle=True, seed=3, rows=train)
    assert result["trained"] == rows_of(loader) + rows_of(loader) + rows_of(loader)
    assert np.concatenate(result["validated"]).tolist() == validation.tolist() * 3


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`, callbacks")
@pytest.mark.parametrize(
    ("when", "options"),
    [
        ({"every_n_train_steps": 1}, {}),
        ({"save_on_train_epoch_end": True}, {}),
        ({"save_on_train_epoch_end": False}, {}),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 2}),
        ({"every_n_train_steps": 1}, {"limit_train_batches": 3}),
    ],
    ids=["step", "epoch", "validation", "mid-epoch validation", "short epochs"],
)
def test_the_same_batches_and_weights_follow_every_checkpoint(store, tmp_path, when, options):
    whole = fit(data(store), callbacks=saver(tmp_path, **when), **options)
    checkpoints = list(tmp_path.glob("*.ckpt"))
    assert len(checkpoints) >= 3
    for checkpoint in checkpoints:
        resumed = fit(data(store), checkpoint, **options)
        assert resumed["trained"] == whole["trained"][int(checkpoint.stem) :], checkpoint.stem
        assert resumed["weights"] == whole["weights"]


@pytest.mark.filterwarnings(
    "ignore:Be aware that when using `ckpt_path`, callbacks",
    "ignore:Your `IterableDataset` has `__len__` defined",
    "ignore:You defined a `validation_step` but have no",
    "ignore:Length of IterableDataset",  # the DataLoader counts on from the finished epoch
    "ignore:This DataLoader will create",
    "ignore:.*multi-threaded, use of fork:DeprecationWarning",
    "ignore:.*set_vital",
)
def test_workers_resume_through_a_stateful_dataloader(store, tmp_path):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def source():
        loader = sl.SparseLoader(store, 20, shuffle=True, obs=["kind", "number"])
        return stateful(loader, None, num_workers=2, multiprocessing_context="fork")

    whole = fit(source(), callbacks=saver(tmp_path, every_n_train_steps=3))
    for step in (3, 6):  # in an epoch, and at its last batch
        assert fit(source(), tmp_path / f"{step}.ckpt")["trained"] == whole["trained"][step:]


def test_bare_loaders_need_no_data_module(store):
    options = {"batch_size": 50, "shuffle": True, "obs": ["kind", "number"]}
    model, reference = Recorder(), sl.SparseLoader(store, **options)
    validation = sl.SparseLoader(store, rows=[5, 6], obs="number")
    trainer().fit(model, sl.SparseLoader(store, **options), validation)
    assert model.trained == [rows for _ in range(3) for rows in rows_of(reference)]
    assert model.validated == [[5, 6]] * 3


@pytest.mark.filterwarnings("ignore:You defined a `validation_step` but have no")
@pytest.mark.parametrize("split", [(1,), (1, 0, 0)])
def test_no_validation_part(store, split):
    result = fit(data(store, 200, split=split))
    assert (flat(result["trained"][:1]), result["validated"]) == (list(range(103)), [])


@pytest.mark.filterwarnings("ignore:Total length of `list` across ranks is zero")
def test_given_rows_and_options_for_training_only(store):
    module = data(lambda: store, 8, split=(range(50), [], slice(90, None)), drop_last=True)
    model, runner = Recorder(), trainer()
    runner.fit(model, module)
    assert (len(model.trained), model.validated) == (18, [])
    assert max(flat(model.trained)) == 49
    runner.test(model, module, verbose=False)
    assert flat(model.validated) == list(range(90, 103))
    assert np.concatenate(runner.predict(model, module)).tolist() == list(range(103))
    assert module.categories == {"kind": ["a", "b", "c"]}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"split": 0.1}, ValueError, "one to three"),
        ({"split": ([0], [1]), "groups": "kind"}, ValueError, "fractions"),
        ({"rows": [0]}, TypeError, "`split`"),
        ({"num_workers": 2}, TypeError, "doesn't take 'num_workers'"),
    ],
)
def test_bad_arguments(store, options, error, message):
    with pytest.raises(error, match=message):
        data(store, **options)


@pytest.mark.filterwarnings(
    "ignore:You requested to overfit", "ignore:You defined a `validation_step` but have no"
)
@pytest.mark.parametrize("options", [{}, {"balance": "kind"}], ids=["shuffled", "balanced"])
@pytest.mark.parametrize("source", [data, bare])
def test_overfit_batches_are_the_same_each_epoch(store, source, options):
    first = fit(source(store, **options))["trained"][:2]
    assert fit(source(store, **options), overfit_batches=2)["trained"] == first * 3


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return torchrun(lightning_job.__file__, folder=tmp_path_factory.mktemp("job"))


def test_two_ranks_train_and_resume_mid_epoch(reports):
    for kind in ("whole", "shard"):
        first = [report[kind]["first"] for report in reports]
        assert [len(rank["trained"]) for rank in first] == [15, 15]
        held_out = sorted(set(flat(*(rank["validated"] for rank in first))))
        for start in (0, 5, 10):
            epoch = (rank["trained"][start : start + 5] for rank in first)
            assert flat(*epoch, [held_out]) == list(range(103))
        for report, whole in zip(reports, first, strict=True):
            resumed = report[kind]["resumed"]
            assert resumed["trained"] == whole["trained"][7:]
            assert resumed["weights"] == first[0]["weights"]


@pytest.mark.filterwarnings("ignore:You defined a `validation_step` but have no")
def test_two_ranks_of_one_model_get_the_rows_of_one_process(reports, store):
    module, loader = fit(data(store)), fit(bare(store))
    for report in reports:
        tensor = report["tensor"]
        assert tensor["module"] == report["one device"][0] == module
        assert tensor["bare"] == tensor["workers"] == report["one device"][1] == loader
        assert "Load it without shard=" in tensor["shard"]
    assert flat(*(report["tensor"]["data"]["trained"][:3] for report in reports)) == list(
        range(103)
    )


def test_two_ranks_overfit_rows_of_their_own(reports):
    trained = [report["overfit"]["trained"] for report in reports]
    assert all(rank == rank[:2] * 3 for rank in trained)
    assert len(set(flat(*trained))) == 80


def test_two_ranks_under_fabric(reports, store):
    for rank, report in enumerate(reports):
        loader = bare(store, rank=rank, world_size=2)
        assert report["fabric"] == [rows_of(loader), rows_of(loader)]
        assert report["fabric, tensor"] == rows_of(bare(store))


class SetRecorder(Recorder):
    def training_step(self, batch):
        self.trained += screens.units_of([batch])
        return self.linear(batch["X"] - batch["control"]["X"])[batch["mask"]].square().mean()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated += batch["index"][batch["mask"]].tolist()


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`, callbacks")
def test_sets_with_held_out_perturbations(tmp_path):
    def run(checkpoint=None, **options):
        sets, model = sl.Sets("pert", 4, control=screens.CONTROL), SetRecorder()
        module = data(
            screens.screen(),
            8,
            obs="pert",
            groups="pert",
            sampler=sets,
            balance="pert",
            shares="equal",
        )
        trainer(**options).fit(model, datamodule=module, ckpt_path=checkpoint)
        return model, module

    whole, module = run(callbacks=saver(tmp_path, every_n_train_steps=2))
    train, validation, _ = module.rows
    assert sorted(whole.validated) == sorted(validation.tolist() * 3)
    assert set(flat(whole.trained)) <= set(train)
    perts = screens.OBS["pert"]
    assert set(perts[train]) & set(perts[validation]) == {"ctrl"}
    assert run(tmp_path / "2.ckpt")[0].trained == whole.trained[16:]


def test_held_out_groups_keep_their_own_controls():
    sets, plates = sl.Sets("pert", 4, control=screens.CONTROL), screens.OBS["plate"]
    module = data(screens.screen(), 8, obs="pert", groups="plate", sampler=sets)
    train, validation, _ = module.rows
    assert set(plates[train]).isdisjoint(plates[validation])
    assert len(module.val_dataloader())


def test_a_function_makes_each_parts_sampler(store):
    class Pairs:
        def __init__(self, rows):
            self.pairs = np.c_[rows[:-1], rows[1:]]

        def __len__(self):
            return len(self.pairs)

        def rows(self, units, epoch):
            return self.pairs[units]

    module = data(store, 200, sampler=Pairs)
    (batch,) = module.val_dataloader()
    assert batch["index"][:, 1].tolist() == module.rows[1][1:].tolist()
    assert module.categories == {"kind": ["a", "b", "c"]}
