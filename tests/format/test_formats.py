"""Other libraries read the output, without h5convert and without a warning."""

import json
import tracemalloc
from itertools import pairwise

import h5py
import numpy as np
import pytest
import tensorstore
import xarray
import zarr
from support import published, write

from h5convert import H5ConvertError, ShardDataset, convert

pytestmark = pytest.mark.filterwarnings("error")

ROWS = 37
DENSE = {
    "obs/camera/image": np.arange(ROWS * 24, dtype=">u2").reshape(ROWS, 4, 6),
    "obs/pose": np.linspace(0, 1, ROWS * 3).reshape(ROWS, 3),
    "zeros": np.zeros((ROWS, 5), "f4"),
    "no_columns": np.zeros((ROWS, 0), "i4"),
    **{dtype: np.arange(ROWS).astype(dtype) for dtype in ("bool", "int8", "uint64", "float16", "complex64")},
}
TEXT = ["é" * (row % 4 * 9) for row in range(ROWS)]
SPIKES = [list(range(row % 5)) for row in range(ROWS)]
SIDE = {"grid": np.arange(6.0).reshape(2, 3), "scale": np.float32(0.5)}
ATTRS = {"_FillValue": np.nan, "scale_factor": 10.0, "range": [-np.inf, 1], "latin": np.bytes_(b"caf\xe9")}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("formats") / "a.h5", DENSE | SIDE | {"text": TEXT}, ATTRS)
    with h5py.File(path, "a") as file:
        file["obs/pose"].attrs.update(ATTRS)
        spikes = file.create_dataset("spikes", (ROWS,), h5py.vlen_dtype("i2"))
        for row, values in enumerate(SPIKES):
            spikes[row] = values
    return path


@pytest.fixture(scope="module")
def npy(source):
    convert(source, source.with_name("out"), root="/", shard_size=400)
    return source.with_name("out")


@pytest.fixture(scope="module", params=["zstd", "blosc-lz4", "none"])
def store(source, request):
    out = source.with_name(f"{request.param}.zarr")
    convert(source, out, root="/", codec=request.param, shard_size=400, chunk_size=100)
    return out


def by_zarr(store, path):
    return zarr.open_group(store, mode="r")[path][...]


def by_tensorstore(store, path):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(store / path)}}
    return tensorstore.open(spec).result().read().result()


def by_xarray(store, path):
    group, _, name = path.rpartition("/")
    return xarray.open_zarr(store, group=group or None, chunks=None)[name].to_numpy()


every_reader = pytest.mark.parametrize("read", [by_zarr, by_tensorstore, by_xarray])


def assert_native_copy(actual, expected):
    np.testing.assert_array_equal(actual, expected.astype(expected.dtype.newbyteorder("=")), strict=True)


def elements(shards):
    """The elements of a column of variable length, from each shard's values and offsets."""
    return [values[start:stop] for values, offsets in shards for start, stop in pairwise(offsets)]


def test_np_load_opens_every_shard(npy):
    for name, values in DENSE.items():
        shards = [np.load(path, mmap_mode="r") for path in sorted((npy / name).iterdir())]
        assert_native_copy(np.concatenate(shards), values)
        assert all(shard.nbytes <= 400 for shard in shards)
    assert len(list((npy / "obs/camera/image").iterdir())) == 5
    assert all(np.load(path).dtype != object for path in npy.rglob("*.npy"))


def test_text_and_sequences_are_plain_npy_files(npy):
    def shards(name):
        paths = sorted((npy / name / "values").iterdir())
        return [(np.load(path), np.load(npy / name / "offsets" / path.name)) for path in paths]

    assert [element.tobytes().decode() for element in elements(shards("text"))] == TEXT
    assert [element.tolist() for element in elements(shards("spikes"))] == SPIKES


@every_reader
def test_dense_fields(store, read):
    for name, values in DENSE.items():
        assert_native_copy(read(store, name), values)


@every_reader
def test_side_arrays(store, read):
    assert_native_copy(read(store, "_arrays/grid"), SIDE["grid"])
    assert read(store, "_arrays/scale").item() == 0.5


@every_reader
def test_text_and_sequences_are_plain_zarr_arrays(store, read):
    def shards(name):
        numbers = sorted(path.name for path in (store / name / "values").iterdir() if path.is_dir())
        return [(read(store, f"{name}/values/{n}"), read(store, f"{name}/offsets/{n}")) for n in numbers]

    assert [element.tobytes().decode() for element in elements(shards("text"))] == TEXT
    assert [element.tolist() for element in elements(shards("spikes"))] == SPIKES


def test_a_dense_field_is_one_sharded_array(store):
    image = zarr.open_group(store, mode="r", use_consolidated=True)["obs/camera/image"]
    assert (image.metadata.zarr_format, image.chunks, image.shards) == (3, (2, 4, 6), (8, 4, 6))
    assert (store / "obs/camera/image/c/4/0/0").is_file()


def test_the_whole_store_is_listed(store):
    assert DENSE.keys() < dict(zarr.open_group(store, mode="r").members(max_depth=None)).keys()
    tree = xarray.open_datatree(store, engine="zarr").load()
    assert_native_copy(tree["obs/camera/image"].to_numpy(), DENSE["obs/camera/image"])


def test_attributes_are_strict_json(store):
    for path in store.rglob("zarr.json"):
        json.loads(path.read_text("utf-8"), parse_constant=pytest.fail)
    attrs = zarr.open_group(store, mode="r")["obs/pose"].attrs["hdf5"]
    assert (attrs["_FillValue"], attrs["scale_factor"], attrs["range"]) == ("NaN", 10, ["-Infinity", 1])


@every_reader
def test_a_ragged_field_is_values_and_an_index(tmp_path, read):
    images = [np.arange(6).reshape(1, 2, 3), np.arange(8).reshape(2, 4, 1)]
    sources = [write(tmp_path / f"{number}.h5", {"x": image}) for number, image in enumerate(images)]
    convert(sources, tmp_path / "out.zarr", ragged=True, jobs=1)
    assert read(tmp_path / "out.zarr", "x/index/00000000").tolist() == [[0, 2, 3], [6, 4, 1], [10, 4, 1]]
    assert read(tmp_path / "out.zarr", "x/values/00000000").tolist() == [*range(6), *range(8)]


def test_xarray_opens_fields_of_every_length_together(tmp_path):
    for number in range(2):
        datasets = {"x": np.zeros((5, 2)), "sample": np.arange(5), "words": ["a"] * (number + 1), "none": np.zeros(0)}
        write(tmp_path / f"raw/{number}.h5", datasets, {"label": number})
    fields = ["x", "sample", "label=@label"]
    convert(tmp_path / "raw", tmp_path / "out.zarr", fields=fields, keep=["words", "none"], jobs=1)
    tree = xarray.open_datatree(tmp_path / "out.zarr", engine="zarr").load()
    assert (tree["x"].shape, tree["label"].to_numpy().tolist()) == ((10, 2), [0, 1])


def test_zarr_has_no_long_double_so_it_is_refused_with_a_cast(tmp_path):
    write(tmp_path / "a.h5", {"x": np.ones(3, np.longdouble)})
    with pytest.raises(H5ConvertError, match="float64"):
        convert(tmp_path / "a.h5", tmp_path / "out.zarr")
    convert(tmp_path / "a.h5", tmp_path / "out.zarr", fields="x:float64")
    assert ShardDataset(tmp_path / "out.zarr").column("x").tolist() == [1, 1, 1]


@pytest.mark.parametrize(("shard_size", "rows"), [(1, [1] * 5), ("1kb", [2, 2, 1]), ("1.5 GB", [5])])
def test_a_shard_holds_whole_samples_and_at_least_one(tmp_path, shard_size, rows):
    convert(write(tmp_path / "a.h5", {"x": np.zeros((5, 50))}), tmp_path / "out", shard_size=shard_size, jobs=1)
    assert [len(np.load(path)) for path in sorted((tmp_path / "out/x").iterdir())] == rows


@pytest.mark.parametrize(
    "settings",
    [
        {"default_zarr_format": 2},
        {"array.order": "F", "array.write_empty_chunks": True, "json_indent": 7},
        {"array.target_shard_size_bytes": 64},
    ],
)
def test_the_settings_of_zarr_in_the_calling_program_change_nothing(source, tmp_path, settings):
    convert(source, tmp_path / "plain.zarr", root="/", jobs=1)
    with zarr.config.set(settings):
        convert(source, tmp_path / "configured.zarr", root="/", jobs=1)
    assert published(tmp_path / "configured.zarr") == published(tmp_path / "plain.zarr")


def test_a_shard_size_that_dwarfs_the_data_costs_neither_disk_nor_memory(tmp_path):
    values = np.arange(170, dtype="u1")
    source = write(tmp_path / "a.h5", {"x": values})
    tracemalloc.start()
    try:
        assert convert(source, tmp_path / "out.zarr", shard_size="32GiB", jobs=1).warnings == []
        assert_native_copy(ShardDataset(tmp_path / "out.zarr").column("x"), values)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (tmp_path / "out.zarr/x/c/0").stat().st_size < 1 << 10
    assert peak < 12 << 20
    assert_native_copy(by_tensorstore(tmp_path / "out.zarr", "x"), values)
