"""Statistics of fields. Each shard is summed by itself in fixed blocks, so no job count or resume changes a bit."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Array
from h5convert.common.moments import Accumulator, Moments
from h5convert.errors import Refused
from h5convert.execute import progress
from h5convert.execute.task import rows_of
from h5convert.format import tiles
from h5convert.format.arrays import open_array
from h5convert.format.base import ShardFile
from h5convert.format.columns import Encoding
from h5convert.format.read.chunk_reader import ChunkReader
from h5convert.format.read.columns import ColumnReader
from h5convert.format.read.decoded import UnreadableRow
from h5convert.format.read.files import Files
from h5convert.hdf5.read.reader import Reader
from h5convert.limits import LIMITS
from h5convert.plan.tasks import ShardRange

ShardMoments = list[list[float]]
"""The members of `Moments` as lists, which the record of an output keeps for each shard."""


class StatsJob(NamedTuple):
    """One shard of a field."""

    encoding: Encoding
    rows: int
    files: dict[str, ShardFile]  # by part
    axis: int | None  # of a sample, counted from 0

    @property
    def nbytes(self) -> int:
        return self.files["values"].size


class SourceStatsJob(NamedTuple):
    """The same of a linked field, which has no shards."""

    rows: ShardRange
    axis: int | None

    @property
    def nbytes(self) -> int:
        encoding = self.rows.encoding
        return (
            (self.rows.cuts[-1] - self.rows.cuts[0])
            * math.prod(encoding.fixed_shape)
            * np.dtype(encoding.dtype).itemsize
        )


def _source_moments(job: SourceStatsJob) -> ShardMoments:
    accumulator = Accumulator(job.axis, 1 if job.axis is None else job.rows.encoding.shape[job.axis] or 0)
    with Reader() as reader:
        for _, block in rows_of(job.rows, reader, None):
            assert isinstance(block, np.ndarray)
            for values in (row[None] for row in block) if block.dtype == object else [block]:
                accumulator.add(values)
    progress.count(job.nbytes)
    return [member.tolist() for member in accumulator.moments()]


def shard_moments(job: StatsJob | SourceStatsJob) -> ShardMoments:
    if isinstance(job, SourceStatsJob):
        return _source_moments(job)
    files = Files()
    parts = {part: open_array(spec, [job.files[part]], files) for part, spec in job.encoding.parts.items()}
    width = 1 if job.axis is None else job.encoding.shape[job.axis] or 0
    accumulator = Accumulator(job.axis, width, exact=_is_like_images(job, width))
    if job.encoding.image or job.encoding.tile:
        for block in _decoded_blocks(job):
            accumulator.add(block)
        progress.count(job.files["values"].size)
    elif job.encoding.element == "sparse":
        _add_sparse(accumulator, job, parts)
    elif job.axis is None or job.encoding.dense:
        for block in _blocks(parts["values"], job.files["values"].rows, LIMITS.summed_values):
            accumulator.add(block)
            _count_progress(job, block)
    else:
        for block in _ragged_blocks(job, job.axis, parts):
            accumulator.add(block)
            _count_progress(job, block)
    return [member.tolist() for member in accumulator.moments()]


def summarize(shards: Iterable[ShardMoments], per_index: bool) -> dict[str, Any]:
    """A field's entry in the manifest's `stats`, from its shards in their order. There is at least one."""
    each_shard = (Moments(*np.array(shard, np.float64)) for shard in shards)
    total = next(each_shard)
    for shard in each_shard:
        total = total.merged(shard)
    return {name: _strict_json(value) for name, value in total.stats(per_index).items()}


def _strict_json(value: float | list[float]) -> Any:
    if isinstance(value, list):
        return [_strict_json(number) for number in value]
    return value if math.isfinite(value) else json.dumps(value)


def _is_like_images(job: StatsJob, width: int) -> bool:
    """Whether exact sums pay. Tables are summed faster as floats."""
    if job.encoding.image or job.encoding.tile:
        return True
    return math.prod(job.encoding.parts["values"].shape) > width


def _count_progress(job: StatsJob, block: Array) -> None:
    """In bytes of the file of values, which may be compressed."""
    file = job.files["values"]
    uncompressed = file.rows * job.encoding.parts["values"].row_bytes
    progress.count(file.size * block.nbytes // max(1, uncompressed))


def _blocks(array: ChunkReader, rows: int, block_values: int) -> Iterator[Array]:
    step = max(1, block_values // max(1, math.prod(array.spec.shape)))
    for start in range(0, rows, step):
        yield array.read(start, min(start + step, rows))


def _decoded_blocks(job: StatsJob) -> Iterator[Array]:
    """Blocks of one sample each. A tiled one comes in slabs, each whole along the axis of the statistics."""
    reader = ColumnReader(job.encoding, [job.rows], [job.files], Files())
    for row, shape in enumerate(reader.shapes(np.arange(job.rows)).tolist()):
        unit = [
            size if axis == job.axis else length
            for axis, (size, length) in enumerate(zip(shape, job.encoding.tile or shape, strict=True))
        ]
        for slab in tiles.slabs(shape, unit, LIMITS.summed_values):
            try:
                yield reader.take_slab(row, slab)[None]
            except UnreadableRow as error:
                raise Refused(
                    f"--stats met an image that {error.cause}. Reading it, as `h5convert show` does, names its source."
                ) from None


def _add_sparse(accumulator: Accumulator, job: StatsJob, parts: Mapping[str, ChunkReader]) -> None:
    columns = job.encoding.shape[0] or 0
    stored = job.files["values"].rows
    block_values = max(LIMITS.summed_values, columns)  # each block costs a pass over all columns
    value_blocks = _blocks(parts["values"], stored, block_values)
    index_blocks = _blocks(parts["indices"], stored, block_values)
    for values, indices in zip(value_blocks, index_blocks, strict=True):
        accumulator.add_sparse(values, indices)
        _count_progress(job, values)
    accumulator.add_zeros(job.files["offsets"].rows - 1, columns)


def _ragged_blocks(job: StatsJob, axis: int, parts: Mapping[str, ChunkReader]) -> Iterator[Array]:
    """Blocks with `axis` in its place. Small samples are joined, which is quicker."""
    waiting: list[Array] = []
    waiting_values = 0
    for sample in _ragged_samples(job, parts):
        waiting.append(sample.swapaxes(0, axis).reshape(sample.shape[axis], -1))
        waiting_values += sample.size
        if waiting_values >= LIMITS.summed_values:
            yield _joined(waiting, axis)
            waiting = []
            waiting_values = 0
    if waiting:
        yield _joined(waiting, axis)


def _joined(by_index: list[Array], axis: int) -> Array:
    """A block of one sample, whose `axis` is the first axis of these arrays."""
    joined = np.concatenate(by_index, axis=1)
    return joined.reshape((1,) * (1 + axis) + joined.shape)


def _ragged_samples(job: StatsJob, parts: Mapping[str, ChunkReader]) -> Iterator[Array]:
    """Those that are not empty. A row of the index is a sample's first value, and then its shape."""
    for index in _blocks(parts["index"], job.files["index"].rows, LIMITS.summed_values):
        for first, *shape in index.tolist():
            size = math.prod(shape)
            if size:
                yield parts["values"].read(first, first + size).reshape(shape)
