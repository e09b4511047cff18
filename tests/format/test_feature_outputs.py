"""Outputs with each feature open in every later release. Never regenerate those in outputs/2."""

import json

import h5py
import numpy as np
import pytest
from support import REPOSITORY, cli_json, published

from h5convert import H5ConvertError, ShardDataset, convert

OUTPUTS = REPOSITORY / "tests/outputs/2"
LENGTHS = [4, 1, 5]  # of the files
FILE = np.repeat(np.arange(3), LENGTHS)
ROW = np.concatenate([np.arange(length) for length in LENGTHS])
COUNTS = np.array(
    [[(row + 1) * (column % (row + 2) == 1) * (row != 3) for column in range(7)] for row in range(10)], "f4"
)
LABEL = np.arange(10, dtype="i2") * 3
TEXT = ["é" * row for row in range(10)]


def prepare(sample):
    return {"doubled": sample["label"] * 2, "steps": np.arange(sample["label"] % 4, dtype="u1"), "text": sample["text"]}


COMMON = {"fields": ["counts", "label", "text", "task=@task"], "shard_size": 96, "jobs": 1}
OPTIONS = {
    "sparse-npy": COMMON,
    "sparse-zstd": COMMON | {"format": "zarr", "chunk_size": 24},
    "shuffled": COMMON | {"shuffle": True, "seed": 1},
    "transformed": COMMON | {"transform": "test_feature_outputs:prepare"},
    "splits": COMMON | {"fields": ["label"]},
    "lookups": COMMON | {"fields": ["label", "shared=text[_row // 2]"], "shuffle": True},
}
SPLIT_FILES = {"train": "train.h5", "test": "test.h5", "other": "extra.h5"}  # what "splits" called 0.h5, 1.h5 and 2.h5


def write_sources(folder):
    """What the outputs were converted from, with OPTIONS."""
    folder.mkdir()
    for number in range(len(LENGTHS)):
        own = number == FILE
        counts = COUNTS[own]
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file.update(label=LABEL[own], text=[TEXT[row] for row in np.flatnonzero(own)])
            file.attrs["task"] = 10 + number
            group = file.create_group("counts")
            offsets = np.append(0, np.count_nonzero(counts, axis=1).cumsum())
            group.update(data=counts[counts != 0], indices=counts.nonzero()[1], indptr=offsets)
            group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": counts.shape})


def manifest_of(name):
    return json.loads((OUTPUTS / name / "manifest.json").read_text())


def test_each_lists_the_features_that_a_reader_must_know():
    found = {name: (manifest_of(name)["format_version"], manifest_of(name).get("features")) for name in OPTIONS}
    assert found == {
        "sparse-npy": (2, ["sparse"]),
        "sparse-zstd": (2, ["sparse"]),
        "shuffled": (2, ["shuffled", "sparse"]),
        "transformed": (1, None),
        "splits": (2, ["splits"]),
        "lookups": (2, ["shuffled", "lookups"]),
    }


@pytest.mark.parametrize("name", ["sparse-npy", "sparse-zstd", "shuffled"])
def test_sparse_and_shuffled_outputs_read_whole(name):
    ds = ShardDataset(OUTPUTS / name)
    place = ds.column("_source_index") if name == "shuffled" else np.arange(10)
    assert sorted(place) == list(range(10))
    assert (place != np.arange(10)).any() == (name == "shuffled")
    for field, values in {"counts": COUNTS, "label": LABEL, "task": 10 + FILE, "_segment": FILE, "_row": ROW}.items():
        np.testing.assert_array_equal(ds.column(field), values[place], strict=True)
    assert ds.column("text") == [TEXT[row] for row in place]
    assert [segment.file for segment in ds.segments] == ["0.h5", "1.h5", "2.h5"]


def test_a_transformed_output_reads_whole():
    ds = ShardDataset(OUTPUTS / "transformed")
    expected = [prepare({"label": label, "text": text}) for label, text in zip(LABEL, TEXT, strict=True)]
    np.testing.assert_equal([dict(ds[row]) for row in range(len(ds))], expected)
    np.testing.assert_array_equal(ds.column("_segment"), FILE)


def test_an_output_with_splits_reads_whole_and_by_split():
    out = OUTPUTS / "splits"
    whole = ShardDataset(out, split="all")
    np.testing.assert_array_equal(whole.column("label"), LABEL, strict=True)
    assert whole.splits == dict(zip(SPLIT_FILES, LENGTHS, strict=True))
    assert [segment.file for segment in whole.segments] == list(SPLIT_FILES.values())
    for number, split in enumerate(SPLIT_FILES):
        np.testing.assert_array_equal(ShardDataset(out, split=split).column("label"), LABEL[number == FILE])
    with pytest.raises(H5ConvertError, match=r"train.*test.*other"):
        ShardDataset(out)
    assert cli_json("verify", out)["ok"]


def test_an_output_with_a_lookup_reads_whole_and_with_numpy_alone():
    ds, manifest = ShardDataset(OUTPUTS / "lookups"), manifest_of("lookups")
    place = ds.column("_source_index")
    rows = np.arange(10) - ROW + ROW // 2
    np.testing.assert_array_equal(ds.column("label"), LABEL[place], strict=True)
    assert ds.column("shared") == [TEXT[row] for row in rows[place]]
    table = manifest["tables"][f"lookups/{manifest['fields']['shared']['folder']}"]
    stored = [np.load(path) for path in sorted((OUTPUTS / "lookups" / table["folder"]).glob("*.npy"))]
    np.testing.assert_array_equal(np.concatenate(stored), rows)
    assert cli_json("verify", OUTPUTS / "lookups")["ok"]


def test_numpy_alone_reads_a_sparse_and_shuffled_output():
    manifest = manifest_of("shuffled")

    def shards(column, part=""):
        folder = OUTPUTS / "shuffled" / column["folder"] / part
        return [np.load(folder / f"{number:08}.npy") for number in range(len(column["shards"]))]

    column = manifest["fields"]["counts"]
    rows = []
    for values, indices, offsets in zip(
        *(shards(column, part) for part in ("values", "indices", "offsets")), strict=True
    ):
        dense = np.zeros((len(offsets) - 1, *column["encoding"]["shape"]), column["encoding"]["dtype"])
        dense[np.repeat(np.arange(len(dense)), np.diff(offsets)), indices] = values
        rows.extend(dense)
    place = np.concatenate(shards(manifest["tables"]["source_index"]))
    np.testing.assert_array_equal(rows, COUNTS[place], strict=True)

    first_samples = np.concatenate(shards(manifest["tables"]["segments"]))[:, 0]
    segment = first_samples.searchsorted(place, "right") - 1
    assert manifest["fields"]["task"]["per"] in ("segment", "root")  # which are the same here
    np.testing.assert_array_equal(np.concatenate(shards(manifest["fields"]["task"]))[segment], 10 + FILE[place])


@pytest.mark.parametrize("name", ["sparse-npy", "shuffled"])
def test_the_same_sources_still_give_the_same_shards(tmp_path, name):
    write_sources(tmp_path / "raw")
    convert(tmp_path / "raw", tmp_path / "out", keep="@*", **OPTIONS[name])
    now, then = published(tmp_path / "out"), published(OUTPUTS / name)
    del now["manifest.json"], then["manifest.json"]
    assert now == then
