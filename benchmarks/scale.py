"""Memory and time as the data grows, a run with nothing to do, and a cluster."""

import sys
from collections.abc import Iterator

from benchmarks import workloads
from benchmarks.measure import H5CONVERT, Row, Setup, afresh, converting, figure, in_turns, peak_memory, remove, run
from h5convert import ShardDataset

MEMORY = 128  # MiB


def growth(setup: Setup) -> Iterator[Row]:
    cases = {
        "GB": (workloads.gigabytes, 1, 10, ("npy", "zarr")),
        "files": (workloads.small_files, 1000, 10_000, ("npy",)),
    }
    for unit, (make, small, large, formats) in cases.items():
        for form in formats:
            times, peak = {}, 0.0
            for size in (small, large):
                with setup.output("ours") as out:
                    command = converting(make(setup.data, size), out, "--memory", f"{MEMORY}MiB", "--format", form)
                    peak = max(peak, peak_memory(command)[1])
                    times[size] = in_turns({size: afresh(command, out)}, setup.repeat, make(setup.data, size))[size]
                    run([*H5CONVERT, "verify", out, *["--source"] * (size == small)])
            span = f"{small:,} to {large:,} {unit}, {form}"
            yield Row(
                f"{span}: peak memory with --memory {MEMORY}MiB",
                peak,
                " MiB",
                "summed over processes",
                most=MEMORY + 200,
            )
            detail = f"{figure(times[small])} s and {figure(times[large])} s"
            yield Row(f"{span}: growth of the time", times[large] / times[small], "x", detail, most=12)


def nothing_to_do(setup: Setup) -> Iterator[Row]:
    with setup.output("ours") as out:
        run(command := converting(workloads.small_files(setup.data, 1000), out))
        trials = {"ours": lambda: run(command), "import": lambda: run([sys.executable, "-c", "import h5py"])}
        times = in_turns(trials, 3 * setup.repeat)
    detail = f"{figure(times['ours'])} s against {figure(times['import'])} s"
    yield Row(
        "a rerun over 1,000 files, in units of `import h5py`", times["ours"] / times["import"], "x", detail, most=3
    )


def cluster(setup: Setup) -> Iterator[Row]:
    from distributed import LocalCluster

    source = workloads.gigabytes(setup.data, 10)
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as workers, setup.output("ours") as out:
        ids = set()

        def trial(*how: object) -> float:
            seconds = afresh(converting(source, out, *how), out)()
            ids.add(ShardDataset(out).store.manifest.id)  # it covers the checksum of every shard
            remove(out)
            return seconds

        trials = {"dask": lambda: trial("--scheduler", workers.scheduler_address), "local": lambda: trial("--jobs", 2)}
        times = in_turns(trials, setup.repeat, source)
    if len(ids) > 1:
        raise SystemExit("the cluster wrote other bytes")
    detail = f"{figure(times['dask'])} s against {figure(times['local'])} s"
    yield Row("10 GB on two Dask workers, in units of --jobs 2", times["dask"] / times["local"], "x", detail, most=1.5)


def planning(setup: Setup) -> Iterator[Row]:
    source = workloads.declared(setup.scratch, 100_000)
    seconds, peak = peak_memory([sys.executable, "-m", "benchmarks.planning", source, setup.scratch / "never"])
    yield Row("planning 100 TB in 100,000 files: scan, keys and tasks", seconds, " s", most=60)
    yield Row("the same: peak memory", peak, " MiB", "summed over processes", most=1024)


BENCHMARKS = [growth, nothing_to_do, cluster, planning]
