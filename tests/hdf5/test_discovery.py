"""Which files the arguments name, and which belong together."""

import pytest

from h5convert import H5ConvertError
from h5convert.hdf5.discover import discover
from h5convert.model.selector import Selector


@pytest.fixture
def find(tmp_path):
    """Discovers among a folder for each of t and z, with a file for each of three days."""
    for variable in "tz":
        (tmp_path / variable).mkdir()
        for day in (1, 2, 10):
            (tmp_path / f"{variable}/{variable}_{day}.h5").touch()
    return lambda arguments, *fields: discover(arguments, Selector(fields), start=str(tmp_path))


def stems(files):
    return [file.rpartition("/")[2].removesuffix(".h5") for file in files]


@pytest.mark.parametrize("arguments", [["t"], ["t/*.h5"], ["."], ["t", "z"]], ids=" ".join)
@pytest.mark.parametrize("fields", [["t"], ["t=t/*.h5::t"]], ids=" ".join)
def test_a_glob_pairs_its_matches_with_the_sources(find, tmp_path, arguments, fields):
    found = find(arguments, *fields, "z=z/*.h5::z")
    assert stems(found.files) == ["t_1", "t_2", "t_10"]
    assert stems(found.partners["z/*.h5"]) == ["z_1", "z_2", "z_10"]
    assert str(tmp_path / "z") in found.folders and not found.companions


def test_a_glob_may_start_beside_the_sources(find):
    assert stems(find(["t"], "z=../z/*.h5::z").partners["../z/*.h5"]) == ["z_1", "z_2", "z_10"]


def test_sources_in_the_order_of_a_shell_get_the_right_partners(find):
    found = find(["t/t_1.h5", "t/t_10.h5", "t/t_2.h5"], "z=z/*.h5::z")
    assert stems(found.partners["z/*.h5"]) == ["z_1", "z_10", "z_2"]
    assert not found.warnings


def test_partners_without_a_common_key_need_sources_in_natural_order(find, tmp_path):
    for day, name in {1: "a", 2: "b", 10: "c"}.items():
        (tmp_path / f"z/z_{day}.h5").rename(tmp_path / f"z/z_{name}.h5")
    with pytest.raises(H5ConvertError, match=r"not in natural order.*t_2\.h5 would be paired with .*z_a\.h5"):
        find(["t/t_2.h5", "t/t_1.h5", "t/t_10.h5"], "z=z/*.h5::z")
    assert stems(find(["t"], "z=z/*.h5::z").partners["z/*.h5"]) == ["z_a", "z_b", "z_c"]


@pytest.mark.parametrize(
    ("glob", "message"), [("z/z_?.h5", "t_10.h5: it has no partner"), ("y/*.h5", "matches no file, for 3 sources")]
)
def test_too_few_partners_are_refused(find, glob, message):
    with pytest.raises(H5ConvertError, match=message):
        find(["t"], f"z={glob}::z")


def test_a_source_that_is_left_out_takes_its_partner_along(find):
    found = find(["t"], "z=z/*.h5::z")
    assert stems(found.only(found.files[::2]).partners["z/*.h5"]) == ["z_1", "z_10"]


def test_a_file_with_brackets_in_its_name_is_no_glob(find, tmp_path):
    (tmp_path / "z[1].h5").touch()
    assert stems(find(["t/t_1.h5"], "z=z[1].h5::z").companions.values()) == ["z[1]"]


def test_a_file_url_is_a_path(find, tmp_path):
    assert find([(tmp_path / "t").as_uri()]).files == find(["t"]).files
    assert find([f"file://{tmp_path}/t/*.h5"]).files == find(["t"]).files
