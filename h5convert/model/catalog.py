"""What a scan finds, as plain picklable records. There may be millions, so they are tuples and share their parts."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NewType

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.words import short_path
from h5convert.errors import BadSource, Skipped
from h5convert.format.columns import Element
from h5convert.storage.base import Stamp


class Leaf(NamedTuple):
    """One plain value inside an HDF5 type: the type itself, or a member of a compound."""

    element: Element = "number"
    dtype: str = "|u1"  # of the values that we give: native, and widened where numpy lacks the type
    members: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()  # the axes that array types add
    width: int = 0  # bytes of one element; 0 if it has a variable length
    enum: tuple[tuple[str, int], ...] | None = None
    stored: Any = None  # the numpy dtype that an element is read as
    exact: bool = False  # whether the bytes in the file are already that dtype
    record: Any = None  # a dtype that finds this leaf in the file's bytes, if they can be used directly
    widen: str = ""  # bfloat16, e4m3 or e5m2
    skip: str = ""  # why it has no array meaning
    problem: str = ""  # why it cannot be read


class Filter(NamedTuple):
    id: int
    name: str
    width: int  # the first parameter, which is the element size of a shuffle


class Placement(NamedTuple):
    kind: str  # contiguous, chunked, compact, external, virtual; or memory, for attributes and our tables
    itemsize: int = 0  # of a whole element in the file
    chunks: tuple[int, ...] = ()
    filters: tuple[Filter, ...] = ()
    direct: bool = False  # whether we can decode its bytes ourselves
    indexed: bool = False  # whether we can also find its chunks ourselves
    raw_edges: bool = False  # whether chunks on the edge may have skipped the filters
    home: str = ""  # the file that holds it, if an external link leads there
    prefix: str = ""  # the folder that external raw files are relative to
    stamp: Stamp | None = None  # of the object that holds it, if that lies in a bucket


FileOffset = NewType("FileOffset", int)
"""Where the bytes of a contiguous dataset begin in its file."""

ChunkIndex = NewType("ChunkIndex", bytes)
"""For each written chunk, as int64: its address, its size, its mask of skipped filters, and its coordinates."""

Address = FileOffset | ChunkIndex | None
"""None where HDF5 has to be asked, as for a dataset of many chunks."""


class Node(NamedTuple):
    """One leaf of one dataset or attribute."""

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

    @property
    def rank(self) -> int:
        """The number of axes that HDF5 itself can select on."""
        return len(self.shape) - len(self.leaf.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (self.leaf.width or self.width or 16)

    @property
    def full_path(self) -> str:
        return "/".join((self.path, *self.leaf.members))

    @property
    def place(self) -> str:
        return f"{short_path(self.file)}: {self.full_path}"


MEMORY = Placement("memory")


def in_memory(name: str, values: Array) -> Node:
    """A node for one of our own tables: of numbers, or an object array of encoded text."""
    text = values.dtype == object
    leaf = Leaf("text") if text else Leaf("number", values.dtype.str, width=values.dtype.itemsize)
    return Node("", name, values.shape, leaf, MEMORY, values=values)


class Episodes(NamedTuple):
    bounds: Indices  # a start and a stop for each
    rows: int | None  # of the flags
    place: str


class Root(NamedTuple):
    """One match of `--root`."""

    file: str
    path: str
    nodes: dict[str, Node]  # by field name
    kept: dict[str, Node] | None = None
    attrs: dict[str, str] | None = None  # JSON, by the path of the object
    episodes: Episodes | None = None

    @property
    def place(self) -> str:
        return short_path(self.file) + ("" if self.path == "/" else f": {self.path}")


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
    bad: list[BadSource] = field(default_factory=list)
    unreadable: bool = False  # the file as a whole, rather than some datasets
    mistakes: list[tuple[str, str]] = field(default_factory=list)  # a file, and an option that does not fit it

    def absorb(self, part: "Scan") -> None:
        """Add the scan of more roots of the same file."""
        for name in ("roots", "skipped", "warnings", "bad", "mistakes"):
            getattr(self, name).extend(getattr(part, name))
        self.attrs |= part.attrs
        self.hints |= part.hints
        self.matched |= part.matched
        for file, others in part.depends.items():
            self.depends[file] = others | self.depends.get(file, {})


def type_name(element: Element, dtype: str) -> str:
    name = np.dtype(dtype).name
    return {"number": name, "sequence": f"variable-length {name}"}.get(element, element)
