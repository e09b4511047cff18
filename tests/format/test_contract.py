"""Every kind of column, however it is stored and read, gives what numpy and h5py have."""

import functools
import io
import json
import math
import pickle
import time

import h5py
import numpy as np
import pytest
import scipy.sparse
from PIL import Image
from support import cli_json, write

from h5convert import H5ConvertError, Patches, ShardDataset, ShardLoader, ShardSampler, convert, pad_collate

pytestmark = pytest.mark.filterwarnings("ignore::h5convert.H5ConvertWarning")

FILE_ROWS = [5, 1, 4, 7, 2, 4]
ROWS = sum(FILE_ROWS)


# Each of these writes the rows of one source file, and returns them as a sample should have them.
# `shape` is that of a row in this file.


def numbers(dtype, chunks=None, crop=(), written=slice(None), **options):
    def make(file, name, rng, rows, shape):
        dataset = file.create_dataset(name, (rows, *shape), dtype, chunks=chunks, **options)
        dataset[written] = rng.integers(2 if dtype == "?" else 100, size=dataset.shape).astype(dtype)[written]
        return list(dataset[...][:, *crop].astype(dataset.dtype.newbyteorder("=")))

    return make


def times(file, name, rng, rows, shape):
    values = rng.integers(10**9, size=(rows, *shape)).astype("M8[s]")
    file[name] = values.astype(h5py.opaque_dtype(values.dtype))
    return list(values)


def elements(dtype, random_element):
    def make(file, name, rng, rows, shape):
        values = np.fromiter((random_element(rng) for _ in range(rows * math.prod(shape))), object)
        values = values.reshape(rows, *shape)
        dataset = file.create_dataset(name, values.shape, dtype)
        for place in np.ndindex(values.shape):
            dataset[place] = values[place]
        return values.tolist()

    return make


sequences = elements(h5py.vlen_dtype("i2"), lambda rng: rng.integers(100, size=rng.integers(12), dtype="i2"))
texts = elements(h5py.string_dtype(), lambda rng: "".join(rng.choice(list("abé€"), rng.integers(9))))
strings = elements(h5py.string_dtype("ascii"), lambda rng: rng.integers(1, 256, rng.integers(9), "u1").tobytes())


def sparse(file, name, rng, rows, shape):
    dense = (rng.integers(100, size=(rows, *shape)) * (rng.random((rows, *shape)) < rng.random((rows, 1)))).astype("f4")
    matrix, group = scipy.sparse.csr_matrix(dense), file.create_group(name)
    group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
    group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": dense.shape})
    return list(dense)


def image_files(file, name, rng, rows, shape):
    pixels = rng.integers(256, size=(rows, *shape), dtype="u1")
    dataset = file.create_dataset(name, (rows, 400), "u1")
    for row, image in enumerate(pixels):
        encoded = io.BytesIO()
        Image.fromarray(image).save(encoded, "PNG")
        dataset[row] = np.frombuffer(encoded.getvalue().ljust(400, b"\0"), "u1")
    return list(pixels)


# By name: how it is made, the shape of its rows in the sources, and what follows its name in `fields`.
COPIED = {
    "number": (numbers("i8"), (), ""),
    "flag": (numbers("?"), (3,), ""),
    "complex": (numbers("c16"), (2,), ""),
    "time": (times, (2,), ""),
    "dense": (numbers("f4"), (3, 4, 5), ""),
    "hollow": (numbers("u1"), (2, 0), ""),
    "vector": (numbers("i2"), (None,), ""),
    "points": (numbers("f4"), (None, 3), ""),
    "planes": (numbers("u1"), (2, None, None), ""),
    "volume": (numbers("i8"), (None, 2, None), ""),
    "sequence": (sequences, (), ""),
    "sequences": (sequences, (2,), ""),
    "text": (texts, (), ""),
    "texts": (texts, (2,), ""),
    "ragged_texts": (texts, (None, 2), ""),
    "bytes": (strings, (), ":bytes"),
    "sparse": (sparse, (9,), ""),
    "png": (numbers("u1"), (5, 6, 3), ""),
    "png_stack": (numbers("u1"), (2, 5, 6, 3), ""),
    "image": (image_files, (5, 6, 3), ":image"),
    "ragged_image": (image_files, (None, None, 3), ":image"),
    "tiles": (numbers("i2"), (2, 5, 7), ""),
    "ragged_tiles": (numbers("f4"), (None, 3, None), ""),
}
LINKED = {
    "linked_number": (numbers("f8"), (), ""),
    "linked_contiguous": (numbers("i2"), (3, 4, 5), ""),
    "linked_swapped": (numbers(">f4"), (4, 5), ""),
    "linked_ragged": (numbers("i4"), (None, 2, None), ""),
    "linked_chunked": (numbers("i2", (1, 2, 3)), (4, 5), ""),
    "linked_gzip": (numbers("f4", (1, 2, 5), compression="gzip", shuffle=True), (4, 5), ""),
    "linked_unwritten": (numbers("i2", (1, 2, 5), written=np.s_[:, :2], fillvalue=7), (4, 5), ""),
    "linked_crop": (numbers("i2", crop=np.s_[1:, 1:4]), (4, 5), "[:, 1:, 1:4]"),
    "linked_gzip_crop": (numbers("i2", (1, 2, 5), np.s_[1:, :4], compression="gzip"), (4, 5), "[:, 1:, :4]"),
    "linked_image": (image_files, (5, 6, 3), ":image"),
}
KINDS = COPIED | LINKED
STRINGS = ["text", "texts", "ragged_texts", "bytes"]
RAGGED_ARRAYS = ["sequence", *(name for name, kind in KINDS.items() if None in kind[1] and name not in STRINGS)]
ARRAYS = [name for name in KINDS if name not in [*STRINGS, "sequences", "number", "linked_number", "hollow"]]
REAL = [name for name in KINDS if name not in [*STRINGS, "complex", "time", "hollow"]]
TILES = {"tiles": (2, 3), "ragged_tiles": (2, 2, 3)}

CODECS = {"npy": None, "none": "none", "zstd": "zstd:1", "blosc": "blosc-lz4:5"}
STORAGES = [*CODECS, "npy, not mapped, tiny", "zstd, not mapped", "npy, cached", "blosc, cached, tiny"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("contract")


@pytest.fixture(scope="module")
def expected(folder):
    """Writes the sources, and gives all rows of each field."""
    rng, rows = np.random.default_rng(0), {name: [] for name in KINDS}
    (folder / "raw").mkdir()
    for number, count in enumerate(FILE_ROWS):
        with h5py.File(folder / f"raw/{number}.h5", "w") as file:
            for name, (make, shape, _) in KINDS.items():
                shortest = 1 if name in LINKED or "image" in name else 0
                varying = [shortest] * 2 if number == 2 else rng.integers(1, 6, 2).tolist()
                own = [varying.pop() if length is None else length for length in shape]
                rows[name] += make(file, name, rng, count, own)
    return rows


@pytest.fixture(scope="module")
def outputs(folder, expected):
    """By codec and by whether it is linked. Shards and chunks are a few rows each."""
    made = {}
    for name, codec in CODECS.items():
        for link, kinds in [(False, COPIED), (True, LINKED)]:
            options = {"format": "zarr" if codec else "npy", "codec": [codec] if codec else [], "link": link}
            if not link:
                options["codec"] += ["png=png", "png_stack=png"]
                options["chunk_shape"] = TILES if codec else None
            made[name, link] = folder / f"{name}-{link}"
            fields = [field + suffix for field, (_, _, suffix) in kinds.items()]
            options |= {"ragged": True, "shard_size": 500, "chunk_size": 50, "accept": ["linked_unwritten"] * link}
            report = convert(folder / "raw", made[name, link], root="/", fields=fields, jobs=1, **options)
            assert report.linked == (list(LINKED) if link else [])
    return made


@pytest.fixture(params=STORAGES)
def opened(request, folder, outputs, limits):
    """`opened(name)` is a dataset of that field and `_index`."""
    codec, *ways = request.param.split(", ")
    if "tiny" in ways:
        request.getfixturevalue("tiny_tuning")
    if "not mapped" in ways:
        limits(maps=0)
    cache = folder / "cache" if "cached" in ways else None
    return functools.cache(lambda name: ShardDataset(outputs[codec, name in LINKED], [name, "_index"], cache=cache))


def assert_same(actual, expected, name):
    """In type too."""
    if isinstance(expected, list):
        assert type(actual) is list and len(actual) == len(expected), name
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs, name)
    elif isinstance(expected, str | bytes):
        assert actual == expected, name
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        assert actual.tobytes() == expected.tobytes(), f"{name}: {actual} is not {expected}"


def as_batch(rows, at):
    """One array of numbers that have one shape, and otherwise a list."""
    is_stacked = hasattr(rows[0], "dtype") and len({row.shape for row in rows}) == 1
    return np.stack(rows)[at] if is_stacked else [rows[row] for row in at]


def flat(value):
    return np.concatenate(list(map(flat, value))) if isinstance(value, list) else np.ravel(value)


def test_each_field_is_stored_as_the_kind_that_it_stands_for(outputs):
    copied = json.loads((outputs["zstd", False] / "manifest.json").read_text())["fields"]
    encodings = {name: column["encoding"] for name, column in copied.items()}
    assert {each["element"] for each in encodings.values()} == {"number", "sequence", "text", "bytes", "sparse"}
    assert [name for name, each in encodings.items() if each.get("tile")] == list(TILES)
    assert [name for name, each in encodings.items() if each.get("image")] == [
        "png",
        "png_stack",
        "image",
        "ragged_image",
    ]
    assert all(len(copied[name]["shards"]) > 1 for name in ("dense", "points", "sequences", "sparse", "png", *TILES))


def test_rows_come_back_one_by_one_in_batches_whole_and_after_pickling(opened, expected):
    rng = np.random.default_rng(0)
    for name, rows in expected.items():
        ds = opened(name)
        for size in (0, 1, 5, 40):
            at = rng.integers(ROWS, size=size)
            assert_same(ds.take(at)[name], as_batch(rows, at), name)
        assert_same(ds.column(name), as_batch(rows, np.arange(ROWS)), name)
        for row in (0, 7, -1):
            assert_same(ds[row][name], rows[row], name)
        view = pickle.loads(pickle.dumps(ds.select(rows=slice(4, 12))))
        assert_same(view.column(name), as_batch(rows, np.arange(4, 12)), name)


def test_lengths_are_those_of_the_first_axis_that_varies(opened, expected):
    for name, rows in expected.items():
        shape = KINDS[name][1]
        if name in ("number", "linked_number"):
            with pytest.raises(H5ConvertError, match="no length"):
                opened(name).lengths(name)
            continue
        if name == "text":
            lengths = [len(row.encode()) for row in rows]
        elif name in RAGGED_ARRAYS and shape:
            lengths = [row.shape[shape.index(None)] for row in rows]
        else:
            lengths = list(map(len, rows))
        assert opened(name).lengths(name).tolist() == lengths, name


def test_boxes_are_the_slices_of_numpy(opened, expected):
    rng = np.random.default_rng(1)
    for name in ARRAYS:
        rows = expected[name]
        for rank in range(1, rows[0].ndim + 1):
            box = rng.integers(1, 3, rank)
            patches = Patches(opened(name), box.tolist(), name)
            assert len(patches) == sum(np.maximum(row.shape[-rank:] - box + 1, 0).prod() for row in rows), name
            batch = patches.take([0, -1, *rng.integers(len(patches), size=7)])
            places = zip(batch["_index"], batch["_corner"], strict=True)
            assert_same(list(batch[name]), [rows[row][..., *map(slice, low, low + box)] for row, low in places], name)


def padded(rows, value):
    batch = np.full((len(rows), *np.max([row.shape for row in rows], axis=0)), value, rows[0].dtype)
    for target, row in zip(batch, rows, strict=True):
        target[tuple(map(slice, row.shape))] = row
    return batch


def test_ragged_rows_come_padded_with_their_shapes(opened, expected):
    rng = np.random.default_rng(2)
    for name in RAGGED_ARRAYS:
        for size, value in [(1, 0), (4, 7), (30, 0 if expected[name][0].dtype == "u1" else -1)]:
            view = opened(name).select(rows=rng.integers(ROWS, size=size + 5))
            collate = functools.partial(pad_collate, value=value)
            batches = list(ShardLoader(view, size, False, threads=0, collate_fn=collate, output="numpy"))
            assert [row for batch in batches for row in batch["_index"]] == view.column("_index").tolist()
            for batch in batches:
                rows = [expected[name][row] for row in batch["_index"]]
                assert_same(batch[name], padded(rows, value), name)
                assert batch["_shape"][name].tolist() == [list(row.shape) for row in rows], name


def test_statistics_are_those_of_numpy(opened, expected):
    for name in REAL:
        for at in (range(ROWS), [20, 3, 3, 11]):
            values = flat([expected[name][row] for row in at]).astype("f8")
            stats = opened(name).select(rows=at).compute_stats(name)
            ours = [stats[key] for key in ("count", "min", "max", "mean", "std")]
            assert ours == pytest.approx([values.size, values.min(), values.max(), values.mean(), values.std()]), name
    for name, axis in {"dense": 1, "points": 1, "sparse": 0, "png": 2, "tiles": 0, "linked_gzip_crop": 1}.items():
        values = np.concatenate([np.moveaxis(row, axis, -1).reshape(-1, row.shape[axis]) for row in expected[name]])
        assert opened(name).compute_stats(name, axis)["mean"] == pytest.approx(values.mean(0, "f8")), name


@pytest.mark.parametrize("link", [False, True], ids=["copied", "linked"])
@pytest.mark.parametrize("codec", CODECS)
def test_verify_finds_them_equal_to_their_sources(outputs, codec, link):
    assert cli_json("verify", outputs[codec, link], "--source", "--jobs", 1)["ok"]


@pytest.mark.parametrize("codec", ["npy", "zstd"])
def test_what_is_fetched_ahead_for_a_row_is_all_that_reading_it_needs(outputs, tmp_path, limits, codec):
    def blocks_in(cache):
        return {path.name for path in cache.rglob("*.block")}

    limits(one_block_bytes=0, cache_block_bytes=64, smallest_cache_block_bytes=64)
    for name in KINDS:
        read, ahead = (tmp_path / name / each for each in ("read", "ahead"))
        views = [ShardDataset(outputs[codec, name in LINKED], name, cache=each).select([12]) for each in (read, ahead)]
        views[0][0]
        assert list(ShardSampler(views[1], shuffle=False)) == [0]  # which reads no sample
        deadline = time.monotonic() + 10
        while missing := blocks_in(read) - blocks_in(ahead):
            assert time.monotonic() < deadline, (name, missing)
            time.sleep(0.002)
        assert blocks_in(read) or name == "hollow"


@pytest.mark.parametrize(("width", "stored_as"), [(2**16, "<u2"), (2**16 + 1, "<i4"), (2**31, "<i4"), (2**40, "<i8")])
def test_sparse_indices_take_the_narrowest_type_that_holds_the_last_column(tmp_path, width, stored_as):
    source = write(tmp_path / "a.h5", {"x/data": [1.5, 2.5], "x/indices": [width - 1, 0], "x/indptr": [0, 0, 2]})
    with h5py.File(source, "r+") as file:
        file["x"].attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": (2, width)})
    convert(source, tmp_path / "out", fields="x")
    assert np.load(tmp_path / "out/x/indices/00000000.npy").dtype == stored_as
    patches = Patches(ShardDataset(tmp_path / "out"), 2)
    assert patches.take([0, width - 1, -1])["x"].tolist() == [[0, 0], [2.5, 0], [0, 1.5]]


@pytest.mark.parametrize("longest", [3, 300, 5000, 100_000])
def test_rows_of_any_length_leave_the_padding_beside_them_alone(tmp_path, longest):
    rng = np.random.default_rng(longest)
    rows = [rng.integers(1, 256, size, "u1") for size in rng.integers(1, longest, 20)]
    convert(write(tmp_path / "a.h5", {"x": np.array(rows, h5py.vlen_dtype("u1"))}), tmp_path / "out")
    at = rng.integers(len(rows), size=200)
    view = ShardDataset(tmp_path / "out").select(rows=at)
    (batch,) = ShardLoader(view, len(at), False, collate_fn=pad_collate, output="numpy")
    assert_same(batch["x"], padded([rows[row] for row in at], 0), "x")
