"""The HDF5 sources. Each is made once, from a seed."""

import functools
import shutil
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np

BATCH = {"images": 128, "contiguous images": 128, "rows": 1024}
CELLS = 30_000
GENES = 20_000
DENSITY = 0.05

Maker = Callable[..., None]


def cached(make: Maker) -> Callable[..., Path]:
    @functools.wraps(make)
    def folder(data: Path, *arguments: int) -> Path:
        path = data / "-".join([make.__name__, *map(str, arguments)])
        if not path.exists():
            partial = path.with_name(path.name + ".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            make(partial, np.random.default_rng(0), *arguments)
            partial.rename(path)
        return path

    return folder


def pictures(rng: np.random.Generator, count: int, shape: tuple[int, int, int]) -> np.ndarray:
    """Smooth shading and sensor noise, which gzip shrinks by about a third, as it does photographs."""
    channels, height, width = shape
    ramp = np.add.outer(np.linspace(0, 40, height), np.linspace(0, 40, width)).astype(np.uint8)
    noise = rng.integers(0, 8, (count, *shape), np.uint8)
    return noise + ramp + rng.integers(0, 160, (count, channels, 1, 1), np.uint8)


@cached
def rows(folder: Path, rng: np.random.Generator) -> None:
    with h5py.File(folder / "0.h5", "w") as file:
        values = rng.standard_normal((2_000_000, 64), np.float32)
        file.create_dataset("x", data=values, chunks=(1024, 64), compression="gzip", shuffle=True)
        file["label"] = np.arange(len(values))


@cached
def small_files(folder: Path, rng: np.random.Generator, count: int) -> None:
    for number in range(count):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.create_dataset("x", data=pictures(rng, 8, (3, 32, 32)), chunks=(1, 3, 32, 32), compression="gzip")
            file["label"] = np.arange(8) + 8 * number


@cached
def traces(folder: Path, rng: np.random.Generator, count: int) -> None:
    """A dataset for each sample."""
    with h5py.File(folder / "0.h5", "w") as file:
        group = file.create_group("data")
        for number in range(count):
            group[f"trace_{number}"] = rng.standard_normal((200, 3), np.float32)


@cached
def crops(folder: Path, rng: np.random.Generator) -> None:
    """A compressed file for each sample, whose input and target are crops of one dataset."""
    values = rng.normal(0, 50, (3, 4096, 260)).round().astype(np.float32)
    with h5py.File(folder / "0.h5", "w") as file:
        file.create_dataset("data_id", data=values, compression="gzip")
    for number in range(1, 30):
        shutil.copyfile(folder / "0.h5", folder / f"{number}.h5")


@cached
def demos(folder: Path, rng: np.random.Generator) -> None:
    """A group for each episode, as robomimic writes them."""
    with h5py.File(folder / "0.h5", "w") as file:
        for number in range(100):
            steps, group = int(rng.integers(100, 200)), file.create_group(f"data/demo_{number}")
            group.create_dataset(
                "obs/image", data=pictures(rng, steps, (3, 84, 84)), chunks=(1, 3, 84, 84), compression="gzip"
            )
            group.create_dataset("obs/state", data=rng.standard_normal((steps, 9)), compression="gzip")
            group.create_dataset("actions", data=rng.standard_normal((steps, 7)), compression="gzip")


@cached
def tokens(folder: Path, rng: np.random.Generator) -> None:
    lengths = rng.integers(16, 512, 200_000)
    values = rng.integers(1, 50_000, lengths.sum(), np.int32)
    with h5py.File(folder / "0.h5", "w") as file:
        sequences = np.array(np.split(values, np.cumsum(lengths)[:-1]), object)
        file.create_dataset("tokens", data=sequences, dtype=h5py.vlen_dtype(np.int32))
        file["label"] = np.arange(len(lengths))


@cached
def volume(folder: Path, rng: np.random.Generator) -> None:
    with h5py.File(folder / "0.h5", "w") as file:
        values = rng.integers(0, 256, (1, 256, 512, 512), np.uint8).astype(np.float32)
        file.create_dataset("x", data=values, chunks=(1, 64, 64, 64), compression="gzip", compression_opts=1)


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


@cached
def tiny_chunks(folder: Path, rng: np.random.Generator, count: int) -> None:
    values = np.arange(2 * count, dtype=np.float32).reshape(count, 2)
    with h5py.File(folder / "0.h5", "w") as file:
        x = file.create_dataset("x", values.shape, values.dtype, chunks=(1, 2), compression="gzip")
        for start in range(0, count, 5000):  # HDF5 takes some KiB for each chunk of one write
            x[start : start + 5000] = values[start : start + 5000]


def _images(folder: Path, rng: np.random.Generator, files: int, **storage: object) -> None:
    for number in range(files):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.create_dataset("x", data=pictures(rng, 2000, (3, 128, 128)), **storage)
            file["label"] = np.arange(2000) + 2000 * number


@cached
def images(folder: Path, rng: np.random.Generator, files: int = 8) -> None:
    _images(folder, rng, files, chunks=(1, 3, 128, 128), compression="gzip")


@cached
def contiguous_images(folder: Path, rng: np.random.Generator) -> None:
    _images(folder, rng, 8)


MAIN = {"images": images, "contiguous images": contiguous_images, "rows": rows}


@cached
def stations(folder: Path, rng: np.random.Generator, count: int) -> None:
    """netCDF files of four days each, whose `history` differs."""
    import xarray

    grid = {"lat": np.linspace(-60, 60, 8), "lon": np.linspace(0, 350, 16)}
    for number in range(count):
        time = ("time", 4 * number + np.arange(4), {"units": "days since 2000-01-01"})
        rain = (("time", "lat", "lon"), rng.random((4, 8, 16), np.float32), {"units": "mm"})
        dataset = xarray.Dataset({"rain": rain}, {"time": time, **grid}, {"history": f"part {number}"})
        dataset.to_netcdf(folder / f"{number:05}.nc")
