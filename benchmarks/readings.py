"""Count the layouts that plain `convert` gets right, refuses and gets wrong, at several margins.

Run it as `python -m benchmarks.readings`. The layouts and their right readings are those of the tests.
"""

import contextlib
import importlib
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from typer.testing import CliRunner

from h5convert.cli.app import app
from h5convert.limits import Limits, limited

MARGINS = [0, 0.25, 0.49, 0.75, 1, 2]
TESTS = Path(__file__).parent.parent / "tests"


def layouts() -> Iterator[Callable[[], int]]:
    """For each layout, a function that writes its files into raw/ and returns the right number of samples."""
    sys.path += [str(TESTS), str(TESTS / "layouts")]
    known, public = importlib.import_module("known_layouts"), importlib.import_module("public_sets")
    yield from (partial(lambda each: known.build(each) or each.samples, each) for each in known.KNOWN.values())
    yield from (partial(lambda write: write()[0], write) for write in public.PUBLIC.values())


def outcome(samples: int, margin: float) -> str:
    with limited(Limits(close_margin=margin)):
        found = json.loads(CliRunner().invoke(app, ["inspect", "raw", "--json", "--jobs", "1"]).stdout)
    return "refused" if found["doubt"] else "right" if found["samples"] == samples else "wrong"


def main() -> None:
    counts: Counter[tuple[float, str]] = Counter()
    for write in layouts():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            samples = write()
            counts.update((margin, outcome(samples, margin)) for margin in MARGINS)
    print("| margin | right | refused | wrong |\n| --- | --- | --- | --- |")
    for margin in MARGINS:
        print(f"| {margin} | {counts[margin, 'right']} | {counts[margin, 'refused']} | {counts[margin, 'wrong']} |")


if __name__ == "__main__":
    main()
