"""Convert each of many files into a part of one corpus folder, side by side on Ray.

    python scripts/convert_on_ray.py studies/*.h5ad atlas
    python scripts/convert_on_ray.py @files.txt atlas --packed

studies/lung.h5ad becomes atlas/lung. To choose a part's name, give NAME=PATH. Parts that are done
are skipped, so run it again after a failure or to add files. Every node must see the same paths.
"""

import argparse
import json
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

import sparseloader as sl
from sparseloader.folder.manifest import FILE_NAME
from sparseloader.folder.reading import Folder

SUFFIXES = re.compile(r"(\.[a-z][a-z0-9]*)?(\.(gz|bz2|xz|zip))?$", re.IGNORECASE)


@dataclass(frozen=True)
class Part:
    source: Path
    folder: Path
    options: dict[str, Any]

    @property
    def record(self) -> Path:
        """A hidden file beside the part, which says what it was made from."""
        return self.folder.with_name(f".{self.folder.name}.source.json")

    def origin(self) -> dict[str, Any]:
        files = [self.source] if self.source.is_file() else self.source.rglob("*")
        n_bytes = sum(file.stat().st_size for file in files if file.is_file())
        return {"source": str(self.source), "bytes": n_bytes, "options": self.options}

    def is_whole(self) -> bool:
        try:
            Folder.open(self.folder)
        except sl.FormatError:
            return False
        return True

    def is_half_a_copy(self) -> bool:
        """Whether the folder has no manifest, a file that only a store has, and nothing else."""
        is_apart = self.folder.is_dir() and not self.source.is_relative_to(self.folder.resolve())
        names = os.listdir(self.folder) if is_apart else []
        return (
            "manifest.json" not in names
            and any(name.endswith((".checksums.npy", ".categories.parquet")) for name in names)
            and all(map(FILE_NAME.fullmatch, names))
        )

    def conflict(self) -> str | None:
        """Why a whole part is not what converting the source would give now, if that is known."""
        try:
            made = json.loads(self.record.read_text())
        except (FileNotFoundError, ValueError):  # it was converted in another way
            return None
        if made["source"] != str(self.source):
            return (
                f"{self.folder} was made from {made['source']}. If this is another study, give it "
                f"as NAME={self.source}. To replace the part, say --overwrite."
            )
        if self.source.exists() and made != self.origin():
            return (
                f"the file's size or the options have changed since {self.folder} was made. "
                "To replace the part, say --overwrite."
            )
        return None


def convert(part: Part) -> str | None:
    """Runs on a worker. Returns what went wrong, as text, since not every error can be pickled."""
    try:
        origin = part.origin()
        if part.is_half_a_copy() and part.source.exists():
            shutil.rmtree(part.folder)  # convert() replaces only a folder that has a manifest
        sl.convert(part.source, part.folder, overwrite=True, **part.options)
        part.record.write_text(json.dumps(origin))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def named(inputs: list[str], out: Path, options: dict[str, Any]) -> list[Part]:
    """A name depends on its input alone, so that it stays the same as the list grows."""
    parts: dict[str, Part] = {}
    for given in filter(None, inputs):
        name, equals, path = given.partition("=")
        if not equals or os.path.exists(given) or os.sep in name:
            name, path = SUFFIXES.sub("", os.path.basename(os.path.abspath(given)), count=1), given
        if not name or name.startswith("."):
            raise ValueError(f"{name!r} can't name a part. Give NAME={path}.")
        part = Part(Path(path).expanduser().resolve(), out / name, options)
        other = parts.setdefault(name.casefold(), part)  # some file systems ignore case
        if other.source != part.source:
            raise ValueError(
                f"{other.source} and {part.source} would both be the part {name!r}. "
                "Give them as NAME=PATH, each with a name of its own."
            )
    return list(parts.values())


def convert_all(parts: list[Part], cpus: int) -> dict[Path, str]:
    """What went wrong with each part that failed."""
    task, failures = ray.remote(num_cpus=cpus)(convert), {}
    running = {task.remote(part): part for part in parts}
    while running:
        (ended,), _ = ray.wait(list(running))
        part = running.pop(ended)
        try:
            problem = ray.get(ended)
        except ray.exceptions.RayError as error:  # its worker died, on every try
            problem = str(error)
        if problem is None and not part.is_whole():
            problem = f"a worker wrote {part.folder}, but not on a disk that this machine shares"
        if problem is None:
            print(f"converted {part.source} into {part.folder}", flush=True)
        else:
            failures[part.folder] = f"{part.source}: {problem}"
    return failures


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
        fromfile_prefix_chars="@",
    )
    add = parser.add_argument
    add("inputs", nargs="+", metavar="IN", help="PATH, NAME=PATH, or @FILE with one a line")
    add("out", type=Path, metavar="OUT", help="the corpus folder")
    add("--packed", action="store_true", help="write the packed layout")
    add("--options", type=json.loads, default={}, help='more for convert(): {"matrix": "raw"}')
    add("--overwrite", action="store_true", help="also convert the parts that are done")
    add("--cpus", type=int, default=1, help="for each file")
    add("--address", help="of a Ray cluster; by default Ray finds one, or starts one here")
    args = parser.parse_args(arguments)
    if not isinstance(args.options, dict):
        parser.error("--options must be a JSON object")
    out = args.out.expanduser().resolve()
    if out.is_file() or (out / "manifest.json").exists():
        parser.error(f"{out} is a file or one store. The last argument is the corpus folder.")
    try:
        parts = named(args.inputs, out, args.options | ({"packed": True} if args.packed else {}))
    except ValueError as error:
        parser.error(str(error))

    waiting, failures = [], {}
    for part in parts:
        if args.overwrite or not part.is_whole():
            waiting.append(part)
        elif conflict := part.conflict():
            failures[part.folder] = f"{part.source}: {conflict}"
        else:
            print(f"skipped {part.source}: {part.folder} is done")
    n_skipped = len(parts) - len(waiting) - len(failures)
    if waiting:
        if not ray.is_initialized():
            ray.init(args.address, include_dashboard=False)
        failures |= convert_all(waiting, args.cpus)
    for failure in failures.values():
        print(f"failed {failure}", file=sys.stderr)
    n_converted = len(parts) - n_skipped - len(failures)
    print(f"{n_converted} converted, {n_skipped} skipped, {len(failures)} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
