"""The command line in this process, for the tests of layouts."""

import json
import shlex

import numpy as np
from typer.testing import CliRunner

from h5convert import ShardDataset
from h5convert.cli.app import app

equal = np.testing.assert_array_equal


def run(*arguments, code=0):
    done = CliRunner().invoke(app, [*map(str, arguments), "--jobs", "1"], catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done


def inspected(*arguments, code=0):
    return json.loads(run("inspect", *arguments, "--json", code=code).stdout)


def converted(*arguments, out="shards"):
    """The output, checked against its sources, and all that was printed."""
    done = run("convert", *arguments, "-o", out)
    run("verify", out, "--source")
    return ShardDataset(out), done.output


def refusal(*arguments):
    return run("convert", *arguments, "-o", "shards", code=2).stderr


def as_suggested(reading):
    """The output of the line that `inspect` prints for a reading."""
    for command in reading["command_line"].split(" && "):
        run(*shlex.split(command)[1:])
    ds = ShardDataset("shards")
    assert len(ds) == reading["samples"]
    assert list(ds.fields) == list(reading["fields"])
    return ds
