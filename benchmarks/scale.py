"""Scale.

Memory is the peak of the summed resident sizes of all processes, with `--memory 128MiB`, so it counts shared pages
several times. The small files hold 8 images of (3, 32, 32) each. The agreement check is timed inside a dry run on one
job: reading what the netCDF files declare about their axes, and comparing that and their attributes. `inspect` is a
whole process, and so is the script that visits each dataset with h5py for its shape and type.
"""

import contextlib
import functools
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from benchmarks import workloads
from benchmarks.measure import H5CONVERT, Row, Setup, converting, faster, in_turns, peak_memory, remove, run
from h5convert import convert

MEMORY = 128  # MiB
VISIT = """
import h5py, pathlib, sys
found = []
for path in pathlib.Path(sys.argv[1]).iterdir():
    with h5py.File(path) as file:
        file.visititems(lambda name, each: found.append(isinstance(each, h5py.Dataset) and (each.shape, each.dtype)))
"""
AGREEMENT = {
    "h5convert.layouts.conventions.netcdf": ["_labels"],
    "h5convert.hdf5.conventions.times": ["period_of"],
    "h5convert.plan.agreement": ["differing_labels", "differing_attributes", "differing_settings"],
    "h5convert.plan.select": ["time_going_back"],
}


def memory(setup: Setup) -> Iterator[Row]:
    def trial(command: list[Any]) -> float:
        remove(out)
        return peak_memory([*command, "--memory", f"{MEMORY}MiB"])

    with setup.output("ours") as out:
        commands = {
            "images with --shuffle": converting(workloads.images(setup.data), out, "--shuffle"),
            "500,000 gzip chunks of 8 bytes": converting(workloads.tiny_chunks(setup.data, 500_000), out),
        }
        peaks = in_turns({name: functools.partial(trial, each) for name, each in commands.items()}, setup.repeat)
    for name, peak in peaks.items():
        yield Row(f"memory of converting {name}", peak, " MiB", most=MEMORY + 200)


def nothing_to_do(setup: Setup) -> Iterator[Row]:
    with setup.output("ours") as out:
        run(command := converting(workloads.small_files(setup.data, 1000), out))
        trials = {"ours": lambda: run(command), "import": lambda: run([sys.executable, "-c", "import h5py"])}
        times = in_turns(trials, 3 * setup.repeat)
    yield faster("a rerun over 1,000 small files, against `import h5py`", *times.values())


def agreement(setup: Setup) -> Iterator[Row]:
    def trial() -> float:
        spent = []

        def timed(function: Callable[..., Any], *arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            result = list(result) if inspect.isgenerator(result) else result
            spent.append(time.perf_counter() - started)
            return result

        with contextlib.ExitStack() as stack:
            for module, names in AGREEMENT.items():
                for name in names:
                    original = getattr(__import__(module, fromlist=[name]), name)
                    stack.enter_context(mock.patch(f"{module}.{name}", functools.partial(timed, original)))
            started = time.perf_counter()
            convert(source, setup.scratch / "never", dry_run=True, jobs=1)
        return 100 * sum(spent) / (time.perf_counter() - started - sum(spent))

    source = workloads.stations(setup.data, 1000)
    shares = in_turns({"share": trial}, setup.repeat, source)["share"]
    yield Row("what the agreement check adds to planning 1,000 netCDF files", shares, "%", most=10)


def inspecting(setup: Setup) -> Iterator[Row]:
    sources = {
        "25,000 datasets in one group": workloads.traces(setup.data, 25_000),
        "3,000 small files": workloads.small_files(setup.data, 3000),
        "3,000 files that are a sample each": workloads.masks(setup.data, 3000),
    }
    for name, source in sources.items():
        commands = [*H5CONVERT, "inspect", source, "--quiet"], [sys.executable, "-c", VISIT, source]
        times = in_turns({at: functools.partial(run, each) for at, each in enumerate(commands)}, setup.repeat, source)
        yield faster(f"inspect on {name}, against visiting with h5py", *times.values(), 0.5)


BENCHMARKS = [memory, nothing_to_do, agreement, inspecting]
