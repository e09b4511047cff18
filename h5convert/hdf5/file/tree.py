"""Finds objects in one HDF5 file: by path, by glob, and by walking."""

from collections.abc import Callable, Iterator
from itertools import islice

from h5py import h5d, h5f, h5g

from h5convert import storage
from h5convert.common import globs
from h5convert.common.words import decode, encode, natural, nearest, shell_command, short_path
from h5convert.errors import BadSource, Skipped
from h5convert.hdf5.file.links import Dangling, LinkFollower, Object, through_link
from h5convert.hdf5.file.opening import HDF5_ERRORS, SourceFile, damage, not_from_a_bucket, open_source
from h5convert.limits import LIMITS
from h5convert.model.catalog import Scan
from h5convert.storage.base import Stamp
from h5convert.storage.search import FileSearch

DEEPEST = 100
MOST_OBJECTS = 5_000_000
# Hard links can name a few groups exponentially often. A search may enter groups this often before it gives up.
_FREE_VISITS = 5_000
_VISITS_PER_GROUP = 10
_HINTS_SEARCHED = 2000  # objects

Prune = Callable[[str], bool]
"""A function that says whether to leave out the object at a path, and all below it."""


def join(path: str, name: str) -> str:
    return f"{path.rstrip('/')}/{name}" if name else path


def _keep_all(path: str) -> bool:
    return False


class _Visits:
    """Ends a search through a file whose hard links name a few groups exponentially often."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._count = 0
        self._seen: set[int] = set()

    def enter(self, group: Object) -> None:
        self._count += 1
        self._seen.add(hash(group))
        if self._count > min(MOST_OBJECTS, _FREE_VISITS + _VISITS_PER_GROUP * len(self._seen)):
            raise BadSource(self._file, "", "its links give it too many names. Narrow it with --root or -f.")


class Tree:
    """An open source file. It records skipped objects, warnings and the other files that it reaches in a `Scan`."""

    def __init__(self, file: str, scan: Scan, stamp: Stamp | None = None) -> None:
        """Open the file.

        The caller has to `close` it. Giving the `stamp` of an object from a listing saves a request.
        """
        self.file = file
        self.scan = scan
        self.depends = scan.depends.setdefault(file, {})
        self._links = LinkFollower(open_source(file, stamp))
        self._names: dict[str, list[str]] = {}
        try:
            self._groups: dict[str, Object] = {"/": h5g.open(self.handle, b"/")}
        except HDF5_ERRORS as error:
            self._links.close()
            raise self.damaged("/", error) from None

    def close(self) -> None:
        self._groups.clear()
        self._links.close()

    @property
    def handle(self) -> h5f.FileID:
        return self._links.source.handle

    @property
    def user_block(self) -> int:
        return self._links.source.user_block

    def source_of(self, obj: Object) -> SourceFile:
        """Return the file that really holds an object, which may have been reached through an external link."""
        return self._links.source_of(obj)

    def home(self, obj: Object) -> str:
        return self.source_of(obj).location

    # What goes into the scan

    def depend(self, file: str) -> None:
        """Record that the output depends on another file, even if that file is absent."""
        if file != self.file and file not in self.depends:
            self.depends[file] = storage.stamp(file)

    def depend_on_all(self, stamps: dict[str, Stamp | None]) -> None:
        for file, stamp in stamps.items():
            if file != self.file:
                self.depends.setdefault(file, stamp)

    def skip(self, path: str, reason: str) -> None:
        self.scan.skipped.append(Skipped(self.file, path, reason))

    def warn(self, path: str, message: str) -> None:
        self.scan.warnings.append(f"{short_path(self.file)}: {path}: {message}")

    def damaged(self, path: str, error: BaseException) -> BadSource:
        return damage(self.file, path, error)

    # Single objects

    def names(self, group: Object, path: str) -> list[str]:
        """Return the names of the members of the group at `path`, in natural order."""
        if path in self._names:
            return self._names[path]
        raw: list[bytes] = []
        try:
            if (numbered := self._links.stored_names(group)) is not None:
                return sorted(numbered, key=natural)
            if group.get_num_objs() > MOST_OBJECTS:
                raise BadSource(self.file, path, f"it has more than {MOST_OBJECTS:,} members. Split the file.")
            group.links.iterate(raw.append)
            _check_names(group, raw)
        except HDF5_ERRORS as error:
            raise self.damaged(path, error) from None
        names = sorted(map(decode, raw), key=natural)
        if len(names) > LIMITS.long_listing:
            self._names[path] = names
        return names

    def child(self, group: Object, path: str, name: str) -> Object:
        """Open a member of the group at `path`. Raises Absent, Dangling or BadSource."""
        try:
            child = self._links.child(group, name)
        except BadSource as error:
            raise through_link(self.file, join(path, name), error) from None
        except HDF5_ERRORS as error:
            raise self.damaged(join(path, name), error) from None
        finally:
            for lookup in self._links.lookups:
                self._record(lookup, join(path, name))
        if isinstance(child, h5d.DatasetID) and self._links.source.stamp:
            self._check_has_shape(child, join(path, name))
        return child

    def _check_has_shape(self, dataset: h5d.DatasetID, path: str) -> None:
        """Refuse a growing virtual dataset in a bucket. HDF5 has to open its sources even to tell its shape."""
        try:
            dataset.get_space()
        except HDF5_ERRORS as error:
            plist = dataset.get_create_plist()
            if plist.get_layout() != h5d.VIRTUAL:
                raise self.damaged(path, error) from None
            cause = not_from_a_bucket(f"it is a virtual dataset with a source in {plist.get_virtual_filename(0)}")
            remedy = f"To convert the rest, add {shell_command(['--exclude', globs.escape(path)])}"
            raise BadSource(self.file, path, f"{cause}. {remedy}") from None

    def _record(self, lookup: FileSearch, path: str) -> None:
        self.depend_on_all(lookup.tried)
        if lookup.found_namesake:
            self.warn(path, f"it links to {lookup.name}, which is gone; {lookup.found} is read instead")

    def descend(self, obj: Object, path: str, names: list[str]) -> tuple[Object, str, list[str]]:
        """Follow names down through groups.

        Return the object reached, its path, and the names left, which may be members of a compound.
        """
        for depth, name in enumerate(names):
            if not isinstance(obj, h5g.GroupID):
                return obj, path, names[depth:]
            obj = self.child(obj, path, name)
            path = join(path, name)
        return obj, path, []

    def get(self, path: str) -> Object:
        """Open the object at an absolute path. Its parent stays open, which makes opening its siblings quick."""
        if path in self._groups:
            return self._groups[path]
        parent, _, name = path.rpartition("/")
        group = self.get(parent or "/")
        if len(self._groups) > LIMITS.open_groups:
            self._groups = {"/": self._groups["/"]}
        self._groups[parent or "/"] = group
        return self.child(group, parent, name)

    # Searches

    def glob(self, obj: Object, path: str, pattern: list[str]) -> Iterator[str]:
        """Yield the paths below an object that match the levels of a pattern, in natural order."""
        return self._glob(obj, path, pattern, _Visits(self.file))

    def _glob(self, obj: Object, path: str, pattern: list[str], visits: _Visits) -> Iterator[str]:
        if not pattern:
            yield path
            return
        if not isinstance(obj, h5g.GroupID):
            return
        if pattern[0] == "**":
            depth = len(globs.levels(path))
            for found, _ in self.walk(obj, path, _keep_all):
                if globs.matches(pattern, globs.levels(found)[depth:]):
                    yield found
            return
        visits.enter(obj)
        for name in self._matching(obj, path, pattern[0]):
            below = join(path, name)
            if len(pattern) == 1:  # it need not be opened
                yield below
                continue
            try:
                yield from self._glob(self.child(obj, path, name), below, pattern[1:], visits)
            except Dangling as error:
                self.skip(below, str(error))

    def _matching(self, group: Object, path: str, level: str) -> list[str]:
        name = globs.literal(level)
        if name is None:
            return list(filter(globs.matcher(level), self.names(group, path)))
        if self._links.stored_names(group) is not None:
            return [name] if name in self.names(group, path) else []
        return [name] if group.links.exists(encode(name)) else []

    def hint(self, wanted: str, origin: str) -> str:
        """Return a sentence that suggests a path below `origin` which is similar to a mistyped one."""
        lead = "/" if wanted.startswith("/") else ""
        return nearest(wanted, (lead + path[len(origin) :].lstrip("/") for path, _ in self.glance(origin)[1:]))

    def glance(self, path: str = "/") -> list[tuple[str, Object]]:
        """Return the first objects at and below a path, for a hint.

        They are not selected, so nothing about them is reported.
        """
        scan, self.scan = self.scan, Scan(self.file)
        try:
            return list(islice(self.walk(self.get(path), path, _keep_all), _HINTS_SEARCHED))
        finally:
            self.scan = scan

    def walk(self, obj: Object, path: str, prune: Prune) -> Iterator[tuple[str, Object]]:
        """Yield an object and everything below it with their paths, in natural order.

        An object with several names comes under each.
        """
        return self._walk(obj, path, prune, (), _Visits(self.file))

    def _walk(
        self, obj: Object, path: str, prune: Prune, above: tuple[Object, ...], visits: _Visits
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
            below = join(path, name)
            if prune(below):
                continue
            try:
                yield from self._walk(self.child(obj, path, name), below, prune, (*above, obj), visits)
            except Dangling as error:
                self.skip(below, str(error))


def _check_names(group: Object, names: list[bytes]) -> None:
    """Raise if a listed name is damaged.

    Older files have no checksums, so such a name may lead to nothing or to another member.
    """
    seen = set()
    for name in names:
        if name in seen or name in (b"", b".") or b"/" in name or not group.links.exists(name):
            raise ValueError(f"it lists a member {decode(name)!r} that cannot be looked up")
        seen.add(name)
