"""Tables end to end: any piece of them is that piece of the whole, and little is read for it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import sparseloader as sl
from sparseloader.store import pieces
from sparseloader.store.annotations import Table
from sparseloader.store.stacking import concat_obs
from sparseloader.store.uniting import united

N = 5
COLUMNS = {
    "labels": pd.Categorical([*"bab", None, "a"], list("bza")),
    "other labels": pd.Categorical([None, None, "c", "a", "c"]),
    "ordered": pd.Categorical(list("aabba"), list("ba"), ordered=True),
    "digits": pd.Categorical(list("12121")),
    "numbered labels": pd.Categorical([1, 2, 3, 1, 1]),
    "text": np.array(["x", None, "a", "y", "x"], object),
    "text of numbers": np.array(["1", "1", "2.5", "01", "1"], object),
    "text, then numbers": np.array(["x", "x", "x", "1", 2], object),
    "strings": pd.array([None, None, None, "s", "t"], "string"),
    "integers": np.array([1, 2, 1, 3, 4]),
    "a late large integer": np.array([1, 2, 1, 2**60 + 1, 4]),
    "floats": np.array([1, 1, 1, np.nan, 2.5], np.float32),
    "nullable": pd.array([1, 2, 3, 4, None], "Int8"),
    "booleans": np.array([True, True, False, True, True]),
    "nothing": np.full(N, np.nan),
    "times": pd.date_range("2020", periods=N).array,
    "lists": pd.Series([[1], [2, 3], [], None, [4]]).array,
    "absent": None,
}


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 3)


class Counted(pieces.PieceReader):
    """A table that isn't in memory, and counts the values read of each column."""

    def __init__(self, frame):
        self.stored, self.length, self.read = pieces.InMemory(frame), len(frame), {}

    names = property(lambda self: self.stored.names)
    is_numbered = property(lambda self: self.stored.is_numbered)

    def pieces(self, names, rows, index):
        for piece in self.stored.pieces(names, rows, index):
            for name in [*piece.columns, *["index"] * index]:
                self.read[name] = self.read.get(name, 0) + len(piece)
            yield piece


def stacked(*frames):
    return concat_obs([Table("obs", frame) for frame in frames], list("pqr")[: len(frames)])


@pytest.mark.parametrize("first", [name for name in COLUMNS if name != "absent"])
def test_pieces_have_the_types_that_whole_columns_give(first):
    others = {name: values for name, values in COLUMNS.items() if values is not None}
    frames = pd.DataFrame(dict.fromkeys(COLUMNS, COLUMNS[first])), pd.DataFrame(others)
    table, rows = stacked(*frames), np.array([9, 0, 3, 9])
    whole = table.peek()
    for name in others:
        expected = united([frame[name] for frame in frames])
        assert_series_equal(whole[name], expected, check_names=False, obj=name)
    assert whole["absent"][N:].isna().all()
    assert whole["absent"].notna().sum() == frames[0]["absent"].notna().sum()
    assert_frame_equal(table.take(rows).frame, whole.take(rows))
    assert_frame_equal(table.take(rows[:0]).frame, whole.take(rows[:0]))


def test_types_that_a_folder_states_give_the_same_union(tmp_path):
    kinds = {name: values for name, values in COLUMNS.items() if values is not None}
    kinds["unused labels"] = pd.Categorical([None] * N, list("ab"))
    stated = ["labels", "unused labels", "integers"]
    pairs = {f"{one} + {other}": (one, other) for one in stated for other in kinds}
    frames = [pd.DataFrame({n: kinds[p[side]] for n, p in pairs.items()}) for side in (0, 1)]
    for part, frame in zip("pq", frames, strict=True):
        sl.convert(np.eye(N), tmp_path / part, obs=frame)
    assert_frame_equal(sl.load(tmp_path, mmap=True).obs, stacked(*frames).frame)


def test_labels_are_united_by_name_and_integers_stay_integers():
    one = pd.DataFrame({"kind": pd.Categorical(["b", "a"], ["b", "a", "z"]), "n": [2**60, 1]})
    other = pd.DataFrame({"kind": pd.Categorical(["a", "c", None])})
    expected = {
        "kind": pd.Categorical(["b", "a", "a", "c", None], list("bazc")),
        "n": pd.array([2**60, 1, None, None, None], "Int64"),
        "part": pd.Categorical(list("pprrr"), list("pqr")),
    }
    assert_frame_equal(stacked(one, one[:0], other).frame, pd.DataFrame(expected))


def test_numbers_become_labels_beside_categories_that_no_row_has():
    unused = pd.DataFrame({"a": pd.Categorical([None], ["x"])})
    found = stacked(unused, pd.DataFrame({"a": [1, 2, 3]})).column("a")
    assert found.array.equals(pd.Categorical([None, 1, 2, 3], ["x", 1, 2, 3]))
    assert isinstance(stacked(unused[:0]).index, pd.RangeIndex)


PAIRS = pd.MultiIndex.from_tuples([("a", 1), ("b", 2)], names=["x", "y"])


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (pd.RangeIndex(2), pd.RangeIndex(5, 7), pd.RangeIndex(4)),
        (pd.RangeIndex(2), pd.Index([7, 3]), pd.Index([0, 1, 7, 3])),
        (pd.RangeIndex(2), pd.Index(["a", "b"], name="x"), pd.Index(["0", "1", "a", "b"])),
        (pd.Index([7, 3]), pd.Index(["a", "b"]), pd.Index([7, 3, "a", "b"])),
        (PAIRS, PAIRS, PAIRS.append(PAIRS)),
        (PAIRS, pd.Index(["a", "b"]), pd.Index([("a", 1), ("b", 2), "a", "b"])),
    ],
)
def test_the_index(one, other, expected):
    table = stacked(pd.DataFrame(index=one), pd.DataFrame(index=other))
    pd.testing.assert_index_equal(table.index, expected, exact=True)
    assert table.take(np.array([3, 0])).frame.index.tolist() == [expected[3], expected[0]]


def test_only_what_is_asked_for_is_read():
    frame = pd.DataFrame({"a": np.arange(30), "b": pd.Categorical(list("xyz") * 10)})
    readers = [Counted(frame.set_axis([f"c{i}" for i in range(30)])) for _ in range(3)]
    table = concat_obs([Table("obs", reader) for reader in readers], list("pqr"))
    assert (table.names, table.column("part")[59]) == (["a", "b", "part"], "q")
    assert [reader.read for reader in readers] == [{}] * 3
    assert table.column("a").tolist() == [*range(30)] * 3
    assert [reader.read for reader in readers] == [{"a": 31}] * 3
    assert table.take(np.array([64, 3, 64])).take(np.array([0])).frame["b"].tolist() == ["y"]
    assert [(r.read["b"], r.read["index"]) for r in readers] == [(1, 1), (1, 1), (2, 2)]


def test_later_edits_do_not_show_and_it_can_be_pickled():
    table = stacked(frame := pd.DataFrame({"a": ["1", "2"]}), pd.DataFrame({"a": [1.0]}))
    frame.loc[0, "a"] = "edited"
    assert table.column("a").tolist() == ["1", "2", "1"]
    assert_frame_equal(pickle.loads(pickle.dumps(table)).frame, table.frame)


def test_a_column_named_part_is_kept_and_told_of():
    own = pd.DataFrame({"part": ["leaf"], "part_before": [1]})
    with pytest.warns(UserWarning, match=r"'p' has a column 'part'.*'part_before_'"):
        table = stacked(own, pd.DataFrame(index=range(1)))
    assert table.frame.iloc[0].to_dict() == {"part_before_": "leaf", "part_before": 1, "part": "p"}
    nested = concat_obs([stacked(own[[]], own[[]]).take(np.array([1]))], ["outer"])
    assert nested.frame.iloc[0].to_dict() == {"part_before": "q", "part": "outer"}
