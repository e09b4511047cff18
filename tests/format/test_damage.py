"""The reader distrusts its output, and copes with a machine that is short of descriptors or shared memory."""

import json
import os
import pickle
import re
import resource
import subprocess
import sys

import numpy as np
import pytest
from support import cli, invoke, write
from torch.utils.data import DataLoader

from h5convert import H5ConvertError, ShardDataset, convert

X = np.arange(4000).reshape(40, 100)


def build(out, values=X):
    convert([write(out.parent / "a.h5", {"x": values})], out, shard_size=8000, chunk_size=800)


@pytest.fixture
def shard(out):
    """The file that holds rows 20 to 29 of a fresh output."""
    build(out)
    return out / ("x/c/2/0" if out.suffix else "x/00000002.npy")


def outcomes(batches):
    """Each batch's values, or its error. A DataLoader that is left at an error takes seconds to shut down."""
    while True:
        try:
            yield next(batches)["x"]
        except StopIteration:
            return
        except H5ConvertError as error:
            yield str(error)


DAMAGE = {"missing": os.unlink, "truncated": lambda path: os.truncate(path, 200)}


@pytest.mark.parametrize("state", DAMAGE)
def test_a_damaged_shard_is_named(out, shard, state):
    opened = ShardDataset(out)
    DAMAGE[state](shard)
    message = f"{re.escape(str(shard))}.*{state}"
    _, _, error, _ = outcomes(
        iter(DataLoader(opened, batch_size=10, num_workers=1, timeout=100, multiprocessing_context="fork"))
    )
    assert re.search(message, error)
    for read in (lambda: ShardDataset(out), lambda: opened[25], lambda: opened.column("x")):
        with pytest.raises(H5ConvertError, match=message):
            read()
    verdict = invoke("verify", out, code=1)
    assert str(shard.relative_to(out)) in verdict.stderr


def test_a_shard_that_is_truncated_while_open_is_an_error_and_not_a_crash(out, shard):
    script = f"""
import os, time
from h5convert import H5ConvertError, ShardDataset
ds = ShardDataset({str(out)!r})
ds.take([20])
os.truncate({str(shard)!r}, 200)
time.sleep(0.05)
try:
    ds.take([29])
except H5ConvertError as error:
    print(error)
"""
    assert re.search(f"{shard.name}.*truncated", subprocess.check_output([sys.executable, "-c", script], text=True))


def test_a_shard_of_zeros_is_not_data(out, shard):
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(H5ConvertError, match="damaged"):
        ShardDataset(out).take([25])


def edited(change):
    def edit(text):
        content = json.loads(text)
        change(content)
        return json.dumps(content)

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:100], "damaged"),
        (lambda text: "[]", "damaged"),
        (edited(lambda content: content.pop("fields")), "damaged"),
        (edited(lambda content: content.update(samples=41)), "damaged"),
        (edited(lambda content: content["fields"]["x"]["encoding"].update(dtype="|O")), "damaged"),
        (edited(lambda content: content.update(format_version=999)), "newer.*Upgrade"),
        (edited(lambda content: content["fields"]["x"].update(folder="../x")), "outside"),
        (edited(lambda content: content["fields"]["x"].update(folder="/x")), "outside"),
    ],
)
def test_a_manifest_is_checked(tmp_path, edit, message):
    build(tmp_path / "out")
    manifest = tmp_path / "out/manifest.json"
    manifest.write_text(edit(manifest.read_text()))
    with pytest.raises(H5ConvertError, match=f"manifest.json.*{message}"):
        ShardDataset(tmp_path / "out")


def test_a_folder_without_a_manifest_is_explained(out, shard):
    (out / "manifest.json").unlink()
    for path, message in {out: "not finished", out.parent: "no manifest.json", out / "nope": "no such folder"}.items():
        with pytest.raises(H5ConvertError, match=message):
            ShardDataset(path)


def test_an_update_never_mixes_old_and_new(out, shard):
    ds = ShardDataset(out)
    sent = pickle.dumps(ds)
    ds.take([0])
    build(out, -X)
    np.testing.assert_array_equal(ds.take([1])["x"], X[[1]])
    for read in (lambda: ds[25], lambda: ds.column("x"), lambda: pickle.loads(sent)[0]):
        with pytest.raises(H5ConvertError, match="updated"):
            read()
    np.testing.assert_array_equal(ShardDataset(out).column("x"), -X)


def test_an_update_under_a_worker_reaches_the_loop_as_an_error(out, shard):
    batches = iter(
        DataLoader(ShardDataset(out), batch_size=2, num_workers=1, timeout=100, multiprocessing_context="fork")
    )
    next(batches)
    build(out, -X)
    rest = list(outcomes(batches))
    np.testing.assert_array_equal(np.concatenate(rest[:4]), X[2:10])
    assert all("updated" in error for error in rest[4:])


def test_a_rebuild_of_the_same_data_disturbs_no_reader(out, shard):
    ds = ShardDataset(out)
    convert([out.parent / "a.h5"], out, shard_size=8000, chunk_size=800, force=True)
    np.testing.assert_array_equal(ds.column("x"), X)


def few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))


@pytest.mark.slow
def test_300_sources_and_shards_with_64_descriptors(tmp_path):
    for number in range(300):
        write(tmp_path / f"raw/{number}.h5", {"x": np.full((1, 8), number)})
    for name in ("out", "out.zarr"):
        cli("convert", "raw", "-o", name, "--root", "/", "--shard-size", "64", cwd=tmp_path, preexec_fn=few_descriptors)
    script = """
from torch.utils.data import DataLoader
from h5convert import ShardDataset, ShardLoader
for name in ("out", "out.zarr"):
    ds = ShardDataset(name)
    assert len(ds.column("x")) == 300
    stock = DataLoader(ds, batch_size=100, shuffle=True, num_workers=2, timeout=100, multiprocessing_context="fork")
    for loader in (stock, ShardLoader(ds, 100)):
        assert sorted(row for batch in loader for row in batch["x"][:, 0].tolist()) == list(range(300))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, preexec_fn=few_descriptors, check=True, timeout=200)


@pytest.mark.slow
def test_too_little_shared_memory_is_an_error_and_not_a_hang(tmp_path):
    source = write(tmp_path / "a.h5", {"x": np.zeros((4, 1 << 20), "u1")})
    for name in ("out", "out.zarr"):
        convert([source], tmp_path / name)
    script = """
import pytest
from torch.utils.data import DataLoader
from h5convert import ShardDataset, ShardLoader, pad_collate
for name, transform, collate in [("out", None, None), ("out.zarr", None, pad_collate), ("out", dict, None)]:
    ds = ShardDataset(name, transform=transform)
    batches = iter(DataLoader(ds, 4, num_workers=1, collate_fn=collate, timeout=60, multiprocessing_context="fork"))
    with pytest.raises(RuntimeError, match="No space left|File too large"):
        next(batches)
    assert list(batches) == []
    assert len(list(ShardLoader(ds, 4))) == 1
"""
    mount = "mount -t tmpfs -o size=1m tmpfs /dev/shm"
    if subprocess.run(f"unshare -m {mount}", shell=True, capture_output=True).returncode == 0:
        confined = ["unshare", "-m", "sh", "-c", f'{mount} && exec "$@"', "sh"]
    else:
        confined = ["sh", "-c", 'ulimit -f 1024 && exec "$@"', "sh"]
    subprocess.run([*confined, sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=250)
