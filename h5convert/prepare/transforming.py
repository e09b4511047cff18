"""Applies the transform to samples of the sources, and checks what it returns."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.randomness import SampleSeeds
from h5convert.common.words import some
from h5convert.errors import Refused
from h5convert.format import images
from h5convert.model.transform import Transform
from h5convert.prepare.function import failure, load_function
from h5convert.prepare.sources import Cursor, SourceSegments, side_by_side
from h5convert.prepare.values import (
    EMPTY_LIST,
    NotStorable,
    ValueType,
    as_stored,
    emptied,
    empty_as_stored,
    sample_values,
)
from h5convert.reader.samples import takes_rng

POSITIONS = ("_file", "_path", "_index", "_segment", "_row")

_one_at_a_time = threading.RLock()  # the threads of an executor share the global generators

Stored = dict[str, tuple[ValueType, bytes]]
"""A sample's values by name, as `as_stored` gives them."""


class SourceSample(dict[str, Any]):
    """A transform may ask it for its position. Those keys are not listed, so a loop over it sees only the fields."""

    __slots__ = ("index", "segments")

    index: int
    segments: SourceSegments

    def __missing__(self, key: str) -> Any:
        if key not in POSITIONS:
            raise KeyError(key)
        at = self.segments.of(self.index)
        positions = {
            "_file": self.segments.files[at],
            "_path": self.segments.paths[at],
            "_index": np.int64(self.index),
            "_segment": np.int64(self.segments.first + at),
            "_row": np.int64(self.index - self.segments.starts[at]),
        }
        return positions[key]

    def __contains__(self, key: object) -> bool:
        return key in POSITIONS or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in POSITIONS else super().get(key, default)


def samples(fields: Sequence[Cursor], segments: SourceSegments, start: int, stop: int) -> Iterator[SourceSample]:
    """The samples from `start` to `stop`, as `ShardDataset` would give them."""
    per_sample = [cursor for cursor in fields if cursor.field.per == "sample"]
    for first, end, blocks in side_by_side(per_sample, start, stop):
        values = {
            cursor.field.name: sample_values(block, cursor.field.type)
            for cursor, block in zip(per_sample, blocks, strict=True)
        }
        for index in range(first, end):
            sample = SourceSample()
            sample.index = index
            sample.segments = segments
            for cursor in fields:
                name = cursor.field.name
                sample[name] = next(values[name]) if name in values else _of_segment(cursor, segments, index)
                if image := cursor.field.rows.encoding.image:
                    try:
                        sample[name] = images.decode_all(sample[name], image.bgr)
                    except images.BadImage as error:
                        raise Refused(f"{segments.place(index)}: the image of {name!r} {error}. Mend it.") from None
            yield sample


def _of_segment(cursor: Cursor, segments: SourceSegments, index: int) -> Any:
    at = segments.of(index)
    row = int(segments.roots[at]) if cursor.field.per == "root" else segments.first + at
    return next(sample_values(cursor.from_row(row)[:1], cursor.field.type))


class Transformer:
    """Calls the function for one sample after another."""

    def __init__(self, transform: Transform, seed: int) -> None:
        self._transform = transform
        self._seed = seed
        self._seeds = SampleSeeds(seed)
        self._function, self.opened = load_function(transform)
        self._takes_rng = takes_rng(self._function)

    def __call__(self, sample: SourceSample) -> Stored:
        index, segments = sample.index, sample.segments
        try:
            keywords = {"rng": np.random.default_rng([self._seed, index])} if self._takes_rng else {}
            with _one_at_a_time, self.opened:
                self._seeds.seed_for(index)
                result = self._function(sample, **keywords)
        except (Exception, SystemExit) as error:
            raise failure(self._transform, segments.place(index), error, list(sample)) from error
        if not isinstance(result, Mapping):
            what = "None" if result is None else f"a {type(result).__name__}"
            raise self._refusal(segments.place(index), f"{what}. It must return a dict for every sample")
        stored = {}
        for name, value in _flattened(result):
            if not isinstance(name, str) or not name or name in stored:
                what = f"a field under the name {name!r}, which is empty, not text, or taken"
                raise self._refusal(segments.place(index), what)
            try:
                stored[name] = as_stored(value)
            except NotStorable as error:
                remedy = "Return numbers, arrays, text or bytes"
                raise self._refusal(segments.place(index), f"{name!r} as {error}. {remedy}") from None
        if not stored:
            raise self._refusal(segments.place(index), "no field. Return a dict of what is to be stored")
        return stored

    def _refusal(self, place: str, what: str) -> Refused:
        return Refused(f"{place}: the transform {self._transform.name} returned {what}.")


def _flattened(result: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """A dict inside the result becomes fields with a slash in their names, as a group does."""
    for name, value in result.items():
        if type(value) is not np.ndarray and isinstance(value, Mapping):
            for inner_name, inner in _flattened(value):
                yield f"{name}/{inner_name}", inner
        else:
            yield name, value


class Model(NamedTuple):
    """What the transform made of the very first sample. Every other result is held against it."""

    types: dict[str, ValueType]
    place: str
    may_vary: bool  # whether shapes may differ between samples

    def conformed(self, stored: Stored, segments: SourceSegments, index: int) -> Stored:
        """The result for one sample, if it fits."""
        if stored.keys() != self.types.keys():
            odd = some([repr(name) for name in sorted(stored.keys() ^ self.types.keys())])
            raise Refused(
                f"the transform returned {odd} for only one of {self.place} and {segments.place(index)}. "
                "It must return the same fields for every sample."
            )
        for name, expected in self.types.items():
            found = stored[name][0]
            if found == expected:
                continue
            if found == EMPTY_LIST and expected.shape:
                found = emptied(expected)
            if 0 in found.shape and len(found.shape) == len(expected.shape):  # without items, any dtype will do
                stored[name] = empty_as_stored(expected._replace(shape=found.shape))
                found = stored[name][0]
            remedy = self._remedy(found, expected)
            if remedy:
                raise Refused(
                    f"the transform returned {name!r} as {expected} for {self.place}, "
                    f"but as {found} for {segments.place(index)}. {remedy}."
                )
        return stored

    def _remedy(self, found: ValueType, expected: ValueType) -> str | None:
        """None if the two can share a field."""
        if {found.element, expected.element} == {"number", "sequence"}:
            return "A list of vectors of one length is one array. Pad them, or put them into np.empty(n, object)"
        if (found.element, found.dtype, len(found.shape)) != (expected.element, expected.dtype, len(expected.shape)):
            return "Return one dtype and one number of axes, as with np.asarray(value, dtype)"
        if found.shape != expected.shape and not self.may_vary:
            return "Return one shape, or allow several with --ragged"
        return None
