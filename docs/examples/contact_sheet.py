"""Draws some shapes, converts them, and makes the contact sheet of the README.

python docs/examples/contact_sheet.py docs/show.png
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

SIZE = 195
NAMES = ["circle", "star", "flower", "hexagon"]
# A figure, and the top and the bottom of its background.
COLOURS = [
    [(255, 209, 102), (38, 70, 128), (17, 138, 178)],
    [(255, 250, 240), (239, 71, 111), (255, 158, 100)],
    [(6, 214, 160), (30, 34, 66), (72, 60, 130)],
    [(239, 91, 111), (255, 236, 210), (252, 200, 170)],
    [(40, 60, 120), (168, 230, 207), (120, 200, 220)],
]


def outline(name: str, angle: np.ndarray) -> np.ndarray:
    """The distance from a shape's centre to its edge, in each direction."""
    if name == "star":
        from_tip = np.abs(angle % (2 * np.pi / 5) - np.pi / 5)
        return 0.4 / np.sin(from_tip + 0.35)
    if name == "flower":
        return 0.62 + 0.42 * np.abs(np.cos(3 * angle))
    if name == "hexagon":
        return 0.85 / np.cos(angle % (np.pi / 3) - np.pi / 6)
    return np.full_like(angle, 0.9)


def draw(name: str, colours: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A picture with its channels first."""
    y, x = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]
    centre = rng.uniform(-0.15, 0.15, 2)
    scale = rng.uniform(0.55, 0.7)
    turn = rng.uniform(0, 2 * np.pi)
    place = (x - centre[0]) + 1j * (y - centre[1])
    depth = scale * outline(name, np.angle(place) + turn) - np.abs(place)
    cover = np.clip(depth * SIZE / 3, 0, 1)

    figure, top, bottom = colours[:, :, None, None]
    background = top + (bottom - top) * (y + 1) / 2
    image = background + (figure - background) * cover
    return image.astype(np.uint8)


def main(png: Path) -> None:
    rng = np.random.default_rng(3)
    labels = np.arange(200) % len(NAMES)
    images = [draw(NAMES[label], np.array(COLOURS[row % len(COLOURS)]), rng) for row, label in enumerate(labels)]
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(Path(folder, "shapes.h5"), "w") as file:
            file["image"] = images
            file["label"] = labels
            file["class_names"] = NAMES
        for arguments in (["convert", "shapes.h5", "-o", "shards"], ["show", "shards", "--png", png]):
            subprocess.run([sys.executable, "-m", "h5convert", *arguments], cwd=folder, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
