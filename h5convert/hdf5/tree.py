"""Finds objects in one HDF5 file: by path, by glob, and by walking."""

import os
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from h5py import h5f, h5g, h5l, h5o

from h5convert.common.words import decode, encode, natural, nearest, short_path
from h5convert.errors import BadSource, Skipped
from h5convert.hdf5.files import HDF5_ERRORS, beside, close_file, detail, open_file
from h5convert.model import globs
from h5convert.model.catalog import Scan
from h5convert.storage import stamp

DEEPEST = 100
MOST_OBJECTS = 5_000_000
_FREE_REPEATS = 5_000

Object = Any  # h5py's low-level id of a group, a dataset or a named type


class Absent(Exception):
    """There is no such object. A message, if there is one, helps with a mistyped name."""


class Dangling(Exception):
    """A link that leads nowhere."""


def join(path: str, name: str) -> str:
    return f"{path.rstrip('/')}/{name}" if name else path


class _Visits:
    """Ends a search through a file whose hard links name a few groups exponentially often."""

    def __init__(self, file: str) -> None:
        self._file, self._count = file, 0
        self._seen: set[int] = set()

    def enter(self, group: Object) -> None:
        self._count += 1
        self._seen.add(hash(group))
        if self._count > min(MOST_OBJECTS, _FREE_REPEATS + 10 * len(self._seen)):
            raise BadSource(self._file, "", "its links give it too many names. Narrow it with --root or -f.")


class Tree:
    def __init__(self, file: str, scan: Scan) -> None:
        self.file, self.scan = file, scan
        self.depends = scan.depends.setdefault(file, {})
        self.handle = open_file(file)
        try:
            self.user_block = self.handle.get_create_plist().get_userblock()
            self._groups: dict[str, Object] = {"/": h5g.open(self.handle, b"/")}
        except HDF5_ERRORS as error:
            close_file(self.handle)
            raise self.damaged("/", error) from None
        self._names: dict[str, list[str]] = {}

    def close(self) -> None:
        self._groups.clear()
        close_file(self.handle)

    def depend(self, file: str) -> None:
        if file != self.file and file not in self.depends:
            self.depends[file] = stamp(file)

    def skip(self, path: str, reason: str) -> None:
        self.scan.skipped.append(Skipped(self.file, path, reason))

    def warn(self, path: str, message: str) -> None:
        self.scan.warnings.append(f"{short_path(self.file)}: {path}: {message}")

    def home(self, obj: Object) -> str:
        """The file that really holds an object."""
        name = os.fsdecode(h5f.get_name(obj))
        if name == self.file:
            return self.file
        name = os.path.abspath(name)
        self.depend(name)
        return name

    def names(self, group: Object, path: str) -> list[str]:
        if (known := self._names.get(path)) is not None:
            return known
        raw: list[bytes] = []
        try:
            if group.get_num_objs() > MOST_OBJECTS:
                raise BadSource(self.file, path, f"it has more than {MOST_OBJECTS:,} members. Split the file.")
            group.links.iterate(raw.append)
        except HDF5_ERRORS as error:
            raise self.damaged(path, error) from None
        names = sorted(map(decode, raw), key=natural)
        if len(names) > 1000:
            self._names[path] = names
        return names

    def damaged(self, path: str, error: BaseException) -> BadSource:
        if "bad version number" in str(error):
            cause = f"it is damaged, or too new for this HDF5 ({detail(error)}). Upgrade h5py, or restore the file."
            return BadSource(self.file, path, cause)
        return BadSource(self.file, path, f"it is damaged ({detail(error)}). Restore the file from a copy.")

    def child(self, group: Object, path: str, name: str) -> Object:
        raw = encode(name)
        try:
            child = h5o.open(group, raw)
        except HDF5_ERRORS as error:
            raise self._unopened(group, path, name, error) from None
        if self.home(child) != self.file and group.links.get_info(raw).type == h5l.TYPE_EXTERNAL:
            self._follow(group, join(path, name), raw)
        return child

    def _follow(self, group: Object, path: str, raw: bytes) -> str | None:
        """The file that an external link names. The output depends on it, even while it is absent."""
        name = os.fsdecode(group.links.get_val(raw)[0])
        candidates = beside(self.home(group), name, "HDF5_EXT_PREFIX")
        target = next(filter(os.path.exists, candidates), None)
        self.depend(target or candidates[0])
        if target and os.path.isabs(name) and target != name:
            self.warn(path, f"it links to {name}, which is gone; {target} is read instead")
        return target

    def _unopened(self, group: Object, path: str, name: str, error: BaseException) -> Exception:
        raw, full = encode(name), join(path, name)
        try:
            if not group.links.exists(raw):
                return Absent()
            kind = group.links.get_info(raw).type
        except HDF5_ERRORS:
            return self.damaged(full, error)
        if kind == h5l.TYPE_HARD:
            return self.damaged(full, error)
        if kind == h5l.TYPE_SOFT:
            return Dangling(f"a dangling link to {decode(group.links.get_val(raw))}")
        if kind != h5l.TYPE_EXTERNAL:
            return Dangling("a user-defined link")
        if target := self._follow(group, full, raw):
            try:
                close_file(open_file(target))
            except BadSource as bad:
                return BadSource(self.file, full, f"it links to {bad}")
        return Dangling(f"a dangling external link to {'::'.join(map(decode, group.links.get_val(raw)))}")

    def descend(self, obj: Object, path: str, names: list[str]) -> tuple[Object, str, list[str]]:
        """Follow names as far as there are groups. What is left may be members of a compound."""
        for depth, name in enumerate(names):
            if not isinstance(obj, h5g.GroupID):
                return obj, path, names[depth:]
            obj, path = self.child(obj, path, name), join(path, name)
        return obj, path, []

    def get(self, path: str) -> Object:
        """The object at an absolute path. Its parent stays open, for its siblings."""
        if path in self._groups:
            return self._groups[path]
        parent, _, name = path.rpartition("/")
        group = self.get(parent or "/")
        if len(self._groups) > 8:
            self._groups = {"/": self._groups["/"]}
        self._groups[parent or "/"] = group
        return self.child(group, parent, name)

    def glob(self, obj: Object, path: str, pattern: list[str], visits: _Visits | None = None) -> Iterator[str]:
        """The paths that match, in natural order."""
        visits = visits or _Visits(self.file)
        if not pattern:
            yield path
        elif not isinstance(obj, h5g.GroupID):
            return
        elif pattern[0] == "**":
            above = len(globs.levels(path))
            for found, _ in self.walk(obj, path, lambda _: False):
                if globs.matches(pattern, globs.levels(found)[above:]):
                    yield found
        else:
            visits.enter(obj)
            for name in self._matching(obj, path, pattern[0]):
                if len(pattern) == 1:
                    yield join(path, name)
                    continue
                try:
                    yield from self.glob(self.child(obj, path, name), join(path, name), pattern[1:], visits)
                except Dangling as error:
                    self.skip(join(path, name), str(error))

    def hint(self, wanted: str, start: Object, origin: str) -> str:
        """Help with a mistyped path or glob below `origin`."""
        found = islice(self.walk(start, origin, lambda _: False), 1, 2000)
        lead = "/" * wanted.startswith("/")
        return nearest(wanted, (lead + path[len(origin) :].lstrip("/") for path, _ in found))

    def _matching(self, group: Object, path: str, level: str) -> list[str]:
        name = globs.literal(level)
        if name is not None:
            return [name] if group.links.exists(encode(name)) else []
        return list(filter(globs.matcher(level), self.names(group, path)))

    def walk(self, obj: Object, path: str, prune: Callable[[str], bool]) -> Iterator[tuple[str, Object]]:
        """`obj` and everything below it, under every name that it has, in natural order."""
        return self._walk(obj, path, prune, (), _Visits(self.file))

    def _walk(
        self, obj: Object, path: str, prune: Callable[[str], bool], above: tuple[Object, ...], visits: _Visits
    ) -> Iterator[tuple[str, Object]]:
        if not isinstance(obj, h5g.GroupID):
            yield path, obj
            return
        if obj in above:
            self.skip(path, "a link back to a group above it")
            return
        visits.enter(obj)
        if len(above) >= DEEPEST:
            raise BadSource(self.file, path, f"groups nest more than {DEEPEST} deep. Use --root or --exclude.")
        yield path, obj
        for name in self.names(obj, path):
            if not prune(below := join(path, name)):
                try:
                    yield from self._walk(self.child(obj, path, name), below, prune, (*above, obj), visits)
                except Dangling as error:
                    self.skip(below, str(error))
