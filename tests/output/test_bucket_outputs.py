"""Every promise of a local output, in a bucket."""

import json
import os
import threading

import killing
import numpy as np
import pytest
from support import cli_json, published, write

from h5convert import H5ConvertError, Listener, ShardDataset, convert, storage

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
OPTIONS = {"shard_size": 8000, "jobs": 1}


def source(path, seed, rows=20):
    return write(path, {"x": np.random.default_rng(seed).random((rows, 100))})


@pytest.fixture
def raw(tmp_path):
    for number in range(3):
        source(tmp_path / f"raw/{number}.h5", number)
    return tmp_path / "raw"


@pytest.fixture
def objects(s3):
    """The objects of an output, apart from the writer's own."""
    return lambda url: {name: data for name, data in s3.objects(url).items() if not name.startswith(".h5convert/")}


def local(raw, **options):
    convert(raw, out := raw.with_name(os.urandom(4).hex()), **OPTIONS | options)
    return published(out)


def halve(sample):
    return {"x": sample["x"][::2]}


@pytest.mark.parametrize(
    "options",
    [{"format": "zarr", "stats": "x", "jobs": 2}, {"shuffle": True, "transform": halve}],
    ids=["zarr", "prepared"],
)
def test_it_holds_the_files_of_a_folder_and_updates_like_one(raw, bucket, s3, objects, options):
    options = OPTIONS | options
    first = convert(raw, bucket, **options)
    assert objects(bucket) == local(raw, **options)
    assert convert(raw, bucket, **options).up_to_date

    s3.put(f"{bucket}/x/notes.txt", b"mine")
    (raw / "2.h5").unlink()
    second = convert(raw, bucket, **options)
    assert second.shards < first.shards
    assert second.shards_written == (second.shards if "shuffle" in options else 0)
    assert objects(bucket) == local(raw, **options) | {"x/notes.txt": b"mine"}
    assert [name for name in s3.names(bucket) if name.startswith(".h5convert/")] == [".h5convert/build.json"]
    assert not os.listdir(storage.of(bucket).temporary_folder(f"{bucket}/.h5convert/staged"))


def test_a_damaged_or_missing_object_is_written_again(raw, bucket, s3, objects):
    convert(raw, bucket, **OPTIONS)
    s3.put(f"{bucket}/x/00000001.npy", b"short")
    storage.of(bucket).delete([f"{bucket}/x/00000004.npy"])
    assert convert(out=bucket, jobs=1).shards_written == 2
    assert objects(bucket) == local(raw)


def test_a_folder_that_is_copied_there_is_an_output(raw, bucket, s3, tmp_path):
    convert(raw, tmp_path / "out", **OPTIONS)
    s3.upload(tmp_path / "out", bucket)
    assert convert(raw, bucket, **OPTIONS).up_to_date
    assert cli_json("verify", bucket, "--source")["ok"]


def test_foreign_objects_are_never_replaced(raw, bucket, s3):
    s3.put(f"{bucket}/photo.jpg", b"mine")
    with pytest.raises(H5ConvertError, match="not empty"):
        convert(raw, bucket, force=True, **OPTIONS)
    convert(raw, f"{bucket}/out", **OPTIONS)
    s3.put(f"{bucket}/out/x/00000006.npy", b"mine")
    source(raw / "3.h5", 3)
    with pytest.raises(H5ConvertError, match="no record of this file"):
        convert(raw, f"{bucket}/out", **OPTIONS)
    assert s3.get(f"{bucket}/photo.jpg") == s3.get(f"{bucket}/out/x/00000006.npy") == b"mine"


def bucket_changes():
    from h5convert.storage.objects.bucket import ObjectStorage

    return ObjectStorage, ["put", "move_in", "move", "copy", "delete"]


@pytest.mark.parametrize("updating", [False, True], ids=["fresh", "update"])
def test_a_kill_at_ten_points(raw, bucket, s3, objects, tmp_path, updating):
    """With its twin, twenty: while shards are written, and all through the commit."""
    if updating:
        convert(raw, tmp_path / "old", **OPTIONS)
        (raw / "0.h5").unlink()
        source(raw / "2.h5", 20, rows=30)
    before, after, written = published(tmp_path / "old"), local(raw), []
    for step in range(2, 32, 3) if updating else [1, 4, 9, 14, 19, 22, 24, 26, 28, 30]:
        out = f"{bucket}/{step}"
        if updating:
            s3.upload(tmp_path / "old", out)
        assert killing.killed_at(step, lambda out=out: convert(raw, out, **OPTIONS), bucket_changes())
        now = objects(out)
        if "manifest.json" in now:
            assert now in (before, after)
        else:
            with pytest.raises(H5ConvertError, match="has not finished"):
                ShardDataset(out, cache=tmp_path / "cache")
        written.append(convert(raw, out, **OPTIONS).shards_written)  # the dead writer's lease has ended
        assert objects(out) == after
    assert written == sorted(written, reverse=True)
    assert written[0] > 0 == written[-1]


def test_other_options_after_a_kill_leave_nothing_of_the_first_attempt(raw, bucket, objects):
    assert killing.killed_at(12, lambda: convert(raw, bucket, **OPTIONS), bucket_changes())
    assert len(objects(bucket)) > 2
    (raw / "0.h5").unlink()
    convert(raw, bucket, **OPTIONS | {"fields": ["y=x", "x"], "shard_size": 16_000})
    assert objects(bucket) == local(raw, fields=["y=x", "x"], shard_size=16_000)


def test_of_two_writers_one_is_told(raw, bucket, objects):
    start, other_is_done, outcomes = threading.Barrier(2), threading.Event(), {}

    class Lingering(Listener):
        def planned(self, report):
            assert other_is_done.wait(60)

    def writer(name):
        start.wait()
        try:
            outcomes[name] = convert(raw, bucket, fields=f"{name}=x", listener=Lingering(), **OPTIONS)
        except H5ConvertError as error:
            outcomes["error"] = str(error)
        other_is_done.set()

    writers = [threading.Thread(target=writer, args=[name]) for name in "ab"]
    for each in writers:
        each.start()
    for each in writers:
        each.join()
    assert "another conversion is running" in outcomes.pop("error")
    (winner,) = outcomes
    assert objects(bucket) == local(raw, fields=f"{winner}=x")


def test_a_writer_that_has_lost_its_lease_commits_nothing(raw, bucket, s3, objects):
    class Overtaken(Listener):
        def planned(self, report):
            s3.put(f"{bucket}/.h5convert/lock", json.dumps({"token": "another"}).encode())

    convert(raw, bucket, **OPTIONS)
    before = objects(bucket)
    source(raw / "1.h5", 9)
    with pytest.raises(H5ConvertError) as failure:
        convert(raw, bucket, listener=Overtaken(), **OPTIONS)
    assert failure.value.exit_code == 3
    assert objects(bucket) == before


def test_make_cannot_have_a_bucket_as_its_target(raw, bucket, tmp_path):
    with pytest.raises(H5ConvertError, match="only local files"):
        convert(raw, bucket, depfile=tmp_path / "out.d")


def test_no_secret_is_recorded(raw, bucket, s3, tmp_path):
    s3.upload(raw, f"{bucket}/raw")
    signed, secret = s3.signed(f"{bucket}/raw/0.h5"), os.environ["AWS_SECRET_ACCESS_KEY"]
    convert(signed, tmp_path / "out", **OPTIONS)
    convert(f"{bucket}/raw", f"{bucket}/out", storage_options={"secret_access_key": secret}, **OPTIONS)
    assert secret not in str(storage.registered())
    stored = [*s3.objects(f"{bucket}/out").values(), *(path.read_bytes() for path in tmp_path.glob("out/**/*.json"))]
    for word in (secret, "Signature", "Credential"):
        assert not any(word.encode() in data for data in stored)
