"""A resize, and the script that one would write to apply it once: `python resizing.py SRC OUT`."""

import multiprocessing
import sys
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image

STEP = 500  # images in a slice


def resize(sample: dict[str, Any]) -> dict[str, Any]:
    picture = Image.merge("RGB", [Image.fromarray(channel) for channel in sample["x"]])
    small = picture.resize((64, 64), Image.Resampling.BILINEAR)
    return {"x": np.asarray(small).transpose(2, 0, 1), "label": sample["label"]}


def _save_slice(path: Path, start: int, out: Path) -> None:
    with h5py.File(path) as file:
        images, labels = file["x"][start : start + STEP], file["label"][start : start + STEP]
    results = [resize({"x": image, "label": label}) for image, label in zip(images, labels, strict=True)]
    for name in ("x", "label"):
        np.save(out / f"{name}-{path.stem}-{start:08}.npy", np.stack([result[name] for result in results]))


def main(source: Path, out: Path) -> None:
    out.mkdir()
    slices = []
    for path in sorted(source.glob("*.h5")):
        with h5py.File(path) as file:
            slices += [(path, start, out) for start in range(0, len(file["label"]), STEP)]
    with multiprocessing.Pool(2) as pool:
        pool.starmap(_save_slice, slices, 1)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
