"""Columns of every kind come back as numpy has them: in each format, mapped or not, and at any block size."""

import math
from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse
from h5convert.format.packer import Packer
from h5convert.format.read.columns import ColumnReader
from h5convert.format.read.files import Files

from h5convert.common.memory import Buffers, objects
from h5convert.common.runs import copy_runs
from h5convert.format.encoding import Encoding
from h5convert.format.manifest import Column
from h5convert.format.shards import shard_writer
from h5convert.format.sparse import SparseRows

ROWS = 23
DTYPES = ["|u1", "|b1", "<i2", "<f4", "<i8", "<c16", "<M8[s]"]
STORAGE = {
    "npy": ("npy", None),
    "npy, not mapped": ("npy", None),
    "zarr": ("zarr", "none"),
    "zstd": ("zarr", "zstd:1"),
    "blosc": ("zarr", "blosc-lz4:5"),
}
KINDS = [
    ("number", ()),
    ("number", (3, 4, 5)),
    ("number", (2, 0)),
    ("number", (None,)),
    ("number", (None, 3)),
    ("number", (2, None, None)),
    ("number", (None, 2, None)),
    ("sequence", ()),
    ("sequence", (2,)),
    ("text", ()),
    ("text", (None, 2)),
    ("bytes", ()),
    ("sparse", (9,)),
]


def assert_same(actual, expected):
    if isinstance(expected, list) or getattr(expected, "dtype", None) == object:  # noqa: E721
        assert np.shape(actual) == expected.shape if isinstance(expected, np.ndarray) else type(actual) is list
        for mine, theirs in zip(actual, expected, strict=True):
            assert_same(mine, theirs)
    elif isinstance(expected, str | bytes):
        assert actual == expected
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def random_row(rng, element, dtype, shape):
    shape = [rng.integers(6) if length is None else length for length in shape]
    if element == "number":
        return rng.integers(100, size=shape).astype(dtype)
    if element == "sparse":
        return (rng.integers(100, size=shape) * (rng.random(shape) < rng.random())).astype(dtype)
    elements = [rng.integers(100, size=rng.integers(12)).astype(dtype) for _ in range(math.prod(shape))]
    if element != "sequence":
        elements = [each.tobytes() for each in elements]
    if element == "text":
        elements = [each.decode() + "é" * (len(each) % 2) for each in elements]
    return objects(elements).reshape(shape) if shape else elements[0]


def block_of(rows, encoding):
    """These rows in the form in which the sources give them."""
    if encoding.sparse:
        dense = np.array(rows)
        pattern = scipy.sparse.csr_array(dense.astype(bool))
        return SparseRows(pattern.indptr.astype("i8"), pattern.indices, dense[dense.astype(bool)], dense.shape[1])
    if encoding.element == "text":
        encode = np.frompyfunc(str.encode, 1, 1)
        rows = [encode(row) if encoding.shape else row.encode() for row in rows]
    if encoding.shape == () and not encoding.dense:
        return objects(rows)
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else objects(rows)


def cuts(rng, start, stop):
    return sorted({start, stop, *rng.integers(start, stop, 3).tolist()})


def store(folder, rng, element, shape, storage, dtype=None):
    """A reader of random rows in random shards, and the rows."""
    dtype = dtype or ("|u1" if element in ("text", "bytes") else str(rng.choice(DTYPES)))
    rows = [random_row(rng, element, dtype, shape) for _ in range(ROWS)]
    chunk_bytes = int(rng.choice([16, 50, 500]))
    encoding = Encoding(element, dtype, shape, *storage, chunk_bytes, None)
    bounds = cuts(rng, 0, ROWS)
    if encoding.dense:
        shard_rows = encoding.parts["values"].chunk_rows * int(rng.integers(1, 5))
        encoding = Encoding(element, dtype, shape, *storage, chunk_bytes, shard_rows)
        bounds = [*range(0, ROWS, shard_rows), ROWS]
    column = Column("x", "sample", ROWS, encoding)
    for number, (start, stop) in enumerate(pairwise(bounds)):
        writers = {}
        for part, spec in encoding.parts.items():
            path = folder / column.path(part, number)
            path.parent.mkdir(parents=True, exist_ok=True)
            writers[part] = shard_writer(str(path), spec, None)
        packer = Packer(encoding)
        for first, last in pairwise(cuts(rng, start, stop)):
            for part, values in packer.pack(block_of(rows[first:last], encoding)):
                writers[part].append(values)
        column.shards.append({"rows": stop - start, "files": {part: each.finish() for part, each in writers.items()}})
    reader = ColumnReader.of(column, str(folder), Files())
    reader.column = column
    return reader, rows


@pytest.fixture(params=STORAGE)
def storage(request, limits, tuning):
    limits(maps=0 if "not mapped" in request.param else 24_000)
    return STORAGE[request.param]


def columns(tmp_path, storage, wanted=lambda encoding: True):
    """For each kind of column a reader, its rows, and a source of chance."""
    for seed, (element, shape) in enumerate(KINDS):
        if wanted(Encoding(element, "|u1", shape, *storage, 1, None)):
            rng = np.random.default_rng([seed, len(str(storage))])
            yield *store(tmp_path / str(seed), rng, element, shape, storage), rng


def batches(rng):
    return [np.arange(ROWS), *(rng.integers(ROWS, size=size) for size in (0, 1, 5, 150))]


def test_rows_of_every_kind_come_back(tmp_path, storage):
    for reader, rows, rng in columns(tmp_path, storage):
        encoding = reader.column.encoding
        stacked = encoding.dense or encoding.sparse
        for at in batches(rng):
            assert_same(reader.take(at, Buffers(1)), np.array(rows)[at] if stacked else [rows[row] for row in at])
        for start, stop in [(0, ROWS), (ROWS, ROWS), *pairwise(cuts(rng, 0, ROWS))]:
            assert_same(reader.read(start, stop), np.array(rows)[start:stop] if stacked else rows[start:stop])
        reader.verify()


def test_ragged_rows_come_flat_and_padded_with_their_shapes(tmp_path, storage):
    for reader, rows, rng in columns(tmp_path, storage, lambda encoding: encoding.ragged):
        shape = reader.column.encoding.shape or (None,)
        for at in batches(rng):
            fill = rng.choice([0, -1, 7]).astype(rows[0].dtype)
            wanted = [rows[row] for row in at]
            shapes = np.array([row.shape for row in wanted], "i8").reshape(-1, len(shape))
            assert_same(reader.shapes(at), shapes)
            assert_same(reader.lengths(at), shapes[:, shape.index(None)])
            size = int(rng.integers(1, len(at) + 2))
            for first, batch in zip(range(0, len(at), size), reader.take_padded(at, size, fill), strict=True):
                own = shapes[first : first + size]
                padded = np.full((len(own), *own.max(axis=0)), fill)
                for target, row in zip(padded, wanted[first:], strict=False):
                    target[tuple(map(slice, row.shape))] = row
                assert_same(list(batch), [padded, own])


def test_boxes_are_the_slices_of_numpy(tmp_path, storage):
    for reader, rows, rng in columns(tmp_path, storage, lambda each: each.ragged or each.dense or each.sparse):
        for rank in range(1, rows[0].ndim + 1):
            box = rng.integers(1, 3, rank)
            fitting = [number for number, row in enumerate(rows) if (row.shape[-rank:] >= box).all()]
            at = rng.choice(np.array(fitting, "i8"), 9 if fitting else 0)
            corners = np.array([rng.integers(rows[row].shape[-rank:] - box + 1) for row in at], "i8").reshape(-1, rank)
            expected = [rows[row][..., *map(slice, low, low + box)] for row, low in zip(at, corners, strict=True)]
            assert_same(list(reader.take_boxes(at, corners, box.tolist())), expected)
            if fitting:
                with pytest.raises(IndexError, match="outside"):
                    reader.take_boxes(at, corners + 5, box.tolist())


def test_the_byte_ranges_of_rows_are_all_that_reading_them_needs(tmp_path, storage, monkeypatch):
    monkeypatch.setattr("h5convert.format.read.chunk_reader.ChunkReader.verify", lambda self, number: None)
    for reader, rows, rng in columns(tmp_path, storage):
        at = rng.integers(ROWS, size=3)
        needed = {}
        for shard, starts, stops in reader.ranges(at):
            needed.setdefault(shard.path, []).extend(map(slice, starts, stops))
        folder = tmp_path / str(KINDS.index((reader.column.encoding.element, reader.column.encoding.shape)))
        for part in {"values", "indices"} & reader.column.encoding.parts.keys():
            for number, shard in enumerate(reader.column.shards):
                path = folder / reader.column.path(part, number)
                spec, record = reader.column.encoding.parts[part], shard["files"][part]
                whole = np.fromfile(path, "u1")
                kept = np.zeros(len(whole), bool)
                for each in needed.get(str(path), []):
                    kept[each] = True
                if storage[0] == "npy":
                    kept[: len(whole) - record["rows"] * spec.row_bytes] = True
                else:
                    kept[-16 * spec.chunks_per_shard(record["rows"]) - 4 :] = True
                np.where(kept, whole, 255).tofile(path)
        fresh = ColumnReader.of(reader.column, str(folder), Files())
        assert_same([*fresh.take(at)], [rows[row] for row in at])


@pytest.mark.parametrize(("width", "stored_as"), [(2**16, "<u2"), (2**16 + 1, "<i4"), (2**31, "<i4"), (2**40, "<i8")])
def test_sparse_indices_take_the_narrowest_type_that_holds_the_last_column(tmp_path, width, stored_as):
    encoding = Encoding("sparse", "<f4", (width,), "npy", None, 0, None)
    column = Column("x", "sample", 2, encoding)
    block = SparseRows(np.array([0, 0, 2]), np.array([width - 1, 0]), np.array([1.5, 2.5]), width)
    files = {}
    for part, values in Packer(encoding).pack(block):
        (tmp_path / "x" / part).mkdir(parents=True)
        writer = shard_writer(str(tmp_path / column.path(part, 0)), encoding.parts[part], None)
        writer.append(values)
        files[part] = writer.finish()
    column.shards.append({"rows": 2, "files": files})
    assert np.load(tmp_path / "x/indices/00000000.npy").dtype == stored_as
    read = ColumnReader.of(column, str(tmp_path), Files()).take_sparse(np.array([1, 0]))
    assert (read.offsets.tolist(), read.indices.tolist(), read.values.tolist()) == (
        [0, 2, 2],
        [width - 1, 0],
        [1.5, 2.5],
    )


def test_sparse_rows_are_cut_and_made_dense_as_scipy_does(tuning):
    matrix = scipy.sparse.random_array((40, 11), density=0.3, format="csr", rng=np.random.default_rng(0))
    rows = SparseRows(matrix.indptr.astype("i8"), matrix.indices, matrix.data, 11)
    for cut in (slice(None), slice(3, 17), slice(9, 2), slice(None, None, -3), slice(35, 99)):
        assert_same(rows[cut].to_dense(), matrix.toarray()[cut])
    assert_same(rows.take(np.array([5, 5, 39, 0])).to_dense(), matrix[[5, 5, 39, 0]].toarray())


@pytest.mark.parametrize("longest", [3, 300, 5000, 100_000])
def test_copying_runs_touches_nothing_else(longest):
    rng = np.random.default_rng(longest)
    source = rng.integers(1, 256, 4 * longest, "u1")
    sizes = rng.integers(1, longest, 400)
    starts = rng.integers(len(source) - sizes + 1)
    places = np.cumsum(sizes + 2) - sizes
    target = np.zeros(places[-1] + sizes[-1], "u1")
    expected = target.copy()
    for start, size, place in zip(starts, sizes, places, strict=True):
        expected[place : place + size] = source[start : start + size]
    copy_runs(source, starts, sizes, target, places)
    assert np.array_equal(target, expected)
