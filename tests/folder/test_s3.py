"""Folders in a real S3 server, through s3fs. Whatever the network does, no row is wrong."""

import itertools
import os
import pickle
import threading
import traceback

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import sparseloader as sl
from sparseloader.folder import urls
from tests.folder.damage import without_row_checksums
from tests.folder.s3 import KEY, SECRET, proxy_to, s3_server, storage_options
from tests.matrices import counts

s3fs = pytest.importorskip("s3fs", reason="needs s3fs: install sparseloader[remote]")
pytest.importorskip("moto.server", reason="needs an S3 server: install moto[s3], flask, flask-cors")

X = counts(48, 400, 0.5, high=300)
OBS = pd.DataFrame({"n": np.arange(48), "kind": pd.Categorical(["a", "b", "c"] * 16)})
ENTRIES = ("indices.npy", "data.npy", "words.npy")


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    absent = tmp_path_factory.mktemp("aws") / "absent"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, str(absent))
        patch.setattr(urls, "_WAITS", (0,) * len(urls._WAITS))
        patch.setattr(s3fs.S3FileSystem, "retries", 1)  # so that the second tries are ours
        with s3_server() as port:
            yield port


@pytest.fixture(scope="module")
def bucket(port):
    """Straight to the server, past the proxy."""
    system = s3fs.S3FileSystem(**storage_options(f"http://127.0.0.1:{port}"))
    system.mkdir("bucket")
    return system


@pytest.fixture(scope="module")
def upload(bucket, tmp_path_factory):
    def upload(name, matrix=X, layout="plain", obs=OBS):
        folder = tmp_path_factory.mktemp("store") / "a"
        sl.convert(matrix, folder, packed=layout == "packed", obs=obs)
        folder = without_row_checksums(folder) if layout == "old" else folder
        bucket.pipe({f"bucket/{name}/{file.name}": file.read_bytes() for file in folder.iterdir()})
        return folder

    return upload


@pytest.fixture(scope="module")
def folders(upload):
    return {layout: upload(layout, layout=layout) for layout in ("plain", "packed", "old")}


@pytest.fixture(scope="module")
def running_proxy(port):
    with proxy_to(port) as proxy:
        yield proxy


@pytest.fixture
def proxy(running_proxy, folders):
    running_proxy.fault, running_proxy.replies = lambda name: None, []
    return running_proxy


def load(proxy, name, **options):
    return sl.load(f"s3://bucket/{name}", device="cpu", storage_options=proxy.options, **options)


def assert_right(store, matrix=X):
    np.testing.assert_array_equal(store[:], matrix[store.row_ids].toarray())
    np.testing.assert_array_equal(store.obs["n"], store.row_ids)


@pytest.mark.parametrize("layout", ["plain", "packed", "old"])
@pytest.mark.parametrize("shard", [None, (1, 4)])
def test_a_folder_loads_as_it_does_from_disk(proxy, folders, layout, shard):
    store, local = load(proxy, layout, shard=shard), sl.load(folders[layout], shard=shard)
    assert_right(pickle.loads(pickle.dumps(store)))
    pd.testing.assert_frame_equal(store.obs, local.obs)
    assert sl.SparseLoader(store, 4, world_size=1).state_dict() == (
        sl.SparseLoader(local, 4, world_size=1).state_dict()
    )


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_a_shard_fetches_only_its_own_rows(proxy, folders, layout):
    store = load(proxy, layout, shard=(2, 6))
    offsets = np.load(folders[layout] / ("indptr.npy" if layout == "plain" else "word_offsets.npy"))
    own = 4 * np.diff(offsets)[store.row_ids].sum()  # a column and a value, or a word
    assert own <= proxy.sent(*ENTRIES) <= own * 9 / 8 < 4 * offsets[-1] / 4
    assert proxy.sent("obs.parquet") == 0
    assert_right(store)


def test_neighbouring_rows_are_one_request(proxy):
    store = load(proxy, "plain", where="10 <= n < 30")
    np.testing.assert_array_equal(store[:], X[10:30].toarray())
    assert [size for name, size in proxy.replies if name == "data.npy"] == [2 * X[10:30].nnz]


def test_ranges_are_fetched_side_by_side(proxy):
    together, asked = threading.Barrier(4, timeout=30), itertools.count()

    def wait_for_three_more(name):
        if name == "data.npy" and next(asked) < together.parties:
            together.wait()

    proxy.fault = wait_for_three_more
    assert_right(load(proxy, "plain", shard=(0, 6)))
    assert not together.broken
    assert next(asked) > together.parties


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_small_parts_are_fetched_side_by_side(proxy, upload, layout):
    for part, top in enumerate(range(0, 48, 16)):
        upload(f"small-{layout}/{part}", X[top : top + 16], layout, OBS[top : top + 16])
    together = threading.Barrier(3, timeout=30)

    def wait_for_the_others(name):
        if name in ("rows.checksums.npy", ENTRIES[1 if layout == "plain" else 2]):
            together.wait()

    proxy.fault = wait_for_the_others
    store = load(proxy, f"small-{layout}", where="n % 16 < 8")
    np.testing.assert_array_equal(store[:], X[np.arange(48) % 16 < 8].toarray())
    assert not together.broken


def test_a_corpus_and_a_part_that_it_gains(proxy, upload, bucket):
    upload("atlas/a", X[:20], obs=OBS[:20])
    upload("atlas/b c", X[20:30], "packed", OBS[20:30])
    bucket.pipe("bucket/atlas/README", b"notes")
    assert_right(load(proxy, "atlas"), X[:30])
    upload("atlas/c", X[30:], obs=OBS[30:])
    shard = load(proxy, "atlas/", shard=(1, 5))
    assert_right(shard)
    assert set(shard.obs["part"]) == {"a", "b c", "c"}
    bucket.rm_file("bucket/atlas/c/manifest.json")
    with pytest.raises(sl.FormatError, match=r"s3://bucket/atlas/c: it has no manifest"):
        load(proxy, "atlas")


@pytest.mark.parametrize("fault", ["cut", "drop", "short", 500])
@pytest.mark.parametrize("shard", [None, (0, 12)])
def test_a_passing_fault_is_tried_again(proxy, fault, shard):
    asked = {}

    def twice_for_each_file(name):
        asked[name] = asked.get(name, 0) + 1
        return fault if asked[name] <= 2 else None

    proxy.fault = twice_for_each_file
    assert_right(load(proxy, "plain", shard=shard))
    assert min(asked[name] for name in ("manifest.json", "", "data.npy", "obs.parquet")) > 2


@pytest.mark.parametrize("fault", ["cut", "short"])
@pytest.mark.parametrize("name", ["manifest.json", "indptr.npy", "data.npy", "obs.parquet"])
def test_a_lasting_fault_is_an_error_that_names_the_file(proxy, fault, name):
    proxy.fault = lambda asked: fault if asked == name else None
    with pytest.raises(ConnectionError, match=f"s3://bucket/plain/{name} can't be read"):
        assert_right(load(proxy, "plain"))


@pytest.mark.parametrize("layout", ["plain", "packed", "old"])
@pytest.mark.parametrize("shard", [None, (0, 12)])
def test_a_bit_flipped_on_the_way_is_an_error(proxy, layout, shard):
    for names in (ENTRIES[1:], ["indptr.npy"], ["obs.parquet"]):
        proxy.fault = lambda name, names=names: "flip" if name in names else None
        with pytest.raises(sl.FormatError, match="damaged"):
            assert_right(load(proxy, layout, shard=shard))


@pytest.mark.parametrize("shard", [None, (0, 12)])
@pytest.mark.parametrize("change", ["other values", "fewer rows", "deleted"])
def test_a_folder_replaced_while_it_is_read_is_an_error(proxy, upload, bucket, change, shard):
    upload("changing")
    other, once = X.copy(), threading.Lock()
    other.data = other.data[::-1].copy()
    pending = [change]

    def replace_before_the_values(name):
        with once:
            if name != "data.npy" or not pending:
                return
            if pending.pop() == "deleted":
                bucket.rm("bucket/changing", recursive=True)
            else:
                upload("changing", other[: 48 if change == "other values" else 2], obs=None)

    proxy.fault = replace_before_the_values
    with pytest.raises(sl.FormatError, match="load it again"):
        load(proxy, "changing", shard=shard)
    if change == "other values":  # the remedy works: nothing stale is cached
        store = load(proxy, "changing", shard=shard)
        np.testing.assert_array_equal(store[:], other[store.row_ids].toarray())


def test_a_replacement_that_row_checksums_miss_is_an_error_too(proxy, upload):
    # The values are words 2 to 4 of a row, and 5 * 1 + 7 * -2 + 9 * 1 is 0.
    first, second = (sp.csr_matrix(np.array([row] * 2) << 16) for row in ([2, 3, 2], [3, 1, 3]))
    sums = [np.load(upload("close", m, obs=None) / "rows.checksums.npy") for m in (second, first)]
    np.testing.assert_array_equal(*sums)

    def replace_before_the_values(name):
        if name == "data.npy":
            upload("close", second, obs=None)

    proxy.fault = replace_before_the_values
    with pytest.raises(sl.FormatError, match=r"\.npy was replaced while it was read"):
        load(proxy, "close", shard=(0, 2))


def test_one_folder_needs_no_right_to_list(proxy):
    proxy.fault = lambda name: None if name else 403
    assert_right(load(proxy, "plain", shard=(0, 12)))


def test_what_is_absent_or_cannot_be_done_is_said(proxy, bucket, tmp_path):
    for url in ("s3://bucket/absent", "s3://no-bucket/atlas"):
        with pytest.raises(FileNotFoundError, match=url):
            sl.load(url, storage_options=proxy.options)
    with pytest.raises(sl.FormatError, match="it is a file"):
        load(proxy, "plain/data.npy")
    with pytest.raises(ValueError, match="mmap=True reads from a disk"):
        load(proxy, "plain", mmap=True)
    copy = sl.convert("s3://bucket/packed", tmp_path / "copy", storage_options=proxy.options)
    assert_right(sl.load(copy, device="cpu", mmap=True))


@pytest.mark.parametrize(
    ("url", "more", "status", "error"),
    [
        ("s3://bucket/plain", {}, 403, PermissionError),
        ("s3://bucket/plain", {}, 500, ConnectionError),
        ("s3://bucket/plain", {"unknown": SECRET}, None, ValueError),
        (f"s3://{KEY}:{SECRET}@bucket/plain", {}, None, ValueError),
        (f"s3://bucket/plain?token={SECRET}", {}, None, FileNotFoundError),
    ],
    ids=["refused", "failing", "option", "login", "query"],
)
def test_no_error_shows_a_secret(proxy, url, more, status, error):
    proxy.fault = lambda name: status
    with pytest.raises(error, match="bucket/plain") as raised:
        sl.load(url, storage_options=proxy.options | more)
    shown = "".join(traceback.format_exception(raised.value)) + repr(raised.value)
    assert [secret for secret in (KEY, "0123456789") if secret in shown] == []
