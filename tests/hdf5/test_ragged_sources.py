"""Rows of their own lengths: NWB's indexed columns, MATLAB's text and cells, whole episodes, and long strings."""

import tracemalloc

import h5py
import numpy as np
import pytest
from scipy import sparse
from support import write

from h5convert import H5ConvertError, ShardDataset, convert

pytestmark = pytest.mark.filterwarnings("ignore::h5convert.H5ConvertWarning")


def rows(ds, name):
    return [np.asarray(row).tolist() for row in ds.column(name)]


def write_units(path, stops, columns):
    datasets = {"units/id": np.arange(len(stops))}
    for name, values in columns.items():
        datasets |= {f"units/{name}": values, f"units/{name}_index": np.array(stops, "u1")}
    with h5py.File(write(path, datasets), "a") as file:
        for name in columns:
            file[f"units/{name}_index"].attrs.update(neurodata_type="VectorIndex", target=file[f"units/{name}"].ref)
    return path


@pytest.mark.parametrize("options", [{"root": "units"}, {"root": "units", "fields": ["id", "t:float32", "xy", "tags"]}])
def test_a_column_with_its_index_is_one_ragged_field(tmp_path, out, options, tuning):
    stops = [3, 3, 4, 11, 12]
    columns = {"t": np.arange(12.0), "xy": np.arange(24).reshape(12, 2), "tags": np.array(list("abcdefghijkl"), "S")}
    write_units(tmp_path / "a.nwb", stops, columns)
    write_units(tmp_path / "b.nwb", stops, columns)

    report = convert(tmp_path, out, shard_size=150, jobs=1, **options)

    ds = ShardDataset(out)
    assert (len(ds), sorted(report.fields), report.skipped) == (10, ["id", "t", "tags", "xy"], [])
    for name, values in columns.items():
        expected = np.split(values.astype(str) if name == "tags" else values, stops[:-1])
        assert rows(ds, name) == [row.tolist() for row in expected] * 2


@pytest.mark.parametrize("stops", [[2, 1], [1, 4]])
def test_an_index_that_does_not_fit_its_column_is_refused(tmp_path, stops):
    source = write_units(tmp_path / "a.nwb", stops, {"t": np.arange(3)})

    with pytest.raises(H5ConvertError, match=r"a\.nwb.*/units/t_index.*damaged"):
        convert(source, tmp_path / "out", fields="units/t", jobs=1)


def put(file, name, value):
    """Store a value as MATLAB does: with its axes reversed, and cells as references."""
    attrs = {}
    if isinstance(value, list):
        entries = [put(file, f"#refs#/{name}{number}", each).ref for number, each in enumerate(value)]
        kind, array = "cell", np.array([entries], h5py.ref_dtype)
    elif isinstance(value, str):
        kind, array = "char", np.frombuffer(value.encode("utf-16-le"), "u2")[None]
    else:
        array = np.atleast_2d(value)
        kind = {"float64": "double", "bool": "logical"}.get(array.dtype.name, array.dtype.name)
    if not array.size:
        array, attrs = np.array(array.shape, "u8"), {"MATLAB_empty": 1}
    file[name] = array.T.astype("u1") if array.dtype == bool else array.T
    file[name].attrs.update(attrs, MATLAB_class=np.bytes_(kind))
    return file[name]


def test_matlabs_text_and_cells_are_what_matlab_shows(tmp_path, out, tuning):
    names = ["küche", "", "🙂 room"]
    vectors = [np.array([1.5, 2]), np.empty(0), np.array([[3.0], [4], [5]])]
    matrices = [np.ones((2, 3), "i2"), np.empty((0, 0)), np.arange(8, dtype="i2").reshape(2, 4)]
    with h5py.File(tmp_path / "a.mat", "w") as file:
        for name, value in {"names": names, "vectors": vectors, "matrices": matrices, "title": "rooms"}.items():
            put(file, name, value)
        put(file, "flags", np.array([[True, False, True]]))
        put(file, "nothing", np.empty((0, 4)))
        put(file, "mixed", ["text", np.ones(2), "text"])
        file["codes"] = np.array([list(b"ab"), list(b"cd"), list(b"e ")], "u2").T
        file["codes"].attrs["MATLAB_class"] = np.bytes_("char")

    report = convert(tmp_path / "a.mat", out, root="/", jobs=1)

    ds = ShardDataset(out)
    assert ds.column("names") == names
    assert ds.column("codes") == ["ab", "cd", "e "]
    assert rows(ds, "vectors") == [[1.5, 2], [], [3, 4, 5]]
    assert rows(ds, "matrices") == [matrix.T.tolist() for matrix in matrices]
    np.testing.assert_array_equal(ds.column("flags"), np.array([[1], [0], [1]], "u1"), strict=True)
    assert {name: array["shape"] for name, array in report.arrays.items()} == {"nothing": [4, 0], "title": []}
    assert ds.arrays["title"][()] == "rooms"
    assert [(item["path"], "char and double" in item["reason"]) for item in report.skipped] == [("/mixed", True)]


@pytest.mark.parametrize("second", [2, 5])
def test_cells_of_matrices_can_be_side_arrays(tmp_path, second):
    for name, width in (("a", 2), ("b", second)):
        with h5py.File(tmp_path / f"{name}.mat", "w") as file:
            put(file, "x", np.ones((1, 3)))
            put(file, "maps", [np.ones((2, width)), np.zeros((3, 3))])

    convert(tmp_path, tmp_path / "out", fields="x", keep="maps", jobs=1)

    ds = ShardDataset(tmp_path / "out")
    maps = (ds if second == 2 else ds.segments[1]).arrays["maps"]
    assert [maps[0].tolist(), maps[1].tolist()] == [np.ones((second, 2)).tolist(), np.zeros((3, 3)).tolist()]


@pytest.mark.parametrize("density", [0, 0.5])
def test_matlabs_sparse_matrices_turn_as_its_dense_ones_do(tmp_path, density):
    matrix = sparse.random(3, 5, density, "csc", rng=0)
    parts = {"jc": matrix.indptr, "ir": matrix.indices, "data": matrix.data} if density else {"jc": matrix.indptr}
    with h5py.File(write(tmp_path / "a.mat", {f"s/{name}": values for name, values in parts.items()}), "a") as file:
        file["s"].attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(3))

    convert(tmp_path / "a.mat", tmp_path / "out", fields="s", jobs=1)

    np.testing.assert_array_equal(ShardDataset(tmp_path / "out").column("s"), matrix.toarray().T)


@pytest.mark.parametrize("seed", range(4))
def test_whole_episodes_equal_their_slices(tmp_path, seed, tuning):
    rng = np.random.default_rng(seed)
    bounds = np.sort(rng.integers(0, 61, 40)).reshape(-1, 2) if seed else np.arange(0, 60, 3)[:, None] + [0, 2]
    values = rng.integers(0, 99, (3, 60))
    source = write(tmp_path / "a.h5", {"x": values, "bounds": bounds}, compression="gzip")
    options = {"segments": "offsets:bounds", "sample": "segment", "ragged": bool(seed), "shard_size": 100, "jobs": 1}

    convert(source, tmp_path / "out", fields="x[::-1, *]:int16", **options)

    assert rows(ShardDataset(tmp_path / "out"), "x") == [values[::-1, start:stop].tolist() for start, stop in bounds]


@pytest.mark.parametrize("storage", [{}, {"compression": "lzf", "shuffle": True}, {"compression": "gzip"}])
@pytest.mark.parametrize("in_compound", [False, True])
def test_long_strings_behind_short_ones_are_measured_unread(tmp_path, storage, in_compound):
    texts = [b"short"] * 300 + [b"x" * (1 << 20)] * 24
    text = h5py.string_dtype()
    values = np.array(texts, text)
    if in_compound:
        values = np.array([("tag", 1, each) for each in texts], [("tag", text), ("n", "i2"), ("text", text)])
    source = write(tmp_path / "a.h5", {"t": values}, **storage)
    options = {"fields": "t/text" if in_compound else "t", "shard_size": "4MiB", "jobs": 1}
    convert(write(tmp_path / "warm.h5", {"t": values[:2]}), tmp_path / "warm", **options)  # imports take memory too

    tracemalloc.start()
    try:
        report = convert(source, tmp_path / "out", **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert report.bytes == sum(map(len, texts)) + 8 * len(texts)
    assert peak < 12 << 20


def test_a_member_of_a_table_is_read_without_the_strings_beside_it(tmp_path):
    members = [("n", "i2"), ("tag", h5py.string_dtype()), ("spikes", h5py.vlen_dtype("f4"))]
    table = np.array(
        [(n, f"tag{n}", np.arange(n, dtype="f4"), "x" * 9999) for n in range(9)], [*members, ("text", members[1][1])]
    )
    source = write(tmp_path / "a.h5", {"t": table})
    # Point the long strings at nothing. Only a read that does not load them can succeed.
    with h5py.File(source) as file:
        start, size = file["t"].id.get_offset(), file["t"].id.get_storage_size()
    content = np.fromfile(source, np.uint8)
    content[start : start + size].reshape(9, -1)[:, -12:-4] = 0x7F
    content.tofile(source)

    convert(source, tmp_path / "out", root="t", fields=["n", "tag", "spikes"], jobs=1)

    ds = ShardDataset(tmp_path / "out")
    assert [rows(ds, name) for name, _ in members] == [
        [np.asarray(each).tolist() for each in table[name]] for name, _ in members
    ]
