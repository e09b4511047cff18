"""Notices changes of the input files, by their stamps or by hashes of their content."""

import threading
from collections.abc import Callable, Iterable, Mapping

from h5convert import storage
from h5convert.errors import Failed
from h5convert.events import Listener
from h5convert.output.record import Fingerprint
from h5convert.storage import stamps_of
from h5convert.storage.base import Stamp, thread_pool
from h5convert.storage.content import digest_file
from h5convert.storage.machine import usable_cpus

Stamps = Mapping[str, Stamp | None]


class Fingerprints:
    """The fingerprints of the inputs as they are now. Each file is looked at once.

    A hash among the `known` fingerprints is reused as long as the file's stamp has stayed the same.
    """

    def __init__(self, by_content: bool, known: Mapping[str, Fingerprint], listener: Listener) -> None:
        self.by_content = by_content
        self._known = known
        self._listener = listener
        self._taken: dict[str, Fingerprint] = {}

    def __getitem__(self, location: str) -> Fingerprint:
        return self._taken[location]

    def all(self) -> dict[str, Fingerprint]:
        return dict(self._taken)

    def take(self, locations: Iterable[str], seen: Stamps) -> None:
        """Take the fingerprints of these files. `seen` has the stamps of those that were already listed or read."""
        new = [location for location in dict.fromkeys(locations) if location not in self._taken]
        stamps = stamps_of(location for location in new if location not in seen)
        unhashed = []
        for location in new:
            stamp = seen[location] if location in seen else stamps[location]
            before = self._known.get(location)
            content = before.content if before and stamp and before.stamp == stamp else None
            self._taken[location] = Fingerprint(stamp, content)
            if self.by_content and stamp and not content:
                unhashed.append((location, stamp))
        if unhashed:
            self._hash(unhashed)

    def _hash(self, files: list[tuple[str, Stamp]]) -> None:
        self._listener.begin("hashing", sum(stamp.size for _, stamp in files), "B")
        over = threading.Event()  # after Ctrl-C, nobody should wait for the hash of a large file
        with thread_pool(usable_cpus()) as pool:
            try:
                contents = pool.map(lambda file: _content(file[0], file[1], over.is_set), files)
                for (location, stamp), content in zip(files, contents, strict=True):
                    self._taken[location] = Fingerprint(stamp, content)
                    self._listener.advance(stamp.size)
            finally:
                over.set()

    def identity(self, location: str) -> str:
        """Return the text that stands for this file in the keys of shards."""
        stamp, content = self._taken[location]
        if self.by_content:
            return str(content)
        if stamp is None:
            return f"{location!a} None"
        return f"{location!a} ({stamp.size}, {stamp.modified}, {stamp.version})"

    def matches(self, location: str, before: Fingerprint) -> bool:
        """Return whether a file is still as an earlier fingerprint describes it."""
        now = self._taken[location]
        if self.by_content and before.content:
            return now.content == before.content
        return now.stamp == before.stamp


def _content(location: str, stamp: Stamp, abandoned: Callable[[], bool]) -> str:
    if known := storage.of(location).content_id(location, stamp):
        return known
    try:
        return digest_file(location, abandoned) if storage.of(location).is_file(location) else "not a file"
    except OSError as error:
        return f"unreadable {error.errno}"


def changed_since(stamps: Stamps, listed: Stamps | None = None) -> list[str]:
    """Return the files that no longer have these stamps.

    A fresh listing, `listed`, saves a request for each object in it.
    """
    now = dict(listed or {})
    now |= stamps_of(location for location in stamps if location not in now)
    return [location for location, stamp in stamps.items() if now[location] != stamp]


def check_unchanged(stamps: Stamps, listed: Stamps | None = None) -> None:
    """Raise if one of these files no longer has its stamp."""
    for location in changed_since(stamps, listed):
        raise Failed(f"{location}: it changed while it was being read. Run the command again once it is at rest.")
