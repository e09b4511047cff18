"""The compiled kernel gives h5py's values for every filter, and never a crash, whatever the bytes."""

import json
import os
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import google_crc32c
import h5py
import hdf5plugin
import numpy as np
import pytest
import scipy.sparse
from support import REPOSITORY, cli_json, write

from h5convert import H5ConvertError, Patches, ShardDataset, ShardLoader, convert

MUTATIONS = 150  # of each kind of shard
FILTERS = {
    "gzip": {"compression": "gzip"},
    "shuffle, gzip, fletcher": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "fletcher": {"fletcher32": True},
    "shuffle": {"shuffle": True},
    "zstd": hdf5plugin.Zstd(),
    "lz4": hdf5plugin.LZ4(nbytes=700),
    **{
        f"blosc {name} {shuffle}": hdf5plugin.Blosc(name, 5, shuffle)
        for name, shuffle in [("lz4", 1), ("blosclz", 0), ("zlib", 1), ("zstd", 2), ("lz4hc", 2)]
    },
}


def textures(rng, size):
    """Rows that between them need every path of a decoder: noise, runs, short periods, and very uneven frequencies."""
    yield rng.integers(0, 256, size)
    yield np.zeros(size)
    yield rng.integers(0, 4, size)
    yield rng.geometric(0.5, size) * rng.integers(1, 20, size) ** (rng.random(size) < 0.01)
    yield np.repeat(rng.integers(0, 256, size), rng.geometric(0.02, size))[:size]
    for period in (2, 3, 7, 8, 15, 16, 17, 300, 32_000):
        yield np.resize(rng.integers(0, 256, period), size) ^ (rng.random(size) < 0.01)


def linked_streams(folder, streams, size):
    """A linked dataset whose chunks are these zlib streams."""
    with h5py.File(folder / "a.h5", "w") as file:
        x = file.create_dataset("x", (len(streams), size), "u1", chunks=(1, size), compression="gzip")
        for row, stream in enumerate(streams):
            x.id.write_direct_chunk((row, 0), stream)
    assert convert(folder / "a.h5", folder / "out", fields="x", link=True).linked == ["x"]
    return ShardDataset(folder / "out")


@pytest.mark.parametrize("size", [1, 40, 5000, 150_000])
def test_every_kind_of_zlib_stream(tmp_path, size):
    rows, streams = [], []
    for values in textures(np.random.default_rng(size), size):
        for level, strategy in [(0, 0), (1, 0), (9, 0), (6, zlib.Z_FIXED), (6, zlib.Z_RLE), (6, zlib.Z_HUFFMAN_ONLY)]:
            compressor, data = zlib.compressobj(level, strategy=strategy, memLevel=level or 8), values.astype("u1")
            head = compressor.compress(data[: size // 3]) + compressor.flush(zlib.Z_SYNC_FLUSH)
            streams.append(head + compressor.compress(data[size // 3 :]) + compressor.flush())
            rows.append(data)
    np.testing.assert_array_equal(linked_streams(tmp_path, streams, size).column("x"), rows)


def test_a_stream_is_refused_exactly_when_zlib_refuses_it(tmp_path):
    rng, size = np.random.default_rng(0), 700
    streams = []
    for values in textures(rng, size):
        for _ in range(40):
            stream = bytearray(zlib.compress(values.astype("u1"), int(rng.integers(10))))
            stream[rng.integers(len(stream))] ^= 1 << rng.integers(8)
            streams.append(bytes(stream[: rng.choice([len(stream), rng.integers(1, len(stream))], p=[0.9, 0.1])]))
    streams += [zlib.compress(bytes(size + 1)), zlib.compress(bytes(size - 1))]
    dataset = linked_streams(tmp_path, streams, size)
    for row, stream in enumerate(streams):
        try:
            expected = zlib.decompress(stream)
        except zlib.error:
            expected = b""
        if len(expected) == size:
            assert dataset[row]["x"].tobytes() == expected
        else:
            with pytest.raises(H5ConvertError, match="damaged chunk"):
                dataset[row]


def test_a_zstd_frame_as_long_as_its_values(tmp_path):
    """libblosc2 takes a block of that length for one that is not compressed."""
    noise = np.random.default_rng(0).integers(1, 256, 200, "u1")
    rows = np.array([np.where(np.arange(200) < zeros, 0, noise) for zeros in range(80)])
    convert(write(tmp_path / "a.h5", {"x": rows}), tmp_path / "out.zarr", fields="x", chunk_size=200)
    sizes = np.frombuffer((tmp_path / "out.zarr/x/c/0/0").read_bytes()[-16 * len(rows) - 4 : -4], "<u8")[1::2]
    assert 200 in sizes
    np.testing.assert_array_equal(ShardDataset(tmp_path / "out.zarr").column("x"), rows)


@pytest.mark.parametrize("length", [1, 9, 1671, 1672, 1681, 3400, 70_001])
def test_checksums_of_any_length(tmp_path, length):
    rows = np.random.default_rng(0).integers(0, 256, (3, length), "u1")
    rows[1], rows[2] = 255, 0
    source = write(tmp_path / "a.h5", {"x": rows}, chunks=(1, length), fletcher32=True)
    convert(source, tmp_path / "linked", fields="x", link=True)
    convert(source, tmp_path / "out.zarr", fields="x", codec="blosc-lz4:0", chunk_size=length)
    for name in ("linked", "out.zarr"):
        np.testing.assert_array_equal(ShardDataset(tmp_path / name).column("x"), rows)


@pytest.mark.slow
def test_a_chunk_beyond_the_limit_of_blosc(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (1, 520, 1 << 20), "u1", chunks=(1, 1, 1 << 20), compression="gzip", fillvalue=3)
        file["x"][0, 519, :4] = [1, 2, 3, 4]
    convert(tmp_path / "a.h5", tmp_path / "out.zarr", fields="x", memory="4GiB", accept="x")
    (row,) = ShardDataset(tmp_path / "out.zarr").take([0])["x"]
    assert (row[519, :5].tolist(), row[:519].min(), row[:519].max()) == ([1, 2, 3, 4, 3], 3, 3)


# Mutations


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """A folder with an output of each kind, and the volumes that most of them hold."""
    folder, rng = tmp_path_factory.mktemp("kernel"), np.random.default_rng(0)
    volumes = rng.geometric(0.3, (4, 9, 12, 20)).astype("i2")
    for name, options in FILTERS.items():
        source = write(folder / f"{name}.h5", {"x": volumes}, chunks=(1, 5, 12, 20), **options)
        assert convert(source, folder / "outputs" / name, fields="x", link=True).linked == ["x"]
    with h5py.File(folder / "kinds.h5", "w") as file:
        file["dense"], file["text"] = volumes, ["word" * length for length in range(4)]
        file["tokens"] = np.array([np.arange(300 * row) for row in range(4)], h5py.vlen_dtype("i8"))
        matrix = scipy.sparse.random_array((4, 3000), density=0.1, format="csr", rng=rng)
        file.create_group("sparse").update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
        file["sparse"].attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
    for codec in ("zstd", "blosc-lz4", "none"):
        for kind in ("dense", "tiles", "text", "tokens", "sparse"):
            options = {"fields": "x=dense", "chunk_shape": "x=4,8,8"} if kind == "tiles" else {"fields": f"x={kind}"}
            out = folder / "outputs" / f"{kind} {codec}"
            convert(folder / "kinds.h5", out, format="zarr", codec=codec, chunk_size=1000, **options)
    return folder / "outputs", volumes


def test_every_filter_gives_the_values_of_h5py(outputs):
    folder, volumes = outputs
    for name in [*FILTERS, "tiles zstd", "tiles blosc-lz4", "tiles none"]:
        dataset = ShardDataset(folder / name)
        np.testing.assert_array_equal(dataset.take([3, 0, 3])["x"], volumes[[3, 0, 3]], name)
        np.testing.assert_array_equal(Patches(dataset, (6, 3, 11))[-1]["x"], volumes[3, 3:, 9:, 9:], name)


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["gzip", "tiles blosc-lz4"])
def test_workers_give_them_too(outputs, name, start):
    folder, volumes = outputs
    dataset = ShardDataset(folder / name)
    dataset[0]  # so that this process has used the kernel
    loader = ShardLoader(dataset, 1, False, workers=2, output="numpy", multiprocessing_context=start)
    np.testing.assert_array_equal(np.concatenate([batch["x"] for batch in loader]), volumes)


def scramble(content, start, stop, rng):
    """Change one to three bytes, most often among the first, where the headers are."""
    for _ in range(rng.integers(1, 4)):
        place = rng.integers(start, min(stop, start + 40) if rng.random() < 0.5 else stop)
        content[place] = rng.choice([0, 255, 127, content[place] ^ 1 << rng.integers(8), rng.integers(256)])


def mend_crc(content, start, stop):
    content[stop - 4 : stop] = struct.pack("<I", google_crc32c.value(bytes(content[start : stop - 4])))


def mutate_shard(path, rng, has_crcs):
    """Damage a chunk or the index of a Zarr shard. Return whether the checksum was then made to fit the damage."""
    content = bytearray(path.read_bytes())
    ends = range(len(content) - 20, -1, -16)
    index = next(
        at for at in ends if google_crc32c.value(bytes(content[at:-4])) == struct.unpack("<I", content[-4:])[0]
    )
    offset, size = rng.choice(np.frombuffer(content[index:-4], "<i8").reshape(-1, 2)).tolist()
    in_index = rng.random() < 0.3 or size < 0
    start, stop = (index, len(content)) if in_index else (offset, offset + size)
    scramble(content, start, stop, rng)
    is_mended = (in_index or has_crcs) and rng.random() < 0.7
    if is_mended:
        mend_crc(content, start, stop)
    path.write_bytes(content)
    return is_mended


def mutate_source(path, rng):
    with h5py.File(path) as file:
        chunk = file["x"].id.get_chunk_info(rng.integers(file["x"].id.get_num_chunks()))
    content = bytearray(path.read_bytes())
    scramble(content, chunk.byte_offset, chunk.byte_offset + chunk.size, rng)
    path.write_bytes(content)


def read(out):
    dataset = ShardDataset(out)
    has_patches = len(dataset.fields["x"].shape) == 3 and not out.name.startswith("dense")
    return dataset.take([2, 0, 3, 1]), has_patches and Patches(dataset, (3, 5, 7)).take([5, -9])


def survey(folder):
    """For each output, how many mutations ended in which way. It runs in a process of its own, in case it crashes."""
    outcomes = {}
    for number, out in enumerate(sorted(folder.iterdir())):
        rng, expected = np.random.default_rng(number), read(out)
        source = folder.parent / f"{out.name}.h5"
        paths = [source] if source.exists() else [path for path in sorted(out.glob("x/**/c/**/*")) if path.is_file()]
        counts = outcomes[out.name] = {"right": 0, "wrong": 0, "wrong with a fitting checksum": 0, "named": 0}
        for _ in range(MUTATIONS):
            path = paths[rng.integers(len(paths))]
            content, status = path.read_bytes(), path.stat()
            is_mended = mutate_source(path, rng) if path == source else mutate_shard(path, rng, "blosc" in out.name)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
            try:
                np.testing.assert_equal(read(out), expected)
                counts["right"] += 1
            except AssertionError:
                counts["wrong with a fitting checksum" if is_mended else "wrong"] += 1
            except H5ConvertError as error:
                assert str(out) in str(error) or str(source) in str(error), error
                counts["named"] += 1
            path.write_bytes(content)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return outcomes


@pytest.mark.slow
def test_damage_gives_values_or_names_the_file_and_never_crashes(outputs, tmp_path):
    folder = shutil.copytree(outputs[0].parent, tmp_path / "copy") / "outputs"
    for name in FILTERS:
        convert(folder.parent / f"{name}.h5", folder / name, fields="x", link=True)
    strict_heap = os.environ | {"MALLOC_PERTURB_": "165", "MALLOC_CHECK_": "3"}
    done = subprocess.run([sys.executable, __file__, folder], capture_output=True, text=True, env=strict_heap)
    assert done.returncode == 0, done.stderr
    for name, counts in json.loads(done.stdout).items():
        if name.endswith(("gzip", "fletcher", " zstd", " blosc-lz4")):  # these have checksums
            assert counts["wrong"] == 0 and counts["named"] > MUTATIONS // 3, (name, counts)


# Loading it


def run(code, *arguments, **options):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], check=True, **options)


DENSE = """
import sys, h5convert
h5convert.convert(sys.argv[1], sys.argv[2], root="g*", keep="/names", stats="x", shard_size=3000)
for options in ({}, {"cache": sys.argv[2] + "-cache"}):
    ds = h5convert.ShardDataset(sys.argv[2], ["x", "_file", "_path"], **options)
    train, _ = ds.split([0.5, 0.5], by="segment", stable=False)
    for each in (train, h5convert.Windows(ds, 2), h5convert.Patches(ds, (2, 2), "x"), ds.select(path="/g1")):
        list(h5convert.ShardLoader(each, 8, output="numpy"))
    ds.arrays["names"][:], ds.segments[1].path, ds.segments[1].attrs
assert "numba" not in sys.modules
"""


def test_dense_npy_does_without_it(tmp_path):
    groups = {f"g{number**4}/x": np.ones((20, 4, 4)) for number in range(4)}
    run(DENSE, write(tmp_path / "a.h5", groups | {"names": ["a", "bcd"]}), tmp_path / "out")


def test_it_is_compiled_once_and_loaded_before_any_fork(outputs):
    code = """
import sys, h5convert
h5convert.ShardDataset(sys.argv[1])
from numba.core.dispatcher import Dispatcher
kernel = sys.modules["h5convert.format.kernel"]
compiled = [each for each in vars(kernel).values() if isinstance(each, Dispatcher)]
assert compiled and not any(each.stats.cache_misses for each in compiled)
"""
    ShardDataset(outputs[0] / "gzip")
    run(code, outputs[0] / "gzip")


@pytest.mark.slow
def test_it_works_where_nothing_can_be_written(outputs, tmp_path):
    package = shutil.copytree(
        REPOSITORY / "h5convert", tmp_path / "h5convert", ignore=shutil.ignore_patterns("__pycache__")
    )
    (package / "format/kernel/__pycache__").touch()  # a file in the place of a folder stops root too
    (tmp_path / "home").touch()
    homeless = os.environ | dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "home"))
    code = "import sys, h5convert; print(h5convert.__file__, h5convert.ShardDataset(sys.argv[1])[1]['x'].sum())"
    done = run(code, outputs[0] / "gzip", cwd=tmp_path, env=homeless, capture_output=True, text=True)
    assert done.stdout.split() == [str(package / "__init__.py"), str(outputs[1][1].sum())]
    assert not done.stderr and not list(tmp_path.rglob("*.nbi"))


@pytest.mark.parametrize(
    ("storage", "cause"),
    [
        ({}, "about as fast"),
        ({"chunks": (1, 1, 8, 8)}, "look up 48 chunks"),
        ({"chunks": (1, 3, 32, 32), "compression": "gzip"}, "undoes deflate"),
    ],
)
def test_inspect_says_what_makes_a_link_slow(tmp_path, storage, cause):
    pixels = np.random.default_rng(0).integers(0, 9, (50, 3, 32, 32), "u1")
    found = cli_json("inspect", write(tmp_path / "a.h5", {"x": pixels}, **storage))["link"]
    assert cause in found["speed"]
    assert (found["slowdown"] > 1.25) == bool(storage)


if __name__ == "__main__":
    print(json.dumps(survey(Path(sys.argv[1]))))
