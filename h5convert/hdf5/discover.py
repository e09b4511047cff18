"""From files, folders and globs to a list of source files. Imports no h5py: a run with nothing to do ends here."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from h5convert.common.words import natural, nearest
from h5convert.errors import Refused
from h5convert.format.names import WORK
from h5convert.model.selector import Selector
from h5convert.storage.base import Stamp
from h5convert.storage.local import Descriptor

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SUFFIXES = (".h5", ".hdf5", ".he5", ".hd5", ".h5ad", ".loom", ".nwb", ".nc4")


@dataclass
class Found:
    files: list[str] = field(default_factory=list)  # absolute
    folders: list[str] = field(default_factory=list)  # those searched
    companions: dict[str, str] = field(default_factory=dict)  # by their names in `-f FILE::PATH`
    ignored: int = 0
    warnings: list[str] = field(default_factory=list)
    partners: dict[str, list[str]] = field(default_factory=dict)  # by their glob in `-f GLOB::PATH`; one for each file
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of those files whose listing gave one

    @cached_property
    def base(self) -> str:
        """The folder that the files have in common, with a trailing separator."""
        try:
            return os.path.join(os.path.commonpath(list({os.path.dirname(file) for file in self.files})), "")
        except ValueError:  # on several drives
            return ""

    @cached_property
    def names(self) -> dict[str, str]:
        return {file: file.removeprefix(self.base).replace(os.sep, "/") for file in self.files}


def has_signature(path: str) -> bool:
    """Whether a file is HDF5: its signature stands at 0, or behind a user block of 512, 1024, ... bytes."""
    file, offset = Descriptor(path), 0
    while offset + 8 <= file.size():
        if file.read(offset, 8) == SIGNATURE:
            return True
        offset = max(512, 2 * offset)
    return False


def discover(arguments: Sequence[str], selector: Selector, out: str | None = None) -> Found:
    """The sources that these arguments name, apart from anything inside `out`."""
    if not arguments:
        raise Refused("no source was given. Name a file, a folder or a glob.")
    search = _Search(out)
    for argument in arguments:
        path, before = os.path.expanduser(argument), search.matches
        if os.path.isdir(path) and search.is_output(path):
            raise Refused(f"{argument}: this folder is, or lies inside, an output of h5convert. Keep sources outside.")
        if os.path.lexists(path):
            search.add(os.path.abspath(path), named=True)
        elif glob.has_magic(path):
            search.expand(path)
        else:
            folder, name = os.path.split(path.rstrip(os.sep))
            beside = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
            raise Refused(f"{argument}: no such file or folder. {nearest(name, beside) if beside else ''}".strip())
        if search.matches == before:
            raise Refused(f"{argument}: no HDF5 file was found there. Check the path, and that the data has arrived.")
    _add_companions(search.found, selector, out)
    return search.found


def _add_companions(found: Found, selector: Selector, out: str | None) -> None:
    """Find the files of `-f FILE::PATH`: from the working directory, or else beside a source."""
    for spec in (*selector.specs, *(selector.episodes.specs if selector.episodes else ())):
        if spec.file:
            candidates = [os.path.expanduser(spec.file), os.path.join(os.path.dirname(found.files[0]), spec.file)]
            if glob.has_magic(spec.file) and not any(map(os.path.exists, candidates)):
                search = _Search(out)
                for candidate in candidates:
                    if not search.found.files:
                        search.expand(candidate)
                found.partners[spec.file] = search.found.files
                found.folders += search.found.folders
            else:
                found.companions[spec.file] = os.path.abspath(next(filter(os.path.exists, candidates), candidates[0]))
    if found.partners:
        others = {os.path.realpath(file) for files in found.partners.values() for file in files}
        rest = [file for file in found.files if os.path.realpath(file) not in others]
        found.files = rest or next(iter(found.partners.values()))
        for pattern, files in found.partners.items():
            if len(files) != len(found.files):
                raise Refused(f"-f {pattern}::PATH matches {len(files):,} files, for {len(found.files):,} sources.")
    if found.companions:
        others = set(map(os.path.realpath, found.companions.values()))
        found.files = [file for file in found.files if os.path.realpath(file) not in others] or found.files[:1]
        if len(found.files) > 1:
            raise Refused(
                f"-f FILE::PATH pairs one file with one source, and there are {len(found.files):,} sources. "
                "Convert each pair by itself."
            )


class _Search:
    def __init__(self, out: str | None) -> None:
        self.found = Found()
        self.matches = 0
        self._out = out and os.path.realpath(out)
        self._seen: dict[str, str] = {}
        self._outputs: dict[str, bool] = {}
        self._real_folders: dict[str, str] = {}

    def expand(self, pattern: str) -> None:
        level = pattern
        while level != (level := os.path.dirname(level)):  # a file may appear in any folder that a level matches
            self.found.folders += map(os.path.abspath, glob.glob(os.path.join(level or ".", ""), recursive=True))
            if not glob.has_magic(level):
                break
        self.found.folders = [folder for folder in self.found.folders if not self.is_output(folder)]
        for path in sorted(glob.glob(pattern, recursive=True), key=natural):
            if not self.is_output(os.path.dirname(path) or "."):
                self.add(os.path.abspath(path), quietly=True)

    def add(self, path: str, named: bool = False, quietly: bool = False) -> None:
        if os.path.isdir(path):
            files: list[str] = []
            self._walk(path, files, ())
            for file in sorted(files, key=natural):
                self._add_file(file, False, quietly)
        else:
            self._add_file(path, named, quietly)

    def _add_file(self, path: str, named: bool, quietly: bool) -> None:
        if not (named or is_source(path)):
            self.found.ignored += 1
            return
        self.matches += 1
        real = self._real(path)
        if real not in self._seen:
            self._seen[real] = path
            self.found.files.append(path)
        elif not (quietly and self._seen[real] == path):
            self.found.warnings.append(f"{path} is the same file as {self._seen[real]}; it is converted once")

    def _walk(self, folder: str, files: list[str], above: tuple[str, ...]) -> None:
        real = self._real(folder)
        if real in above or self.is_output(folder):
            return
        self.found.folders.append(folder)
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            raise Refused(f"{folder}: this folder cannot be searched: {error.strerror}.") from None
        for entry in entries:
            if entry.name.startswith("."):  # version control, snapshots, and copies in progress
                self.found.ignored += 1
                if entry.is_file() and not entry.name.startswith("._") and is_source(entry.path):
                    self.found.warnings.append(f"{entry.path} is hidden, and was ignored; name it to convert it")
            elif entry.is_dir():
                self._walk(entry.path, files, (*above, real))
            else:
                files.append(entry.path)

    def _real(self, path: str) -> str:
        folder, name = os.path.split(path)
        if os.path.islink(path):
            return os.path.realpath(path)
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(folder)
        return os.path.join(self._real_folders[folder], name)

    def is_output(self, folder: str) -> bool:
        """Whether a folder is, or lies in, the output of this conversion or of another."""
        folder = os.path.abspath(folder)
        if folder not in self._outputs:
            own = self._real(folder) == self._out or os.path.isdir(os.path.join(folder, WORK))
            parent = os.path.dirname(folder)
            self._outputs[folder] = own or (parent != folder and self.is_output(parent))
        return self._outputs[folder]


def is_source(path: str) -> bool:
    if path.lower().endswith(_SUFFIXES):
        return True  # with a signature or without: then it is a bad source
    try:
        return os.path.isfile(path) and has_signature(path)
    except (OSError, EOFError):
        return True  # it may well be one, so let the scan say why it cannot be read
