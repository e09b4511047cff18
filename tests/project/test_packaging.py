"""A wheel and a git URL each install, and work outside the checkout."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import REPOSITORY, write

pytestmark = pytest.mark.slow

PIP = [sys.executable, "-m", "pip", "--quiet"]
OUTPUTS = ("out", "out.zarr")
READ = f"import h5convert; print(h5convert.__file__, *(h5convert.ShardDataset(out).column('x') for out in {OUTPUTS}))"


def from_git(project):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "all"]):
        subprocess.run(["git", *identity, *command], cwd=project, check=True, capture_output=True)
    return f"git+{project.as_uri()}"


def from_a_wheel(project):
    subprocess.run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", project, project], check=True)
    return next(project.glob("*.whl"))


@pytest.mark.parametrize("packaged", [from_git, from_a_wheel])
def test_an_install_converts_and_reads(tmp_path, packaged):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(REPOSITORY / "h5convert", project / "h5convert", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, project)
    subprocess.run(
        [*PIP, "install", "--no-deps", "--no-compile", "--no-build-isolation", "--target", site, packaged(project)],
        check=True,
    )
    write(tmp_path / "a.h5", {"x": np.arange(3)})

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    for out in OUTPUTS:
        subprocess.check_output([site / "bin/h5convert", "convert", "a.h5", "-o", out], **elsewhere)
    assert (
        subprocess.check_output([sys.executable, "-c", READ], **elsewhere)
        == f"{site}/h5convert/__init__.py [0 1 2] [0 1 2]\n"
    )
    assert (site / "h5convert/py.typed").exists()
