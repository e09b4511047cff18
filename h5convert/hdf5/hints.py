"""Guesses which metadata of an object HDF5 will read next, so that it can be fetched side by side.

HDF5 follows one pointer at a time, and in a bucket each would cost a round trip. This module reads just enough of
the file format (its specification, sections II to IV) to follow many at once. It only fills a cache: a wrong guess
costs time, and never a value. It takes addresses to have 8 bytes, as they do by default.
"""

import functools
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from h5convert.storage.ranges import CachedFile, Extent
from h5convert.storage.signature import find_signature

HEAD = 32 << 10  # the superblock and the root group are here, and often all the metadata of a small file
STRUCTURE = 3 << 10  # covers a typical object header, and a node of a chunk index of up to three axes
# A crawl ends at a group or an index that is wider than this. It gets a crawl of its own if HDF5 goes there.
WIDEST = 16
_DEEPEST = 24  # round trips of one crawl
_LARGEST_ARRAY_BLOCK = 16 << 10  # 1,024 entries

# The messages of an object header that lead somewhere.
_LINK = 0x06
_LAYOUT = 0x08
_CONTINUATION = 0x10
_SYMBOL_TABLE = 0x11

_NODE_HEADER = 24  # of a B-tree node: signature, type, level, number of children, and two siblings
_ADDRESS = 8
_ARRAY_BLOCK_HEADER = 18
_ADDRESSES_AT_THE_TOP = 31  # of an extensible array, with the parameters that HDF5 always uses


class Step(NamedTuple):
    """A structure to fetch, and how to find further ones in it."""

    address: int
    size: int
    follow: Callable[[bytes], Iterable["Step"]]


class Crawler:
    """The steps still to take in one file."""

    def __init__(self, file: CachedFile, base: int, steps: list[Step]) -> None:
        """Addresses count from `base`, which is the size of the user block."""
        self.file = file
        self.base = base
        self.steps = steps
        self.seen: set[int] = set()

    def request(self, most: int) -> int:
        """Ask for the next level, or for the first `most` bytes of it. Returns the bytes asked for."""
        taken = []
        size = 0
        for step in self.steps:
            is_new = step.address not in self.seen and self.base + step.address < self.file.size()
            if is_new and size + step.size <= most:
                self.seen.add(step.address)
                taken.append(step)
                size += step.size
        self.steps = taken
        self.file.will_need_all((self.base + step.address, step.size) for step in taken)
        return size

    def advance(self) -> None:
        """Wait for the level that was asked for, and find the next in it."""
        following: list[Step] = []
        for step in self.steps:
            offset = self.base + step.address
            data = self.file.read(offset, min(step.size, self.file.size() - offset))
            try:
                following += step.follow(data)
            except (struct.error, IndexError):  # longer than guessed, or not what it was taken for
                continue
        self.steps = following


def crawl(crawlers: list[Crawler], budget: int) -> int:
    """Take all steps, a level of all files at a time, until `budget` bytes are spent. Returns the bytes spent."""
    spent = 0
    for _ in range(_DEEPEST):
        for crawler in crawlers:
            spent += crawler.request(budget - spent)
        for crawler in crawlers:
            crawler.advance()
    return spent


def from_the_top(file: CachedFile) -> Crawler:
    """A crawler that starts at a file's root group."""
    head = file.read(0, min(HEAD, file.size()))
    base = find_signature(head)
    if base is None or len(head) < base + 80:
        return Crawler(file, 0, [])
    version = head[base + 8]
    place_of_root = {0: 64, 1: 68}.get(version, 36)
    return Crawler(file, base, [object_at(_address(head, base + place_of_root))])


def object_at(address: int) -> Step:
    return Step(address, STRUCTURE, _object_header)


def children_of_node(data: bytes | memoryview) -> list[Extent]:
    """What an inner node of an index points to, if HDF5 has just read one. Addresses lack the user block."""
    signature = bytes(data[:4])
    try:
        if signature == b"TREE":
            return _children_of_tree_node(bytes(data))
        if signature in (b"EAIB", b"EASB"):
            return _children_of_array_block(bytes(data))
    except (struct.error, IndexError):
        pass
    return []


def _children_of_tree_node(node: bytes) -> list[Extent]:
    is_group = node[4] == 0
    level = node[5]
    if is_group:
        return [Extent(address, len(node)) for address in _tree_addresses(node, key_size=8)]
    if level == 0:
        return []  # its children are chunks
    # A node has room for 64 children between 65 keys.
    key_size = (len(node) - _NODE_HEADER - 64 * _ADDRESS) // 65
    return [Extent(address, len(node)) for address in _tree_addresses(node, key_size)]


def _children_of_array_block(block: bytes) -> list[Extent]:
    """The index of a dataset with one unlimited axis, in newer files. Its blocks end with addresses and a checksum."""
    end = len(block) - 4
    count = _ADDRESSES_AT_THE_TOP if block.startswith(b"EAIB") else (end - _ARRAY_BLOCK_HEADER) // _ADDRESS
    first = end - count * _ADDRESS
    return [Extent(_address(block, first + number * _ADDRESS), _LARGEST_ARRAY_BLOCK) for number in range(count)]


def _address(data: bytes, offset: int) -> int:
    return int(struct.unpack_from("<Q", data, offset)[0])


def _tree_addresses(node: bytes, key_size: int) -> list[int]:
    """Keys and addresses alternate, and a key comes first."""
    (count,) = struct.unpack_from("<H", node, 6)
    return [_address(node, _NODE_HEADER + key_size + number * (key_size + _ADDRESS)) for number in range(count)]


def _object_header(data: bytes) -> Iterator[Step]:
    if not data.startswith(b"OHDR"):  # version 1 has no signature, and a prefix of 16 bytes
        (size,) = struct.unpack_from("<I", data, 8)
        return _messages(data[16 : 16 + size], "<HH4x")
    flags = data[5]
    offset = 6
    if flags & 0x20:  # four times
        offset += 16
    if flags & 0x10:  # two limits on attributes
        offset += 4
    width = 1 << (flags & 3)
    size = int.from_bytes(data[offset : offset + width], "little")
    prefix = "<BH3x" if flags & 0x04 else "<BHx"  # with the order of creation, or without
    return _messages(data[offset + width : offset + width + size], prefix)


def _messages(data: bytes, prefix: str) -> Iterator[Step]:
    """`prefix` is the struct format of what precedes each message: its type, its size, and padding."""
    data = data.removeprefix(b"OCHK")
    prefix_size = struct.calcsize(prefix)
    offset = 0
    while offset + prefix_size <= len(data):
        kind, size = struct.unpack_from(prefix, data, offset)
        body = data[offset + prefix_size : offset + prefix_size + size]
        offset += prefix_size + size
        if len(body) < size:
            return
        if kind == _CONTINUATION:
            address, length = struct.unpack_from("<QQ", body)
            yield Step(address, length, functools.partial(_messages, prefix=prefix))
        elif kind == _SYMBOL_TABLE:
            yield Step(_address(body, 0), STRUCTURE, _group_node)
            yield Step(_address(body, _ADDRESS), 32, _names_heap)
        elif kind == _LINK:
            yield from _link(body)
        elif kind == _LAYOUT:
            yield from _layout(body)


def _link(message: bytes) -> Iterator[Step]:
    flags = message[1]
    if flags & 0x08:  # it has a type, so it is no hard link
        return
    offset = 2
    if flags & 0x04:  # the order of creation
        offset += 8
    if flags & 0x10:  # the character set
        offset += 1
    width = 1 << (flags & 3)
    name_length = int.from_bytes(message[offset : offset + width], "little")
    yield object_at(_address(message, offset + width + name_length))


def _layout(message: bytes) -> Iterator[Step]:
    version = message[0]
    is_chunked = message[1] == 2
    if is_chunked and version == 3:
        key_size = 8 + 8 * message[2]  # a chunk's size and mask, and its coordinates
        node_size = _NODE_HEADER + 65 * key_size + 64 * _ADDRESS
        yield Step(_address(message, 3), node_size, _chunk_node)
    elif is_chunked:  # the address of the index comes last
        yield Step(_address(message, len(message) - _ADDRESS), STRUCTURE, _nothing)


def _chunk_node(node: bytes) -> list[Step]:
    children = _children_of_tree_node(node)
    if len(children) > WIDEST:
        return []
    return [Step(child.offset, child.size, _nothing) for child in children]


def _group_node(node: bytes) -> list[Step]:
    level = node[5]
    children = _tree_addresses(node, key_size=8)
    if level > 0 or len(children) > WIDEST:
        return []
    return [Step(address, 328, _symbols) for address in children]  # room for 8 entries


def _symbols(node: bytes) -> list[Step]:
    """After 8 bytes come entries of 40, each with the place of a name and then the address of an object."""
    (count,) = struct.unpack_from("<H", node, 6)
    return [object_at(_address(node, 16 + 40 * number)) for number in range(count)]


def _names_heap(heap: bytes) -> list[Step]:
    size, _, address = struct.unpack_from("<QQQ", heap, 8)
    return [Step(address, min(size, STRUCTURE), _nothing)]


def _nothing(data: bytes) -> list[Step]:
    return []
