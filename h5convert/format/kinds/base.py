"""What every kind of column offers to the writer, the reader and `verify`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from h5convert.common.memory import Allocator, Array, Indices, as_uint8
from h5convert.common.runs import offsets_of
from h5convert.common.words import format_shape
from h5convert.errors import Damaged, Refused
from h5convert.format.arrays import StoredArray
from h5convert.format.encoding import Encoding, Field, type_name
from h5convert.format.files import Opener
from h5convert.format.links import Link
from h5convert.format.origins import LinkedSources
from h5convert.format.shards import ArraySpec, ParallelMap, ShardFile, in_turn
from h5convert.format.sparse import SparseRows

INDEX = np.dtype("<i8")  # of the parts `offsets` and `index`

Block = Array | SparseRows
"""Rows to be written. Rows that differ in shape may come as a vector of objects, with an array for each."""

Values = Array | list[Any]
"""Rows that were read: one array if they are numbers of one shape, and otherwise a list."""

PartRows = Iterator[tuple[str, Array]]
"""Pairs of a part's name and the next rows of that part."""


class UnreadableRow(Damaged):
    """A row that cannot be decoded. Whoever knows which source it came from says so."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(row, cause)
        self.row = row
        self.cause = cause

    def __str__(self) -> str:
        return f"row {self.row:,} {self.cause}."


@dataclass
class ShardSoFar:
    """What has been written into an unfinished shard."""

    parallel_map: ParallelMap = in_turn
    rows: int = 0
    elements: int = 0
    values: int | None = None  # None until the first offset has been written
    facts: dict[str, Any] = field(default_factory=dict)  # JSON, for `Kind.settled`


class Settled(NamedTuple):
    """What the written shards of a column have shown about it."""

    encoding: Encoding
    decoded_values: int | None = None
    worst_psnr: float | None = None
    notes: Sequence[str] = ()


class LinkTables(NamedTuple):
    """The tables that say where in the source files the values of a linked column lie."""

    link: Link
    pieces: Indices
    chunks: StoredArray | None  # None if all its datasets are contiguous
    sources: LinkedSources
    opener: Opener  # of the sources


class ColumnFiles(NamedTuple):
    """Where a column, or some consecutive shards of it, is stored."""

    shard_rows: Sequence[int]
    shards: Sequence[Mapping[str, ShardFile]]  # the files of each, by part
    opener: Opener
    links: LinkTables | None = None


class Kind(ABC):
    """One way to store rows. A shard consists of a few plain arrays, its parts, each of which is a file.

    The methods that read need a kind from `open`. Their callers check that the rows exist. The defaults suit a kind
    whose rows are arrays of numbers, and which implements `shapes` and `fill`.
    """

    feature = ""
    """What the manifest lists, so that a release which does not know this kind refuses the output."""

    holds_arrays = True
    """Whether each row is one array of numbers, which can be padded, and from which `fill` can cut a box."""

    is_one_array = False
    """Whether all shards together are one array of npy or Zarr, with equally many rows in each."""

    holds_files = False
    """Whether its rows are encoded files. Those are compressed already, and `from_source` decodes them."""

    is_sparse = False
    """Whether it has `take_sparse`."""

    rows_lie_in_place = False
    """Whether the bytes of a row can be found from its number alone, with no index."""

    def __init__(self, encoding: Encoding, files: ColumnFiles | None = None) -> None:
        self.encoding = encoding
        self.dtype = np.dtype(encoding.dtype)
        self._files = files

    @staticmethod
    @abstractmethod
    def claims(encoding: Encoding) -> bool:
        """Return whether a column with this encoding is of this kind."""

    # What the column is

    @property
    @abstractmethod
    def parts(self) -> dict[str, ArraySpec]:
        """The plain arrays of one shard, by name."""

    def _part(self, dtype: np.dtype[Any], shape: tuple[int, ...] = ()) -> ArraySpec:
        encoding = self.encoding
        chunk_rows = max(1, encoding.chunk_bytes // max(1, math.prod(shape) * dtype.itemsize))
        return ArraySpec(encoding.format, encoding.codec, dtype, shape, chunk_rows, encoding.shard_rows)

    @property
    def uses_kernel(self) -> bool:
        """Whether a batch of its rows is read by the compiled kernel."""
        return not self.rows_lie_in_place

    @property
    def features(self) -> set[str]:
        return {self.feature} - {""}

    @property
    def field(self) -> Field:
        """The type of a row, as a sample has it."""
        return Field(self.dtype, self.encoding.shape)

    @property
    def undecoded(self) -> Encoding:
        """The encoding by which rows that are stored as files are read as the bytes of those files."""
        return self.encoding

    @property
    def as_in_sources(self) -> Encoding:
        """The encoding that describes the rows as the sources give them."""
        return self.encoding

    @property
    def decoding(self) -> str:
        """Text that enters each shard's key, for any setting that changes what the same stored bytes decode to."""
        return ""

    def summary(self) -> dict[str, Any]:
        """Return what a report says of such a field, beyond its type and shape."""
        return {}

    def stats_axis(self, axis: int | None, asked: str) -> int | None:
        """Check that its rows have statistics along an axis, or over all if that is None. Return the axis from 0 on."""
        element, dtype, shape = self.encoding.element, self.encoding.dtype, self.encoding.shape
        if element in ("text", "bytes") or self.dtype.kind not in "biuf":
            raise Refused(f"{asked}: statistics need real numbers, and this field is {type_name(element, dtype)}.")
        if axis is None:
            return None
        if element == "sequence" or not -len(shape) <= axis < len(shape) or shape[axis] is None:
            raise Refused(
                f"{asked}: a sample has the shape {format_shape(shape)}. "
                "Give one of its axes of fixed length, counted from 0, or none."
            )
        return axis % len(shape)

    def waste(self, extents: Array, box: Sequence[int]) -> tuple[float, str]:
        """Estimate the cost of reading a box from rows with these extents.

        Return the values decoded for each value in the box, and a word for what one chunk holds, such as "samples".
        """
        return 1, ""

    # Writing

    @property
    def slab_unit(self) -> tuple[int, ...] | None:
        """The smallest part of a row that `pack` reads at once, if it can pack a row that is too large for memory.

        Such a kind gets a LargeRow in place of an array. None means that it needs whole rows.
        """
        return None

    def part_rows(self, part: str, rows: int) -> int | None:
        """Return how many rows a part has in a shard of this many, if that is known before it is written."""
        return rows if part == "index" else None

    @abstractmethod
    def pack(self, block: Block, shard: ShardSoFar) -> PartRows:
        """Yield what each part of a shard gains from the next rows, of which there is at least one."""

    def settled(self, name: str, shards: Sequence[tuple[int, Any]], place_of: Callable[[int], str]) -> Settled:
        """Conclude from the `rows` and `facts` of all shards. `place_of` names the source of a row, for messages."""
        return Settled(self.encoding)

    def as_read(self, row: Array) -> Array:
        """Return what a reader gets of a row that was written. It differs only behind a lossy codec."""
        return row

    def from_source(self, value: Any) -> Any:
        """Return what a reader would get of a value as the sources have it. That differs only for image files."""
        return value

    # Reading

    def open(self, files: ColumnFiles) -> Self:
        """Return this kind, ready to read from these files. None of them is opened yet."""
        return type(self)(self.encoding, files)

    @property
    def files(self) -> ColumnFiles:
        assert self._files
        return self._files

    @cached_property
    def arrays(self) -> dict[str, StoredArray]:
        """Each part, over all shards."""
        _, shards, opener, _ = self.files
        return {part: StoredArray(spec, [each[part] for each in shards], opener) for part, spec in self.parts.items()}

    def shapes(self, rows: Indices) -> Indices:
        """Return a row with the shape of each of these rows, without reading their values."""
        return np.tile(np.array(self.encoding.fixed_shape, np.int64), (len(rows), 1))

    def fill(self, rows: Indices, corners: Indices, outs: Array | Sequence[Array]) -> None:
        """Read a box from each row into the matching array of `outs`, which has the shape of that box.

        `corners` has the first index of each box on every axis. If rows are single numbers, `outs` is one vector.
        """
        raise NotImplementedError

    @abstractmethod
    def prefetch(self, rows: Indices) -> None:
        """Have the bytes that these rows need fetched ahead. Finding them may wait for an index."""

    def take(self, rows: Indices, allocate: Allocator = np.empty) -> Values:
        """Read these rows, in this order."""
        shapes = self.shapes(rows)
        values: Values
        if self.encoding.uniform:
            values = allocate((len(rows), *self.encoding.fixed_shape), self.dtype)
        else:
            values = [np.empty(shape, self.dtype) for shape in shapes.tolist()]
        self.fill(rows, np.zeros_like(shapes), values)
        return values

    def take_sparse(self, rows: Indices, allocate: Allocator = np.empty) -> SparseRows:
        """Read these rows in CSR form, with their values in memory from `allocate`."""
        raise NotImplementedError

    def read(self, start: int, stop: int) -> Values:
        """Read the rows from `start` to `stop`."""
        return self.take(np.arange(start, stop))

    def _scan(self, rows: Indices) -> Values:
        """Read rows in a pass over all of them. Consecutive ones go through `read`, which need not map them."""
        is_one_run = len(rows) and (np.diff(rows) == 1).all()
        return self.read(rows.item(0), rows.item(-1) + 1) if is_one_run else self.take(rows)

    def for_samples(self, values: Values) -> Values:
        """Turn the result of `take` into what samples and batches hold."""
        return values

    def take_padded(
        self, rows: Indices, batch_size: int, value: Any, allocate: Allocator
    ) -> list[tuple[Array, Indices]]:
        """Read batches of rows, padded with `value` at the end of each axis. Each comes with the shapes of its rows."""
        shapes = self.shapes(rows)
        padded = padded_batches(shapes, batch_size, value, self.dtype, allocate)
        self.fill(rows, np.zeros_like(shapes), padded.rows())
        return padded.batches

    def value_blocks(self, rows: Indices, axis: int | None) -> Iterator[Values | SparseRows]:
        """Yield all values of these rows for statistics, in blocks of samples that are whole along `axis`."""
        yield self.for_samples(self._scan(rows))

    def holds(self, rows: Indices, block: Block) -> bool:
        """Return whether these rows are those that were made of this block."""
        assert isinstance(block, np.ndarray)
        stored = self._scan(rows)
        if isinstance(stored, np.ndarray) and block.dtype != object:
            return same_bits(stored, block)
        return all(map(same_bits, stored, block))

    def verify(self) -> None:
        """Raise unless every file has its checksum. The first call reads them all, so this is for small columns."""
        for array in self.arrays.values():
            for number in range(len(array.lengths)):
                array.files.verify(number)


def same_bits(stored: Array, expected: Array) -> bool:
    """Return whether two arrays are equal in the first one's dtype, with NaNs and signed zeros told apart."""
    expected = np.asarray(expected, stored.dtype)
    if stored.shape != expected.shape:
        return False
    if stored.dtype.char in "gG":  # the padding of a long double is no part of its value
        return list(map(repr, stored.flat)) == list(map(repr, expected.flat))
    return stored.tobytes() == expected.tobytes()


class PaddedBatches(NamedTuple):
    """Room for some batches of ragged rows, in one buffer that is filled with the padding already."""

    batches: list[tuple[Array, Indices]]  # each an array, and the shapes of its rows
    flat: Array
    places: Indices  # of each row in `flat`
    keeps_runs: bool  # whether only the first axis is padded, so that each row's values stay together

    def rows(self) -> list[Array]:
        """Return for each row the view of its batch that its values go into."""
        return [
            room[tuple(map(slice, shape))]
            for batch, shapes in self.batches
            for room, shape in zip(batch, shapes.tolist(), strict=True)
        ]


def padded_batches(
    shapes: Indices, batch_size: int, value: Any, dtype: np.dtype[Any], allocate: Allocator
) -> PaddedBatches:
    """Allocate padded batches for rows of these shapes. Each batch is as large as its largest row on each axis."""
    firsts = np.arange(0, len(shapes), batch_size)
    counts = np.diff(firsts, append=len(shapes))
    rooms = np.maximum.reduceat(shapes, firsts) if len(shapes) else shapes
    places = offsets_of(rooms.prod(axis=1).repeat(counts))
    flat = allocate((int(places[-1]),), dtype)
    _fill(flat, value)
    given = allocate(shapes.shape, shapes.dtype)  # they are part of the batch, which may be pinned or shared
    given[...] = shapes
    batches = [
        (flat[places[first] : places[first + count]].reshape(count, *room), given[first : first + count])
        for first, count, room in zip(firsts.tolist(), counts.tolist(), rooms.tolist(), strict=True)
    ]
    keeps_runs = shapes.shape[1] == 1 or bool((shapes[:, 1:] == rooms[:, 1:].repeat(counts, axis=0)).all())
    return PaddedBatches(batches, flat, places[:-1], keeps_runs)


def _fill(flat: Array, value: Any) -> None:
    """Fill a flat array with a value; as bytes if that is possible, which takes a quarter of the time."""
    item = np.array(value, flat.dtype).tobytes()
    if len(set(item)) == 1:
        as_uint8(flat).fill(item[0])
    else:
        flat.fill(value)
