"""Layouts that declare nothing, each with its right reading. The measures must pass them all."""

from typing import NamedTuple

import h5py
import numpy as np
from support import write


class Known(NamedTuple):
    files: dict  # by name, and by path: a shape of float32, a dtype and a shape, or values
    samples: int
    shapes: list  # of a sample's fields, in any order
    attrs: dict | None = None  # by path, for the only file
    goes_by_names: bool = False  # as splits, pairs and flags do
    splits: dict | None = None  # the samples of each, if the names say so


def build(known, rename=lambda name: name):
    for file, datasets in known.files.items():
        arrays = {rename(path): values_of(each) for path, each in datasets.items()}
        path = write(f"raw/{rename(file)}.h5", arrays)
        if known.attrs:
            with h5py.File(path, "r+") as opened:
                for holder, attrs in known.attrs.items():
                    opened[rename(holder)].attrs.update(attrs)


def values_of(given):
    if not isinstance(given, tuple):
        return given
    dtype, *shape = given if given and isinstance(given[0], str) else ("f4", *given)
    return np.zeros(shape, dtype)


def one(datasets, *right, **options):
    return Known({"a": datasets}, *right, **options)


def files(count, make, *right, **options):
    return Known({f"part{number}": make(number) for number in range(count)}, *right, **options)


def groups(count, make, *right, beside=(), **options):
    datasets = {f"data/g{number}/{name}": each for number in range(count) for name, each in make(number).items()}
    return one(datasets | dict(beside), *right, **options)


def siblings(count, make, *right, **options):
    return one({f"data/d{number}": make(number) for number in range(count)}, *right, **options)


def tiles(images, masks):
    inputs = {f"img/image_{number}": {"img": (32, 32, 14)} for number in images}
    return inputs | {f"mask/mask_{number}": {"mask": ("u1", 32, 32)} for number in masks}


N = None
SIDES = [(64, 54), (64, 58), (56, 38)]
CAMERA = {"rgb": (8, 8, 3), "depth": (8, 8)}
TRACES = [f"{'quake/local' if n < 40 else 'other/noise'}/{'ABC'[n % 3]}X_{n:04}" for n in range(50)]
STATIONS = {"quay": 29, "mill": 13, "ridge": 38, "ford": 18, "moor": 22}
SERIES = [(station, name) for station in STATIONS for name in ("flow", "level", "rain")]


def molecule(name, conformers, atoms, extras=()):
    members = {"z": ("i2", atoms), "xyz": (conformers, atoms, 3), "e": (conformers,)}
    members |= dict.fromkeys(extras, (conformers, atoms, 9))
    return {f"{name}/{member}": each for member, each in members.items()}


KNOWN = {
    # Flat rows
    "images and labels": one({"x": (90, 3, 8, 8), "y": ("i8", 90), "names": [b"cat", b"dog"]}, 90, [(3, 8, 8), ()]),
    "one array": one({"x": (90, 32, 32)}, 90, [(32, 32)]),
    "a square table with labels": one({"x": (40, 40), "y": ("i8", 40)}, 40, [(40,), ()]),
    "images and masks": one({"x": (40, 32, 32), "y": ("u1", 40, 32, 32)}, 40, [(32, 32)] * 2),
    "five variables": one(dict.fromkeys("uvwpq", (30, 16, 16)), 30, [(16, 16)] * 5),
    "spectra and their wavelengths": one({"x": (20, 900), "w": np.linspace(1, 2, 900)}, 20, [(900,)]),
    "a mean image": one({"x": (9, 3, 8, 8), "mean": (3, 8, 8), "y": ("i8", 9)}, 9, [(3, 8, 8), ()]),
    "centroids": one({"x": (90, 40), "centres": (8, 40)}, 90, [(40,)]),
    "a wide table": one({f"c{n}": ("f8", 500) for n in range(50)}, 500, [()] * 50),
    "twelve channels": one({"x": (9, 4, 4)} | {f"c{n}": (9, 3) for n in range(12)}, 9, [(4, 4)] + [(3,)] * 12),
    "a group for each camera": groups(3, lambda n: {"rgb": (9, 4, 4)}, 9, [(4, 4)] * 3 + [(7,)], beside={"a": (9, 7)}),
    "six cameras beside the actions": groups(
        6, lambda n: {"rgb": ("u1", 40, 8, 8, 3)}, 40, [(8, 8, 3)] * 6 + [(7,)], beside={"a": (40, 7)}
    ),
    "shards of hundreds of pictures with masks": files(
        9, lambda n: dict.fromkeys("xy", (300, 8, 8)), 2700, [(8, 8)] * 2
    ),
    "shards of three columns": files(4, lambda n: dict.fromkeys("abc", (200 + n,)), 806, [()] * 3),
    "episodes in flat arrays": one({"o": (60, 4), "a": (60, 2), "at": np.arange(0, 61, 5)}, 60, [(4,), (2,)]),
    "cameras of each recording": files(
        4,
        lambda n: {f"{side}/{name}": (20 + n, *row) for side in "lrtb" for name, row in CAMERA.items()},
        86,
        [*CAMERA.values()] * 4,
    ),
    "a series beside shorter coordinates": one({"t": (100,), "lat": (60,)}, 100, [()]),
    "a signal beside shorter vectors": one({"x": (1000,), "peaks": (400,), "base": (600,)}, 1000, [()]),
    "shards": files(12, lambda n: {"x": (50 - n, 6, 6), "y": ("i8", 50 - n)}, 534, [(6, 6), ()]),
    "shards without labels": files(12, lambda n: {"x": (100, 28, 28)}, 1200, [(28, 28)]),
    "shards of tokens": files(4, lambda n: dict.fromkeys(["ids", "mask"], ("i4", 300 + n, 32)), 1206, [(32,)] * 2),
    "shards of columns": files(9, lambda n: dict.fromkeys("abcde", (200 + n,)), 1836, [()] * 5),
    "a file for each episode": files(9, lambda n: {"o/i": ("u1", 40, 8, 8, 3), "a": (40, 7)}, 360, [(8, 8, 3), (7,)]),
    "patches of slides": files(9, lambda n: {"f": (30 + n, 64), "at": ("i8", 30 + n, 2)}, 306, [(64,), (2,)]),
    "slices with a mask for each scan": files(
        5,
        lambda n: {"k": ("c8", 6 + n, 4, 40, 20 + n), "m": (20 + n,), "r": (6 + n, 16, 16)},
        40,
        [(4, 40, N), (N,), (16, 16)],
    ),
    # Other axes
    "samples last": one({"x": (4, 6, 50), "y": np.arange(50) % 3}, 50, [(4, 6), ()]),
    "one-hot labels last": one({"x": (64, 300), "y": (10, 300)}, 300, [(64,), (10,)]),
    "labels in a row": one({"x": (30, 8), "y": ("i8", 1, 30)}, 30, [(8,), ()]),
    "one observation more": one({"obs": (21, 4), "action": (20, 2)}, 20, [(4,), (4,), (2,)]),
    "hits of events": one(
        {"t": (40,), "q": (40,), "first": [0, 3, 9, 20, 28, 40], "y": ("i8", 5)}, 5, [(N,), (N,), ()]
    ),
    "points of events": one(
        {"xyz": (90, 3), "q": (90,), "first": [0, *range(8, 81, 9), 90], "y": ("i8", 10)}, 10, [(N, 3), (N,), ()]
    ),
    # A file for each sample
    "a scan with many channels and its mask": files(
        4, lambda n: {"x": (12, 8, 20, 20), "y": ("u1", 8, 20, 20)}, 4, [(12, 8, 20, 20), (8, 20, 20)]
    ),
    "a picture and its mask": files(12, lambda n: {"i": SIDES[n % 3], "m": ("u1", *SIDES[n % 3])}, 12, [(N, N)] * 2),
    "pictures of one size": files(
        5, lambda n: {"i": (32, 32, 4), "m": ("u1", 32, 32, 3)}, 5, [(32, 32, 4), (32, 32, 3)]
    ),
    "channels first": files(6, lambda n: {"i": (3, 50, 20)}, 6, [(3, 50, 20)]),
    "two resolutions": files(6, lambda n: {"lr": (3, 16, 16), "hr": (3, 32, 32)}, 6, [(3, 16, 16), (3, 32, 32)]),
    "a signal and its label": files(9, lambda n: {"x": (500, 12), "y": n}, 9, [(500, 12), ()]),
    "volumes with channels": files(
        3, lambda n: {"x": (2, 5 + n, 8, 8), "y": ("u1", 5 + n, 8, 8)}, 3, [(2, N, 8, 8), (N, 8, 8)]
    ),
    "volumes of several depths": files(
        8, lambda n: {"x": (20 + n, 32, 32), "y": ("u1", 20 + n, 32, 32)}, 8, [(N, 32, 32)] * 2
    ),
    "twelve leads": files(9, lambda n: {"x": (12, 500)}, 9, [(12, 500)]),
    "sounds": files(9, lambda n: {"x": (800 + 9 * n,)}, 9, [(N,)]),
    # Groups
    "episodes": groups(11, lambda n: {"obs": (20 + n, 4), "a": (20 + n, 2)}, 275, [(4,), (2,)], beside={"m": [b"g0"]}),
    "two episodes of one length": groups(2, lambda n: {"obs": (9, 4), "a": (9,)}, 18, [(4,), ()]),
    "episodes with one observation more": groups(9, lambda n: {"o": (6 + n, 4), "a": (5 + n,)}, 81, [(4,), (4,), ()]),
    "conformers": groups(
        36, lambda n: {"z": ("u1", 5 + n % 7), "r": (20 + n, 5 + n % 7, 3), "e": (20 + n,)}, 1350, [(N,), (N, 3), ()]
    ),
    "molecules": groups(20, lambda n: {"z": ("u1", 5 + n), "r": (5 + n, 3), "e": 0.5}, 20, [(N,), (N, 3), ()]),
    "graphs": groups(
        6,
        lambda n: {"n/a": (30 + n, 20), "n/b": (30 + n, 20), "e/i": ("i8", 95 + 4 * n, 2), "t/y": n % 2},
        6,
        [(N, 20), (N, 20), (N, 2), ()],
    ),
    "cases": groups(9, lambda n: {"x": (4, 4), "y": n}, 9, [(4, 4), ()]),
    "two volumes": groups(2, lambda n: {"x": (2, 3 + n, 4), "y": (3 + n, 4)}, 2, [(2, N, 4), (N, 4)]),
    "scenes, some with a third picture": groups(
        40, lambda n: dict.fromkeys(["a", "b", "c"][: 2 + (n % 4 > 0)], (32, 32, 2)), 40, [(32, 32, 2)] * 2
    ),
    "songs, with channels first": groups(12, lambda n: {"x": (2, 900 + n), "y": (8, 900 + n)}, 12, [(2, N), (8, N)]),
    "stations, of which one lacks a series": one(
        {f"{at}/{name}": (STATIONS[at], 12) for at, name in SERIES if (at, name) != ("ford", "rain")}, 120, [(12,)] * 2
    ),
    "a large molecule with more members, and a small one": one(
        molecule("31877", 38, 23, ["moments", "tensors"]) | molecule("O.[Na+]", 8, 4), 46, [(N,), (N, 3), ()]
    ),
    "patches of events that have a label": one(
        {
            f"{700 + 13 * n}/tile_{k}/{when}": (16, 16, 2)
            for n in range(6)
            for k in range(2)
            for when in ("pre", "post")
        },
        12,
        [(16, 16, 2), (16, 16, 2), ()],
        attrs={str(700 + 13 * n): {"magnitude": 3.5 + n / 2} for n in range(6)},
        goes_by_names=True,
    ),
    # Datasets
    "three clips": siblings(3, lambda n: (800 + 9 * n,), 3, [(N,)]),
    "embeddings": siblings(200, lambda n: ("f2", 1024), 200, [(1024,)]),
    "a few embeddings": siblings(30, lambda n: (768,), 30, [(768,)]),
    "traces": siblings(12, lambda n: (60, 3), 12, [(60, 3)]),
    "sequences": siblings(20, lambda n: (30 + 7 * n, 64), 20, [(N, 64)]),
    "pictures of many sizes": siblings(5, lambda n: ("u1", 30 + 3 * n, 40 - n, 3), 5, [(N, N, 3)]),
    "traces in two nested groups": one(
        dict.fromkeys(TRACES, (60, 3)),
        50,
        [(60, 3), ()],
        attrs={path: {"p": 9.0 + n if n < 40 else ""} for n, path in enumerate(TRACES)},
    ),
    "a group for each class": one(
        {f"{c}/{c}{n}": (8, 8) for c, k in {"cat": 3, "dog": 9}.items() for n in range(k)}, 12, [(8, 8)]
    ),
    "buckets": one(
        {f"data/b{n}": (rows, 3, 20) for n, rows in enumerate([1024, 1024, 352, 300, 300])} | {"about/order": "CW"},
        3000,
        [(3, 20), ()],
    ),
    "a dataset for each class": one({"signal": (90, 8), "background": (70, 8)}, 160, [(8,), ()]),
    "equal buckets": siblings(12, lambda n: (512, 3, 20), 6144, [(3, 20), ()]),
    "labelled sequences": groups(
        6, lambda n: {"x": (30 + n, 64)}, 6, [(N, 64), ()], attrs={f"data/g{n}": {"y": n % 2} for n in range(6)}
    ),
    "two numbered buckets and their axis": one(
        {"waves/part0": (80, 3, 70), "waves/part1": (80, 3, 70), "waves/t": (70,)},
        160,
        [(3, 70), ()],
        goes_by_names=True,
    ),
    # Splits and pairs
    "a file for each class": Known(
        {name: {name: (30, 5)} for name in ("cats", "dogs")}, 60, [(5,), ()], goes_by_names=True
    ),
    "splits as files": Known(
        {
            f"ply_{name}": {"x": (n, 16, 3), "y": ("u1", n, 1)}
            for name, n in {"train0": 9, "train1": 5, "test0": 4}.items()
        },
        18,
        [(16, 3), (1,)],
        splits={"train": 14, "test": 4},
        goes_by_names=True,
    ),
    "splits as groups": one(
        {"train/x": (9, 4), "train/y": (9,), "test/x": (5, 4), "test/y": (5,)},
        14,
        [(4,), ()],
        splits={"train": 9, "test": 5},
        goes_by_names=True,
    ),
    "trainval beside test": one(
        {"trainval/x": (24, 12, 12, 3), "trainval/y": (24,), "test/x": (7, 12, 12, 3), "test/y": (7,)},
        31,
        [(12, 12, 3), ()],
        splits={"train": 24, "test": 7},
        goes_by_names=True,
    ),
    "splits as datasets": one(
        {"x_train": (9, 4), "y_train": (9,), "x_val": (5, 4), "y_val": (5,)},
        14,
        [(4,), ()],
        splits={"train": 9, "val": 5},
        goes_by_names=True,
    ),
    "paired datasets": one(
        {f"{side}/{n}": (k, k) for side, k in {"lr": 8, "hr": 16}.items() for n in range(9)},
        9,
        [(8, 8), (16, 16)],
        goes_by_names=True,
    ),
    "paired datasets of many lengths": one(
        {
            f"{name}/{100 + 7 * n}": (9 + n % 17, k)
            for name, k in {"features": 128, "boxes": 4}.items()
            for n in range(60)
        },
        60,
        [(N, 128), (N, 4)],
        goes_by_names=True,
    ),
    "paired files": Known(tiles(range(1, 13), range(1, 13)), 12, [(32, 32, 14), (32, 32)], goes_by_names=True),
    "paired files with gaps": Known(
        tiles([1, 3, 4, 5, 6], [1, 2, 3, 4, 6]), 4, [(32, 32, 14), (32, 32)], goes_by_names=True
    ),
    "paired files of splits": Known(
        {
            f"{split}_{name}": {name: (n, *row)}
            for split, n in {"train": 9, "valid": 4}.items()
            for name, row in {"x": (6, 6), "y": ()}.items()
        },
        13,
        [(6, 6), ()],
        splits={"train": 9, "val": 4},
        goes_by_names=True,
    ),
}
