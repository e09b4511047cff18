"""Buckets.

MinIO runs on loopback, on the same cores. A conversion reaches it through a proxy that holds each request back for 30
ms. It is set against downloading the objects, 32 ranges of 8 MiB at a time, and converting the copy. Both keep their
copies on tmpfs. The episodes are one file, so a `--spool` of half their size holds nothing of them. The conversion
takes a quarter of the images. A first epoch has no proxy; it starts with an empty cache on disk, in the order "stream",
and includes opening the dataset.
"""

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks import workloads
from benchmarks.measure import Row, Setup, agree, clear, converting, faster, in_turns, remove, run
from h5convert import ShardDataset, ShardLoader, convert
from tests import buckets

DELAY = 0.03
URL = f"s3://{buckets.BUCKET}"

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


@contextlib.contextmanager
def server_of(setup: Setup) -> Iterator[buckets.Server]:
    if not buckets.find_minio():
        raise SystemExit("The benchmarks of buckets need MinIO. Run `make minio`.")
    with setup.output("minio") as folder:
        server = buckets.Server(folder)
        try:
            with mock.patch.dict(os.environ, buckets.variables(server.endpoint)):
                yield server
        finally:
            server.stop()


def download(url: str, folder: Path) -> float:
    remove(folder)
    return run([sys.executable, "-c", DOWNLOAD, url, folder])


def from_a_bucket(setup: Setup, name: str, source: Path, *options: str) -> Iterator[Row]:
    def straight(share: float) -> float:
        clear(ours, mebibytes=500)
        spool = int(share * sum(path.stat().st_size for path in source.iterdir()))
        return run(converting(url, ours, "--spool", spool, *options))

    def by_download() -> float:
        clear(theirs, copy, mebibytes=500)
        return download(url, copy) + run(converting(copy, theirs, *options))

    with (
        server_of(setup) as server,
        setup.output("ours") as ours,
        setup.output("theirs") as theirs,
        setup.output("copy") as copy,
    ):
        url = server.upload(source, f"{URL}/raw")
        proxy = buckets.Proxy(server.port)
        proxy.delay = DELAY
        trials = {
            "half": functools.partial(straight, 0.5),
            "all": functools.partial(straight, 1),
            "download": by_download,
        }
        with mock.patch.dict(os.environ, buckets.variables(proxy.endpoint), TMPDIR=str(setup.scratch)):
            times = in_turns(trials, setup.repeat)
        agree(*(json.loads((out / "manifest.json").read_text())["id"] for out in (ours, theirs)), "the download")
        yield faster(f"converting {name}, against download and convert", times["all"], times["download"])
        yield faster("the same, with a spool of half their size", times["half"], times["download"], 0.95)
        proxy.stop()


def images_in_a_bucket(setup: Setup) -> Iterator[Row]:
    return from_a_bucket(setup, "images", workloads.images(setup.data, 2))


def episodes_in_a_bucket(setup: Setup) -> Iterator[Row]:
    return from_a_bucket(setup, "100 episodes", workloads.demos(setup.data), "--root", "data/*")


def small_files_in_a_bucket(setup: Setup) -> Iterator[Row]:
    return from_a_bucket(setup, "1,000 small files", workloads.small_files(setup.data, 1000))


def first_epoch(setup: Setup) -> Iterator[Row]:
    def epoch(url: str) -> float:
        remove(cache)
        started = time.perf_counter()
        for batch in ShardLoader(ShardDataset(url, cache=cache), 256, shuffle="stream"):
            last = batch
        seconds = time.perf_counter() - started
        agree(ShardDataset(out).take(last["label"].numpy())["x"], last["x"], "a streamed batch")
        return seconds

    with (
        server_of(setup) as server,
        setup.output("npy") as out,
        setup.output("cache", on_disk=True) as cache,
        setup.output("copy", on_disk=True) as copy,
    ):
        convert(workloads.images(setup.data), out)
        checked = server.upload(out, f"{URL}/checked")
        remove(out / "_segments/checksums")
        unchecked = server.upload(out, f"{URL}/unchecked")
        trials = {url: functools.partial(epoch, url) for url in (checked, unchecked)}
        epoch(checked)  # which warms the server
        times = in_turns(trials | {"download": lambda: download(f"{unchecked}/x", copy)}, 2 * setup.repeat)
    yield faster("a first epoch of all images, against only downloading them", times[checked], times["download"])
    yield faster("that epoch, against one without block checksums", times[checked], times[unchecked], 0.95)


BENCHMARKS = [images_in_a_bucket, episodes_in_a_bucket, small_files_in_a_bucket, first_epoch]
