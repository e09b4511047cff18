"""Outputs on disk hold the keys of their shards. If a key changes, every such shard is written again."""

import h5py
import numpy as np
import pytest

from h5convert.common.digests import digest
from h5convert.events import Silent
from h5convert.execute.pools import LocalWorkers
from h5convert.execute.survey import make_plan, preflight, scan_sources
from h5convert.hdf5.find.discover import discover
from h5convert.model.labels import Declarations
from h5convert.model.options import Options
from h5convert.model.selector import Selector

ODD = "it's \"é\\\t🙂"
EPISODES = {"sample": "segment", "ragged": True}

# For each selection, a digest of the keys that the first release gave all its shards and tables.
RELEASED = [
    ({}, None, "dca9c2afb3b8489a"),
    ({}, "zstd:1", "f208444e2b9f8afa"),
    ({"fields": ["x[::-2, 1]", "y=x[1::2, None]:float32", "@label"]}, None, "3608987d8e5d78e5"),
    ({"fields": "x", "segments": "axis"}, None, "8f73ec77c6466661"),
    ({"fields": ["x", "text"], "segments": "lengths:lengths"}, "zstd:1", "8ddff4150661ed7f"),
    (
        {"fields": ["x[::-1]", "y=x[None, *, 0]", "text"], "segments": "lengths:lengths", **EPISODES},
        None,
        "359e9da176e53d0a",
    ),
    ({"fields": "x", "segments": "offsets:ranges", **EPISODES}, None, "41ff40efda3b4261"),
]


def keys_digest(folder, selection, codec):
    source = folder / f"{ODD}.h5"
    with h5py.File(source, "w") as file:
        file["x"] = np.arange(36, dtype="<i2").reshape(12, 3)
        file["text"] = np.array([b"x" * n for n in range(12)], h5py.string_dtype())
        file["it's"] = np.zeros(12, [(ODD, "<f4"), ("b", "u1")])
        file["lengths"] = [3, 0, 1, 2, 1, 5]
        file["ranges"] = [[0, 2], [3, 5], [5, 7], [10, 12]]
        file.attrs["label"] = ODD
    selector = Selector(**selection)
    options = Options(selector, "zarr" if codec else "npy", codec, 64, 16 if codec else 0)
    found = discover([str(source)], selector)
    with LocalWorkers(1) as workers:
        survey = preflight(scan_sources(found, selector, workers, Silent()), selector, False, declared=Declarations())
        plan = make_plan(survey, found.names, options, workers)
    return digest(" ".join(key for column in plan.columns for key in column.keys({str(source): "stamp"})))


@pytest.mark.parametrize(("selection", "codec", "released"), RELEASED)
def test_keys_are_those_of_the_first_release(tmp_path, selection, codec, released, tuning):
    assert keys_digest(tmp_path, selection, codec).startswith(released)
