"""Training from a bucket, and converting between two.

MinIO serves the images on loopback, on the same CPUs as the reader. Every first epoch starts with an empty cache on
disk, includes opening the dataset, and takes batches of 256. "The download alone" is obstore fetching the same shards
into memory, in ranges of 4 MiB, with the better of 4 and 16 threads. The peers read their own formats from the same
server, with the better of 0 and 2 workers. A proxy adds the delay and counts the bytes; the delayed epoch is compared
with one through the same proxy. For the quality of an order, the images count as sorted into 100 classes.
"""

import contextlib
import functools
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks import workloads
from benchmarks.measure import Row, Setup, agree, converting, faster, figure, in_turns, more, remove, run
from h5convert import ShardDataset, ShardLoader, convert
from tests import buckets

BATCH = 256
CLASSES = 100
DELAY = 0.03
RANGE_BYTES = 4 << 20
URL = f"s3://{buckets.BUCKET}"


class Epoch(NamedTuple):
    seconds: float
    labels: list[np.ndarray]  # of each batch

    @property
    def rate(self) -> float:
        return sum(map(len, self.labels)) / self.seconds


class Site(NamedTuple):
    """A running server that holds the images as `URL/npy`."""

    server: buckets.Server
    proxy: buckets.Proxy
    folder: Path
    reader: ProcessPoolExecutor  # a process of its own, so that it does not share the proxy's interpreter lock

    @property
    def npy(self) -> Path:
        return self.folder / "npy"

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self.reader.submit(function, *arguments, **options).result()

    def first_epoch(self, endpoint: str, **options: Any) -> Epoch:
        with self.empty_folder() as cache:
            return self.call(our_epoch, self.npy, endpoint, cache, **options)

    def download_to_disk(self) -> float:
        with self.empty_folder() as folder:
            return self.call(download, "npy", 4, Path(folder))

    def empty_folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(dir=self.folder)


def fresh_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@contextlib.contextmanager
def site(setup: Setup) -> Iterator[Site]:
    if not buckets.find_minio():
        raise SystemExit("The streaming benchmarks need MinIO. Run `make minio`.")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(setup.output("streaming", on_disk=True))
        convert(workloads.images(setup.data), folder / "npy")
        server = buckets.Server(folder / "server")
        stack.callback(server.stop)
        proxy = buckets.Proxy(server.port)
        stack.callback(proxy.stop)
        variables = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        variables |= buckets.variables(server.endpoint)
        variables |= {"S3_ENDPOINT_URL": server.endpoint, "LITDATA_DISABLE_VERSION_CHECK": "1"}
        stack.enter_context(mock.patch.dict(os.environ, variables, clear=True))
        upload(folder / "npy", "npy")
        yield Site(server, proxy, folder, stack.enter_context(fresh_process()))


def plain_store() -> Any:
    from obstore.store import S3Store

    return S3Store(buckets.BUCKET, client_options={"allow_http": True, "timeout": "300s"})


def upload(folder: Path, prefix: str) -> None:
    store = plain_store()
    paths = [path for path in folder.rglob("*") if path.is_file()]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda path: store.put(f"{prefix}/{path.relative_to(folder)}", path), paths))


def download(prefix: str, threads: int, folder: Path | None = None) -> float:
    """The seconds that it takes to fetch all objects below a prefix, into a folder or into nothing."""
    started = time.perf_counter()
    store = plain_store()

    def fetch(key: str, start: int) -> None:
        data = store.get_range(key, start=start, length=RANGE_BYTES)
        if folder:
            descriptor = os.open(folder / Path(key).name, os.O_WRONLY | os.O_CREAT)
            os.pwrite(descriptor, data, start)
            os.close(descriptor)

    objects = store.list(prefix).collect()
    with ThreadPoolExecutor(threads) as pool:
        jobs = [pool.submit(fetch, each["path"], at) for each in objects for at in range(0, each["size"], RANGE_BYTES)]
    for job in jobs:
        job.result()
    return time.perf_counter() - started


def timed_epoch(make_loader: Callable[[], Iterable[Any]], truth: Path) -> Epoch:
    started = time.perf_counter()
    labels = []
    for batch in make_loader():
        labels.append(np.array(batch["label"].tolist()))
    seconds = time.perf_counter() - started
    agree(ShardDataset(truth).take(labels[-1])["x"], batch["x"], "a streamed batch")
    return Epoch(seconds, labels)


def our_epoch(truth: Path, endpoint: str, cache: str, cache_size: int | None = None, **options: Any) -> Epoch:
    import torch  # noqa: F401 (its import is no part of an epoch)

    def make_loader() -> Iterable[Any]:
        dataset = ShardDataset(f"{URL}/npy", cache=cache, cache_size=cache_size, storage_options={"endpoint": endpoint})
        return ShardLoader(dataset, BATCH, shuffle="stream", **options)

    return timed_epoch(make_loader, truth)


def later_epochs(truth: Path, endpoint: str, cache: str, repeat: int) -> dict[str, float]:
    """The rates of epochs after the first, from the cache and from local shards."""

    def trial(loader: ShardLoader) -> float:
        return float(np.median([timed_epoch(lambda: loader, truth).rate for _ in range(5)]))

    cached = ShardDataset(f"{URL}/npy", cache=cache, storage_options={"endpoint": endpoint})
    datasets = {"cached": cached, "local": ShardDataset(truth)}
    loaders = {name: ShardLoader(dataset, BATCH, shuffle="stream") for name, dataset in datasets.items()}
    return in_turns({name: functools.partial(trial, loader) for name, loader in loaders.items()}, 3 * repeat)


def write_mosaic(npy: Path, folder: Path) -> None:
    from streaming import MDSWriter

    dataset = ShardDataset(npy)
    with MDSWriter(out=str(folder), columns={"x": "ndarray:uint8:3,128,128", "label": "int"}) as writer:
        for index in range(len(dataset)):
            writer.write({"x": dataset[index]["x"], "label": index})


def mosaic_epoch(truth: Path, cache: str, workers: int) -> Epoch:
    from streaming import StreamingDataset
    from torch.utils.data import DataLoader

    def make_loader() -> Iterable[Any]:
        dataset = StreamingDataset(remote=f"{URL}/mosaic", local=cache, shuffle=True, batch_size=BATCH)
        return DataLoader(dataset, BATCH, num_workers=workers, multiprocessing_context="fork" if workers else None)

    return timed_epoch(make_loader, truth)


def write_litdata(npy: Path, folder: Path) -> None:
    script = "import sys; from benchmarks.peers import write_litdata; write_litdata(*sys.argv[1:])"
    repository = Path(__file__).parent.parent
    subprocess.run([sys.executable, "-c", script, npy, folder], check=True, capture_output=True, cwd=repository)


def litdata_epoch(truth: Path, cache: str, workers: int) -> Epoch:
    import litdata
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no option for an http:// endpoint

    def make_loader() -> Iterable[Any]:
        dataset = litdata.StreamingDataset(f"{URL}/litdata", cache_dir=cache, shuffle=True)
        context = "fork" if workers else None
        return litdata.StreamingDataLoader(
            dataset, batch_size=BATCH, num_workers=workers, multiprocessing_context=context
        )

    return timed_epoch(make_loader, truth)


class Peer(NamedTuple):
    module: str
    prefix: str
    write: Callable[[Path, Path], None]
    epoch: Callable[[Path, str, int], Epoch]


PEERS = {
    "MosaicML Streaming": Peer("streaming", "mosaic", write_mosaic, mosaic_epoch),
    "litdata": Peer("litdata", "litdata", write_litdata, litdata_epoch),
}


def peer_epoch(peer: Peer, setup: Setup, at: Site) -> Epoch:
    """Its best first epoch."""
    written = setup.data / f"images-{peer.prefix}"  # kept between runs, since the peers write slowly
    if not (written / "index.json").exists():
        remove(written)
        peer.write(at.npy, written)
    upload(written, peer.prefix)
    epochs = []
    with fresh_process() as process:
        for workers in [2] * setup.repeat + [0] * setup.repeat:  # it can fork only before it has used obstore
            try:
                with at.empty_folder() as cache:
                    epochs.append(process.submit(peer.epoch, at.npy, cache, workers).result())
            except IndexError as error:  # MosaicML Streaming's workers have read a shard before it was whole
                cause = str(error).strip().splitlines()[-1]
                print(f"{peer.prefix} failed with {workers} workers, which is left out: {cause}", file=sys.stderr)
    return min(epochs, key=lambda epoch: epoch.seconds)


def classes_in_a_batch(batches: Iterable[np.ndarray], samples: int) -> float:
    return float(np.mean([len(set(batch * CLASSES // samples)) for batch in batches if len(batch) == BATCH]))


def first_epoch(setup: Setup) -> Iterator[Row]:
    with site(setup) as at:
        samples = len(ShardDataset(at.npy))
        ours = at.first_epoch(at.server.endpoint)  # which also warms the server
        trials = {count: functools.partial(at.call, download, "npy", count) for count in (4, 16)}
        trials |= {"ours": lambda: at.first_epoch(at.server.endpoint).seconds, "to disk": at.download_to_disk}
        seconds = in_turns(trials, setup.repeat)
        rate = samples / seconds.pop("ours")
        to_disk = samples / seconds.pop("to disk")
        yield more("images: first epoch, against the download alone", rate, samples / min(seconds.values()), 0.6)
        yield more("images: first epoch, against the download alone into files", rate, to_disk)

        for name in (name for name, peer in PEERS.items() if not find_spec(peer.module)):
            print(f"{name} is not installed, and is left out", file=sys.stderr)
        peers = {name: peer_epoch(peer, setup, at) for name, peer in PEERS.items() if find_spec(peer.module)}
    if peers:
        detail = ", ".join(f"{name} {figure(epoch.rate)}" for name, epoch in peers.items())
        ratio = rate / max(epoch.rate for epoch in peers.values())
        yield Row("images: first epoch, against the faster peer", ratio, "x", f"{figure(rate)}; {detail} samples/s", 3)
    shuffled = np.random.default_rng(0).permutation(samples)
    orders = {"a full shuffle": np.split(shuffled, range(BATCH, samples, BATCH))}
    orders |= {name: epoch.labels for name, epoch in peers.items()}
    detail = ", ".join(f"{name} {figure(classes_in_a_batch(order, samples))}" for name, order in orders.items())
    yield Row('images: classes in a batch of "stream"', classes_in_a_batch(ours.labels, samples), "", detail)


def through_a_proxy(setup: Setup) -> Iterator[Row]:
    with site(setup) as at:
        endpoint = at.proxy.endpoint
        size = sum(path.stat().st_size for path in at.npy.rglob("*.npy"))

        def delayed(delay: float) -> float:
            at.proxy.delay = delay
            return at.first_epoch(endpoint).rate

        delayed(0)
        rates = in_turns({delay: functools.partial(delayed, delay) for delay in (DELAY, 0)}, setup.repeat)
        yield more("images: first epoch with 30 ms added to each request, against none", rates[DELAY], rates[0], 0.7)

        for nodes, where in ((1, "1 node"), (4, "4 nodes")):
            at.proxy.reset_counts()
            epochs = [at.first_epoch(endpoint, cache_size=size // 4, rank=n, world_size=nodes) for n in range(nodes)]
            rate = figure(float(np.mean([epoch.rate for epoch in epochs])))
            detail = f"{len(at.proxy.requests):,} requests; {rate} samples/s on a node"
            name = f"images: bytes fetched per byte, with a cache of a quarter on {where}"
            yield Row(name, at.proxy.bytes_sent() / size, "", detail, most=1.15)

        cache = str(at.folder / "cache")
        at.call(our_epoch, at.npy, endpoint, cache)
        at.proxy.reset_counts()
        rates = at.call(later_epochs, at.npy, endpoint, cache, setup.repeat)
        yield more("images: later epochs from the cache, against local shards", rates["cached"], rates["local"], 0.9)
        yield Row("images: data fetched in those epochs", at.proxy.bytes_sent(".npy"), " B", most=0)


def bucket_to_bucket(setup: Setup) -> Iterator[Row]:
    with site(setup) as at:
        upload(workloads.images(setup.data), "raw")
        store = plain_store()

        def clear() -> None:
            shutil.rmtree(at.folder / "turn", ignore_errors=True)
            store.delete([each["path"] for each in store.list("out").collect()])

        def directly() -> float:
            clear()
            return run(converting(f"{URL}/raw", f"{URL}/out"))

        def in_turn() -> float:
            clear()
            raw, out = at.folder / "turn" / "raw", at.folder / "turn" / "out"
            raw.mkdir(parents=True)
            started = time.perf_counter()
            download("raw", 8, raw)
            run(converting(raw, out))
            upload(out, "out")
            return time.perf_counter() - started

        seconds = in_turns({"directly": directly, "in turn": in_turn}, setup.repeat)
    yield faster("images: bucket to bucket, against download, convert and upload", *seconds.values(), 1)


BENCHMARKS = [first_epoch, through_a_proxy, bucket_to_bucket]
