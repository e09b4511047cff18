"""Selections that strain memory or time: long strings, many short episodes, and a sparse matrix stored by columns.

Each is converted as a whole process with --memory 128MiB, and the resident memory of its processes is summed.
The strings are 3,000 short ones and then 200 of 4 MiB. The episodes are 400,000 of 1 to 9 rows of four floats.
The matrix has 50,000 rows and 20,000 columns at 3% density, in gzip chunks.
"""

import functools
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from benchmarks.measure import Row, Setup, converting, figure, in_turns, peak_memory, remove
from benchmarks.workloads import cached

MEMORY = 128  # MiB
EPISODES = 400_000


@cached
def long_strings(folder: Path, rng: np.random.Generator) -> None:
    text = h5py.string_dtype()
    strings = [b"short"] * 3000 + [b"x" * (4 << 20)] * 200
    with h5py.File(folder / "lzf.h5", "w") as file:
        file.create_dataset("text", data=np.array(strings, text), compression="lzf")
    with h5py.File(folder / "compound.h5", "w") as file:
        file["table"] = np.array(list(enumerate(strings)), [("number", "i8"), ("text", text)])


@cached
def packed_episodes(folder: Path, rng: np.random.Generator) -> None:
    lengths = rng.integers(1, 10, EPISODES)
    with h5py.File(folder / "0.h5", "w") as file:
        file["lengths"] = lengths
        file["x"] = rng.random((lengths.sum(), 4), np.float32)


@cached
def matrix_both_ways(folder: Path, rng: np.random.Generator) -> None:
    import scipy.sparse

    rows, columns = 50_000, 20_000
    places = np.cumsum(rng.geometric(0.03, rows * columns // 33))
    places = places[places < rows * columns]
    counts = rng.geometric(0.5, len(places)).astype(np.float32)
    by_rows = scipy.sparse.csr_matrix((counts, np.divmod(places, columns)), (rows, columns))
    for matrix in (by_rows, by_rows.tocsc()):
        with h5py.File(folder / f"{matrix.format}.h5", "w") as file:
            group = file.create_group("X")
            group.attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": matrix.shape})
            for part in ("data", "indices", "indptr"):
                group.create_dataset(part, data=getattr(matrix, part), compression="gzip", compression_opts=1)


def _measured(setup: Setup, cases: dict[str, list[object]], source: Path) -> tuple[dict[str, float], dict[str, float]]:
    """The median seconds and the peak MiB of each case, which is a file in `source` and its options."""
    peaks = dict.fromkeys(cases, 0.0)

    def trial(name: str) -> float:
        file, *options = cases[name]
        remove(out)
        seconds, peak = peak_memory(converting(source / str(file), out, "--memory", f"{MEMORY}MiB", *options))
        peaks[name] = max(peaks[name], peak)
        return seconds

    with setup.output("selection") as out:
        return in_turns({name: functools.partial(trial, name) for name in cases}, setup.repeat, source), peaks


def _memory(name: str, peak: float) -> Row:
    return Row(f"{name}: peak memory with --memory {MEMORY}MiB", peak, " MiB", most=MEMORY + 200)


def strings_of_uneven_length(setup: Setup) -> Iterator[Row]:
    cases = {"behind lzf": ["lzf.h5"], "in a compound": ["compound.h5"]}
    _, peaks = _measured(setup, cases, long_strings(setup.data))
    for name, peak in peaks.items():
        yield _memory(f"long strings after short ones, {name}", peak)


def episodes_as_samples(setup: Setup) -> Iterator[Row]:
    rows = ["0.h5", "--segments", "lengths:lengths", "-f", "x"]
    cases = {"rows": rows, "whole": [*rows, "--sample", "segment", "--ragged"]}
    seconds, peaks = _measured(setup, cases, packed_episodes(setup.data))
    name = f"{EPISODES:,} episodes as ragged samples"
    detail = f"{figure(seconds['whole'])} s against {figure(seconds['rows'])} s"
    yield Row(f"{name}, in units of the same rows as segments", seconds["whole"] / seconds["rows"], "x", detail, most=5)
    yield _memory(name, peaks["whole"])


def matrix_by_columns(setup: Setup) -> Iterator[Row]:
    cases = {kind: [f"{kind}.h5", "-f", "X"] for kind in ("csr", "csc")}
    seconds, peaks = _measured(setup, cases, matrix_both_ways(setup.data))
    detail = f"{figure(seconds['csc'])} s against {figure(seconds['csr'])} s"
    yield Row("rows of a CSC matrix, in units of the same as CSR", seconds["csc"] / seconds["csr"], "x", detail)
    yield _memory("rows of a CSC matrix", peaks["csc"])


BENCHMARKS = [strings_of_uneven_length, episodes_as_samples, matrix_by_columns]
