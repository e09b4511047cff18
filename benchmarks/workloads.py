"""The HDF5 sources. Each is made once, from a seed."""

import functools
import shutil
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np

BATCH = {"images": 128, "auto": 128, "rows": 1024, "big": 4}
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


def _images(folder: Path, rng: np.random.Generator, chunks: object) -> None:
    for number in range(8):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.create_dataset("x", data=pictures(rng, 2000, (3, 128, 128)), chunks=chunks, compression="gzip")
            file["label"] = np.arange(2000) + 2000 * number


@cached
def images(folder: Path, rng: np.random.Generator) -> None:
    _images(folder, rng, (1, 3, 128, 128))


@cached
def auto(folder: Path, rng: np.random.Generator) -> None:
    _images(folder, rng, True)


@cached
def rows(folder: Path, rng: np.random.Generator) -> None:
    with h5py.File(folder / "0.h5", "w") as file:
        values = rng.standard_normal((2_000_000, 64), np.float32)
        file.create_dataset("x", data=values, chunks=(1024, 64), compression="gzip", shuffle=True)
        file["label"] = np.arange(len(values))


@cached
def big(folder: Path, rng: np.random.Generator) -> None:
    with h5py.File(folder / "0.h5", "w") as file:
        file["x"], file["label"] = rng.random((128, 1024, 1024)), np.arange(128)


MAIN = {"images": images, "auto": auto, "rows": rows, "big": big}


@cached
def gigabytes(folder: Path, rng: np.random.Generator, size: int) -> None:
    """One file of gzip images. Its chunks repeat, which makes it quick to write and no quicker to read."""
    import zlib

    packed = [zlib.compress(image.tobytes(), 4) for image in pictures(rng, 256, (3, 128, 128))]
    count = size * 10**9 // (3 * 128 * 128)
    with h5py.File(folder / "0.h5", "w") as file:
        x = file.create_dataset("x", (count, 3, 128, 128), "u1", chunks=(1, 3, 128, 128), compression="gzip")
        for row in range(count):
            x.id.write_direct_chunk((row, 0, 0, 0), packed[row % len(packed)])
        file["label"] = np.arange(count)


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
    for number in range(1, 100):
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
def declared(folder: Path, rng: np.random.Generator, count: int) -> None:
    """Files that each declare 1 GB of images, and hold only their metadata."""
    with h5py.File(folder / "0.h5", "w") as file:
        file.create_dataset("x", (20_346, 3, 128, 128), "u1", chunks=(1, 3, 128, 128), compression="gzip")
        file.create_dataset("label", (20_346,), "i8")
    content = (folder / "0.h5").read_bytes()
    for number in range(1, count):
        (folder / f"{number}.h5").write_bytes(content)
