"""Every HDF5 type gives the right values, or is skipped or refused with its cause. So does every cast."""

import json

import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t
from support import invoke, meaning, write

from h5convert import H5ConvertError, ShardDataset, convert

pytestmark = pytest.mark.filterwarnings("ignore:skipped")


@pytest.fixture
def source(tmp_path):
    return tmp_path / "a.h5"


@pytest.fixture(params=[None, "gzip", "lzf"], ids=["contiguous", "direct", "library"])
def compression(request):
    """One for each way in which values are read."""
    return request.param


def converted(source, out=None, **options):
    out = out or source.with_name("out")
    convert(source, out, jobs=1, **options)
    return ShardDataset(out)


def write_raw(path, type_id, elements, compression=None):
    """A dataset `x` of any type, whose elements are these very bytes."""
    plist = h5p.create(h5p.DATASET_CREATE)
    if compression:
        plist.set_chunk((max(1, len(elements) // 2),))
        plist.set_filter({"gzip": 1, "lzf": 32000}[compression], 1, (1,))
    with h5py.File(path, "w") as file:
        dataset = h5d.create(file.id, b"x", type_id, h5s.create_simple((len(elements),)), plist)
        dataset.write(h5s.ALL, h5s.ALL, elements, type_id)
    return path


def write_sequences(path, dtype, rows, **options):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", (len(rows),), h5py.vlen_dtype(np.dtype(dtype)), **options)
        for number, row in enumerate(rows):
            dataset[number] = np.array(row, dtype)
    return path


def assert_equal(actual, expected, dtype=None):
    np.testing.assert_array_equal(actual, np.asarray(expected, dtype), strict=True)


def test_big_endian_becomes_native(source, out, compression):
    write(source, {"x": np.arange(6, dtype=">f4")}, compression=compression)
    assert_equal(converted(source, out).column("x"), range(6), "=f4")


@pytest.mark.parametrize("dtype", [">i4", ">f8", "<u2"])
def test_sequences_of_either_byte_order(source, compression, dtype):
    write_sequences(source, dtype, [[1, 2, 3], [], [4]], compression=compression)
    for row, expected in zip(converted(source).column("x"), [[1, 2, 3], [], [4]], strict=True):
        assert_equal(row, expected, dtype[1:])


def test_verify_is_not_fooled_by_big_endian_sequences(source):
    out = source.with_name("out")
    converted(write_sequences(source, ">i4", [[1, 2, 3], [4]]), out)
    invoke("verify", out, "--source")
    write_sequences(source, ">i4", [[1 << 24, 2 << 24, 3 << 24], [4 << 24]])  # h5py reads these as 1, 2, 3 and 4
    assert "row 0" in invoke("verify", out, "--source", code=1).stderr


def test_text_comes_back_as_str(source, out, compression):
    write(source, {"free": ["a", "é", ""], "fixed": np.array([b"abcd", b"a", b""], "S4")}, compression=compression)
    ds = converted(source, out)
    assert ds.take([0, 1, 2]) == {"free": ["a", "é", ""], "fixed": ["abcd", "a", ""]}
    assert {type(value) for value in ds[1].values()} == {str}


def test_text_loses_no_byte(source, out):
    raw = [b"\xff\xfe", b"caf\xe9", b"ok"]
    ds = converted(write(source, {"x": np.array(raw, object)}), out, fields=["x", "raw=x:bytes"])
    assert [text.encode("utf-8", "surrogateescape") for text in ds.column("x")] == ds.column("raw") == raw


@pytest.mark.parametrize(
    ("padding", "stored", "meant"),
    [
        (h5t.STR_NULLPAD, [b"ab\0\0\0", b"a\0b\0\0", b"full ", b""], ["ab", "a\0b", "full ", ""]),
        (h5t.STR_NULLTERM, [b"ab\0xy", b"\0junk", b"fives", b"a  \0"], ["ab", "", "fives", "a  "]),
        (h5t.STR_SPACEPAD, [b"ab   ", b" a b ", b"fives", b"     "], ["ab", " a b", "fives", ""]),
    ],
    ids=["null-padded", "null-terminated", "space-padded"],
)
def test_fixed_strings_of_every_padding(source, compression, padding, stored, meant):
    string = h5t.C_S1.copy()
    string.set_size(5)
    string.set_strpad(padding)
    assert converted(write_raw(source, string, np.array(stored, "S5"), compression)).column("x") == meant


def test_text_with_several_axes(source, out):
    ds = converted(write(source, {"x": np.array([[b"a", b"bc"], [b"", b"d"]], object)}), out)
    assert ds.column("x") == [["a", "bc"], ["", "d"]]


def test_a_compound_becomes_one_field_for_each_member(source, out, compression):
    grids = np.arange(75, dtype="f4").reshape(3, 5, 5)
    dtype = [("name", h5py.string_dtype()), ("byte", "u1"), ("grid", ">f4", (5, 5))]
    write(
        source,
        {"t": np.array(list(zip(["a", "é", ""], [7, 8, 255], grids, strict=True)), dtype)},
        compression=compression,
    )

    ds = converted(source, out)

    assert set(ds.fields) == {"t/name", "t/byte", "t/grid"}
    assert ds.column("t/name") == ["a", "é", ""]
    assert_equal(ds.column("t/byte"), [7, 8, 255], "u1")
    assert_equal(ds.column("t/grid"), grids)


def test_nested_padded_and_out_of_order_members(source, compression):
    point = np.dtype({"names": ["x", "y"], "formats": [">i2", "<f8"], "offsets": [12, 1], "itemsize": 17})
    table = np.zeros(4, {"names": ["path", "id"], "formats": [(point, (3,)), ">u4"], "offsets": [9, 2], "itemsize": 64})
    table["id"], table["path"]["x"], table["path"]["y"] = [5, 6, 7, 8], np.arange(12).reshape(4, 3), [0.5, 1.5, 2.5]

    ds = converted(write(source, {"t": table}, compression=compression))

    assert_equal(ds.column("t/id"), [5, 6, 7, 8], "u4")
    assert_equal(ds.column("t/path/x"), table["path"]["x"], "i2")
    assert_equal(ds.column("t/path/y"), table["path"]["y"], "f8")


def test_a_big_endian_sequence_inside_a_compound(source):
    table = np.zeros(2, [("id", "i2"), ("hits", h5py.vlen_dtype(np.dtype(">i4")))])
    table[0], table[1] = (1, np.array([1, 2, 3], ">i4")), (2, np.array([4], ">i4"))
    ds = converted(write(source, {"t": table}))
    assert [row.tolist() for row in ds.column("t/hits")] == [[1, 2, 3], [4]]


def test_an_array_type_adds_axes_that_can_be_cropped(source, compression):
    values = np.arange(24).reshape(4, 2, 3)
    with h5py.File(source, "w") as file:
        file.create_dataset("x", (4,), (">i2", (2, 3)), compression=compression)[...] = values
    ds = converted(source, fields=["x", "part=x[:, 1, ::-2]"])
    assert_equal(ds.column("x"), values, "i2")
    assert_equal(ds.column("part"), values[:, 1, ::-2], "i2")


@pytest.mark.parametrize("base", ["u1", ">i2", "<i8", ">u8"])
def test_enums_keep_their_names(source, out, base):
    names = {"cat": 0, "dog": 3, "émeu": 100}
    ds = converted(write(source, {"x": np.array([3, 0, 100], h5py.enum_dtype(names, base))}), out)
    assert_equal(ds.column("x"), [3, 0, 100], base.lstrip("<>"))
    assert ds.enums == {"x": names}


def test_enums_that_mean_other_things_in_another_file_are_not_mixed_in_silence(tmp_path):
    for name, names in {"a": {"cat": 0, "dog": 1}, "b": {"dog": 0, "cat": 1}}.items():
        write(tmp_path / "raw" / f"{name}.h5", {"x": np.array([0, 1], h5py.enum_dtype(names, "u1"))})
    with pytest.raises(H5ConvertError, match=r"(?s)a\.h5.*b\.h5|b\.h5.*a\.h5"):
        converted(tmp_path / "raw")


def test_any_true_byte_becomes_a_proper_bool(source, compression):
    write_raw(source, h5t.py_create(np.dtype(bool), logical=True), np.array([0, 1, 2, 255], "u1"), compression)
    column = converted(source).column("x")
    assert (column.dtype, column.tobytes()) == (bool, b"\0\1\1\1")


def test_integers_with_a_bit_offset(source, compression):
    twelve_bits = h5t.STD_I16LE.copy()
    twelve_bits.set_precision(12)
    twelve_bits.set_offset(3)
    values = np.array([0, 1, -1, 2047, -2048], "i2")
    write_raw(source, twelve_bits, (values & 0xFFF) << 3, compression)
    assert_equal(converted(source).column("x"), values)


@pytest.mark.parametrize(("bitfield", "dtype"), [(h5t.STD_B8LE, "<u1"), (h5t.STD_B16BE, ">u2"), (h5t.STD_B64LE, "<u8")])
def test_bitfields_are_unsigned_integers(source, compression, bitfield, dtype):
    write_raw(source, bitfield, np.array([1, 2, 255], dtype), compression)
    assert_equal(converted(source).column("x"), [1, 2, 255], dtype[1:])


def test_opaque_values_are_their_bytes(source, compression):
    write(source, {"x": np.array([b"a\0c", b"\0\0\0"], "V3")}, compression=compression)
    assert_equal(converted(source).column("x"), [[97, 0, 99], [0, 0, 0]], "u1")


def test_times_that_h5py_tagged(source, out):
    times = np.array(["2020-02-29T12:00", "NaT"], "M8[s]")
    write(source, {"x": times.astype(h5py.opaque_dtype(times.dtype))})
    assert_equal(converted(source, out).column("x"), times)


def test_long_double_keeps_its_precision_in_npy(source):
    values = np.array([1, 2], np.longdouble) / 3
    assert_equal(converted(write(source, {"x": values})).column("x"), values)


def small_float(exponent, mantissa, order):
    type_id = h5t.IEEE_F32LE.copy()
    type_id.set_fields(exponent + mantissa, mantissa, exponent, 0, mantissa)
    type_id.set_size((1 + exponent + mantissa) // 8)
    type_id.set_ebias(2 ** (exponent - 1) - 1)
    type_id.set_order(h5t.ORDER_BE if order == ">" else h5t.ORDER_LE)
    return type_id


@pytest.mark.parametrize(
    ("exponent", "mantissa", "stored", "widened"),
    [(8, 7, "<u2", "f4"), (8, 7, ">u2", "f4"), (4, 3, "<u1", "f2"), (5, 2, "<u1", "f2")],
    ids=["bfloat16", "big-endian-bfloat16", "e4m3", "e5m2"],
)
def test_every_bit_pattern_of_a_small_float_is_widened_exactly(
    source, compression, exponent, mantissa, stored, widened
):
    patterns = range(2 ** (1 + exponent + mantissa))
    expected = np.array([meaning(bits, exponent, mantissa) for bits in patterns], widened)
    write_raw(source, small_float(exponent, mantissa, stored[0]), np.array(patterns, stored), compression)

    column = converted(source).column("x")

    assert_equal(column, expected)
    assert_equal(np.signbit(column[expected == 0]), [False, True])


def test_small_floats_inside_a_compound(source, compression):
    compound = h5t.create(h5t.COMPOUND, 3)
    compound.insert(b"bfloat16", 0, small_float(8, 7, ">"))
    compound.insert(b"e4m3", 2, small_float(4, 3, "<"))
    write_raw(source, compound, np.array([(0x3FC0, 0x7E)] * 2, ">u2, u1"), compression)
    assert converted(source)[1] == {"x/bfloat16": 1.5, "x/e4m3": 448}


def test_a_type_that_numpy_lacks_is_refused_and_can_be_left_out(source):
    three_bytes = h5t.STD_I32LE.copy()
    three_bytes.set_size(3)
    write_raw(source, three_bytes, np.zeros(2, "V3"))
    with h5py.File(source, "a") as file:
        file["y"] = [1, 2]
    with pytest.raises(H5ConvertError, match=r"a\.h5: /x: .*3-byte.*--exclude /x"):
        converted(source)
    assert converted(source, exclude="/x").column("y").tolist() == [1, 2]


def test_what_has_no_array_meaning_is_listed_as_skipped(source, out):
    with h5py.File(source, "w") as file:
        x = file.create_dataset("x", data=[1, 2])
        file["null"], file["type"] = h5py.Empty("f4"), np.dtype("i4")
        file.create_dataset("objects", data=[x.ref, x.ref], dtype=h5py.ref_dtype)
        file["t"] = np.array([(5, x.regionref[:1])] * 2, [("id", "i4"), ("region", h5py.regionref_dtype)])

    reasons = {item["path"]: item["reason"] for item in convert(source, out).skipped}

    assert reasons.keys() == {"/null", "/type", "/objects", "/t/region"}
    assert "null dataspace" in reasons["/null"] and "references" in reasons["/t/region"]
    assert ShardDataset(out)[1] == {"x": 2, "t/id": 5}


def test_attributes_become_strict_json(source, out):
    attrs = {
        "array": np.arange(4, dtype=">i2").reshape(2, 2),
        "latin": np.bytes_(b"caf\xe9"),
        "flag": np.True_,
        "huge": np.uint64(2**64 - 1),
        "odd": [np.nan, -np.inf, 0.5],
        "names": ["a", "é"],
        "empty": h5py.Empty("f4"),
        "pair": np.array((1, 2.5), [("a", "i4"), ("b", "f4")]),
    }
    with h5py.File(write(source, {"x": [1, 2]}, attrs), "a") as file:
        file.attrs["link"] = file["x"].ref

    report = convert(source, out)

    json.loads((out / "manifest.json").read_text("utf-8"), parse_constant=pytest.fail)
    assert [(item["path"], "reference" in item["reason"]) for item in report.skipped] == [("/@link", True)]
    assert ShardDataset(out).attrs == {
        "array": [[0, 1], [2, 3]],
        "latin": "caf\udce9",
        "flag": True,
        "huge": 2**64 - 1,
        "odd": ["NaN", "-Infinity", 0.5],
        "names": ["a", "é"],
        "empty": None,
        "pair": {"a": 1, "b": 2.5},
    }


def test_dtypes_that_differ_are_refused_with_the_cast_to_write(tmp_path):
    write(tmp_path / "raw/a.h5", {"label": np.array([0.5, 1], "f4")})
    write(tmp_path / "raw/b.h5", {"label": np.array([2, 255], "u1")})
    with pytest.raises(H5ConvertError, match="-f label:float32") as refusal:
        converted(tmp_path / "raw")
    assert all(word in str(refusal.value) for word in ("a.h5", "b.h5", "uint8"))
    assert_equal(converted(tmp_path / "raw", fields="label:float32").column("label"), [0.5, 1, 2, 255], "f4")


@pytest.mark.parametrize(
    ("stored", "target", "fitting", "misfits"),
    [
        ("i8", "uint8", [0, 255], [300, -1, 256]),
        ("u1", "int8", [0, 127], [128]),
        ("i1", "uint64", [0, 127], [-1]),
        (">u8", "int64", [0, 2**63 - 1], [2**63]),
        ("i4", "bool", [0, 1], [2, -1]),
        ("i4", "float16", [-65504, 2049], [65520]),
        ("f8", "float16", [65519.0, np.nan, -np.inf, 1e-30], [70000.0, -65520.0]),
        ("f8", "float32", [0.1, 3.4e38], [3.5e38]),
        ("f8", "int64", [-(2.0**63), 2.0**63 - 1024], [2.0**63, np.nan, 0.5]),
        ("f4", "uint32", [-0.0, 2.0**32 - 256], [2.0**32, -1, np.inf]),
        ("f2", "int32", [-65504, 65504], [np.inf]),
        ("c16", "float32", [1 + 0j], [1j, 1e39]),
        ("c16", "complex64", [0.1 + 0.2j], [1e39j]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_cast_takes_all_that_fits_and_refuses_the_rest(source, stored, target, fitting, misfits):
    values = np.array(fitting, stored)
    ds = converted(write(source, {"x": values}), fields=f"x:{target}")
    assert_equal(ds.column("x"), (values if "complex" in target else values.real).astype(target))
    for misfit in misfits:
        write(source, {"x": np.array([*fitting, misfit], stored)})
        with pytest.raises(H5ConvertError, match=rf"a\.h5.*/x: row {len(fitting)} holds .*{target}"):
            converted(source, fields=f"x:{target}", force=True)


def test_the_refusal_counts_rows_as_the_source_does(tmp_path):
    values = np.zeros((50, 3), "i4")
    write(tmp_path / "raw/a.h5", {"x": values})
    values[37, 2] = 300
    write(tmp_path / "raw/b.h5", {"x": values}, chunks=(8, 2))
    with pytest.raises(H5ConvertError, match=r"b\.h5.*row 37 holds 300"):
        converted(tmp_path / "raw", fields="x[5:]:uint8", shard_size=30)


def test_sequences_are_cast_with_the_same_care(source):
    write_sequences(source, "i4", [[1], [], [2, 300]])
    assert_equal(converted(source, fields="x:int16").column("x")[2], [2, 300], "i2")
    with pytest.raises(H5ConvertError, match="row 2 holds 300"):
        converted(source, fields="x:uint8")


def test_a_compound_attribute_loses_only_its_reference(source, out):
    with h5py.File(write(source, {"x": [1, 2]}), "a") as file:
        file.attrs["run"] = np.array((7, h5py.Reference(), 0.5), [("n", "i4"), ("link", h5py.ref_dtype), ("t", "f8")])

    report = convert(source, out)

    assert ShardDataset(out).attrs == {"run": {"n": 7, "t": 0.5}}
    assert [item["path"] for item in report.skipped] == ["/@run/link"]
