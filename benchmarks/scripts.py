"""The conversion scripts that people write. Each runs as its own process: `scripts.py NAME SRC OUT`."""

import multiprocessing
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

SHARD_BYTES = 64 << 20
STEP = 500  # images in a slice that is resized


def sources(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.h5"), key=lambda path: int(path.stem))


def parts(source: Path, out: Path) -> list[tuple[Path, str, slice, Path]]:
    """Slices of about a shard, cut at chunk boundaries."""
    found = []
    for number, path in enumerate(sources(source)):
        with h5py.File(path) as file:
            for name, dataset in file.items():
                (out / name).mkdir(parents=True, exist_ok=True)
                chunk = dataset.chunks[0] if dataset.chunks else 1
                step = max(1, SHARD_BYTES * len(dataset) // dataset.nbytes // chunk) * chunk
                for start in range(0, len(dataset), step):
                    found.append((path, name, slice(start, start + step), out / name / f"{number:05}-{start:09}.npy"))
    return found


def save(path: Path, name: str, rows: slice, target: Path) -> None:
    with h5py.File(path) as file:
        np.save(target, file[name][rows])


def in_a_pool(function: Callable[..., None], calls: list[Any]) -> None:
    with multiprocessing.get_context("fork").Pool(2) as processes:
        processes.starmap(function, calls, chunksize=1)


def pool(source: Path, out: Path) -> None:
    in_a_pool(save, parts(source, out))


def dask_zarr(source: Path, out: Path) -> None:
    """To the same shards, chunks and codec as ours."""
    import dask.array as da
    import zarr

    files = [h5py.File(path) for path in sources(source)]
    group = zarr.create_group(out)
    for name, first in list(files[0].items()):  # the live iterator holds h5py's lock
        row = first.nbytes // len(first)
        chunk = max(1, (16 << 10) // row)
        shard = (SHARD_BYTES // row // chunk * chunk, *first.shape[1:])
        values = da.concatenate([da.from_array(file[name], chunks=shard) for file in files]).rechunk(shard)
        codec = zarr.codecs.ZstdCodec(level=1, checksum=True)
        target = group.create_array(
            name, shape=values.shape, dtype=values.dtype, chunks=(chunk, *shard[1:]), shards=shard, compressors=codec
        )
        da.store(values, target, lock=False)


def dask_tiles(source: Path, out: Path) -> None:
    """To the same tiles and codec as ours, with a shard for each volume."""
    import dask.array as da
    import zarr

    volumes = h5py.File(source / "0.h5")["x"]
    shard = (1, *volumes.shape[1:])
    codec = zarr.codecs.BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")
    target = zarr.create_group(out).create_array(
        "x", shape=volumes.shape, dtype=volumes.dtype, chunks=(1, 32, 32, 32), shards=shard, compressors=codec
    )
    da.store(da.from_array(volumes, chunks=shard), target, lock=False)


def read_traces(source: Path, out: Path) -> None:
    """Only reads: it writes nothing."""
    with h5py.File(source / "0.h5") as file:
        group = file["data"]
        for name in group:
            group[name][()]


def _save_crops(path: Path, out: Path) -> None:
    with h5py.File(path) as file:
        both = file["data_id"][:, :4000, 2:258]  # one read, so that no chunk is decoded twice
    np.save(out / f"x{path.stem}.npy", both[1:])
    np.save(out / f"y{path.stem}.npy", both[:1])


def crops(source: Path, out: Path) -> None:
    out.mkdir()
    in_a_pool(_save_crops, [(path, out) for path in sources(source)])


def resize(sample: dict[str, Any]) -> dict[str, Any]:
    from PIL import Image

    picture = Image.merge("RGB", [Image.fromarray(channel) for channel in sample["x"]])
    small = picture.resize((64, 64), Image.Resampling.BILINEAR)
    return {"x": np.asarray(small).transpose(2, 0, 1), "label": sample["label"]}


def _save_slice(path: Path, start: int, out: Path) -> None:
    with h5py.File(path) as file:
        images, labels = file["x"][start : start + STEP], file["label"][start : start + STEP]
    results = [resize({"x": image, "label": label}) for image, label in zip(images, labels, strict=True)]
    for name in ("x", "label"):
        np.save(out / f"{name}-{path.stem}-{start:08}.npy", np.stack([result[name] for result in results]))


def resize_in_a_pool(source: Path, out: Path) -> None:
    out.mkdir()
    slices = []
    for path in sorted(source.glob("*.h5")):
        with h5py.File(path) as file:
            slices += [(path, start, out) for start in range(0, len(file["label"]), STEP)]
    in_a_pool(_save_slice, slices)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
