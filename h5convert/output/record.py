"""What an output was built from, and whether that still holds. Imports no numpy: a run with nothing to do is quick."""

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from h5convert.common.digests import digest, digest_file
from h5convert.common.words import short_path
from h5convert.errors import Refused
from h5convert.format.names import MANIFEST, REVISION, is_inside
from h5convert.hdf5.discover import Found
from h5convert.output.workspace import Workspace
from h5convert.storage import stamp
from h5convert.storage.base import Stamp
from h5convert.storage.machine import usable_cpus


@dataclass
class Record:
    """Unlike the manifest, this knows paths and times. Losing it costs a rebuild, and nothing else."""

    revision: int = REVISION
    options: dict[str, Any] = field(default_factory=dict)
    out: str = ""
    base: str = ""
    sources: list[str] = field(default_factory=list)
    companions: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, list[Any]] = field(default_factory=dict)  # stamp and digest of every file that was read
    files: dict[str, list[Any]] = field(default_factory=dict)  # size and checksum of every file that we wrote
    shards: dict[str, Any] = field(default_factory=dict)  # by key: its receipt, and the path of each part
    stats: dict[str, Any] = field(default_factory=dict)  # of single shards
    summary: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def load(path: str) -> "Record | None":
        try:
            with open(path, "rb") as file:
                content = json.load(file)
            if content.pop("checksum") != digest(json.dumps(content)) or not all(map(is_inside, content["files"])):
                return None
            return Record(**content)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None

    def dumps(self) -> bytes:
        body = json.dumps(vars(self))
        return f'{body[:-1]}, "checksum": "{digest(body)}"}}'.encode()

    def moved(self, path: str, base: str) -> str:
        """Where a file would be if it had moved along with the sources."""
        return path if base == self.base else os.path.normpath(os.path.join(base, os.path.relpath(path, self.base)))

    def locate(self, out: str) -> Found:
        """The sources of the output in this folder: where they were, or else where they moved along with it."""
        base = self.base
        if not os.path.exists(self.sources[0]):
            nearby = os.path.join(os.path.normpath(os.path.join(out, os.path.relpath(self.base, self.out))), "")
            base = nearby if os.path.exists(self.moved(self.sources[0], nearby)) else base
        companions = {name: self.moved(file, base) for name, file in self.companions.items()}
        return Found([self.moved(file, base) for file in self.sources], companions=companions)


class Fingerprints:
    """Each input's identity, taken once. A digest is reused while the file's stamp stays the same."""

    def __init__(self, by_content: bool, known: Mapping[str, list[Any]]) -> None:
        self.by_content, self._known = by_content, known
        self.stamps: dict[str, Stamp | None] = {}
        self._digests: dict[str, str | None] = {}

    def take(self, files: Iterable[str], stamps: Mapping[str, Stamp | None] | None = None) -> None:
        """`stamps` are those of files that were already read."""
        new = [file for file in files if file not in self.stamps]
        for file in new:
            now = self.stamps[file] = stamps[file] if stamps else stamp(file)
            before, content = self._known.get(file, (None, None))
            self._digests[file] = content if now and before == list(now) else None
        if self.by_content and (unread := [file for file in new if self.stamps[file] and not self._digests[file]]):
            from concurrent.futures import ThreadPoolExecutor

            pool, over = ThreadPoolExecutor(usable_cpus()), threading.Event()
            try:
                contents = pool.map(lambda file: _content(file, over.is_set), unread)
                self._digests.update(zip(unread, contents, strict=True))
            finally:
                over.set()
                pool.shutdown(cancel_futures=True)

    def only(self, files: set[str]) -> None:
        """Forget the files that an earlier build read, and this one does not."""
        self.stamps = {file: each for file, each in self.stamps.items() if file in files}

    def entries(self) -> dict[str, list[Any]]:
        return {file: self.entry(file) for file in self.stamps}

    def entry(self, file: str) -> list[Any]:
        now = self.stamps[file]
        return [now and list(now), self._digests[file]]

    def identity(self, file: str) -> str:
        return (
            str(self._digests[file])
            if self.by_content
            else f"{file!a} {self.stamps[file] and tuple(self.stamps[file] or ())}"
        )

    def matches(self, file: str, entry: list[Any]) -> bool:
        now, content = self.entry(file)
        return bool(content == entry[1] if self.by_content and entry[1] else now == entry[0])


def _content(file: str, abandoned: Callable[[], bool] = bool) -> str:
    try:
        return digest_file(file, abandoned) if os.path.isfile(file) else "not a file"
    except OSError as error:
        return f"unreadable {error.errno}"


def damaged_files(record: Record, out: str, checked: int) -> dict[str, str]:
    """What is wrong with each of our files. Only those changed after the time `checked` are read."""
    damage = {}
    for name, (size, checksum) in record.files.items():
        path = os.path.join(out, name)
        if not (now := stamp(path)):
            damage[name] = "is missing"
        elif now[0] != size or (
            (max(now.modified, int(now.version)) > checked or name == MANIFEST) and _content(path) != checksum
        ):
            damage[name] = "is damaged"
    return damage


def changes(record: Record, options: dict[str, Any], found: Found, fingerprints: Fingerprints) -> Iterator[str]:
    """How the options and the inputs differ from the record."""
    if record.revision != REVISION:
        yield "it was written by a version of h5convert that read the sources differently"
    implied = ("codec", "chunk_size") if record.options.get("format") != options["format"] else ()
    for name, value in options.items():
        if record.options.get(name) != value and name not in implied:
            option = "-f" if name == "fields" else f"--{name.replace('_', '-')}"
            yield f"the option {option} changed"
    has_moved = fingerprints.by_content and found.names.keys().isdisjoint(record.sources)
    base = found.base if has_moved else record.base
    before = {record.moved(file, base): file for file in record.sources}
    yield from (f"{short_path(file)} was added" for file in found.files if file not in before)
    yield from (f"{short_path(file)} was removed" for file in before if file not in found.names)
    if before.keys() == found.names.keys() and list(before) != found.files:
        yield "the order of the sources changed"

    now_at = {old: [new] for new, old in before.items() if new in found.names}
    now_at |= {old: [found.companions.get(name, old)] for name, old in record.companions.items()}
    for old in record.inputs.keys() - set(record.sources) - now_at.keys():
        # A link to it may be relative, and have moved along, or absolute.
        now_at[old] = list({record.moved(old, base), *[old] * os.path.exists(old)})
    fingerprints.take(file for files in now_at.values() for file in files)
    for old, files in now_at.items():
        for file in files:
            if not fingerprints.matches(file, record.inputs[old]):
                yield f"{short_path(file)} changed"


def sources_of(out: str) -> Found:
    """The files that an output was converted from."""
    space = Workspace(out)
    if not (record := Record.load(space.record)):
        raise Refused(f"{out}: the record of its sources is lost. Run `h5convert convert` again to restore it.")
    return record.locate(space.out)
