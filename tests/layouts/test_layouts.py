"""The layouts that people train on, from the command line to the batches of a DataLoader with workers."""

import os
import shlex
import sys
import zlib
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from support import invoke, write
from torch.utils.data import DataLoader, random_split

from h5convert import ShardDataset, ShardSampler, Windows, pad_collate

equal = np.testing.assert_array_equal
UNCOMPRESSED = {"": "", ".zarr": " --codec none"}  # so that the bytes read tell the rows read


@pytest.fixture
def run(out, monkeypatch):
    """Runs `h5convert convert ...` as typed, in the test's folder, and opens the output."""
    monkeypatch.chdir(out.parent)

    def run(line, **options):
        invoke(*shlex.split(line), "-o", out.name)
        return ShardDataset(out, **options)

    return run


@pytest.fixture
def bytes_read(out, monkeypatch, limits):
    """The bytes that this process reads from the shards of each field. No file is mapped."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    limits(maps=0, gap_bytes=0)
    counts, preadv = Counter(), os.preadv

    def counting(descriptor, buffers, offset):
        path, size = Path(os.readlink(f"/proc/self/fd/{descriptor}")), preadv(descriptor, buffers, offset)
        if path.is_relative_to(out) and path.relative_to(out).parts[0] != "_segments":
            counts[path.relative_to(out).as_posix().partition("/c/")[0].partition("/0000")[0]] += size
        return size

    monkeypatch.setattr(os, "preadv", counting)
    return counts


def noise(*shape, dtype="f4", seed=0):
    return (np.random.default_rng(seed).random(shape) * 200).astype(dtype)


def joined(parts):
    if isinstance(parts[0], dict):
        return {name: joined([part[name] for part in parts]) for name in parts[0]}
    return torch.cat(parts).numpy() if torch.is_tensor(parts[0]) else [value for part in parts for value in part]


def epoch(dataset, **options):
    """All batches of two workers, end to end."""
    return joined(list(DataLoader(dataset, batch_size=4, num_workers=2, timeout=100, **options)))


def test_the_label_depends_on_the_file(run):
    images = noise(12, 8, 8, 3, dtype="u1")
    for name, part in zip(["cat/2.h5", "cat/10.h5", "dog/1.h5"], np.split(images, [3, 8]), strict=True):
        write(f"raw/{name}", {"images": part}, compression="gzip")
    ds = run("convert raw/", fields=["images", "_segment", "_index"])
    labels = np.array([segment.file.startswith("dog") for segment in ds.segments])
    got = epoch(ds, shuffle=True)
    assert [segment.file for segment in ds.segments] == ["cat/2.h5", "cat/10.h5", "dog/1.h5"]
    assert sorted(got["_index"]) == list(range(12))
    equal(got["images"], images[got["_index"]])
    equal(labels[got["_segment"]], got["_index"] >= 8)


def test_one_file_at_a_time(run):
    for number in range(5):
        write(f"raw/{number}.h5", {"x": number * 100 + np.arange(10 + number)})
    ds = run("convert raw/")
    x = epoch(ds, sampler=ShardSampler(ds, shuffle="segment"))["x"]
    equal(np.sort(x), ds.column("x"))
    assert np.count_nonzero(np.diff(x // 100)) == 4
    assert (np.diff(x) != 1).sum() > 30


def test_one_large_array(run):
    write("big.h5", {"Data": noise(50, 16, 16)})
    equal(epoch(run("convert big.h5"))["Data"], noise(50, 16, 16))


def test_flat_rows_with_episode_offsets(run):
    states, actions, offsets = noise(50, 3) + 1, noise(50, 2, seed=1), [0, 40, 45, 50]
    write("a.h5", {"states": states, "actions": actions, "episodes": offsets}, {"state_size": 3})
    ds = run("convert a.h5 --segments offsets:episodes -f states -f actions --keep @state_size")
    assert ds.attrs == {"state_size": 3}
    assert [(each.start, each.stop) for each in ds.segments] == [(0, 40), (40, 45), (45, 50)]
    got = epoch(Windows(ds, {"states": range(33), "actions": range(32)}, pad="zero"))
    assert got["states"].shape == (50, 33, 3)
    equal(got["states"][2], states[2:35])
    equal(got["actions"][42], np.pad(actions[42:45], [(0, 29), (0, 0)]))
    equal(got["_mask"]["states"][42], np.arange(33) < 3)


def test_two_of_many_channels(run, out, bytes_read):
    channels = {f"Chn{k}": noise(10, 32, seed=k) for k in range(1, 13)}
    write("radar.h5", {"Image": noise(10, 4, 4), **channels})
    ds = run("convert radar.h5" + UNCOMPRESSED[out.suffix], fields=["Image", "Chn3"])
    got = epoch(ds)
    assert list(got) == ["Image", "Chn3"]
    equal(got["Chn3"], channels["Chn3"])
    ds.take([1, 2])
    assert bytes_read == {"Image": got["Image"][1:3].nbytes, "Chn3": got["Chn3"][1:3].nbytes}


def test_splits_and_a_table_of_pixels(run, out):
    pixels, datasets = noise(7, 3, 128, 128), {}
    for split, rows in {"train": 9, "validation": 3, "test": 2}.items():
        datasets[f"{split}/input_ids"] = noise(rows, 5, dtype="i4", seed=rows)
        datasets[f"{split}/category"] = np.array([f"{split} é{n}" for n in range(rows)], h5py.string_dtype())
        datasets[f"{split}/img_id"] = np.arange(rows) % 7
    write("a.h5", {**datasets, "pixel_values": pixels})
    ds = run("convert a.h5 --root train --root validation --root test --keep /pixel_values", split="all")
    assert ds.splits == {"train": 9, "val": 3, "test": 2}
    assert [segment.path for segment in ds.segments] == ["/train", "/validation", "/test"]
    got = epoch(ShardDataset(out, split="train"))
    equal(got["input_ids"], datasets["train/input_ids"])
    assert got["category"] == list(datasets["train/category"])
    equal(ds.arrays["pixel_values"][torch.from_numpy(got["img_id"])], pixels[np.arange(9) % 7])
    assert sum(path.stat().st_size for path in out.rglob("*") if path.is_file()) < 2 * pixels.nbytes


def test_large_samples_cast_to_float32(run):
    data = np.arange(3 << 20, dtype="f8").reshape(3, 1024, 1024)
    write("a.h5", {"data": data, "target": [2, 0, 1]})
    got = epoch(run("convert a.h5 -f data:float32 -f target"))
    equal(got["data"], data.astype("f4"), strict=True)
    equal(got["target"], [2, 0, 1])


def test_input_and_target_are_crops_of_one_dataset(run, monkeypatch):
    data = noise(6, 3, 5, 260)
    for number, values in enumerate(data):
        write(f"raw/{number}.h5", {"data_id": values}, compression="gzip")
    ds = run("convert raw --sample segment -f 'x=data_id[1:, :4000, 2:258]' -f 'y=data_id[:1, :4000, 2:258]'")
    monkeypatch.setattr(ShardDataset, "_samples", lambda *_: pytest.fail("read sample by sample"))
    train, _ = random_split(ds, [5, 1])
    got = epoch(train)
    equal(got["x"], data[train.indices, 1:, :, 2:258])
    equal(got["y"], data[train.indices, :1, :, 2:258])


def test_robomimic(run):
    datasets = {"mask/train": np.array([b"demo_0", b"demo_10"]), "mask/valid": np.array([b"demo_2"])}
    for demo in range(11):
        steps = demo * 100 + np.arange(3 + demo % 3)
        datasets |= {f"data/demo_{demo}/actions": steps, f"data/demo_{demo}/obs/state": -steps[:, None]}
    write("a.h5", datasets)
    ds = run("convert a.h5 --root 'data/demo_*' --keep '/mask/*'")
    train = ds.select(path=[f"/data/{name}" for name in ds.arrays["mask/train"]])
    got = epoch(Windows(train, {"obs/state": [-1, 0], "actions": [0, 1]}))
    equal(got["actions"], [[1, 2], [1001, 1002], [1002, 1003]])
    equal(got["obs/state"][..., 0], [[0, -1], [-1000, -1001], [-1001, -1002]])
    one, other = (set(part.column("actions") // 100) for part in ds.split([8, 3], by="segment"))
    assert (len(one), len(other), one | other) == (8, 3, set(range(11)))


def test_aloha_reads_one_frame_for_a_hundred_actions(run, out, bytes_read):
    cameras = [f"observations/images/{name}" for name in ("cam_high", "cam_low", "cam_left_wrist", "cam_right_wrist")]
    frames, actions = noise(2, 102, 4, 4, 3, dtype="u1"), noise(2, 102, 14)
    for n in range(2):
        write(f"episodes/episode_{n}.hdf5", {"action": actions[n], **dict.fromkeys(cameras, frames[n])})
    windows = Windows(run("convert episodes/" + UNCOMPRESSED[out.suffix]), {cameras[0]: [0], "action": range(100)})
    got = epoch(windows)
    equal(got[cameras[0]], frames[:, :3].reshape(6, 1, 4, 4, 3))
    equal(got["action"][4], actions[1, 1:101])
    bytes_read.clear()
    windows[4]
    assert bytes_read == {cameras[0]: frames[0, 0].nbytes, "action": actions[0, :100].nbytes}


def test_d4rl(run):
    steps = np.arange(12)
    write("a.h5", {"observations": steps, "terminals": steps == 3, "timeouts": (steps == 8) * 1.0})
    got = epoch(Windows(run("convert a.h5 --segments ends:terminals,timeouts"), 3))
    equal(got["observations"], np.add.outer([0, 1, 4, 5, 6, 9], range(3)))


def test_fastmri(run):
    slices = [(noise(2, 4, 6) * 1j).astype("c8"), (noise(1, 5, 3) + 1j).astype("c8")]
    for number, kspace in enumerate(slices):
        write(f"raw/{number}.h5", {"kspace": kspace, "mask": np.arange(kspace.shape[-1]) % 2 == number})
    got = epoch(run("convert raw --ragged -f kspace -f 'mask=mask[None]'"), collate_fn=pad_collate)
    equal(got["_shape"]["kspace"], [[4, 6], [4, 6], [5, 3]])
    equal(got["kspace"][:2], np.pad(slices[0], [(0, 0), (0, 1), (0, 0)]), strict=True)
    equal(got["kspace"][2:], np.pad(slices[1], [(0, 0), (0, 0), (0, 3)]))
    equal(got["mask"], [[1, 0, 1, 0, 1, 0], [1, 0, 1, 0, 1, 0], [0, 1, 0, 0, 0, 0]])


def test_labels_in_another_file(run):
    images, labels = noise(9, 6, 6, 3, dtype="u1"), noise(9, 1, 1, 1, dtype="u1")
    write("x.h5", {"x": images})
    write("y.h5", {"y": labels})
    got = epoch(run("convert x.h5 -f x -f 'y=y.h5::y[:,0,0,0]:int64'"))
    equal(got["x"], images)
    equal(got["y"], labels.ravel().astype("i8"), strict=True)


def test_a_dataset_per_sample_with_labels_in_attributes(run):
    traces = noise(11, 20, 3)
    with h5py.File("a.h5", "w") as file:
        for number, trace in enumerate(traces):
            file.create_dataset(f"data/ST{number}_EV", data=trace).attrs["trace_start_time"] = f"12:{number:02}"
    got = epoch(run("convert a.h5 --root 'data/*' --sample segment -f x=. -f t=@trace_start_time"))
    equal(got["x"], traces)
    assert got["t"] == [f"12:{number:02}" for number in range(11)]


def decode(sample):
    return {"image": np.frombuffer(zlib.decompress(sample["jpeg"]), "u1").reshape(4, 4), "spikes": sample["spikes"]}


def test_variable_length_rows(run):
    images = noise(6, 4, 4, dtype="u1") // np.arange(1, 240, 40, dtype="u1")[:, None, None]
    encoded = [zlib.compress(image.tobytes()) for image in images]
    with h5py.File("jpeg.h5", "w") as file:
        jpeg = file.create_dataset("jpeg", (6,), h5py.vlen_dtype("u1"))
        spikes = file.create_dataset("spikes", (6,), h5py.vlen_dtype("f8"))
        for row in range(6):
            jpeg[row], spikes[row] = np.frombuffer(encoded[row], "u1"), np.arange(row) / 2
    ds = run("convert jpeg.h5")
    assert [each.numpy().tobytes() for each in epoch(ds)["jpeg"]] == encoded
    ds.transform = decode
    got = epoch(ds)
    equal(got["image"], images)
    assert [each.tolist() for each in got["spikes"]] == [list(np.arange(row) / 2) for row in range(6)]


def test_loom(run):
    write("a.loom", {"matrix": noise(30, 11), "row_attrs/gene": np.arange(30)}, chunks=True, compression="gzip")
    equal(epoch(run("convert a.loom --axis 1 -f matrix"))["matrix"], noise(30, 11).T)


def test_a_table(run):
    table = np.array([(n, (n / 2, -n), b"n%d" % n) for n in range(7)], [("index", "i8"), ("b", "f8", 2), ("s", "S3")])
    write("a.h5", {"df/table": table, "df/_i_table/index/sorted": np.arange(99)})
    with h5py.File("a.h5", "a") as file:
        file["df"].attrs["info"] = np.bytes_(b"(dp0\n.")
    ds = run("convert a.h5 --root df -f table --keep '@*'")
    got = epoch(ds)
    assert list(got) == ["table/index", "table/b", "table/s"]
    equal(got["table/b"], table["b"])
    assert got["table/s"] == [f"n{n}" for n in range(7)]
    assert ds.segments[0].attrs == {"info": "(dp0\n."}
