"""ShardDataset, by itself and under torch's DataLoader and dataset wrappers."""

import pickle
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse
import torch
from observing import watch_reads
from support import write
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, default_collate, random_split

from h5convert import H5ConvertError, ShardDataset, Windows, convert, pad_collate

equal = np.testing.assert_array_equal
X = np.arange(60, dtype="f4").reshape(20, 3)
Y = np.arange(20)
TEXT = [f"é{n}" for n in Y]
RUNS = [list(range(n // 2 % 3)) for n in Y]  # neighbours are equally long, which must not get them stacked


@pytest.fixture(scope="module", params=["npy", "zarr"])
def shards(request, tmp_path_factory):
    """Twenty samples from files of 5, 0, 7 and 8 rows, in several shards."""
    folder = tmp_path_factory.mktemp("dataset")
    runs = np.array([np.array(run, "i2") for run in RUNS], h5py.vlen_dtype("i2"))
    values = {"x": X, "y": Y, "text": np.array(TEXT, h5py.string_dtype()), "runs": runs}
    for name, rows in {"a/1": np.s_[:5], "a/2": np.s_[:0], "a/10": np.s_[5:12], "b/1": np.s_[12:]}.items():
        write(folder / f"raw/{name}.h5", {field: each[rows] for field, each in values.items()})
    convert([folder / "raw"], folder / "out", format=request.param, shard_size=72, chunk_size=24)
    return folder / "out"


def whole(dataset, **options):
    return next(iter(DataLoader(dataset, batch_size=len(dataset), **options)))


def lists(values):
    return [value.tolist() for value in values]


def test_a_sample_is_a_dict_of_writable_copies(shards):
    ds = ShardDataset(shards)
    sample = ds[-15]
    assert (sample["x"].tolist(), sample["y"], sample["text"], list(sample["runs"])) == ([15, 16, 17], 5, "é5", [0, 1])
    sample["x"] += 1
    sample["runs"] += 1
    assert (list(ds[np.int8(5)]["x"]), list(ds[torch.tensor(5)]["runs"])) == ([15, 16, 17], [0, 1])
    assert [each["y"] for each in ds] == list(Y)
    assert (ds.fields["x"], ds.fields["runs"]) == (("f4", (3,)), ("i2", (None,)))


@pytest.mark.parametrize("at", [[19, 0, 7, 7, -1], [], slice(None, None, -3), range(4, 9), Y % 3 == 0, torch.arange(3)])
def test_take_keeps_the_order_asked(shards, at):
    got, rows = ShardDataset(shards).take(at), Y[at]
    equal(got["x"], X[rows], strict=True)
    assert got["text"] == [TEXT[row] for row in rows]
    assert lists(got["runs"]) == [RUNS[row] for row in rows]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ds: ds[20], IndexError, "20"),
        (lambda ds: ds[1:3], TypeError, "take"),
        (lambda ds: ds.take([0, -21]), IndexError, "-21"),
        (lambda ds: ds.take([0.5]), IndexError, "integers"),
        (lambda ds: ds.column("txet"), H5ConvertError, "text"),
        (lambda ds: ds.select(file="c/*"), H5ConvertError, "no segment"),
        (lambda ds: ds.split([0.5, 0.4]), H5ConvertError, "add up"),
        (lambda ds: ds.split([1], by="file"), H5ConvertError, "segment"),
    ],
)
def test_mistakes_are_named(shards, call, error, message):
    with pytest.raises(error, match=message):
        call(ShardDataset(shards))


def test_positions_are_those_of_the_whole_output(shards):
    view = ShardDataset(shards, fields=["_index", "_segment", "_row"]).select(rows=[13, 4, 5])
    assert lists(whole(view).values()) == [[13, 4, 5], [3, 0, 2], [1, 4, 0]]


def test_a_sample_can_name_its_file(shards):
    view = ShardDataset(shards, fields=["_file", "_source_index"]).select(rows=[13, 4, 5])
    batch = whole(view)
    assert (batch["_file"], batch["_source_index"].tolist()) == (["b/1.h5", "a/1.h5", "a/10.h5"], [13, 4, 5])


def test_a_stored_field_comes_before_a_position(tmp_path, out):
    convert([write(tmp_path / "a.h5", {"_index": [7, 8]})], out)
    assert ShardDataset(out, fields=["_index", "_row"])[1] == {"_index": 8, "_row": 1}


@pytest.mark.parametrize(
    ("choice", "rows"),
    [
        ({"file": "a/*"}, range(12)),
        ({"file": ["b/1.h5", "a/1.h5"]}, [*range(5), *range(12, 20)]),
        ({"file": "a/2.h5"}, []),
        ({"path": "/"}, range(20)),
        ({"rows": slice(3, 14), "file": "*/1.h5"}, [3, 4, 12, 13]),
        ({"rows": [19, 2, 2, 13], "file": "b/*"}, [19, 13]),
        ({"rows": slice(9, 3)}, []),
        ({"file": Path("a/1.h5")}, range(5)),
    ],
)
def test_select(shards, choice, rows):
    view, rows = ShardDataset(shards).select(**choice), list(rows)
    assert list(view.column("y")) == [sample["y"] for sample in view] == rows
    assert view.select(rows=slice(1, None)).select(rows=slice(None, None, -1)).column("text") == [
        TEXT[row] for row in rows[:0:-1]
    ]


def test_segments_keep_their_numbers_in_a_view(shards):
    ds = ShardDataset(shards)
    assert [(each.file, each.path, each.start, each.stop) for each in ds.segments] == [
        ("a/1.h5", "/", 0, 5),
        ("a/2.h5", "/", 5, 5),
        ("a/10.h5", "/", 5, 12),
        ("b/1.h5", "/", 12, 20),
    ]
    view = ds.select(rows=slice(10, 15))
    assert [list(view.column("y")[each.start : each.stop]) for each in view.segments] == [
        [],
        [],
        [10, 11],
        [12, 13, 14],
    ]


def test_exact_splits_are_disjoint_and_follow_the_seed(shards):
    ds = ShardDataset(shards)

    def parts(*arguments, **options):
        return [part.column("y").tolist() for part in ds.split(*arguments, stable=False, **options)]

    train, test = parts([0.9, 0.1])
    assert (len(test), sorted(train + test)) == (2, list(Y))
    assert parts([18, 2], seed=0) == [train, test] != parts([0.9, 0.1], seed=1)
    assert sorted(parts([1 / 3] * 3, by="segment")) == [list(Y[:5]), list(Y[5:12]), list(Y[12:])]
    assert all(parts([0.99, 0.01], by="segment"))


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("workers", [0, 2])
def test_ragged_fields_and_text_collate_as_lists(shards, workers, transform):
    batches = list(DataLoader(ShardDataset(shards, transform=transform), batch_size=2, num_workers=workers))
    equal(torch.cat([batch["x"] for batch in batches]), X)
    assert all(type(batch["runs"]) is type(batch["text"]) is list for batch in batches)
    assert [run for batch in batches for run in lists(batch["runs"])] == RUNS
    assert [text for batch in batches for text in batch["text"]] == TEXT


def test_tuples_follow_the_order_of_fields(shards):
    ds = ShardDataset(shards, fields=["y", "text", "runs"], as_tuple=True)
    assert isinstance(ds[3], tuple)
    assert ds[3][:2] == (3, "é3")
    y, text, runs = whole(ds, num_workers=1)
    assert (y.tolist(), text, lists(runs)) == (list(Y), TEXT, RUNS)


@pytest.mark.parametrize("transform", [None, dict])
def test_pad_collate(shards, transform):
    batch = whole(ShardDataset(shards, transform=transform), collate_fn=pad_collate)
    assert batch["runs"].tolist() == [[*run, 0, 0][:2] for run in RUNS]
    assert {name: shapes.tolist() for name, shapes in batch["_shape"].items()} == {"runs": [[len(r)] for r in RUNS]}
    assert (batch["text"], batch["y"].tolist()) == (TEXT, list(Y))


def test_pad_collate_does_not_take_an_array_for_a_tuple():
    padded, shapes = pad_collate([np.ones(2), np.ones(3)])
    assert (padded.tolist(), shapes[0].tolist()) == ([[1, 1, 0], [1, 1, 1]], [[2], [3]])


@pytest.mark.parametrize(("workers", "transform"), [(0, None), (1, None), (1, dict)])
def test_every_dtype_of_torch_collates(tmp_path, out, workers, transform):
    values = {np.dtype(code).name: (Y % 3).astype(code) for code in "?bBhHiIlLefdFD"}
    convert([write(tmp_path / "a.h5", values)], out, root="/")
    batch = whole(ShardDataset(out, transform=transform), num_workers=workers)
    for name, expected in values.items():
        equal(batch[name].numpy(), expected, strict=True)


def test_a_batch_is_gathered_in_one_pass_also_through_subsets(tmp_path, monkeypatch, limits):
    convert(write(tmp_path / "a.h5", {"y": Y}), tmp_path / "out")
    reads = watch_reads(monkeypatch, limits)
    limits(gap_bytes=Y.nbytes)
    ds = ShardDataset(tmp_path / "out")
    ds[0]  # opens the shard
    part, _ = random_split(ds, [8, 12])
    nested = Subset(Subset(ds, torch.arange(5, 15)), np.array([3, 1]))
    for dataset, expected in [(ds, Y), (part, part.indices), (nested, [8, 6])]:
        reads.clear()
        equal(whole(dataset)["y"], expected)
        assert len(reads) == 1


def sorts(samples):
    samples.sort(key=lambda sample: -sample["y"])
    return default_collate(samples)


def replaces(samples):
    for sample in samples:
        sample["y"] = sample["y"] * 2
    return default_collate(samples)


def replaces_the_first(samples):
    samples[0]["y"] = np.int64(99)
    return default_collate(samples)


def drops_the_last(samples):
    samples.pop()
    return default_collate(samples)


@pytest.mark.parametrize(
    ("collate", "expected"),
    [
        (sorts, Y[::-1]),
        (replaces, Y * 2),
        (replaces_the_first, [99, *Y[1:]]),
        (drops_the_last, Y[:-1]),
        (lambda samples: default_collate(samples[::2]), Y[::2]),
        (lambda samples: {"y": [sample["y"] for sample in samples]}, Y),
    ],
)
def test_a_custom_collate_fn_sees_a_list_of_samples(shards, collate, expected):
    equal(whole(ShardDataset(shards), collate_fn=collate)["y"], expected)


def add_one(sample):
    sample["x"] += 1
    return sample


class Subclass(ShardDataset):
    def __getitem__(self, index):
        return add_one(super().__getitem__(index))


class Wrapper:
    def __init__(self, path):
        self.inner = ShardDataset(path)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return add_one(self.inner[index])


@pytest.mark.parametrize("make", [lambda path: ShardDataset(path, transform=add_one), Subclass, Wrapper])
def test_a_change_in_place_applies_once_in_every_epoch(shards, make):
    ds = make(shards)
    loader = DataLoader(ds, batch_size=8, num_workers=2, persistent_workers=True, multiprocessing_context="fork")
    for _ in range(2):
        equal(torch.cat([batch["x"] for batch in loader]), X + 1)
        equal(whole(Subset(ds, [3, 1]))["x"], X[[3, 1]] + 1)


def test_concat_and_stack(shards):
    ds = ShardDataset(shards)
    batch = whole(ConcatDataset([ds, ds.select(rows=[3])]))
    assert (batch["y"].tolist(), lists(batch["runs"])) == ([*Y, 3], [*RUNS, RUNS[3]])
    batch = whole(StackDataset(a=ds, b=ds.select(rows=Y[::-1])))
    assert (lists(batch["a"]["runs"]), batch["b"]["text"]) == (RUNS, TEXT[::-1])


def test_a_sparse_field_is_dense_everywhere(tmp_path, out, tuning):
    rng = np.random.default_rng(0)
    dense = np.where(rng.random((9, 7)) < 0.3, rng.normal(size=(9, 7)), 0).astype("f4")
    matrix = scipy.sparse.csr_matrix(dense)
    source = write(tmp_path / "a.h5", {f"X/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr")})
    with h5py.File(source, "a") as file:
        file["X"].attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": dense.shape})
    convert(source, out, fields="X", shard_size=64, jobs=1)
    ds = ShardDataset(out)
    view = ds.select(rows=[7, 2, 3])

    assert (ds.fields["X"], ds.lengths("X").tolist()) == (("f4", (7,)), [7] * 9)
    equal(ds[4]["X"], dense[4], strict=True)
    equal(ds.column("X"), dense, strict=True)
    equal(whole(view)["X"], dense[[7, 2, 3]])
    equal(whole(view + ds)["X"], dense[[7, 2, 3, *range(9)]])
    equal(Windows(ds, 2, pad="zero")[8]["X"], [dense[8], np.zeros(7)])
    assert pad_collate([ds[0], ds[1]])["_shape"] == whole(view, collate_fn=pad_collate)["_shape"] == {}
    assert view.compute_stats("X", axis=0)["std"] == pytest.approx(dense[[7, 2, 3]].std(axis=0, dtype="f8"))
    assert view.compute_stats("X")["mean"] == pytest.approx(dense[[7, 2, 3]].mean(dtype="f8"))


def test_a_pickled_view_reads_through_its_cache(shards, tmp_path):
    cached = ShardDataset(shards, fields=["x", "y", "_row"], cache=tmp_path / "cache", cache_size="64MB")
    view = pickle.loads(pickle.dumps(cached.select(rows=slice(12, None))))
    before = set(tmp_path.rglob("*.block"))
    equal(view.column("x"), X[12:])
    assert set(tmp_path.rglob("*.block")) > before


def test_a_pickle_holds_no_data(tmp_path, out):
    convert([write(tmp_path / "a.h5", {"x": np.arange(100_000)})], out)
    view = ShardDataset(out).select(rows=slice(5, None))
    view.column("x")
    assert len(pickle.dumps(view)) < 2000
    assert pickle.loads(pickle.dumps(view))[0] == {"x": 5}


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_workers_start_after_a_read_in_the_parent(tmp_path, method):
    source = write(tmp_path / "a.h5", {"x": X})
    for name in ("out", "out.zarr"):
        convert([source], tmp_path / name)
    both = StackDataset(ShardDataset(tmp_path / "out"), ShardDataset(tmp_path / "out.zarr"))
    both[0]
    for batch in whole(both, num_workers=1, multiprocessing_context=method, timeout=200):
        equal(batch["x"], X)


@pytest.mark.slow
def test_reading_needs_neither_torch_nor_h5py(shards):
    script = f"""
import sys
from pathlib import Path
sys.modules["torch"] = sys.modules["h5py"] = None
from h5convert import ShardDataset, Windows
ds = ShardDataset({str(shards)!r})
print(ds[3]["y"], ds.take([4])["y"], Windows(ds, 2)[5]["y"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3 [4] [6 7]\n"


def test_ragged_fields_of_two_dtypes_collate_without_loss(tmp_path):
    for name, values in {"narrow": np.array([1, 2], "i2"), "wide": np.array([70_000, 5, 6])}.items():
        sources = [write(tmp_path / f"{name}{n}.h5", {"v": values[n:]}) for n in range(2)]
        convert(sources, tmp_path / name, sample="segment", ragged=True)
    both = ConcatDataset([ShardDataset(tmp_path / name) for name in ("narrow", "wide")])
    assert [each.tolist() for each in whole(both)["v"]] == [[1, 2], [2], [70_000, 5, 6], [5, 6]]
