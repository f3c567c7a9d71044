"""DataLoader workers give the batches of a loader without them, and resume like one."""

import copy
import time
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import sparseloader as sl
from tests.loader.stores import flat, labelled, rows_of

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:.*set_vital"),
]


def make(batch_size=10, **options):
    store, _ = labelled(103, 2100)
    return sl.SparseLoader(store.log1p(), batch_size, shuffle=True, obs=["kind"], **options)


def epochs_of(loader, count=4):
    return [rows_of(loader) for _ in range(count)]


def wrap(loader, workers=2, kind=DataLoader, context="fork", **options):
    context = context if workers else None
    return kind(loader, None, num_workers=workers, multiprocessing_context=context, **options)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_the_same_batches_epoch_after_epoch(context, persistent):
    direct, inner = make(), make()
    expected = [list(direct) for _ in range(2)]  # so this process has used its threads
    wrapped = wrap(inner, context=context, persistent_workers=persistent)
    torch.testing.assert_close([list(wrapped) for _ in range(2)], expected, rtol=0, atol=0)
    assert inner.state_dict() == direct.state_dict()
    assert rows_of(inner) == rows_of(direct)


@pytest.mark.filterwarnings("ignore:Sparse (CSR tensor support|invariant checks)")
@pytest.mark.parametrize(
    "options",
    [
        {"output": "csr"},
        {"output": "ranked", "max_length": 50},
        {"balance": "kind", "rank": 1, "world_size": 2, "min_batch_size": 8},
        {"batch_size": 60},  # fewer steps than workers
    ],
    ids=lambda options: str(next(iter(options.items()))),
)
def test_other_kinds_of_loader(options):
    direct, wrapped = make(**options), wrap(make(**options), 3)
    for _ in range(2):
        torch.testing.assert_close(list(wrapped), list(direct), rtol=0, atol=0)


@pytest.mark.parametrize("persistent", [False, True])
def test_peeks_set_epoch_and_states_reach_the_workers(persistent):
    epochs, inner, saved = epochs_of(make()), make(), make()
    # Equal seeds for the workers of every pass, as a loop that reseeds torch gives them.
    generator = torch.Generator()
    wrapped = wrap(inner, persistent_workers=persistent, generator=generator)

    def take(count=None):
        generator.manual_seed(0)
        return rows_of(islice(wrapped, count))

    assert take(1) == epochs[0][:1]
    with pytest.raises(RuntimeError, match="StatefulDataLoader"):
        inner.state_dict()
    assert take() == epochs[1]
    inner.set_epoch(0)
    assert [take(1), take(), take()] == [epochs[0][:1], epochs[0], epochs[1]]
    list(islice(saved, 3))
    inner.load_state_dict(saved.state_dict())
    assert [take(), take()] == [epochs[0][3:], epochs[1]]


class Lagging(IterableDataset):
    """Worker 1 begins each pass late: after a peek, worker 0 has by then begun the next."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        time.sleep(0.3 * get_worker_info().id)
        return iter(self.loader)


def test_a_persistent_worker_that_is_a_pass_behind_joins_the_right_one():
    epochs, wrapped = epochs_of(make()), wrap(Lagging(make()), persistent_workers=True)
    assert rows_of(islice(wrapped, 1)) == epochs[0][:1]
    assert [rows_of(wrapped), rows_of(wrapped)] == epochs[1:3]


def test_a_loader_off_the_host_needs_no_workers(device):
    loader = make(device="meta" if device.type == "cpu" else device)
    with pytest.raises(RuntimeError, match="workers aren't needed"):
        list(wrap(loader, 1, persistent_workers=True))


@pytest.mark.parametrize(("workers", "context"), [(0, None), (1, "fork")])
def test_a_dataloader_with_a_batch_size_is_warned_of(workers, context):
    # Here a warning is an error, which is how one in a worker gets back to this process.
    with pytest.raises(UserWarning, match=r"batch_size=1 takes each .* batch_size=None"):
        list(DataLoader(make(), num_workers=workers, multiprocessing_context=context))


def test_the_warning_comes_once_and_the_batches_still_come():
    stacked = DataLoader(make(drop_last=True), 5)
    with pytest.warns(UserWarning, match="batch_size=5") as caught:
        shapes = [batch["index"].shape for _ in range(2) for batch in stacked]
    assert (len(caught), shapes) == (1, [(5, 10)] * 4)


class Rows(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (row for batch in self.loader for row in batch["index"])


def test_a_batch_size_that_is_meant_gets_no_warning():
    assert rows_of(DataLoader(make(), collate_fn=lambda one: one[0])) == rows_of(make())
    assert [rows.tolist() for rows in DataLoader(Rows(make()), 10)] == rows_of(make())


def test_spawned_workers_know_that_they_will_be_discarded():
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    options = {"kind": kind, "persistent_workers": True, "prefetch_factor": 16}
    saved, resumed = wrap(make(), 1, **options), wrap(make(), 1, context="spawn", **options)
    list(saved)
    resumed.load_state_dict(saved.state_dict())
    assert epochs_of(resumed, 2) == epochs_of(make())[1:3]


def test_resuming_out_of_order_is_warned_of():
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    saved, resumed = (wrap(make(), 2, kind, in_order=False) for _ in range(2))
    next(iter(saved))
    resumed.load_state_dict(saved.state_dict())
    with pytest.raises(UserWarning, match="in_order=False"):
        list(resumed)


class TestStatefulDataLoader:
    @pytest.fixture(
        params=[(0, False), (2, False), (3, True)], ids=["direct", "workers", "persistent"]
    )
    def stateful(self, request):
        module = pytest.importorskip("torchdata.stateful_dataloader")
        workers, persistent = request.param

        def build(state=None, prefetch=2, snapshots=1, **options):
            outer = wrap(
                make(**options),
                workers,
                module.StatefulDataLoader,
                persistent_workers=persistent,
                prefetch_factor=prefetch if workers else None,
                snapshot_every_n_steps=snapshots,
            )
            if state is not None:
                outer.load_state_dict(copy.deepcopy(state))
            return outer

        return build

    @staticmethod
    def take(outer, count=None, epoch=None):
        if epoch is not None:
            outer.dataset.set_epoch(epoch)
        return rows_of(islice(outer, count))

    @pytest.mark.parametrize("named", [None, 1])
    @pytest.mark.parametrize(("first", "second"), [(1, 1), (4, 3), (9, 1)])
    def test_resumed_twice_in_an_epoch(self, stateful, first, second, named):
        epochs, outer = epochs_of(make()), stateful()
        assert self.take(outer) == epochs[0]
        seen = []
        for count in (first, second):
            seen += self.take(outer, count, named)
            outer = stateful(outer.state_dict())
        assert seen + self.take(outer, None, named) == epochs[1]
        assert self.take(outer) == epochs[2]

    def test_saved_before_the_first_batch(self, stateful):
        epochs, outer = epochs_of(make()), stateful()
        assert epochs_of(stateful(outer.state_dict()), 2) == epochs[:2]
        assert self.take(outer, 5) == epochs[0][:5]
        untouched = stateful(outer.state_dict())
        assert self.take(stateful(untouched.state_dict())) == epochs[0][5:]

    @pytest.mark.parametrize("named", [None, 0, 1])
    @pytest.mark.parametrize("beyond", [0, 1], ids=["at the last batch", "after the end"])
    def test_saved_at_the_end_of_an_epoch(self, stateful, beyond, named):
        epochs, outer = epochs_of(make()), stateful()
        self.take(outer, 11 + beyond)
        outer = stateful(outer.state_dict())
        if named == 0:
            assert self.take(outer, None, 0) == []
        assert self.take(outer, None, None if named is None else 1) == epochs[1]
        assert self.take(outer) == epochs[2]

    @pytest.mark.parametrize("beyond", [0, 1], ids=["at the last batch", "after the end"])
    @pytest.mark.parametrize(("batch_size", "prefetch"), [(60, 2), (9, 8)])
    def test_an_epoch_no_longer_than_the_prefetch(self, stateful, beyond, batch_size, prefetch):
        options = {"batch_size": batch_size, "prefetch": prefetch}
        epochs, outer = epochs_of(make(batch_size)), stateful(**options)
        for epoch in range(3):
            assert self.take(outer, len(epochs[0]) + beyond) == epochs[epoch]
            outer = stateful(outer.state_dict(), **options)
        assert epochs_of(outer, 2) == epochs_of(make(batch_size), 5)[3:]

    def test_saved_after_the_end_between_snapshots(self, stateful):
        epochs, outer = epochs_of(make()), stateful(snapshots=4)
        self.take(outer)
        assert epochs_of(stateful(outer.state_dict(), snapshots=4), 2) == epochs[1:3]

    def test_resumed_at_the_end_and_again_before_every_worker_had_a_turn(self, stateful):
        epochs, outer = epochs_of(make()), stateful()
        self.take(outer, 11)
        outer = stateful(outer.state_dict())
        assert self.take(outer, 1) + self.take(stateful(outer.state_dict())) == epochs[1]

    def test_resumed_under_another_world_size(self, stateful):
        outer = stateful()
        seen = self.take(outer, 3)
        ranks = [self.take(stateful(outer.state_dict(), rank=r, world_size=2)) for r in range(2)]
        assert flat(seen, *ranks) == list(range(103))
