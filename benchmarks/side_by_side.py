"""Side by side.

Shuffled batches of 128 images from a warm cache, with every loader in the same turns, on a quarter of the images. h5py
runs in the stock DataLoader, at its best of 0 and 2 workers. granular and litdata read their own uncompressed formats,
each at its best of its own loader and of 0 and 2 workers. Lance reads its own format by `take`, on two threads. Each
row sets `ShardLoader` on npy shards against one other way to load.
"""

import contextlib
import functools
from collections.abc import Iterator

from benchmarks import datasets, peers, workloads
from benchmarks.loading import stock
from benchmarks.measure import Row, Setup, best, in_turns, more, rate, warmed
from h5convert import ShardDataset, ShardLoader

BATCH = workloads.BATCH["images"]


def _in_the_stock_loader(dataset: object) -> peers.Trials:
    return {f"{workers} workers": lambda workers=workers: rate(stock(dataset, BATCH, workers)) for workers in (0, 2)}


def _in_ours(dataset: ShardDataset) -> peers.Trials:
    return {"threads": functools.partial(rate, ShardLoader(dataset, BATCH))}


def images(setup: Setup) -> Iterator[Row]:
    gzip, contiguous = workloads.images(setup.data, 2), workloads.contiguous_images(setup.data, 2)
    npy, zarr, link = (setup.converted(gzip, **options) for options in ({}, {"format": "zarr"}, {"link": True}))
    ways = {
        "ours": (_in_ours(ShardDataset(npy)), npy),
        "the stock DataLoader on npy": (_in_the_stock_loader(ShardDataset(npy)), npy),
        "ShardLoader on Zarr": (_in_ours(ShardDataset(zarr)), zarr),
        "ShardLoader on linked gzip": (_in_ours(ShardDataset(link)), gzip),
        "h5py on contiguous data": (_in_the_stock_loader(datasets.H5pyRows(contiguous)), contiguous),
        "h5py on gzip": (_in_the_stock_loader(datasets.H5pyRows(gzip)), gzip),
    }
    with contextlib.ExitStack() as outputs:
        for name in filter(peers.is_installed, peers.PEERS):
            folder = outputs.enter_context(setup.output(name, on_disk=True))
            ways[name] = peers.PEERS[name](npy, folder, BATCH), folder
        trials = {
            (way, setting): warmed(trial, folder)
            for way, (own, folder) in ways.items()
            for setting, trial in own.items()
        }
        found = in_turns(trials, setup.repeat)
    rates = {way: best(*(found[way, setting] for setting in own)) for way, (own, _) in ways.items()}
    ours = rates.pop("ours")
    for way, theirs in rates.items():
        yield more(f"ShardLoader on npy, against {way}", ours, theirs)


BENCHMARKS = [images]
