"""Turns the arguments of a command into a list of source files.

It imports no h5py, so a run with nothing to do is quick.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from h5convert import storage
from h5convert.common.words import count, natural, short_path, some
from h5convert.errors import Refused, Skipped, listing
from h5convert.hdf5.pairing import partners_by_key
from h5convert.model.selector import FixableRefusal, Selector
from h5convert.storage.base import Stamp
from h5convert.storage.paths import resolved
from h5convert.storage.search import Search, existing_file, is_pattern, located, matches_of

_MOST_NAMED = 20  # files in a message


@dataclass
class Found:
    """The input files of a conversion, as absolute paths and URLs.

    A *companion* is the one file that `-f FILE::PATH` names. A *partner* is the file that `-f GLOB::PATH` pairs with a
    source.
    """

    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)  # the local ones in which another source may appear
    companions: dict[str, str] = field(default_factory=dict)  # by their names in `-f FILE::PATH`
    ignored: int = 0
    warnings: list[str] = field(default_factory=list)
    partners: dict[str, list[str]] = field(default_factory=dict)  # by their glob in `-f GLOB::PATH`; one for each file
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of objects, as their listing gave them
    dependencies: list[str] = field(default_factory=list)  # the files of `--depends`
    arguments: dict[str, int] = field(default_factory=dict)  # for each file, the position of the one that found it
    notes: list[str] = field(default_factory=list)
    unpaired: list[Skipped] = field(default_factory=list)  # what `--skip-incomplete` has left out

    @cached_property
    def base(self) -> str:
        """The folder that all sources have in common, with a trailing separator. It is empty if there is none."""
        shared = os.path.commonprefix(self.files)  # noqa: RUF071 (commonpath would spoil a URL)
        last_separator = max(shared.rfind("/"), shared.rfind(os.sep))
        return shared[: last_separator + 1]

    @cached_property
    def names(self) -> dict[str, str]:
        """The name of each source below `base`, by its location."""
        return {file: file.removeprefix(self.base).replace(os.sep, "/") for file in self.files}

    def only(self, files: Sequence[str]) -> "Found":
        """Return a copy that has only these sources, in this order, and their partners."""
        places = {file: number for number, file in enumerate(self.files)}
        partners = {glob: [matches[places[file]] for file in files] for glob, matches in self.partners.items()}
        return replace(self, files=list(files), partners=partners)


def discover(
    arguments: Sequence[str],
    selector: Selector,
    out: str | None = None,
    start: str | None = None,
    depends: Sequence[str] = (),
) -> Found:
    """Find the sources that these arguments name, and the other files that `-f` and `--depends` name.

    Nothing inside `out` is a source. Relative paths begin at `start`, or at the working directory.
    """
    if not arguments:
        raise Refused("no source was given. Name a file, a folder or a glob.")
    search = Search(out, start)
    found = Found(search.files, search.folders, warnings=search.warnings, stamps=search.stamps)
    for position, argument in enumerate(arguments):
        search.add(argument)
        found.arguments |= dict.fromkeys(search.files[len(found.arguments) :], position)
    found.ignored = search.ignored

    read = Search(out, start, any_file=True)
    for argument in depends:
        read.add(argument)
    found.dependencies = read.files
    found.folders += read.folders

    for name in _files_named_by_fields(selector):
        existing = existing_file(name, found.files[0], start)
        if existing or not is_pattern(name):
            found.companions[name] = existing or located(name, start)
            continue
        matches = matches_of(name, found.files[0], out, start)
        found.partners[name] = matches.files
        found.folders += matches.folders
        found.stamps |= matches.stamps
    if found.companions or found.partners:
        found.files = _sources_alone(found)
        _pair(found, selector)
    if found.companions and len(found.files) > 1:
        raise Refused(
            f"-f FILE::PATH pairs one file with one source, and there are {len(found.files):,} sources. "
            "Convert each pair by itself, or give a glob before the `::`, which pairs its matches with the sources."
        )
    return found


def _files_named_by_fields(selector: Selector) -> list[str]:
    names = selector.other_files
    for name in names:
        plain = storage.without_secrets(name)
        if plain != name:
            raise Refused(
                f"-f {plain}::PATH: the options are recorded in the output, and with them this URL's query or password "
                "would be. Download that file, or name it by the URL of its bucket."
            )
    return names


def _without(files: Iterable[str], others: Iterable[str]) -> list[str]:
    unwanted = set(map(resolved, others))
    return [file for file in files if resolved(file) not in unwanted]


def _sources_alone(found: Found) -> list[str]:
    """Return the sources without the companions and partners.

    If that leaves none, the first glob's matches are the sources.
    """
    partners = [file for matches in found.partners.values() for file in matches]
    sources = _without(found.files, [*found.companions.values(), *partners])
    if sources:
        return sources
    for matches in found.partners.values():
        matched = set(map(resolved, matches))
        sources = [file for file in found.files if resolved(file) in matched]
        if sources:
            return sources
    return found.files[:1]


def _pair(found: Found, selector: Selector) -> None:
    """Give each source its partner from each glob. Refuse a file that has none, unless incomplete ones are skipped."""
    by_glob = {}
    for pattern, matches in found.partners.items():
        pairs = partners_by_key(found.files, matches) if matches else {}
        by_glob[pattern] = pairs = pairs or dict(zip(found.files, _by_position(found, pattern), strict=True))
        lone = [(file, f"in '{pattern}'") for file in found.files if file not in pairs]
        lone += [(file, "among the sources") for file in sorted(set(matches).difference(pairs.values()), key=natural)]
        found.unpaired += [Skipped(file, "", f"incomplete: it has no partner {where}") for file, where in lone]
    if found.unpaired and not selector.skip_incomplete:
        problems = [f"{short_path(file)}: {reason.partition(': ')[2]}" for file, _, reason in found.unpaired]
        problems[_MOST_NAMED:] = [f"... and {len(problems) - _MOST_NAMED:,} more"] * (len(problems) > _MOST_NAMED)
        remedy = "Add what is missing, or leave these out with --skip-incomplete."
        raise FixableRefusal(
            listing("some files cannot be paired:", problems, remedy), replace(selector, skip_incomplete=True)
        )
    found.files = [file for file in found.files if all(file in pairs for pairs in by_glob.values())]
    if not found.files:
        raise Refused(f"no source has a partner in each of {some(list(by_glob))}. Name fewer of them with -f.")
    found.partners = {pattern: [pairs[file] for file in found.files] for pattern, pairs in by_glob.items()}


def _by_position(found: Found, glob: str) -> list[str]:
    """Pair the matches of a glob with the sources in their natural order, for names that share no key."""
    sources = found.files
    matches = found.partners[glob]
    if len(matches) != len(sources):
        raise Refused(
            f"-f '{glob}::PATH' needs one file for each source, in the same order. It matches "
            f"{_counted(matches, 'file')}, for {_counted(sources, 'source')}. Add what is missing, or narrow the globs."
        )
    in_order = sorted(sources, key=natural)
    if in_order == sources:
        found.notes.append(
            f"the names that '{glob}' matches share no key with the sources, so they pair in their order: "
            f"{short_path(sources[0])} with {short_path(matches[0])}, and so on"
        )
        return matches
    first = next(number for number, source in enumerate(sources) if source != in_order[number])
    raise Refused(
        f"the names that '{glob}' matches share no key with the sources, and the sources are not in natural order, so "
        f"{short_path(sources[first])} would be paired with {short_path(matches[first])}. Give the sources as a folder "
        "or a quoted glob, or name the partners after them."
    )


def _counted(files: list[str], noun: str) -> str:
    if not files:
        return f"no {noun}"
    return f"{count(len(files), noun)} ({some([short_path(file) for file in files], 3)})"
