"""Groups and lookups.

The lookup has 10,000 samples that point into a table of 2,000 images. It is set against the same field stored for each
sample, in shuffled batches of 128 from a warm cache. The split is of 10 million rows, each of one of 100,000 patients,
in no order. It is timed as a whole process that opens the output and splits it, and its memory is that process's peak.
"""

import functools
import sys
from collections.abc import Iterator

from benchmarks import workloads
from benchmarks.loading import rates_of
from benchmarks.measure import Row, Setup, agree, in_turns, more, peak_memory, run
from h5convert import ShardDataset, ShardLoader, convert

SPLIT = "import sys, h5convert; h5convert.ShardDataset(sys.argv[1]).split([0.8, 0.2], by='patient')"


def lookup(setup: Setup) -> Iterator[Row]:
    source = workloads.questions(setup.data)
    for format in ("npy", "zarr"):
        with setup.output("lookup", on_disk=True) as looked_up, setup.output("stored", on_disk=True) as stored:
            convert(source, looked_up, fields=["x=images[image_id]", "label"], format=format)
            convert(source, stored, fields=["x", "label"], format=format)
            sides = ShardDataset(looked_up), ShardDataset(stored)
            agree(*(side.take([7, 9000, 7])["x"] for side in sides), "the stored field")
            rates = rates_of([ShardLoader(side, 128) for side in sides], 4 * setup.repeat, looked_up, stored)
        yield more(f"a lookup in {format}, against the field stored for each sample", *rates, 0.9)


def split_by_group(setup: Setup) -> Iterator[Row]:
    out = setup.converted(workloads.visits(setup.data), fields="patient")
    command = [sys.executable, "-c", SPLIT, out]
    found = in_turns({each: functools.partial(each, command) for each in (run, peak_memory)}, setup.repeat, out)
    yield Row("the time of a split by group", found[run], " s", most=10)
    yield Row("its memory", found[peak_memory], " MiB", most=500)


BENCHMARKS = [lookup, split_by_group]
