"""Searches for files: those that a path, a folder, a glob or a URL names, and those that another file refers to."""

import glob
import os
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote

from h5convert import storage
from h5convert.common import globs
from h5convert.common.words import natural, nearest
from h5convert.errors import Refused
from h5convert.storage import paths
from h5convert.storage.base import Stamp
from h5convert.storage.content import has_suffix, is_source

WORK = ".h5convert"
"""The hidden folder that marks a folder as an output. A search never enters an output."""


def located(argument: str, start: str | None) -> str:
    """Turn a command-line argument into a location.

    A relative path begins at `start`, and a signed URL loses its query.
    """
    if ":/" in argument:  # a URL, or one that has lost a slash and is refused
        location = storage.location_of(argument)
        if storage.is_url(argument):
            return location
    return paths.absolute(os.path.expanduser(argument), start)


def is_pattern(name: str) -> bool:
    """Return whether a name is a glob. A web address never is, since a web server cannot be searched."""
    return glob.has_magic(name) and not storage.is_web(name)


def url_beside(url: str, name: str) -> str | None:
    """Return the URL of a name that is relative to an object, or None if it would leave the bucket or the host."""
    scheme, _, rest = url.partition("://")
    bucket, *levels = rest.split("/")
    levels = levels[:-1]
    for level in globs.levels(name):
        if level != "..":
            levels.append(quote(level, errors="surrogateescape") if storage.is_web(url) else level)
        elif levels:
            levels.pop()
        else:
            return None
    return "/".join([f"{scheme}://{bucket}", *levels])


class Search:
    """Collects source files in the order in which they are asked for. A file that is named twice is taken once."""

    def __init__(self, out: str | None, start: str | None, any_file: bool = False) -> None:
        """Nothing inside `out` is a source. Relative paths begin at `start`, or at the working directory."""
        self.files: list[str] = []
        self.folders: list[str] = []
        self.stamps: dict[str, Stamp] = {}
        self.warnings: list[str] = []
        self.ignored = 0
        self._out = out
        self._start = start
        self._any_file = any_file  # or else only HDF5 files
        self._matches = 0  # unlike `files`, this counts a file that is found again
        self._first_names: dict[str, str] = {}  # by real path
        self._outputs: dict[str, bool] = {}
        self._real_folders: dict[str, str] = {}

    def add(self, argument: str) -> None:
        """Add the files that an argument names, and refuse an argument that names none."""
        location = located(argument, self._start)
        shown = location if storage.is_url(location) else argument
        before = self._matches
        if storage.is_url(location):
            self._add_url(location)
        elif os.path.lexists(location):
            self._add_path(location, shown)
        elif glob.has_magic(argument):
            self.add_matches(argument)
        else:
            raise Refused(f"{shown}: no such file or folder. {_neighbour(location)}".strip())
        if self._matches == before:
            kind = "file" if self._any_file else "HDF5 file"
            raise Refused(f"{shown}: no {kind} was found there. Check the path, and that the data has arrived.")

    def add_matches(self, pattern: str) -> None:
        """Add the files that a glob matches, which may be none."""
        if storage.is_url(pattern):
            pattern = storage.location_of(pattern)
        if storage.is_url(pattern):
            self._add_objects(pattern)
            return
        pattern = os.path.expanduser(pattern)
        self.folders += [folder for folder in self._folders_on_the_way(pattern) if not self._is_output(folder)]
        for path in sorted(paths.expand(pattern, self._start), key=natural):
            if self._is_output(os.path.dirname(path)):
                continue
            # With `**`, a file is matched by itself and again through each folder above it.
            for file in self._files_at(path):
                self._add_if_source(file, may_repeat=True)

    def _take(self, location: str, real: str, may_repeat: bool = False) -> None:
        self._matches += 1
        first = self._first_names.get(real)
        if first is None:
            self._first_names[real] = location
            self.files.append(location)
        elif first != location or not may_repeat:
            self.warnings.append(f"{location} is the same file as {first}; it is converted once")

    def _warn_of_hidden(self, location: str) -> None:
        self.warnings.append(f"{location} is hidden, and was ignored; name it to convert it")

    # On a file system

    def _add_path(self, path: str, shown: str) -> None:
        if not storage.of(path).is_folder(path):
            self._watch_if_dangling(path)
            self._take(path, self._real(path))
            return
        if self._is_output(path):
            raise _inside_output(shown)
        for file in self._files_at(path):
            self._add_if_source(file)

    def _add_if_source(self, path: str, may_repeat: bool = False) -> None:
        if self._any_file or is_source(path):
            self._take(path, self._real(path), may_repeat)
        else:
            self.ignored += 1

    def _folders_on_the_way(self, pattern: str) -> list[str]:
        """Return the folders in which a new match of a glob could appear: all that its first levels match."""
        folders = []
        level = os.path.dirname(pattern)
        while True:
            with_slash = os.path.join(level or os.curdir, "")  # which matches folders alone
            folders += paths.expand(with_slash, self._start)
            if not glob.has_magic(level):
                return folders
            level = os.path.dirname(level)

    def _files_at(self, path: str) -> list[str]:
        if storage.of(path).is_folder(path):
            return sorted(self._walk(path, ()), key=natural)
        self._watch_if_dangling(path)
        return [path]

    def _walk(self, folder: str, above: tuple[str, ...]) -> Iterator[str]:
        """Yield the files below a folder.

        `above` has the real paths of the folders that lead here, to end a circle of links.
        """
        real = self._real(folder)
        if real in above or self._is_output(folder):
            return
        self.folders.append(folder)
        try:
            members = paths.members(folder)
        except OSError as error:
            raise Refused(f"{folder}: this folder cannot be searched: {error.strerror}.") from None
        for member in members:
            if member.name.startswith("."):  # version control, snapshots, and copies in progress
                self.ignored += 1
                if os.path.isfile(member.path) and not _is_finder_data(member.name) and is_source(member.path):
                    self._warn_of_hidden(member.path)
            elif member.is_folder:
                yield from self._walk(member.path, (*above, real))
            else:
                if member.is_link:
                    self._watch_if_dangling(member.path)
                yield member.path

    def _watch_if_dangling(self, path: str) -> None:
        """Watch the folder in which the target of a dangling link would appear.

        The link's own folder would not change.
        """
        if not os.path.exists(path):
            self.folders.append(paths.nearest_folder(path))

    def _real(self, path: str) -> str:
        """Return a path with its symbolic links resolved. Each folder is resolved once, however many files it has."""
        if os.path.islink(path):
            return os.path.realpath(path)
        folder, name = os.path.split(path)
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(folder)
        return os.path.join(self._real_folders[folder], name)

    def _is_output(self, folder: str) -> bool:
        """Return whether a folder is, or lies in, the output of this conversion or of another."""
        if folder not in self._outputs:
            parent = os.path.dirname(folder)
            self._outputs[folder] = self._is_top_of_output(folder) or (parent != folder and self._is_output(parent))
        return self._outputs[folder]

    def _is_top_of_output(self, folder: str) -> bool:
        if storage.of(folder).is_folder(os.path.join(folder, WORK)):
            return True
        if not self._out or storage.is_url(self._out):
            return False
        return self._real(folder) == self._real(paths.absolute(self._out))

    # In a bucket, or on a web server

    def _add_url(self, url: str) -> None:
        is_bucket = "/" not in url.partition("://")[2]
        stamp = None if is_bucket else storage.stamp(url)
        if stamp:
            self.stamps[url] = stamp
            self._take(url, url)
        elif storage.is_web(url):
            raise Refused(f"{url}: no such file. A web server cannot be searched, so give the URL of each file.")
        else:
            self._add_objects(url)

    def _add_objects(self, url: str) -> None:
        """Add the objects below a prefix, or those at and below the matches of a glob. This takes one listing."""
        prefix, pattern = _split_at_wildcard(url)
        listed = storage.of(prefix).files_below(prefix)
        outputs = _outputs_among(prefix, list(listed))
        if self._out:
            outputs += (self._out + "/",)
        if not pattern and f"{prefix}/".startswith(outputs):
            raise _inside_output(url)
        candidates = {}
        for name in sorted(listed, key=natural):
            location = f"{prefix}/{name}"
            levels = name.split("/")
            if location.startswith(outputs) or not globs.matches([*pattern, "**"], levels):
                continue
            if not _is_hidden(levels, pattern):
                candidates[location] = listed[name]
                continue
            self.ignored += 1
            if not _is_hidden(levels[:-1], pattern) and not _is_finder_data(levels[-1]) and has_suffix(name):
                self._warn_of_hidden(location)
        sources = list(candidates) if self._any_file else _sources_among(candidates)
        self.ignored += len(candidates) - len(sources)
        for location in sources:
            self.stamps[location] = candidates[location]
            self._take(location, location, may_repeat=bool(pattern))


def _inside_output(argument: str) -> Refused:
    return Refused(f"{argument}: this folder is, or lies inside, an output of h5convert. Keep sources outside.")


def _neighbour(path: str) -> str:
    """Return a sentence that suggests a similar name in the same folder, or an empty string."""
    folder, name = os.path.split(path)
    names = [entry.name for entry in storage.of(folder).children(folder)]
    return nearest(name, names) if names else ""


def _is_finder_data(name: str) -> bool:
    """Return whether this is one of the `._NAME` files that macOS leaves beside each file that it copies."""
    return name.startswith("._")


def _split_at_wildcard(url: str) -> tuple[str, list[str]]:
    """Split a URL into the prefix to list, and the levels of the glob below it."""
    scheme, _, rest = url.partition("://")
    bucket, *levels = rest.split("/")
    plain = next((number for number, level in enumerate(levels) if glob.has_magic(level)), len(levels))
    return "/".join([f"{scheme}://{bucket}", *levels[:plain]]), levels[plain:]


def _outputs_among(prefix: str, names: list[str]) -> tuple[str, ...]:
    """Return the outputs of h5convert that a listing contains, each as a prefix that ends in a slash."""
    marker = f"/{WORK}/"
    return tuple({f"{prefix}/{name}".rpartition(marker)[0] + "/" for name in names if marker in f"/{name}"})


def _is_hidden(levels: list[str], pattern: list[str]) -> bool:
    """Return whether a name is hidden. As in a shell, a name that starts with a dot needs a pattern that does."""
    asked = [globs.matcher(level) for level in pattern if level.startswith(".")]
    return any(level.startswith(".") and not any(matches(level) for matches in asked) for level in levels)


def _sources_among(objects: dict[str, Stamp]) -> list[str]:
    unknown = [location for location in objects if not has_suffix(location)]
    verdicts = storage.of(min(objects, default="")).map(
        lambda location: is_source(location, objects[location]), unknown
    )
    others = {location for location, verdict in zip(unknown, verdicts, strict=True) if not verdict}
    return [location for location in objects if location not in others]


def existing_file(name: str, source: str, start: str | None) -> str | None:
    """Return the location of the file with exactly this name, in the working directory or else beside a source."""
    location = located(name, start)
    if not storage.stamp(location):
        location = _beside(source, name)
    return location if storage.stamp(location) else None


def _beside(source: str, name: str) -> str:
    """Return the location of a name that is relative to the folder of a source."""
    if storage.is_url(source) and not storage.is_url(name) and not os.path.isabs(name):
        url = url_beside(source, name)
        if url is None:
            raise Refused(f"-f {name}::PATH: there is no such file, and from {source} that name leaves the bucket.")
        return url
    return located(name, os.path.dirname(source))


def matches_of(pattern: str, source: str, out: str | None, start: str | None) -> Search:
    """Search for the matches of a glob in the working directory or, if there are none, beside a source."""
    search = Search(out, start)
    search.add_matches(pattern)
    if search.files or storage.is_url(pattern) or storage.is_web(source):
        return search
    if storage.is_url(source):
        search.add_matches(_beside(source, pattern))
        return search
    search = Search(out, os.path.dirname(source))
    search.add_matches(pattern)
    return search


class FileSearch(NamedTuple):
    """The result of a search for a file that another file names, as an external link does."""

    name: str
    found: str | None
    tried: dict[str, Stamp | None]  # in order, up to the one found; a file that appears at any of them matters

    @property
    def found_namesake(self) -> bool:
        """Whether an absolute name was not found, and a file of the same name in another folder was taken in
        its place.
        """
        if self.found is None or not os.path.isabs(self.name):
            return False
        return len(self.tried) > 1 or storage.is_url(self.found)


def look_for(name: str, origin: str, prefixes: list[str]) -> FileSearch:
    """Search for a file that the file `origin` names, in the places where HDF5 would.

    `prefixes` are folders to try first.
    """
    tried = {}
    for place in _places(name, origin, prefixes):
        tried[place] = storage.stamp(place)
        if tried[place] and (storage.is_url(place) or os.path.isfile(place)):
            return FileSearch(name, place, tried)
    return FileSearch(name, None, tried)


def prefixes_in(variable: str) -> list[str]:
    """Return the folders that an environment variable lists."""
    return [folder for folder in os.environ.get(variable, "").split(os.pathsep) if folder]


def _places(name: str, origin: str, prefixes: list[str]) -> Iterator[str]:
    relative = os.path.basename(name) if os.path.isabs(name) else name
    if storage.is_url(origin):  # an object never leads to a file on this machine
        url = url_beside(origin, relative)
        if url:
            yield url
        return
    if os.path.isabs(name):
        yield paths.absolute(name)
    for folder in (*prefixes, os.path.dirname(origin), os.getcwd()):
        yield paths.absolute(os.path.join(folder, relative))
    if os.path.islink(origin):
        yield paths.absolute(relative, os.path.dirname(os.path.realpath(origin)))
