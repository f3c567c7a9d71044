"""Batches of units: every sampler with every tier and output, workers, ranks and states."""

import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import sparseloader as sl
from sparseloader.loader import batches as batch_path
from tests.loader.screens import CONTROL, GRAPH, OBS, ROWS, Grids, X, samplers, screen, units_of

SAMPLERS = list(samplers())
TIERS = {"plain": {}, "packed": {"packed": True}, "host": {"device": "cpu"}, "disk": {"mmap": True}}
DENSE = np.r_[X.toarray(), np.zeros((1, 37), X.dtype)]  # row -1 is zeros
EMBEDDING = np.random.default_rng(0).random((ROWS, 2), np.float32)


@pytest.fixture(autouse=True)
def _several_windows(monkeypatch):
    monkeypatch.setattr(batch_path, "_WINDOW_BATCHES", 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    obs = OBS.assign(dose=np.arange(ROWS) / 2, flag=np.arange(ROWS) % 2 == 0)
    source = sl.load(X, obs=obs, obsm={"embedding": EMBEDDING}, device="cpu")
    return sl.convert(source, tmp_path_factory.mktemp("units") / "store")


def make(name, batch_size=5, store=None, **options):
    options = {"shuffle": True, "sampler": samplers()[name], **options}
    return sl.SparseLoader(screen() if store is None else store, batch_size, **options)


def parts_of(loader):
    for batch in loader:
        if "control" in batch:
            assert list(batch["control"]) == list(batch)[:-1]
            assert torch.equal(batch["control"]["mask"], batch["mask"])
            yield batch["control"]
        yield batch


def scattered(columns, values):
    return values.new_zeros(*values.shape[:-1], 37).scatter_add_(-1, columns, values)


@pytest.mark.parametrize(
    ("name", "tier", "device"),
    [
        *(
            (name, tier, "cpu")
            for name in SAMPLERS
            for tier in ("plain", "packed", "disk", "corpus")
        ),
        *(pytest.param("own", tier, "cuda", marks=pytest.mark.gpu) for tier in ("plain", "host")),
    ],
)
def test_every_output_and_label_takes_the_units_shape(folder, name, tier, device):
    device = torch.empty(0, device=device).device
    store = sl.load(folder, **TIERS.get(tier) or {"device": device})
    if tier == "corpus":
        on_disk = sl.load(sl.convert(store.take(slice(60, None)), folder.parent / name), mmap=True)
        store = sl.concat([store.take(slice(60)), on_disk])
    outputs = {
        "csr": "csr",
        "ranked": "ranked",
        "store": "store",
        "tokens": sl.Tokens(37, np.arange(37)),
    }
    stores = {"X": store + 1} | dict.fromkeys(outputs, store)
    loader = make(
        name, store=stores, output=outputs, max_length=37, device=device,
        obs=["number", "dose", "flag"], obsm="embedding",
    )  # fmt: skip
    for part in parts_of(loader):
        rows = part["index"].cpu().numpy()
        is_row, expected = rows >= 0, DENSE[rows]
        assert rows.shape[1:] == {"sets": (4,), "neighbors": (4,), "own": (2, 3)}[name]
        assert (part["mask"].dtype, part["mask"].device) == (torch.bool, device)
        pairs = [
            (part["mask"], is_row),
            (part["X"], expected + is_row[..., None]),
            (part["csr"].to_dense(), expected.reshape(-1, 37)),
            (part["store"][:], expected.reshape(-1, 37)),
            (scattered(*part["ranked"][:2]), expected),
            (scattered(*part["tokens"][:2]), expected),
            (part["number"], rows),
            (part["dose"], np.where(is_row, rows / 2, -1)),
            (part["flag"], np.where(is_row, rows % 2 == 0, -1)),
            (part["embedding"], EMBEDDING[rows] * is_row[..., None]),
        ]
        for found, wanted in pairs:
            assert found.tolist() == wanted.tolist()
    loader.set_epoch(0)
    assert units_of(loader) == units_of(make(name, 64))


def test_matrices_are_paired_by_name():
    first = sl.load(X, obs=OBS.set_axis([f"cell{k}" for k in range(ROWS)]), device="cpu")
    for part in parts_of(make("sets", store={"X": first, "Y": first.take(slice(None, None, -1))})):
        assert part["X"].tolist() == part["Y"].tolist() == DENSE[part["index"]].tolist()


def test_a_row_is_thinned_in_the_same_way_in_any_unit():
    thinned = screen().thin(0.5)
    (plain,) = sl.SparseLoader(thinned, ROWS)
    for part in parts_of(make("sets", store=thinned)):
        assert torch.equal(part["X"], plain["X"][part["index"]] * part["mask"][..., None])


def test_changing_a_batch_leaves_its_controls_alone():
    batch = next(iter(make("sets")))
    weight = torch.ones(1, requires_grad=True)
    loss = (batch["control"]["X"] * weight).sum()
    batch["X"].zero_()
    batch["mask"].zero_()
    loss.backward()
    assert weight.grad == DENSE[batch["control"]["index"]].sum() > 0
    assert batch["control"]["mask"].any()


@pytest.mark.parametrize("name", SAMPLERS)
def test_ranks_share_whole_units_and_resume_under_another_world_size(name):
    whole = make(name)
    expected, second = units_of(whole), units_of(whole)
    assert expected != second
    two = [make(name, 3, rank=rank, world_size=2) for rank in range(2)]
    seen = [unit for loader in two for unit in units_of(islice(loader, 2))]
    assert two[0].state_dict() == two[1].state_dict()
    assert two[0].state_dict()["position"] == 12
    three = [make(name, 2, rank=rank, world_size=3) for rank in range(3)]
    for loader in three:
        loader.load_state_dict(two[0].state_dict())
    rest = list(map(list, three))
    assert len(set(map(len, rest))) == 1
    assert sorted(seen + [unit for one in rest for unit in units_of(one)]) == sorted(expected)
    assert sorted(unit for loader in three for unit in units_of(loader)) == sorted(second)


@pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*multi-threaded, use of fork:DeprecationWarning"
)
@pytest.mark.parametrize("name", SAMPLERS)
def test_workers_and_pickles_give_the_same_batches(name):
    loader = pickle.loads(pickle.dumps(make(name, 8, obs="number")))
    batches = list(DataLoader(loader, None, num_workers=2, multiprocessing_context="fork"))
    assert units_of(batches) == units_of(make(name))
    for part in parts_of(batches):
        assert part["X"].tolist() == DENSE[part["number"]].tolist()
    assert loader.sampler is loader


class Other(Grids):
    pass


class Late(Grids):
    """Its argument shows in no early epoch, and it keeps a count of its calls."""

    def __init__(self, change_at):
        self._change_at, self.calls = change_at, 0

    def rows(self, units, epoch):
        self.calls += 1
        return super().rows(units, epoch * (epoch >= self._change_at))


class Closed:
    def __init__(self, shift, fingerprint=None):
        self.rows, self.fingerprint = lambda units, epoch: units + shift * epoch, fingerprint

    def __len__(self):
        return 9


def test_a_state_from_another_sampler_is_refused():
    def every():
        by = ["celltype", "pert"]
        sets = [
            {}, {"short": "pad"}, {"control": CONTROL}, {"control": {"pert": "gene1"}},
            {"control": CONTROL, "match": []},
        ]  # fmt: skip
        given = [
            None, sl.Sets("pert", 4), sl.Sets(by, 5), *(sl.Sets(by, 4, **one) for one in sets),
            sl.Neighbors(GRAPH, 2), sl.Neighbors(GRAPH, 3), sl.Neighbors(GRAPH.T, 3),
            Grids(), Grids(22), Grids(step=2), Other(), Late(5), Late(6),
            Closed(1), Closed(2), Closed(1, "v1"), Closed(1, "v2"),
        ]  # fmt: skip
        options = [{"sampler": sampler} for sampler in given] + [
            {"sampler": sl.Sets(by, 4), **more}
            for more in ({"seed": 1}, {"shuffle": True}, {"balance": by}, {"rows": slice(1, None)})
        ]
        return [sl.SparseLoader(store, **one) for one in options]

    store = screen()
    states = [loader.state_dict() for loader in every()]
    assert len({state["fingerprint"] for state in states}) == len(states)
    for at, loader in enumerate(every()):
        loader.load_state_dict(states[at])
        with pytest.raises(ValueError, match=r"fingerprint.*sampler"):
            loader.load_state_dict(states[at - 1])


def test_a_sampler_is_the_same_after_use():
    used = Late(5)
    loader = sl.SparseLoader(screen(), sampler=used)
    list(loader)
    sl.SparseLoader(screen(), sampler=used).load_state_dict(loader.state_dict())


class Returning:
    def __init__(self, function, length=10):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def rows(self, units, epoch):
        return self.function(units, epoch)


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, torch.from_numpy, np.uint8])
def test_a_sampler_of_single_rows_for_one_epoch(form):
    plans = np.arange(10)[None, ::-1]
    sampler = Returning(lambda units, epoch: form(plans[epoch][units]))
    (batch,) = sl.SparseLoader(screen(), sampler=sampler)
    assert batch["X"].tolist() == DENSE[plans[0]].tolist()
    assert (batch["index"].dtype, batch["mask"].tolist()) == (torch.int64, [True] * 10)


@pytest.mark.parametrize("tier", TIERS)
def test_units_may_be_wholly_empty(folder, tier):
    store = sl.load(folder, **TIERS[tier])
    sampler = Returning(lambda units, epoch: np.full((len(units), 2), -1))
    (batch,) = sl.SparseLoader(store, sampler=sampler, obs="pert")
    assert (batch["X"].any(), batch["mask"].any(), batch["pert"].max()) == (False, False, -1)


def test_a_huge_sampler_needs_no_table_and_an_empty_one_is_never_asked():
    loader = sl.SparseLoader(
        screen(), 4, shuffle=True, sampler=Returning(lambda u, e: u % 7, 10**12)
    )
    assert (len(loader), next(iter(loader))["X"].shape) == (10**12 // 4, (4, 37))
    assert list(sl.SparseLoader(screen(), sampler=Returning(None, 0))) == []


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (lambda u, e: u + 141, {}, IndexError, "row 150 for unit 9 of epoch 0.*150 rows"),
        (lambda u, e: u - 2, {}, IndexError, "row -2 for unit 0.*Only -1"),
        (lambda u, e: (u - 1).astype(np.uint64), {}, IndexError, "out of range"),
        (lambda u, e: u, {"rows": np.arange(1, 99)}, IndexError, "row 0 .*not among.*`rows`"),
        (lambda u, e: u / 1, {}, TypeError, "integer.*float64"),
        (lambda u, e: None, {}, TypeError, "integer"),
        (lambda u, e: np.arange(10), {}, ValueError, r"asked for 1 unit.*\(10,\)"),
        (lambda u, e: [[0] * (k + 1) for k in u], {}, ValueError, "different shapes"),
        (lambda u, e: np.zeros((len(u), len(u)), int), {}, ValueError, "one shape"),
        (lambda u, e: np.zeros((len(u), 0), int), {}, ValueError, "no rows"),
        (lambda u, e: u, {"balance": "pert"}, ValueError, "Leave them out"),
        (lambda u, e: u, {"rank": 0, "world_size": 11}, ValueError, "10 units can't be cut"),
    ],
)
def test_a_bad_sampler_is_named(function, options, error, message):
    with pytest.raises(error, match=message):
        list(sl.SparseLoader(screen(), sampler=Returning(function), **options))


@pytest.mark.parametrize("container", [np.ma.asarray, list])
def test_masked_places_are_no_rows(container):
    table = np.ma.masked_greater(np.arange(20, dtype=np.uint8).reshape(10, 2), 14)
    sampler = Returning(lambda units, epoch: container(table[units]))
    (batch,) = sl.SparseLoader(screen(), 10, sampler=sampler)
    assert batch["index"].flatten().tolist() == [*range(15), *[-1] * 5]
    assert batch["mask"].tolist() == (~table.mask).tolist()


def test_units_need_a_store_with_rows():
    with pytest.raises(ValueError, match=r"10 unit.*the store has no rows"):
        sl.SparseLoader(screen().take([]), sampler=Returning(lambda u, e: np.full_like(u, -1)))


@pytest.mark.parametrize("sampler", [[1, 2], torch.utils.data.RandomSampler(range(3)), Grids])
def test_what_is_no_sampler(sampler):
    with pytest.raises(TypeError, match=r"rows\(units, epoch\)"):
        sl.SparseLoader(screen(), sampler=sampler)
