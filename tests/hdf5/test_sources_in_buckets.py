"""Sources in a bucket or on a web server give what local ones give, and only what is needed is fetched."""

import gc

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5s
from support import cli, published, write

from h5convert import H5ConvertError, H5ConvertWarning, ShardDataset, convert
from h5convert.events import Listener
from h5convert.hdf5.discover import discover
from h5convert.hdf5.file.opening import open_source
from h5convert.model.selector import Selector
from h5convert.storage import spool

pytestmark = pytest.mark.filterwarnings("ignore:skipped")

VALUES = np.arange(1, 61, dtype="i4").reshape(12, 5)


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "raw").mkdir()
    return tmp_path / "raw"


@pytest.fixture(params=["spooled", "streamed"])
def either_way(request, limits):
    if request.param == "streamed":
        limits(spool_bytes=1)


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype="u1")


def column(source, out, name="x", **options):
    convert(source, out, jobs=1, **options)
    return ShardDataset(out).column(name)


def names(bucket, *arguments, **options):
    found = discover([f"{bucket}{each}" for each in arguments], Selector(), **options)
    assert found.stamps.keys() == set(found.files) and not found.folders
    return [file.removeprefix(f"{bucket}/") for file in found.files]


def test_prefixes_globs_and_names(s3, bucket, raw):
    hdf5 = write(raw / "a.h5", {"x": VALUES}).read_bytes()
    for name in ("day/2.h5", "day/10.h5", "day/more/3.nc", "dayz.h5", "a[1] b.h5", "day/.hidden.h5", "old/x.h5"):
        s3.put(f"{bucket}/{name}", hdf5)
    s3.put(f"{bucket}/day/block.mat", bytes(512) + hdf5)
    for name in ("day/notes.txt", "old/.h5convert/record.json"):
        s3.put(f"{bucket}/{name}", b"text")
    day = ["day/2.h5", "day/10.h5", "day/block.mat", "day/more/3.nc"]

    assert names(bucket, "/day") == names(bucket, "/day/") == names(bucket, "/d?y") == day
    assert names(bucket, "") == ["a[1] b.h5", *day, "dayz.h5"]
    assert names(bucket, "/day/*.h5") == day[:2]
    assert names(bucket, "/**/*.nc") == day[3:]
    assert names(bucket, "/a[1] b.h5", "/day/.h*") == ["a[1] b.h5", "day/.hidden.h5"]
    assert names(bucket, "/day", out=f"{bucket}/day/more") == day[:3]
    found = discover([f"{bucket}/day"], Selector())
    assert (found.ignored, found.names[f"{bucket}/day/more/3.nc"]) == (2, "more/3.nc")
    assert ".hidden.h5 is hidden" in found.warnings[0]
    for argument, cause in {"/da": "no HDF5 file", "/*.hdf": "no HDF5 file", "/old": "an output"}.items():
        with pytest.raises(H5ConvertError, match=cause):
            names(bucket, argument)


def test_partners_beside_the_sources(s3, bucket):
    for name in ("t/1.h5", "t/2.h5", "z/1.h5", "z/2.h5"):
        s3.put(f"{bucket}/{name}", b"")
    for glob in ("../z/*.h5", f"{bucket}/z/*.h5"):
        found = discover([f"{bucket}/t"], Selector((f"z={glob}::z",)))
        assert found.partners == {glob: [f"{bucket}/z/1.h5", f"{bucket}/z/2.h5"]}
        assert len(found.stamps) == 4


def write_every_placement(path, libver):
    rows = 60
    numbers = np.arange(rows * 48, dtype="i4").reshape(rows, 6, 8)
    table = np.zeros(rows, [("id", "i8"), ("name", h5py.string_dtype())])
    table["id"], table["name"] = np.arange(rows), "name"
    with h5py.File(path, "w", libver=libver, userblock_size=512) as file:
        file["contiguous"] = numbers
        file["wide"] = noise(rows, 2000)
        file["table"] = table
        file["text"] = [f"{row} " * row for row in range(rows)]
        file.create_dataset("gzip", data=numbers, chunks=(2, 3, 3), compression="gzip", shuffle=True)
        file.create_dataset("lzf", data=numbers, chunks=(7, 6, 8), compression="lzf", maxshape=(None, 6, 8))
        file.create_dataset("blosc", data=numbers, chunks=(20, 6, 8), **hdf5plugin.Blosc())
        file.create_dataset("unlisted", data=numbers, chunks=(9, 6, 3), maxshape=(rows, 6, None))
        file.create_dataset("holed", (rows,), "i4", chunks=(8,), fillvalue=-1)[:20] = 5
        sequences = file.create_dataset("sequences", (rows,), h5py.vlen_dtype("f4"), chunks=(16,), compression="gzip")
        for row in range(rows):
            sequences[row] = np.arange(row * 3)
        layout = h5py.VirtualLayout(numbers.shape, "i4")
        layout[:] = h5py.VirtualSource(".", "gzip", numbers.shape)
        file.create_virtual_dataset("virtual", layout)


@pytest.mark.filterwarnings("ignore:.*never written")
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_every_placement_gives_the_bytes_that_a_local_file_gives(s3, bucket, raw, tmp_path, tuning, libver, either_way):
    write_every_placement(raw / "a.h5", libver)
    s3.upload(raw, bucket)
    crops = ["a=wide[:, 5:9]", "b=gzip[::-1, 1::2]", "c=wide[:, ::7]", "d=lzf[:, 2]"]
    for name, fields in {"all": None, "crops": crops}.items():
        convert(raw, tmp_path / f"local_{name}", fields=fields, shard_size="80k", jobs=1)
        convert(bucket, tmp_path / name, fields=fields, shard_size="80k", jobs=1)
        assert published(tmp_path / name) == published(tmp_path / f"local_{name}")
    np.testing.assert_array_equal(ShardDataset(tmp_path / "all").column("wide"), noise(60, 2000))


def test_the_command_converts_verifies_and_updates(s3, bucket, raw, tmp_path):
    for number in range(3):
        write(raw / f"{number}.h5", {"x": VALUES + number}, compression="lzf")
    s3.upload(raw, bucket)
    out = tmp_path / "out"
    cli("convert", bucket, "-o", out, "--jobs", 2, "--shard-size", 240)
    cli("verify", out, "--source")
    assert convert(bucket, out, shard_size=240, check=True).up_to_date

    s3.put(f"{bucket}/2.h5", write(raw / "2.h5", {"x": -VALUES}, compression="lzf").read_bytes())
    assert convert(bucket, out, shard_size=240, jobs=1).shards_reused == 2
    np.testing.assert_array_equal(ShardDataset(out).column("x"), np.vstack([VALUES, VALUES + 1, -VALUES]))


def test_a_run_with_nothing_to_do_only_lists(s3, bucket, proxy, raw, tmp_path):
    for number in range(8):
        write(raw / f"{number}.h5", {"x": VALUES})
    convert(s3.upload(raw, bucket), tmp_path / "out", jobs=1)
    proxy.reset_counts()
    assert convert(bucket, tmp_path / "out").up_to_date
    assert [request.path for request in proxy.requests if request.path.endswith(".h5")] == []


@pytest.mark.parametrize(
    "layout", [{}, {"chunks": (2, 1 << 14), "compression": "gzip"}, {"compression": "lzf"}], ids=str
)
def test_only_the_rows_that_are_asked_for_are_fetched(s3, bucket, proxy, raw, tmp_path, layout):
    values = noise(512, 1 << 14)
    with h5py.File(raw / "a.h5", "w") as file:
        file.create_dataset("x", data=values, **layout)
        file["label"] = np.arange(512)
    s3.upload(raw, bucket)

    np.testing.assert_array_equal(column(bucket, tmp_path / "label", "label", fields="label"), np.arange(512))
    assert proxy.bytes_sent("a.h5") < values.nbytes // 50
    proxy.reset_counts()
    np.testing.assert_array_equal(column(bucket, tmp_path / "rows", fields="x[128:256]"), values[128:256])
    assert values.nbytes // 5 < proxy.bytes_sent("a.h5") < values.nbytes * 0.3


@pytest.mark.parametrize("kind", ["gzip", "lzf", "text", "episodes"])
def test_neighbours_share_a_request_and_nothing_is_fetched_twice(s3, bucket, proxy, raw, tmp_path, kind, either_way):
    values = noise(600, 8192)
    with h5py.File(raw / "a.h5", "w") as file:
        if kind == "text":
            file["x"] = [row[:4096].tobytes().hex() for row in values]
        elif kind == "episodes":
            for number, rows in enumerate(np.split(values, 100)):
                file.create_dataset(f"data/{number}/x", data=rows, chunks=(2, 8192))
        else:
            file.create_dataset("x", data=values, chunks=(1, 8192), compression=kind)
    s3.upload(raw, bucket)
    assert convert(bucket, tmp_path / "out", root="data/*" if kind == "episodes" else None, jobs=1).samples == 600
    assert proxy.bytes_sent("a.h5") < 1.3 * (raw / "a.h5").stat().st_size
    assert len(proxy.requests) < (150 if kind == "episodes" else 50)


@pytest.mark.parametrize("jobs", [1, 2])
def test_the_spool_keeps_its_budget_and_is_gone_afterwards(s3, bucket, raw, tmp_path, monkeypatch, jobs):
    values = noise(5, 40, 8192)
    for number, rows in enumerate(values):
        size = write(raw / f"{number}.h5", {"x": rows}).stat().st_size
    s3.upload(raw, bucket)
    monkeypatch.setattr(spool, "temporary_folder", lambda: str(tmp_path))
    seen = []

    class Watcher(Listener):
        def planned(self, report):
            seen.extend(path.stat().st_size for path in tmp_path.glob("*/spool-*/*"))

    convert(bucket, tmp_path / "out", spool=int(2.5 * size), jobs=jobs, listener=Watcher())
    assert seen == [size, size]
    assert not list(tmp_path.glob("*/spool-*"))
    np.testing.assert_array_equal(ShardDataset(tmp_path / "out").column("x"), values.reshape(-1, 8192))


def test_rows_that_were_never_written_are_refused_unless_cropped_or_accepted(s3, bucket, raw, tmp_path, either_way):
    with h5py.File(raw / "a.h5", "w") as file:
        file.create_dataset("x", (4000, 1024), "u1", chunks=(1, 1024))[:3000] = noise(3000, 1024)
        expected = file["x"][()]
    s3.upload(raw, bucket)
    with pytest.raises(H5ConvertError, match=r"/x: 1,000 samples from row 3,000 on were never written.*x\[:3000\]"):
        convert(bucket, tmp_path / "out", jobs=1)
    np.testing.assert_array_equal(column(bucket, tmp_path / "out", fields="x[:3000]"), expected[:3000])
    np.testing.assert_array_equal(column(bucket, tmp_path / "out", accept="x"), expected)


def test_a_gap_amid_the_rows_is_refused(s3, bucket, raw, tmp_path):
    with h5py.File(raw / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (4000, 1024), "u1", chunks=(1, 1024))
        dataset[:1000] = dataset[3000:] = noise(1000, 1024)
    s3.upload(raw, bucket)
    with pytest.raises(H5ConvertError, match="never written"):
        convert(bucket, tmp_path / "out", jobs=1)


def test_external_links_resolve_beside_their_object(s3, bucket, raw, tmp_path, monkeypatch, either_way):
    write(raw / "parts/b.h5", {"x": VALUES, "y": 2 * VALUES}, compression="lzf")
    write(raw / "main/moved.h5", {"x": 3 * VALUES})
    with h5py.File(write(raw / "main/a.h5", {"x": -VALUES}), "a") as file:
        file["near"] = h5py.ExternalLink("../parts/b.h5", "/x")
        file["group"] = h5py.ExternalLink("../parts/b.h5", "/")
        file["soft"] = h5py.SoftLink("/group/y")
        file["absolute"] = h5py.ExternalLink("/gone/moved.h5", "/x")
        file["cycle"] = h5py.ExternalLink("a.h5", "/")
        file["local"] = h5py.ExternalLink(str(raw / "parts/b.h5"), "/x")
        file["escape"] = h5py.ExternalLink("../../../b.h5", "/x")
    source, out = s3.upload(raw, bucket) + "/main/a.h5", tmp_path / "out"
    monkeypatch.chdir(raw / "parts")

    with pytest.warns(H5ConvertWarning, match="moved.h5 is read instead"):
        report = convert(source, out, root="/", jobs=1)
    factors = {"x": -1, "near": 1, "group/x": 1, "group/y": 2, "soft": 2, "absolute": 3}
    np.testing.assert_equal(ShardDataset(out).take(range(12)), {name: n * VALUES for name, n in factors.items()})
    assert {item["path"] for item in report.skipped} == {"/cycle", "/local", "/escape"}
    s3.put(f"{bucket}/parts/b.h5", write(raw / "parts/b.h5", {"x": VALUES}).read_bytes())
    assert not convert(source, out, root="/", check=True).up_to_date


def test_hdf5_itself_cannot_take_an_object_for_the_file_that_it_links_to(s3, bucket, raw):
    with h5py.File(write(raw / "a.h5", {"x": VALUES}), "a") as file:
        file["link"] = h5py.ExternalLink("b.h5", "/x")
    source = open_source(s3.upload(raw, bucket) + "/a.h5")
    try:
        with pytest.raises((KeyError, OSError)):
            h5py.h5o.open(source.handle, b"link")
    finally:
        source.close()


@pytest.mark.parametrize("kind", ["virtual", "growing", "raw", "virtual through a link"])
def test_data_that_hdf5_would_look_for_on_this_machine_is_refused(
    s3, bucket, raw, tmp_path, monkeypatch, kind, either_way
):
    monkeypatch.chdir(raw)
    write(raw / "b.h5", {"y": VALUES}, maxshape=(None, 5))
    (raw / "b.bin").write_bytes(VALUES.tobytes())
    with h5py.File(write(raw / "a.h5", {"y": -VALUES}), "a") as file:
        rows = np.s_[: h5s.UNLIMITED] if kind == "growing" else np.s_[:]
        layout = h5py.VirtualLayout(VALUES.shape, "i4", maxshape=(None, 5))
        file["link"] = h5py.ExternalLink("b.h5", "/y")
        names = (".", "link") if "link" in kind else ("b.h5", "y")
        layout[rows] = h5py.VirtualSource(*names, VALUES.shape, maxshape=(None, 5))[rows]
        if kind == "raw":
            file.create_dataset("x", VALUES.shape, "i4", external=[("b.bin", 0, VALUES.nbytes)])
        else:
            file.create_virtual_dataset("x", layout)
    source = s3.upload(raw, bucket) + "/a.h5"
    with pytest.raises(H5ConvertError, match=r"a\.h5: /x: .*b\.(h5|bin).*Download.*--exclude /x"):
        convert(source, tmp_path / "out", jobs=1)
    np.testing.assert_array_equal(column(source, tmp_path / "out", "y", exclude="/x"), -VALUES)


@pytest.mark.parametrize("layout", [{}, {"compression": "gzip"}, {"compression": "lzf"}], ids=str)
def test_an_object_that_is_replaced_midway_fails_the_run(s3, bucket, raw, tmp_path, layout, either_way):
    class Replaces(Listener):
        def planned(self, report):
            s3.put(f"{bucket}/a.h5", write(raw / "a.h5", {"x": noise(64, 4096)[::-1]}, **layout).read_bytes())

    write(raw / "a.h5", {"x": noise(64, 4096)}, **layout)
    with pytest.raises(H5ConvertError, match=r"a\.h5: it changed while") as failure:
        convert(s3.upload(raw, bucket), tmp_path / "out", listener=Replaces(), skip_bad=True, jobs=1)
    assert failure.value.exit_code == 3 and not published(tmp_path / "out")
    np.testing.assert_array_equal(column(bucket, tmp_path / "out"), noise(64, 4096)[::-1])


def test_an_outage_at_any_request_is_neither_damage_nor_a_reason_to_skip(
    s3, bucket, proxy, raw, tmp_path, tiny_tuning, either_way
):
    write(raw / "good.h5", {"x": VALUES})
    write(raw / "a.h5", {"x": VALUES}, chunks=(1, 5), compression="lzf")
    options = {"skip_bad": True, "jobs": 1, "storage_options": {"retry_config": {"max_retries": 0}}}
    for first_to_fail in range(100):
        source = s3.upload(raw, f"{bucket}/{first_to_fail}")
        proxy.reset_counts()
        proxy.fault = lambda request, most=first_to_fail: 503 if len(proxy.requests) > most else None
        try:
            report = convert(source, tmp_path / f"out{first_to_fail}", **options)
        except H5ConvertError as error:
            assert error.exit_code == 3 and bucket in str(error) and "damaged" not in str(error)
        else:
            break
    assert first_to_fail > 5 and report.samples == 24


def test_bad_objects_are_named_with_their_causes(s3, bucket, raw, tmp_path):
    whole = write(raw / "good.h5", {"x": VALUES}).read_bytes()
    causes = {"cut.h5": "truncated", "empty.h5": "is empty", "page.h5": "not an HDF5 file"}
    for name, content in zip(causes, (whole[:-9], b"", b"<html>" * 200), strict=True):
        (raw / name).write_bytes(content)
    report = convert(s3.upload(raw, bucket), tmp_path / "out", skip_bad=True, jobs=1)
    assert [item["file"] for item in report.skipped] == list(causes)
    assert all(causes[item["file"]] in item["reason"] for item in report.skipped)


def test_the_query_of_a_signed_url_is_kept_nowhere(s3, bucket, raw, tmp_path):
    for name in ("a b.h5", "c.h5"):
        write(raw / name, {"x": VALUES}, compression="lzf")
    s3.put(f"{bucket}/bad.h5", b"no HDF5")
    s3.upload(raw, bucket)
    urls = [s3.signed(f"{bucket}/{name}") for name in ("a b.h5", "c.h5", "bad.h5")]
    out, depfile = tmp_path / "out", tmp_path / "out.d"

    runs = [
        cli("convert", *urls, "-o", out, "--skip-bad", "--jobs", 2, "--shard-size", 240, "--depfile", depfile),
        cli("inspect", urls[0]),
    ]
    with pytest.raises(H5ConvertError, match="no such file") as absent:
        convert(s3.signed(f"{bucket}/absent.h5"), tmp_path / "other")

    np.testing.assert_array_equal(ShardDataset(out).column("x"), np.vstack([VALUES, VALUES]))
    texts = [run.stdout + run.stderr for run in runs] + [str(absent.value)]
    texts += [f"{path} {path.read_bytes()}" for path in (depfile, *out.rglob("*")) if path.is_file()]
    assert [text for text in texts if "X-Amz" in text] == []


def test_no_fetching_thread_collects_garbage_while_hdf5_may_wait_for_it(s3, bucket, raw):
    write(raw / "a.h5", {"x": VALUES})
    s3.put(f"{bucket}/bad.h5", b"no HDF5")
    sources = [open_source(s3.upload(raw, bucket) + "/a.h5") for _ in range(2)]
    with pytest.raises(H5ConvertError, match="not an HDF5 file"):
        open_source(f"{bucket}/bad.h5")
    for source in sources:
        assert not gc.isenabled()
        source.close()
    assert gc.isenabled()
