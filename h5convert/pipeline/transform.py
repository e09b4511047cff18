"""The feed that applies `--transform` to the samples of the sources, and checks what it returns."""

import contextlib
import functools
import threading
import time
from collections.abc import Collection, Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.randomness import SampleSeeds
from h5convert.common.words import some
from h5convert.errors import Refused
from h5convert.format import images
from h5convert.format.kinds import kind_of
from h5convert.limits import LIMITS
from h5convert.model.catalog import Shape
from h5convert.model.transform import Transform
from h5convert.pipeline.feeds import Allowance, Feed, RowBatch, SampleFeed, SourceSegments
from h5convert.pipeline.function import failure, load_function
from h5convert.pipeline.values import (
    EMPTY_LIST,
    NotStorable,
    ValueType,
    as_stored,
    block_of_values,
    emptied,
    empty_as_stored,
    joined_shape,
    sample_values,
    sparse_blob,
    type_of,
)
from h5convert.reader.samples import takes_rng
from h5convert.storage.base import Stamp

_one_at_a_time = threading.RLock()  # the threads of an executor share the global generators

SAMPLE_POSITIONS = ("_file", "_path", "_index", "_segment", "_row")


StoredSample = dict[str, tuple[ValueType, bytes]]
"""The values of one transformed sample by name, each as `as_stored` returns it."""


class Misfit(Refused):
    """The transform has returned other fields, types or shapes for one sample than for another."""


class SourceSample(dict[str, Any]):
    """The dict that a transform is given.

    It also answers `_file`, `_row` and the like, but does not list those keys.
    """

    __slots__ = ("index", "segments")

    index: int
    segments: SourceSegments

    def __missing__(self, key: str) -> Any:
        if key not in SAMPLE_POSITIONS:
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
        return key in SAMPLE_POSITIONS or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in SAMPLE_POSITIONS else super().get(key, default)


def _source_samples(feed: SampleFeed, batch: RowBatch) -> Iterator[SourceSample]:
    """Yield the samples of a batch from the sources, as `ShardDataset` would give them."""
    types = [type_of(field.rows.encoding) for field in feed.fields]
    values = [sample_values(block, types[number]) for number, block in batch.blocks.items()]
    for index in batch.rows:
        sample = SourceSample()
        sample.index, sample.segments = index, feed.segments
        for number, field in enumerate(feed.fields):
            # Each sample gets its own copy of a value that its segment shares.
            own = values[number] if field.per == "sample" else sample_values(batch.blocks[number], types[number])
            try:
                sample[field.name] = kind_of(field.rows.encoding).from_source(next(own))
            except images.BadImage as error:
                raise Refused(f"{feed.segments.place(index)}: the image of {field.name!r} {error}. Mend it.") from None
        yield sample


class Transformer:
    """Calls the transform for one sample after another, with the random generators seeded for each."""

    def __init__(self, transform: Transform, seed: int) -> None:
        self._transform = transform
        self._seed = seed
        self._seeds = SampleSeeds(seed)
        self._function, self.opened = load_function(transform)
        self._takes_rng = takes_rng(self._function)

    def __call__(self, sample: SourceSample) -> StoredSample:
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
    """Yield the fields of a result. A nested dict becomes fields with a slash in their names, as an HDF5 group does."""
    for name, value in result.items():
        if type(value) is not np.ndarray and isinstance(value, Mapping):
            for inner_name, inner in _flattened(value):
                yield f"{name}/{inner_name}", inner
        else:
            yield name, value


class Expected(NamedTuple):
    """The fields and types that the transform returned for the very first sample.

    Every other result must match them.
    """

    types: dict[str, ValueType]
    place: str
    may_vary: bool  # whether shapes may differ between samples

    def conformed(self, stored: StoredSample, segments: SourceSegments, index: int) -> StoredSample:
        """Return the result for one sample, with empty values given the expected type.

        Raises Misfit if it does not match.
        """
        if stored.keys() != self.types.keys():
            odd = some([repr(name) for name in sorted(stored.keys() ^ self.types.keys())])
            raise Misfit(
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
                raise Misfit(
                    f"the transform returned {name!r} as {expected} for {self.place}, "
                    f"but as {found} for {segments.place(index)}. {remedy}."
                )
        return stored

    def _remedy(self, found: ValueType, expected: ValueType) -> str | None:
        """Return what the user should change so that two values can share a field, or None if they can already."""
        if {found.element, expected.element} == {"number", "sequence"}:
            return "A list of vectors of one length is one array. Pad them, or put them into np.empty(n, object)"
        if (found.element, found.dtype, len(found.shape)) != (expected.element, expected.dtype, len(expected.shape)):
            return "Return one dtype and one number of axes, as with np.asarray(value, dtype)"
        if found.shape != expected.shape and not self.may_vary:
            return "Return one shape, or allow several with --ragged"
        return None


@dataclass
class RangeResult:
    """What a transform made of a range of samples. The record keeps it, so that an update can plan without a spill."""

    shapes: dict[str, Shape]  # with None for an axis that varies
    sizes: dict[str, int]  # in bytes
    changed: list[str]  # the watched fields that it has changed


class TransformedFeed(Feed):
    """The results of a transform for the samples of another feed. It has a column for each of `types`.

    The enum and the attributes of a `watched` field hold only while the transform leaves its values alone.
    """

    def __init__(
        self,
        inner: SampleFeed,
        transform: Transform,
        seed: int,
        expected: Expected,
        types: Mapping[str, ValueType],
        watched: Collection[str] = (),
    ) -> None:
        super().__init__(inner.nbytes, inner.stamps)
        self.warnings = inner.warnings
        self._inner = inner
        self._transform = transform
        self._seed = seed
        self._expected = expected
        self._types = types
        self._watched = watched
        self._result = self._new_result()

    def _new_result(self) -> RangeResult:
        return RangeResult({name: each.shape for name, each in self._types.items()}, dict.fromkeys(self._types, 0), [])

    def take_result(self) -> tuple[RangeResult, dict[str, Stamp | None]]:
        """Return what the batches since the last call have shown, and the files that the transform opened for them."""
        result, self._result = self._result, self._new_result()
        result.changed.sort()
        return result, load_function(self._transform).opened.take_news()

    def batches(self, allowance: Allowance) -> Generator[RowBatch, None, None]:
        transformer = Transformer(self._transform, self._seed)
        with contextlib.closing(self._inner.batches(allowance)) as batches:
            for batch in batches:
                results: list[StoredSample] = []
                waiting, started = 0, time.monotonic()
                for sample in _source_samples(self._inner, batch):
                    results.append(self._result_of(sample, transformer))
                    waiting += sum(len(data) for _, data in results[-1].values())
                    is_due = waiting >= LIMITS.hot_bytes or time.monotonic() > started + LIMITS.progress_report
                    if is_due or sample.index == batch.rows[-1]:
                        yield self._batch(results, sample.index + 1)
                        results, waiting, started = [], 0, time.monotonic()
                del batch

    def _result_of(self, sample: SourceSample, transformer: Transformer) -> StoredSample:
        before = {name: as_stored(sample[name]) for name in self._watched if name not in self._result.changed}
        stored = self._expected.conformed(transformer(sample), sample.segments, sample.index)
        self._result.changed += [name for name in before if stored[name] != before[name]]
        return stored

    def _batch(self, results: list[StoredSample], stop: int) -> RowBatch:
        blocks = {}
        for number, (name, value_type) in enumerate(self._types.items()):
            values = [result[name] for result in results]
            own_shape = functools.reduce(joined_shape, {found.shape for found, _ in values})
            if value_type.element == "sparse" and own_shape != value_type.shape:
                raise Misfit(
                    f"the transform returned the sparse field {name!r} with several lengths. Return one length."
                )
            blocks[number], size = block_of_values(values, value_type._replace(shape=own_shape))
            self._result.shapes[name] = joined_shape(self._result.shapes[name], own_shape)
            self._result.sizes[name] += size
        first = stop - len(results)
        return RowBatch(range(first, stop), blocks, partial(self._place_of, first))

    def _place_of(self, first: int, number: int) -> str:
        return f"what the transform makes of {self._inner.segments.place(first + number)}"


class Probe(NamedTuple):
    """The types and sizes that the transform returned for one sample."""

    types: dict[str, ValueType]
    sizes: dict[str, int]
    sparse_sizes: dict[str, int]  # of the vectors that would be smaller as sparse rows


def probe(job: tuple[Transform, int, SampleFeed]) -> Probe:
    """Transform the first sample of a feed. Later ones are transformed only to learn what an empty list stands for."""
    transform, seed, feed = job
    with feed.reading(Allowance(LIMITS.block_bytes)) as batches:
        results = map(
            Transformer(transform, seed), (sample for batch in batches for sample in _source_samples(feed, batch))
        )
        stored = next(results)
        types = _types(stored, results)
    sizes = {name: len(data) for name, (_, data) in stored.items()}
    as_sparse = {
        name: len(sparse_blob(data, found))
        for name, (found, data) in stored.items()
        if found.element == "number" and len(found.shape) == 1
    }
    smaller = {name: size for name, size in as_sparse.items() if size < sizes[name]}
    return Probe(types, sizes, smaller)


def _types(first: StoredSample, later: Iterator[StoredSample]) -> dict[str, ValueType]:
    types = {name: found for name, (found, _) in first.items()}
    unknown = {name for name in types if types[name] == EMPTY_LIST}
    while unknown:
        stored = next(later, None)
        if stored is None:
            break
        for name in unknown & stored.keys():
            found = stored[name][0]
            if found.shape and found != EMPTY_LIST:
                types[name] = emptied(found)
                unknown.remove(name)
    return types
