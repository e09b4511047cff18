"""Sparse matrices come out as scipy reads them, along either axis."""

import random

import h5py
import numpy as np
import pytest
from scipy import sparse

from h5convert import H5ConvertError, ShardDataset, convert
from h5convert.hdf5.read.reader import Reader


def write_matrix(path, matrix, name="X", old=False, **storage):
    with h5py.File(path, "a") as file:
        group = file.create_group(name)
        if old:
            group.attrs.update({"h5sparse_format": matrix.format, "h5sparse_shape": matrix.shape})
        else:
            group.attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": matrix.shape})
        for part in ("data", "indices", "indptr"):
            values = getattr(matrix, part)
            group.create_dataset(part, data=values, **(storage if len(values) > 8 else {}))
    return path


def untidy(seed, shape, kind, dtype="f4"):
    """A matrix with empty lines, indices in any order, and some places twice."""
    rng = np.random.default_rng(seed)
    lines, width = shape if kind == "csr" else shape[::-1]
    counts = rng.choice([0, 1, 4, width], lines)
    arrays = (rng.integers(1, 9, counts.sum()).astype(dtype), rng.integers(width, size=counts.sum()))
    return getattr(sparse, f"{kind}_matrix")((*arrays, np.append(0, counts.cumsum())), shape=shape)


@pytest.mark.parametrize("seed", range(10))
def test_any_crop_of_any_matrix_equals_scipys(tmp_path, seed, tuning):
    rng = random.Random(seed)
    slices = {":": np.s_[:], "2:-3": np.s_[2:-3], "1::3": np.s_[1::3], "::-2": np.s_[::-2]}
    crop = rng.choices(sorted(slices), k=2) if seed > 3 else [":", ":"]
    axis = seed % 2
    expected = []
    for number, kind in enumerate(("csr", "csc")):
        matrix = untidy([seed, number], (31, 23), kind, rng.choice(["f4", "i2"]))
        storage = rng.choice([{}, {"chunks": (7,), "compression": "gzip"}, {"chunks": (5,), "compression": "lzf"}])
        write_matrix(tmp_path / f"{number}.h5", matrix, old=rng.random() < 0.3, **storage)
        expected.append(np.moveaxis(matrix.toarray()[slices[crop[0]], slices[crop[1]]], axis, 0))
    out = tmp_path / ("out.zarr" if seed % 3 == 0 else "out")

    field = f"X[{', '.join(crop)}]:float64"
    convert(tmp_path, out, fields=field, axis=axis, shard_size=rng.choice([300, "1MiB"]), jobs=1)

    found = ShardDataset(out).column("X")
    assert found.dtype == np.float64
    np.testing.assert_array_equal(found, np.concatenate(expected))


def test_columns_are_transposed_in_one_pass_however_many_shards_they_fill(tmp_path, tiny_tuning, monkeypatch):
    matrix = sparse.random(200, 40, 0.2, "csc", rng=0)
    source = write_matrix(tmp_path / "a.h5", matrix)
    entries = []
    read = Reader.read

    def counting(self, node, box):
        if node.path == "/X/indices":
            entries.append(len(box[0]))
        return read(self, node, box)

    monkeypatch.setattr(Reader, "read", counting)
    report = convert(source, tmp_path / "out", fields="X", shard_size=1000, jobs=1)

    assert report.shards > 10
    assert sum(entries) == matrix.nnz
    np.testing.assert_array_equal(ShardDataset(tmp_path / "out").column("X"), matrix.toarray())


def test_a_row_of_cell_rangers_matrix_is_a_cell(tmp_path):
    genes_by_cells = untidy(0, (9, 5), "csc", "i4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for part in ("data", "indices", "indptr", "shape"):
            file[f"matrix/{part}"] = getattr(genes_by_cells, part)
        file["matrix/barcodes"] = np.array(list("abcde"), "S")

    convert(tmp_path / "a.h5", tmp_path / "out", fields=["matrix", "barcode=matrix/barcodes"], jobs=1)

    ds = ShardDataset(tmp_path / "out")
    np.testing.assert_array_equal(ds.column("matrix"), genes_by_cells.toarray().T)
    assert ds.column("barcode") == list("abcde")


@pytest.mark.parametrize("options", [{"fields": "X", "keep": "graph"}, {"root": "/"}, {"keep": "graph"}])
def test_a_matrix_that_is_a_side_array_keeps_its_parts(tmp_path, options):
    graph = sparse.random(6, 6, 0.5, "csr", rng=1)
    write_matrix(tmp_path / "a.h5", sparse.random(20, 30, 0.5, "csr", rng=0))
    write_matrix(tmp_path / "a.h5", graph, "graph")

    convert(tmp_path / "a.h5", tmp_path / "out", jobs=1, **options)

    ds = ShardDataset(tmp_path / "out")
    parts = tuple(ds.arrays[f"graph/{part}"][:] for part in ("data", "indices", "indptr"))
    assert len(ds) == 20
    np.testing.assert_array_equal(sparse.csr_matrix(parts, (6, 6)).toarray(), graph.toarray())


def test_the_parts_of_a_matrix_can_still_be_taken_as_episodes(tmp_path):
    matrix = sparse.random(7, 9, 0.4, "csr", rng=0)
    source = write_matrix(tmp_path / "a.h5", matrix)

    convert(source, tmp_path / "out", segments="offsets:X/indptr", sample="segment", ragged=True, jobs=1)

    rows = ShardDataset(tmp_path / "out").column("X/indices")
    assert [row.tolist() for row in rows] == [row.indices.tolist() for row in matrix]


@pytest.mark.parametrize("field", ["X", "X[:, *]"])
@pytest.mark.parametrize(
    ("part", "at", "value", "cause"),
    [
        ("indices", 2, 4, "X/indices.*entry 2 is 4"),
        ("indices", 0, -1, "X/indices.*entry 0 is -1"),
        ("indptr", 0, 1, "X/indptr.*entry 0 is 1"),
        ("indptr", 2, 1, "X/indptr.*entry 2 is 1"),
        ("indptr", 3, 13, "X/indptr.*entry 3 is 13"),
    ],
)
def test_a_damaged_matrix_is_refused(tmp_path, field, part, at, value, cause):
    source = write_matrix(tmp_path / "a.h5", sparse.csr_matrix(np.ones((3, 4))))
    with h5py.File(source, "a") as file:
        file["X"][part][at] = value

    with pytest.raises(H5ConvertError, match=f"a.h5.*{cause}"):
        convert(source, tmp_path / "out", fields=field, jobs=1)


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ("X:uint8", "row 1 holds 300"),
        ("X[:, 0]", "one of its rows or columns"),
        ("X[None]", "nothing that is selected has an axis|one of its rows"),
        ("twice", "add up to more than int8"),
        ("short", "has 3 entries, and its shape needs 6"),
    ],
)
def test_what_would_change_a_value_is_refused(tmp_path, field, cause):
    source = write_matrix(tmp_path / "a.h5", sparse.csr_matrix([[1, 0], [0, 300]]))
    write_matrix(source, sparse.csr_matrix((np.array([100, 100], "i1"), [0, 0], [0, 2]), shape=(1, 1)), "twice")
    write_matrix(source, sparse.csr_matrix(np.eye(2)), "short")
    with h5py.File(source, "a") as file:
        file["short"].attrs["shape"] = [5, 2]

    with pytest.raises(H5ConvertError, match=cause):
        convert(source, tmp_path / "out", fields=field, jobs=1)
