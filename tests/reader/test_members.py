"""A dataset shows what docs/python.md describes, and nothing of its inside."""

import numpy as np
import pytest
from support import write

from h5convert import Concat, Patches, ShardDataset, Windows, convert

COMMON = {"take", "column", "lengths", "compute_stats", "fields", "enums", "transform", "as_tuple"}
OF_AN_OUTPUT = {"attrs", "field_attrs", "stats", "splits", "arrays", "segments", "select", "join", "split"}
DATASETS = {
    "ShardDataset": (lambda ds: ds, OF_AN_OUTPUT),
    "view": (lambda ds: ds.select(rows=[1]).join({"_index": [1], "y": [7]}, on="_index"), OF_AN_OUTPUT),
    "Windows": (lambda ds: Windows(ds, 2), {"dataset"}),
    "Patches": (lambda ds: Patches(ds, 2), {"dataset"}),
    "Concat": (lambda ds: Concat([ds, ds]), {"datasets"}),
}


@pytest.mark.parametrize("kind", DATASETS)
def test_a_dataset_shows_only_its_documented_members(tmp_path, kind):
    convert(write(tmp_path / "a.h5", {"x": np.zeros((4, 3))}), tmp_path / "out")
    make, own = DATASETS[kind]
    dataset = make(ShardDataset(tmp_path / "out"))
    dataset[0]  # in case reading adds some
    assert {name for name in dir(dataset) if not name.startswith("_")} == COMMON | own
