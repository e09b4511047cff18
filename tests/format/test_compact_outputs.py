"""Outputs with images, tiles, links or --where open in every later release. Never regenerate those in outputs/2."""

import io
import json
import os
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image
from support import REPOSITORY, cli_json

from h5convert import Patches, ShardDataset

OUTPUTS = REPOSITORY / "tests/outputs/2"
MODIFIED = 1_700_000_000 * 10**9  # of the sources in outputs/2/raw when they were linked. git keeps no times
FILES = ["0.h5", "1.h5"]
TILES = {"format": "zarr", "chunk_shape": {"volume": (2, 3, 4)}}
OPTIONS = {
    "images": {"fields": ["jpeg:image", "bgr=jpeg:image-bgr", "png:image", "pixels"], "codec": {"pixels": "png"}},
    "tiles": {"fields": ["volume"], **TILES},
    "ragged-tiles": {"fields": ["volume"], "sample": "segment", "ragged": True, **TILES},
    "linked": {"fields": ["pixels", "volume", "late=volume[:, 1:]", "jpeg:image", "kept=@kept"], "link": True},
    "filtered": {"fields": ["pixels"], "where": ["@kept"]},
}
"""What each was converted with, from outputs/2/raw."""


@pytest.fixture
def outputs(tmp_path):
    for name in [*OPTIONS, "raw"]:
        shutil.copytree(OUTPUTS / name, tmp_path / name)
    for name in FILES:
        os.utime(tmp_path / "raw" / name, ns=(MODIFIED, MODIFIED))
    return tmp_path


def stored(name, file):
    with h5py.File(OUTPUTS / "raw" / file) as source:
        return source[name][()]


def rows(name):
    return np.concatenate([stored(name, file) for file in FILES])


def decoded(name):
    return [np.asarray(Image.open(io.BytesIO(row.tobytes()))) for row in rows(name)]


def test_each_lists_the_features_that_a_reader_must_know():
    found = {name: json.loads((OUTPUTS / name / "manifest.json").read_text()).get("features") for name in OPTIONS}
    assert found == {
        "images": ["images"],
        "tiles": ["tiles"],
        "ragged-tiles": ["tiles"],
        "linked": ["images", "linked"],
        "filtered": None,
    }


@pytest.mark.parametrize("name", OPTIONS)
def test_each_has_its_checksums(outputs, name):
    assert cli_json("verify", outputs / name)["ok"]


def test_images_read_whole(outputs):
    ds = ShardDataset(outputs / "images")
    np.testing.assert_array_equal(ds.column("jpeg"), decoded("jpeg"), strict=True)
    np.testing.assert_array_equal(ds.column("bgr"), np.flip(decoded("jpeg"), -1), strict=True)
    np.testing.assert_equal(ds.column("png"), decoded("png"))
    np.testing.assert_array_equal(ds.column("pixels"), rows("pixels"), strict=True)


def test_tiles_read_whole_and_in_boxes(outputs):
    dense, ragged = ShardDataset(outputs / "tiles"), ShardDataset(outputs / "ragged-tiles")
    np.testing.assert_array_equal(dense.column("volume"), rows("volume"), strict=True)
    np.testing.assert_equal(ragged.column("volume"), [stored("volume", file) for file in FILES])
    np.testing.assert_array_equal(Patches(dense, (2, 3, 4))[-1]["volume"], rows("volume")[-1, -2:, -3:, -4:])


def test_linked_fields_read_whole(outputs):
    ds = ShardDataset(outputs / "linked")
    expected = {"pixels": rows("pixels"), "volume": rows("volume"), "late": rows("volume")[:, 1:]}
    for field, values in (expected | {"jpeg": decoded("jpeg"), "kept": [False] * 3 + [True] * 2}).items():
        np.testing.assert_array_equal(ds.column(field), values)


def test_a_filtered_output_reads_whole_and_has_its_count(outputs):
    np.testing.assert_array_equal(ShardDataset(outputs / "filtered").column("pixels"), stored("pixels", "1.h5"))
    assert cli_json("info", outputs / "filtered")["filtered"] == 1
