"""An opened output: its manifest, and a reader for each of its columns."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from h5convert import storage as storages
from h5convert.common.memory import Buffers, Indices
from h5convert.common.words import parse_size
from h5convert.errors import Damaged, InvalidArgument
from h5convert.format import manifest as manifests
from h5convert.format.files import Opener
from h5convert.format.kinds.base import ColumnFiles, Kind, LinkTables
from h5convert.format.links import chunks_table, pieces_table
from h5convert.format.manifest import Column, Manifest
from h5convert.format.names import MANIFEST
from h5convert.format.origins import LinkedSources, OutputShards
from h5convert.format.pieces import kernel
from h5convert.format.shards import ShardFile
from h5convert.limits import LIMITS
from h5convert.reader.streaming import Prefetcher, fits, shard_grids, source_grids, stored_bytes
from h5convert.storage.base import Stamp, Storage
from h5convert.storage.cache import has_locks, open_cache

_CHECKED_SOURCES = 20_000  # up to this many linked sources are checked on opening, and more when they are first read
_CHECKED_REMOTE_SOURCES = 256
_SHARE_AHEAD = 8  # of the cache is for prefetching. The rest holds the runs that are in use
_SPARE_BUFFERS = 4  # batches' worth of memory that is kept for reuse


class ManifestGuard:
    """Loads an output's manifest. Called later, it raises if the output is no longer the one that was loaded."""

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
        self.content_id, self._seen = manifest.id, stamp
        return manifest

    def _stamp(self) -> Stamp | None:
        return self._storage.stamp(f"{self._location}/{MANIFEST}")

    def __call__(self) -> None:
        if self._seen is None or self._stamp() != self._seen:
            self.load()


@dataclass
class _StoreSettings:
    """All that a worker needs to open the same output in the same way."""

    path: str
    storage: Storage
    storage_options: storages.StorageOptions | None
    moved_sources: str | None
    cache: str | bool | None  # a folder, or whether to use the default one. None: only for a bucket
    cache_size: int | None
    content_id: str | None = None
    decoded_bytes: int = 0
    wanted: frozenset[str] | None = None  # the folders of the columns that will be read, if that is known


class Store:
    """An output in a folder or a bucket. Nothing is read until it is needed.

    It pickles as its location and the id of its content, so that a worker notices if the output has been updated.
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
        moved = None if sources is None else storages.location_of(sources)
        size = None if cache_size is None else parse_size(cache_size, "cache_size")
        if cache not in (None, False) and not has_locks():
            raise InvalidArgument("This system has no flock, which the cache needs. Leave out `cache`.")
        folder = cache if isinstance(cache, bool | None) else storages.local_folder(cache, "cache")
        storage = storages.of(location, storage_options)
        self.__setstate__(_StoreSettings(location, storage, storage_options, moved, folder, size))
        self._cache_if_needed(storage)

    def __getstate__(self) -> _StoreSettings:
        settings = replace(self._settings, content_id=self._guard.content_id)
        if self._opener and self._opener.cache:
            settings.cache_size = self._opener.cache.size  # so that a worker cuts the same blocks
        return settings

    def __setstate__(self, settings: _StoreSettings) -> None:
        self.path = settings.path
        self.storage = settings.storage
        self.buffers = Buffers(_SPARE_BUFFERS)
        self._settings = settings
        self._guard = ManifestGuard(self.path, self.storage, settings.content_id)
        self._shards = OutputShards(self.path, self.storage, self._guard)
        self._opener: Opener | None = None
        self._readers: dict[tuple[str, str], Kind] = {}  # by folder and element, which differs for undecoded images
        self._prefetchers: dict[str, Prefetcher] = {}

    def _cache_if_needed(self, storage: Storage) -> None:
        if self._settings.cache is None and not storage.can_map and has_locks():
            self._settings.cache = True

    @cached_property
    def manifest(self) -> Manifest:
        """The output's manifest. A worker loads it on first use, so that an error reaches the training loop."""
        return self._guard.load()

    @cached_property
    def sources(self) -> LinkedSources:
        """The HDF5 files of a linked output."""
        assert self.manifest.links
        return LinkedSources(
            self.path, self.manifest.links, self._settings.moved_sources, self._settings.storage_options
        )

    def check(self, columns: Sequence[Column]) -> None:
        """Say which columns will be read. If they cannot be, this fails now rather than in the middle of an epoch."""
        self._settings.wanted = frozenset(column.folder for column in columns)
        if any(column.link for column in columns):
            sources = self.sources
            self._cache_if_needed(sources.storage)
            if len(sources.files) <= (_CHECKED_SOURCES if sources.storage.can_map else _CHECKED_REMOTE_SOURCES):
                sources.check(sources.files)
        self._get_opener()  # a cache that cannot be used is refused now too
        listed = columns if self.storage.can_map else self.manifest.columns()  # a bucket lists the whole output
        if sum(len(column.shards) for column in listed) <= LIMITS.checked_files:
            self._shards.check([file for column in columns for file in self._files_of(column)])

    def load_kernel_for(self, columns: Iterable[Column]) -> None:
        """Load the kernel now if these columns need it. Forked workers then inherit it, and do not each load it."""
        if any(column.kind.uses_kernel or chunks_table(column.folder) in self.manifest.tables for column in columns):
            kernel()

    def _files_of(self, column: Column) -> list[ShardFile]:
        return [file for number in range(len(column.shards)) for file in column.shard_files(self.path, number).values()]

    # Reading

    def reader(self, column: Column) -> Kind:
        """Return a column's kind, ready to read its rows."""
        key = (column.folder, column.encoding.element)
        if key not in self._readers:
            shards = [column.shard_files(self.path, number) for number in range(len(column.shards))]
            rows = [shard["rows"] for shard in column.shards]
            files = ColumnFiles(rows, shards, self._get_opener(), self._link_tables(column))
            self._readers.setdefault(key, column.kind.open(files))
        return self._readers[key]

    def _link_tables(self, column: Column) -> LinkTables | None:
        if column.link is None:
            return None
        pieces = self.manifest.tables[pieces_table(column.folder)]
        self.reader(pieces).verify()
        table = np.asarray(self.reader(pieces).read(0, pieces.rows))
        chunks = self.manifest.tables.get(chunks_table(column.folder))
        chunk_table = self.reader(chunks).arrays["values"] if chunks else None
        return LinkTables(column.link, table, chunk_table, self.sources, self._source_opener)

    def _get_opener(self) -> Opener:
        if self._opener is None:
            opener = Opener(self._shards)
            if folder := self._settings.cache:
                cache = open_cache(None if folder is True else folder, self._settings.cache_size)
                grids = shard_grids(self.manifest, self._settings.wanted, cache.size)
                opener = Opener(
                    self._shards, cache, {f"{self.path.rstrip('/')}/{name}": grid for name, grid in grids.items()}
                )
            self._opener = self._opener or opener  # another thread may have been quicker
            self.keep_decoded(0)
        return self._opener

    @cached_property
    def _source_opener(self) -> Opener:
        cache = self._get_opener().cache
        grids = source_grids(self.manifest, self.sources.files, not self.outgrows_cache, cache.size) if cache else {}
        opener = Opener(self.sources, cache, grids)
        opener.decoded = self._get_opener().decoded
        return opener

    def keep_decoded(self, nbytes: int) -> None:
        """Keep at least this much of the latest chunks decoded."""
        self._settings.decoded_bytes = max(self._settings.decoded_bytes, nbytes)
        if self._opener:
            self._opener.decoded.limit = max(self._opener.decoded.limit, self._settings.decoded_bytes)

    # Fetching ahead

    @property
    def streams(self) -> bool:
        """Whether it reads through the cache."""
        return bool(self._settings.cache)

    @property
    def cache_size(self) -> int:
        """The size limit of the download cache in bytes, or 0 if the output is read without a cache."""
        cache = self._get_opener().cache
        return cache.size if cache else 0

    @property
    def lookahead(self) -> int:
        """How many bytes of samples all readers of a machine should prefetch together."""
        return min(LIMITS.prefetched_bytes, self.cache_size // _SHARE_AHEAD)

    @property
    def wanted_bytes(self) -> int:
        """The size of the shards and linked sources that will be read."""
        return stored_bytes(self.manifest, self._settings.wanted) + self._linked_bytes

    @property
    def outgrows_cache(self) -> bool:
        return self.streams and not fits(self.manifest, self._settings.wanted, self.cache_size - self._linked_bytes)

    @property
    def _linked_bytes(self) -> int:
        wanted = self._settings.wanted
        columns = (column for column in self.manifest.fields.values() if wanted is None or column.folder in wanted)
        nbytes = sum(column.link.nbytes for column in columns if column.link)
        return min(nbytes, sum(file.size for file in self.sources.files)) if nbytes else 0

    def prefetch(self, column: Column, rows: Indices) -> None:
        """Have these rows downloaded into the cache, or read into the page cache. This waits for neither."""
        if len(rows) and self.streams:
            self._prefetcher(column).prefetch(np.array(rows, np.int64))
        elif len(rows) and (self.sources.storage if column.link else self.storage).can_map:
            with contextlib.suppress(Damaged):  # the batch that needs these rows will raise it
                self.reader(column).prefetch(rows)

    def _prefetcher(self, column: Column) -> Prefetcher:
        if column.folder not in self._prefetchers:
            opener = self._source_opener if column.link else self._get_opener()
            files = self.sources.files if column.link else self._files_of(column)
            self._prefetchers[column.folder] = Prefetcher(column, self.reader(column), opener, files, self.manifest)
        return self._prefetchers[column.folder]
