"""Sources that are damaged, busy, enormous or beyond the limits."""

import contextlib
import errno
import fcntl
import os
import random
import resource
import subprocess
import sys

import h5py
import numpy as np
import pytest
from support import cli, invoke, published, write

from h5convert import H5ConvertError, H5ConvertWarning, ShardDataset, convert
from h5convert.errors import BadSource
from h5convert.events import Listener
from h5convert.hdf5.file.opening import open_source

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:skipped")]

VALUES = np.arange(3000, dtype="i4").reshape(300, 10)
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"
WRITER = """
import sys, h5py
file = h5py.File(sys.argv[1], "a", libver=sys.argv[2])
file.flush()
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def source(tmp_path):
    return tmp_path / "a.h5"


@pytest.fixture
def three_bad(tmp_path):
    """A folder with one good file among three bad ones."""
    whole = write(tmp_path / "raw/good.h5", {"x": VALUES}).read_bytes()
    (tmp_path / "raw/cut.h5").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "raw/empty.h5").touch()
    (tmp_path / "raw/pointer.h5").write_text(LFS_POINTER)
    return tmp_path / "raw"


def write_damaged(path, values=VALUES, compression="gzip"):
    """The compressed chunk with rows 100 to 199 is garbage, and all else is well."""
    write(path, {"x": values}, chunks=(100, *values.shape[1:]), compression=compression, shuffle=True)
    with h5py.File(path) as file:
        chunk = file["x"].id.get_chunk_info(1)
    with open(path, "r+b") as raw:
        raw.seek(chunk.byte_offset)
        raw.write(b"\xff" * chunk.size)
    return path


@contextlib.contextmanager
def writer(path, libver):
    with subprocess.Popen([sys.executable, "-c", WRITER, path, libver], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        yield process


def test_a_file_that_another_process_is_writing(source, tmp_path):
    write(source, {"x": VALUES})
    with writer(source, "earliest"), pytest.raises(H5ConvertError, match=r"a\.h5: another process .* for writing"):
        convert(source, tmp_path / "out")
    assert convert(source, tmp_path / "out").samples == 300


def test_a_file_whose_writer_crashed(source, tmp_path):
    with writer(source, "latest") as process:
        process.kill()
    with pytest.raises(H5ConvertError, match=r"crashed.*h5clear"):
        convert(source, tmp_path / "out")


def test_a_file_that_this_process_is_writing(source, tmp_path):
    with h5py.File(source, "w") as file:
        file["x"] = VALUES
        with pytest.raises(H5ConvertError, match="open for writing"):
            convert(source, tmp_path / "out")
        assert file["x"][1, 0] == 10


def test_a_file_that_this_process_is_reading_stays_open(source, tmp_path):
    with h5py.File(write(source, {"x": VALUES}, compression="lzf")) as file:
        dataset = file["x"]
        assert convert(source, tmp_path / "out").samples == 300
        assert dataset[1, 0] == 10


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_source_that_changes_during_the_run_fails_it(source, out, jobs):
    class Changes(Listener):
        def planned(self, report):
            write(source, {"x": -VALUES})

    write(source, {"x": VALUES})
    with pytest.raises(H5ConvertError, match=r"a\.h5.*changed"):
        convert(source, out, listener=Changes(), shard_size=4000, jobs=jobs)
    assert not (out / "manifest.json").exists()

    convert(source, out, shard_size=4000, jobs=1)
    np.testing.assert_array_equal(ShardDataset(out).column("x"), -VALUES)


def test_all_bad_files_are_named_before_anything_is_written(three_bad, tmp_path):
    message = cli("convert", three_bad, "-o", tmp_path / "out", code=2).stderr
    for name, cause in {"cut.h5": "truncated", "empty.h5": "is empty", "pointer.h5": "git lfs pull"}.items():
        assert any(name in line and cause in line for line in message.splitlines()), message
    assert "--skip-bad" in message and "good.h5" not in message
    assert not published(tmp_path / "out")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"<html>Not Found</html>", "not an HDF5 file"), (b"CDF\1", "netCDF-3"), (b"\x89HDF\r\n\x1a\n" * 99, "damaged")],
    ids=["html", "netcdf3", "signature-only"],
)
def test_a_file_that_is_something_else(source, out, content, cause):
    source.write_bytes(content)
    with pytest.raises(H5ConvertError, match=rf"a\.h5: .*{cause}"):
        convert(source, out)


@pytest.mark.parametrize("datasets", [{}, {"x": np.zeros((0, 3))}, {"x": h5py.Empty("f4")}], ids=str)
def test_a_source_with_no_data_is_refused(source, out, datasets):
    with pytest.raises(H5ConvertError, match=r"a\.h5.*no data"):
        convert(write(source, datasets), out)


def test_skip_bad_records_each_file_that_it_leaves_out(three_bad, out):
    report = convert(three_bad, out, skip_bad=True)
    assert [item["file"] for item in report.skipped] == ["cut.h5", "empty.h5", "pointer.h5"]
    assert "truncated" in report.skipped[0]["reason"]
    np.testing.assert_array_equal(ShardDataset(out).column("x"), VALUES)
    assert convert(three_bad, out, skip_bad=True).skipped == report.skipped

    write(three_bad / "cut.h5", {"x": -VALUES})
    assert len(convert(three_bad, out, skip_bad=True).skipped) == 2
    np.testing.assert_array_equal(ShardDataset(out).column("x"), np.vstack([-VALUES, VALUES]))


def test_skip_bad_with_nothing_left_is_refused(three_bad, out):
    (three_bad / "good.h5").unlink()
    with pytest.raises(H5ConvertError, match="3 of 3"):
        convert(three_bad, out, skip_bad=True)


@pytest.mark.parametrize("jobs", [1, 2])
def test_skip_bad_leaves_out_damage_that_shows_only_while_reading(tmp_path, out, jobs):
    for number in (0, 2):
        write(tmp_path / f"raw/{number}.h5", {"x": VALUES + number})
        write_damaged(tmp_path / f"raw/{number + 1}.h5")

    report = convert(tmp_path / "raw", out, skip_bad=True, shard_size=3000, jobs=jobs)

    assert [(item["file"], item["path"]) for item in report.skipped] == [("1.h5", "/x"), ("3.h5", "/x")]
    assert [segment.file for segment in ShardDataset(out).segments] == ["0.h5", "2.h5"]
    np.testing.assert_array_equal(ShardDataset(out).column("x"), np.vstack([VALUES, VALUES + 2]))


def test_skip_bad_leaves_out_damaged_text_and_the_output_verifies(tmp_path):
    words = np.array([b"word"] * 300, object)
    write(tmp_path / "raw/good.h5", {"x": words})
    write_damaged(tmp_path / "raw/bad.h5", words)
    assert convert(tmp_path / "raw", tmp_path / "out", skip_bad=True).samples == 300
    invoke("verify", tmp_path / "out", "--source")


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_a_damaged_chunk_is_refused_with_its_rows(source, out, compression):
    with pytest.raises(H5ConvertError, match=r"a\.h5: /x: rows 100 to 199 ") as refusal:
        convert(write_damaged(source, compression=compression), out)
    assert refusal.value.exit_code == 2
    assert not (out / "manifest.json").exists()


def test_damaged_metadata_is_refused_or_harmless(source, tmp_path):
    with h5py.File(source, "w", libver="latest") as file:  # this format has checksums on all its metadata
        file.create_dataset("group/x", data=VALUES[:40], chunks=(2, 10), compression="gzip").attrs["unit"] = 3
    whole = source.read_bytes()
    for at in random.Random(0).sample(range(len(whole)), 60):
        source.write_bytes(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :])
        try:
            convert(source, tmp_path / f"out{at}", jobs=1)
        except H5ConvertError as error:
            assert "a.h5" in str(error) and error.exit_code == 2
        else:
            np.testing.assert_array_equal(ShardDataset(tmp_path / f"out{at}").column("group/x"), VALUES[:40])


@pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
def test_a_few_rows_in_a_long_chunk(source, out, compression):
    write(source, {"x": VALUES[:20]}, chunks=(10_000, 10), maxshape=(None, 10), compression=compression)
    assert not convert(source, out).warnings
    np.testing.assert_array_equal(ShardDataset(out).column("x"), VALUES[:20])


def test_a_chunk_that_is_larger_than_memory(source, out):
    values = np.arange(1 << 21).reshape(2048, 1024)
    write(source, {"x": values}, chunks=values.shape, shuffle=True, compression="gzip", compression_opts=1)
    with pytest.warns(H5ConvertWarning, match=r"/x.*--memory"):
        convert(source, out, memory="8MiB", shard_size="4MiB")
    np.testing.assert_array_equal(ShardDataset(out).column("x"), values)


@pytest.mark.parametrize(
    ("shape", "dtype", "chunks"),
    [
        pytest.param((1 << 30, 1 << 20), "u1", (1, 1 << 20), id="chunked"),
        pytest.param((1 << 50,), "u1", None, id="contiguous"),
        pytest.param((2, 1 << 49), "u1", (1, 1024), id="huge-samples"),
        pytest.param((1 << 47,), h5py.string_dtype(), (1024,), id="text"),
    ],
)
def test_a_small_file_that_declares_a_petabyte(source, out, shape, dtype, chunks):
    with h5py.File(source, "w") as file:
        file.create_dataset("x", shape, dtype, chunks=chunks)
    with pytest.raises(H5ConvertError, match=r"not enough disk.* PiB"):
        convert(source, out)
    assert not published(out)


def test_groups_may_nest_deeply_but_not_without_end(source, out):
    deep = "g/" * 90 + "x"
    convert(write(source, {deep: [1, 2]}), out)
    assert ShardDataset(out)[1] == {deep: 2}
    with pytest.raises(H5ConvertError, match="nest more than 100 deep"):
        convert(write(source, {"g/" * 2000 + "x": [1, 2]}), out)


@pytest.mark.parametrize("root", ["/", "*/" * 40 + "x"], ids=["all", "levels"])
def test_links_that_give_exponentially_many_names_are_refused(source, tmp_path, root):
    def give_up_in_time():
        resource.setrlimit(resource.RLIMIT_CPU, (15, 15))

    with h5py.File(source, "w") as file:
        group = file
        for _ in range(40):
            group["right"] = group.create_group("left")
            group = group["left"]
        group["x"] = [1, 2]
    done = cli("convert", source, "-o", tmp_path / "out", "--root", root, code=2, preexec_fn=give_up_in_time)
    assert "too many names" in done.stderr


def test_an_attribute_beyond_the_limit_is_listed_and_the_rest_is_kept(source, tmp_path):
    out = tmp_path / "out"
    with h5py.File(source, "w", libver="latest") as file:
        file["x"] = VALUES
        file.attrs.update(large=np.ones(100_000, "u1"), vast=np.ones(17 << 20, "u1"))
    (skipped,) = convert(source, out).skipped
    assert skipped["path"] == "/@vast" and "16" in skipped["reason"]
    assert ShardDataset(out).attrs == {"large": [1] * 100_000}


def test_the_attribute_limit_holds_for_text_too(source, tmp_path):
    write(source, {"x": VALUES}, {"vast": "x" * (17 << 20)})
    assert [item["path"] for item in convert(source, tmp_path / "out").skipped] == ["/@vast"]


def test_too_many_datasets_for_one_output_are_refused(source, tmp_path):
    with h5py.File(source, "w") as file:
        file["x"] = [1, 2]
        for number in range(10_000):
            file.id.links.create_hard(b"%d" % number, file.id, b"x")
    with pytest.raises(H5ConvertError, match=r"10,001 datasets.*--root"):
        convert(source, tmp_path / "out", root="/")


@pytest.mark.parametrize("locking", [False, True, "best-effort"])
@pytest.mark.parametrize("is_linked", [False, True])
def test_a_file_that_this_process_reads_with_other_locking_is_converted(source, tmp_path, locking, is_linked):
    opened = write(tmp_path / "b.h5" if is_linked else source, {"x": VALUES}, compression="lzf")
    if is_linked:
        with h5py.File(source, "w") as file:
            file["x"] = h5py.ExternalLink("b.h5", "/x")
    with h5py.File(opened, locking=locking):
        assert not convert(source, tmp_path / "out", skip_bad=True).skipped
    np.testing.assert_array_equal(ShardDataset(tmp_path / "out").column("x"), VALUES)


@pytest.mark.parametrize("opened", [["a.h5"], ["b.h5"], ["a.h5", "b.h5"]], ids=" ".join)
def test_other_locking_never_turns_a_virtual_source_into_fill(source, tmp_path, opened):
    layout = h5py.VirtualLayout(VALUES.shape, "i4")
    layout[:] = h5py.VirtualSource(write(tmp_path / "b.h5", {"x": VALUES}), "x", VALUES.shape)
    with h5py.File(source, "w") as file:
        file.create_virtual_dataset("x", layout)
    with contextlib.ExitStack() as stack:
        for name in opened:
            stack.enter_context(h5py.File(tmp_path / name, locking=False))
        if opened == ["b.h5"]:
            with pytest.raises(H5ConvertError, match=r"b\.h5.*another `locking`"):
                convert(source, tmp_path / "out")
            stack.close()
        convert(source, tmp_path / "out")
    np.testing.assert_array_equal(ShardDataset(tmp_path / "out").column("x"), VALUES)


def test_a_source_that_was_skipped_for_a_lock_is_tried_again(tmp_path):
    write(tmp_path / "raw/a.h5", {"x": VALUES})
    with open(write(tmp_path / "raw/b.h5", {"x": -VALUES})) as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # as a writer does that changes nothing
        (skipped,) = convert(tmp_path / "raw", tmp_path / "out", skip_bad=True, jobs=1).skipped
    assert "open for writing" in skipped["reason"]
    assert convert(tmp_path / "raw", tmp_path / "out", skip_bad=True, jobs=1).samples == 600


@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES, errno.ESTALE, errno.EMFILE])
def test_a_failure_of_the_system_is_not_called_damage(source, monkeypatch, number):
    def fail(*arguments):
        raise OSError(number, f"Unable to synchronously open file (unable to open file: errno = {number}, flags = 0)")

    write(source, {"x": VALUES})
    monkeypatch.setattr(h5py.h5f, "open", fail)
    with pytest.raises(BadSource, match=os.strerror(number)) as refusal:
        open_source(str(source))
    assert refusal.value.passing and "damaged" not in str(refusal.value)


@pytest.mark.parametrize("root", [None, "*"])
@pytest.mark.parametrize("name", [b"zcho", b"e/ho", b"\0cho", b"alfa", b"\xffcho"])
def test_a_damaged_link_name_makes_a_bad_source(tmp_path, name, root):
    datasets = dict.fromkeys(["alfa", "echo", "golf", "kilo"], VALUES)
    whole = write(tmp_path / "raw/good.h5", datasets).read_bytes()
    (tmp_path / "raw/bad.h5").write_bytes(whole.replace(b"echo", name))
    with pytest.raises(H5ConvertError, match=r"bad\.h5: /: it is damaged"):
        convert(tmp_path / "raw", tmp_path / "out", root=root, jobs=1)
    report = convert(tmp_path / "raw", tmp_path / "out", root=root, skip_bad=True, jobs=1)
    assert [item["file"] for item in report.skipped] == ["bad.h5"]
