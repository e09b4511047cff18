"""Sources with a field of every kind, and the samples that they hold, kept aside as they were written."""

import h5py
import numpy as np

FIELDS = ["image", "label", "points", "spikes", "caption", "tags", "raw=caption:bytes", "task=@task"]
SELECTION = {"root": "episode_*", "fields": FIELDS, "keep": "/classes", "ragged": True}


def write_episodes(folder, seed, files=2, first=0):
    """Returns the samples, each with its `_file`, `_segment` and `_row`."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    samples = []
    for number in range(first, first + files):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file["classes"] = [b"cat", b"dog"]
            for episode in range(2):
                place = {"_file": f"{number}.h5", "_segment": 2 * number + episode}
                rows = _write_episode(file.create_group(f"episode_{episode}"), rng)
                samples += [row | place | {"_row": at} for at, row in enumerate(rows)]
    return samples


def _write_episode(group, rng):
    length, points, task = int(rng.integers(1, 30)), int(rng.integers(0, 4)), rng.integers(100)
    rows = [
        {
            "image": rng.integers(0, 999, (3, 4)).astype("u2"),
            "label": np.int8(rng.integers(2)),
            "points": rng.random((points, 2), "f4"),
            "spikes": rng.integers(-9, 9, rng.integers(4)).astype("i4"),
            "caption": (caption := "é" * int(rng.integers(5))),
            "tags": ["a" * int(rng.integers(3)), "ü"],
            "raw": caption.encode(),
            "task": task,
        }
        for _ in range(length)
    ]
    group.attrs["task"] = task
    images = [row["image"] for row in rows]
    group.create_dataset("image", data=images, chunks=(min(length, 7), 2, 4), compression="gzip").attrs["unit"] = "K"
    group.create_dataset("label", data=[row["label"] for row in rows], dtype=h5py.enum_dtype({"A": 0, "B": 1}, "i1"))
    for name in ("points", "caption", "tags"):
        group[name] = [row[name] for row in rows]
    spikes = group.create_dataset("spikes", (length,), h5py.vlen_dtype("i4"))
    for at, row in enumerate(rows):
        spikes[at] = row["spikes"]
    return rows


def fields_of(sample):
    return {name: value for name, value in sample.items() if not name.startswith("_")}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        if isinstance(value, str | bytes | list):
            assert found[name] == value, name
        else:
            np.testing.assert_array_equal(found[name], value, strict=True, err_msg=name)


def reshape(sample):
    """Adds, drops, renames and reshapes fields, and returns a value of every kind."""
    return {
        "small": sample["image"][::2, 1:].astype("f4").T / 2,
        "label": sample["label"],
        "doubled": np.repeat(sample["spikes"], 2),
        "points": sample["points"] + np.float32(sample["task"]),
        "where": f"{sample['_file']} {sample['_segment']} {sample['_row']} {sample['caption']}",
        "packed": sample["raw"] + b"\0",
        "words": [*sample["tags"], *["x"] * len(sample["spikes"])],
        "count": np.int64(len(sample["spikes"])),
    }
