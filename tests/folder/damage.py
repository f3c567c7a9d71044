"""Changing a store folder behind its back, by what docs/format.md says of it."""

import hashlib
import json
import zlib
from contextlib import contextmanager

from sparseloader.folder import files


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def seal(folder, manifest):
    body = {key: value for key, value in manifest.items() if key != "sha256"}
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    body["sha256"] = hashlib.sha256(text.encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(body, indent=1) + "\n")


def without_row_checksums(folder):
    """The folder as the first release would have written it."""
    manifest = manifest_of(folder)
    for name in manifest.pop("row_checksums", ()):
        (folder / name).unlink()
    seal(folder, manifest)
    return folder


def reseal(folder, **changes):
    """Give a changed folder good checksums, so that only the checks of structure stand."""
    manifest, size = manifest_of(without_row_checksums(folder)), files.PIECE_BYTES
    for name in manifest["files"]:
        raw = (folder / name).read_bytes()
        crcs = [zlib.crc32(raw[at : at + size]) for at in range(0, len(raw), size)]
        manifest["files"][name] = {"bytes": len(raw), "crc32": crcs}
    seal(folder, manifest | changes)


@contextmanager
def flipped(path, bit):
    """The file with one bit flipped, in place."""

    def flip():
        with path.open("r+b") as file:
            file.seek(bit // 8)
            byte = file.read(1)[0]
            file.seek(bit // 8)
            file.write(bytes([byte ^ 1 << bit % 8]))

    flip()
    try:
        yield
    finally:
        flip()
