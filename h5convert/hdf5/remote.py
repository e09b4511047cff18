"""Lets HDF5 read a source that lies in a bucket or on a web server."""

import contextlib
import errno
import functools
import os
from collections.abc import Mapping

from h5py import h5g, h5l

from h5convert.common.words import decode, natural
from h5convert.errors import Failed
from h5convert.hdf5 import hints
from h5convert.storage.base import Stamp
from h5convert.storage.ranges import CachedFile, RangeCache

METADATA_CACHE = 32 << 20  # for each process, so that a file which is scanned again costs no requests
SMALLEST_FETCH = 8 << 10  # on a miss, since HDF5 reads a header in several small steps
LARGEST_FETCH = 2 << 20  # what that grows to while the misses follow one another closely
MOST_SIBLINGS = 256  # objects whose metadata is fetched together
_CLOSE = 16 << 10  # a miss this near behind the last fetch goes on from it
_FIRST_SIBLINGS = 128  # until it is known how much metadata each has
_MOST_REMEMBERED = 1 << 17  # addresses that have been crawled
# A crawl counts the bytes that it needs. Rounding to pages and joining them makes that several times as many.
_CACHE_PER_CRAWLED_BYTE = 6


@functools.cache
def _metadata_cache(process: int, capacity: int) -> RangeCache:
    """One for each process, since a request that is under way does not survive a fork."""
    return RangeCache(capacity)


def metadata_cache() -> RangeCache:
    return _metadata_cache(os.getpid(), METADATA_CACHE)


def will_scan(stamps: Mapping[str, Stamp]) -> None:
    """Fetch the metadata of many objects side by side, before they are scanned one by one."""
    cache = metadata_cache()
    with contextlib.suppress(OSError, EOFError):  # the scan will meet it again, and say which file it concerns
        files = [cache.open(location, stamp) for location, stamp in stamps.items()]
        for file in files:
            file.will_need(0, hints.HEAD)
        hints.crawl([hints.from_the_top(file) for file in files], cache.capacity // _CACHE_PER_CRAWLED_BYTE)


def failure(location: str, error: OSError | EOFError) -> Failed:
    """A request that fails stops the run. It says nothing about the file, and must not pass for damage."""
    if isinstance(error, EOFError) or error.errno == errno.ESTALE:
        return Failed(f"{location}: it changed while it was being read. Run the command again once it is at rest.")
    cause = str(error.strerror or error).rstrip(".")
    return Failed(f"{location}: {cause}. Run the command again: it resumes where it stopped.")


class RemoteFile:
    """The file object through which HDF5 reads an object. Those reads hold h5py's lock, so few should have to wait."""

    def __init__(self, location: str, file: CachedFile) -> None:
        self._location = location
        self._file = file
        self._position = 0
        self._is_open = False
        self._base = 0
        self._last_fetch = range(0)
        self._crawled: set[int] = set()
        self._siblings: dict[int, list[int]] = {}  # of the groups that are being walked: their members' addresses
        self._batch = min(_FIRST_SIBLINGS, MOST_SIBLINGS)

    def opened(self, user_block: int) -> None:
        """To be called once HDF5 has opened it."""
        self._is_open = True
        self._base = user_block

    # What h5py's driver calls

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_END:
            self._position = offset
        elif self._is_open:
            # HDF5 asks for the end only when it opens a file. For any other file that this one names, it would open
            # this one again, and give its values in silence. An empty file makes that attempt fail.
            self._position = 0
        else:
            self._position = self._file.size()
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: memoryview) -> int:
        """Fills all of the buffer or raises, because h5py takes a short read for zeros."""
        target = memoryview(buffer).cast("B")
        size = max(0, min(target.nbytes, self._file.size() - self._position))
        target[size:] = bytes(target.nbytes - size)  # HDF5 guesses at sizes, and its own driver pads like this
        if size:
            try:
                self._read(self._position, target[:size])
            except (OSError, EOFError) as error:
                raise failure(self._location, error) from None
        self._position += target.nbytes
        return target.nbytes

    def _read(self, offset: int, target: memoryview) -> None:
        if target.nbytes <= LARGEST_FETCH and not self._file.holds(offset, target.nbytes):
            self._fetch_from(offset, target.nbytes)
        self._file.read_into(offset, target)
        children = hints.children_of_node(target)
        if children:
            self._file.will_need_all((self._base + address, size) for address, size in children)

    def _fetch_from(self, offset: int, size: int) -> None:
        last = self._last_fetch
        goes_on = last.start <= offset <= last.stop + _CLOSE
        ahead = min(2 * len(last), LARGEST_FETCH) if goes_on else SMALLEST_FETCH
        self._last_fetch = range(offset, offset + max(size, ahead))
        self._file.will_need(offset, len(self._last_fetch))

    # Walking a group

    def will_open(self, group: h5g.GroupID, address: int) -> None:
        """Fetch the metadata of an object. From the second in a group on, fetch that of its next siblings too."""
        if address in self._crawled:
            return
        budget = self._file.cache.capacity // _CACHE_PER_CRAWLED_BYTE
        addresses = self._with_siblings(group, address)
        crawler = hints.Crawler(self._file, self._base, [hints.object_at(each) for each in addresses])
        try:
            spent = hints.crawl([crawler], budget)
        except (OSError, EOFError) as error:
            raise failure(self._location, error) from None
        if len(addresses) > 1:
            fitting = len(addresses) * budget // max(1, 2 * spent)  # these would spend half of the budget
            self._batch = max(2, min(4 * self._batch, fitting, MOST_SIBLINGS))
        if len(self._crawled) > _MOST_REMEMBERED:
            self._crawled.clear()
        self._crawled |= crawler.seen

    def _with_siblings(self, group: h5g.GroupID, address: int) -> list[int]:
        key = hash(group)
        if key not in self._siblings:  # it may be the only member that is wanted, so the group is not listed yet
            self._siblings[key] = []
            return [address]
        if not self._siblings[key]:
            self._siblings[key] = _member_addresses(group)
        siblings = self._siblings[key]
        place = siblings.index(address)
        return siblings[place : place + self._batch]


def _member_addresses(group: h5g.GroupID) -> list[int]:
    """In natural order of their names, which is the order of every walk."""
    addresses: dict[str, int] = {}

    def note(name: bytes, link: h5l.LinkInfo) -> None:
        if link.type == h5l.TYPE_HARD:
            addresses[decode(name)] = link.u

    group.links.iterate(note, info=True)
    return [addresses[name] for name in sorted(addresses, key=natural)]
