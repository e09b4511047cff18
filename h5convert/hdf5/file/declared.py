"""Lazy access to what a file says about itself: its attributes, dimension scales and small arrays.

Nothing is read before it is asked for, so asking "is this an AnnData file?" costs the same for any size of file.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from types import EllipsisType
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5r, h5s, h5t, h5z

from h5convert.common.digests import Hasher
from h5convert.common.memory import Array
from h5convert.common.words import decode, encode, natural
from h5convert.errors import BadSource
from h5convert.hdf5.file import attributes, types
from h5convert.hdf5.file.links import Absent, Dangling, LinkFollower
from h5convert.hdf5.file.opening import HDF5_ERRORS, detail, open_source
from h5convert.hdf5.file.placement import load_plugins
from h5convert.limits import LIMITS

_MOST_VALUES = 20_000_000  # of an array that is read whole. A small file may declare one of any size.
_DEEPEST = 32  # no convention nests its groups further


@contextlib.contextmanager
def look_at(file: str) -> Iterator["Item"]:
    """Open a file, and provide its root group. Raises BadSource."""
    links = LinkFollower(open_source(file))
    try:
        with _reading(file, "/"):
            root = h5g.open(links.source.handle, b"/")
        yield Item(links, "/", root)
    finally:
        links.close()


@contextlib.contextmanager
def _reading(file: str, path: str) -> Iterator[None]:
    try:
        yield
    except HDF5_ERRORS as error:
        raise BadSource(file, path, f"it cannot be read ({detail(error)}).") from None


class Item:
    """A group or a dataset. Whatever is absent, or of an unexpected type, reads as None or as empty."""

    def __init__(self, links: LinkFollower, path: str, object_id: Any) -> None:
        self.file = links.source.location
        self.path = path
        self.name = path.rpartition("/")[2]
        self.is_group = isinstance(object_id, h5g.GroupID)
        self._links = links
        self._id = object_id
        self._members: dict[str, Item | None] = {}
        self._texts: dict[str, str] = {}

    @cached_property
    def identity(self) -> int:
        """A number that is the same under every name of one object."""
        with _reading(self.file, self.path):
            return hash(self._id)

    # Groups

    def names(self, most: int | None = None) -> list[str]:
        """Return the names of a group's members in natural order.

        With `most`, stop after that many. They are then whichever HDF5 lists first, and not the first in natural order.
        """
        raw: list[bytes] = []

        def collect(name: bytes) -> bool | None:
            raw.append(name)
            return True if len(raw) == most else None

        if self.is_group:
            with _reading(self.file, self.path):
                if (numbered := self._links.stored_names(self._id)) is not None:
                    return sorted(numbered, key=natural)[:most]
                self._id.links.iterate(collect)
        return sorted(map(decode, raw), key=natural)

    def get(self, path: str) -> "Item | None":
        """Return the item at a path below this group, or None."""
        name, _, rest = path.partition("/")
        if name not in self._members:
            self._members[name] = self._open(name)
        member = self._members[name]
        return member.get(rest) if member and rest else member

    def _open(self, name: str) -> "Item | None":
        if not self.is_group:
            return None
        try:
            object_id = self._links.child(self._id, name)
        except (
            Absent,
            Dangling,
            BadSource,
            *HDF5_ERRORS,
        ):  # the scan says what is wrong with a link that leads nowhere
            return None
        if not isinstance(object_id, h5g.GroupID | h5d.DatasetID):
            return None
        return Item(self._links, f"{self.path.rstrip('/')}/{name}", object_id)

    def member_number(self, number: int) -> "Item | None":
        """Return the member at this position of a group whose members AnnData has numbered."""
        names = list(self._links.stored_names(self._id) or ())
        return self.get(names[number]) if 0 <= number < len(names) else None

    def holds(self, *paths: str) -> bool:
        """Return whether all of these paths exist below this group."""
        return all(self.get(path) for path in paths)

    def members(self, most: int | None = None) -> list["Item"]:
        return [member for member in map(self.get, self.names(most)) if member]

    def walk(self, enter: Callable[["Item"], bool] = lambda group: True) -> Iterator["Item"]:
        """Yield everything below this group. A group is entered if `enter` allows it, and only under its first name."""
        return self._walk(enter, {self.identity})

    def _walk(self, enter: Callable[["Item"], bool], entered: set[int]) -> Iterator["Item"]:
        for member in self.members():
            yield member
            is_new = member.is_group and member.identity not in entered
            if is_new and member.path.count("/") < _DEEPEST and enter(member):
                entered.add(member.identity)
                yield from member._walk(enter, entered)

    # Attributes

    def has(self, attribute: str) -> bool:
        with _reading(self.file, self.path):
            return bool(h5a.exists(self._id, encode(attribute)))

    def _attribute(self, name: str, *classes: int) -> Array | None:
        """Return the values of an attribute as a vector, or None unless its HDF5 type has one of these classes."""
        try:
            if not h5a.exists(self._id, encode(name)):
                return None
            attribute = h5a.open(self._id, encode(name))
            shape, type_id = attribute.shape, attribute.get_type()
            if shape is None or not all(shape) or type_id.get_class() not in classes:
                return None
            if type_id.get_class() == h5t.VLEN and type_id.get_super().get_class() != h5t.REFERENCE:
                return None  # h5py cannot safely read every kind of sequence
            values = np.zeros(shape, type_id.dtype)
            attribute.read(values, h5t.py_create(values.dtype))
        except HDF5_ERRORS:  # the scan names each attribute that it cannot read
            return None
        return values.reshape(-1)

    def text(self, attribute: str) -> str:
        if attribute not in self._texts:
            values = self._attribute(attribute, h5t.STRING)
            self._texts[attribute] = "" if values is None else _text(values[0])
        return self._texts[attribute]

    def number(self, attribute: str) -> float | None:
        values = self._attribute(attribute, h5t.INTEGER, h5t.FLOAT, h5t.ENUM, h5t.BITFIELD)
        return None if values is None else float(values[0])

    def settings(self) -> list[str]:
        """Return each attribute that holds text or numbers, as one string of its name and its values."""
        with _reading(self.file, self.path):
            names = attributes.names(self._id)
        found = {name: self._attribute(name, h5t.STRING, h5t.INTEGER, h5t.FLOAT) for name in names}
        return [
            " ".join([name, *(f"{each:.6g}" if values.dtype.kind in "iuf" else _text(each) for each in values)])
            for name, values in sorted(found.items())
            if values is not None and not name.startswith("_")
        ]

    def scales(self) -> list[int | None]:
        """Return, for each axis, the identity of the dimension scale that is attached to it, or None."""
        attached = self._attribute("DIMENSION_LIST", h5t.VLEN)
        if attached is None or len(attached) != len(self.shape):
            return [None] * len(self.shape)
        return [self._follow(references[0]) if len(references) else None for references in attached]

    def target(self, attribute: str) -> int | None:
        """Return the identity of the object to which an attribute refers, or None."""
        references = self._attribute(attribute, h5t.REFERENCE)
        return None if references is None else self._follow(references[0])

    def _follow(self, reference: Any) -> int | None:
        try:
            target = h5r.dereference(reference, self._id)
            return None if target is None else hash(target)
        except HDF5_ERRORS:
            return None

    # Datasets

    @cached_property
    def shape(self) -> tuple[int, ...]:
        with _reading(self.file, self.path):
            return () if self.is_group else self._id.shape or ()

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 0

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of a dataset. It is void for a group, and for a type that numpy lacks."""
        try:
            return np.dtype("V1") if self.is_group else np.dtype(self._id.dtype)
        except HDF5_ERRORS:
            return np.dtype("V1")

    @cached_property
    def columns(self) -> list[str]:
        """The names of the members of a compound dataset."""
        if self.is_group:
            return []
        with _reading(self.file, self.path):
            return list(dict.fromkeys(leaf.members[0] for leaf in types.leaves(self._id.get_type()) if leaf.members))

    @property
    def nbytes(self) -> int:
        if self.is_group:
            return sum(item.nbytes for item in self.walk() if not item.is_group)
        itemsize: int = self._id.get_type().get_size() if self.dtype == "V1" else self.dtype.itemsize
        return math.prod(self.shape) * itemsize

    @property
    def holds_references(self) -> bool:
        return h5py.check_ref_dtype(self.dtype) is not None

    @property
    def is_unlimited(self) -> bool:
        """Whether the first axis can grow without end."""
        with _reading(self.file, self.path):
            return bool(self.shape and self._id.get_space().get_simple_extent_dims(True)[0] == h5s.UNLIMITED)

    def values(self, member: str | None = None) -> Array:
        """Return all values of a small dataset, or of one member of its compound, as a vector. Text comes as `str`."""
        if self.is_group or math.prod(self.shape) > _MOST_VALUES:
            return np.empty(0)
        return self._read(..., member)

    def first_values(self, rows: int) -> Array:
        return self._read(slice(rows), None)

    def digest(self, member: str | None = None) -> str:
        """Return a hash of the values of a dataset of any length."""
        hasher = Hasher()
        for start in range(0, self.rows, LIMITS.block_rows):
            block = self._read(slice(start, start + LIMITS.block_rows), member)
            if block.dtype == object:
                hasher.update(encode("".join(f"{value}\0" for value in block)))
            else:
                hasher.update(block.tobytes())
        return hasher.hexdigest()

    def _read(self, rows: slice | EllipsisType, member: str | None) -> Array:
        with _reading(self.file, self.path):
            self._prepare_to_read()
            if rows is ... and self.shape and self.dtype.kind in "iuf":  # coordinates, without the cost of a Dataset
                numbers = np.zeros(self.shape, self.dtype)
                self._id.read(h5s.ALL, h5s.ALL, numbers)
                return numbers.reshape(-1)
            values = np.ravel(h5py.Dataset(self._id)[rows] if member is None else self._read_column(rows, member))
        if values.dtype.kind in "SO":
            return np.array([_text(value) for value in values.tolist()], object)
        return values

    def _read_column(self, rows: slice | EllipsisType, member: str) -> Array:
        """Read one member of a compound without the others, whose types numpy may lack."""
        type_id = self._id.get_type()
        leaf = next(leaf for leaf in types.leaves(type_id) if leaf.members[0] == member)
        wanted = range(self.rows) if rows is ... else range(self.rows)[rows]
        shape = (len(wanted), *self.shape[1:])
        values = types.blank(leaf, shape)
        if values.size and not leaf.skip and not leaf.problem:
            in_file = self._id.get_space()
            in_file.select_hyperslab((wanted.start, *[0] * len(shape[1:])), shape)
            self._id.read(h5s.create_simple(shape), in_file, values, types.memory_type(type_id, leaf)[0])
        return values

    def _prepare_to_read(self) -> None:
        if self._id.get_offset() is not None:  # its bytes lie plainly in this file
            return
        placement = self._id.get_create_plist()
        is_elsewhere = placement.get_layout() == h5d.VIRTUAL or placement.get_external_count()
        if is_elsewhere and self._links.source_of(self._id).stamp:
            raise BadSource(self.file, self.path, "from a bucket, HDF5 cannot reach the files of its values.")
        # The plugins take longer to load than a small conversion, so they wait until a filter is missing.
        if not all(h5z.filter_avail(placement.get_filter(step)[0]) for step in range(placement.get_nfilters())):
            load_plugins()


def _text(value: object) -> str:
    return decode(value) if isinstance(value, bytes) else str(value)
