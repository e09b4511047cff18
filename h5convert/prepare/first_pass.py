"""A task of the first pass: from the sources, through the transform, into the spills of some sample ranges."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from h5convert.errors import Refused
from h5convert.execute import progress
from h5convert.execute.task import blaming_changes, check_sources
from h5convert.execute.workers import InputStamps
from h5convert.limits import LIMITS
from h5convert.model.transform import Transform
from h5convert.output.staging import Staging
from h5convert.prepare.function import load_function
from h5convert.prepare.sample_ranges import RECEIPT, SPILL, SampleRange, SampleRangeResult, Spilled, destinations
from h5convert.prepare.sources import Cursor, SourceRun, cursors, side_by_side
from h5convert.prepare.spill import PageRows, SpillWriter
from h5convert.prepare.transforming import Model, Stored, Transformer, samples
from h5convert.prepare.values import EMPTY_LIST, ValueType, as_stored, emptied, joined_shape, shape_bytes, sparse_blob
from h5convert.storage.scratch import NewFile

_SORT_BYTES = 48  # for each row of a page, while its destinations are computed and sorted


class Recipe(NamedTuple):
    """What is done to every sample."""

    transform: Transform | None
    model: Model | None  # with a transform
    types: dict[str, ValueType]  # of the fields that are stored, as far as is known beforehand
    watched: frozenset[str]  # fields whose enum or attributes hold only while the transform leaves them alone
    shuffle: bool
    seed: int
    samples: int


class FirstPassJob(NamedTuple):
    recipe: Recipe
    sample_ranges: Sequence[SampleRange]  # consecutive
    run: SourceRun  # all of their samples
    staging: Staging
    stamps: InputStamps
    memory: int


def spill_sample_ranges(job: FirstPassJob) -> tuple[dict[str, Spilled], set[str]]:
    """By the key of each sample range; and warnings."""
    recipe = job.recipe
    page_bytes = int(job.memory * LIMITS.buffered_share) if recipe.shuffle else min(LIMITS.block_bytes, job.memory // 2)
    columns = {name: PageRows(value_type) for name, value_type in recipe.types.items()}
    bytes_per_sample = sum(field.nbytes for field in job.run.fields) / (job.run.stop - job.run.start)
    spilled = {}
    with (
        cursors(job.run.fields, job.memory - page_bytes, job.staging.temporary_folder) as fields,
        blaming_changes(job.stamps),
    ):
        for sample_range in job.sample_ranges:
            with _new_spill(job.staging, sample_range) as spill:
                pages = _Pages(spill, columns, recipe, sample_range.start, page_bytes, bytes_per_sample)
                changed = (
                    _transform(job, sample_range, fields, pages)
                    if recipe.transform
                    else _copy(sample_range, fields, pages)
                )
                pages.flush()
                check_sources(job.stamps, job.stamps)
            opened = load_function(recipe.transform).opened.take_news() if recipe.transform else {}
            spilled[sample_range.key] = Spilled(pages.result(changed), spill.pages, spill.checksum(), opened)
            job.staging.write_receipt(sample_range.key, spilled[sample_range.key].to_json(), RECEIPT)
    return spilled, {warning for cursor in fields for warning in cursor.reader.warnings}


@contextlib.contextmanager
def _new_spill(staging: Staging, sample_range: SampleRange) -> Iterator[SpillWriter]:
    path = staging.temporary_path()
    file = NewFile.create(path)
    try:
        yield SpillWriter(file)
        file.finish(durable=False)
    except BaseException:
        file.abandon()
        raise
    staging.storage.move_in(path, staging.location(sample_range.key, SPILL))


class _Pages:
    """Collects the samples of one sample range, and writes a page whenever memory is full."""

    def __init__(
        self,
        spill: SpillWriter,
        columns: dict[str, PageRows],
        recipe: Recipe,
        first: int,
        page_bytes: int,
        bytes_per_sample: float,
    ) -> None:
        self.columns = columns
        self._spill = spill
        self._recipe = recipe
        self._first = self._stop = first
        self._page_bytes = page_bytes
        self._bytes_per_sample = bytes_per_sample
        self._sizes = dict.fromkeys(columns, 0)
        self._shapes = {name: value_type.shape for name, value_type in recipe.types.items()}

    def reached(self, stop: int) -> None:
        """The columns now hold the samples up to `stop`."""
        progress.count(round((stop - self._stop) * self._bytes_per_sample))
        self._stop = stop
        in_memory = sum(rows.nbytes for rows in self.columns.values()) + (stop - self._first) * _SORT_BYTES
        if in_memory >= self._page_bytes:
            self.flush()

    def add_stored(self, stored: Stored, stop: int) -> None:
        """One result of the transform, which has passed the model's check."""
        for name, (found, _) in stored.items():
            if found.shape != self._shapes[name]:
                self._widen(name, found)
        for name, (found, data) in stored.items():
            rows = self.columns[name]
            self._sizes[name] += self._add_value(rows, found, data)
        self.reached(stop)

    def _widen(self, name: str, found: ValueType) -> None:
        if self.columns[name].type.element == "sparse":
            raise Refused(f"the transform returned the sparse field {name!r} with several lengths. Return one length.")
        self._shapes[name] = joined_shape(self._shapes[name], found.shape)
        rows = self.columns[name]
        if rows.type.is_dense:  # a page has a column in one form alone
            self.flush()
            rows.type = rows.type._replace(shape=self._shapes[name])

    @staticmethod
    def _add_value(rows: PageRows, found: ValueType, data: bytes) -> int:
        """Returns the bytes that it will take in a shard."""
        if rows.type.is_dense:
            rows.add_dense(data)
        elif rows.type.element == "sparse":
            data = sparse_blob(data, found)
            rows.add_blobs([data])
        elif found.element == "number":
            rows.add_blobs([shape_bytes(found.shape) + data])
        else:
            rows.add_blobs([data])
        return len(data)

    def flush(self) -> None:
        recipe = self._recipe
        if self._stop > self._first:
            order = destinations(self._first, self._stop, recipe.samples, recipe.seed) if recipe.shuffle else None
            self._spill.add_page(self._first, self._stop, list(self.columns.values()), order)
            self._first = self._stop

    def result(self, changed: set[str]) -> SampleRangeResult:
        return SampleRangeResult(self._shapes, self._sizes, sorted(changed))


def _copy(sample_range: SampleRange, fields: list[Cursor], pages: _Pages) -> set[str]:
    for _, stop, blocks in side_by_side(fields, sample_range.start, sample_range.stop):
        for rows, block in zip(pages.columns.values(), blocks, strict=True):
            rows.add_block(block)
        pages.reached(stop)
    return set()


def _transform(job: FirstPassJob, sample_range: SampleRange, fields: list[Cursor], pages: _Pages) -> set[str]:
    """Returns the watched fields that the transform has changed."""
    recipe, segments = job.recipe, job.run.segments
    assert recipe.transform is not None and recipe.model is not None
    transformer = Transformer(recipe.transform, recipe.seed)
    unchanged = set(recipe.watched)
    for index, sample in enumerate(
        samples(fields, segments, sample_range.start, sample_range.stop), sample_range.start
    ):
        before = {name: as_stored(sample[name]) for name in unchanged}
        stored = recipe.model.conformed(transformer(sample), segments, index)
        unchanged = {name for name in unchanged if stored[name] == before[name]}
        pages.add_stored(stored, index + 1)
    return set(recipe.watched) - unchanged


class Probe(NamedTuple):
    """What the transform makes of one sample."""

    types: dict[str, ValueType]
    sizes: dict[str, int]
    sparse_sizes: dict[str, int]  # of the vectors that would be smaller as sparse rows


def probe(job: tuple[Transform, int, SourceRun]) -> Probe:
    """Of the first sample of a run. The others are transformed only until they show what an empty list stands for."""
    transform, seed, run = job
    with cursors(run.fields, LIMITS.block_bytes, None) as fields:
        results = map(Transformer(transform, seed), samples(fields, run.segments, run.start, run.stop))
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


def _types(first: Stored, later: Iterator[Stored]) -> dict[str, ValueType]:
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
