"""What the tests share."""

import json
import math
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np

REPOSITORY = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "h5convert"]


def write(path, datasets, attrs=None, **options):
    """An HDF5 file of these datasets, by their paths. `options` go to each one that has an axis."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **(options if np.ndim(values) else {}))
        file.attrs.update(attrs or {})
    return path


def cli(*arguments, code=0, **options):
    """Run the real command. It must exit with `code` (None: any), and never with a traceback."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, errors="replace", timeout=120, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert "error: unexpected" not in done.stderr, done.stderr
    assert code in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def invoke(*arguments, code=0):
    """The same in this process, which saves its start."""
    from typer.testing import CliRunner

    from h5convert.cli.app import app

    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert "Traceback" not in done.stderr, done.stderr
    assert "error: unexpected" not in done.stderr, done.stderr
    assert done.exit_code == code, done.output
    return done


def cli_json(*arguments, code=0):
    return json.loads(invoke(*arguments, "--json", code=code).stdout)


def published(out):
    """The bytes of every file of an output, apart from the writer's hidden folder."""
    files = (path for path in Path(out).rglob("*") if path.is_file() and ".h5convert" not in path.parts)
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in files}


def meaning(bits, exponent, mantissa):
    """A float's value by the book. E4M3 alone has no infinity, and one NaN of each sign."""
    sign, power, fraction = bits >> exponent + mantissa, (bits >> mantissa) % 2**exponent, bits % 2**mantissa
    if power == 2**exponent - 1 and (exponent != 4 or fraction == 7):
        return math.nan if fraction else (-1) ** sign * math.inf
    scale = max(power, 1) - (2 ** (exponent - 1) - 1) - mantissa
    return (-1) ** sign * math.ldexp(fraction + bool(power) * 2**mantissa, scale)
