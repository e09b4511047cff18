import compileall
import contextlib
import gc
import importlib.util
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from tuning import TINY

from h5convert.limits import LIMITS, limited

pytest_plugins = ["buckets"]

HAS_TORCH = importlib.util.find_spec("torch") is not None
NEEDS_TORCH = re.compile(r"^(from|import) (torch|lightning|accelerate|transformers|jax)\b", re.MULTILINE)

# A test file that runs as a script finds `support` too, and every new process finds `sitecustomize`.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))

# The tests take every core, so numpy's idle threads would only spin. torch keeps its own: a fork must survive them.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
gc.set_threshold(50_000)  # the libraries of the tests have millions of objects, and each full collection walks them


def pytest_configure(config):
    """Hundreds of tests start the command. Where Python may write no bytecode, each would compile it all anew."""
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(Path(__file__).parent.parent / "h5convert", quiet=2)
        subprocess.run([sys.executable, "-c", "import h5convert.format.kernel"], check=True)  # compiles it, once


def pytest_collection_modifyitems(items):
    """Tests that need an S3 server are slow, as are those that are marked so. Those marked `torch` need it."""
    for item in items:
        if "s3" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        if not HAS_TORCH and item.get_closest_marker("torch"):
            item.add_marker(pytest.mark.skip("needs torch"))


def pytest_ignore_collect(collection_path):
    """`make test-newest` has no torch, and so passes over the files that use it."""
    if not HAS_TORCH and collection_path.name.startswith("test_") and collection_path.suffix == ".py":
        return bool(NEEDS_TORCH.search(collection_path.read_text())) or None
    return None


@pytest.fixture(scope="module", autouse=True)
def frozen_libraries():
    """Keeps what is imported by now from later collections, which after a fork would copy every page of it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["npy", "zarr"])
def out(request, tmp_path):
    """An output path, once for each format."""
    return tmp_path / ("out.zarr" if request.param == "zarr" else "out")


@pytest.fixture
def limits():
    """`limits(name=value)` changes tuning values until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda **changes: stack.enter_context(limited(replace(LIMITS, **changes)))


@pytest.fixture
def tiny_tuning(limits):
    """Every block, batch and cache is tiny."""
    limits(**vars(TINY))


@pytest.fixture(params=["default", pytest.param("tiny", marks=pytest.mark.slow)])
def tuning(request):
    """Runs a test once as shipped, and among the slow tests once more with tiny blocks."""
    if request.param == "tiny":
        request.getfixturevalue("tiny_tuning")


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_conversions():
    """Forks of this large process, and waits for the disk, cost more than most tests. The real command has both."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("h5convert.execute.pools.usable_cpus", lambda: 1)  # unless a test gives `jobs`
        patch.setattr(os, "fsync", lambda descriptor: None)  # it matters to a power cut, and not to a kill
        yield
