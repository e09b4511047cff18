"""Train a small classifier from shards: `python train.py FOLDER`."""

import sys
from pathlib import Path

import h5py
import numpy as np
import torch

from h5convert import ShardDataset, ShardLoader, convert


def make_sources(folder: Path) -> None:
    """Four files of noisy images, each with a bright row where its label says."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for number in range(4):
        images, labels = rng.integers(0, 128, (1000, 16, 16), np.uint8), rng.integers(0, 10, 1000, np.uint8)
        images[np.arange(1000), labels] += 40
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.create_dataset("image", data=images, compression="gzip")
            file["label"] = labels


def main(folder: Path) -> None:
    make_sources(folder / "raw")
    convert(folder / "raw", folder / "shards", fields=["image", "label:int64"], stats=["image"])
    dataset = ShardDataset(folder / "shards", as_tuple=True)
    training, validation = dataset.split([3, 1], by="segment")  # three files and one
    mean, std = training.stats["image"]["mean"], training.stats["image"]["std"]

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    loader = ShardLoader(training, batch_size=128)
    for epoch in range(4):
        losses = []
        for images, labels in loader:
            loss = torch.nn.functional.cross_entropy(model((images - mean) / std), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        right = sum(
            int((model((images - mean) / std).argmax(1) == labels).sum())
            for images, labels in ShardLoader(validation, batch_size=500, shuffle=False)
        )
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}, validation accuracy {right / len(validation):.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
