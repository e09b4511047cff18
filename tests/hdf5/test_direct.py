"""Every known way in which reading HDF5's bytes directly could go wrong in silence, or do its work twice."""

import ctypes
import itertools
import os
import zlib

import deflate
import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t
from support import write

from h5convert import H5ConvertError, H5ConvertWarning, ShardDataset, convert
from h5convert.events import Listener
from h5convert.hdf5.file import chunk_index
from h5convert.hdf5.read.reader import Reader
from h5convert.hdf5.scan.source import ScanRequest, scan_file
from h5convert.model.selector import Selector

VALUES = np.arange(1, 1 + 22 * 10, dtype="i4").reshape(22, 10) * 100_003
FILTERS = {"deflate": ("set_deflate", 1), "shuffle": ("set_shuffle",), "fletcher32": ("set_fletcher32",)}
# A few chunks are indexed during the scan, and many by the task that reads them.
few_and_many_chunks = pytest.mark.parametrize("chunks", [(8, 4), (3, 3)], ids=["few", "many"])


@pytest.fixture
def source(tmp_path):
    return tmp_path / "a.h5"


@pytest.fixture
def inflated(monkeypatch):
    """An entry for each chunk that the direct decoder inflates."""
    calls, inflate = [], deflate.zlib_decompress
    monkeypatch.setattr(deflate, "zlib_decompress", lambda *given: calls.append(1) or inflate(*given))
    return calls


def converted(source, **options):
    convert(source, source.with_name("out"), jobs=1, **options)
    return ShardDataset(source.with_name("out"))


def assert_converts_to(source, expected, **options):
    np.testing.assert_array_equal(converted(source, **options).column("x"), expected, strict=True)


def assert_never_written(source, rows):
    with pytest.raises(H5ConvertError, match=f"/x: {len(rows)} samples from row {rows.start} on were never written"):
        converted(source)


def filtered(*names):
    plist = h5p.create(h5p.DATASET_CREATE)
    for method, *arguments in map(FILTERS.get, names):
        getattr(plist, method)(*arguments)
    return plist


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("maxshape", [(22, 10), (None, 10), (22, None), (None, None), (40, 30)], ids=str)
def test_chunks_land_in_their_place_with_every_index(source, libver, maxshape):
    with h5py.File(source, "w", libver=libver) as file:
        file.create_dataset("x", data=VALUES, chunks=(4, 3), maxshape=maxshape, compression="gzip")
    assert_converts_to(source, VALUES)


def test_wrong_chunk_coordinates_that_are_all_in_bounds(source):
    expected = np.zeros((4, 8), "i4")
    expected[:, :2] = VALUES[:4, :2]
    with h5py.File(source, "w", libver="latest") as file:
        file.create_dataset("x", (4, 8), "i4", chunks=(2, 2), maxshape=(4, None))[:, :2] = expected[:, :2]
    with pytest.warns(H5ConvertWarning, match="/x: some of its values were never written"):
        assert_converts_to(source, expected)


def test_a_dataset_that_was_shrunk(source):
    with h5py.File(source, "w") as file:
        file.create_dataset("x", data=VALUES, chunks=(4, 3), compression="gzip").resize((9, 5))
    assert_converts_to(source, VALUES[:9, :5])


@pytest.mark.parametrize("prepended", [False, True])
@pytest.mark.parametrize("layout", [{}, {"chunks": (3, 3)}, {"chunks": (8, 4), "compression": "gzip"}], ids=str)
def test_addresses_behind_a_user_block(source, layout, prepended):
    with h5py.File(source, "w", userblock_size=0 if prepended else 1024) as file:
        file.create_dataset("x", data=VALUES, **layout)
    if prepended:
        source.write_bytes(b"#" * 1024 + source.read_bytes())
    assert_converts_to(source, VALUES)


def test_a_never_written_dataset_behind_a_user_block(source):
    with h5py.File(source, "w", userblock_size=512) as file:
        file.create_dataset("x", (20,), "i4", fillvalue=7)
    assert_never_written(source, range(20))
    assert_converts_to(source, np.full(20, 7, "i4"), accept="x")


@pytest.mark.parametrize("order", [o for n in (1, 2, 3) for o in itertools.permutations(FILTERS, n)], ids="-".join)
def test_filters_in_any_order(source, order, inflated):
    values = VALUES.astype("f8")  # wider than a checksum, so a later shuffle has bytes left over
    with h5py.File(source, "w") as file:
        file.create_dataset("x", data=values, chunks=(8, 10), dcpl=filtered(*order))
    assert_converts_to(source, values)
    assert len(inflated) == 3 * ("deflate" in order)


def test_chunks_that_skip_some_of_their_filters(source):
    rows = VALUES[:5]
    shuffled = [row.view("u1").reshape(-1, 4).T.tobytes() for row in rows]
    stored = {
        0b00: zlib.compress(shuffled[0]),
        0b01: zlib.compress(rows[1].tobytes()),
        0b10: shuffled[2],
        0b11: rows[3].tobytes(),
        0xFFFFFFFF: rows[4].tobytes(),
    }
    with h5py.File(source, "w") as file:
        dataset = file.create_dataset("x", rows.shape, "i4", chunks=(1, 10), shuffle=True, compression="gzip")
        for row, (mask, data) in enumerate(stored.items()):
            dataset.id.write_direct_chunk((row, 0), data, mask)
    assert_converts_to(source, rows)


@few_and_many_chunks
@pytest.mark.parametrize("filters", [["shuffle"], ["shuffle", "deflate"], ["fletcher32"]], ids="-".join)
def test_edge_chunks_that_are_stored_unfiltered(source, filters, chunks):
    plist = filtered(*filters)
    plist.set_chunk(chunks)
    assert ctypes.PyDLL(h5py.defs.__file__).H5Pset_chunk_opts(ctypes.c_int64(plist.id), 2) >= 0
    with h5py.File(source, "w", libver="latest") as file:
        dataset = h5d.create(file.id, b"x", h5t.NATIVE_INT32, h5s.create_simple(VALUES.shape), plist)
        dataset.write(h5s.ALL, h5s.ALL, VALUES)
    assert_converts_to(source, VALUES)


def test_shuffle_is_as_wide_as_the_whole_element(source):
    padded = np.zeros(600, np.dtype([("byte", "u1"), ("number", "f8")], align=True))
    padded["byte"], padded["number"] = np.arange(600) % 251, np.arange(600) / 7
    triples = np.arange(1800, dtype="f4").reshape(600, 3)
    waves, words = (np.arange(600) * (1 + 2j)).astype("c8"), [f"{n:05}" for n in range(600)]
    layout = {"chunks": (400,), "shuffle": True, "compression": "gzip"}
    write(source, {"padded": padded, "waves": waves, "words": np.array(words, "S5")}, **layout)
    with h5py.File(source, "a") as file:
        file.create_dataset("triples", (600,), ("f4", (3,)), **layout)[...] = triples

    ds = converted(source)

    assert ds.column("words") == words
    numbers = {"padded/byte": padded["byte"], "padded/number": padded["number"], "triples": triples, "waves": waves}
    for name, values in numbers.items():
        np.testing.assert_array_equal(ds.column(name), values, strict=True)


@pytest.mark.parametrize("row", [[0] * 4, [255] * 4, [255, 255, 0, 0], [1, 2, 3], [255] * 1001], ids=lambda r: r[:4])
def test_fletcher32_at_its_corners(source, row):
    values = np.array([row, row], "u1")
    write(source, {"x": values}, chunks=(1, len(row)), fletcher32=True)
    assert_converts_to(source, values)


def rewrite_first_chunk(source, change):
    with h5py.File(source, "a") as file:
        dataset = file["x"].id
        dataset.write_direct_chunk((0, 0), change(dataset.read_direct_chunk((0, 0))[1]))


def shortened(stream):
    return zlib.compress(zlib.decompress(stream)[:-8])


def test_the_checksum_that_early_hdf5_wrote_is_accepted(source):
    write(source, {"x": VALUES}, chunks=(8, 10), fletcher32=True)
    rewrite_first_chunk(source, lambda data: data[:-4] + np.frombuffer(data[-4:], "u2").byteswap().tobytes())
    assert_converts_to(source, VALUES)


@pytest.mark.parametrize(
    ("filters", "change"),
    [
        pytest.param(["fletcher32"], lambda data: b"?" + data[1:], id="wrong-fletcher32"),
        pytest.param(["deflate"], lambda data: data[:-4] + b"????", id="wrong-adler32"),
        pytest.param(["deflate"], lambda data: data[:-20], id="cut-stream"),
        pytest.param(["deflate"], shortened, id="short"),
        pytest.param(["shuffle", "deflate"], shortened, id="short-and-shuffled"),
    ],
)
def test_a_chunk_that_does_not_decode_whole_is_refused(source, filters, change):
    write(source, {"x": VALUES}, chunks=(8, 10), dcpl=filtered(*filters))
    rewrite_first_chunk(source, change)
    with pytest.raises(H5ConvertError, match=r"a\.h5: /x: rows 0 to 7 cannot be read"):
        converted(source)


def test_a_short_chunk_is_refused_also_where_hdf5_does_the_reading(source):
    with h5py.File(source, "w", libver="latest") as file:
        file.create_dataset("x", data=VALUES, chunks=(8, 10), maxshape=(22, None), compression="gzip")
    rewrite_first_chunk(source, shortened)
    with pytest.raises(H5ConvertError, match=r"a\.h5: /x: rows 0 to 7 cannot be read"):
        converted(source)


def test_bytes_behind_a_deflate_stream_are_ignored(source):
    write(source, {"x": VALUES}, chunks=(8, 10), compression="gzip")
    rewrite_first_chunk(source, lambda data: data + b"padding")
    assert_converts_to(source, VALUES)


@few_and_many_chunks
@pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
def test_unwritten_chunks_read_as_the_fill_value(source, compression, chunks):
    expected = np.full_like(VALUES, -5)
    expected[: chunks[0]] = VALUES[: chunks[0]]
    with h5py.File(source, "w") as file:
        dataset = file.create_dataset("x", VALUES.shape, ">i4", chunks=chunks, compression=compression, fillvalue=-5)
        dataset[: chunks[0]] = VALUES[: chunks[0]]
    assert_never_written(source, range(chunks[0], len(VALUES)))
    assert_converts_to(source, expected, accept="x")


@pytest.mark.parametrize("fill", ["", "n/a"])
def test_unwritten_chunks_of_text_read_as_the_fill_value(source, fill):
    with h5py.File(source, "w") as file:
        file.create_dataset("x", (5,), h5py.string_dtype(), chunks=(2,), fillvalue=fill)[0] = "a"
    assert converted(source, accept="x").column("x") == ["a", fill, fill, fill, fill]
    assert_never_written(source, range(1, 5))


def test_unwritten_chunks_without_a_fill_read_as_zeros_and_not_as_old_memory(source):
    expected = np.zeros((16, 1 << 16), "i4")
    expected[:8] = 9
    with h5py.File(source, "w") as file:
        file.create_dataset("x", expected.shape, "i4", chunks=(1, 1 << 16), fillvalue=7, fill_time="never")[:8] = 9
    assert_never_written(source, range(8, 16))
    assert_converts_to(source, expected, accept="x")


@pytest.mark.parametrize("layout", [{}, {"chunks": (8, 4), "compression": "gzip"}, {"chunks": (3, 3)}], ids=str)
def test_addresses_behind_an_external_link_belong_to_the_other_file(source, layout):
    with h5py.File(source.with_name("other.h5"), "w", userblock_size=512) as file:
        file.create_dataset("real", data=VALUES, **layout)
    with h5py.File(source, "w") as file:
        file["x"] = h5py.ExternalLink("other.h5", "/real")
        file["decoy"] = np.full((22, 500), -1)
    assert_converts_to(source, VALUES)


@pytest.mark.parametrize("layout", [{}, {"chunks": (100,)}, {"chunks": (5000,), "compression": "lzf"}], ids=str)
def test_a_file_that_is_truncated_after_the_scan_never_gives_zeros(source, layout):
    class Truncates(Listener):
        def planned(self, report):
            os.truncate(source, source.stat().st_size // 2)

    write(source, {"x": np.arange(10_000)}, **layout)
    with pytest.raises(H5ConvertError, match=r"a\.h5"):
        converted(source, listener=Truncates())
    assert not (source.with_name("out") / "manifest.json").exists()


def test_a_rewritten_file_is_not_read_with_its_old_index(source):
    for values in (VALUES, VALUES // 100_003):
        write(source, {"x": values}, chunks=(3, 3), compression="gzip")
        assert_converts_to(source, values)


def test_chunks_that_span_many_shards_are_inflated_once(source, inflated):
    values = np.arange(2000 * 64, dtype="i4").reshape(2000, 8, 8)
    write(source, {"x": values}, chunks=(500, 2, 4), compression="gzip")
    assert_converts_to(source, values, shard_size="30KiB")
    assert len(inflated) == 4 * 4 * 2


def test_one_column_a_chunk_is_inflated_once_though_the_band_exceeds_memory(source, inflated):
    values = np.arange(16_384 * 128, dtype="i8").reshape(16_384, 128)
    write(source, {"x": values}, chunks=(16_384, 1), shuffle=True, compression="gzip", compression_opts=1)
    assert_converts_to(source, values, memory="8MiB", shard_size="2MiB")
    assert len(inflated) == 128


def test_samples_across_the_chunks_are_inflated_once(source, inflated):
    values = np.arange(96 * 8192, dtype="i8").reshape(96, 8192)
    write(source, {"x": values}, chunks=(1, 8192), shuffle=True, compression="gzip", compression_opts=1)
    assert_converts_to(source, values.T, axis=1, memory="8MiB", shard_size="1MiB")
    assert len(inflated) == 96


@pytest.mark.parametrize("shard_size", ["64KiB", "64MiB"])
def test_the_members_of_a_compound_share_their_chunks(source, inflated, shard_size):
    table = np.zeros(60_000, [("id", "i8"), ("flag", "u1"), ("pose", "f4", (7,))])
    table["id"], table["flag"], table["pose"] = np.arange(60_000), 3, np.arange(7)
    write(source, {"table": table}, chunks=(1000,), compression="gzip", compression_opts=1)

    ds = converted(source, shard_size=shard_size)

    for member in table.dtype.names:
        np.testing.assert_array_equal(ds.column(f"table/{member}"), table[member], strict=True)
    assert 60 <= len(inflated) <= 66


def test_a_path_that_is_used_twice_is_inflated_once(source, inflated):
    values = np.arange(20_000 * 32, dtype="i4").reshape(20_000, 32)
    write(source, {"obs": values}, chunks=(200, 32), compression="gzip", compression_opts=1)

    ds = converted(source, fields=["now=obs[:-1]", "next=obs[1:]"], shard_size="512KiB")

    np.testing.assert_array_equal(ds.column("now"), values[:-1])
    np.testing.assert_array_equal(ds.column("next"), values[1:])
    assert 100 <= len(inflated) <= 110


def test_chunks_outside_a_crop_are_not_inflated(source, inflated):
    write(source, {"x": VALUES}, chunks=(11, 2), compression="gzip")
    assert_converts_to(source, VALUES[11:, 2:6], fields="x[11:, 2:6]")
    assert len(inflated) == 2


@pytest.mark.parametrize("is_linked", [False, True])
def test_an_hdf5_that_leaves_the_user_block_out_of_chunk_addresses(source, monkeypatch, is_linked):
    def as_before_1_14_4(dataset):
        rows = np.array(list_chunks(dataset)).reshape(-1, 5)
        rows[:, 0] -= 512
        return rows.ravel()

    values = np.arange(160, dtype="i4").reshape(10, 16)
    values[0] = 0  # as are the bytes before it, so that a probe of this chunk would pass
    with h5py.File(source.with_name("b.h5") if is_linked else source, "w", userblock_size=512) as file:
        file.create_dataset("x", data=values, chunks=(1, 16))
    if is_linked:
        with h5py.File(source, "w") as file:
            file["x"] = h5py.ExternalLink("b.h5", "/x")
    list_chunks = chunk_index.list_chunks
    if h5py.version.hdf5_version_tuple >= (1, 14, 4):
        monkeypatch.setattr(h5py.version, "hdf5_version_tuple", (1, 14, 3))
        monkeypatch.setattr(chunk_index, "list_chunks", as_before_1_14_4)
    assert_converts_to(source, values)


@pytest.mark.filterwarnings("ignore:.*never written")
@pytest.mark.parametrize("seed", range(6))
def test_any_box_of_many_small_chunks(source, tuning, seed):
    generator = np.random.default_rng(seed)
    shape = [(700,), (40, 23), (11, 9, 10)][seed % 3]
    record = np.dtype([("id", ">i2"), ("pair", "f4", (2,))])
    values = np.frombuffer(generator.integers(60, size=np.prod(shape) * 10, dtype="u1"), record).reshape(shape)
    layouts = {"plain": {}, "gzip": {"compression": "gzip", "shuffle": True}, "lzf": {"compression": "lzf"}}
    with h5py.File(source, "w") as file:
        for name, layout in layouts.items():
            chunks = tuple(generator.integers(1, 4, len(shape)))
            file.create_dataset(name, data=values, chunks=chunks, **layout)
            file.create_dataset(f"holed_{name}", shape, record, chunks=chunks, **layout)[:-4] = values[:-4]
        expected = {f"{name}/{member}": file[name][member] for name in file for member in record.names}
    (root,) = scan_file(ScanRequest(Selector(), {}), str(source)).roots

    assert root.nodes.keys() == expected.keys()
    with Reader() as reader:
        for name, node in root.nodes.items():
            for step in (1, 2, 5):
                cuts = tuple(slice(generator.integers(min(size, 3)), None, step) for size in node.shape)
                box = tuple(range(size)[cut] for size, cut in zip(node.shape, cuts, strict=True))
                np.testing.assert_array_equal(reader.read(node, box), expected[name][cuts])


def test_one_short_chunk_among_many_small_ones_is_refused(source):
    write(source, {"x": VALUES}, chunks=(1, 2), compression="gzip")
    rewrite_first_chunk(source, lambda stream: zlib.compress(zlib.decompress(stream)[:-4]))
    with pytest.raises(H5ConvertError, match=r"a\.h5: /x: rows 0 to 0 cannot be read: a chunk has 4 of 8 bytes"):
        converted(source)
