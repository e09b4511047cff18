"""Choosing samples.

Shuffled batches from `ShardLoader` on two threads, from a warm cache. Patches are 64-cubed, in batches of 8, from 8
volumes of about 200 cubed with their labels; `Foreground` has found its voxels beforehand. The join is of 10 million
rows of 64 bytes to a table of 100,000 rows, by a random integer id. Our time includes reading the ids from the shards,
while pandas has them in RAM. Both views then load 1,024 rows at a time, and the joined one has the table's label beside
the stored fields. The quantiles are the 1% and 99% of the 16 columns of 2 million such rows, which numpy has
in RAM.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import workloads
from benchmarks.loading import rates_of
from benchmarks.measure import Row, Setup, agree, faster, in_turns, more
from h5convert import Foreground, Patches, ShardDataset, ShardLoader, convert


def seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def foreground(setup: Setup) -> Iterator[Row]:
    tiles = {"chunk_shape": dict.fromkeys(("x", "label"), (32, 32, 32))}
    for name, options in {"npy": {}, "tiles": {"format": "zarr", **tiles}}.items():
        with setup.output("out", on_disk=True) as out:
            convert(workloads.organs(setup.data), out, sample="segment", ragged=True, **options)
            patches = Patches(ShardDataset(out), (64, 64, 64))
            orders = Foreground("label"), True
            rates = rates_of(
                [ShardLoader(patches, 8, order, epoch_size=100_000) for order in orders], 2 * setup.repeat, out
            )
        yield more(f"Foreground patches from {name}, against uniform ones", *rates, 0.9)


def joining(setup: Setup) -> Iterator[Row]:
    with setup.output("out", on_disk=True) as out:
        convert(workloads.visits(setup.data), out, fields=["x", "patient", "third=patient"])
        plain, stored = ShardDataset(out, fields=["x", "patient"]), ShardDataset(out)
        samples = pd.DataFrame({"patient": plain.column("patient")})
        table = samples.drop_duplicates().assign(label=lambda frame: frame["patient"] % 10)
        sides = partial(plain.join, table, "patient"), partial(pd.merge, samples, table, "left", "patient")
        joined = sides[0]()
        agree(joined.column("label"), sides[1]()["label"], "pandas")
        times = in_turns({side: partial(seconds, side) for side in sides}, setup.repeat, out)
        rates = rates_of([ShardLoader(view, 1024) for view in (joined, plain, stored)], 2 * setup.repeat, out, key="x")
    yield faster("a join, against pandas.merge", *times.values(), 0.5)
    yield more("the joined view, against the plain one", rates[0], rates[1], 0.9)
    yield more("the same, against a view with such a third field stored", rates[0], rates[2])


def quantiles(setup: Setup) -> Iterator[Row]:
    with setup.output("out", on_disk=True) as out:
        convert(workloads.visits(setup.data), out, fields="x[:2000000]")
        dataset = ShardDataset(out)
        sides = (
            partial(dataset.compute_stats, "x", 0, [0.01, 0.99]),
            partial(np.nanquantile, dataset.column("x"), [0.01, 0.99], 0),
        )
        agree(np.allclose(sides[0]()["quantiles"], sides[1]()), True, "numpy")
        times = in_turns({side: partial(seconds, side) for side in sides}, setup.repeat, out)
    yield faster("statistics with quantiles, against np.nanquantile", *times.values())


BENCHMARKS = [foreground, joining, quantiles]
