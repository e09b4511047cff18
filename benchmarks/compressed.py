"""Compressed.

Shuffled batches from `ShardLoader` on two threads, from a warm cache. The JPEGs are crops of a photograph at quality
90. "The decoder alone" is simplejpeg, or zstandard, on two threads, with the bytes in RAM and one batch to fill again
and again. The other loaders run in 2 workers. The volumes are int16 of 256 cubed, like those of CT, in tiles or gzip
chunks of 32 cubed; patches are 64-cubed, in batches of 8. tensorstore reads our store, a batch at a time. blosc2 reads
its own format with the same codec, in two processes that send their batches nowhere. The share of the GIL is that of
the time outside the kernel's calls, on one thread, and so an upper bound. The first batch is timed in a new process,
from before it imports h5convert, with `output="numpy"`. Conversions are whole processes with 2 jobs, writing to tmpfs.
"""

import functools
import io
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import simplejpeg
import zarr
import zstandard
from PIL import Image

from benchmarks import datasets, peers, workloads
from benchmarks.converting import beside
from benchmarks.loading import stock
from benchmarks.measure import (
    Row,
    Setup,
    afresh,
    agree,
    converting,
    faster,
    gil_share,
    in_turns,
    in_two_processes,
    more,
    on_two_threads,
    rate,
)
from benchmarks.training import memory_growth
from h5convert import Patches, ShardDataset, ShardLoader, Windows, convert

BOX = 64
FIRST_BATCH = """
import sys, time
started = time.perf_counter()
from h5convert import ShardDataset, ShardLoader
next(iter(ShardLoader(ShardDataset(sys.argv[1]), 128, output="numpy")))
print(time.perf_counter() - started)
"""
TILES = ["--chunk-shape", "x=32,32,32"]


def jpeg_decoder_alone(files: Sequence[bytes], batch: int) -> float:
    def start() -> Callable[[], int]:
        out = np.empty((batch, *simplejpeg.decode_jpeg(files[0]).shape), np.uint8)
        pairs = zip(itertools.cycle(files), itertools.cycle(out))

        def decode() -> int:
            file, pixels = next(pairs)
            simplejpeg.decode_jpeg(file, buffer=pixels)
            return 1

        return decode

    return on_two_threads(start)


class PillowRows(datasets.H5pyRows):
    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = super().__getitem__(index)
        return sample | {"x": np.array(Image.open(io.BytesIO(sample["x"])))}


def small_jpegs(setup: Setup) -> Iterator[Row]:
    source = workloads.jpegs(setup.data, 2)
    with setup.output("npy", on_disk=True) as out, setup.output("litdata", on_disk=True) as theirs:
        convert(source, out, fields=["x:image", "label"])
        dataset, with_pillow = ShardDataset(out), PillowRows(source)
        agree(dataset[2345]["x"], with_pillow[2345]["x"], "Pillow")
        files = ShardDataset(out, decode_images=False).column("x")
        trials = {
            "ours": lambda: rate(ShardLoader(dataset, 64)),
            "h5py": lambda: rate(stock(with_pillow, 64, 2)),
            "alone": lambda: jpeg_decoder_alone(files, 64),
            "memory": lambda: memory_growth(ShardLoader(dataset, 64, workers=2)),
        }
        if peers.is_installed("litdata"):
            trials["litdata"] = peers.litdata_jpegs(out, theirs, 64)
        found = in_turns(trials, setup.repeat, source, out, theirs)
    yield more("JPEGs of 224 x 224, against h5py + Pillow", found["ours"], found["h5py"], 2.8)
    yield more("the same, against the decoder alone", found["ours"], found["alone"], 0.85)
    if "litdata" in found:
        yield more("the same, against litdata with that decoder", found["ours"], found["litdata"], 1)
    yield Row("growth of 2 workers' private memory over 5 epochs of those", found["memory"], " MiB", most=10)


def two_cameras(setup: Setup) -> Iterator[Row]:
    with setup.output("npy", on_disk=True) as out:
        convert(workloads.recordings(setup.data), out, fields=["top:image", "wrist:image", "label"])
        stored = ShardDataset(out, decode_images=False)
        files = [*stored.column("top"), *stored.column("wrist")]
        loader = ShardLoader(Windows(ShardDataset(out), 2), 8)
        trials = {"ours": lambda: 4 * rate(loader, 1.5), "alone": lambda: jpeg_decoder_alone(files, 32)}
        rates = in_turns(trials, setup.repeat, out)
        size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    yield more("JPEGs of 480 x 640 from two cameras, in Windows, against the decoder alone", *rates.values(), 0.85)
    yield Row("what that output adds to its JPEGs", np.array([100 * size / sum(map(len, files)) - 100]), "%", most=2)


def images_from_zarr(setup: Setup) -> Iterator[Row]:
    def start() -> Callable[[], int]:
        decompressor = zstandard.ZstdDecompressor()
        pairs = zip(itertools.cycle(chunks), itertools.cycle(np.empty((128, 3, 128, 128), np.uint8)))

        def decode() -> int:
            chunk, pixels = next(pairs)
            decompressor.stream_reader(chunk, len(chunk)).readinto(pixels)
            return 1

        return decode

    with setup.output("out.zarr", on_disk=True) as out:
        convert(workloads.images(setup.data, 2), out)
        compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        chunks = [compress(image.tobytes()) for image in ShardDataset(out).column("x")]
        loader = ShardLoader(ShardDataset(out), 128)
        trials = {
            "ours": lambda: rate(loader),
            "alone": lambda: on_two_threads(start),
            "gil": lambda: gil_share(ShardDataset(out), 128),
            "first": lambda: float(subprocess.check_output([sys.executable, "-c", FIRST_BATCH, out])),
            "memory": lambda: memory_growth(ShardLoader(ShardDataset(out), 128, workers=2)),
        }
        found = in_turns(trials, setup.repeat, out)
    yield more("images from Zarr, against the decoder alone", found["ours"], found["alone"], 0.85)
    yield Row("the share of their time that holds the GIL", found["gil"], "%", most=10)
    yield Row("the time to the first batch of those", found["first"], " s", most=2)
    yield Row("growth of 2 workers' private memory over 5 epochs of those", found["memory"], " MiB", most=10)


def random_boxes(rng: np.random.Generator, count: int) -> list[tuple[Any, ...]]:
    corners = rng.integers(0, 256 - BOX + 1, (count, 3)).tolist()
    return [(int(rng.integers(4)), *(slice(start, start + BOX) for start in corner)) for corner in corners]


class H5pyPatches:
    def __init__(self, source: Path) -> None:
        self._path = source / "0.h5"
        self._boxes = random_boxes(np.random.default_rng(0), 10_000)

    @functools.cached_property
    def _volumes(self) -> h5py.Dataset:
        return h5py.File(self._path)["x"]

    def __len__(self) -> int:
        return len(self._boxes)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"x": self._volumes[self._boxes[index]]}


def patches_from_tiles(setup: Setup) -> Iterator[Row]:
    import blosc2

    def sliced(volumes: Any) -> Iterator[dict[str, Any]]:
        while True:
            yield {"x": np.stack([volumes[box] for box in random_boxes(rng, 8)])}

    def start_blosc2() -> Callable[[], int]:
        batches = sliced(blosc2.open(str(theirs / "x.b2nd"), dparams={"nthreads": 1}))
        return lambda: len(next(batches)["x"])

    source, rng = workloads.scans(setup.data), np.random.default_rng(0)
    with setup.output("out.zarr", on_disk=True) as out, setup.output("blosc2", on_disk=True) as theirs:
        convert(source, out, chunk_shape=TILES[1])
        theirs.mkdir()
        with h5py.File(source / "0.h5") as file:
            volumes = file["x"][:]
        settings = {"codec": blosc2.Codec.LZ4, "clevel": 5}
        blosc2.asarray(
            volumes, chunks=(1, 256, 256, 256), blocks=(1, 32, 32, 32), cparams=settings, urlpath=str(theirs / "x.b2nd")
        )
        patches = Patches(ShardDataset(out), (BOX,) * 3)
        patch = patches[len(patches) // 5]
        agree(patch["x"], volumes[(0, *(slice(start, start + BOX) for start in patch["_corner"]))], "h5py")
        trials = {
            "ours": lambda: rate(ShardLoader(patches, 8, epoch_size=100_000), key="x"),
            "gil": lambda: gil_share(patches, 8, epoch_size=100_000),
            "h5py": lambda: rate(stock(H5pyPatches(source), 8, 2), key="x"),
            "tensorstore": lambda: peers.tensorstore_patches(out / "x"),
            "blosc2": lambda: in_two_processes(start_blosc2),
        }
        found = in_turns(trials, setup.repeat, source, out, theirs)
    yield more("patches from tiles, against h5py on gzip", found["ours"], found["h5py"], 6)
    yield more("the same, against tensorstore", found["ours"], found["tensorstore"], 1.5)
    yield more("the same, against blosc2's own format", found["ours"], found["blosc2"], 0.9)
    yield Row("the share of their time that holds the GIL", found["gil"], "%", most=10)


def converting_compressed(setup: Setup) -> Iterator[Row]:
    source = workloads.jpegs(setup.data, 16)
    with setup.output("ours") as out:
        trials = {cast: afresh(converting(source, out, "-j", 2, "-f", f"x:{cast}"), out) for cast in ("image", "bytes")}
        times = in_turns(trials, setup.repeat, source)
    yield faster("converting 32,000 JPEGs with :image, against :bytes", *times.values(), 0.9)
    with setup.output("ours.zarr") as ours, setup.output("theirs.zarr") as theirs:
        times = beside(setup, workloads.scans(setup.data), ours, TILES, "dask_tiles", theirs)
        agree(zarr.open_array(ours / "x")[3], zarr.open_array(theirs / "x")[3], "dask and zarr")
    yield faster("converting into tiles, against dask.array + zarr-python", *times, 2)


BENCHMARKS = [small_jpegs, two_cameras, images_from_zarr, patches_from_tiles, converting_compressed]
