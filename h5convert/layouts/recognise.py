"""Asks the conventions what each source is."""

import functools
from typing import NamedTuple

from h5convert.errors import BadSource
from h5convert.events import Listener
from h5convert.execute.workers import Workers
from h5convert.hdf5.file.declared import look_at
from h5convert.layouts.conventions import CONVENTIONS
from h5convert.layouts.conventions.base import Reading


class Declared(NamedTuple):
    """What one source says it is."""

    file: str
    reading: Reading
    steps: str  # its own, since files with equal readings share one


class Recognised(NamedTuple):
    convention: str
    files: list[Declared]
    foreign: list[str]  # sources that do not follow the convention, or cannot be read


def recognise(files: list[str], workers: Workers, listener: Listener) -> Recognised | None:
    """By the first source that can be read. If that declares nothing, no other is opened."""
    for position, file in enumerate(files):
        try:
            first = _first_claim(file)
        except BadSource:  # the scan reports it
            continue
        if first is None:
            return None
        name, reading = first
        recognised = Recognised(name, [Declared(file, reading, reading.steps)], [])
        return _read_all(recognised, files[position + 1 :], workers, listener)
    return None


def _first_claim(file: str) -> tuple[str, Reading] | None:
    with look_at(file) as root:
        for convention in CONVENTIONS:
            if convention.claims(root) and (reading := convention.read(root)):
                return convention.NAME, reading
    return None


def _read_all(recognised: Recognised, files: list[str], workers: Workers, listener: Listener) -> Recognised:
    if not files:
        return recognised
    listener.begin(f"reading {recognised.convention}", len(files), "file")
    distinct = {each.reading: each.reading for each in recognised.files}
    readings = workers.map(functools.partial(_read_as, recognised.convention), files)
    for file, reading in zip(files, readings, strict=True):
        if reading:
            recognised.files.append(Declared(file, distinct.setdefault(reading, reading), reading.steps))
        else:
            recognised.foreign.append(file)
        listener.advance(1)
    return recognised


def _read_as(name: str, file: str) -> Reading | None:
    convention = next(each for each in CONVENTIONS if name == each.NAME)
    try:
        with look_at(file) as root:
            return convention.read(root) if convention.claims(root) else None
    except BadSource:  # the scan reports it
        return None
