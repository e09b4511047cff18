"""A rerun does only what is needed, and ends where a fresh run would."""

import os
import shutil
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest
from support import published, write

from h5convert import H5ConvertError, ShardDataset, convert

SHARD = 640  # ten rows of x, and all of y


def source(path, start, rows=20):
    numbers = np.arange(start, start + rows)
    return write(path, {"x": np.outer(numbers, np.arange(1.0, 9)), "y": numbers.astype("i4")})


@pytest.fixture
def raw(tmp_path):
    """Three sources, which give six shards of x and one of y."""
    for number in range(3):
        source(tmp_path / "raw" / f"{number}.h5", 20 * number)
    return tmp_path / "raw"


def build(raw, out, **options):
    return convert(raw, out, **{"shard_size": SHARD, "jobs": 1} | options)


def rebuild(raw, out, **options):
    """Update `out`, which must end as a fresh run would leave it, and be current."""
    report = build(raw, out, **options)
    build(raw, fresh := out.with_name("fresh" + out.suffix), **options)
    assert published(out) == published(fresh)
    assert folders(out) == folders(fresh)
    assert build(raw, out, **options | {"check": True, "force": False}).up_to_date
    shutil.rmtree(fresh)
    return report


def folders(out):
    return {path.relative_to(out) for path in out.rglob("*") if path.is_dir()}


def shards(out, field):
    return sorted(path for path in (out / field).rglob("*") if path.is_file() and path.name != "zarr.json")


def identities(paths):
    return [(path, path.stat().st_ino, path.stat().st_mtime_ns) for path in paths]


def counts(report):
    return report.shards_written, report.shards_reused


def test_a_rerun_writes_nothing(raw, out):
    first = build(raw, out)
    before = identities(shards(out, "x") + shards(out, "y"))
    second = build(raw, out, jobs=2, memory="64MiB")
    assert (counts(first), first.up_to_date, first.reasons) == ((7, 0), False, ["there is no output yet"])
    assert (counts(second), second.up_to_date, second.reasons) == ((0, 7), True, [])
    assert (second.samples, second.fields, second.format) == (60, first.fields, first.format)
    assert identities(shards(out, "x") + shards(out, "y")) == before


def test_the_manifest_ends_newer_than_a_source_from_the_future(raw, out):
    tomorrow = (raw / "1.h5").stat().st_mtime + 86400
    os.utime(raw / "1.h5", (tomorrow, tomorrow))
    for _ in range(2):
        build(raw, out)
        assert (out / "manifest.json").stat().st_mtime > tomorrow
        os.utime(out / "manifest.json", (0, 0))


@pytest.mark.parametrize("fingerprint", ["stat", "content"])
def test_a_rerun_imports_nothing_heavy(raw, out, fingerprint):
    build(raw, out, fingerprint=fingerprint)
    arguments = ["convert", raw, "-o", out, "--shard-size", str(SHARD), "--fingerprint", fingerprint]
    command = [sys.executable, "-X", "importtime", "-m", "h5convert", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "up to date" in done.stdout
    assert "typer" in imported
    assert not imported & {"h5py", "numpy", "zarr", "torch", "distributed"}


@pytest.mark.parametrize("option", ["check", "dry_run"])
def test_looking_changes_nothing(raw, out, option):
    assert not build(raw, out, **{option: True}).up_to_date
    assert not out.exists()
    build(raw, out)
    before = identities(sorted(out.rglob("*")))
    assert build(raw, out, **{option: True}).up_to_date
    source(raw / "1.h5", 500)
    assert build(raw, out, **{option: True}).reasons == [f"{raw / '1.h5'} changed"]
    assert identities(sorted(out.rglob("*"))) == before


def test_a_dry_run_foretells_the_work(raw, out):
    assert build(raw, out, dry_run=True).shards_to_write == 7
    build(raw, out)
    assert build(raw, out, dry_run=True).shards_to_write == 0
    source(raw / "3.h5", 60)
    plan = build(raw, out, dry_run=True)
    assert (plan.samples, plan.shards_written, plan.shards_to_write, plan.shards_reused) == (80, 0, 3, 6)
    assert counts(build(raw, out)) == (3, 6)


def test_force_mends_damage_that_no_time_stamp_shows(raw, out):
    build(raw, out)
    shard = shards(out, "x")[2]
    shard.write_bytes(bytes(shard.stat().st_size))
    os.utime(shard, (0, 0))
    report = rebuild(raw, out, force=True)
    assert (counts(report), report.reasons) == ((7, 0), ["--force was given"])


@pytest.mark.parametrize(
    ("change", "reason", "expected"),
    [
        (lambda raw: source(raw / "3.h5", 60), "3.h5 was added", (3, 6)),
        (lambda raw: source(raw / "0a.h5", 60), "0a.h5 was added", (3, 6)),
        (lambda raw: source(raw / "1.h5", 500), "1.h5 changed", (3, 4)),
        (lambda raw: source(raw / "1.h5", 20, rows=15), "1.h5 changed", (4, 3)),
        (lambda raw: (raw / "1.h5").touch(), "1.h5 changed", (0, 7)),
        (lambda raw: (raw / "2.h5").unlink(), "2.h5 was removed", (1, 4)),
        (lambda raw: (raw / "0.h5").unlink(), "0.h5 was removed", (1, 4)),
    ],
    ids=["appended", "inserted", "changed", "shortened", "touched", "last removed", "first removed"],
)
def test_only_shards_with_new_content_are_written(raw, out, change, reason, expected):
    build(raw, out)
    change(raw)
    report = rebuild(raw, out)
    assert (report.reasons, counts(report)) == ([f"{raw}/{reason}"], expected)


def test_shards_that_a_change_does_not_reach_stay_the_same_files(raw, out):
    build(raw, out)
    before = identities(shards(out, "x") + shards(out, "y"))
    with h5py.File(raw / "1.h5", "r+") as file:
        file["x"][15, 0] = -1
    assert counts(rebuild(raw, out)) == (1, 6)
    after = identities(shards(out, "x") + shards(out, "y"))
    assert [number for number in range(7) if before[number] != after[number]] == [3]


def test_a_change_that_keeps_size_and_time_is_noticed(raw, out):
    build(raw, out)
    before = (raw / "1.h5").stat()
    source(raw / "1.h5", 500)
    os.utime(raw / "1.h5", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert counts(rebuild(raw, out)) == (3, 4)


def test_a_changed_attribute_writes_no_shard(raw, out):
    build(raw / "0.h5", out)
    with h5py.File(raw / "0.h5", "r+") as file:
        file.attrs["unit"] = "m"
    assert counts(rebuild(raw / "0.h5", out)) == (0, 3)
    assert ShardDataset(out).attrs == {"unit": "m"}


def test_sources_in_another_order_swap_their_shards(raw, out):
    build([raw / "0.h5", raw / "1.h5"], out)
    report = rebuild([raw / "1.h5", raw / "0.h5"], out)
    assert (report.reasons, counts(report)) == (["the order of the sources changed"], (1, 4))


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (["x"], ["x", "y"], (1, 6)),
        (["x", "y"], ["image=x", "y"], (0, 7)),
        (["x", "y"], ["x=y", "y=x"], (0, 7)),
        (["x", "y"], ["x", "copy=x", "y"], (0, 13)),
        (["x", "y"], ["x/inner=x", "y"], (0, 7)),
        (["x", "y"], ["y"], (0, 1)),
        (["x", "y"], ["x", "y:int64"], (1, 6)),
    ],
    ids=["added", "renamed", "swapped", "used twice", "nested", "dropped", "cast"],
)
def test_changed_fields(raw, out, before, after, expected):
    build(raw, out, fields=before)
    report = rebuild(raw, out, fields=after)
    assert (report.reasons, counts(report)) == (["the option -f changed"], expected)


@pytest.mark.parametrize(
    ("before", "after", "option"),
    [
        ({"format": "npy"}, {"format": "zarr"}, "--format"),
        ({"format": "zarr"}, {"format": "npy"}, "--format"),
        ({"format": "zarr"}, {"format": "zarr", "codec": "none"}, "--codec"),
        ({"format": "zarr"}, {"format": "zarr", "chunk_size": 128}, "--chunk-size"),
        ({}, {"shard_size": 2 * SHARD}, "--shard-size"),
    ],
)
def test_changed_storage_leaves_nothing_of_the_old(raw, tmp_path, before, after, option):
    build(raw, tmp_path / "out", **before)
    assert f"the option {option} changed" in rebuild(raw, tmp_path / "out", **after).reasons


def test_a_changed_format_is_one_reason(raw, tmp_path):
    build(raw, tmp_path / "out")
    assert build(raw, tmp_path / "out", format="zarr", check=True).reasons == ["the option --format changed"]


def test_another_spelling_is_no_change(raw, out, monkeypatch):
    build(raw, out, shard_size=1024)
    monkeypatch.chdir(raw)
    assert build("*.h5", f"../{out.name}/", shard_size="1 KiB").up_to_date


def test_text_and_side_arrays_are_updated(tmp_path, out):
    def texts(number):
        words = [f"word {number} " * (row % 5) for row in range(40)]
        write(tmp_path / "raw" / f"{number}.h5", {"word": words, "grid": np.arange(3) + number // 2})

    texts(0)
    texts(1)
    build(tmp_path / "raw", out)
    texts(2)
    assert rebuild(tmp_path / "raw", out).shards_reused > 0


def test_content_fingerprints_survive_a_fresh_copy_elsewhere(raw, out, tmp_path):
    build(raw, out, fingerprint="content")
    clone = tmp_path / "clone"
    for folder in (raw, out):
        shutil.copytree(folder, clone / folder.name, copy_function=shutil.copyfile)
        shutil.rmtree(folder)
    raw, out = clone / "raw", clone / out.name
    assert not build(raw, out, check=True).up_to_date
    assert build(raw, out, fingerprint="content").up_to_date
    source(raw / "1.h5", 500)
    report = rebuild(raw, out, fingerprint="content")
    assert (report.reasons, counts(report)) == ([f"{raw / '1.h5'} changed"], (3, 4))


def test_content_fingerprints_survive_a_move_with_an_addition(raw, out):
    build(raw, out, fingerprint="content")
    moved = raw.rename(raw.with_name("moved"))
    source(moved / "3.h5", 60)
    report = rebuild(moved, out, fingerprint="content")
    assert (report.reasons, counts(report)) == ([f"{moved / '3.h5'} was added"], (3, 6))


def test_content_fingerprints_name_only_what_was_added_in_another_folder(raw, out, tmp_path):
    build(raw, out, fingerprint="content")
    extra = source(tmp_path / "more" / "3.h5", 60)
    assert rebuild([raw, extra], out, fingerprint="content").reasons == [f"{extra} was added"]


def refer(path, kind):
    """A source whose `x` lies in parts/x.h5."""
    with h5py.File(path, "w") as file:
        if kind == "link":
            file["x"] = h5py.ExternalLink("parts/x.h5", "x")
        else:
            layout = h5py.VirtualLayout((20, 8), "f8")
            layout[:] = h5py.VirtualSource("parts/x.h5", "x", (20, 8))
            file.create_virtual_dataset("x", layout)
    return path


@pytest.mark.parametrize("fingerprint", ["stat", "content"])
@pytest.mark.parametrize("kind", ["link", "virtual"])
def test_a_file_behind_a_source_is_a_dependency(tmp_path, kind, fingerprint):
    part, out = source(tmp_path / "raw/parts/x.h5", 0), tmp_path / "out"
    main = refer(tmp_path / "raw/main.h5", kind)
    build(main, out, fingerprint=fingerprint)
    source(part, 500)
    assert rebuild(main, out, fingerprint=fingerprint).reasons == [f"{part} changed"]
    assert ShardDataset(out)[0]["x"][0] == 500
    moved = (tmp_path / "raw").rename(tmp_path / "moved") / "main.h5"
    assert build(moved, out, fingerprint=fingerprint).up_to_date == (fingerprint == "content")


def test_a_dangling_link_is_followed_once_its_file_arrives(tmp_path):
    main = refer(tmp_path / "main.h5", "link")
    with h5py.File(main, "r+") as file:
        file["y"] = np.arange(20)
    with pytest.warns(match="skipped"):
        build(main, tmp_path / "out")
    source(tmp_path / "parts/x.h5", 0)
    assert set(rebuild(main, tmp_path / "out").fields) == {"x", "y"}


def test_a_skipped_source_is_converted_once_it_is_mended(raw, out):
    (raw / "1.h5").write_bytes(b"")
    with pytest.warns(match="1.h5"):
        first = build(raw, out, skip_bad=True)
    again = build(raw, out, skip_bad=True)
    assert (again.up_to_date, again.samples, again.skipped) == (True, 40, first.skipped)
    source(raw / "1.h5", 20)
    assert rebuild(raw, out, skip_bad=True).samples == 60


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 10), flip], ids=["gone", "cut", "flip"])
@pytest.mark.parametrize("victim", ["shard", "table", "manifest.json", ".h5convert/build.json"])
def test_a_rerun_mends_damage(raw, out, victim, damage):
    build(raw, out)
    path = {"shard": shards(out, "x")[2], "table": shards(out, "_segments")[0]}.get(victim, out / victim)
    damage(path)
    report = rebuild(raw, out)
    if victim.startswith(".h5convert"):
        assert report.reasons == ["the record of its sources is lost"]
    else:
        assert report.reasons == [f"{path} is {'missing' if damage is os.unlink else 'damaged'}"]
        assert report.shards_written == (victim == "shard")


def test_an_output_without_its_hidden_folder_is_still_updated(raw, out):
    build(raw, out)
    shutil.rmtree(out / ".h5convert")
    (raw / "0.h5").unlink()
    assert rebuild(raw, out).samples == 40


def test_the_output_of_a_newer_version_is_left_alone(raw, out):
    build(raw, out)
    (out / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(H5ConvertError, match="newer h5convert"):
        build(raw, out, force=True)


def test_an_old_shard_that_is_put_back_with_its_old_time_is_noticed(raw, tmp_path):
    build(raw, out := tmp_path / "out")
    shutil.copy2(shard := out / "x/00000000.npy", tmp_path / "old.npy")
    source(raw / "0.h5", 1000)
    build(raw, out)
    time.sleep(0.02)  # a tick of the file system's clock
    shutil.copy2(tmp_path / "old.npy", shard)
    assert counts(rebuild(raw, out)) == (1, 6)
