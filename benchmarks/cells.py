"""Cells.

Batches of 256 from a warm cache. annbatch reads its own Zarr store through zarrs, under Python 3.12, and gives scipy's
matrices, whose `toarray` makes the dense batches. "A like shuffle" mixes 16 blocks of 256 cells on both sides, which is
our `shuffle="block"`. "At its best" is the faster of that and its own defaults, which mix 32 blocks of 512. scipy
indexes the rows of a CSR array in RAM, on one thread. The last rows compare codecs and chunk sizes, for sparse batches
in a fully random order; the default for sparse fields is Blosc in chunks of 8 KiB, which beats 4 KiB in the order
"block".
"""

import functools
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anndata
import numpy as np

from benchmarks import annbatch_rates, workloads
from benchmarks.loading import rates_of
from benchmarks.measure import MIB, Row, Setup, agree, best, bytes_in, figure, gil_share, in_turns, more, rate
from h5convert import ShardDataset, ShardLoader

BATCH = 256
ANNBATCH_PYTHON = Path(sys.prefix, "annbatch/bin/python")


def opened(out: Path, sparse: bool) -> ShardDataset:
    return ShardDataset(out, ["X", "_index"], sparse=sparse)


def against_annbatch(setup: Setup) -> Iterator[Row]:
    def theirs(*settings: Any) -> float:
        annbatch.stdin.write(" ".join(map(str, settings)) + "\n")
        return float(annbatch.stdout.readline())

    def ours(sparse: bool, shuffle: Any) -> float:
        return rate(ShardLoader(opened(out, sparse), BATCH, shuffle), 0.8, key="_index")

    if not ANNBATCH_PYTHON.exists():
        print("annbatch is not installed, and is left out. `make peers` installs it", file=sys.stderr)
        return
    source, store = workloads.cells(setup.data), setup.data / "outputs/annbatch.zarr"
    out = setup.converted(source, fields="X", format="zarr")
    command = [ANNBATCH_PYTHON, annbatch_rates.__file__, source / "cells.h5ad", store]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as annbatch:
        agree(
            ShardDataset(out, sparse=True).column("X").sum(dtype=np.float64),
            float(annbatch.stdout.readline()),
            "annbatch",
        )
        for name, sparse in {"dense": False, "sparse": True}.items():
            trials = {
                "ours": functools.partial(ours, sparse, "block"),
                "like": functools.partial(theirs, name, 256, 16),
                "default": functools.partial(theirs, name, 512, 32),
                "gil": functools.partial(gil_share, opened(out, sparse), BATCH),
            }
            found = in_turns(trials, setup.repeat, out, store)
            yield more(
                f"{name} batches from Zarr, against annbatch with a like shuffle", found["ours"], found["like"], 1.2
            )
            yield more(
                f"{name} batches from Zarr, against annbatch at its best",
                found["ours"],
                best(found["like"], found["default"]),
            )
            yield Row("the share of their time that holds the GIL, fully shuffled", found["gil"], "%", most=10)
    sizes = bytes_in(out) / MIB, bytes_in(store) / MIB
    yield Row(
        "our size, as a share of annbatch's",
        np.array([100 * sizes[0] / sizes[1]]),
        "%",
        "{:.0f} against {:.0f} MiB".format(*sizes),
    )


def against_scipy(setup: Setup) -> Iterator[Row]:
    class InRam:
        def __init__(self, sparse: bool) -> None:
            self.sparse = sparse

        def __iter__(self) -> Iterator[dict[str, Any]]:
            for rows in np.array_split(np.random.default_rng().permutation(matrix.shape[0]), matrix.shape[0] // BATCH):
                yield {"X": matrix[rows] if self.sparse else matrix[rows].toarray(), "_index": rows}

    source = workloads.cells(setup.data)
    matrix, out = anndata.read_h5ad(source / "cells.h5ad").X, setup.converted(source, fields="X")
    agree(ShardDataset(out).take([7, 29_000])["X"], matrix[[7, 29_000]].toarray(), "scipy")
    for name, sparse in {"dense": False, "sparse": True}.items():
        rates = rates_of([ShardLoader(opened(out, sparse), BATCH), InRam(sparse)], setup.repeat, out, key="_index")
        yield more(f"{name} batches from npy, against scipy in RAM", *rates, 0.5)


def codecs(setup: Setup) -> Iterator[Row]:
    source = workloads.cells(setup.data)
    others = [("zstd:1", "16KiB"), ("blosc-lz4:5", "4KiB"), ("blosc-lz4:5", "16KiB")]
    outs = [setup.converted(source, fields="X", format="zarr")]
    outs += [setup.converted(source, fields="X", format="zarr", codec=codec, chunk_size=size) for codec, size in others]
    default, *rates = rates_of(
        [ShardLoader(opened(out, True), BATCH) for out in outs], setup.repeat, *outs, key="_index"
    )
    for (codec, size), out, speed in zip(others, outs[1:], rates, strict=True):
        share = figure(100 * bytes_in(out) / bytes_in(outs[0]))
        yield more(f"{codec} in chunks of {size}, at {share}% of the size, against the default", speed, default)


BENCHMARKS = [against_annbatch, against_scipy, codecs]
