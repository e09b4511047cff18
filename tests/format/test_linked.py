"""A linked field gives what h5py reads, and what a copy gives."""

import io
import os
import pickle
import subprocess
import sys
import warnings

import h5py
import hdf5plugin
import numpy as np
import pytest
from PIL import Image
from support import cli_json, invoke, write
from torch.utils.data import DataLoader

from h5convert import H5ConvertError, Patches, ShardDataset, ShardLoader, Windows, convert, pad_collate

equal = np.testing.assert_array_equal

DTYPES = ["u1", "i2", ">i2", "u4", "i8", "f2", "f4", ">f4", ">f8", "c8", "?"]
FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"fletcher32": True},
    {"shuffle": True},
    dict(hdf5plugin.Blosc("lz4")),
    dict(hdf5plugin.Blosc("zstd", shuffle=2)),
    dict(hdf5plugin.Zstd(), shuffle=True),
    dict(hdf5plugin.LZ4()),
    dict(hdf5plugin.LZ4(nbytes=32)),
]


def pick(rng, options):
    return options[rng.integers(len(options))]


def values_of(rng, shape, dtype):
    return rng.integers(0, pick(rng, [2, 200]), shape).astype(dtype)


def store(rng, file, name, values, axis):
    """Contiguous, or in chunks that are thin along `axis`, of which some may never be written."""
    if rng.random() < 0.3:
        return file.create_dataset(name, data=values)
    chunks = [length if rng.random() < 0.7 else rng.integers(1, length + 1) for length in values.shape]
    if axis is not None:
        chunks[axis] = min(pick(rng, [1, 1, 2]), values.shape[axis])
    options = {"chunks": tuple(chunks), "fillvalue": values.dtype.type(1), **pick(rng, FILTERS)}
    dataset = file.create_dataset(name, values.shape, values.dtype, **options)
    written = slice(None) if rng.random() < 0.7 else slice(len(values) // 2)
    dataset[written] = values[written]
    return dataset


@pytest.mark.filterwarnings("ignore::h5convert.H5ConvertWarning")
@pytest.mark.parametrize("seed", range(4))
def test_linked_and_copied_values_equal_those_of_h5py(tmp_path, tuning, seed):
    rng = np.random.default_rng(seed)
    linked_fields = 0
    for trial in range(6):
        folder = tmp_path / str(trial)
        (folder / "raw").mkdir(parents=True)
        shape = rng.integers(3, 9, rng.integers(1, 5))
        axis = pick(rng, [0, 0, None, int(rng.integers(len(shape)))])
        is_ragged = len(shape) > 1 and rng.random() < 0.3
        crops = {name: [pick(rng, [":", ":", ":", "1:", "1:-1"]) for _ in shape] for name in "abc"}
        for crop in crops.values() if axis is not None else ():
            crop[axis] = [":", "1:", "::2", "::-1"][(seed + trial) % 4]
        dtypes = {name: pick(rng, DTYPES) for name in crops}
        expected = {name: [] for name in crops}
        for number in range(3):
            shape[axis or 0] += number * (axis is not None or is_ragged)
            shape[-1] += is_ragged
            settings = {"libver": pick(rng, ["earliest", "latest"]), "userblock_size": pick(rng, [0, 512])}
            with h5py.File(folder / f"raw/{number}.h5", "w", **settings) as file:
                for name, crop in crops.items():
                    whole = store(rng, file, name, values_of(rng, shape, dtypes[name]), axis)[...]
                    cut = whole[
                        tuple(slice(*(int(end) if end else None for end in each.split(":"))) for each in crop)
                    ].astype(whole.dtype.newbyteorder("="))
                    expected[name] += [cut] if axis is None else list(np.moveaxis(cut, axis, 0))
        options = {
            "fields": [f"{name}[{','.join(crop)}]" for name, crop in crops.items()],
            "ragged": is_ragged,
            "accept": "a",  # rows that were never written
            **({"sample": "segment"} if axis is None else {"axis": axis}),
        }
        report = convert(folder / "raw", folder / "linked", link=True, **options)
        convert(folder / "raw", folder / "copied", **options)
        assert sorted([*report.linked, *report.copied]) == list("abc")
        linked_fields += len(report.linked)
        linked, copied = ShardDataset(folder / "linked"), ShardDataset(folder / "copied")
        assert linked.fields == copied.fields
        rows = rng.integers(len(linked), size=20)
        for name, values in expected.items():
            for dataset in (linked, copied):
                for value, row in zip(dataset.take(rows)[name], rows, strict=True):
                    equal(value, values[row], strict=True)
            for value, each in zip(linked.column(name), values, strict=True):
                equal(value, each, strict=True)
            equal(linked[len(values) - 1][name], values[-1], strict=True)
            if values[0].ndim:
                box = [rng.integers(1, length + 1) for length in values[0].shape]
                with warnings.catch_warnings(action="ignore"):
                    patches = Patches(ShardDataset(folder / "linked", [name, "_index"]), box)
                batch = patches.take(rng.integers(len(patches), size=5))
                for patch, row, corner in zip(batch[name], batch["_index"], batch["_corner"], strict=True):
                    equal(patch, values[row][tuple(map(slice, corner, corner + box))], strict=True)
    assert linked_fields >= 6


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_each_filter_is_linked(tmp_path, options):
    values = np.random.default_rng(0).integers(9, size=(30, 40, 50), dtype="i2")
    values[7] = np.random.default_rng(0).integers(1 << 15, size=(40, 50))  # which some filters give up on
    source = write(tmp_path / "a.h5", {"x": values}, chunks=(1, 40, 50), **options)
    assert convert(source, tmp_path / "out", link=True).linked == ["x"]
    equal(ShardDataset(tmp_path / "out").column("x"), values, strict=True)


def test_what_is_copied_has_its_reason(tmp_path, out):
    values = np.arange(64 * 6, dtype="f4").reshape(64, 6)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(plain=values, text=["a"] * 64, table=np.zeros(64, [("u", "i4"), ("v", "i4")]))
        file.create_dataset("deep", data=values, chunks=(32, 6), compression="gzip")
        file.create_dataset("unfiltered", data=values, chunks=(32, 6))
        file.create_dataset("lzf", data=values, chunks=(1, 6), compression="lzf")
        file.attrs["task"] = 3
    fields = ["plain", "text", "table", "deep", "unfiltered", "lzf"]
    fields += ["narrow=plain:int16", "wide=plain:float64", "task=@task", "every=plain[:, ::2]"]
    report = convert(tmp_path / "a.h5", out, fields=fields, link=True)
    assert sorted(report.linked) == ["plain", "unfiltered", "wide"]
    words = {"text": "text", "table/u": "compound", "table/v": "compound", "deep": "32 times", "lzf": "undo lzf"}
    words |= {"narrow": "cast", "task": "segment", "every": "skips"}
    assert report.copied.keys() == words.keys()
    assert all(word in report.copied[name] for name, word in words.items())
    dataset = ShardDataset(out)
    for name in ("plain", "deep", "unfiltered", "lzf", "narrow", "wide"):
        equal(dataset.column(name), values)
    assert cli_json("verify", out, "--source")["ok"]


def doubled(sample):
    return {"x": sample["x"] * 2}


@pytest.mark.parametrize(
    "options, linked",
    [({"transform": doubled}, []), ({"shuffle": True}, []), ({"codec": "x=png"}, ["y"])],
    ids=["transform", "shuffle", "codec"],
)
def test_what_is_stored_anew_is_copied(tmp_path, options, linked):
    values = np.arange(5 * 16, dtype="u1").reshape(5, 4, 4)
    source = write(tmp_path / "a.h5", {"x": values, "y": np.arange(5)})
    report = convert(source, tmp_path / "out", link=True, **options)
    assert report.linked == linked and f"--{next(iter(options))}" in report.copied["x"]
    if not linked:
        source.unlink()
    dataset = ShardDataset(tmp_path / "out")
    equal(dataset.column("x"), values[dataset.column("_source_index")] * (2 if "transform" in options else 1))


def test_an_external_link_leads_to_the_file_with_the_values(tmp_path):
    home = write(tmp_path / "elsewhere/values.h5", {"v": np.arange(12.0).reshape(4, 3)})
    write(tmp_path / "raw/a.h5", {"x": np.arange(4)})
    with h5py.File(tmp_path / "raw/a.h5", "r+") as file:
        file["y"] = h5py.ExternalLink("../elsewhere/values.h5", "v")
    assert convert(tmp_path / "raw", tmp_path / "out", link=True).linked == ["x", "y"]
    equal(ShardDataset(tmp_path / "out").column("y"), np.arange(12.0).reshape(4, 3))
    assert str(home) in cli_json("info", tmp_path / "out")["depends_on"]


@pytest.fixture
def episodes(tmp_path):
    rng = np.random.default_rng(0)
    datasets = {}
    for number, steps in enumerate([9, 4, 12]):
        datasets[f"demo_{number}/x"] = rng.integers(255, size=(steps, 6, 8), dtype="u1")
        datasets[f"demo_{number}/label"] = rng.integers(3, size=steps)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **({"chunks": (1, 6, 8), "compression": 1} if "x" in name else {}))
    return tmp_path / "a.h5"


def as_arrays(batch):
    return (
        {key: as_arrays(each) for key, each in batch.items()} if isinstance(batch, dict) else np.asarray(batch).copy()
    )


def test_views_orders_and_loaders_give_what_a_copy_gives(tmp_path, episodes):
    def results(name, link):
        convert(episodes, tmp_path / name, root="demo_*", link=link, stats=["x:0", "label"])
        convert(episodes, tmp_path / f"{name}-whole", root="demo_*", link=link, sample="segment", ragged=True)
        dataset, whole = ShardDataset(tmp_path / name), ShardDataset(tmp_path / f"{name}-whole")
        loaders = [
            *(ShardLoader(dataset, 4, shuffle=order, seed=1) for order in (True, False, "block", "stream")),
            ShardLoader(Windows(dataset, {"x": [-1, 0], "label": 3}, pad="edge"), 4, seed=1, workers=2),
            ShardLoader(pickle.loads(pickle.dumps(dataset)), 4, seed=1),
            DataLoader(dataset, 5, num_workers=1),
            DataLoader(whole, 2, collate_fn=pad_collate),
            ShardLoader(whole, 2, seed=1, collate_fn=pad_collate),
        ]
        batches = [as_arrays(batch) for loader in loaders for batch in loader]
        np.testing.assert_allclose(dataset.stats["x"]["std"], dataset.column("x").std((0, 2)))
        return batches, dataset.stats["label"]["max"], dataset.compute_stats("x"), whole.lengths("x")

    np.testing.assert_equal(results("linked", True), results("copied", False))
    assert cli_json("verify", tmp_path / "linked", "--source")["ok"]
    assert cli_json("verify", tmp_path / "linked-whole", "--source")["ok"]


@pytest.mark.parametrize(
    "options",
    [
        {"segments": "offsets:starts", "fields": "x"},
        {"segments": "offsets:starts", "fields": "x", "sample": "segment", "ragged": True},
        {"segments": "axis", "fields": "x"},
    ],
    ids=str,
)
@pytest.mark.parametrize("stored", [{}, {"chunks": (1, 1, 5), "compression": 1}], ids=["contiguous", "gzip"])
def test_episodes_within_a_dataset(tmp_path, options, stored):
    source = write(tmp_path / "a.h5", {"x": np.arange(10 * 4 * 5).reshape(10, 4, 5)}, **stored)
    with h5py.File(source, "r+") as file:
        file["starts"] = [0, 3, 4, 10]
    assert convert(source, tmp_path / "linked", link=True, **options).linked == ["x"]
    convert(source, tmp_path / "copied", **options)
    np.testing.assert_equal(*(ShardDataset(tmp_path / name).column("x") for name in ("linked", "copied")))


@pytest.mark.parametrize("stored", [{}, {"chunks": (1, 2000)}, {"chunks": (1, 2000), "compression": 1}], ids=str)
def test_padded_rows_are_linked_as_images(tmp_path, stored):
    rng = np.random.default_rng(0)
    files = [io.BytesIO() for _ in range(6)]
    for file in files:
        Image.fromarray(rng.integers(255, size=(16, 24, 3), dtype="u1")).save(file, "JPEG")
    rows = np.array([np.frombuffer(file.getvalue().ljust(2000, b"\0"), "u1") for file in files])
    out = tmp_path / "out"
    assert convert(write(tmp_path / "a.h5", {"x": rows}, **stored), out, fields="x:image", link=True).linked == ["x"]
    equal(ShardDataset(out).column("x"), [np.asarray(Image.open(file)) for file in files])
    assert ShardDataset(out, decode_images=False).column("x") == [file.getvalue() for file in files]
    assert cli_json("verify", out, "--source")["ok"]


def test_a_patch_reads_only_the_chunks_that_it_touches(tmp_path, monkeypatch, limits):
    values = np.arange(2 * 32**3, dtype="i4").reshape(2, 32, 32, 32)
    convert(write(tmp_path / "a.h5", {"x": values}, chunks=(1, 8, 8, 8), compression=1), tmp_path / "out", link=True)
    limits(maps=0, gap_bytes=0)
    patches = Patches(ShardDataset(tmp_path / "out"), (8, 8, 9))
    patches[-1]  # reads the tables
    sizes, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: sizes.append(preadv(*given)) or sizes[-1])
    equal(patches[0]["x"], values[0, :8, :8, :9])
    read = sum(sizes)
    with h5py.File(tmp_path / "a.h5") as file:
        touched = sum(file["x"].id.get_chunk_info_by_coord((0, 0, 0, start)).size for start in (0, 8))
    assert touched <= read <= touched + 64  # with their rows in the table of chunks


def test_a_damaged_chunk_is_named(tmp_path):
    source = write(tmp_path / "a.h5", {"x": np.arange(400).reshape(4, 100)}, chunks=(1, 100), compression=1)
    with h5py.File(source) as file:
        offset = file["x"].id.get_chunk_info(2).byte_offset
    with source.open("r+b") as file:
        file.seek(offset + 30)
        file.write(b"\xff\xff")
    convert(source, tmp_path / "out", link=True)
    with pytest.raises(H5ConvertError, match=rf"a\.h5: .*damaged chunk at byte {offset:,}"):
        ShardDataset(tmp_path / "out")[2]


def test_reading_needs_no_h5py(tmp_path, episodes):
    convert(episodes, tmp_path / "out", root="demo_*", link=True)
    code = "import sys, h5convert; h5convert.ShardDataset(sys.argv[1]).take([3, 20]); assert 'h5py' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path / "out"], check=True)


def test_the_commands_say_what_is_linked(tmp_path):
    source = write(tmp_path / "a.h5", {"x": np.zeros((100, 50), "f4"), "name": ["a"] * 100})
    found = cli_json("inspect", source)["link"]
    assert (found["linked"], list(found["copied"]), found["saved_bytes"]) == (["x"], ["name"], 20_000)
    assert "about as fast as npy" in invoke("inspect", source).stdout
    printed = invoke("convert", source, "-o", tmp_path / "out", "--link").stdout
    assert "linked" in printed and "copied: its values are text" in printed
    assert f"depends on 1 file: {source}" in invoke("info", tmp_path / "out").stdout
