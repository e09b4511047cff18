"""Every command and snippet in the README and the docs runs as written."""

import os
import re
import runpy
import shlex
import signal
import socket
import subprocess
import sys
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import REPOSITORY, cli_json, invoke, write
from torch.utils.data import ConcatDataset, DataLoader

from h5convert import ShardDataset

pytestmark = pytest.mark.slow

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- needs [^\n]*-->\n)?```(\w+)\n(.*?)```", re.DOTALL)
PLAIN_COMMAND = re.compile(r"h5convert( +([\w@%+=:,./-]+|'[^']*'))+( +# .*)?")  # a shell would only split it


def blocks(page):
    found = BLOCK.findall(page.read_text())
    return [(language, code) for needs, language, code in found if not needs and language in ("sh", "python", "make")]


def make_sources(folder):
    """The files that the docs speak of."""
    rng = np.random.default_rng(0)

    def noise(*shape):
        return rng.integers(0, 200, shape, np.uint8)

    for name in ("cats", "dogs"):
        flat = {"image": noise(40, 3, 8, 8), "label": noise(40), "class_names": ["cat", "dog"]}
        write(folder / f"raw/{name}.h5", flat, compression="gzip")
    demos = {"mask/train": np.array([b"demo_0", b"demo_2"])}
    for number in range(3):
        demos |= {f"data/demo_{number}/obs/image": noise(20, 8, 8), f"data/demo_{number}/actions": noise(20, 7)}
    write(folder / "demos.h5", demos)
    steps = np.arange(30)
    write(folder / "replay.h5", {"obs": noise(30, 4), "terminals": steps % 10 == 9, "timeouts": steps == 4})
    write(folder / "packed.h5", {"states": noise(30, 4), "actions": noise(30, 2), "episodes": [0, 12, 30]})
    write(folder / "stacked.h5", {"obs": noise(5, 10, 4), "returns": noise(5)})
    write(folder / "steps.h5", {"obs": noise(11, 4), "actions": noise(10, 2)})
    captions = {"pixel_values": noise(4, 8, 8)}
    for split in ("train", "test"):
        captions |= {f"{split}/img_id": [3, 0, 1], f"{split}/category": ["a", "é", "long one"]}
    write(folder / "captions.h5", captions)
    with h5py.File(folder / "traces.h5", "w") as file:
        for number in range(5):
            file.create_dataset(f"data/trace_{number}", data=noise(60, 3)).attrs["magnitude"] = number / 2
    for number in range(3):
        write(folder / f"shots/{number}.h5", {"data": noise(3, 50, 20)})
        write(folder / f"scans/{number}.h5", {"kspace": noise(2, 6, 4 + number) * 1j, "mask": noise(4 + number)})
    with h5py.File(folder / "encoded.h5", "w") as file:
        images = file.create_dataset("image", (6,), h5py.vlen_dtype(np.uint8))
        for row in range(6):
            images[row] = np.frombuffer(zlib.compress(noise(8, 8) // (row + 1)), np.uint8)
    write(folder / "x.h5", {"x": noise(6, 8, 8, 3)})
    write(folder / "y.h5", {"y": noise(6, 1, 1, 1)})
    write(folder / "cells.loom", {"matrix": noise(10, 50)})
    write(folder / "frame.h5", {"df/table": np.zeros(9, [("index", "i8"), ("price", "f4")])})


def run(command, folder):
    """In a process group of its own, so that what a snippet starts in the background ends with it."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment["XDG_CACHE_HOME"] = str(folder / ".cache")
    environment.pop("MAKEFLAGS", None)
    with (folder / "log").open("w+") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read()
    assert process.wait() == 0, output
    return output


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_page_runs_as_written(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_sources(tmp_path)
    own_inputs = Path(__file__).with_name(f"inputs_{page.stem.lower().replace('-', '_')}.py")
    if own_inputs.exists():
        runpy.run_path(own_inputs)["make"](tmp_path)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    script = []
    for language, code in blocks(page):
        if language == "make":
            (tmp_path / "Makefile").write_text(code)
        elif language == "sh" and page.name != "README.md" and all(map(PLAIN_COMMAND.fullmatch, code.splitlines())):
            for line in code.splitlines():
                invoke(*shlex.split(line, comments=True)[1:])
        elif language == "sh":
            run(["bash", "-euc", code.replace("8786", port)], tmp_path)
        else:
            script.append(code)
    if script:
        run([sys.executable, "-c", "\n".join(script)], tmp_path)
    assert list(tmp_path.glob("*/manifest.json"))


def test_every_layout_gives_the_same_samples_when_linked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_sources(tmp_path)
    runpy.run_path(Path(__file__).with_name("inputs_layouts.py"))["make"](tmp_path)
    recipes = [code for language, code in blocks(REPOSITORY / "docs/layouts.md") if language == "sh"]
    commands = [shlex.split(line)[1:] for line in "".join(recipes).splitlines() if " convert " in line]
    copies, links, linked_fields = [], [], 0
    for *command, out in commands:
        for datasets, options in ((copies, [f"copied-{out}"]), (links, [f"linked-{out}", "--link"])):
            report = cli_json(*command, *options)
            datasets.append(ShardDataset(options[0], split="all"))
        linked_fields += len(report["linked"])
    assert linked_fields > len(commands)
    for start in ("fork", "spawn"):
        loader = DataLoader(ConcatDataset(links), None, collate_fn=dict, num_workers=1, multiprocessing_context=start)
        np.testing.assert_equal(list(loader), [dataset[row] for dataset in copies for row in range(len(dataset))])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_demo(tmp_path):
    assert "gave 2,000 shuffled samples" in run(
        [sys.executable, REPOSITORY / "docs/examples/demo.py", "demo"], tmp_path
    )


def test_the_example_learns(tmp_path):
    output = run([sys.executable, REPOSITORY / "docs/examples/train.py", "train"], tmp_path)
    losses = [float(loss) for loss in re.findall(r"loss ([0-9.]+)", output)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 4
