"""The command line in this process, for the tests of layouts."""

import json
import re
import shlex

import numpy as np
from support import invoke

from h5convert import ShardDataset

equal = np.testing.assert_array_equal


def run(*arguments, code=0):
    return invoke(*arguments, "--jobs", "1", code=code)


def inspected(*arguments, code=0):
    return json.loads(run("inspect", *arguments, "--json", code=code).stdout)


def converted(*arguments, out="shards", split=None):
    """The output, checked against its sources, and all that was printed."""
    done = run("convert", *arguments, "-o", out)
    run("verify", out, "--source")
    return ShardDataset(out, split=split), done.output


def refusal(*arguments):
    return run("convert", *arguments, "-o", "shards", code=2).stderr


def accepted(message):
    """The names with which a refusal offers to go on."""
    names = re.findall(r"--accept '?([\w/]+)", message)
    assert names, message
    return list(dict.fromkeys(names))


def as_suggested(reading):
    """The output of the line that `inspect` prints for a reading."""
    for command in reading["command_line"].split(" && "):
        run(*shlex.split(command)[1:])
    ds = ShardDataset("shards", split="all")
    assert len(ds) == reading["samples"]
    assert list(ds.fields) == list(reading["fields"])
    return ds
