"""Draws the README's chart from the rates in docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
OURS, THEIRS = 0, 1  # the two rates of a row
BLUE, GREY = "#1f6feb", "#9aa4af"

# For each panel, its bars: the label, the row of the tables, and which of that row's rates.
PANELS = {
    "Images of 48 KiB, uncompressed": [
        ("h5convert, npy", "ShardLoader on npy, against h5py on gzip", OURS),
        ("h5py", "ShardLoader on npy, against h5py on contiguous data", THEIRS),
        ("Lance", "ShardLoader on npy, against lance", THEIRS),
        ("granular", "ShardLoader on npy, against granular", THEIRS),
        ("litdata", "ShardLoader on npy, against litdata", THEIRS),
    ],
    "The same images, compressed": [
        ("h5convert, Zarr", "ShardLoader on npy, against ShardLoader on Zarr", THEIRS),
        ("h5convert, --link", "ShardLoader on npy, against ShardLoader on linked gzip", THEIRS),
        ("h5py, gzip", "ShardLoader on npy, against h5py on gzip", THEIRS),
    ],
    "64³ patches of compressed volumes": [
        ("h5convert, tiles", "patches from tiles, against h5py on gzip", OURS),
        ("blosc2", "the same, against blosc2's own format", THEIRS),
        ("tensorstore", "the same, against tensorstore", THEIRS),
        ("h5py, gzip", "patches from tiles, against h5py on gzip", THEIRS),
    ],
    "Compressed single cells, in sparse batches": [
        ("h5convert, Zarr", "sparse batches from Zarr, against annbatch at its best", OURS),
        ("annbatch", "sparse batches from Zarr, against annbatch at its best", THEIRS),
    ],
}


def published_rates() -> dict[str, tuple[float, ...]]:
    rows = re.findall(
        r"(?m)^\| (.*?) \|.*\| ([\d,.]+) against ([\d,.]+) samples/s \|$", (DOCS / "benchmarks.md").read_text()
    )
    return {name: tuple(float(rate.replace(",", "")) for rate in rates) for name, *rates in rows}


def draw() -> None:
    rates = published_rates()
    figure = Figure(figsize=(9.6, 3.7), layout="constrained")
    figure.suptitle("Shuffled samples a second, on 2 cores", fontweight="bold")
    for axes, (title, bars) in zip(figure.subplots(2, 2).flat, PANELS.items(), strict=True):
        speeds = dict(sorted(((label, rates[row][side]) for label, row, side in bars), key=lambda bar: bar[1]))
        colours = [BLUE if label.startswith("h5convert") else GREY for label in speeds]
        axes.bar_label(axes.barh(list(speeds), list(speeds.values()), color=colours), fmt="{:,.0f}", padding=3)
        axes.set(xlim=(0, 1.2 * max(speeds.values())), ylim=(len(bars) - 5.5, len(bars) - 0.5), xticks=[])
        axes.set_title(title, loc="left", fontsize="medium")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": "h5convert", "svg.fonttype": "none"}):  # a small file that repeats
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw()
