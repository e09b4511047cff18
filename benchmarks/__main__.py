"""Run the benchmarks, and print a table of ratios."""

import argparse
import compileall
import importlib
import inspect
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import h5convert
from benchmarks import chart
from benchmarks.measure import Row, Setup

# Each is a module with a list BENCHMARKS. Its docstring is its heading and its method.
SECTIONS = [
    "side_by_side",
    "converting",
    "loading",
    "training",
    "compressed",
    "cells",
    "linked",
    "choosing",
    "groups",
    "shuffling",
    "buckets",
    "scale",
]
ON_REQUEST = {"buckets", "scale"}  # which would add four minutes to every run
PAGES = {"benchmarks.shuffling": "choosing.md"}  # the other sections stand in benchmarks.md


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"sections ({', '.join(SECTIONS)}) or single benchmarks")
    parser.add_argument(
        "--data", type=Path, default=Path(tempfile.gettempdir(), "h5convert-benchmarks"), help="on disk"
    )
    parser.add_argument("--scratch", type=Path, default=Path("/dev/shm"), help="on tmpfs")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--publish", action="store_true", help="write whole sections, and the chart, into docs/")
    arguments = parser.parse_args()
    compileall.compile_dir(Path(h5convert.__file__).parent, quiet=1)  # as an installed package is

    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        setup = Setup(arguments.data.resolve(), Path(scratch), arguments.repeat)
        for section in SECTIONS:
            module = importlib.import_module(f"benchmarks.{section}")
            is_whole = section in (arguments.only or set(SECTIONS) - ON_REQUEST)
            rows = []
            for benchmark in module.BENCHMARKS:
                for row in benchmark(setup) if is_whole or benchmark.__name__ in arguments.only else ():
                    print("{:78} {:>8} {:>16}  {:16} {}".format(*row.cells()), flush=True)
                    rows.append(row)
            if is_whole and arguments.publish:
                publish(module, rows)
    if arguments.publish:
        chart.draw()


def publish(module: ModuleType, rows: Sequence[Row]) -> None:
    heading, _, method = str(inspect.getdoc(module)).partition(".\n\n")
    headings = getattr(module, "HEADINGS", ["measure", "median", "spread", "target", "from"])
    columns = zip(headings, *(row.cells() for row in rows), strict=True)
    lines = zip(*([heading, "---", *cells] for heading, *cells in columns if any(cells)), strict=True)
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    section = f"## {heading}\n\n{method}\n\n{table}\n"
    page = chart.DOCS / PAGES.get(module.__name__, "benchmarks.md")
    text, found = re.subn(rf"(?ms)^## {heading}\n.*?(?=^## |\Z)", lambda _: section, page.read_text() + "\n")
    page.write_text((text if found else text + section).rstrip() + "\n")


if __name__ == "__main__":
    main()
