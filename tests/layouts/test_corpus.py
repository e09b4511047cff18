"""Real files, written by other people and programs. H5CONVERT_CORPUS names their folder."""

import os
import re
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401 (registers its filters)
import numpy as np
import pytest
import xarray as xr
from h5py import h5s, h5t
from support import cli_json, meaning

from h5convert import H5ConvertError, ShardDataset, convert

if not os.environ.get("H5CONVERT_CORPUS"):
    pytest.skip("H5CONVERT_CORPUS is not set", allow_module_level=True)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::h5convert.H5ConvertWarning")]

CORPUS = Path(os.environ["H5CONVERT_CORPUS"])
FILES = sorted(path.relative_to(CORPUS).as_posix() for path in CORPUS.glob("*/*") if h5py.is_hdf5(path))
SPARSE = "matlab/sparse.mat"
HUGE = {"hdfgroup-hdfview/bug1121_d126322567x1.h5": 1_010_580_536, "jhdf/tiny_huge_1d_over_maxint.hdf5": 2_147_483_700}
REFUSED = {
    "hdfgroup-examples/h5ex_d_jpeg.h5": {"/DS1": "filter .*jpeg.* not installed"},
    "hdfgroup-hdfview/tfilters.h5": {"/external": r"ext1\.bin, which is missing", "/myfilter": "filter 'myfilter'"},
    "pytables/Tables_lzo1.h5": dict.fromkeys(["/tuple0", "/group0/tuple1", "/group0/group1/tuple2"], "filter 'lzo'"),
    "pytables/float.h5": {"/quadprecision": "numpy has no equivalent"},
    "pytables/times-nested-be.h5": dict.fromkeys(["/earr32", "/earr64", "/tbl/nested/t64", "/tbl/t32"], "time type"),
}
NOTHING_LEFT = {"hdfgroup-examples/h5ex_d_jpeg.h5", "pytables/Tables_lzo1.h5", "pytables/times-nested-be.h5"}
NEVER_WRITTEN = {
    "hdfgroup-examples/h5ex_g_traverse.h5": "group1/dset1",
    "hdfgroup-hdfview/bug0365_dset_degree_sign.h5": "0\udcb0C",
    "hdfgroup-hdfview/bug1121_d126322567x1.h5": "d",
    "pytables/nested-type-with-gaps.h5": "nestedtype/float",
}
ONLY_FOR_MATLAB = {
    "matlab/cell.mat": "neither all text nor",
    "matlab/struct_table_datetime.mat": "only MATLAB can read",
}


def run(*arguments):
    return cli_json(*arguments, "--jobs", 1)


def accepting(name):
    return [NEVER_WRITTEN[name]] if name in NEVER_WRITTEN else []


def contents(group, path="", above=()):
    """Each path with what h5py finds there: values, or a word from the reason to skip it."""
    for name in group:
        child = group.get(name)
        full = f"{path}/{name if isinstance(name, str) else name.decode('utf-8', 'surrogateescape')}"
        if full == "/#refs#":
            continue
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
    if dataset.attrs.get("MATLAB_class") in (b"cell", b"char") or "MATLAB_empty" in dataset.attrs:
        return as_matlab_means_it(dataset)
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


def as_matlab_means_it(dataset):
    kind = dataset.attrs["MATLAB_class"]
    if "MATLAB_empty" in dataset.attrs:
        return np.array("", object) if kind == b"char" else np.empty(dataset[...])
    if kind == b"cell":
        return np.array([as_matlab_means_it(dataset.file[each]).item() for each in dataset[...].flat], object)
    return np.array(["".join(map(chr, row)) for row in dataset[...].T], object).squeeze()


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


@pytest.mark.parametrize("name", [name for name in FILES if name not in {*HUGE, *NOTHING_LEFT, *ONLY_FOR_MATLAB}])
@pytest.mark.parametrize("kind", ["npy", "zarr", "linked"])
def test_every_dataset_has_the_values_that_h5py_reads(name, kind, tmp_path, monkeypatch):
    out = tmp_path / f"out.{kind}"
    with monkeypatch.context() as patch:
        patch.chdir((CORPUS / name).parent)  # where h5py looks for external storage
        fields, skips = expectations(name)
    options = {"sample": "segment", "exclude": list(REFUSED.get(name, ())), "jobs": 1, "link": kind == "linked"}
    options |= {"decode": False, "accept": accepting(name)}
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


@pytest.mark.parametrize("name", NEVER_WRITTEN)
def test_a_file_that_holds_no_value_is_refused(name, tmp_path):
    with h5py.File(CORPUS / name) as file:
        assert not any(item.id.get_storage_size() for _, item in contents(file) if isinstance(item, h5py.Dataset))
    with pytest.raises(H5ConvertError, match=r"never written.*--accept"):
        convert(CORPUS / name, tmp_path / "out", jobs=1)


@pytest.mark.parametrize("name", HUGE)
def test_files_that_declare_gigabytes_can_be_planned(name, out):
    assert HUGE[name] <= convert(CORPUS / name, out, dry_run=True, accept=accepting(name)).bytes < HUGE[name] + 1000
    assert not out.exists()


@pytest.mark.parametrize("name", FILES)
def test_the_command_that_inspect_suggests_runs(name, tmp_path):
    found = run("inspect", CORPUS / name, *(f"--accept={each}" for each in accepting(name)))
    if name in ONLY_FOR_MATLAB:
        assert found["command"] is None and ONLY_FOR_MATLAB[name] in found["problem"]
    elif name in NOTHING_LEFT:
        assert found["command"] is None and len(found["bad"]) == len(REFUSED[name])
    elif name in HUGE:
        assert run(*found["command"], "-o", tmp_path / "out", "--dry-run")["samples"]
    else:
        for other in found["alternatives"]:
            assert run(*other["command"], "-o", tmp_path / "other")["samples"] == other["samples"]
        for link in ([], ["--link"]):
            assert run(*found["command"], "-o", tmp_path / "out", *link)["samples"] == found["samples"]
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


def words(text, before=""):
    return {before + word for word in text.split()}


def members(file, group, *others):
    return {f"{group}/{name}" for name in file[group] if name not in others}


def all_datasets(file):
    return {path[1:] for path, _ in contents(file)}


def columns(file, table, name=None):
    return {f"{name or table}/{member}" for member in file[table].dtype.names}


def on_dimension(file, dimension):
    """The netCDF variables that have it, by the references that its scale keeps to them."""
    users = {file[reference].name[1:] for reference, _ in file[dimension].attrs["REFERENCE_LIST"]}
    return users if b"not a netCDF variable" in file[dimension].attrs["NAME"] else users | {dimension}


def flat(dataset):
    return lambda file: (len(file[dataset]), all_datasets(file))


def steps_of(dimension):
    return lambda file: (len(file[dimension]), on_dimension(file, dimension))


def own_attributes(group):
    """Those in which the members of the group differ."""
    every = [member.attrs for member in group.values()]
    return {name for name in every[0] if len({attrs[name] for attrs in every}) > 1}


def loom(file):
    return file["matrix"].shape[1], {"matrix"} | members(file, "col_attrs")


def meters(file):
    tables = [f"building1/elec/meter{number}/table" for number in (1, 2, 3)]
    return sum(len(file[table]) for table in tables), columns(file, tables[0], "table")


def cells_with_all_elements(file):
    frames = members(file, "obs", "__categories") | members(file, "obsm/df", "__categories")
    return len(file["obs/_index"]), {"X", "raw/X"} | members(file, "layers") | members(file, "obsm", "df") | frames


# For each file that is a data set, its samples and fields, from what h5py finds in it.
DATA_SETS = {
    "anndata/adata_v0.11.4.h5ad": lambda file: (len(file["obs/_index"]), {"obs/_index"}),
    "anndata/adata_v0.7.8.h5ad": cells_with_all_elements,
    "scvi/TM_droplet_mat.h5ad": lambda file: (file["X"].attrs["h5sparse_shape"][0], {"X", "obs/index"}),
    "scvi/brainlarge_dataset_test.h5ad": lambda file: (file["X"].attrs["shape"][0], {"X"} | members(file, "obs")),
    "scvi/Cortex.loom": loom,
    "scvi/retina.loom": loom,
    "pandas-nilmtk/energy.h5": meters,
    "pandas-nilmtk/energy_complex.h5": meters,
    "pytables/out_of_order_types.h5": lambda file: (len(file["group/table"]), columns(file, "group/table")),
    "pytables/blosc_bigendian.h5": flat("i8"),
    "netcdf4/issue1152.nc": steps_of("x"),
    "netcdf4/issue671.nc": steps_of("numRows"),
    "netcdf4/test_gold.nc": steps_of("n_ns"),
    "nwb/1.5.1_timeseries_no_unit.nwb": lambda file: (1, {"acquisition/test_timeseries/data"}),
    "nwb/2.1.0_imageseries_no_data.nwb": lambda file: (3, {"acquisition/test_imageseries/timestamps"}),
    "matlab/complex.mat": lambda file: (len(file["imaginary"]), columns(file, "imaginary")),
    "matlab/string.mat": lambda file: (len(file["cell_strings"]), words("cell_strings concatenated_strings")),
    "ml-caffe/sample_data.h5": flat("data"),
    "ml-caffe/sample_data_2_gzip.h5": flat("data"),
    "ml-caffe/solver_data.h5": flat("data"),
    **{name: flat("observations") for name in FILES if name.startswith("ml-d4rl-guda/")},
    "hdfgroup-hdfview/bug0565_snps10_chr22_CEU_in.h5": lambda file: (len(file["HAP_MAP"]), columns(file, "HAP_MAP")),
    "ml-eqtransformer/guy_WHAR_aug_30s.hdf5": lambda file: (len(file["data"]), {"data"} | own_attributes(file["data"])),
    "hdfgroup-hdfview/cadchftickdata.h5": lambda file: (sum(map(len, file.values())), words("Time Bid Ask", "data/")),
}
# The same for those that plain `convert` refuses, with the command to run: nothing says which axis counts samples.
DATA_SETS_WITH_A_COMMAND = {
    "hdf5plugin/fcidecomp.h5": steps_of("number_of_rows"),
    "matlab/array.mat": lambda file: (2, words("a1x2 a2x1 a2x2 a2x2x2")),
    "matlab/logical.mat": lambda file: (len(file["logical_mat"]), {"logical_mat"}),
    "matlab/partial.mat": flat("var1"),
    "matlab/sparse.mat": lambda file: (len(file["sparse_eye/jc"]) - 1, words("eye zeros", "sparse_")),
}


@pytest.mark.parametrize(("name", "expected"), DATA_SETS.items(), ids=DATA_SETS)
def test_a_data_set_has_the_samples_and_fields_of_its_file(name, expected, tmp_path):
    report = convert(CORPUS / name, tmp_path / "out", dry_run=True, jobs=1)
    with h5py.File(CORPUS / name) as file:
        assert (report.samples, set(report.fields)) == expected(file)


@pytest.mark.parametrize(("name", "expected"), DATA_SETS_WITH_A_COMMAND.items(), ids=DATA_SETS_WITH_A_COMMAND)
def test_a_data_set_that_is_in_doubt_is_refused_with_its_command(name, expected):
    found = run("inspect", CORPUS / name)
    with pytest.raises(H5ConvertError, match=re.escape(found["command_line"])):
        convert(CORPUS / name, "shards", jobs=1)
    with h5py.File(CORPUS / name) as file:
        assert (found["samples"], set(found["fields"])) == expected(file)


def test_a_satellite_picture_is_offered_whole():
    readings = run("inspect", CORPUS / "netcdf4/20171025_2056.Cloud_Top_Height.nc")["readings"]
    assert (1, [300, 500]) in [(each["samples"], each["fields"]["HT"]["shape"]) for each in readings]


@pytest.mark.parametrize("name", [name for name in FILES if name.startswith("netcdf4/")])
@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_the_variables_of_netcdf_have_the_values_that_xarray_reads(name, tmp_path):
    convert(CORPUS / name, tmp_path / "out", sample="segment", jobs=1)
    sample = ShardDataset(tmp_path / "out")[0]
    for field, theirs in xr.load_dataset(CORPUS / name, decode_timedelta=False).variables.items():
        np.testing.assert_array_equal(sample[field], theirs.astype(str) if theirs.dtype.kind == "S" else theirs, field)


@pytest.mark.parametrize("name", [name for name in FILES if name.startswith("pandas-nilmtk/")])
def test_the_times_of_frames_are_their_stored_nanoseconds(name, tmp_path):
    convert(CORPUS / name, tmp_path / "out", jobs=1)
    ds = ShardDataset(tmp_path / "out")
    with h5py.File(CORPUS / name) as file:
        nanoseconds = np.concatenate([file[segment.path]["table"]["index"] for segment in ds.segments])
    np.testing.assert_array_equal(ds.column("table/index"), nanoseconds.astype("M8[ns]"), strict=True)


def test_the_sparse_matrices_of_matlab_have_their_values(out):
    convert(CORPUS / SPARSE, out, fields=["sparse_eye", "sparse_zeros"], jobs=1)
    np.testing.assert_array_equal(ShardDataset(out).column("sparse_eye"), np.eye(20))
    np.testing.assert_array_equal(ShardDataset(out).column("sparse_zeros"), np.zeros((20, 20)))
