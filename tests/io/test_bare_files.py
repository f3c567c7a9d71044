"""Matrix Market, svmlight and scipy's npz."""

import bz2
import gzip
import io
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import sparseloader as sl
from sparseloader.io.readers import text
from tests.io.files import assert_holds
from tests.matrices import counts

pytestmark = pytest.mark.usefixtures("small_blocks")
X = counts(37, 37)
BANNER = "%%MatrixMarket matrix coordinate integer general\n"
SAVED_AS = {
    "plain": str.encode,
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "latin-1": lambda text: text.encode("latin-1"),
    "spaced": lambda text: text.replace("\n", " \n\n").replace(" ", "\t").rstrip().encode(),
}


@pytest.fixture
def write(tmp_path):
    def write(content, name="file"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def market(matrix, **options):
    body = io.BytesIO()
    scipy.io.mmwrite(body, matrix, **options)
    return body.getvalue().decode()


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_matrix_market_however_it_was_saved(saved_as, write, device):
    matrix = X[:20].astype(float) / -7
    path = write(SAVED_AS[saved_as](market(matrix, precision=17, comment="é")))
    assert_holds(sl.load(path, device=device), matrix)
    assert_holds(sl.load(path, device=device, transpose=True), matrix.T)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(
    ("symmetry", "sign"), [("general", 0), ("symmetric", 1), ("skew-symmetric", -1)]
)
def test_matrix_market_symmetries(symmetry, sign, dense, write):
    matrix = X + sign * X.T
    assert_holds(
        sl.load(write(market(matrix.toarray() if dense else matrix, symmetry=symmetry))), matrix
    )


@pytest.mark.parametrize(
    ("field", "symmetry", "sign"),
    [("real", "symmetric", 1), ("pattern", "symmetric", 1), ("integer", "skew-symmetric", -1)],
)
def test_a_symmetric_entry_may_be_on_either_side_but_not_on_both(field, symmetry, sign, write):
    def listing(matrix):
        content = market(sp.coo_array(matrix.astype(int)), field=field, symmetry="general")
        return write(content.replace("general", symmetry))

    lower = np.tril(X.toarray() > 0 if field == "pattern" else X.toarray(), -1).astype(int)
    whole, even = lower + sign * lower.T, np.add.outer(range(37), range(37)) % 2 == 0
    assert_holds(sl.load(listing(np.triu(whole))), whole)
    mixed = np.where(even, lower, sign * lower.T)
    assert_holds(sl.load(listing(mixed), transpose=True), whole.T)
    with pytest.raises(sl.FormatError, match=r"file: .*one triangle.*'general'"):
        sl.load(listing(whole))
    mixed[30, 7] = mixed[7, 30] = 1
    with pytest.raises(sl.FormatError, match=r"both \(31, 8\) and \(8, 31\)"):
        sl.load(listing(mixed))


def test_repeats_and_the_diagonal_under_a_symmetry(write):
    body = "3 3 5\n1 1 7\n2 1 1\n2 1 2\n1 3 4\n1 3 1\n"
    store = sl.load(write(BANNER.replace("general", "symmetric") + body))
    assert_holds(store, [[7, 3, 5], [3, 0, 0], [5, 0, 0]])
    with pytest.raises(sl.FormatError, match="value on its diagonal"):
        sl.load(write(BANNER.replace("general", "skew-symmetric") + body))


def test_matrix_market_numbers_as_other_programs_spell_them(write):
    body = "1 4 5\n1 1 1e+05\n% a comment\n1 2 +2\n1 2 1\n1 3 2.5D0\n1 4 -Inf\n"
    assert_holds(sl.load(write(BANNER + body)), [[1e5, 3, 2.5, -np.inf]])
    assert_holds(sl.load(write(f"{BANNER}1 1 1\n1 1 {2**53 + 1}")), [[2**53 + 1]])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("2 2 1\n1 1 1\n2 2 2\n", "more entries than the 1"),
        ("2 2 3\n1 1 1\n", "only 1"),
        ("2 2 999999999999\n1 1 1\n", "claims 999,999,999,999 entries"),
        ("1000000000000 2 1\n1 1 1\n", "claims 1,000,000,000,000 rows"),
        (f"{2**63} 2 1\n1 1 1\n", "claims 9,223,.* rows"),
        (f"{10**30} 2 1\n1 1 1\n", "claims 1,000,.* rows"),
        ("2 99999999999 1\n1 1 1\n", "99,999,999,999 columns"),
        ("2 2 2\n1 1 1\n1 2 1,5\n", "line 4 is '1 2 1,5'"),
        ("2 2 1\n1 2 1 000\n", "line 3"),
        ("2 2 1\n1 2 1.234.567\n", "line 3"),
        ("2 2 1\n1 2 12-\n", "line 3"),
        ("2 2 1\n1 2.5 1\n", "line 3"),
        ("2 2 2\n1 2\n1 1 1 1\n", "line 3"),
        ("%\n2 2 1\n0 1 1\n", "line 4.*index"),
        ("2 2\n", "numbers of rows"),
        ("% nothing else\n", "ends before"),
        ("2 2 1\n1e+99 1 1\n", "line 3.*index"),
        ("2 2 1\n1e-01 1 1\n", "line 3.*not a count"),
        pytest.param(f"{'9' * 5000} 2 1\n1 1 1\n", "not a count", id="5000 digits"),
    ],
)
def test_malformed_matrix_market(body, cause, write):
    with pytest.raises(sl.FormatError, match=f"file: .*{cause}"):
        sl.load(write(BANNER + body))


def test_matrix_market_indices_as_r_and_numpy_spell_them(write):
    body = "1e+05 2.0 4 % sizes\n1e+05 1 1e+05\n 2.500000e+01\t2.000000e+00 2\n3.0 +1 3\n4 1 4\n"
    expected = sp.coo_array(([1e5, 2, 3, 4], ([99_999, 24, 2, 3], [0, 1, 0, 0])))
    assert_holds(sl.load(write(BANNER + body), transpose=True), expected.T)


def test_matrix_market_remedies_work(write):
    whole = BANNER.replace("general", "symmetric") + "2 2 1\n1 2 5\n2 1 5\n"
    with pytest.raises(sl.FormatError, match="correct the count in the size line"):
        sl.load(write(whole))
    whole = whole.replace("2 2 1", "2 2 2")
    with pytest.raises(sl.FormatError, match="change 'symmetric' to 'general'"):
        sl.load(write(whole))
    assert_holds(sl.load(write(whole.replace("symmetric", "general"))), [[0, 5], [5, 0]])
    rounded = f"{BANNER}1 2000000 1\n1 1.23457e+06 1\n"
    with pytest.raises(sl.FormatError, match=r"line 3 .*rounded.*all of its digits"):
        sl.load(write(rounded))
    store = sl.load(write(rounded.replace("1.23457e+06", "1234567")))
    assert store.to_scipy().indices.tolist() == [1234566]
    with pytest.raises(sl.FormatError, match="line 1 is '```', and the file must start"):
        sl.load(write(f"```\n{BANNER}1 1 1\n1 1 1\n```"))


@pytest.mark.parametrize("content", [f"{BANNER}1 1 1\n1 1 7\n", "0 1:7\n"])
def test_text_that_is_not_utf8_is_named(content, write):
    with pytest.raises(sl.FormatError, match=r"line 1 .*Save the file as UTF-8"):
        sl.load(write(content.encode("utf-16-le")))
    assert_holds(sl.load(write(content.encode())), [[7]])


@pytest.mark.parametrize("start", [f"{BANNER}%", f"{BANNER}1 1 1\n1 1 ", "1 1:"])
def test_an_endless_line_is_refused(start, write, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE", 1000)
    with pytest.raises(sl.FormatError, match="line of more than 1,000 characters"):
        sl.load(write(start + "1" * 2000))


def test_absurd_rows_are_blamed_on_their_own_file(write, tmp_path):
    empty_rows = write(f"{BANNER}9000 37 0\n")
    assert sl.load(empty_rows).shape == (9000, 37)
    sp.save_npz(path := tmp_path / "a.npz", sp.coo_array((10**12, 37)))
    for source in (path, [empty_rows, path]):
        with pytest.raises(sl.FormatError, match=r"a\.npz: it claims 1,000,000,000,000 rows"):
            sl.convert(source, tmp_path / "out")


def test_a_cut_gzip_file(write):
    with pytest.raises(sl.FormatError, match="truncated"):
        sl.load(write(gzip.compress(market(X).encode())[:-30]))


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_svmlight_however_it_was_saved(saved_as, write, device):
    datasets, body, labels = (
        pytest.importorskip("sklearn.datasets"),
        io.BytesIO(),
        np.arange(37) % 3,
    )
    datasets.dump_svmlight_file(X, labels, body, zero_based=False, query_id=labels + 5, comment="x")
    store = sl.load(write(SAVED_AS[saved_as](body.getvalue().decode())), device=device)
    assert_holds(store, X)
    assert store.obs.to_dict("list") == {"label": list(labels), "qid": list(labels + 5)}


def test_svmlight_base_and_width_are_decided_once(write):
    first, second = write("0.5 1:1\n", "a"), write("1,2 0:2 2:3\n", "b")
    assert_holds(sl.load(first), [[1]])
    assert_holds(sl.load(first, zero_based=True, n_columns=3), [[0, 1, 0]])
    store = sl.load([first, second])
    assert_holds(store, [[0, 1, 0], [2, 0, 3]])
    assert list(store.obs["label"]) == [(0.5,), (1, 2)]
    for options, cause in (({"zero_based": False}, "index 0"), ({"n_columns": 2}, "needs 3")):
        with pytest.raises(sl.FormatError, match=f"b: .*{cause}"):
            sl.load([first, second], **options)
    with pytest.raises(sl.FormatError, match=r"line 92 .*1:x"):
        sl.load(write("1 1:1\n" * 91 + "1 1:x\n1 1:1\n"))


@pytest.mark.parametrize(
    ("content", "rows", "obs"),
    [
        ("5 2:1 0:1\n3 1:2 1:3\n", [[1, 0, 1], [0, 5, 0]], {"label": [5, 3]}),
        ("2 5 3\n0,2 1:1\n3:2\n", [[0, 1, 0, 0, 0], [0, 0, 0, 2, 0]], {"label": [(0, 2), ()]}),
        ("1 2 9\n4 2:7\n", [[0, 7]], {"label": [(4,)]}),
        ("2 2\n0:7\n1:8\n", [[7, 0], [0, 8]], {"label": [(), ()]}),
        (" 1:2 2:1\n1 2:3\n", [[2, 1], [0, 3]], {"label": [(), (1,)]}),
        ("1:2 2:1\n1,2 2:3\n", [[2, 1], [0, 3]], {"label": [(), (1, 2)]}),
        ("-1:2.5 2:1\n1 1:4\n", [[0, 1], [4, 0]], {"label": [-1, 1], "weight": [2.5, 1]}),
        ("0:2.5 2:1\n1:3 1:4\n", [[0, 1], [4, 0]], {"label": [0, 1], "weight": [2.5, 3]}),
        ("0:2 qid:7 1:1\n", [[1]], {"label": [0], "qid": [7], "weight": [2]}),
        (
            "# a: b\n+1 qid:3 2e+00:1 # 1:9\n-1 qid:4\n",
            [[0, 1], [0, 0]],
            {"label": [1, -1], "qid": [3, 4]},
        ),
    ],
)
def test_svmlight_dialects(content, rows, obs, write):
    store = sl.load(write(content))
    assert_holds(store, rows)
    assert store.obs.to_dict("list") == obs


def test_a_first_pair_that_may_be_a_weight_or_an_entry(write):
    lines = ["0:2.5 2:1 3:4\n", "1:3 2:5\n"] * 60
    entries = [[2.5, 0, 1, 4], [0, 3, 5, 0]] * 60
    with pytest.warns(UserWarning, match=r"'0:2\.5' on line 1 .*'# label:weight'.*with a space"):
        assert_holds(sl.load(write("".join(lines))), entries)
    assert_holds(sl.load(write(" " + " ".join(lines))), entries)
    store = sl.load(write("# label:weight\n" + "".join(lines)))
    assert_holds(store, [[0, 1, 4], [0, 5, 0]] * 60)
    assert store.obs.to_dict("list") == {"label": [0, 1] * 60, "weight": [2.5, 3] * 60}
    with pytest.raises(sl.FormatError, match="label:weight"):
        sl.load(write("5:1 2:1\n"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1 1:1\n1 99999999999:1\n", "line 2 .*99,999,999,999"),
        ("1 1:1\n99999999999:1\n", "line 2 .*at most"),
        ("1 1:1\n1 2.5:1\n", "line 2 .*2.5 is not a count"),
        ("1 1:1\n1 -2:1\n", "line 2 "),
        ("1 1:1,5\n", "line 1 .*'1,5'"),
        ("1 1:1_0\n", "line 1 "),
        ("1 0:3:1 1:7:1\n", "line 1 "),
        ("1 qid:1 1:1\n1 1:1\n", "others have none"),
        ("1 99999999999 1\n1 1:1\n", "99,999,999,999 columns"),
        ("999999999999 2 1\n1 1:1\n", "claims 999,999,999,999 rows"),
    ],
)
def test_malformed_svmlight(content, cause, write):
    with pytest.raises(sl.FormatError, match=f"file: .*{cause}"):
        sl.load(write(content))


def test_svmlight_remedies_work(write):
    with pytest.raises(sl.FormatError, match=r"claims 2 rows, and it has 1 .*correct that line"):
        sl.load(write("2 2 1\n0 3:1\n"))
    with pytest.raises(sl.FormatError, match=r"needs 3 columns.*n_columns="):
        sl.load(path := write("1 2 1\n0 3:1\n"))
    assert_holds(sl.load(path, n_columns=3), [[0, 0, 1]])


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_npz(layout, tmp_path, device):
    sp.save_npz(tmp_path / "a.npz", sp.coo_array(X).asformat(layout), compressed=layout != "csr")
    assert_holds(sl.load(tmp_path / "a.npz", device=device), X)


def test_malformed_npz(tmp_path):
    path, arrays = tmp_path / "a.npz", {"format": "csr", "shape": X.shape, "indptr": X.indptr}
    for data, indices, cause in (
        (X.data, X.indices + 10**6, "out of range"),
        (X.data.astype(object), X.indices, "pickled"),
    ):
        np.savez(path, **arrays, data=data, indices=indices)
        with pytest.raises(sl.FormatError, match=cause):
            sl.load(path)
    np.savez(path, **arrays, indices=X.indices)
    with zipfile.ZipFile(path, "a") as archive, archive.open("data.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(sl.FormatError, match="claims shape"):
        sl.load(path)
    np.savez(path, X.toarray())
    with pytest.raises(sl.FormatError, match="save_npz"):
        sl.load(path)


def test_svmlight_cut_in_its_first_line_is_told_from_an_unknown_format(tmp_path):
    (tmp_path / "a.txt").write_text("1 1:1 2:")
    with pytest.raises(sl.FormatError, match=r"line 1 .* is malformed"):
        sl.load(tmp_path / "a.txt")
