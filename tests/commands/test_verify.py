"""verify: the checksums, and every value against its source."""

import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
import scipy.sparse
from support import cli, cli_json, invoke, published, write

from h5convert import convert
from h5convert.commands.verify import verify_output as verify
from h5convert.events import Silent
from h5convert.execute import pools
from h5convert.execute.pools import LocalWorkers
from h5convert.execute.workers import Workers
from h5convert.format import manifest as manifests


def problems(out, source=False, jobs=1):
    with LocalWorkers(jobs) as pool:
        verdict = verify(str(out), source, pool, 1 << 30, Silent())
    assert verdict.ok == (not verdict.problems)
    return verdict.problems


def build(raw, out, **options):
    return convert(raw, out, shard_size=640, jobs=1, listener=Silent(), **options)


@pytest.fixture
def raw(tmp_path):
    for number in range(2):
        x = np.arange(160.0).reshape(20, 8) * number
        x[0, 1] = np.nan
        datasets = {"x": x, "word": [f"é{row}" for row in range(20)], "grid": np.arange(3), "own": [number] * 2}
        with h5py.File(write(tmp_path / "raw" / f"{number}.h5", datasets, {"label": number}, chunks=True), "r+") as f:
            rows = np.array([np.arange(row) for row in range(20)], object)
            f.create_dataset("spikes", data=rows, dtype=h5py.vlen_dtype("i8"))
    return tmp_path / "raw"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sample": "segment"},
        {"fields": ["next=x[1:, ::2]:float16", "word[:-1]:bytes", "label=@label"], "stats": "next"},
        {"fields": ["x"], "axis": 1},
    ],
    ids=["rows", "segments", "crops and casts", "columns"],
)
def test_a_whole_output_passes_and_stays_as_it_is(raw, out, options):
    build(raw, out, **options)
    before = published(out)
    assert problems(out) == problems(out, source=True) == problems(out, source=True, jobs=2) == []
    assert published(out) == before


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "missing": os.unlink,
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "too long": lambda path: os.truncate(path, path.stat().st_size + 1),
    "damaged": flip,
}


@pytest.mark.parametrize("state", DAMAGE)
def test_every_damaged_file_is_named(raw, out, state):
    build(raw, out)
    files = [out / name for name in published(out) if name != "manifest.json"]
    for path in files:
        DAMAGE[state](path)
    found = [problem.split(": ")[:2] for problem in problems(out)]
    assert sorted(found) == sorted([str(path), f"it is {state}"] for path in files)


@pytest.mark.parametrize("damage", [os.unlink, flip, lambda path: os.truncate(path, 50)])
def test_a_damaged_manifest(raw, out, damage):
    build(raw, out)
    damage(out / "manifest.json")
    [problem] = problems(out)
    assert "manifest.json" in problem


@pytest.mark.parametrize(
    ("path", "index", "value", "row"),
    [
        ("x", (13, 7), 0.5, "x: row 33"),
        ("x", (0, 0), -0.0, "x: row 20"),
        ("x", (0, 1), 1, "x: row 20"),
        ("word", 19, "e19", "word: row 39"),
        ("spikes", 3, [0, 1, 3], "spikes: row 23"),
        ("spikes", 3, [0, 1], "spikes: row 23"),
        ("own", 1, 9, "own"),
    ],
)
def test_one_value_that_differs_from_its_source(raw, out, path, index, value, row):
    build(raw, out)
    with h5py.File(raw / "1.h5", "r+") as file:
        file[path][index] = value
    assert problems(out) == []
    [problem] = problems(out, source=True)
    assert row in problem
    assert str(raw / "1.h5") in problem


def test_a_shared_side_array_that_differs_in_one_source(raw, out):
    build(raw, out)
    with h5py.File(raw / "1.h5", "r+") as file:
        file["grid"][0] = 9
    assert "grid" in problems(out, source=True)[0]


@pytest.mark.parametrize("owner", ["/", "x"])
def test_an_attribute_that_differs_from_its_source(tmp_path, out, owner):
    source = write(tmp_path / "a.h5", {"x": np.arange(3)})
    for scale in (1, 2):
        with h5py.File(source, "r+") as file:
            file[owner].attrs["scale"] = scale
        if scale == 1:
            build(source, out)
    assert problems(out, source=True)


def test_a_source_of_another_length(tmp_path, out):
    build(write(tmp_path / "a.h5", {"x": np.arange(30)}), out)
    write(tmp_path / "a.h5", {"x": np.arange(31)})
    [problem] = problems(out, source=True)
    assert problem.startswith("x: the output has 30 rows")
    assert "the sources 31 rows" in problem


def test_checksums_need_no_sources(raw, out):
    build(raw, out)
    (raw / "1.h5").unlink()
    assert problems(out) == []
    assert "1.h5" in problems(out, source=True)[0]
    shutil.rmtree(out / ".h5convert")
    assert problems(out) == []
    assert "record of its sources is lost" in problems(out, source=True)[0]


def test_sources_are_found_after_a_move(raw, out, tmp_path):
    build(raw, out)
    (moved := tmp_path / "moved").mkdir()
    out = out.rename(moved / out.name)
    assert problems(out, source=True) == []
    raw.rename(moved / "raw")
    assert problems(out, source=True) == []


def test_skipped_sources_stay_out(raw, out):
    (raw / "0a.h5").write_text("no HDF5")
    build(raw, out, skip_bad=True)
    assert problems(out, source=True) == []


def test_a_field_from_another_file(tmp_path, out):
    labels = write(tmp_path / "y.h5", {"y": np.arange(5)})
    build(write(tmp_path / "x.h5", {"x": np.ones(5)}), out, fields=["x", "y=y.h5::y"])
    assert problems(out, source=True) == []
    write(labels, {"y": np.arange(5) % 4})
    assert problems(out, source=True)[0].startswith(f"y: row 4 differs from {labels}")


def test_a_virtual_source_that_is_gone_does_not_pass_for_zeros(tmp_path, out):
    part = write(tmp_path / "part.h5", {"x": np.zeros(5)})
    layout = h5py.VirtualLayout((5,), "f8")
    layout[:] = h5py.VirtualSource("part.h5", "x", (5,))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    build(tmp_path / "a.h5", out)
    part.unlink()
    assert "part.h5" in problems(out, source=True)[0]


def test_the_command(raw, tmp_path):
    build(raw, out := tmp_path / "out")
    assert "every value equals its source" in cli("verify", out, "--source").stdout
    flip(shard := out / "x/00000001.npy")
    done = invoke("verify", out, code=1)
    assert (done.stdout, str(shard) in done.stderr) == ("", True)
    verdict = cli_json("verify", out, code=1)
    assert (verdict["ok"], len(verdict["problems"])) == (False, 1)
    assert "no output here" in invoke("verify", tmp_path / "absent", code=2).stderr


def write_mixed(path, rows, rng):
    """A file with every kind of field."""
    dense = rng.integers(1, 100, (rows, 3, 2))
    matrix = scipy.sparse.csr_matrix(rng.integers(1, 9, (rows, 7)) * (np.arange(7) % 2))
    datasets = {
        "dense": dense,
        "ragged": rng.random((rows, rng.integers(1, 4), 2)),
        "words": rng.integers(0, 10**5, (rows, 2)).astype("S5").astype(object),
        **{f"X/{part}": getattr(matrix, part) for part in ("data", "indices", "indptr")},
    }
    with h5py.File(write(path, datasets), "r+") as file:
        file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
        sequences = file.create_dataset("sequence", (rows,), h5py.vlen_dtype("i2"))
        for row in range(rows):
            sequences[row] = rng.integers(1, 100, rng.integers(2, 9))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_a_changed_row_of_any_kind_is_found(tmp_path, out, tuning, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(5, 25, 3)
    for number, rows in enumerate(lengths):
        write_mixed(tmp_path / f"raw/{number}.h5", rows, rng)
    fields = ["dense", "ragged", "words", "sequence", "X"]
    options = {"shard_size": int(rng.integers(200, 900)), "chunk_size": 64, "stats": ["dense:1", "ragged:1", "X"]}
    convert(tmp_path / "raw", out, fields=fields, ragged=True, jobs=1, listener=Silent(), **options)
    assert problems(out, source=True, jobs=1 + seed) == []

    expected = []
    for name in fields:
        number = rng.integers(3)
        row = rng.integers(lengths[number])
        with h5py.File(tmp_path / f"raw/{number}.h5", "r+") as file:
            if name == "X":
                file["X/indices" if seed else "X/data"][file["X/indptr"][row]] = 0
            elif name == "words":
                file[name][row, 1] += b"0" * 300
            elif name == "sequence":
                file[name][row] = np.append(file[name][row], 0).astype("i2")
            else:
                file[name][row, -1, -1] = -1
        expected.append(f"{name}: row {lengths[:number].sum() + row} differs from {tmp_path}/raw/{number}.h5")
    found = sorted(problems(out, source=True))
    assert [problem[: len(start)] for problem, start in zip(found, sorted(expected), strict=True)] == sorted(expected)


class Distant(ThreadPoolExecutor):
    """Gets its calls by pickle, as a process does, and weighs them."""

    bytes_sent = 0

    def submit(self, call):
        pickled = pickle.dumps(call)
        self.bytes_sent += len(pickled)
        return super().submit(pickle.loads(pickled))


def test_workers_neither_get_nor_load_the_list_of_all_shards(tmp_path, monkeypatch):
    load = Mock(wraps=manifests.load)
    monkeypatch.setattr(manifests, "load", load)
    sent = {}
    for shards in (20, 80):
        build(write(tmp_path / "a.h5", {"x": np.ones((shards, 80))}), tmp_path / "out")
        load.reset_mock()
        with Distant(2) as executor:
            assert verify(str(tmp_path / "out"), True, Workers(executor, 2), 1 << 30, Silent()).ok
        assert 1 <= load.call_count <= 2
        sent[shards] = executor.bytes_sent
    assert sent[80] < 4.2 * sent[20]


def store_stats(out, name, **changes):
    """A manifest that is whole, and has other statistics."""
    manifest = manifests.load(str(out))
    stats = manifest.stats | {name: manifest.stats[name] | changes}
    (out / "manifest.json").write_text(replace(manifest, stats=stats).dumps())


@pytest.mark.parametrize("key", ["min", "max", "mean", "std"])
def test_wrong_statistics_are_found(raw, tmp_path, key):
    build(raw, out := tmp_path / "out", stats=["x:-1", "spikes"])
    true = manifests.load(str(out)).stats["x"][key]
    store_stats(out, "x", **{key: [*true[:5], true[5] + 1e-5, *true[6:]]})
    [problem] = problems(out)
    assert problem.startswith(f"x: its statistics are wrong: its {key}[5] is stored as")


def test_statistics_that_were_rounded_otherwise_pass(raw, out):
    build(raw, out, stats="spikes")
    store_stats(out, "spikes", mean=np.nextafter(manifests.load(str(out)).stats["spikes"]["mean"], 0))
    assert problems(out) == []


def test_info_leaves_out_statistics_that_counted_values_twice(raw, out):
    build(raw, out, stats=["x", "spikes"])
    store_stats(out, "x", count=11_735_040, mean=66.66)
    done = invoke("info", out)
    assert ("66.66" in done.stdout, "statistics of spikes" in done.stdout) == (False, True)
    assert list(cli_json("info", out)["stats"]) == ["spikes"]


def test_a_copied_project_is_compared_with_its_own_sources_and_says_so(tmp_path):
    build(write(tmp_path / "first/raw/a.h5", {"x": np.arange(9)}).parent, tmp_path / "first/out")
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    done = invoke("verify", tmp_path / "copy/out", "--source", "-j1")
    assert done.stdout.endswith(f"every value equals its source in {tmp_path}/copy/raw\n")
    write(tmp_path / "copy/raw/a.h5", {"x": np.arange(9) % 8})
    verdict = cli_json("verify", tmp_path / "copy/out", "--source", "-j1", code=1)
    assert (verdict["ok"], verdict["source_folder"]) == (False, str(tmp_path / "copy/raw"))


@pytest.mark.parametrize(
    ("options", "fewest", "most"),
    [("-j 64", 64, 64), ("-j 64 --memory 8G", 64, 64), ("--memory 8G", 64, 64), ("-j 64 --memory 128M", 1, 8)],
)
@pytest.mark.parametrize("command", ["verify", "inspect"])
def test_the_jobs_are_those_asked_for_as_far_as_memory_allows(
    raw, tmp_path, monkeypatch, command, options, fewest, most
):
    build(raw, tmp_path / "out")
    planned = []

    def start_one(resources, start=pools.start_workers):
        planned.append(start(resources).jobs)
        return LocalWorkers(1)

    monkeypatch.setattr(pools, "usable_cpus", lambda: 64)
    monkeypatch.setattr(pools, "start_workers", start_one)
    assert "error" not in cli_json(command, raw if command == "inspect" else tmp_path / "out", *options.split())
    assert fewest <= planned[0] <= most


def test_renumbered_categories_are_compared(tmp_path, out):
    def write_kinds(number, categories, codes):
        datasets = {"kind/categories": categories, "kind/codes": np.array(codes, "i1")}
        with h5py.File(write(tmp_path / f"raw/{number}.h5", datasets), "r+") as file:
            file["kind"].attrs["encoding-type"] = "categorical"

    write_kinds(0, ["B", "T"], [0, 1, -1])
    write_kinds(1, ["NK", "B"], [0, 1, 1])
    build(tmp_path / "raw", out, fields="kind")
    assert problems(out, source=True) == []
    write_kinds(1, ["NK", "B"], [0, 1, 0])
    assert problems(out, source=True)[0].startswith("kind: row 5 differs")
    write_kinds(1, ["Treg", "B"], [0, 1, 1])
    assert problems(out, source=True)[0].startswith("kind: its values have other names")


def test_decoded_values_are_compared(tmp_path, out):
    with h5py.File(source := write(tmp_path / "a.h5", {"t": np.array([5, -99, 7], "i2")}), "r+") as file:
        file["t"].attrs.update({"scale_factor": 0.5, "add_offset": 270.0, "_FillValue": np.int16(-99)})
    build(source, out, fields="t", decode=True)
    assert problems(out, source=True) == []
    with h5py.File(source, "r+") as file:
        file["t"][1] = 6
    assert problems(out, source=True)[0].startswith("t: row 1 differs")


def test_an_output_in_a_bucket_is_read_from_the_bucket(raw, tmp_path, s3, bucket, monkeypatch):
    build(raw, out := tmp_path / "out.zarr", stats="x")
    s3.upload(out, bucket)
    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    option = ["--storage-option", f"secret_access_key={secret}"]
    assert cli_json("info", bucket, *option)["samples"] == 40
    assert cli_json("show", bucket, *option)["shown"][3]["fields"]["word"]["summary"] == '"é3"'
    verdict = cli_json("verify", bucket, "--source", "-j2", *option)
    assert (verdict["problems"], verdict["source"], verdict["stats"]) == ([], True, ["x"])
    assert os.listdir(os.environ["XDG_CACHE_HOME"]) == []

    name = manifests.load(str(out)).fields["x"].path("values", 1)
    flip(out / name)
    s3.put(f"{bucket}/{name}", (out / name).read_bytes())
    verdict = cli_json("verify", bucket, "-j1", *option, code=1)
    assert verdict["problems"] == [f"{bucket}/{name}: it is damaged: its checksum is wrong"]


DOUBLE = "def double(sample):\n    return {'twice': sample['x'] * 2, 'label': sample['label']}\n"


@pytest.mark.parametrize("preparation", ["shuffle", "transform", "shuffle and transform"])
def test_a_prepared_output_is_compared_with_its_sources(raw, out, tmp_path, preparation):
    (tmp_path / "prep.py").write_text(DOUBLE)
    transform = f"{tmp_path}/prep.py:double" if "transform" in preparation else None
    options = {"fields": ["x", "word", "label=@label"], "keep": "own", "stats": "twice:0" if transform else "x:0"}
    build(raw, out, shuffle="shuffle" in preparation, transform=transform, **options)
    command = ["verify", out, "--source", "-j1", *(["--transform", transform] if transform else [])]
    assert cli_json(*command)["problems"] == []
    for path, index in (("x", (3, 3)), ("own", 0)):
        with h5py.File(raw / "1.h5", "r+") as file:
            file[path][index] = -1
        [problem] = cli_json(*command, code=1)["problems"]
        assert "1.h5" in problem
        assert ("own" in problem) == (path == "own")


def test_a_transform_must_be_given_again_and_only_where_there_was_one(raw, tmp_path):
    (tmp_path / "prep.py").write_text(DOUBLE)
    transform = f"{tmp_path}/prep.py:double"
    build(raw, tmp_path / "made", fields=["x", "label=@label"], transform=transform)
    build(raw, tmp_path / "plain")
    assert cli_json("verify", tmp_path / "made", "-j1")["ok"]
    for name, options, message in [
        ("made", ["--source"], "Give it again"),
        ("made", ["--source", "--transform", f"{transform}s"], "doubles"),
        ("made", ["--transform", transform], "Add --source"),
        ("plain", ["--source", "--transform", transform], "without a transform"),
    ]:
        refusal = cli_json("verify", tmp_path / name, "-j1", *options, code=2)
        assert (refusal["exit_code"], message in refusal["error"]) == (2, True), refusal
