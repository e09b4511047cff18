"""Today's code against the last release, which is taken from the repository's history and run in turns with it."""

import compileall
import io
import statistics
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.measure import Row, Setup, afresh, converting, figure, in_turns, run

RELEASE = "aa518d7"
REPOSITORY = Path(__file__).parent.parent
NOISE = 1.15
LOAD = """
import sys
from torch.utils.data import DataLoader
from h5convert import ShardDataset, ShardLoader
sys.path.append(sys.argv[3])
from benchmarks.measure import rate
dataset, batch = ShardDataset(sys.argv[1]), int(sys.argv[2])
print(rate(DataLoader(dataset, batch, shuffle=True)), rate(ShardLoader(dataset, batch)))
"""


def sides(setup: Setup) -> dict[str, list[str]]:
    """For each side, what goes before a command to run it with that code."""
    folder = setup.data / f"release-{RELEASE}"
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "h5convert"], cwd=REPOSITORY)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(folder, filter="data")
        compileall.compile_dir(folder, quiet=1)
    places = {"today": REPOSITORY, "release": folder}
    return {side: ["env", "PYTHONSAFEPATH=1", f"PYTHONPATH={place}"] for side, place in places.items()}


def slowdown(name: str, today: float, release: float) -> Row:
    return Row(
        f"{name}: time, against the release",
        today / release,
        "x",
        f"{figure(today)} s against {figure(release)} s",
        most=NOISE,
    )


def converting_again(setup: Setup) -> Iterator[Row]:
    for name in ("images", "rows"):
        source = workloads.MAIN[name](setup.data)
        with setup.output("ours") as out:
            trials = {
                side: afresh([*env, *converting(source, out, "-j", 2)], out) for side, env in sides(setup).items()
            }
            times = in_turns(trials, setup.repeat + 4, source)
        yield slowdown(f"converting {name}", times["today"], times["release"])


def rerunning(setup: Setup) -> Iterator[Row]:
    source = workloads.small_files(setup.data, 1000)
    with setup.output("today") as today, setup.output("release") as release:
        trials: dict[str, Callable[[], float]] = {}
        for (side, env), out in zip(sides(setup).items(), (today, release), strict=True):
            run(command := [*env, *converting(source, out)])
            trials[side] = lambda command=command: run(command)
        times = in_turns(trials, 7 * setup.repeat)
    yield slowdown("a rerun over 1,000 files", times["today"], times["release"])


def loading_again(setup: Setup) -> Iterator[Row]:
    for name in ("images", "rows"):
        with setup.output("ours") as out:
            run(converting(workloads.MAIN[name](setup.data), out))
            rounds: dict[str, list[Any]] = {"today": [], "release": []}
            for _ in range(setup.repeat):
                for side, env in sides(setup).items():
                    command = [*env, sys.executable, "-c", LOAD, out, workloads.BATCH[name], REPOSITORY]
                    rounds[side].append(list(map(float, subprocess.check_output(list(map(str, command))).split())))
        for place, loader in enumerate(["the stock DataLoader", "ShardLoader"]):
            today, release = (statistics.median(rates[place] for rates in rounds[side]) for side in rounds)
            detail = f"{figure(today)} against {figure(release)} samples/s"
            yield Row(f"{name} in {loader}: time, against the release", release / today, "x", detail, most=NOISE)


BENCHMARKS = [converting_again, rerunning, loading_again]
