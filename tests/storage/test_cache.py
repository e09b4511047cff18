"""Reading an output in a bucket, or in a slow folder, through the cache."""

import contextlib
import errno
import gc
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time

import h5py
import numpy as np
import pytest
from buckets import SECRET
from support import write

from h5convert import H5ConvertError, H5ConvertWarning, ShardDataset, ShardLoader, ShardSampler, Windows, convert

ROWS = 1200
X = np.random.default_rng(0).integers(0, 256, (ROWS, 5000), np.uint8)  # rows straddle pages and blocks
TOKENS = [np.arange(row, row + row % 300, dtype="i4") for row in range(ROWS)]
WORDS = [f"é{row}" * (row % 7) for row in range(ROWS)]
QUARTER = X.nbytes // 4


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    source = write(folder / "a.h5", {"x": X, "label": np.arange(ROWS), "50%41": WORDS})
    with h5py.File(source, "r+") as file:
        file.create_dataset("tokens", data=np.fromiter(TOKENS, object), dtype=h5py.vlen_dtype("i4"))
    for format in ("npy", "zarr"):
        convert(source, folder / format, format=format, shard_size="2MB", chunk_size="20kB", jobs=1)
    return folder


@pytest.fixture
def url(s3, bucket, outputs):
    return s3.upload(outputs / "npy", bucket)


@pytest.fixture
def small_blocks(limits):
    limits(one_block_bytes=1 << 16)
    limits(cache_block_bytes=1 << 18)


def check(batch):
    rows = np.asarray(batch["label"])
    np.testing.assert_array_equal(batch["x"], X[rows])
    return rows.tolist()


def epoch(dataset, **options):
    loader = ShardLoader(dataset, 16, **{"shuffle": "stream", "output": "numpy"} | options)
    return [row for batch in loader for row in check(batch)]


def blocks_in(cache):
    return sorted(cache.rglob("*.block"))


def bytes_in(cache):
    """Of the files that were there both before and after they were measured, and so all at one time."""
    sizes = {}
    for path in blocks_in(cache):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            sizes[path, status.st_ino, status.st_ctime_ns] = status.st_size
    total = 0
    for (path, inode, changed), size in sizes.items():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            total += size * ((status.st_ino, status.st_ctime_ns) == (inode, changed))
    return total


@pytest.mark.filterwarnings("ignore:.*outgrows the cache")
@pytest.mark.parametrize("format", ["npy", "zarr"])
@pytest.mark.parametrize("cache_size", ["1GB", QUARTER, 100], ids=["fits", "a quarter", "no room"])
def test_every_kind_of_field_through_a_cache_in_front_of_a_folder(outputs, tmp_path, tuning, format, cache_size):
    dataset = ShardDataset(outputs / format, cache=tmp_path, cache_size=cache_size)
    dataset = pickle.loads(pickle.dumps(dataset))
    rng = np.random.default_rng(1)
    for rows in (rng.integers(ROWS, size=size) for size in (1, 7, 80, 7)):
        next(iter(ShardSampler(dataset.select(rows=rng.integers(ROWS, size=20)), False)))  # starts downloads
        batch = dataset.take(rows)
        assert check(batch) == rows.tolist()
        assert batch["50%41"] == [WORDS[row] for row in rows]
        assert [tokens.tolist() for tokens in batch["tokens"]] == [TOKENS[row].tolist() for row in rows]
        np.testing.assert_array_equal(dataset[int(rows[0])]["x"], X[rows[0]])
    np.testing.assert_array_equal(dataset.take(range(370, 430))["x"], X[370:430])  # across shards
    assert dataset.select(rows=range(370, 430)).compute_stats("x")["mean"] == pytest.approx(X[370:430].mean())
    assert bytes_in(tmp_path) <= (10**9 if cache_size == "1GB" else cache_size)
    assert cache_size == 100 or blocks_in(tmp_path)


@pytest.mark.parametrize("format", ["npy", "zarr"])
def test_data_that_fits_is_fetched_once_and_comes_in_the_local_order(s3, bucket, proxy, outputs, small_blocks, format):
    s3.upload(outputs / format, bucket)
    expected = epoch(ShardDataset(outputs / format, ["x", "label"]), shuffle=True)
    assert epoch(ShardDataset(bucket, ["x", "label"]), shuffle=True) == expected
    assert X.nbytes <= proxy.bytes_sent("/x/") < 1.07 * X.nbytes  # a request of 256 KiB is widened to multiples of 16
    proxy.reset_counts()
    assert sorted(epoch(ShardDataset(bucket, ["x", "label"]))) == list(range(ROWS))
    assert proxy.bytes_sent("/x/") == proxy.bytes_sent("/label/") == 0


@pytest.fixture
def large_rows(s3, bucket, tmp_path):
    """An output in a bucket, each of whose 60 rows of `x` is a shard, and so one download."""
    x = np.arange(60, dtype="u1").repeat(1 << 18).reshape(60, -1)
    convert(write(tmp_path / "a.h5", {"x": x, "other": x[:, :9]}), tmp_path / "out", shard_size=1 << 18, jobs=1)
    return s3.upload(tmp_path / "out", bucket)


def rows_fetched(proxy, awaited):
    """The rows of `large_rows` that have been downloaded, once those that are awaited are among them."""
    deadline = time.monotonic() + 30
    while True:
        paths = [request.path for request, size in list(proxy.sent) if size >= 1 << 18]
        fetched = [int(path.rpartition("/x/")[2].removesuffix(".npy")) for path in paths]
        if set(fetched) >= set(awaited):
            return sorted(fetched)
        assert time.monotonic() < deadline, (fetched, awaited)
        time.sleep(0.005)


@pytest.mark.parametrize("kind", ["loader", "workers", "sampler", "subset"])
def test_each_sample_is_fetched_once_and_ahead_of_time(large_rows, proxy, tmp_path, limits, kind):
    from torch.utils.data import DataLoader, Subset

    limits(prefetched_samples=12)
    dataset = ShardDataset(large_rows, "x", transform=dict)
    options = {"shuffle": "stream", "rank": 1, "world_size": 2}
    data = Subset(dataset, range(60)) if kind == "subset" else dataset
    if kind == "sampler":
        batches = DataLoader(data, 2, sampler=ShardSampler(data, **options))
    else:
        batches = ShardLoader(data, 2, threads=0, workers=kind == "workers", multiprocessing_context="fork", **options)
    local = ShardDataset(tmp_path / "out", "x")
    order, seen = list(ShardSampler(range(60) if kind == "subset" else local, **options)), []
    for batch in batches:
        seen += batch["x"][:, 0].tolist()
        assert set(rows_fetched(proxy, order[: len(seen) + 9])) <= set(order[: len(seen) + 16])
    assert seen == order
    assert rows_fetched(proxy, seen) == sorted(seen)


def test_the_stored_rows_of_views_windows_and_sums_are_fetched_ahead(large_rows, proxy, tmp_path):
    local = ShardDataset(tmp_path / "out", ["x", "_row"])
    cached = ShardDataset(large_rows, ["x", "_row"])
    for dataset, rows in [
        (local.select(rows=[3, 4]) + cached.select(rows=[13, 12]), [12, 13]),
        (Windows(cached.select(rows=slice(20, 25)), {"x": [0, 3]}), [20, 21, 23, 24]),
    ]:
        proxy.reset_counts()
        next(iter(ShardSampler(dataset, shuffle=False)))  # which reads no sample
        assert rows_fetched(proxy, rows) == rows
    assert proxy.bytes_sent("/other/") == 0


def test_nodes_with_small_caches_fetch_little_more_than_the_data(s3, bucket, proxy, tmp_path):
    x = np.random.default_rng(2).integers(0, 256, (4096, 8000), np.uint8)
    convert(write(tmp_path / "a.h5", {"x": x, "label": np.arange(len(x))}), tmp_path / "out", jobs=1)
    s3.upload(tmp_path / "out", bucket)
    seen = []
    for rank in range(4):
        dataset = ShardDataset(bucket, cache=tmp_path / f"node{rank}", cache_size=x.nbytes // 4)
        for batch in ShardLoader(dataset, 16, shuffle="stream", rank=rank, world_size=4, output="numpy"):
            assert np.array_equal(batch["x"], x[batch["label"]])
            seen += batch["label"].tolist()
        assert bytes_in(tmp_path / f"node{rank}") <= x.nbytes // 4
    assert sorted(seen) == list(range(len(x)))
    assert proxy.bytes_sent() < 1.15 * x.nbytes
    with pytest.warns(H5ConvertWarning, match="stream"):
        iter(ShardLoader(dataset, 16, shuffle=True, output="numpy"))


def test_forked_workers_read_after_the_parent_has(url, proxy, small_blocks):
    from torch.utils.data import DataLoader

    dataset = ShardDataset(url, ["x", "label"])
    check(dataset.take([0]))
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    with_sampler = DataLoader(dataset, 50, sampler=ShardSampler(dataset, shuffle="stream"), **options)
    assert sorted(row for batch in with_sampler for row in check(batch)) == list(range(ROWS))
    assert proxy.bytes_sent("/x/") < 1.01 * X.nbytes  # the workers waited for what the parent was fetching
    cold = ShardDataset(url, ["x", "label"], cache_size=QUARTER)
    assert [row for batch in DataLoader(cold, 50, **options) for row in check(batch)] == list(range(ROWS))


def test_bad_replies_are_never_served(url, proxy, limits):
    limits(first_pause=0.001)
    limits(stall=0.5)
    waiting = proxy.fail_next("flip", "cut", 503, "stall", "reset", 429, "flip", "cut", method="GET", containing="/x/")
    assert sorted(epoch(ShardDataset(url, ["x", "label"]))) == list(range(ROWS))
    assert not waiting


def test_an_outage_reaches_the_training_loop_and_the_reader_recovers(url, proxy, limits):
    limits(patience=0, first_pause=0.001)
    dataset = ShardDataset(url, ["x", "label"])
    proxy.fault = lambda request: 503
    with pytest.raises(H5ConvertError, match=f"{url}/.*gave up") as raised:
        epoch(dataset)
    assert SECRET not in str(raised.value)
    proxy.fault = lambda request: None
    assert sorted(epoch(dataset)) == list(range(ROWS))


@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_damaged_object_is_reported_and_not_kept(s3, url, tmp_path, request, in_blocks):
    if in_blocks:
        request.getfixturevalue("small_blocks")
    shard = f"{url}/x/00000001.npy"
    whole = s3.get(shard)
    s3.put(shard, whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(H5ConvertError, match=r"00000001\.npy.*checksum"):
        ShardDataset(url).column("x")
    s3.put(shard, whole[:-1])
    with pytest.raises(H5ConvertError, match=r"00000001\.npy.*truncated"):
        ShardDataset(url)
    s3.put(shard, whole)
    np.testing.assert_array_equal(ShardDataset(url).column("x"), X)


@pytest.mark.parametrize("where", ["bucket", "folder"])
def test_an_update_while_reading_never_mixes_old_and_new(s3, bucket, tmp_path, small_blocks, where):
    def publish(values):
        convert(write(tmp_path / "a.h5", {"x": values}), tmp_path / "out", shard_size="1MB", jobs=1)
        return s3.upload(tmp_path / "out", bucket) if where == "bucket" else tmp_path / "out"

    location = publish(X[:300])
    old = ShardDataset(location, cache=tmp_path / "cache")
    np.testing.assert_array_equal(old[0]["x"], X[0])
    publish(~X[:300])
    np.testing.assert_array_equal(old[1]["x"], X[1])
    for row in (150, 299):  # in the shard that it has begun to read, and in another
        with pytest.raises(H5ConvertError, match="updated"):
            old[row]
    np.testing.assert_array_equal(ShardDataset(location, cache=tmp_path / "cache").column("x"), ~X[:300])


def test_a_web_address_with_a_signature(s3, url, proxy):
    if not s3.is_minio:
        pytest.skip("needs a bucket policy")
    allowed = f'"Effect":"Allow","Principal":"*","Action":"s3:GetObject","Resource":"arn:aws:s3:::{url[5:]}/*"'
    s3.client.put_bucket_policy(Bucket="tests", Policy=f'{{"Version":"2012-10-17","Statement":[{{{allowed}}}]}}')
    dataset = ShardDataset(f"{proxy.endpoint}/{url[5:]}?token=hidden")
    batch = dataset.take([5, 1199])
    assert check(batch) == [5, 1199]
    assert batch["50%41"] == [WORDS[5], WORDS[1199]]
    assert all(request.path.endswith("?token=hidden") for request in proxy.requests)
    assert "hidden" not in repr(dataset)


def test_blocks_that_were_damaged_or_removed_are_fetched_again(outputs, tmp_path, small_blocks):
    def read():
        np.testing.assert_array_equal(ShardDataset(outputs / "npy", "x", cache=tmp_path / "cache").column("x"), X)
        gc.collect()

    read()
    for number, path in enumerate(blocks_in(tmp_path)):
        data = path.read_bytes()
        path.write_bytes(data[: len(data) // 2] if number % 2 else bytes(len(data)))
    read()
    open_meanwhile = ShardDataset(outputs / "npy", ["x", "label"], cache=tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    assert check(open_meanwhile.take([3, 900])) == [3, 900]
    assert blocks_in(tmp_path)


def test_eviction_spares_foreign_files_and_those_in_use(outputs, tmp_path):
    fcntl = pytest.importorskip("fcntl")
    ShardDataset(outputs / "npy", "x", cache=tmp_path, cache_size=QUARTER).take([0, 50])
    dataset = ShardDataset(outputs / "npy", ["x", "label"], cache=tmp_path, cache_size=QUARTER)
    first = blocks_in(tmp_path)
    foreign = [folder / "notes.block.txt" for folder in (tmp_path, *first[0].parents[:2])]
    for path in foreign:
        path.write_bytes(b"mine")
    held, other = first[:2]
    with held.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        for start in range(100, ROWS, 10):
            check(dataset.take(range(start, start + 10)))
    assert held.exists()
    assert not other.exists()
    assert [path.read_bytes() for path in foreign] == [b"mine"] * 3


def test_an_idle_reader_lets_go_of_its_blocks(outputs, tmp_path, small_blocks):
    size = int(X.nbytes * 1.1)
    idle = ShardDataset(outputs / "npy", ["x", "label"], cache=tmp_path, cache_size=size)
    check(idle.take(range(ROWS)))
    held = set(blocks_in(tmp_path))
    busy = ShardDataset(outputs / "zarr", ["x", "label"], cache=tmp_path, cache_size=size + 1)  # as another process
    deadline = time.monotonic() + 30
    while len(held & set(blocks_in(tmp_path))) > len(held) // 2:
        assert time.monotonic() < deadline
        check(busy.take(range(0, ROWS, 4)))
    check(idle.take(range(ROWS)))


def test_a_full_disk_slows_reading_and_does_not_stop_it(outputs, tmp_path, monkeypatch, small_blocks):
    dataset = ShardDataset(outputs / "npy", ["x", "label"], cache=tmp_path)
    pwrite = os.pwrite

    def until_full(descriptor, data, offset):
        if len(data) > 100 and bytes_in(tmp_path) > QUARTER:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", until_full)
    assert epoch(dataset, shuffle=False) == list(range(ROWS))


def test_unusable_caches_are_refused(outputs, tmp_path):
    (tmp_path / "file").touch()
    for options, words in [
        ({"cache": tmp_path / "file"}, "cannot hold the cache"),
        ({"cache": "s3://bucket/cache"}, "local disk"),
        ({"cache": tmp_path, "cache_size": "lots"}, "not a size"),
    ]:
        with pytest.raises(H5ConvertError, match=words):
            ShardDataset(outputs / "npy", **options)


READER = """
import sys
import numpy as np
from h5convert import ShardDataset, ShardLoader

url, cache, size, rank, truth = sys.argv[1:]
x = np.load(truth)
dataset = ShardDataset(url, ["x", "label"], cache=cache, cache_size=size)
for batch in ShardLoader(dataset, 8, shuffle="stream", rank=int(rank), world_size=4, output="numpy"):
    assert np.array_equal(batch["x"], x[batch["label"]])
    print(*batch["label"])
"""


def test_four_readers_share_a_small_cache_and_one_is_killed(url, proxy, tmp_path):
    np.save(tmp_path / "x.npy", X)
    cache = tmp_path / "cache"

    def start(rank):
        command = [sys.executable, "-c", READER, url, cache, str(QUARTER), str(rank), tmp_path / "x.npy"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def rows_of(reader):
        rows = reader.communicate(timeout=100)[0].split()
        assert reader.returncode == 0
        return list(map(int, rows))

    # The first reader hangs in its downloads, so it dies with blocks claimed and room reserved, as the others begin.
    stalled = threading.Event()

    def stall(request):
        if "/x/" not in request.path:
            return None
        stalled.set()
        return "stall"

    proxy.fault = stall
    victim = start(0)
    assert stalled.wait(60)
    time.sleep(0.3)
    proxy.fault = lambda request: None
    readers = [start(rank) for rank in (1, 2, 3)]
    asked = len(proxy.requests)
    sizes = []
    while any(reader.poll() is None for reader in readers):
        if any("/x/" in request.path for request in proxy.requests[asked:]) or len(sizes) > 100:
            victim.kill()
        sizes.append(bytes_in(cache))
        time.sleep(0.1)
    victim.kill()
    victim.communicate()
    rows = [row for reader in (*readers, start(0)) for row in rows_of(reader)]
    assert sorted(rows) == list(range(ROWS))
    assert 0 < max(*sizes, bytes_in(cache)) <= QUARTER
