"""The HDF5 sources. Each is made once, from a seed."""

import functools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np

BATCH = {"images": 128, "rows": 1024}
CELLS = 60_000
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
def masks(folder: Path, rng: np.random.Generator, count: int) -> None:
    """A picture and its mask in each file, of several sizes."""
    for number in range(count):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file["image"] = image = rng.random(rng.integers(24, 40, 2), np.float32)
            file["mask"] = image > 0.5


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
    _repeat(folder, 30)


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
def contiguous_images(folder: Path, rng: np.random.Generator, files: int = 8) -> None:
    _images(folder, rng, files)


@cached
def contiguous_rows(folder: Path, rng: np.random.Generator) -> None:
    for number in range(4):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file["x"] = rng.standard_normal((500_000, 64), np.float32)
            file["label"] = np.arange(500_000) + 500_000 * number


def _repeat(folder: Path, files: int) -> None:
    for number in range(1, files):
        shutil.copyfile(folder / "0.h5", folder / f"{number}.h5")


@cached
def many_images(folder: Path, rng: np.random.Generator) -> None:
    """4 GB of files like those of `images`."""
    _images(folder, rng, 1, chunks=(1, 3, 128, 128), compression="gzip")
    _repeat(folder, 1 + 4 * 10**9 // (folder / "0.h5").stat().st_size)


@cached
def many_chunks(folder: Path, rng: np.random.Generator) -> None:
    """10,000 files of 1,000 chunks each."""
    with h5py.File(folder / "0.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=rng.random((1000, 4), np.float32), chunks=(1, 4), compression="gzip")
    _repeat(folder, 10_000)


MAIN = {"images": images, "rows": rows}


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


def photographs(rng: np.random.Generator, count: int, height: int, width: int) -> Iterator[np.ndarray]:
    """Crops at random scales of the photograph that matplotlib ships. Noise and flat colour would both mislead."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    photograph = Image.open(get_sample_data("grace_hopper.jpg"))
    for _ in range(count):
        across = rng.uniform(0.6, 1) * photograph.width
        down = across * height / width
        left, top = rng.uniform(0, photograph.width - across), rng.uniform(0, photograph.height - down)
        crop = np.asarray(photograph.resize((width, height), box=(left, top, left + across, top + down)))
        yield (crop + rng.integers(-3, 4, crop.shape, np.int16)).clip(0, 255).astype(np.uint8)  # a sensor's noise


def _jpegs(rng: np.random.Generator, count: int, height: int, width: int) -> list[np.ndarray]:
    import simplejpeg

    pictures = photographs(rng, count, height, width)
    return [np.frombuffer(simplejpeg.encode_jpeg(each, 90, colorsubsampling="420"), np.uint8) for each in pictures]


@cached
def jpegs(folder: Path, rng: np.random.Generator, files: int) -> None:
    """2,000 JPEGs of 224 by 224 in each file, as bytes of variable length."""
    encoded = np.fromiter(_jpegs(rng, 2000, 224, 224), object)
    for number in range(files):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.create_dataset("x", data=encoded, dtype=h5py.vlen_dtype(np.uint8))
            file["label"] = np.arange(2000) + 2000 * number


@cached
def recordings(folder: Path, rng: np.random.Generator) -> None:
    """Episodes of 100 steps with two cameras of 480 by 640, as JPEGs in rows that are padded with zeros."""
    for number in range(4):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            for camera in ("top", "wrist"):
                encoded = _jpegs(rng, 100, 480, 640)
                longest = max(map(len, encoded))
                file[camera] = [np.pad(each, (0, longest - len(each))) for each in encoded]
            file["label"] = np.arange(100)


@cached
def visits(folder: Path, rng: np.random.Generator) -> None:
    """Ten million rows of 64 bytes, each of one of 100,000 patients, in no order."""
    with h5py.File(folder / "0.h5", "w") as file:
        file["x"] = rng.random((10_000_000, 16), np.float32)
        file["patient"] = rng.choice(10**9, 100_000, replace=False)[rng.integers(100_000, size=10_000_000)]


@cached
def organs(folder: Path, rng: np.random.Generator) -> None:
    """Eight noisy int16 volumes of about 200 cubed, whose labels mark three small balls."""
    for number in range(8):
        shape = tuple(rng.integers(160, 240, 3))
        label = np.zeros(shape, np.uint8)
        for kind, radius in enumerate((24, 12, 4), 1):
            centre = rng.integers(shape)
            label[
                sum((axis - at) ** 2 for axis, at in zip(np.indices(shape, sparse=True), centre, strict=True))
                < radius**2
            ] = kind
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.update(x=rng.normal(100.0 * label, 12).astype(np.int16), label=label)


@cached
def scans(folder: Path, rng: np.random.Generator) -> None:
    """Four int16 volumes of 256 cubed like those of CT: air around smooth, noisy tissue. In gzip chunks of 32 cubed."""
    from scipy.ndimage import gaussian_filter, zoom

    distances = np.hypot(*np.ogrid[-1:1:256j, -1.2:1.2:256j])
    with h5py.File(folder / "0.h5", "w") as file:
        volumes = file.create_dataset("x", (4, 256, 256, 256), "i2", chunks=(1, 32, 32, 32), compression="gzip")
        for number in range(4):
            tissue = zoom(gaussian_filter(rng.normal(size=(64, 64, 64)), 2), 4, order=1) * 4000
            volumes[number] = np.where(distances < 0.95, tissue + rng.normal(0, 12, tissue.shape), -1000)


@cached
def questions(folder: Path, rng: np.random.Generator) -> None:
    """Five questions for each of 2,000 images, and the same with a copy of its image for each question."""
    images, ids = pictures(rng, 2000, (3, 128, 128)), rng.permutation(np.arange(10_000) % 2000)
    with h5py.File(folder / "0.h5", "w") as file:
        file.update(images=images, x=images[ids], image_id=ids, label=np.arange(len(ids)))


@cached
def sorted_classes(folder: Path, rng: np.random.Generator) -> None:
    """A million rows of 100 classes, one class after another, in 20 files. Each class is a cloud around a centre."""
    centres, labels = rng.normal(0, 0.5, (100, 64)), np.arange(1_000_000) // 10_000
    for number, own in enumerate(np.split(labels, 20)):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.update(x=(centres[own] + rng.normal(size=(len(own), 64))).astype(np.float32), label=own)
