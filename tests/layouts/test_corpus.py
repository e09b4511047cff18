"""Real files, written by other people and programs. H5CONVERT_CORPUS names their folder."""

import json
import os
import re
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401 (registers its filters)
import numpy as np
import pytest
from h5py import h5s, h5t
from support import meaning
from typer.testing import CliRunner

from h5convert import H5ConvertError, ShardDataset, convert
from h5convert.cli.app import app

if not os.environ.get("H5CONVERT_CORPUS"):
    pytest.skip("H5CONVERT_CORPUS is not set", allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("ignore::h5convert.H5ConvertWarning")

CORPUS = Path(os.environ["H5CONVERT_CORPUS"])
FILES = sorted(path.relative_to(CORPUS).as_posix() for path in CORPUS.glob("*/*") if h5py.is_hdf5(path))
HUGE = {"hdfgroup-hdfview/bug1121_d126322567x1.h5": 1_010_580_536, "jhdf/tiny_huge_1d_over_maxint.hdf5": 2_147_483_700}
REFUSED = {
    "hdfgroup-examples/h5ex_d_jpeg.h5": {"/DS1": "filter .*jpeg.* not installed"},
    "hdfgroup-hdfview/tfilters.h5": {"/external": r"ext1\.bin, which is missing", "/myfilter": "filter 'myfilter'"},
    "pytables/Tables_lzo1.h5": dict.fromkeys(["/tuple0", "/group0/tuple1", "/group0/group1/tuple2"], "filter 'lzo'"),
    "pytables/float.h5": {"/quadprecision": "numpy has no equivalent"},
    "pytables/times-nested-be.h5": dict.fromkeys(["/earr32", "/earr64", "/tbl/nested/t64", "/tbl/t32"], "time type"),
}
NOTHING_LEFT = {"hdfgroup-examples/h5ex_d_jpeg.h5", "pytables/Tables_lzo1.h5", "pytables/times-nested-be.h5"}


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    """The sweep writes thousands of tiny files, and durability is not its subject."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def run(*arguments, code=0):
    """The command line, without the cost of a new process."""
    result = CliRunner().invoke(app, [*map(str, arguments), "--json", "--jobs", "1"], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


def contents(group, path="", above=()):
    """Each path with what h5py finds there: values, or a word from the reason to skip it."""
    for name in group:
        child = group.get(name)
        full = f"{path}/{name if isinstance(name, str) else name.decode('utf-8', 'surrogateescape')}"
        if child is None:
            yield full, "dangling"
        elif isinstance(child, h5py.Datatype):
            yield full, "named type"
        elif isinstance(child, h5py.Dataset):
            yield full, child
        elif child in (*above, group):
            yield full, "link back"
        else:
            yield from contents(child, full, (*above, group))


def values_of(dataset):
    """What h5py reads, put right where it is known to be wrong."""
    type_id = dataset.id.get_type()
    if type_id.get_class() == h5t.REFERENCE:
        return "references"
    if dataset.shape is None:
        return "null dataspace"
    if type_id.get_class() == h5t.FLOAT and type_id.get_size() < dataset.dtype.itemsize:
        bits = np.empty(dataset.shape, f"{'>' if type_id.get_order() == h5t.ORDER_BE else '<'}u{type_id.get_size()}")
        dataset.id.read(h5s.ALL, h5s.ALL, bits, type_id)
        _, _, exponent, _, mantissa = type_id.get_fields()
        return np.reshape([meaning(int(each), exponent, mantissa) for each in bits.flat], bits.shape).astype(
            dataset.dtype
        )
    if Path(dataset.file.filename).name == "tbitnopaque.h5":  # h5py cannot convert opaque types with foreign tags
        values = np.empty(dataset.shape, dataset.dtype)
        dataset.id.read(h5s.ALL, h5s.ALL, values, type_id)
        return values
    if dataset.name == "/vlunicode_big":
        return np.fromiter((row.byteswap() for row in dataset), object)
    return dataset[...]


def leaves(path, values):
    if isinstance(values, np.ndarray) and values.dtype.names:
        for member in values.dtype.names:
            yield from leaves(f"{path}/{member}", values[member])
    elif isinstance(values, np.ndarray) and h5py.check_ref_dtype(values.dtype):
        yield path, "references"
    elif isinstance(values, np.ndarray) and getattr(h5py.check_vlen_dtype(values.dtype), "names", None):
        for member in h5py.check_vlen_dtype(values.dtype).names:
            rows = np.fromiter((row[member] for row in values.flat), object)
            yield f"{path}/{member}", rows.reshape(values.shape)
    else:
        yield path, values


def plain(value):
    """Nested lists of str and numbers."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return list(map(plain, value)) if isinstance(value, list) else value


def assert_same(actual, expected, path):
    if expected.dtype.kind in "OS":
        assert plain(actual) == plain(expected), path
        return
    if expected.dtype.kind == "V":
        expected = np.frombuffer(expected.tobytes(), "u1").reshape(*expected.shape, -1)
    native = expected.astype(expected.dtype.newbyteorder("="))
    np.testing.assert_array_equal(actual, native, err_msg=path, strict=True)


def expectations(name):
    """The values of each field of a file, and a word from the reason for each skip."""
    with h5py.File(CORPUS / name) as file:
        found = {}
        for path, item in contents(file):
            if path not in REFUSED.get(name, ()):
                found.update(leaves(path, item if isinstance(item, str) else values_of(item)))
    skips = {path: item for path, item in found.items() if isinstance(item, str)}
    return {path[1:]: item for path, item in found.items() if path not in skips}, skips


@pytest.mark.parametrize("name", [name for name in FILES if name not in {*HUGE, *NOTHING_LEFT}])
def test_every_dataset_has_the_values_that_h5py_reads(name, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir((CORPUS / name).parent)  # where h5py looks for external storage
        fields, skips = expectations(name)
    options = {"sample": "segment", "exclude": list(REFUSED.get(name, ())), "jobs": 1}
    if out.suffix == ".zarr" and (long := [path for path, item in fields.items() if item.dtype.char in "gG"]):
        with pytest.raises(H5ConvertError, match="Zarr"):
            convert(CORPUS / name, out, **options)
        options["exclude"] += [f"/{path}" for path in long]
        if not (fields := {path: item for path, item in fields.items() if path not in long}):
            return

    report = convert(CORPUS / name, out, **options)

    sample = ShardDataset(out)[0]
    assert sample.keys() == fields.keys()
    for path, values in fields.items():
        assert_same(sample[path], values, path)
    reasons = {item["path"]: item["reason"] for item in report.skipped}
    lost_attributes = {path: reasons.pop(path) for path in list(reasons) if "@" in path}
    assert all(re.search("references|variable-length sequences", reason) for reason in lost_attributes.values())
    assert reasons.keys() == skips.keys()
    assert all(word in reasons[path] for path, word in skips.items())


@pytest.mark.parametrize("name", REFUSED)
def test_each_refusal_names_its_datasets_and_causes(name, out):
    with pytest.raises(H5ConvertError) as refusal:
        convert(CORPUS / name, out, sample="segment")
    assert str(refusal.value).count(name) == len(REFUSED[name])
    for path, cause in REFUSED[name].items():
        assert re.search(f"{path}: .*{cause}", str(refusal.value))


@pytest.mark.parametrize("name", HUGE)
def test_files_that_declare_gigabytes_can_be_planned(name, out):
    assert HUGE[name] <= convert(CORPUS / name, out, dry_run=True).bytes < HUGE[name] + 1000
    assert not out.exists()


@pytest.mark.parametrize("name", FILES)
def test_the_command_that_inspect_suggests_runs(name, tmp_path):
    found = run("inspect", CORPUS / name, code=2 if name in NOTHING_LEFT else 0)
    if name in NOTHING_LEFT:
        assert found["command"] is None and len(found["bad"]) == len(REFUSED[name])
    elif name in HUGE:
        assert run(*found["command"], "-o", tmp_path / "out", "--dry-run")["samples"]
    else:
        assert run(*found["command"], "-o", tmp_path / "out")["samples"] == found["samples"]
        assert run("verify", tmp_path / "out", "--source")["ok"]


@pytest.mark.parametrize("pattern", ["5k.hdf5", "episode_*.hdf5", "maze2d-umaze-v1.hdf5", "physical_0.hdf5"])
def test_d4rl_files_convert_without_options(pattern, out):
    run("convert", CORPUS / "ml-d4rl-guda" / pattern, "-o", out, "--shard-size", "16KiB")

    assert run("verify", out, "--source")["ok"]
    files = [expectations(path)[0] for path in sorted(CORPUS.glob(f"ml-d4rl-guda/{pattern}"))]
    for path in files[0]:
        assert_same(ShardDataset(out).column(path), np.concatenate([file[path] for file in files]), path)


def test_the_caffe_files_need_a_cast(out):
    sources = [CORPUS / "ml-caffe/sample_data.h5", CORPUS / "ml-caffe/sample_data_2_gzip.h5"]
    with pytest.raises(H5ConvertError, match="-f label:float32"):
        convert(sources, out, jobs=1)
    convert(sources, out, fields="label:float32", jobs=1)
    assert ShardDataset(out).column("label").ravel().tolist() == [*range(1, 11)] * 2


def test_both_byte_orders_spell_the_same_text(out):
    convert(CORPUS / "pytables/vlunicode_endian.h5", out, jobs=1)
    assert ["".join(map(chr, codes)) for codes in ShardDataset(out)[0].values()] == ["paraŀlel"] * 2
