"""Every command and snippet in the README and the docs runs as written, and prints what the page shows.

`make transcripts` runs these tests with H5CONVERT_REWRITE set, which writes what they print into the pages.
"""

import os
import re
import runpy
import shlex
import sys

import inputs
import numpy as np
import pytest
from pages import PAGES, blocks, comparable, rewrite, run, transcripts
from support import REPOSITORY, cli_json
from torch.utils.data import ConcatDataset, DataLoader

import h5convert
from h5convert import ShardDataset

DOCS = REPOSITORY / "docs"


def assert_runs_as_shown(page, folder, bucket=None):
    found = transcripts(page, folder, bucket)
    if os.environ.get("H5CONVERT_REWRITE"):
        rewrite(page, found)
        return
    for block, printed in found:
        assert comparable(block, printed) == comparable(block, block.text), printed


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page.stem != "buckets"], ids=lambda page: page.stem
)
def test_a_page_runs_as_shown(page, tmp_path):
    assert_runs_as_shown(page, tmp_path)


def test_the_page_of_buckets_runs_as_shown(s3, bucket, tmp_path):
    inputs.raw(tmp_path / "raw", np.random.default_rng(0))
    s3.upload(tmp_path / "raw", f"{bucket}/raw")
    assert_runs_as_shown(DOCS / "guides/buckets.md", tmp_path, bucket)


@pytest.mark.parametrize(
    ("page", "word"), [("volumes", "mri.py"), ("volumes", "_corner"), ("signals", "breath"), ("text", "image_id")]
)
def test_a_recipe_has_at_most_ten_lines(page, word):
    (recipe,) = (
        each.text for each in blocks(DOCS / f"guides/{page}.md") if each.language == "python" and word in each.text
    )
    assert len([line for line in recipe.splitlines() if line and not line.startswith("#")]) <= 10


@pytest.mark.slow
def test_every_layout_gives_the_same_samples_when_linked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layouts = blocks(DOCS / "reference/selecting.md")[-1].text
    inputs.make_for(layouts, tmp_path)
    commands = [shlex.split(line)[1:] for line in layouts.splitlines() if line.startswith("h5convert convert")]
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


def test_the_reference_is_whole_and_up_to_date():
    reference = runpy.run_path(DOCS / "reference.py")
    documented = {name for names in reference["SECTIONS"].values() for name in names}
    assert documented == set(h5convert.__all__) - {"__version__"}
    for path, text in reference["pages"]().items():
        assert path.read_text() == text, "run `make docs`"


def test_the_links_of_the_readme_lead_somewhere():
    """`make docs` checks those of the other pages."""
    for file, anchor in re.findall(r"\]\(([^)#:]+)#?([^)]*)\)", PAGES[0].read_text()):
        assert (REPOSITORY / file).exists()
        assert not anchor or f"## {anchor.replace('-', ' ')}\n" in (REPOSITORY / file).read_text().lower()


def test_the_figures_of_the_readme_are_those_of_the_benchmarks():
    speed = re.search(r"(?s)## Speed\n.*?\n(\|.*?)\n\n", PAGES[0].read_text())[1]
    figures = re.findall(r"\| ([\d,.]+x?) (?=\|)", speed)
    published = (DOCS / "benchmarks.md").read_text()
    assert figures
    assert [figure for figure in figures if f" {figure} " not in published] == []


@pytest.mark.slow
def test_the_demo(tmp_path):
    assert "gave 2,000 shuffled samples" in run([sys.executable, DOCS / "examples/demo.py", "demo"], tmp_path)
