"""Single-cell counts: a gzip .h5ad of 100,000 cells by 20,000 genes at 5% density, written by anndata.

Converting is timed as a whole process, against a process that calls `anndata.read_h5ad`. Loading gives fully shuffled,
dense float32 batches of 256 from a warm cache. The others index their matrix with each batch's rows and call
`toarray`. annbatch needs Python 3.12: name such an interpreter in `ANNBATCH_PYTHON` to have it measured too.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import Row, Setup, agree, converting, faster, figure, in_turns, more, peak_memory, rate, remove
from benchmarks.workloads import cached
from h5convert import ShardDataset, ShardLoader, convert

CELLS = 100_000
GENES = 20_000
DENSITY = 0.05
BATCH = 256
MEMORY_MIB = 256


@cached
def cells(folder: Path, rng: np.random.Generator) -> None:
    import anndata
    import pandas
    import scipy.sparse

    # The gaps between the entries of a random matrix are geometric.
    places = np.cumsum(rng.geometric(DENSITY, int(CELLS * GENES * DENSITY * 1.01))) - 1
    offsets = places.searchsorted(np.arange(CELLS + 1) * GENES)
    genes = (places[: offsets[-1]] % GENES).astype(np.int32)
    del places
    counts = rng.geometric(0.5, len(genes)).astype(np.float32)
    matrix = scipy.sparse.csr_matrix((counts, genes, offsets), (CELLS, GENES))
    obs = pandas.DataFrame({"label": np.arange(CELLS)}, index=[f"cell{number}" for number in range(CELLS)])
    anndata.AnnData(matrix, obs).write_h5ad(folder / "cells.h5ad", compression="gzip")


def sparse_converting(setup: Setup) -> Iterator[Row]:
    source = cells(setup.data)
    peaks: dict[str, float] = {}

    def trial(name: str, command: list[Any]) -> float:
        remove(out)
        seconds, peak = peak_memory(command)
        peaks[name] = max(peaks.get(name, 0), peak)
        return seconds

    with setup.output("cells-npy") as out:
        commands = {
            "ours": converting(source / "cells.h5ad", out, "--memory", f"{MEMORY_MIB}MiB"),
            "anndata": [
                sys.executable,
                "-c",
                "import anndata, sys; anndata.read_h5ad(sys.argv[1])",
                source / "cells.h5ad",
            ],
        }
        trials = {name: functools.partial(trial, name, command) for name, command in commands.items()}
        seconds = in_turns(trials, setup.repeat, source)
    yield faster("cells: converting, against anndata.read_h5ad", seconds["ours"], seconds["anndata"], 2)
    detail = f"anndata.read_h5ad: {figure(peaks['anndata'])} MiB"
    name = f"cells: peak memory with --memory {MEMORY_MIB}MiB"
    yield Row(name, peaks["ours"], " MiB", detail, most=MEMORY_MIB + 200)


class Indexed:
    """Shuffled dense batches from anything that gives a scipy matrix for a list of rows."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix
        self.rng = np.random.default_rng(0)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        order = self.rng.permutation(CELLS)
        for start in range(0, CELLS, BATCH):
            yield {"X": self.matrix[np.sort(order[start : start + BATCH])].toarray()}


def sparse_loading(setup: Setup) -> Iterator[Row]:
    import anndata

    source = cells(setup.data)
    in_ram = anndata.read_h5ad(source / "cells.h5ad").X
    backed = anndata.read_h5ad(source / "cells.h5ad", backed="r").X
    with setup.output("cells-npy", on_disk=True) as out:
        convert(source / "cells.h5ad", out, fields="X")
        dataset = ShardDataset(out)
        rows = np.random.default_rng(0).integers(CELLS, size=BATCH)
        agree(dataset.take(rows)["X"], in_ram[rows].toarray(), "scipy")
        loaders = {
            "ours": ShardLoader(dataset, BATCH, shuffle=True),
            "one thread": ShardLoader(dataset, BATCH, shuffle=True, threads=0),
            "backed": Indexed(backed),
            "scipy": Indexed(in_ram),
        }
        trials = {name: functools.partial(rate, loader, key="X") for name, loader in loaders.items()}
        rates = in_turns(trials, setup.repeat, source, out)
    yield more("cells: dense batches, against anndata's backed mode", rates["ours"], rates["backed"], 20)
    yield more("cells: dense batches, against a scipy CSR matrix in RAM", rates["ours"], rates["scipy"], 0.8)
    yield more("cells: the same without threads", rates["one thread"], rates["scipy"], 0.8)
    if "ANNBATCH_PYTHON" in os.environ:
        yield from _against_annbatch(setup, source, rates["ours"])


def _against_annbatch(setup: Setup, source: Path, ours: float) -> Iterator[Row]:
    script = Path(__file__).with_name("_annbatch.py")
    command = [os.environ["ANNBATCH_PYTHON"], script, source / "cells.h5ad", setup.data / "cells-annbatch.zarr"]
    fully_shuffled, in_runs = map(float, subprocess.check_output(command, text=True).split()[-2:])
    yield more("cells: dense batches, against annbatch, fully shuffled", ours, fully_shuffled)
    yield more("cells: dense batches, against annbatch, which shuffles runs of 32 cells", ours, in_runs)


BENCHMARKS = [sparse_converting, sparse_loading]
