"""The tuning values of the whole package: sizes of blocks, batches and caches, and timeouts.

They decide speed and memory. A value that also decides a result says so. Tests run with tiny ones, so that little data
crosses every boundary that real data does.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

KIB = 1 << 10
MIB = 1 << 20


@dataclass(repr=False, eq=False)
class Limits:
    """One set of tuning values. The code reads the set that is in force from `LIMITS`."""

    # How much is worked on at a time
    block_bytes: int = 4 * MIB  # of values in one step of a pass over a large array
    block_rows: int = 1 << 16  # of numbers in one step of such a pass
    hot_bytes: int = MIB  # that stay in the CPU's cache between two steps, such as reading and hashing
    objects_at_once: int = 4096  # chunks, names or episodes, where each takes a Python object or a few KiB
    small_batch: int = 16  # chunks or files that go to a thread or a worker together

    # Scanning the sources
    files_per_scan: int = 128  # that one worker scans in one call
    roots_per_scan: int = 2000  # a file with more is shared among the workers
    arrays_per_reader: int = 256  # that a worker measures in one call. They mostly lie in one file
    head_bytes: int = 4096  # at the start of two arrays, which tell most that differ apart
    tried_units: int = 256  # a reading of more groups or files is tried on a sample of them
    close_margin: float = 0.49  # points. If two readings differ by less, `convert` refuses; see docs/benchmarks.md
    long_listing: int = 1000  # names in a group, from which on its sorted listing is cached
    open_groups: int = 8  # of one file
    idle_files: int = 4  # targets of external links that stay open while unused
    scanned_chunks: int = 16  # the scan lists up to this many, so that no task has to open the file with HDF5
    scanned_remote_chunks: int = 512  # the same in a bucket, where a longer index is scattered over the file

    # Reading the sources
    listed_chunks: int = 1 << 22  # of one dataset. A longer index would not fit a job's memory
    largest_block: int = 16 << 30  # bytes that a job reads at once, whatever its memory
    source_chunk_cache: int = 16 * MIB  # bytes of decoded chunks that a task with one column keeps
    whole_picked_bytes: int = 16 * MIB  # a reordered array up to this size is put together once, and kept
    whole_row_bytes: int = 64 * MIB  # a larger row of a tiled field is read in slabs
    unmeasured_elements: int = 32  # variable-length values that are read at once while their sizes are unknown
    backward_lines: int = 256  # of a sparse matrix that are read at once, where a crop reverses them
    small_chunk_bytes: int = 1024  # chunks up to this size are joined, and put in place by one copy
    many_small_chunks: int = 64  # from this many on, that pays

    # Transforming and shuffling. A range is the samples of one task
    first_range_samples: int = 16  # few, so that little data with a slow transform still keeps all jobs busy
    range_samples: int = 1 << 14
    range_bytes: int = 16 * MIB
    shuffled_ranges: int = 32  # few and large, since each part of a shuffled output reads from all of them
    shuffled_range_bytes: int = 512 * MIB
    buffered_share: float = 0.75  # of a job's memory, for the rows that it reorders

    # Statistics
    summed_values: int = 1 << 16  # in one step. This decides the last bits of the statistics that an output stores
    exactly_summed_values: int = 1 << 29  # 16-bit integers whose squares add up within int64
    quantile_bins: int = 1 << 21  # in one pass
    searched_voxels: int = 1 << 21  # that `Foreground` reads at a time
    kept_voxels: int = 1 << 22  # that it keeps of all samples together. Saved loader states rely on this

    # Reading shards
    descriptors: int = 256  # open files, for each part of the program that keeps some
    maps: int = 24_000  # in a process. Each takes up to two of the 65,530 mappings that Linux allows
    map_check_seconds: float = 4e-3  # between two checks of a mapped file. A check takes about 15 microseconds
    checked_files: int = 2000  # up to this many shards are checked on opening, and more when they are first read
    always_checked_sources: int = 16  # a batch from up to this many linked sources checks each of them first
    verified_bytes: int = 16 * MIB  # offsets up to this size are compared with their checksums before use
    odd_length_factor: int = 16  # a value this many times as long as the mean is believed only with a checksum
    decoded_bytes: int = 4 * MIB  # of chunks that stay decoded, so that rows read one by one share the work
    gap_bytes: int = 8 * KIB  # between two reads, which are cheaper to read along than to skip
    warmed_bytes: int = 32 * MIB  # of samples that are requested from a cold disk, beyond the batches in the making
    warm_batches: int = 8  # between two looks at whether the page cache still holds the data
    recycled_bytes: int = 128 * KIB  # malloc recycles smaller buffers by itself
    row_group_bits: int = 6  # a view stores its rows as distances from one base for each 2**bits of them

    # Orders and loaders
    permutation_table_bits: int = 30  # up to here a permutation uses lookup tables, of at most 1.5 MiB
    computed_indices: int = 1 << 16  # of an order at a time
    sorted_samples: int = 1 << 20  # that `Bucketed` sorts together. Saved loader states rely on this
    job_bytes: int = 16 * MIB  # small batches are gathered several at a time, up to this size
    job_samples: int = 1 << 16
    job_batches: int = 64
    jobs_per_thread: int = 2  # one in hand and one waiting, so that no thread idles while the loop wakes up
    jobs_per_worker: int = 3  # one in hand and two waiting, so that a slower worker holds up no other
    lent_buffers: int = 2  # of each worker, that batches may keep. Beyond that the loop gets copies
    shared_array_bytes: int = 64 * KIB  # smaller arrays are copied, so that keeping the labels holds no shared buffer
    stacked_early_bytes: int = 4 * KIB  # larger arrays are copied into the batch as soon as a transform returns them

    # Buckets
    requests_at_once: int = 32
    request_bytes: int = 4 * MIB  # one connection is slower than the network, so longer ranges are cut
    download_bytes: int = 8 * MIB  # of one request, when an object is fetched whole
    quick_retries: int = 3  # by obstore itself, of one part of an upload or of the rest of a reply
    deleted_at_once: int = 1000  # S3's limit for one request
    remote_page_bytes: int = 16 * KIB  # to which each range of a remote source is rounded
    remote_window_bytes: int = 16 * MIB  # of a remote source that are fetched ahead of a reader
    remote_head_bytes: int = 64 * KIB  # at the start of a remote source, which often hold all of its metadata
    spool_bytes: int = 2 << 30  # the default of `--spool`
    small_object_bytes: int = 256 * KIB  # a remote source up to this size is fetched whole

    # The cache
    cache_block_bytes: int = 4 * MIB  # of data that fits the cache: few requests, and few files
    smallest_cache_block_bytes: int = 16 * KIB
    one_block_bytes: int = 8 * MIB  # a shard up to this size is one block, and is checked whole before it is read
    prefetched_bytes: int = 256 * MIB  # of samples, which keep a fast link busy for a good part of a second
    prefetched_samples: int = 1 << 20
    waiting_downloads: int = 8192  # further hints to prefetch are dropped
    eviction_candidates: int = 200_000  # that are remembered from one scan of the cache's folder

    # Seconds
    patience: float = 240.0  # for which a failing request is tried again
    first_contact: float = 5.0  # the same for a server that has never answered, whose address is probably wrong
    first_pause: float = 0.2  # before a request is tried again. Later pauses are longer
    stall: float = 12.0  # of silence, after which a request counts as failed
    lease_lifetime: float = 30.0  # without a renewal, after which another writer may take an output in a bucket over
    lease_renewal: float = 5.0  # between renewals. Several may fail before the lease ends
    progress_report: float = 0.25  # between two reports of a worker
    progress_bar: float = 0.3  # before a step shows its bar. A quicker step does not even load tqdm
    progress_line: float = 10.0  # between two lines of progress, where there is no terminal


LIMITS = Limits()


@contextlib.contextmanager
def limited(limits: Limits) -> Iterator[None]:
    """Put other limits in force for a while, in this process and in the workers that it forks meanwhile."""
    before = replace(LIMITS)
    vars(LIMITS).update(vars(limits))
    try:
        yield
    finally:
        vars(LIMITS).update(vars(before))
