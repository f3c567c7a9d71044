"""`Tokens` through the loader: what users are promised, wherever the rows are kept."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from scipy import stats
from torch.utils.data import DataLoader

import sparseloader as sl
from sparseloader.kernels.draws import epoch_key
from tests.kernels.token_reference import expected
from tests.matrices import counts

X = counts(48, 90, density=0.3)
NAMES = [f"gene{j}" for j in range(90)]
VOCABULARY = {"<cls>": 1, "<eos>": 2} | {name: 200 - j for j, name in enumerate(NAMES) if j % 7}
SPECIAL = {"start": [1], "end": [2], "hide": 0.3}
KINDS = {
    "top": sl.Tokens(20, VOCABULARY, ties="random", **SPECIAL),
    "first": sl.Tokens(20, VOCABULARY, select="first", bins=6, bin_rule="left", **SPECIAL),
    "random": sl.Tokens(20, VOCABULARY, select="random", bins=51, **SPECIAL),
    "weighted": sl.Tokens(20, VOCABULARY, select="weighted", **SPECIAL),
}


def named(x=X, device="cpu"):
    return sl.load(x, var=pd.DataFrame(index=NAMES), device=device)


def epoch_of(batches):
    """The rows in order of number, and their tokens."""
    batches = list(batches)
    rows = torch.cat([batch["index"] for batch in batches]).cpu().numpy()
    parts = zip(*(batch["X"] for batch in batches), strict=True)
    return np.sort(rows), sl.TokenBatch(
        *(torch.cat(p).cpu().numpy()[rows.argsort()] for p in parts)
    )


def assert_defined(batches, tokens, seed=0, epoch=0, x=X, row_ids=None):
    rows, made = epoch_of(batches)
    rows = rows if row_ids is None else row_ids[rows]
    right = expected(x.astype(float), rows, tokens._rules(pd.Index(NAMES)), epoch_key(seed, epoch))
    for name in ("ids", "mask", "hidden"):
        np.testing.assert_array_equal(getattr(made, name), getattr(right, name), name)
    np.testing.assert_allclose(made.values, right.values, 1e-6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return sl.convert(named(), tmp_path_factory.mktemp("tokens") / "store")


@pytest.mark.parametrize(
    "tier", [{}, {"packed": True}, {"mmap": True}, {"device": "cpu"}, {"shard": (1, 3)}], ids=str
)
def test_a_rows_tokens_are_the_same_everywhere(folder, tier, device, backend):
    store = sl.load(folder, **({"device": device} | tier))
    logged = sp.csr_matrix(np.log1p(X.toarray().astype(float)))
    for batch_size, tokens in zip((5, 48, 7, 16), KINDS.values(), strict=True):
        options = {"shuffle": True, "seed": 4, "device": device, "world_size": 1}
        loader = sl.SparseLoader(store.log1p(), batch_size, output=tokens, **options)
        loader.set_epoch(2)
        assert_defined(loader, tokens, 4, 2, logged, store.row_ids)


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_and_a_resume_give_the_same_tokens(kind):
    def loader(**options):
        return sl.SparseLoader(named(), 5, shuffle=True, seed=1, output=KINDS[kind], **options)

    first = loader()
    before = epoch_of(first)[1]
    passing = iter(first)
    batches = [next(passing), next(passing)]
    for rank in range(3):
        resumed = loader(rank=rank, world_size=3)
        resumed.load_state_dict(first.state_dict())
        batches += resumed
    assert_defined(batches, KINDS[kind], 1, 1)
    assert epoch_of(batches)[0].tolist() == list(range(48))
    assert (before.hidden != epoch_of(batches)[1].hidden).any()


@pytest.mark.filterwarnings("ignore:.*(multi-threaded|worker processes)")
def test_workers_and_pickles():
    loader = sl.SparseLoader(named(), 5, shuffle=True, output=KINDS["random"])
    assert_defined(pickle.loads(pickle.dumps(loader)), KINDS["random"])
    assert_defined(DataLoader(loader, batch_size=None, num_workers=2), KINDS["random"])


def test_a_view_that_keeps_the_order_keeps_the_bins(backend, device):
    """Equal counts must stay equal, in a vector's lanes and in a loop's remainder."""
    store = sl.load(counts(20, 700, density=0.5, high=200), device=device)
    tokens = sl.Tokens(700, range(700), bins=51)
    raw, logged = (
        epoch_of(sl.SparseLoader(view, output=tokens))[1]
        for view in (store, store.normalize_total(1e4).log1p())
    )
    np.testing.assert_array_equal(raw.ids, logged.ids)
    np.testing.assert_array_equal(raw.values, logged.values)


def test_a_row_looks_as_documented():
    store = sl.load(np.array([[5, 0, 7, 1, 7], [0, 0, 0, 9, 0], [0, 0, 0, 0, 0]]), device="cpu")
    tokens = sl.Tokens(5, [10, 11, 12, -1, 14], start=3, end=[4, 5], pad=-100, hide=1)
    ids, values, mask, hidden = next(iter(sl.SparseLoader(store, output=tokens)))["X"]
    assert ids.tolist() == [[3, 12, 14, 4, 5], [3, 4, 5, -100, -100], [3, 4, 5, -100, -100]]
    assert values.tolist() == [[0, 7, 7, 0, 0], [0] * 5, [0] * 5]
    assert torch.equal(mask, ids != -100)
    assert torch.equal(hidden, values != 0)


def draws_of(row, n_rows=4000, **options):
    store = sl.load(np.tile(row, (n_rows, 1)), device="cpu")
    tokens = sl.Tokens(options.pop("length"), range(len(row)), **options)
    return epoch_of(sl.SparseLoader(store, n_rows, output=tokens))[1]


def assert_distributed(outcomes, chances):
    counted = np.unique(outcomes, return_counts=True)[1]
    assert len(counted) == len(chances)
    assert stats.chisquare(counted, np.array(chances) / sum(chances) * counted.sum()).pvalue > 1e-3


def test_every_subset_is_equally_likely():
    ids = draws_of([1, 9, 2, 50, 3, 3], length=3, select="random").ids
    assert (np.diff(ids) > 0).all()
    assert_distributed((2**ids).sum(1), [1] * 20)


def test_every_order_of_ties_is_equally_likely():
    ids = draws_of([2, 2, 5, 2, 2], length=3, ties="random").ids
    assert (ids[:, 0] == 2).all()
    assert_distributed(5 * ids[:, 1] + ids[:, 2], [1] * 12)


def test_weighted_draws_and_their_masks_are_independent():
    weights = np.array([1, 0, 2, 5])
    ids, _, _, hidden = draws_of(weights, length=2, select="weighted", hide=0.25)
    assert_distributed(4 * ids[:, 0] + ids[:, 1], np.outer([1, 2, 5], [1, 2, 5]).ravel())
    assert_distributed(hidden[ids[:, 0] == ids[:, 1]] @ [2, 1], [9, 3, 3, 1])


def test_tied_values_are_spread_over_their_bins():
    values = draws_of([1, 1, 1, 1, 8], length=5, select="first", bins=10).values
    assert_distributed(values[:, :4], [1] * 7)  # the first seven of nine quantiles are 1
    assert (values[:, 4] == 9).all()


@pytest.mark.parametrize(("dtype", "bins"), [(torch.bfloat16, None), (torch.int64, 5)])
def test_values_have_the_loaders_type(device, dtype, bins):
    view, tokens = named(device=device).log1p(), sl.Tokens(21, VOCABULARY, bins=bins)
    wide, narrow = (
        next(iter(sl.SparseLoader(view, 7, output=tokens, dtype=t)))["X"]
        for t in (torch.float32, dtype)
    )
    assert torch.equal(narrow.ids, wide.ids)
    assert torch.equal(narrow.values, wide.values.to(dtype))


def test_every_way_to_give_the_ids():
    by_column = [VOCABULARY.get(name, -1) for name in NAMES]
    ways = [by_column, torch.tensor(by_column), pd.Series(by_column), pd.Series(VOCABULARY)[::-1]]
    for ids in ways:
        tokens = sl.Tokens(20, ids, ties="random", **SPECIAL)
        assert_defined(sl.SparseLoader(named(), output=tokens), KINDS["top"])
    entrez = sl.load(np.eye(2), var=pd.DataFrame(index=["7157", "672"]), device="cpu")
    tokens = sl.Tokens(1, {672: 5, 7157: 6})
    assert next(iter(sl.SparseLoader(entrez, output=tokens)))["X"].ids.tolist() == [[6], [5]]


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ([name.upper() for name in NAMES], "0 of the vocabulary's 90 .* case"),
        (NAMES + [f"other{j}" for j in range(91)], "90 of the vocabulary's 181"),
    ],
)
def test_an_unmatched_vocabulary_warns_and_the_remedy_works(names, said):
    store, vocabulary = named(), {name: j for j, name in enumerate(names)}
    with pytest.warns(UserWarning, match=said):
        sl.SparseLoader(store, output=sl.Tokens(9, vocabulary))
    sl.SparseLoader(store, output=sl.Tokens(9, [vocabulary.get(n, -1) for n in store.var.index]))


@pytest.mark.parametrize(
    ("options", "error", "said"),
    [
        ({"length": 2, "start": [1], "end": [2]}, ValueError, "too short"),
        ({"length": 2.5}, TypeError, "length must be an int"),
        ({"select": "best"}, ValueError, "'top', 'first'"),
        ({"ties": None}, ValueError, "ties must be"),
        ({"bins": 1}, ValueError, "at least 2"),
        ({"bins": 1025}, ValueError, "at most 1024"),
        ({"bin_rule": "middle"}, ValueError, "bin_rule"),
        ({"hide": 15}, ValueError, "from 0 to 1"),
        ({"hide": float("nan")}, ValueError, "from 0 to 1"),
        ({"start": ["<cls>"]}, TypeError, "an id in `start`"),
        ({"ids": NAMES}, TypeError, "these ids are text"),
        ({"ids": dict(enumerate(NAMES))}, TypeError, "from column names to token ids"),
        ({"ids": {"gene1": None}}, TypeError, "Give -1"),
        ({"ids": set(range(90))}, TypeError, "not set"),
        ({"ids": [-2] * 90}, ValueError, "Only -1"),
        ({"ids": range(89)}, ValueError, "89 entries, and the store has 90"),
        ({"ids": [0, *range(89)]}, ValueError, "columns 0, 1 have the same id, 0"),
        ({"ids": VOCABULARY | {"gene0": 199}}, ValueError, "'gene0', 'gene1' have the same id"),
    ],
)
def test_bad_arguments(options, error, said):
    with pytest.raises(error, match=said):
        sl.SparseLoader(named(), output=sl.Tokens(**({"length": 9, "ids": VOCABULARY} | options)))


def test_what_a_loader_refuses():
    with pytest.raises(ValueError, match="Tokens needs a sparse matrix"):
        sl.SparseLoader(named().scale(), output=KINDS["top"])
    with pytest.raises(ValueError, match="only for output='ranked'"):
        sl.SparseLoader(named(), output=KINDS["top"], max_length=5)
    with pytest.raises(ValueError, match="exactly only up to 256"):
        sl.SparseLoader(named(), output=sl.Tokens(9, VOCABULARY, bins=300), dtype=torch.bfloat16)


@pytest.mark.parametrize("bad", [-1, np.inf, np.nan])
def test_weights_must_be_positive_and_finite(bad):
    store = sl.load(np.array([[1, 0, 2], [0, 3, bad]]), device="cpu")
    with pytest.raises(ValueError, match=f"row 1 has {bad} in column 2"):
        sl.SparseLoader(store, output=sl.Tokens(4, [5, 6, 7], select="weighted"))
    tokens = sl.Tokens(2, [5, 6, -1], select="weighted")
    assert next(iter(sl.SparseLoader(store, output=tokens)))["X"].ids.tolist() == [[5, 5], [6, 6]]


def test_a_negative_factor_is_no_weight():
    with pytest.raises(ValueError, match="negative"):
        sl.SparseLoader(named() * -1.0, output=KINDS["weighted"])
