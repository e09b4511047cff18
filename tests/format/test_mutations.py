"""Damage to the numbers that locate values gives those values or an error: never a hang, a crash or all the memory."""

import json
import resource
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
import scipy.sparse

from h5convert import H5ConvertError, ShardDataset, ShardLoader, Windows, convert, pad_collate

pytestmark = pytest.mark.slow

ROWS = 6
MUTATIONS = 28  # of each part
SPARE_MEMORY = 200 << 20


def write_source(path, rng):
    with h5py.File(path, "w") as file:
        for number in range(3):
            group = file.create_group(f"episode{number}")
            group["dense"] = rng.random((ROWS, 2))
            group["text"] = ["x" * length for length in rng.integers(9, size=ROWS)]
            group["images"] = rng.random((ROWS, 2 * number, 3 + number))
            group["words"] = [["y" * row] * (number + 1) for row in range(ROWS)]
            group["side"] = rng.random(number + 2)
            tokens = group.create_dataset("tokens", (ROWS,), h5py.vlen_dtype("i4"))
            for row in range(ROWS):
                tokens[row] = rng.integers(99, size=rng.integers(9))
            matrix = scipy.sparse.random_array((ROWS, 50), density=0.2, format="csr", rng=rng)
            sparse = group.create_group("counts")
            sparse.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
            sparse.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": matrix.shape})


def read_everything(out):
    ds = ShardDataset(out)
    rows = np.arange(len(ds))
    ragged = ShardDataset(out, ["tokens", "images"])
    padded = ShardLoader(ragged, len(rows), shuffle=False, threads=0, collate_fn=pad_collate, output="numpy")
    return [
        ds.take(rows[::-1]),
        ShardDataset(out, ["_segment", "_row"]).take(rows),
        list(padded),
        ds.lengths("images"),
        [(segment.path, segment.arrays["side"][:]) for segment in ds.segments],
        len(ds.select(path="*1")),
        Windows(ds, {"dense": 2}).take([0, -1]),
    ]


def mutate(content, rng):
    """A flipped bit among the values, or a whole number that is extreme."""
    values = bytearray(content)
    header = content.index(b"\n") + 1
    place = rng.integers(header, len(content))
    if rng.random() < 0.8:
        values[place] ^= 1 << rng.integers(8)
    else:
        place -= (place - header) % 8
        extreme = int(rng.choice([-1, 0, 2**31, 2**62, 2**63 - 1, -(2**63)])).to_bytes(8, "little", signed=True)
        values[place : place + 8] = extreme[: len(content) - place]
    return bytes(values)


def survey(out, checksums):
    """For each part, how many mutations ended in which way. It runs in a process of its own, under limits."""
    from h5convert.limits import LIMITS

    if not checksums:  # as in a column that is too large to verify whole
        LIMITS.verified_bytes = 0
    expected = read_everything(out)
    with open("/proc/self/status") as status:
        used = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmData"))
    resource.setrlimit(resource.RLIMIT_DATA, (used + SPARE_MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    rng = np.random.default_rng(checksums)
    outcomes = {}
    for part in ("offsets", "index", "indices", "_segments"):
        paths = [path for path in sorted(out.rglob("*.npy")) if part in path.parts and np.load(path).size]
        counts = outcomes[part] = {"right": 0, "wrong": 0, "named": 0}
        for _ in range(MUTATIONS):
            path = paths[rng.integers(len(paths))]
            content = path.read_bytes()
            path.write_bytes(mutate(content, rng))
            try:
                np.testing.assert_equal(read_everything(out), expected)
                counts["right"] += 1
            except AssertionError:
                counts["wrong"] += 1
            except H5ConvertError as error:
                assert str(path) in str(error), (path, error)
                counts["named"] += 1
            path.write_bytes(content)
    return outcomes


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mutations")
    write_source(folder / "a.h5", np.random.default_rng(0))
    fields = ["dense", "text", "images", "words", "tokens", "counts"]
    options = {"root": "episode*", "fields": fields, "keep": "side", "ragged": True, "shard_size": 600, "jobs": 1}
    convert(folder / "a.h5", folder / "out", **options)
    return folder / "out"


@pytest.mark.skipif(sys.platform != "linux", reason="limits memory as Linux does")
@pytest.mark.parametrize("checksums", [True, False])
def test_damaged_offsets_indexes_and_tables_give_values_or_name_the_shard(output, tmp_path, checksums):
    out = shutil.copytree(output, tmp_path / "out")
    command = [sys.executable, __file__, out, str(int(checksums))]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert all(counts["named"] >= MUTATIONS // 4 for counts in outcomes.values()), outcomes
    assert outcomes["_segments"]["wrong"] == 0
    if checksums:
        assert outcomes["offsets"]["wrong"] == outcomes["index"]["wrong"] == 0


if __name__ == "__main__":
    from pathlib import Path

    print(json.dumps(survey(Path(sys.argv[1]), int(sys.argv[2]))))
