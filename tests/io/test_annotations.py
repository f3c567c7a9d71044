"""`obs` and `var` come back from a store folder exactly."""

import datetime as dt
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparseloader as sl

DAYS = pd.to_datetime(["2020-01-01", None, "1960-05-06"])
COLUMNS = {
    "numbers": pd.Categorical([3, None, 1], [3, 2, 1], ordered=True),
    "floats": pd.Categorical([0.5, 0.5, None], [0.5, -1.0]),
    "flags": pd.Categorical([True, False, None]),
    "unused": pd.Categorical(["b", None, ""], ["z", "b", "", "nan"]),
    "none": pd.Categorical([None] * 3, ["a"]),
    "no categories": pd.Categorical([None] * 3),
    "mixed categories": pd.Categorical(
        [1, "1", (1, 2)], pd.Index(["1", 1, (1, 2)], tupleize_cols=False)
    ),
    "bins": pd.cut([1, 5, np.nan], 2),
    "Int8": pd.array([1, None, -128], "Int8"),
    "UInt64": pd.array([2**64 - 1, None, 0], "UInt64"),
    "boolean": pd.array([True, None, False]),
    "Float32": pd.array([0.1, None, 2], "Float32"),
    "string": pd.array(["é", None, ""], "string"),
    "inferred": ["a", np.nan, "c"],
    "None": np.array(["a", None, "c"], object),
    "surrogate": pd.Series(["\udce9", "\0", "c"], dtype=object),
    "mixed": np.array([1, "a", 2.5], object),
    "gaps": np.array([None, np.nan, pd.NA], object),
    "containers": pd.Series([(1.0, 2.0), [1, {"a": b"\xff"}], {3}]),
    "scalars": pd.Series([np.float32(0.1), dt.date(2020, 1, 2), Decimal("1.10")], dtype=object),
    "half": np.float16([1.5, np.nan, -np.inf]),
    "complex": [1j, np.nan, 2],
    "seconds": DAYS.as_unit("s"),
    "zoned": DAYS.tz_localize("Europe/Paris"),
    "duration": DAYS - DAYS[0],
    "period": DAYS.to_period("M"),
    "sparse": pd.arrays.SparseArray([0, 1, 0]),
    "arrow": pd.array([1, None, 3], pd.ArrowDtype(pa.int16())),
}


def round_trip(frame, path):
    matrix = np.ones((len(frame), len(frame)))
    store = pickle.loads(
        pickle.dumps(sl.load(sl.convert(matrix, path, obs=frame, var=frame), device="cpu"))
    )
    for name in (
        frame.columns[~frame.columns.duplicated(keep=False)] if frame.columns.nlevels == 1 else ()
    ):
        pd.testing.assert_extension_array_equal(store._obs.column(name).array, frame[name].array)
    for found in (store.obs, store.var):
        pd.testing.assert_frame_equal(found, frame, check_exact=True, check_index_type=True)
    return store.obs


@pytest.mark.parametrize("n_rows", [3, 0])
def test_every_kind_of_column(n_rows, tmp_path):
    frame = pd.DataFrame(COLUMNS)[:n_rows]
    found = round_trip(frame, tmp_path / "a")
    for name in ("None", "mixed", "gaps", "containers", "scalars"):
        assert list(map(repr, found[name])) == list(map(repr, frame[name]))


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(9, 3, -2, name="n"),
        pd.Index(["a", "a", "b"], name="x"),
        pd.Index([5, "b", None], name=7),
        pd.CategoricalIndex([2, 1, 2]),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["x", None]),
    ],
    ids=lambda index: type(index).__name__,
)
def test_every_kind_of_index(index, tmp_path):
    round_trip(pd.DataFrame({"x": [1, 2, 3]}, index), tmp_path / "a")
    round_trip(pd.DataFrame(index=index), tmp_path / "b")


def test_odd_names_stay_names(tmp_path):
    names = [
        "../../x",
        "a.b",
        "a_b",
        "a",
        "a",
        "",
        "\x1b[31m\n",
        0,
        "0",
        ("t", 1),
        "_index",
        "\udce9",
    ]
    frame = pd.DataFrame(
        np.arange(24).reshape(2, 12), ["p", "q"], pd.Index(names, object, tupleize_cols=False)
    )
    round_trip(frame, tmp_path / "a")
    store = sl.load(
        sl.convert(np.eye(2), tmp_path / "b", obsm={"../../x": np.ones((2, 3, 2), "f2")})
    )
    assert store.obsm["../../x"].shape == (2, 3, 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_many_categories_and_other_readers(tmp_path):
    labels = [f"label-{n:030}" for n in range(70_000)]
    obs = pd.DataFrame({"x": pd.Categorical(labels[::-1][:60_000], labels)})
    out = sl.convert(np.zeros((len(obs), 1)), tmp_path / "a", obs=obs)
    pd.testing.assert_frame_equal(sl.load(out).obs, obs)
    assert pq.read_table(out / "obs.parquet")["x"].to_pylist() == list(obs["x"])


def test_an_object_that_cannot_be_saved_is_named(tmp_path):
    with pytest.raises(TypeError, match=r"obs\['f'\].*function"):
        sl.convert(np.eye(1), tmp_path / "a", obs={"f": [lambda: 0]})
    assert not list(tmp_path.iterdir())
