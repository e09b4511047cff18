"""The file that HDF5 would open is the one that is read, and every file on the way to it is an input."""

import os

import h5py
import numpy as np
import pytest
from support import write

from h5convert import ShardDataset, convert
from h5convert.hdf5.discover import discover
from h5convert.hdf5.file.tree import Tree
from h5convert.model.catalog import Scan
from h5convert.model.selector import Selector
from h5convert.storage import paths

pytestmark = [pytest.mark.filterwarnings("ignore:skipped"), pytest.mark.filterwarnings("ignore:.*which is gone")]

VALUES = np.arange(1, 61, dtype="i4").reshape(12, 5)


def link(path, **links):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "a") as file:
        for name, target in links.items():
            file[name] = h5py.SoftLink(target) if isinstance(target, str) else h5py.ExternalLink(*target)
    return path


def virtual(path, name):
    layout = h5py.VirtualLayout(VALUES.shape, "i4")
    layout[:] = h5py.VirtualSource(name, "x", VALUES.shape)
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    return path


def raw_storage(path, name):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", VALUES.shape, "i4", external=[(name, 0, VALUES.nbytes)])


def write_hdf5(path, values):
    write(path, {"x": values})


def write_raw(path, values):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(values.tobytes())


KINDS = {
    "link": (lambda path, name: link(path, x=(name, "/x")), write_hdf5),
    "virtual": (virtual, write_hdf5),
    "raw": (raw_storage, write_raw),
}


def converted(source, out, **options):
    convert(source, out, jobs=1, **options)
    return ShardDataset(out).column("x")


def is_current(source, out, **options):
    return convert(source, out, check=True, **options).up_to_date


@pytest.fixture
def project(tmp_path):
    """project/raw is a link to store/raw."""
    (tmp_path / "store/raw").mkdir(parents=True)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/raw").symlink_to("../store/raw")
    return tmp_path / "project"


@pytest.mark.parametrize("has_namesake", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_name_that_climbs_out_of_a_linked_folder(project, tmp_path, kind, has_namesake):
    refer, fill = KINDS[kind]
    refer(project / "raw/main.h5", "../parts/a.h5")
    fill(tmp_path / "store/parts/a.h5", VALUES)
    if has_namesake:
        fill(project / "parts/a.h5", -VALUES)
    source, out = project / "raw", project / "out"

    np.testing.assert_array_equal(converted(source, out), VALUES)
    fill(project / "parts/a.h5", 7 * VALUES)
    assert is_current(source, out)
    fill(tmp_path / "store/parts/a.h5", 2 * VALUES)
    np.testing.assert_array_equal(converted(source, out), 2 * VALUES)


@pytest.mark.parametrize("argument", ["raw/../parts/a.h5", "raw/../parts", "raw/../parts/*.h5", "r*/../parts/a.h5"])
def test_an_argument_that_climbs_out_of_a_linked_folder(project, tmp_path, monkeypatch, argument):
    write_hdf5(tmp_path / "store/parts/a.h5", VALUES)
    write_hdf5(project / "parts/a.h5", -VALUES)
    monkeypatch.chdir(project)
    np.testing.assert_array_equal(converted(argument, "out"), VALUES)


def test_a_companion_and_an_output_behind_a_linked_folder(project, tmp_path):
    source = write(project / "raw/main.h5", {"y": VALUES})
    write_hdf5(tmp_path / "store/parts/a.h5", VALUES)
    write_hdf5(project / "parts/a.h5", -VALUES)
    np.testing.assert_array_equal(converted(source, project / "raw/../out", fields="x=../parts/a.h5::x"), VALUES)
    assert (tmp_path / "store/out/manifest.json").exists()


def test_absolute_paths_name_what_the_system_finds(project, tmp_path):
    (tmp_path / "store/up").symlink_to("..")
    (tmp_path / "store/raw/file").touch()
    generator = np.random.default_rng(0)
    for _ in range(2000):
        path = "/".join(generator.choice(["raw", "..", ".", "store", "project", "up", "file", "none"], 4))
        tidy = paths.absolute(path, str(project))
        if os.path.exists(f"{project}/{path}"):
            assert os.path.samefile(tidy, f"{project}/{path}") and ".." not in tidy
        elif not path.rstrip("/.").endswith("file"):
            assert not os.path.exists(tidy)


@pytest.mark.parametrize("kind", ["link", "virtual"])
@pytest.mark.parametrize("is_absolute", [False, True])
def test_files_are_looked_for_in_the_order_of_hdf5(tmp_path, monkeypatch, kind, is_absolute):
    refer, _ = KINDS[kind]
    refer(tmp_path / "real/main.h5", str(tmp_path / "named/a.h5") if is_absolute else "a.h5")
    for folder in ("beside", "working"):
        (tmp_path / folder).mkdir()
    source = tmp_path / "beside/main.h5"
    source.symlink_to(tmp_path / "real/main.h5")
    monkeypatch.chdir(tmp_path / "working")
    monkeypatch.setenv("HDF5_EXT_PREFIX" if kind == "link" else "HDF5_VDS_PREFIX", str(tmp_path / "prefix"))
    folders = (
        ["real", "working", "beside", "prefix", "named"] if is_absolute else ["real", "working", "beside", "prefix"]
    )

    for number, folder in enumerate(folders):  # each hides those before it
        write_hdf5(tmp_path / folder / "a.h5", VALUES + number)
        with h5py.File(source) as file:
            np.testing.assert_array_equal(file["x"], VALUES + number)
        np.testing.assert_array_equal(converted(source, tmp_path / "out"), VALUES + number)


def test_a_file_in_the_middle_of_a_chain_of_links_is_an_input(tmp_path, tuning):
    write(tmp_path / "d.h5", {"first": VALUES, "second": -VALUES})
    link(tmp_path / "c.h5", z=("d.h5", "/first"))
    link(tmp_path / "b.h5", y=("c.h5", "/z"))
    source = link(tmp_path / "a.h5", outside=("b.h5", "/"), x="/outside/y")
    np.testing.assert_array_equal(converted(source, tmp_path / "out", fields="x"), VALUES)

    (tmp_path / "c.h5").unlink()
    link(tmp_path / "c.h5", z=("d.h5", "/second"))
    np.testing.assert_array_equal(converted(source, tmp_path / "out", fields="x"), -VALUES)


@pytest.mark.parametrize("place", ["named", "raw", "working"])
@pytest.mark.parametrize("through", ["directly", "a soft link", "another file"])
def test_the_output_is_stale_once_the_target_of_a_dangling_link_arrives(tmp_path, monkeypatch, through, place):
    (tmp_path / "working").mkdir()
    monkeypatch.chdir(tmp_path / "working")
    source = write(tmp_path / "raw/a.h5", {"y": VALUES})
    late = str(tmp_path / "named/late.h5")
    if through == "directly":
        link(source, x=(late, "/x"))
    elif through == "a soft link":
        link(source, unused=(late, "/"), x="/unused/x")
    else:
        link(tmp_path / "raw/b.h5", x=(late, "/x"))
        link(source, x=("b.h5", "/x"))
    options = {"exclude": "/unused"} if through == "a soft link" else {}
    assert convert(source, tmp_path / "out", jobs=1, **options).fields.keys() == {"y"}
    assert is_current(source, tmp_path / "out", **options)

    write_hdf5(tmp_path / place / "late.h5", -VALUES)
    np.testing.assert_array_equal(converted(source, tmp_path / "out", **options), -VALUES)


@pytest.mark.parametrize("argument", ["raw", "raw/*"])
@pytest.mark.parametrize("name", ["late.h5", "folder"])
def test_the_folder_where_a_dangling_symlink_points_is_watched(tmp_path, argument, name):
    write_hdf5(tmp_path / "raw/a.h5", VALUES)
    (tmp_path / "store").mkdir()
    (tmp_path / "raw" / name).symlink_to(f"../store/new/{name}")
    assert str(tmp_path / "store") in discover([argument], Selector(), start=str(tmp_path)).folders


@pytest.mark.parametrize("name", ["50%blur.h5", "100%.h5", "%%b.h5"])
def test_a_virtual_source_with_a_percent_sign(tmp_path, name):
    write_hdf5(tmp_path / name, VALUES)
    source = virtual(tmp_path / "a.h5", name.replace("%", "%%"))
    np.testing.assert_array_equal(converted(source, tmp_path / "out"), VALUES)


def test_a_walk_through_many_linked_files_keeps_few_open(tmp_path):
    for number in range(30):
        write_hdf5(tmp_path / f"{number}.h5", VALUES)
        link(tmp_path / "all.h5", **{f"part{number}": (f"{number}.h5", "/")})
    before = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)
    tree = Tree(str(tmp_path / "all.h5"), Scan(""))
    walk = tree.walk(tree.get("/"), "/", lambda path: False)
    counts = [h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE) - before for _ in walk]
    tree.close()
    assert len(counts) == 61 and max(counts) <= 8
    assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE) == before
