"""Inside someone else's program: its threads, its warnings, its way to start processes, and its cache folder."""

import os
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from support import write

from h5convert import H5ConvertError, convert, open_hdf5

pytestmark = pytest.mark.slow

X = np.arange(24).reshape(6, 4)


@pytest.fixture
def eager_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def casts(folder, pool, run):
    source = write(folder / "a.h5", {"x": np.ones((32, 20_000))})
    convert(source, folder / "out", fields="x:int32", shard_size=80_000, executor=pool, force=True)


def model_times(folder, pool, run):
    for number in range(8):
        with h5py.File(write(folder / "raw" / f"{number}.h5", {"time": [number]}), "r+") as file:
            file["time"].attrs.update(units=f"days since {1 + run}-{1 + number}-1", calendar="noleap")
    convert(folder / "raw", folder / "out", fields="time", decode=True, executor=pool)


def several_zarr_outputs(folder, pool, run):
    source = write(folder / "a.h5", {"x": X})
    list(pool.map(lambda number: convert(source, folder / f"{number}.zarr", jobs=1, force=True), range(4)))


@pytest.mark.parametrize("work", [casts, model_times, several_zarr_outputs])
def test_threads_leave_the_filters_of_warnings_as_they_were(tmp_path, eager_threads, work):
    with ThreadPoolExecutor(1) as pool:
        work(tmp_path, pool, 0)  # some libraries add filters when they are imported
    before = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        for run in range(1, 5):
            work(tmp_path, pool, run)
            assert warnings.filters == before


def run_script(folder, text):
    (folder / "main.py").write_text(text)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "main.py"], cwd=folder, **options) as process:
        try:
            return process.communicate(timeout=60)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise


UNGUARDED = """
from h5convert import H5ConvertError, ShardDataset, convert, open_hdf5
from h5convert.execute import pools

pools.START_METHOD = "spawn"  # as on macOS and Windows
try:
    print(len({call}))
except H5ConvertError as error:
    if __name__ == "__main__":
        print(error)
    raise
"""


@pytest.mark.parametrize("call", ['open_hdf5("raw", jobs=2)', 'convert("raw", "out", jobs=2) and ShardDataset("out")'])
def test_a_script_without_a_guard_works_or_is_told_of_it_where_workers_are_spawned(tmp_path, call):
    for number in range(2):
        write(tmp_path / "raw" / f"{number}.h5", {"x": X})
    printed, _ = run_script(tmp_path, UNGUARDED.format(call=call))
    assert printed == "12\n" or "__main__" in printed


def test_a_cache_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    source = write(tmp_path / "a.h5", {"x": X})
    monkeypatch.setenv("XDG_CACHE_HOME", str(source / "cache"))
    with pytest.raises(H5ConvertError, match=r"a\.h5/cache.*XDG_CACHE_HOME"):
        open_hdf5(source)


SPAWNING = """
import multiprocessing
from h5convert import ShardDataset, ShardLoader

if __name__ == "__main__":
    dataset = ShardDataset("out.zarr")
    {first}
    loader = ShardLoader(dataset, 2, workers=1, output="numpy", multiprocessing_context="spawn")
    print(sum(batch["x"].sum() for batch in loader))
"""


@pytest.mark.parametrize("first", ["", 'dataset[0]; multiprocessing.set_start_method("spawn")'])
def test_blosc_leaks_no_semaphore_and_leaves_the_start_method_open(tmp_path, first):
    convert(write(tmp_path / "a.h5", {"x": X}), tmp_path / "out.zarr", codec="blosc-lz4")
    assert run_script(tmp_path, SPAWNING.format(first=first)) == (f"{X.sum()}\n", "")
