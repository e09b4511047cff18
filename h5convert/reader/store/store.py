"""An opened output: its manifest, and a reader for each column."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import NamedTuple

import numpy as np

from h5convert import storage as storages
from h5convert.common.memory import Buffers, Indices
from h5convert.common.words import parse_size
from h5convert.errors import Damaged, InvalidArgument
from h5convert.format import manifest as manifests
from h5convert.format.arrays import open_array
from h5convert.format.base import ShardFile
from h5convert.format.links import chunks_table, pieces_table
from h5convert.format.manifest import Column, Manifest
from h5convert.format.names import MANIFEST
from h5convert.format.read.cached_files import CachedFiles
from h5convert.format.read.columns import ColumnReader
from h5convert.format.read.files import Files
from h5convert.format.read.linked import Linked
from h5convert.format.read.sources import CachedSourceFiles, SourceFiles, Sources
from h5convert.limits import LIMITS
from h5convert.reader.store.streaming import Prefetcher, fits, plan_cuts, source_cuts, stored_bytes
from h5convert.storage.base import Stamp, Storage
from h5convert.storage.cache.folder import open_cache
from h5convert.storage.cache.locks import has_locks

SOURCES_CHECKED_AT_ONCE = {False: 20_000, True: 256}  # the same for linked sources, by whether each takes a request
_SHARE_AHEAD = 8  # of the cache. The rest is for the runs in use, and for the runs that those samples lie in
_SPARE_BUFFERS = 4  # batches' worth of memory that is kept for reuse


class Guard:
    """Raises once the output at a location is no longer the one that was opened."""

    def __init__(self, location: str, storage: Storage, content_id: str | None) -> None:
        self.content_id = content_id
        self._location = location
        self._storage = storage
        self._seen: Stamp | None = None

    def load(self) -> Manifest:
        stamp = self._stamp()
        manifest = manifests.load(self._location, self._storage)
        if self.content_id not in (None, manifest.id):
            raise Damaged(f"{self._location}: the output was updated after it was opened. Open it again.")
        self.content_id = manifest.id
        self._seen = stamp
        return manifest

    def _stamp(self) -> Stamp | None:
        return self._storage.stamp(f"{self._location}/{MANIFEST}")

    def __call__(self) -> None:
        if self._seen is None or self._stamp() != self._seen:
            self.load()


class _CacheChoice(NamedTuple):
    folder: str | None  # None for the defaults
    size: int | None


class _SourcesChoice(NamedTuple):
    """How to reach the sources of a linked output."""

    folder: str | None
    options: storages.StorageOptions | None


class _State(NamedTuple):
    """What a worker needs to open the same output in the same way."""

    path: str
    storage: Storage
    cache: _CacheChoice | None
    sources: _SourcesChoice
    content_id: str | None = None
    decoded_bytes: int = 0
    wanted: frozenset[str] | None = None  # the folders of the columns that will be read, if that is known


class Store:
    """An output in a folder or a bucket. Nothing is read until it is needed.

    A bucket is read through a cache, and a folder is if `cache` names one. With `cache=False` nothing is.
    It pickles with the id of its content, so that a worker notices an update.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        cache: str | os.PathLike[str] | bool | None = None,
        cache_size: int | str | None = None,
        storage_options: storages.StorageOptions | None = None,
        sources: str | os.PathLike[str] | None = None,
    ) -> None:
        location = storages.location_of(path)
        storage = storages.of(location, storage_options)
        choice = _SourcesChoice(None if sources is None else storages.location_of(sources), storage_options)
        self.__setstate__(_State(location, storage, _choose_cache(storage.is_local, cache, cache_size), choice))
        self._cache_given = (cache, cache_size)

    def __getstate__(self) -> _State:
        choice = self._cache_choice
        if choice and isinstance(self._files, CachedFiles):
            choice = choice._replace(size=self._files.cache.size)  # so that a worker cuts the same blocks
        return _State(
            self.path,
            self.storage,
            choice,
            self._sources_choice,
            self._guard.content_id,
            self._decoded_bytes,
            self._wanted,
        )

    def __setstate__(self, state: _State) -> None:
        self.path = state.path
        self.storage = state.storage
        self._cache_choice = state.cache
        self._cache_given = state.cache or (False, None)
        self._sources_choice = state.sources
        self._decoded_bytes = state.decoded_bytes
        self._wanted = state.wanted
        self.buffers = Buffers(_SPARE_BUFFERS)
        self._guard = Guard(self.path, self.storage, state.content_id)
        self._manifest: Manifest | None = None
        self._files: Files | None = None
        self._readers: dict[tuple[str, bool], ColumnReader] = {}  # by folder, and whether it gives images as files
        self._prefetchers: dict[str, Prefetcher] = {}

    @property
    def manifest(self) -> Manifest:
        if self._manifest is None:  # not before, so that in a worker the error reaches the training loop
            self._manifest = self._guard.load()
        return self._manifest

    @property
    def streams(self) -> bool:
        """Whether it reads through the cache."""
        return self._cache_choice is not None

    @property
    def cache_size(self) -> int | None:
        """In bytes. None unless it streams."""
        files = self.files
        return files.cache.size if isinstance(files, CachedFiles) else None

    @property
    def lookahead(self) -> int:
        """How many bytes of samples the readers of a machine should prefetch, together."""
        return min(LIMITS.prefetched_bytes, (self.cache_size or 0) // _SHARE_AHEAD)

    @property
    def wanted_bytes(self) -> int:
        """Of the shards that will be read."""
        return stored_bytes(self.manifest, self._wanted) + self._linked_bytes

    @property
    def outgrows_cache(self) -> bool:
        size = self.cache_size
        return size is not None and not fits(self.manifest, self._wanted, size - self._linked_bytes)

    @property
    def files(self) -> Files:
        if self._files is None:
            files = self._new_files()
            if self._files is None:  # another thread may have been quicker
                self._files = files
                self.keep_decoded(0)
        return self._files

    def _new_files(self) -> Files:
        if self._cache_choice is None:
            return Files(self._guard, self.storage, self.path)
        manifest = self.manifest
        cache = open_cache(*self._cache_choice)
        plan = plan_cuts(manifest, self._wanted, cache.size)
        cuts = {self._locate(name): each for name, each in plan.items()}
        return CachedFiles(self._guard, self.storage, self.path, cache, cuts)

    @cached_property
    def sources(self) -> Sources:
        """Of a linked output."""
        assert self.manifest.links
        return Sources(self.path, self.manifest.links, *self._sources_choice)

    def one_read(self) -> AbstractContextManager[None]:
        """Around the reads of several fields for one batch."""
        return self.sources.one_read() if self.manifest.links else nullcontext()

    @property
    def _linked_bytes(self) -> int:
        """About how much of the sources will be read."""
        wanted = (each for each in self.manifest.fields.values() if self._wanted is None or each.folder in self._wanted)
        nbytes = sum(column.link.nbytes for column in wanted if column.link)
        return min(nbytes, sum(file.size for file in self.sources.files)) if nbytes else 0

    @cached_property
    def _source_files(self) -> SourceFiles:
        own = self.files
        files: SourceFiles
        if isinstance(own, CachedFiles):
            cuts = source_cuts(self.manifest, self.sources.files, not self.outgrows_cache, own.cache.size)
            files = CachedSourceFiles(self._guard, self.storage, self.path, own.cache, cuts)
        else:
            files = SourceFiles()
            files.mappable = not self.sources.is_remote
        files.sources = self.sources
        return files

    def keep_decoded(self, nbytes: int) -> None:
        """Make room for this much of decompressed chunks."""
        self._decoded_bytes = max(self._decoded_bytes, nbytes)
        if self._files:
            self._files.decoded.limit = max(self._files.decoded.limit, self._decoded_bytes)

    def check(self, columns: list[Column]) -> None:
        """Say which columns will be read. If they cannot be, this fails now rather than in the middle of an epoch."""
        self._wanted = frozenset(column.folder for column in columns)
        if any(column.link for column in columns):
            if self.sources.is_remote:
                self._cache_choice = _choose_cache(False, *self._cache_given)
            if len(self.sources.files) <= SOURCES_CHECKED_AT_ONCE[self.sources.is_remote]:
                self.sources.check(self.sources.files)
        files = self.files
        listed = columns if self.storage.is_local else self.manifest.columns()  # a bucket lists the whole output
        if sum(len(column.shards) for column in listed) <= LIMITS.checked_files:
            files.check([shard for column in columns for shard in self._shards(column)])

    def reader(self, column: Column) -> ColumnReader:
        key = (column.folder, column.encoding.image is None)
        reader = self._readers.get(key)
        return reader or self._readers.setdefault(
            key, ColumnReader.of(column, self.path, self.files, self._linked(column))
        )

    def _linked(self, column: Column) -> Linked | None:
        if column.link is None:
            return None
        pieces, chunks = (self.manifest.tables.get(name(column.folder)) for name in (pieces_table, chunks_table))
        assert pieces
        reader = self.reader(pieces)
        reader.verify()
        chunk_table = open_array(chunks.encoding.parts["values"], self._shards(chunks), self.files) if chunks else None
        return Linked(column.link, np.asarray(reader.read(0, pieces.rows)), chunk_table, self._source_files)

    def prefetch(self, column: Column, rows: Indices) -> None:
        """Have these rows fetched into the cache, if it streams. This returns at once."""
        files = self._source_files if column.link else self.files
        if not isinstance(files, CachedFiles) or not len(rows):
            return
        if column.folder not in self._prefetchers:
            shards = self.sources.files if column.link else self._shards(column)
            prefetcher = Prefetcher(column, self.reader(column), files, shards, self.manifest)
            self._prefetchers[column.folder] = prefetcher
        self._prefetchers[column.folder].prefetch(np.array(rows, np.int64))

    def _shards(self, column: Column) -> list[ShardFile]:
        return [file for number in range(len(column.shards)) for file in column.shard_files(self.path, number).values()]

    def _locate(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}"


def _choose_cache(
    is_local: bool, cache: str | os.PathLike[str] | bool | None, cache_size: int | str | None
) -> _CacheChoice | None:
    size = None if cache_size is None else parse_size(cache_size, "cache_size")
    if cache is False or (cache is None and (is_local or not has_locks())):
        return None
    if not has_locks():
        raise InvalidArgument("This system has no flock, which the cache needs. Leave out `cache`.")
    if cache is None or cache is True:
        return _CacheChoice(None, size)
    folder = storages.location_of(cache)
    if storages.is_url(folder):
        raise InvalidArgument(f"cache={folder!r}: the cache must be a folder on a local disk.")
    return _CacheChoice(folder, size)
