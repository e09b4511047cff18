"""Follows soft and external links one at a time, by the rules of HDF5.

HDF5 could follow them itself. But it does not tell which files it passed through or looked for, nor why a link
failed, and it cannot open a second object in a bucket.
"""

import os
from typing import NamedTuple, TypeAlias

from h5py import h5d, h5f, h5g, h5l, h5o, h5t

from h5convert.common import globs
from h5convert.common.words import decode, encode
from h5convert.errors import BadSource
from h5convert.hdf5.file import encodings
from h5convert.hdf5.file.opening import HDF5_ERRORS, OpenObject, SourceFile, open_source
from h5convert.limits import LIMITS
from h5convert.storage.base import Stamp
from h5convert.storage.search import FileSearch, look_for, prefixes_in

_MOST_HOPS = 16  # HDF5's own limit, which ends a circle of links

Object: TypeAlias = h5g.GroupID | h5d.DatasetID | h5t.TypeID
"""h5py's low-level id of a group, a dataset or a named type."""


class Absent(Exception):
    """There is no such object. The message, if there is one, suggests a similar name."""


class Dangling(Exception):
    """A link leads nowhere."""


class HardLink(NamedTuple):
    """A name under which HDF5 can open an object without following any link."""

    group: Object
    name: bytes


class LinkFollower:
    """Follows the links of one open file, and keeps open the files that they lead to."""

    def __init__(self, source: SourceFile, opener: OpenObject | None = None) -> None:
        self.source = source
        self.lookups: list[FileSearch] = []  # those that were made on the way to the last object
        self._opener = opener
        self._linked: dict[str, SourceFile] = {}
        self._hops = 0
        self._last_group: tuple[Object, dict[str, str] | None] = (None, None)  # with its `stored_names`

    def close(self) -> None:
        self._last_group = (None, None)
        for source in (*self._linked.values(), self.source):
            source.close()
        self._linked.clear()

    def source_of(self, obj: Object) -> SourceFile:
        """Return the file that really holds an object, which may have been reached through an external link."""
        if not self._linked:
            return self.source
        return self._linked.get(os.fsdecode(h5f.get_name(obj)), self.source)

    def child(self, group: Object, name: str) -> Object:
        """Open a member of a group.

        Raises Absent, Dangling, BadSource for a linked file that does not open, or an error of HDF5.
        """
        return h5o.open(*self._start(group, name))

    def stored_names(self, group: Object) -> dict[str, str] | None:
        """Map the real names of a group's members to AnnData's numbered ones, or return None if they are not
        numbered.
        """
        if group is not self._last_group[0]:
            self._last_group = (group, encodings.stored_names(group) if isinstance(group, h5g.GroupID) else None)
        return self._last_group[1]

    def resolve(self, path: str) -> HardLink:
        """Follow an absolute path to the hard link at its end. Raises as `child` does."""
        link = _root(self.source.handle)
        for name in globs.levels(path):
            link = self._start(h5o.open(*link), name)
        return link

    def _start(self, group: Object, name: str) -> HardLink:
        self._hops = 0
        self.lookups.clear()
        return self._member(group, encode((self.stored_names(group) or {}).get(name, name)))

    def _member(self, group: Object, name: bytes) -> HardLink:
        if not isinstance(group, h5g.GroupID):
            raise Absent
        try:
            link = group.links.get_info(name)
        except HDF5_ERRORS:
            if group.links.exists(name):
                raise
            raise Absent from None
        if link.type == h5l.TYPE_HARD:
            return HardLink(group, name)
        self._hops += 1
        if self._hops > _MOST_HOPS:
            raise Dangling("too many links in a row")
        if link.type == h5l.TYPE_SOFT:
            return self._follow_soft(group, decode(group.links.get_val(name)))
        if link.type == h5l.TYPE_EXTERNAL:
            file, path = group.links.get_val(name)
            return self._follow_external(group, os.fsdecode(file), decode(path))
        raise Dangling("a user-defined link")

    def _follow_soft(self, group: Object, path: str) -> HardLink:
        start = _root(group) if path.startswith("/") else HardLink(group, b".")
        try:
            return self._descend(start, path)
        except (Absent, Dangling):
            raise Dangling(f"a dangling link to {path}") from None

    def _follow_external(self, group: Object, name: str, path: str) -> HardLink:
        lookup = look_for(name, self.source_of(group).location, prefixes_in("HDF5_EXT_PREFIX"))
        self.lookups.append(lookup)
        try:
            if lookup.found is None:
                raise Absent
            source = self._open(lookup.found, lookup.tried[lookup.found])
            return self._descend(_root(source.handle), path)
        except (Absent, Dangling):
            raise Dangling(f"a dangling external link to {name}::{path}") from None

    def _descend(self, link: HardLink, path: str) -> HardLink:
        for name in globs.levels(path):
            link = self._member(h5o.open(*link), encode(name))
        return link

    def _open(self, location: str, stamp: Stamp | None) -> SourceFile:
        """Open a linked file. Each is opened once, so that a group which is reached again is known to be the same."""
        if location == self.source.location:
            return self.source
        if location not in self._linked:
            self._close_idle()
            self._linked[location] = open_source(location, stamp, self._opener)
        return self._linked[location]

    def _close_idle(self) -> None:
        idle = [location for location, source in self._linked.items() if not source.open_objects()]
        for location in idle[: max(0, len(idle) - LIMITS.idle_files)]:
            self._linked.pop(location).close()


def _root(within: Object | h5f.FileID) -> HardLink:
    return HardLink(h5g.open(within, b"/"), b".")


def through_link(file: str, path: str, error: BadSource) -> BadSource:
    """Restate an error about a linked file as an error about the source that links to it."""
    return BadSource(file, path, f"it links to {error}", error.passing)
