"""Our Trainer gives every row once, resumes exactly, and scores as one pass of plain torch does."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import sparseloader as sl
from tests.loader.stores import flat, labelled, rows_of, shard_of
from tests.torchrun import torchrun

transformers = pytest.importorskip("transformers")

from sparseloader.integrations.huggingface import Trainer, masked_lm_inputs  # noqa: E402
from tests.integrations import huggingface_runs as runs  # noqa: E402
from tests.integrations.huggingface_runs import (  # noqa: E402
    MASK,
    N_ROWS,
    SAVED_AT,
    Classifier,
    arguments,
    bert,
    loader_of,
    tokens_of,
    train,
)

EVERY_ROW = list(range(N_ROWS))
STORE, DENSE = labelled()
LABELS = torch.arange(N_ROWS) % 7 % 3
SAVED = f"checkpoint-{SAVED_AT}"
shuffled = partial(loader_of, STORE, shuffle=True)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("job")


@pytest.fixture(scope="module")
def one_rank(folder):
    return train(shuffled(), folder / "one")


@pytest.fixture(scope="module")
def reports(folder, one_rank):
    return torchrun(Path(runs.__file__), folder=folder)


def epochs(loader, n=2):
    return [batch for _ in range(n) for batch in rows_of(loader)]


def true_logits():
    with torch.no_grad():
        return Classifier().eval()(DENSE.float(), None)["logits"]


def masked_loss(model):
    """Over all the hidden tokens at once."""
    ids, _, mask, hidden = next(iter(tokens_of(STORE, N_ROWS)))["X"]
    logits = model.eval()(torch.where(hidden, MASK, ids), mask.long()).logits
    return cross_entropy(logits[hidden], ids[hidden])


def true_masked_loss():
    return masked_loss(bert()).item()


def assert_is_the_true_step(loss, gradient):
    model = bert()
    expected = torch.autograd.grad(masked_loss(model), list(model.parameters()))
    np.testing.assert_allclose(gradient, torch.cat([g.flatten() for g in expected]), atol=1e-6)
    assert loss == pytest.approx(true_masked_loss(), rel=1e-5)


def test_two_ranks_that_accumulate_get_the_gradient_of_one_large_batch(reports):
    for report in reports:
        for step in report["one step"]:
            assert_is_the_true_step(*step)


@pytest.mark.parametrize("kind", runs.BERTS)
def test_accumulating_batches_of_which_some_hide_nothing(kind):
    assert_is_the_true_step(*runs.one_step(STORE, 1, 1, kind))


@pytest.mark.parametrize("run", ["plain", "accumulated", "tokens"])
def test_two_ranks_get_every_row_once_and_each_epoch_in_its_own_order(reports, run):
    ranks = [report[run][0]["rows"] for report in reports]
    half = len(ranks[0]) // 2
    first, second = [rows[:half] for rows in ranks], [rows[half:] for rows in ranks]
    assert flat(*first) == flat(*second) == EVERY_ROW
    assert flat(first[0]) != flat(second[0])


def test_two_ranks_go_through_their_own_shards(reports):
    for rank, report in enumerate(reports):
        expected = epochs(sl.SparseLoader(shard_of(STORE, rank, 2), 10, shuffle=True))
        assert report["shards"][0]["rows"] == expected


@pytest.mark.parametrize(
    ("run", "skipped", "steps"),
    [
        ("plain", 4, 12),
        ("accumulated", 12, 10),
        ("shards", 4, 12),
        ("max_steps", 4, 15),
        ("tokens", 4, 12),
    ],
)
def test_two_ranks_resume_exactly_without_making_the_batches_before(reports, run, skipped, steps):
    for report in reports:
        whole, resumed = report[run]
        assert resumed == whole | {"rows": whole["rows"][skipped:]}
        assert (resumed["steps"], resumed["weights"]) == (steps, reports[0][run][0]["weights"])


def test_two_ranks_go_on_from_one(reports, one_rank):
    ranks = [report["from one rank"] for report in reports]
    rest = 4  # steps for the 63 rows that are left
    assert flat(one_rank["rows"][:SAVED_AT], *(r["rows"][:rest] for r in ranks)) == EVERY_ROW
    assert flat(*(r["rows"][rest:] for r in ranks)) == EVERY_ROW
    assert [(r["steps"], r["rate"]) for r in ranks] == [(SAVED_AT + rest + 6, 0)] * 2


@pytest.mark.parametrize(("batch_size", "every"), [(10, 1), (7, 3), (10, 2), (200, 1)])
def test_one_rank_goes_on_from_two(reports, folder, batch_size, every):
    before = [report["plain"][0]["rows"][:SAVED_AT] for report in reports]
    saved = folder / "plain" / SAVED
    run = train(shuffled(batch_size), "runs", saved, gradient_accumulation_steps=every)
    rest, whole = -(-23 // batch_size), -(-N_ROWS // batch_size)
    assert flat(*before, run["rows"][:rest]) == flat(run["rows"][rest:]) == EVERY_ROW
    assert (run["steps"], run["rate"]) == (SAVED_AT - (-rest // every) - (-whole // every), 0)


def test_the_parts_of_one_model_get_the_same_rows(reports):
    assert [report["tensor parallel"] for report in reports] == [epochs(shuffled())] * 2


@pytest.mark.parametrize(
    ("case", "rows"),
    [
        *(
            (case, EVERY_ROW)
            for case in ["uneven", "shuffled", "shards", "alone", "tensor parallel"]
        ),
        ("batches of one", [0, 1, 2, 3, 4]),
        ("one row", [7]),
        ("chosen rows", [9, 3, 50, 4, 8]),
    ],
)
def test_two_ranks_predict_each_row_once_and_in_order(reports, case, rows):
    logits, labels = true_logits()[rows], LABELS[rows]
    for report in reports:
        found = report["predicted"][case]
        np.testing.assert_allclose(found["logits"], logits, atol=1e-5)
        assert found["labels"] == labels.tolist()
        metrics = found["metrics"]
        assert metrics["test_loss"] == pytest.approx(cross_entropy(logits, labels).item())
        assert metrics["test_accuracy"] == (logits.argmax(1) == labels).numpy().mean()
        assert metrics["test_n"] == len(rows)


def test_two_ranks_gather_flags_and_unequal_widths(reports):
    expected = true_logits()
    hits = (expected.argmax(1) == LABELS).tolist()
    expected[100:, 2] = expected[102, 1] = -100  # the last batches have two rows and one
    for report in reports:
        assert report["ragged"][0] == hits
        np.testing.assert_allclose(report["ragged"][1], expected, atol=1e-5)


def test_two_ranks_weigh_a_masked_loss_by_its_hidden_tokens(reports):
    hidden = next(iter(tokens_of(STORE, N_ROWS)))["X"].hidden
    assert not hidden.any(1).all()  # so some batches of one row have no loss
    for report in reports:
        losses = [report["masked"][f"eval_{name}_loss"] for name in ("large", "small", "split")]
        assert losses == pytest.approx([true_masked_loss()] * 3)


@pytest.mark.parametrize(
    ("case", "remedy"),
    [
        ("alone", "without rank and world_size"),
        ("shard alone", "without rank and world_size"),
        ("one row", "1 rows can't be cut"),
        ("shard of a split model", "without shard="),
        ("now shards", "ignore_data_skip=True"),
        ("stock", "sparseloader.integrations.huggingface.Trainer"),
    ],
)
def test_two_ranks_both_refuse_what_would_lose_or_repeat_rows(reports, case, remedy):
    for report in reports:
        assert remedy in report["refused"][case]


@pytest.mark.parametrize("step", [5, 6, 7, 12])
def test_resuming_around_the_end_of_an_epoch(step):
    options = {"gradient_accumulation_steps": 2}  # 11 batches make 6 steps
    whole = train(shuffled(), "runs", save_steps=1, **options)
    resumed = train(shuffled(), "runs", f"runs/checkpoint-{step}", **options)
    assert resumed == whole | {"rows": whole["rows"][2 * step - step // 6 :]}


def test_a_finished_run_takes_no_further_step():
    whole = train(shuffled(), "runs", max_steps=SAVED_AT)
    assert train(shuffled(), "runs", f"runs/{SAVED}", max_steps=SAVED_AT) == whole | {"rows": []}


def test_a_checkpoint_without_the_loaders_state_resumes_by_its_step():
    whole = train(shuffled(), "runs")
    Path("runs", SAVED, "sparseloader_state.json").unlink()
    assert train(shuffled(), "runs", f"runs/{SAVED}") == whole | {"rows": whole["rows"][SAVED_AT:]}


def test_a_checkpoint_within_a_step_repeats_that_steps_batches():
    class Interrupted(Trainer):
        def training_step(self, *arguments):
            if self.state.global_step == 3:
                self._save_checkpoint(self.model, None)  # as enable_jit_checkpoint does
            return super().training_step(*arguments)

    whole = train(shuffled(), "runs", kind=Interrupted)
    assert train(shuffled(), "runs", "runs/checkpoint-3")["rows"] == whole["rows"][3:]


def test_another_loader_can_only_start_the_epoch_again(one_rank, folder):
    saved = folder / "one" / SAVED
    with pytest.raises(ValueError, match="ignore_data_skip=True"):
        train(shuffled(seed=1), "runs", saved)
    run = train(shuffled(seed=1), "runs", saved, ignore_data_skip=True)
    assert run["rows"] == epochs(shuffled(seed=1))


def test_an_epoch_whose_rest_is_dropped_is_over(one_rank, folder):
    fresh = shuffled(100, drop_last=True)
    fresh.set_epoch(1)
    run = train(shuffled(100, drop_last=True), "runs", folder / "one" / SAVED)
    assert run["rows"] == rows_of(fresh)


def test_evaluating_on_the_training_loader_neither_moves_it_nor_changes_its_tokens():
    loader, model = shuffled(), Classifier()
    list(loader)
    args = arguments(eval_strategy="steps", eval_steps=3)
    trainer = Trainer(model, args, train_dataset=loader, eval_dataset=loader)
    trainer.train()
    assert model.seen == epochs(shuffled())
    trainer = Trainer(bert(), arguments(), eval_dataset=tokens_of(STORE))
    losses = [trainer.evaluate()["eval_loss"] for _ in range(2)]
    assert losses == pytest.approx([true_masked_loss()] * 2)


def test_the_options_of_evaluation():
    logits, seen = true_logits(), []
    options = {
        "preprocess_logits_for_metrics": lambda logits, labels: (logits.argmax(1), logits),
        "compute_metrics": lambda result: seen.append(result) or {},
    }
    model = Classifier()
    model.main_input_name = "X"
    args = arguments(include_for_metrics=["inputs", "loss"])
    assert "eval_a_loss" in Trainer(model, args, **options).evaluate({"a": shuffled()})
    assert seen[0].predictions[0].tolist() == logits.argmax(1).tolist()
    np.testing.assert_array_equal(seen[0].inputs, DENSE)
    assert seen[0].losses.mean() == pytest.approx(cross_entropy(logits, LABELS).item())

    trainer = Trainer(model, arguments(eval_do_concat_batches=False))
    assert list(map(len, trainer.predict(loader_of(STORE, 50)).predictions)) == [50, 50, 3]

    def count(result, compute_result):
        seen.append((len(result.label_ids), compute_result))
        return {"calls": len(seen)}

    seen.clear()
    trainer = Trainer(model, arguments(batch_eval_metrics=True), compute_metrics=count)
    assert trainer.evaluate(loader_of(STORE, 50))["eval_calls"] == 3
    assert seen == [(50, False), (50, False), (3, True)]


def test_predicting_without_labels_from_batches_that_are_stores():
    def collate(batch):
        return {"X": batch["X"][:], "index": batch["index"]}

    loader = sl.SparseLoader(STORE, 101, output="store")
    predictions, labels, metrics = Trainer(Classifier(), arguments(), collate).predict(loader)
    np.testing.assert_allclose(predictions, true_logits(), atol=1e-5)
    assert (labels, "test_loss" in metrics) == (None, False)


def test_sets_of_rows():
    def collate(batch):
        labels = batch["labels"].masked_fill(~batch["mask"], -100).flatten()
        return {"X": batch["X"].flatten(0, 1), "index": batch["index"], "labels": labels}

    loader = shuffled(3, sampler=sl.Sets("kind", 8))
    trainer = Trainer(Classifier(), arguments(), collate, loader, loader)
    expected = cross_entropy(true_logits(), LABELS).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected)
    trainer.train()
    assert trainer.model.seen == epochs(shuffled(3, sampler=sl.Sets("kind", 8)))


def test_predictions_of_unequal_widths_are_padded():
    trainer = Trainer(Classifier(), arguments())
    trainer.preprocess_logits_for_metrics = lambda logits, labels: logits[:, : len(logits)]
    predictions = trainer.predict(loader_of(STORE, 101)).predictions
    assert (predictions == -100).nonzero()[0].tolist() == [101, 102]


class Recorder(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def note(self, **inputs):
        self.inputs = inputs
        return {"loss": self.weight.sum(), "logits": self.weight.expand(N_ROWS, 1)}


def test_without_a_collator_tokens_and_labels_get_the_usual_names():
    class Model(Recorder):
        def forward(self, input_ids, attention_mask, labels):
            return self.note(ids=input_ids, mask=attention_mask, labels=labels)

    options = {"obs": {"label": "kind"}, "categories": {"label": ["a", "b", "c"]}}
    store = STORE.take(EVERY_ROW)
    store.obs.loc[store.obs.index[5], "kind"] = None
    model, loader = Model(), tokens_of(store, N_ROWS, hide=0, **options)
    Trainer(model, arguments()).evaluate(loader)
    tokens = next(iter(loader))["X"]
    assert model.inputs["ids"].equal(tokens.ids)
    assert model.inputs["mask"].equal(tokens.mask.long())
    assert model.inputs["labels"].equal(LABELS.index_fill(0, torch.tensor(5), -100))


def test_a_model_can_take_the_tokens_whole():
    class Model(Recorder):
        def forward(self, X):
            return self.note(X=X)

    model, loader = Model(), tokens_of(STORE, N_ROWS)
    Trainer(model, arguments(max_steps=1), train_dataset=loader).train()
    assert model.inputs["X"].hidden.equal(next(iter(tokens_of(STORE, N_ROWS)))["X"].hidden)


def test_what_needs_a_collator_says_so():
    with pytest.raises(ValueError, match="takes none of the loader's matrices: 'X'"):
        Trainer(bert(), arguments()).evaluate(loader_of(STORE))
    model = bert()
    model.config.mask_token_id = None
    with pytest.raises(ValueError, match="mask_token_id"):
        Trainer(model, arguments()).evaluate(tokens_of(STORE))
    trainer = Trainer(model, arguments(), partial(masked_lm_inputs, mask_token_id=MASK))
    assert trainer.evaluate(tokens_of(STORE))["eval_loss"] == pytest.approx(true_masked_loss())
    with pytest.raises(TypeError, match="no tokens under 'X'"):
        trainer.evaluate(loader_of(STORE))


def test_arguments_that_disagree_with_the_loader():
    args = arguments(per_device_train_batch_size=32, per_device_eval_batch_size=10)
    trainer = Trainer(Classifier(), args, train_dataset=shuffled())
    with pytest.warns(UserWarning, match="per_device_train_batch_size is 32"):
        trainer.train()
    assert trainer.model.seen == epochs(shuffled())
    assert (trainer.state.train_batch_size, args.per_device_train_batch_size) == (10, 32)
    trainer.evaluate(shuffled())
    with pytest.warns(UserWarning, match="drop_last=True"):
        Trainer(Classifier(), arguments(dataloader_drop_last=True)).evaluate(shuffled())
    with pytest.raises(ValueError, match="auto_find_batch_size"):
        train(shuffled(), "runs", auto_find_batch_size=True)
    with pytest.raises(ValueError, match="makes no batch: it has 103 rows"):
        train(shuffled(200, drop_last=True), "runs")


def test_other_datasets_are_treated_as_by_the_base_class():
    rows = [{"X": DENSE[row].float(), "index": row, "labels": LABELS[row]} for row in range(20)]
    results = []
    for kind in (Trainer, transformers.Trainer):
        trainer = kind(Classifier(), arguments(), train_dataset=rows, eval_dataset=rows)
        trainer.train()
        results.append((trainer.model.seen, trainer.evaluate()["eval_loss"]))
    assert results[0] == results[1]


def test_the_base_class_in_one_process_points_to_ours():
    args = arguments(per_device_train_batch_size=2, dataloader_pin_memory=False)
    stock = transformers.Trainer(Classifier(), args, train_dataset=shuffled())
    with pytest.warns(UserWarning, match="sparseloader.integrations.huggingface.Trainer"):
        next(iter(stock.get_train_dataloader()))
