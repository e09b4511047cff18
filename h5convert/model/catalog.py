"""What a scan finds, as plain records that can be pickled.

A `Scan` describes one file. It has a `Root` for each match of `--root`, and each of those has a `Node` for each array.
There may be millions, so they are tuples and share their parts.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NewType

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.words import short_path
from h5convert.errors import BadSource, Skipped
from h5convert.format.encoding import Element
from h5convert.format.filters import Filter
from h5convert.model.selector import Selector
from h5convert.storage.base import Stamp

PACKING = ("scale_factor", "add_offset", "_Unsigned")
FILLS = ("_FillValue", "missing_value")
CLOCK = ("units", "calendar")

_LARGEST_GLIMPSED_CHUNK = 64 << 20
GUESSED_WIDTH = 16  # bytes of an element of variable length, until it is measured

EnumNames = tuple[tuple[str, int], ...]
"""The names of an enum, each with its number."""

Shape = tuple[int | None, ...]
"""The shape of a row. None stands for an axis whose length differs from row to row."""

Attrs = dict[str, Any]
"""The attributes of an object, as values that JSON can hold."""


def single(value: object) -> object:
    """Unwrap a list of one value, which is how netCDF stores a scalar attribute."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


class Leaf(NamedTuple):
    """The type of a node's values: a whole HDF5 type, or one member of a compound."""

    element: Element = "number"
    dtype: str = "|u1"  # of the values that we give: native, and widened where numpy lacks the type
    members: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()  # the axes that array types add
    width: int = 0  # bytes of one element; 0 if it has a variable length
    enum: EnumNames | None = None
    stored: np.dtype[Any] = np.dtype(object)  # what an element is read as
    exact: bool = False  # whether the bytes in the file are already that dtype
    record: np.dtype[Any] | None = None  # finds this leaf in the file's bytes, if they can be used directly
    widen: str = ""  # bfloat16, e4m3 or e5m2
    skip: str = ""  # why it has no array meaning
    problem: str = ""  # why it cannot be read


def number_leaf(dtype: np.dtype[Any]) -> Leaf:
    """Return the leaf of numbers that we compute rather than read."""
    return Leaf("number", dtype.str, width=dtype.itemsize)


class Placement(NamedTuple):
    """How HDF5 stores a dataset."""

    kind: str  # contiguous, chunked, compact, external, virtual; or memory, for attributes and our tables
    itemsize: int = 0  # of a whole element in the file
    chunks: tuple[int, ...] = ()
    filters: tuple[Filter, ...] = ()
    direct: bool = False  # whether we can decode its bytes ourselves
    indexed: bool = False  # whether we can also find its chunks ourselves
    listable: bool = False  # whether we could, if there were memory for it
    has_gaps: bool = False  # whether some chunks may never have been written
    unwritten: tuple[tuple[range, ...], ...] = ()  # if so, on each axis the indices at which nothing was written
    raw_edges: bool = False  # whether chunks on the edge may have skipped the filters
    home: str = ""  # the file that holds it, if an external link leads there
    prefix: str = ""  # the folder that external raw files are relative to
    stamp: Stamp | None = None  # of the object that holds it, if that lies in a bucket
    copy: str = ""  # the path of that object in the spool, if it is there
    is_uncounted: bool = False  # whether the scan has left its chunks unlisted, since each few would take a request

    @property
    def allows_a_glimpse(self) -> bool:
        """Whether its chunks are small enough to decode one only to look at a few values."""
        return math.prod(self.chunks) * self.itemsize <= _LARGEST_GLIMPSED_CHUNK

    @property
    def is_streamed(self) -> bool:
        """Whether its bytes are fetched from a bucket as they are read, rather than from a local copy."""
        return self.stamp is not None and not self.copy


MEMORY = Placement("memory")

FileOffset = NewType("FileOffset", int)
"""Where the bytes of a contiguous dataset begin in its file."""

ChunkIndex = NewType("ChunkIndex", bytes)
"""For each written chunk, as int64: its address, its size, its mask of skipped filters, and its coordinates."""

Address = FileOffset | ChunkIndex | None
"""Where a dataset's bytes lie. It is None if HDF5 has to be asked, as for a dataset of many chunks."""


class Structure:
    """How a node's values are computed from datasets, where they are not simply stored. `model.structures` has the
    kinds.

    This is no ABC, because `isinstance` is several times as slow with one, and it is called for every piece.
    """

    @property
    def parts(self) -> tuple["Node", ...]:
        """The nodes that are read, the one with the bulk of the data first."""
        raise NotImplementedError

    def recipe(self) -> str:
        """Return text for everything but the parts that decides the values, for the keys of shards.

        It is empty if no value changes.
        """
        raise NotImplementedError


class Period(NamedTuple):
    """The first and the last number of a vector of times, as they are stored."""

    first: float
    last: float
    units: str
    calendar: str


class Node(NamedTuple):
    """An array in a source: one leaf of a dataset or an attribute, or a structure that is made of several."""

    file: str
    path: str
    shape: tuple[int, ...]  # with the axes of the leaf
    leaf: Leaf
    placement: Placement
    address: Address = None
    stored: int = 0  # bytes in the file
    spec: int = -1  # the -f that named it
    width: int = 0  # bytes of a typical element of variable length, if sampled
    values: Array | None = None  # if its placement is MEMORY
    structure: Structure | None = None
    entry_shape: Shape = ()  # if each entry of `shape` is itself an array
    period: Period | None = None  # if it holds times

    @property
    def rank(self) -> int:
        """The number of axes that HDF5 itself can select on."""
        return len(self.shape) - len(self.leaf.shape)

    @property
    def element_bytes(self) -> int:
        return self.leaf.width or self.width or GUESSED_WIDTH

    @property
    def nbytes(self) -> int:
        """Its uncompressed size, which is a guess if its elements have variable lengths."""
        if self.structure and (self.entry_shape or self.leaf.element == "sparse"):
            return sum(part.nbytes for part in self.structure.parts)
        return math.prod(self.shape) * self.element_bytes

    @property
    def needs_measuring(self) -> bool:
        """Whether the sizes of its rows are known only by reading it."""
        return not self.leaf.width and not self.entry_shape

    @property
    def full_path(self) -> str:
        return "/".join((self.path, *self.leaf.members))

    @property
    def place(self) -> str:
        """Its file and path, for a message."""
        return f"{short_path(self.file)}: {self.full_path}"

    def made_by(self, structure: Structure, leaf: Leaf) -> "Node":
        """Return a node in the same place whose values a structure computes, with the type of `leaf`."""
        leaf = leaf._replace(members=self.leaf.members, shape=self.leaf.shape)
        return self._replace(leaf=leaf, structure=structure, values=None)


def in_memory(name: str, values: Array) -> Node:
    """Return a node for values that are already in memory: numbers, or an object array of encoded text."""
    leaf = Leaf("text") if values.dtype == object else number_leaf(values.dtype)
    return Node("", name, values.shape, leaf, MEMORY, values=values)


class Episodes(NamedTuple):
    """The episodes that `--segments` finds in a root."""

    bounds: Indices  # a start and a stop for each
    rows: int | None  # of the flags
    place: str


class Verdicts(NamedTuple):
    """Whether each episode of a root passes one `--where`."""

    condition: str
    passes: Array


class Root(NamedTuple):
    """One match of `--root`, with its arrays and attributes."""

    file: str
    path: str
    nodes: dict[str, Node]  # by field name
    kept: dict[str, Node] | None = None
    attrs: dict[str, str] | None = None  # JSON, by the path of the object
    episodes: Episodes | None = None
    verdicts: tuple[Verdicts, ...] = ()
    legends: dict[str, str] | None = None  # JSON, by name: datasets of settings that are not converted

    @property
    def place(self) -> str:
        """Its file and path, for a message."""
        if self.path == "/":
            return short_path(self.file)
        return f"{short_path(self.file)}: {self.path}"


class Mistake(NamedTuple):
    """An option that does not fit a file."""

    file: str  # empty if the message names it
    message: str
    mended: Selector | None = None  # options that would fit


class Incomplete(NamedTuple):
    """A root that `--skip-incomplete` leaves out."""

    path: str
    lacks: list[str]  # the names of the fields
    mistake: Mistake  # what would be refused without that option


@dataclass(slots=True)
class Scan:
    """What one source file holds for a selection."""

    file: str
    roots: list[Root] = field(default_factory=list)
    pending: list[str] = field(default_factory=list)  # roots left for other workers
    attrs: dict[str, str] = field(default_factory=dict)  # of objects outside the roots
    depends: dict[str, dict[str, Stamp | None]] = field(default_factory=dict)  # for each file opened, those it leads to
    matched: set[tuple[str, str]] = field(default_factory=set)  # options and their globs
    hints: dict[str, str] = field(default_factory=dict)  # for the globs that some root has no match for
    outside: list[str] = field(default_factory=list)  # what lies beside the roots
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    borrowed: Counter[str] = field(default_factory=Counter)  # the bytes that virtual datasets take from each file
    bad: list[BadSource] = field(default_factory=list)
    unreadable: bool = False  # the file as a whole, rather than some datasets
    mistakes: list[Mistake] = field(default_factory=list)
    incomplete: list[Incomplete] = field(default_factory=list)
    filtered: list[str] = field(default_factory=list)  # for each root that fails a --where, the value that does

    def absorb(self, part: "Scan") -> None:
        """Add the scan of more roots of the same file."""
        self.roots += part.roots
        self.skipped += part.skipped
        self.warnings += part.warnings
        self.borrowed += part.borrowed
        self.bad += part.bad
        self.mistakes += part.mistakes
        self.incomplete += part.incomplete
        self.filtered += part.filtered
        self.attrs |= part.attrs
        self.hints |= part.hints
        self.matched |= part.matched
        for file, others in part.depends.items():
            self.depends[file] = others | self.depends.get(file, {})
