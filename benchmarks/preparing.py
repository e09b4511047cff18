"""`--transform` and `--shuffle`, as whole processes.

The transform is Pillow's bilinear resize of each image to 64 by 64 pixels. The script beside it reads the same slices
as the other baselines, calls the same function, and saves with `np.save`, in a pool of 2. Scratch files and outputs
lie on tmpfs, but for the 1 and 10 GB, which need twice their size and lie on disk.
"""

import sys
from collections.abc import Iterator

import numpy as np

from benchmarks import resizing, workloads
from benchmarks.measure import (
    H5CONVERT,
    Row,
    Setup,
    afresh,
    agree,
    converting,
    faster,
    figure,
    in_turns,
    peak_memory,
    run,
    warmed,
)
from h5convert import ShardDataset

MEMORY = 128  # MiB
RESIZE = ["--transform", f"{resizing.__file__}:resize"]


def transform(setup: Setup) -> Iterator[Row]:
    source = workloads.images(setup.data)
    with setup.output("ours") as ours, setup.output("theirs") as theirs:
        trials = {
            "ours": afresh(converting(source, ours, *RESIZE, "-j", 2), ours),
            "script": afresh([sys.executable, resizing.__file__, source, theirs], theirs),
        }
        times = in_turns(trials, setup.repeat + 2, source)
        saved = np.concatenate([np.load(path) for path in sorted(theirs.glob("x-*.npy"))])
        agree(ShardDataset(ours).column("x"), saved, "the script")
        _, peak = peak_memory(converting(source, ours, *RESIZE, "--force", "--memory", f"{MEMORY}MiB"))
    yield faster("a resize by --transform, against a script in a pool of 2", times["ours"], times["script"], 1.2)
    yield Row(
        f"the same: peak memory with --memory {MEMORY}MiB", peak, " MiB", "summed over processes", most=MEMORY + 200
    )


def shuffle(setup: Setup) -> Iterator[Row]:
    for name, most in {"images": 2.5, "rows": 4}.items():
        source = workloads.MAIN[name](setup.data)
        with setup.output("plain") as plain, setup.output("shuffled") as shuffled:
            trials = {
                "plain": afresh(converting(source, plain, "-j", 2), plain),
                "shuffled": afresh(converting(source, shuffled, "--shuffle", "-j", 2), shuffled),
            }
            times = in_turns(trials, setup.repeat + 2, source)
            some = ShardDataset(shuffled).take(slice(0, None, 7))
            agree(some["x"], ShardDataset(plain).take(some["label"])["x"], "the plain conversion")
        detail = f"{figure(times['shuffled'])} s against {figure(times['plain'])} s"
        ratio = times["shuffled"] / times["plain"]
        yield Row(f"{name}: --shuffle, in units of a plain conversion", ratio, "x", detail, most=most)


def shuffle_growth(setup: Setup) -> Iterator[Row]:
    times, peaks = {}, {}
    for size in (1, 10):
        source = workloads.gigabytes(setup.data, size)
        with setup.output("shuffled", on_disk=True) as out:
            command = converting(source, out, "--shuffle", "--memory", f"{MEMORY}MiB")
            times[size], peaks[size] = warmed(lambda command=command: peak_memory(command), source)()
            run([*H5CONVERT, "verify", out, *["--source"] * (size == 1)])
    detail = f"{figure(times[1])} s and {figure(times[10])} s"
    yield Row("--shuffle from 1 to 10 GB: growth of the time", times[10] / times[1], "x", detail, most=12)
    detail = f"{figure(peaks[1])} MiB for 1 GB; summed over processes"
    yield Row(f"the same: peak memory with --memory {MEMORY}MiB", peaks[10], " MiB", detail, most=MEMORY + 200)


BENCHMARKS = [transform, shuffle, shuffle_growth]
