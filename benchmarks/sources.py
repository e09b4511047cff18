"""Sources with millions of chunks, and sources in a bucket.

The bucket is MinIO on loopback. Each conversion from it is set against downloading its objects, 32 ranges of 8 MiB at
a time, and then converting the copy. Both are whole processes, and write to tmpfs. For the rows with a delay, both go
through a proxy that holds each request back for 30 ms.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import h5py
import numpy as np

from benchmarks import workloads
from benchmarks.measure import Row, Setup, agree, converting, faster, in_turns, peak_memory, remove, run
from h5convert import ShardDataset
from tests import buckets

MEMORY = 128  # MiB
TINY_CHUNKS = 2_000_000
DELAY = 0.03

DOWNLOAD = """
import os, sys, obstore, obstore.store
from concurrent.futures import ThreadPoolExecutor

PART = 8 << 20
store = obstore.store.from_url(sys.argv[1], client_options={"allow_http": True})

def fetch(name, start, stop):
    file = os.open(f"{sys.argv[2]}/{name}", os.O_WRONLY | os.O_CREAT)
    os.pwrite(file, obstore.get_range(store, name, start=start, end=stop), start)
    os.close(file)

os.mkdir(sys.argv[2])
with ThreadPoolExecutor(32) as pool:
    parts = [
        pool.submit(fetch, each["path"], start, min(start + PART, each["size"]))
        for each in obstore.list(store).collect()
        for start in range(0, each["size"], PART)
    ]
    for part in parts:
        part.result()
"""


def _pairs(count: int) -> np.ndarray:
    return np.arange(2 * count, dtype=np.float32).reshape(count, 2)


@workloads.cached
def tiny_chunks(folder: Path, rng: np.random.Generator, count: int, gzip: int) -> None:
    values = _pairs(count)
    with h5py.File(folder / "0.h5", "w") as file:
        x = file.create_dataset("x", values.shape, values.dtype, chunks=(1, 2), compression="gzip" if gzip else None)
        for start in range(0, count, 5000):  # HDF5 takes some KiB for each chunk of one write
            x[start : start + 5000] = values[start : start + 5000]


def many_chunks(setup: Setup) -> Iterator[Row]:
    for gzip, name in enumerate(["plain", "gzip"]):
        with setup.output("ours") as out:
            source = tiny_chunks(setup.data, TINY_CHUNKS, gzip)
            seconds, peak = peak_memory(converting(source, out, "--memory", f"{MEMORY}MiB"))
            agree(ShardDataset(out).column("x"), _pairs(TINY_CHUNKS), "the source")
        what = f"{TINY_CHUNKS:,} {name} chunks of (1, 2)"
        yield Row(f"{what}: peak memory with --memory {MEMORY}MiB", peak, " MiB", most=MEMORY + 200)
        yield Row(f"{what}: time", seconds, " s")


@contextlib.contextmanager
def _servers(setup: Setup) -> Iterator[tuple[buckets.Server, buckets.Proxy]]:
    with setup.output("minio") as folder:
        server = buckets.Server(folder)
        proxy = buckets.Proxy(server.port)
        proxy.delay = DELAY
        try:
            if not server.is_minio:
                raise SystemExit("this benchmark needs `minio` on the PATH")
            yield server, proxy
        finally:
            proxy.stop()
            server.stop()


def _straight(url: str, out: Path, options: list[str]) -> float:
    remove(out)
    return run(converting(url, out, *options))


def _by_download(url: str, copy: Path, out: Path, options: list[str]) -> float:
    remove(out)
    seconds = run([sys.executable, "-c", DOWNLOAD, url, copy]) + run(converting(copy, out, *options))
    remove(copy)
    return seconds


def _from_a_bucket(setup: Setup, name: str, source: Path, *options: str) -> Iterator[Row]:
    with (
        _servers(setup) as (server, proxy),
        setup.output("ours") as ours,
        setup.output("theirs") as theirs,
        setup.output("copy") as copy,
    ):
        url = server.upload(source, f"s3://{buckets.BUCKET}/raw")
        trials = {
            "straight": functools.partial(_straight, url, ours, list(options)),
            "download": functools.partial(_by_download, url, copy, theirs, list(options)),
        }
        for delay, endpoint in {"": server.endpoint, f", {DELAY * 1000:.0f} ms away": proxy.endpoint}.items():
            with mock.patch.dict(os.environ, buckets.variables(endpoint)):
                times = in_turns(trials, setup.repeat)
            if ShardDataset(ours).store.manifest.id != ShardDataset(theirs).store.manifest.id:
                raise SystemExit("the bucket gave other bytes")
            what = f"{name} from a bucket{delay}, against download and convert"
            yield faster(what, times["straight"], times["download"], least=1)


def images_in_a_bucket(setup: Setup) -> Iterator[Row]:
    return _from_a_bucket(setup, "images", workloads.images(setup.data))


def rows_in_a_bucket(setup: Setup) -> Iterator[Row]:
    return _from_a_bucket(setup, "rows", workloads.rows(setup.data))


def episodes_in_a_bucket(setup: Setup) -> Iterator[Row]:
    return _from_a_bucket(setup, "100 episodes", workloads.demos(setup.data), "--root", "data/*")


def small_files_in_a_bucket(setup: Setup) -> Iterator[Row]:
    return _from_a_bucket(setup, "1,000 small files", workloads.small_files(setup.data, 1000))


BENCHMARKS = [many_chunks, images_in_a_bucket, rows_in_a_bucket, episodes_in_a_bucket, small_files_in_a_bucket]
