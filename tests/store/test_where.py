"""`rows_where` picks what `DataFrame.query` picks."""

import numpy as np
import pandas as pd
import pytest

from sparseloader.store import pieces
from sparseloader.store.annotations import Table
from sparseloader.store.stacking import concat_obs
from sparseloader.store.where import rows_where
from tests.store.test_stacking import Counted

NUMBERS = np.arange(12)
FRAME = pd.DataFrame(
    {
        "tissue": pd.Categorical.from_codes(NUMBERS % 4 - 1, ["lung", "a & b", "@gut", "unused"]),
        "stage": pd.Categorical.from_codes(NUMBERS % 3, ["late", "early", "x"], ordered=True),
        "n": NUMBERS,
        "m": NUMBERS[::-1] * 2,
        "cell type": list("BTTB") * 3,
        "x": np.where(NUMBERS % 5, NUMBERS / 10, np.nan).astype(np.float32),
        "age": pd.array([None, 3, 4] * 4, "Int64"),
        "good": NUMBERS % 2 == 0,
        "day": pd.date_range("2020-01-25", periods=12),
    },
    pd.Index([f"c{i}" for i in NUMBERS], name="bar code"),
)
WANTED, LIMIT, MASK = ["lung", "@gut"], 7, NUMBERS % 3 == 0


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 5)


@pytest.mark.parametrize(
    "where",
    [
        "tissue == 'lung' and n > 2",
        "tissue == 'a & b' | tissue == \"@gut\" & n < 5",
        "tissue != 'lung'",
        "tissue == 'unused'",
        "tissue in ['lung', 'absent'] or not good",
        "tissue == ['lung', '@gut']",
        "tissue not in @WANTED & n <= @LIMIT",
        "tissue.isin(@WANTED)",
        "tissue.isna()",
        "tissue.str.contains('u', na=False)",
        "stage < 'early'",
        "`cell type` == 'T'",
        "`cell type`.str.lower() == 'b'",
        "`bar code` == 'c7'",
        "index in ['c1', 'c11']",
        "x > 0.1",
        "x != x",
        "age != 3",
        "~(age > 3)",
        "2 < n <= 9",
        "abs(n - 6) < 2",
        "n.between(3, m)",
        "good",
        "day >= '2020-02-01'",
        "day.dt.month == 1",
        # The rest depend on other rows.
        "n > n.mean()",
        "n in m",
        "n.isin(m)",
        "~tissue.duplicated()",
        "n.shift(1) > 3",
        "index == n.idxmax()",
        "@MASK & good",
    ],
)
def test_as_query(where):
    expected = FRAME.query(where, engine="python")["n"].to_numpy()
    found = rows_where(Table("obs", Counted(FRAME)), where)
    assert (found.tolist(), found.dtype) == (expected.tolist(), np.int64)


def test_only_the_named_columns_are_read_and_in_pieces(monkeypatch):
    reader, lengths, evaluate = Counted(FRAME), [], pd.DataFrame.eval
    monkeypatch.setattr(
        pd.DataFrame, "eval", lambda f, *a, **k: lengths.append(len(f)) or evaluate(f, *a, **k)
    )
    local = 3  # noqa: F841
    rows = rows_where(Table("obs", reader), "`cell type` in ['B']\n& abs(n) > @local")
    assert (rows.tolist(), lengths) == ([4, 7, 8, 11], [5, 5, 2])
    assert reader.read == {"cell type": 12, "n": 12}


def test_labels_and_columns_that_only_some_parts_have():
    one = pd.DataFrame({"tissue": pd.Categorical(["lung", "gut"]), "n": [1, 5]})
    other = pd.DataFrame({"tissue": pd.Categorical(["eye", "gut"])})
    table = concat_obs([Table("obs", one), Table("obs", other)], ["a", "b"])
    picked = {"tissue == 'eye'": [2], "n > 0": [0, 1], "part == 'b' & tissue == 'gut'": [3]}
    picked |= {"index > 2": [3], "n.isna()": [2, 3]}
    assert {where: rows_where(table, where).tolist() for where in picked} == picked


def test_a_misspelt_label_is_told_of():
    with pytest.warns(UserWarning, match="no label 'Lung'. It has 'lung'"):
        assert not len(rows_where(Table("obs", FRAME), "tissue == 'Lung'"))


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("tisue == 'lung'", "no column 'tisue'. Did you mean 'tissue'"),
        ("tissue == lung", "no column 'lung'. Text goes in quotes"),
        ("`cell typ` == 'B'", "no column 'cell typ'"),
        ("cell type == 'B'", "backticks"),
        ("n = 3", "Compare with =="),
        ("", "not an expression"),
        ("n > @nothing", "no variable 'nothing'"),
        ("n", "gives int64 values"),
        ("1 == 1", "no value for each row"),
        ("n.sort_values(ascending=False) > 3", "other rows"),
        ("tissue > 3", "'tissue' is category"),
    ],
)
def test_a_bad_expression(where, message):
    with pytest.raises(ValueError, match=message):
        rows_where(Table("obs", FRAME), where)
