"""Run the benchmarks, and print a table of ratios."""

import argparse
import compileall
import importlib
import tempfile
from pathlib import Path

import h5convert
from benchmarks.measure import Setup
from benchmarks.publish import publish

SECTIONS = [
    path.stem for path in sorted(Path(__file__).parent.glob("[!_]*.py")) if "\nBENCHMARKS = " in path.read_text()
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"sections ({', '.join(SECTIONS)}) or single benchmarks; default: all")
    parser.add_argument(
        "--data", type=Path, default=Path(tempfile.gettempdir(), "h5convert-benchmarks"), help="on disk"
    )
    parser.add_argument("--scratch", type=Path, default=Path("/dev/shm"), help="on tmpfs")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--publish", action="store_true", help="write whole sections into docs/")
    arguments = parser.parse_args()

    compileall.compile_dir(Path(h5convert.__file__).parent, quiet=1)  # as an installed package is
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        setup = Setup(arguments.data.resolve(), Path(scratch), arguments.repeat)
        only_sections = bool(arguments.only) and set(arguments.only) <= set(SECTIONS)
        for section in arguments.only if only_sections else SECTIONS:
            whole, rows = not arguments.only or section in arguments.only, []
            for benchmark in importlib.import_module(f"benchmarks.{section}").BENCHMARKS:
                for row in benchmark(setup) if whole or benchmark.__name__ in arguments.only else ():
                    print("{:72} {:>10}  {:18} {}".format(*row.cells()), flush=True)
                    rows.append(row)
            if whole and arguments.publish:
                publish({section: rows})


if __name__ == "__main__":
    main()
