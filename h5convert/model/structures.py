"""Arrays that a file spreads over several datasets, or stores in a code. `hdf5.conventions` finds and reads each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from h5convert.common.digests import digest
from h5convert.common.memory import Array, Indices
from h5convert.limits import LIMITS
from h5convert.model.boxes import Cropped, Piece, RowBox, as_rows, as_slice
from h5convert.model.catalog import Node, Placement, Shape, Structure, number_leaf
from h5convert.model.clocks import Clock


@dataclass(frozen=True, eq=False)
class SparseMatrix(Structure):
    """A CSR or CSC matrix. Line i has the entries `pointers[i]` to `pointers[i + 1]` of `data` and `indices`."""

    data: Node
    indices: Node
    pointers: Node
    compressed: int  # the axis
    stored_shape: tuple[int, ...]
    picks: tuple[Indices | None, ...] = (None, None)  # for each axis, as in `Picked`; or None if it stays as it is

    @property
    def parts(self) -> tuple[Node, ...]:
        return self.data, self.indices, self.pointers

    def recipe(self) -> str:
        picked = (f" {_picks_text(axis, each)}" for axis, each in enumerate(self.picks) if each is not None)
        return f"sparse {self.compressed}{''.join(picked)}"


@dataclass(frozen=True, eq=False)
class Sparsified(Structure):
    """A dense matrix that is stored as a sparse one, because its field is sparse in other sources."""

    dense: Node

    @property
    def parts(self) -> tuple[Node, ...]:
        return (self.dense,)

    def recipe(self) -> str:
        return "sparsified"


@dataclass(frozen=True, eq=False)
class Picked(Structure):
    """An array whose indices on one axis are rearranged.

    The `arrays` are joined end to end along `axis`, and `picks` then indexes that axis. A pick of -1 gives `fill`.
    """

    arrays: tuple[Node, ...]
    axis: int
    picks: Indices
    fill: float | bytes | np.generic

    @property
    def parts(self) -> tuple[Node, ...]:
        return self.arrays

    def recipe(self) -> str:
        return f"{_picks_text(self.axis, self.picks)} {self.fill!r}"


def _picks_text(axis: int, picks: Indices) -> str:
    return f"picked {axis} {digest(picks.astype('<i8').tobytes())}"


@dataclass(frozen=True, eq=False)
class Categorical(Structure):
    """Integer codes that stand for names. The code -1 stands for a missing value."""

    codes: Node
    names: tuple[str, ...]  # by the file's own code
    categories: Node | None = None  # the dataset of the names, with its `values`
    numbers: tuple[int, ...] | None = None  # what each code becomes, unless it stays

    @property
    def parts(self) -> tuple[Node, ...]:
        return (self.codes,)

    def recipe(self) -> str:
        if self.numbers is None:
            return ""
        return "renumbered " + digest(np.array(self.numbers, "<i8").tobytes())


@dataclass(frozen=True, eq=False)
class Unpacked(Structure):
    """Numbers that are decoded as their file declares: by CF's packing, or NWB's factors.

    The members apply in their order.
    """

    packed: Node
    reinterpreted: str  # the stored dtype, or its twin of the other signedness
    dtype: str  # in which the rest is computed
    fills: tuple[np.number[Any], ...] = ()
    factor: np.number[Any] | Array | None = None  # an array has one for each index of axis 1
    offset: np.number[Any] | None = None
    clock: Clock | None = None
    applied: tuple[str, ...] = ()  # the attributes that this makes obsolete

    @property
    def parts(self) -> tuple[Node, ...]:
        return (self.packed,)

    def recipe(self) -> str:
        numbers = [_bits(number) for number in (self.factor, self.offset, *self.fills)]
        return " ".join(["unpacked", self.reinterpreted, self.dtype, *numbers, "clock", *map(str, self.clock or ())])


@dataclass(frozen=True, eq=False)
class Masked(Structure):
    """A nullable column of AnnData. Where the mask is true, a number is NaN and a text is empty."""

    values: Node
    mask: Node

    @property
    def parts(self) -> tuple[Node, ...]:
        return self.values, self.mask

    def recipe(self) -> str:
        return "masked"


def _bits(number: np.number[Any] | Array | None) -> str:
    if number is None:
        return "none"
    array = np.asarray(number)
    return f"{array.dtype.str}:{array.tobytes().hex()}"


@dataclass(frozen=True, eq=False)
class Chars(Structure):
    """MATLAB's text, which is UTF-16 code units along the last axis but one."""

    codes: Node

    @property
    def parts(self) -> tuple[Node, ...]:
        return (self.codes,)

    def recipe(self) -> str:
        return "chars"


@dataclass(frozen=True, eq=False)
class EncodedText(Structure):
    """Text in an encoding that its file names, or with a marker for missing values."""

    stored: Node
    encoding: str
    in_letters: bool  # whether its bytes lie along the last axis, as in netCDF
    missing: str | None = None  # the text that stands for none, and becomes the empty one

    @property
    def parts(self) -> tuple[Node, ...]:
        return (self.stored,)

    def recipe(self) -> str:
        return f"{'letters' if self.in_letters else 'text'} in {self.encoding} without {self.missing!a}"


@dataclass(frozen=True, eq=False)
class ImageFiles(Structure):
    """Whole JPEG, PNG or WebP files, each perhaps padded with zeros."""

    stored: Node
    field: str  # its name, for messages

    @property
    def parts(self) -> tuple[Node, ...]:
        return (self.stored,)

    @property
    def in_rows(self) -> bool:
        """Whether their bytes lie along the last axis of an array of numbers."""
        return self.stored.leaf.element == "number"

    def recipe(self) -> str:
        return "images"


@dataclass(frozen=True, eq=False)
class ChunkAddresses(Structure):
    """The table of a linked column that says where the chunks of a dataset lie."""

    dataset: Node

    @property
    def parts(self) -> tuple[Node, ...]:
        return (self.dataset,)

    def recipe(self) -> str:
        return "chunks"


class Entries(Structure):
    """An array whose entries are arrays of different sizes, which the scan has noted."""

    def sizes(self, indices: range) -> Indices:
        """Return the number of elements in each of these entries."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Cells(Entries):
    """MATLAB's cell array: references to a dataset for each entry."""

    references: Node
    counts: Indices  # of each entry's elements, in the shape of the array
    nbytes: int  # of all entries

    @property
    def parts(self) -> tuple[Node, ...]:
        return (self.references,)

    def recipe(self) -> str:
        return "cells"

    def sizes(self, indices: range) -> Indices:
        return self.counts[as_slice(indices)]


@dataclass(frozen=True, eq=False)
class Runs(Entries):
    """A vector of which each entry is a run of another array's rows: an episode, or a row of a ragged column."""

    values: Node
    cropped: Cropped  # of `values`
    axis: int  # of `cropped`
    bounds: Indices  # a start and a stop for each
    index: Node | None = None  # the dataset by which the file declares them. Episodes have none
    is_fold: bool = False  # whether `--fold` made them. The axis of their rows then comes first

    @property
    def parts(self) -> tuple[Node, ...]:
        return (self.values, self.index) if self.index else (self.values,)

    def recipe(self) -> str:
        return "runs " + digest(self.bounds.astype("<i8").tobytes())

    @property
    def moves_its_axis(self) -> bool:
        """Whether the values of an entry come in another order than in their dataset."""
        return self.is_fold and math.prod(self.cropped.shape[: self.axis]) > 1

    def lengths(self, indices: range) -> Indices:
        bounds = self.bounds[as_slice(indices)]
        lengths: Indices = bounds[:, 1] - bounds[:, 0]
        return lengths

    def sizes(self, indices: range) -> Indices:
        return self.lengths(indices) * math.prod(self.cropped.along(self.axis).shape)

    def entry_shape(self, length: int | None) -> Shape:
        """Return the shape of a run of this many rows."""
        shape: list[int | None] = list(self.cropped.shape)
        if self.is_fold:
            return length, *self.cropped.along(self.axis).shape
        shape[self.axis] = length
        return tuple(shape[1:] if self.cropped.is_whole else shape)

    def entry(self, start: int, stop: int) -> RowBox:
        """Return one run as a box of `values`. It must not move its axis."""
        whole = self.cropped.part(self.axis, start, stop).whole()
        return whole._replace(shape=(stop - start, *self.cropped.along(self.axis).shape)) if self.is_fold else whole

    def as_node(self, length: int | None = None) -> Node:
        """Return the node of this vector. Give `length` if all runs have the same."""
        stored = self.values.placement
        return self.values._replace(
            shape=(len(self.bounds),),
            leaf=self.values.leaf._replace(shape=()),
            placement=Placement(stored.kind, filters=stored.filters),
            address=None,
            values=None,
            structure=self,
            entry_shape=self.entry_shape(length),
        )

    def pieces(self, indices: range, length: int | None = None) -> Iterator[Piece]:
        """Yield these runs as at least one piece. Each piece holds only its own bounds, so that it is small to send."""
        bounds = self.bounds[as_slice(indices)]
        for start in range(0, max(1, len(bounds)), LIMITS.objects_at_once):
            part = replace(self, bounds=bounds[start : start + LIMITS.objects_at_once])
            yield as_rows(part.as_node(length))


@dataclass(frozen=True, eq=False)
class RowNumbers(Structure):
    """For each sample, the row of a lookup's table among all the tables of its field."""

    index: Node | None  # None stands for `_row`
    divisor: int
    shift: int
    table: Node
    rows: int  # of the table
    first: int  # the place of its first row among all

    @property
    def parts(self) -> tuple[Node, ...]:
        return (self.index or self.table,)

    def recipe(self) -> str:
        return f"rows {bool(self.index)} {self.divisor} {self.shift} {self.rows} {self.first}"


def picked(arrays: Sequence[Node], axis: int, picks: Indices, fill: float | bytes | np.generic = 0) -> Node:
    """Return the node of a `Picked` array. A sparse matrix stays sparse, and a categorical keeps its names."""
    node = arrays[0]
    if np.array_equal(picks, np.arange(node.shape[axis])):
        return node
    structure: Structure
    if isinstance(node.structure, SparseMatrix):
        by_axis = tuple(picks if at == axis else each for at, each in enumerate(node.structure.picks))
        structure = replace(node.structure, picks=by_axis)
    elif isinstance(node.structure, Categorical) and len(arrays) == 1:
        structure = replace(node.structure, codes=picked([node.structure.codes], axis, picks, fill))
    else:
        structure = Picked(tuple(arrays), axis, picks, fill)
    return _computed(node, structure)._replace(shape=(*node.shape[:axis], len(picks), *node.shape[axis + 1 :]))


def sparsified(node: Node) -> Node:
    """Return the node of a dense matrix that is to be stored as a sparse one."""
    return _computed(node, Sparsified(node))._replace(leaf=node.leaf._replace(element="sparse"))


def row_numbers(structure: RowNumbers, shape: tuple[int, ...]) -> Node:
    """Return the node of a lookup's row numbers, which has the shape of its index."""
    return _computed(structure.parts[0], structure)._replace(
        shape=shape, leaf=number_leaf(np.dtype(np.int64)), placement=Placement("contiguous"), entry_shape=()
    )


def _computed(node: Node, structure: Structure) -> Node:
    stored = node.placement
    placement = Placement(stored.kind, stored.itemsize, stored.chunks, stored.filters)
    return node._replace(placement=placement, address=None, values=None, structure=structure)


def stored_parts(name: str, node: Node) -> dict[str, Node]:
    """Return a node as side arrays, by name. A sparse or ragged node is kept as the datasets that it is made of."""
    structure = node.structure
    if isinstance(structure, SparseMatrix | Runs):
        parts = (part for part in structure.parts if part.file)
        return {name + part.full_path.removeprefix(node.full_path): part for part in parts}
    return {name: node}


def values_of(node: Node) -> Node:
    """Return the array that a node's entries are runs of or, if they are no runs, the node itself."""
    return node.structure.values if isinstance(node.structure, Runs) else node


def categories_of(node: Node) -> Node | None:
    """Return the dataset that holds the names of a categorical, or None for any other node."""
    structure = values_of(node).structure
    return structure.categories if isinstance(structure, Categorical) else None


def uneven_entries(node: Node) -> Entries | None:
    """Return the structure of a node whose entries are arrays, or None for any other node."""
    return node.structure if node.entry_shape and isinstance(node.structure, Entries) else None


def held_values(node: Node) -> Array:
    """Return the values of a node that is in memory."""
    assert node.values is not None
    return node.values


def unpacking_of(node: Node) -> Unpacked | None:
    """Return how a node's numbers are unpacked, or None. This sees through padding and through cutting into runs."""
    node = values_of(node)
    if isinstance(node.structure, Picked):
        node = node.structure.arrays[0]
    return node.structure if isinstance(node.structure, Unpacked) else None


def is_decoded(node: Node) -> bool:
    """Return whether a node's dtype is one that decoding chose, and not the one that its file has."""
    return bool(unpacking_of(node)) or isinstance(values_of(node).structure, Masked)


def episodes_of(node: Node) -> Runs | None:
    """Return the structure of a node whose entries are whole episodes, or None for any other node."""
    structure = node.structure
    return structure if isinstance(structure, Runs) and structure.index is None else None


def fold_of(node: Node) -> Runs | None:
    """Return the structure of a node that `--fold` has made, or None for any other node."""
    runs = episodes_of(node)
    return runs if runs and runs.is_fold else None
