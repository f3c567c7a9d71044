"""URLs of any file system: which bytes are asked for, and how they are named."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import sparseloader as sl
from sparseloader.folder import urls
from sparseloader.folder.locations import entries, locate
from sparseloader.folder.reading import Folder
from tests.folder.damage import without_row_checksums
from tests.matrices import counts

X = counts(60, 37, 0.4, high=300)
EMBEDDING = np.arange(60 * 3, dtype=np.float32).reshape(60, 3)
OBS = pd.DataFrame({"n": np.arange(60)})


@pytest.fixture
def memory(monkeypatch):
    """An empty file system at memory://, with the ranges that it has been asked for."""
    monkeypatch.setattr(urls, "_WAITS", (0, 0))
    system, asked, cat_file = MemoryFileSystem(), [], MemoryFileSystem.cat_file

    def noted(self, path, start=None, end=None):
        asked.append((path.rpartition("/")[2], start, end))
        return cat_file(self, path, start, end)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", noted)
    system.mkdir("/test")
    yield system, asked
    system.rm("/test", recursive=True)


def assert_right(store):
    np.testing.assert_array_equal(store[:], X[store.row_ids].toarray())
    np.testing.assert_array_equal(store.obs["n"], store.row_ids)
    np.testing.assert_array_equal(store.obsm["e"], EMBEDDING[store.row_ids])


def write(out, rows=slice(None), **options):
    return sl.convert(X[rows], out, obs=OBS[rows], obsm={"e": EMBEDDING[rows]}, **options)


@pytest.mark.parametrize("seed", range(20))
def test_any_ranges_arrive_in_their_order_with_little_else(memory, monkeypatch, seed):
    monkeypatch.setattr(urls, "_REQUEST_BYTES", 50)
    monkeypatch.setattr(urls, "_ROUND", 7)
    rng, (system, asked) = np.random.default_rng(seed), memory
    content = rng.integers(256, size=3000, dtype=np.uint8)
    system.pipe("/test/file", content.tobytes())
    starts = rng.integers(2880, size=rng.integers(1, 60))
    starts = np.sort(starts) if seed % 2 else starts
    ends = starts + rng.integers(120, size=len(starts)) * (rng.random(len(starts)) < 0.9)
    out = np.empty((ends - starts).sum(), np.uint8)
    locate("memory://test/file").read_ranges(starts, ends, out)
    expected = np.concatenate([content[a:b] for a, b in zip(starts, ends, strict=True)])
    np.testing.assert_array_equal(out, expected)
    assert sum(end - start for _, start, end in asked) <= len(out) * 9 / 8
    assert all(0 < end - start <= 50 for _, start, end in asked)


def test_small_gaps_are_fetched_to_save_requests(memory):
    system, asked = memory
    system.pipe("/test/file", bytes(9000))
    starts = np.array([0, 110, 220, 5000])
    locate("memory://test/file").read_ranges(starts, starts + 100, np.empty(400, np.uint8))
    assert asked == [("file", 0, 320), ("file", 5000, 5100)]


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("kind", ["plain", "packed", "old"])
def test_a_folder_of_many_pieces_with_a_large_obsm_array(memory, monkeypatch, tmp_path, kind):
    monkeypatch.setattr("sparseloader.folder.rows._FETCH_BYTES", 400)
    folder = write(tmp_path / "a", packed=kind == "packed")
    memory[0].put(str(without_row_checksums(folder) if kind == "old" else folder), "/test/a", True)
    for shard in (None, (0, 3), (2, 3)):
        assert_right(sl.load("memory://test/a", device="cpu", shard=shard))
    Folder.open(locate("memory://test/a")).verify()


def test_a_file_that_is_cut_or_missing_is_found_on_opening(memory, tmp_path):
    system, url = memory[0], locate("memory://test/a")
    system.put(str(write(tmp_path / "a")), "/test/a", True)
    system.pipe("/test/a/data.npy", b"x" * 200)
    with pytest.raises(sl.FormatError, match=r"memory://test/a: data\.npy is truncated"):
        Folder.open(url)
    system.rm("/test/a/indices.npy")
    with pytest.raises(sl.FormatError, match=r"indices\.npy is missing"):
        Folder.open(url)
    system.pipe("/test/a/manifest.json", system.cat("/test/a/manifest.json")[:100])
    with pytest.raises(sl.FormatError, match=r"manifest\.json is truncated"):
        Folder.open(url)


class _Files(SimpleHTTPRequestHandler):
    """Python's server of files, which ignores ranges unless `has_ranges`."""

    has_ranges = True

    def do_GET(self):
        path = Path(self.translate_path(self.path))
        if "private" in self.path and "token=hunter2222" not in self.path:
            self.send_error(403)
        elif self.has_ranges and "Range" in self.headers and path.is_file():
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body = path.read_bytes()[first : last + 1]
            self.send_response(206)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)
        else:
            super().do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    pytest.importorskip("aiohttp", reason="needs aiohttp: install sparseloader[remote]")
    monkeypatch.setattr(urls, "_WAITS", (0, 0))
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 128)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_corpus_on_a_web_server(site, tmp_path, monkeypatch):
    write(tmp_path / "atlas" / "a 1%", slice(30))
    write(tmp_path / "atlas" / "b#2", slice(30, None))
    for url in (f"{site}/atlas", f"{site}/atlas/"):
        assert entries(locate(url)) == {"a 1%": True, "b#2": True}
        assert_right(sl.load(url, device="cpu", shard=(1, 7)))
    monkeypatch.setattr(_Files, "has_ranges", False)
    with pytest.raises(ConnectionError, match=r"asked for \d+ bytes and got"):
        sl.load(f"{site}/atlas", shard=(1, 7))


def test_a_token_in_the_query_goes_with_every_request_and_into_no_message(site, tmp_path):
    write(tmp_path / "private")
    store = sl.load(f"{site}/private?token=hunter2222", device="cpu")
    assert_right(store)
    with pytest.raises(PermissionError, match=f"{site}/private/manifest.json") as raised:
        sl.load(f"{site}/private?token=hunter3333")
    assert "hunter" not in f"{raised.value!r} {store!r}"
    assert raised.value.__context__ is None


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://bucket/atlas/", "s3://bucket/atlas"),
        ("s3://key:pass/word@bucket/atlas", "s3://***@bucket/atlas"),
        ("sftp://me:p@ss@host:22/atlas", "sftp://***@host:22/atlas"),
        ("https://token@host/atlas", "https://***@host/atlas"),
        ("https://host:80/atlas?signature=abc", "https://host:80/atlas"),
        ("https://host:80/atlas?user=a@b&signature=abc", "https://***"),
        ("ftp://me:what?@host/atlas", "ftp://***"),
        ("hf://datasets/lab/atlas@main", "hf://datasets/lab/atlas@main"),
        ("simplecache::ftp://me:word@host/atlas", "simplecache::ftp://***@host/atlas"),
    ],
)
def test_a_url_prints_without_its_secrets(given, shown):
    url = locate(given, {"secret": "word"}) / "part"
    assert (str(url), repr(url.parent), url.name) == (f"{shown}/part", f"Url({shown!r})", "part")


def test_a_file_url_is_a_path(tmp_path):
    folder = write(tmp_path / "a b")
    for url in (f"file://{folder}", folder.as_uri()):
        assert_right(sl.load(url, device="cpu", mmap=True))


def test_a_protocol_that_is_unknown_or_lacks_its_package(monkeypatch):
    with pytest.raises(ValueError, match="Protocol not known: nothing"):
        sl.load("nothing://atlas")
    known = {"class": "absent_package.Files", "err": "Install absent_package"}
    monkeypatch.setitem(pytest.importorskip("fsspec.registry").known_implementations, "far", known)
    with pytest.raises(ImportError, match=r"Install absent_package.*sparseloader\[remote\]"):
        sl.load("far://atlas")


def test_small_parts_tables_are_fetched_together_and_once(memory, tmp_path, monkeypatch):
    system, asked = memory
    for part in range(6):
        write(tmp_path / str(part), slice(10 * part, 10 * part + 10))
    system.put(str(tmp_path), "/test/atlas", recursive=True)
    store, together = sl.load("memory://test/atlas"), threading.Barrier(6, timeout=60)
    cat_file = MemoryFileSystem.cat_file

    def with_the_others(self, path, start=None, end=None):
        if path.endswith("obs.parquet"):
            together.wait()
        return cat_file(self, path, start, end)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", with_the_others)
    assert store.obs["n"].tolist() == [*range(60)]
    assert [name for name, *_ in asked].count("obs.parquet") == 6
