"""`make demo` recovers from a set-up that failed. A shell script plays Python."""

import shutil
import subprocess

import pytest
from support import REPOSITORY

# Without Debian's python3-venv, the environment gets its interpreter, and then fails for want of pip.
PYTHON = """#!/bin/sh
case "$1 $2" in
"-m venv") mkdir -p .venv/bin && cp "$0" .venv/bin/python && test -e ensurepip && cp "$0" .venv/bin/pip ;;
"-m pip") test -e .venv/bin/pip ;;
*demo.py*) touch shown ;;
esac
"""


@pytest.mark.skipif(not shutil.which("make"), reason="needs Make")
def test_the_demo_runs_once_the_cause_of_a_failed_set_up_is_mended(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(REPOSITORY / name, tmp_path)
    (tmp_path / "python").write_text(PYTHON)
    (tmp_path / "python").chmod(0o755)
    make = ["make", "demo", "PYTHON=./python", "VENV=.venv"]

    assert subprocess.run(make, cwd=tmp_path).returncode
    (tmp_path / "ensurepip").touch()
    subprocess.run(make, cwd=tmp_path, check=True)
    assert (tmp_path / "shown").exists()
