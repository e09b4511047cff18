"""Make a small HDF5 file, convert it, and iterate over it in a DataLoader: `python demo.py FOLDER`."""

import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
from torch.utils.data import DataLoader

from h5convert import ShardDataset


def main(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    source, shards = folder / "images.h5", folder / "shards"
    images = np.random.default_rng(0).integers(0, 64, (2000, 3, 32, 32), np.uint8)
    with h5py.File(source, "w") as file:
        file.create_dataset("image", data=images, chunks=(250, 1, 32, 32), compression="gzip")
        file["label"] = np.arange(len(images))

    for command in (["inspect", source], ["convert", source, "-o", shards], ["verify", shards, "--source"]):
        print("\n$ h5convert", *command, flush=True)
        subprocess.run([sys.executable, "-m", "h5convert", *command], check=True)

    seen = 0
    for batch in DataLoader(ShardDataset(shards), batch_size=128, shuffle=True, num_workers=2):
        assert np.array_equal(batch["image"], images[batch["label"].numpy()])
        seen += len(batch["label"])
    print(f"\nA DataLoader with 2 workers gave {seen:,} shuffled samples, each equal to its source.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
