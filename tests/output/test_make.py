"""Real Make, driven by the manifest and the depfile."""

import itertools
import os
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import COMMAND, write

from h5convert import H5ConvertError, ShardDataset, convert
from h5convert.events import Listener

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("make"), reason="needs make")]


def source(path, value=0):
    return write(path, {"x": np.full(4, value)})


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    recipe = f"{shlex.join(COMMAND)} convert raw -o shards --depfile shards.d"
    Path("Makefile").write_text(f"shards/manifest.json:\n\t{recipe}\n-include shards.d\n")
    source("raw/1.h5", 1)
    source("raw/2.h5", 2)


def build(sources="raw", out="shards", **options):
    """The recipe, without its start-up time."""
    return convert(sources, out, depfile="shards.d", jobs=1, **options)


def make(*arguments):
    done = subprocess.run(["make", *arguments], capture_output=True, text=True, errors="replace")
    assert done.returncode in ((0, 1) if "--question" in arguments else (0,)), done.stderr
    assert "***" not in done.stderr, done.stderr
    return done


def satisfied(*goal):
    time.sleep(0.02)  # file times advance in ticks, so let what follows be later than what came before
    return make("--question", *goal).returncode == 0


def values():
    return ShardDataset("shards").column("x")[::4].tolist()


def test_the_life_of_a_build():
    assert "wrote 1 npy shard" in make().stdout
    assert (satisfied(), values()) == (True, [1, 2])
    assert "h5convert" not in make().stdout

    Path("raw/1.h5").touch()
    assert "wrote 0 npy shards" in make().stdout
    assert satisfied()

    source("raw/more/3.h5", 3)
    make()
    assert (satisfied(), values()) == (True, [1, 2, 3])

    os.unlink("raw/2.h5")
    make()
    assert (satisfied(), values()) == (True, [1, 3])


@pytest.mark.parametrize("sources", ["raw", "raw/*/*.h5", "raw/**/*.h5"])
@pytest.mark.parametrize("arrival", ["raw/a/4.h5", "raw/empty/4.h5", "raw/new/4.h5"])
def test_a_source_may_arrive_in_any_folder_that_is_searched(sources, arrival):
    source("raw/a/3.h5")
    os.mkdir("raw/empty")
    build(sources)
    assert satisfied()
    source(arrival)
    assert not satisfied()


def test_a_file_that_is_no_source_costs_one_quick_run():
    build()
    assert satisfied()
    before = os.stat("shards.d")
    Path("raw/notes.txt").write_text("hello")
    assert not satisfied()
    assert build().up_to_date
    assert satisfied()
    assert os.stat("shards.d").st_mtime_ns == before.st_mtime_ns


def test_an_output_inside_the_source_folder_settles():
    build(".")
    assert satisfied()
    build("raw", "raw/shards")
    assert satisfied("raw/shards/manifest.json")


def test_a_linked_file_is_a_prerequisite():
    source("elsewhere/part.h5", 7)
    with h5py.File("raw/3.h5", "w") as file:
        file["x"] = h5py.ExternalLink("../elsewhere/part.h5", "x")
    build()
    assert satisfied()
    source("elsewhere/part.h5", 8)
    assert not satisfied()


NAMES = ["a b", "a#b", "a:b", "a[1]", "a[b", "a%b", "a$b", "a=b", "a;b", "a*b", "a\\b", "a|b", "a(b)", "é'\"", "a\tb"]


@pytest.mark.parametrize("name", NAMES)
def test_awkward_source_names(name):
    path = source(Path("raw", name, f"{name}.h5"))
    build()
    assert satisfied()
    assert make("--question").stderr == ""
    path.touch()
    assert not satisfied()
    build()
    assert satisfied()
    shutil.rmtree(path.parent)
    assert not satisfied()


@pytest.mark.parametrize(("out", "target"), [("./my shards/", r"my\ shards"), ("a#1", r"a\#1"), ("a$b", "a$$b")])
def test_awkward_output_names(out, target):
    Path("Makefile").write_text(f"{target}/manifest.json:\n\tfalse\n-include shards.d\n")
    build(out=out)
    assert satisfied()
    Path("raw/1.h5").touch()
    assert not satisfied()


@pytest.mark.parametrize("updating", [False, True], ids=["fresh", "update"])
def test_make_misses_nothing_after_an_interruption_at_any_step(updating, monkeypatch):
    replace = os.replace

    def interrupting(*paths):
        if next(steps) == step:
            raise KeyboardInterrupt
        replace(*paths)

    for step in itertools.count():
        shutil.rmtree("shards", ignore_errors=True)
        Path("shards.d").unlink(missing_ok=True)
        Path("raw/3.h5").unlink(missing_ok=True)
        if updating:
            build()
            assert satisfied()
        source("raw/3.h5", 3)
        steps = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", interrupting)
            try:
                build()
                break
            except KeyboardInterrupt:
                pass
        if satisfied():  # then the output is whole, and Make knows all that it depends on
            assert values() == [1, 2, 3]
            source("raw/3.h5", 4)
            assert not satisfied(), f"interrupted at step {step}"
    assert step > 5


def test_make_finishes_an_interrupted_build():
    class Interrupt(Listener):
        def begin(self, step, total, unit):
            if step == "statistics":
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(stats="x", listener=Interrupt())
    assert "wrote 0 npy shards and reused 1" in make().stdout
    assert (satisfied(), values()) == (True, [1, 2])


def test_a_source_that_changes_after_it_was_read_is_not_missed():
    class Change(Listener):
        def begin(self, step, total, unit):
            if step == "statistics":
                source("raw/1.h5", 5)

        def warn(self, message):
            pass

    try:
        build(stats="x", listener=Change())
    except H5ConvertError as error:
        assert "1.h5" in str(error)
    assert not satisfied()


@pytest.mark.parametrize("option", ["check", "dry_run"])
def test_looking_writes_no_depfile(option):
    build(**{option: True})
    assert not os.path.exists("shards.d")


@pytest.mark.parametrize("beside", ["raw.sh", "raw.c", "raw/1.h5.sh", "plain.sh"])
def test_no_built_in_rule_takes_a_source_for_its_target(beside):
    source("plain", 3)
    build(["raw", "plain"])
    time.sleep(0.02)
    Path(beside).write_text("not data")
    build(["raw", "plain"])
    assert satisfied()


@pytest.mark.parametrize("name", ["train.h5 (1)", "a(b).h5", "a (1).h5", "(a).h5"])
def test_brackets_do_not_name_an_archive(name):
    source(f"raw/{name}")
    build()
    assert satisfied()
    source(f"raw/{name}", 5)
    assert not satisfied()


@pytest.mark.filterwarnings("ignore:.*dangling")
@pytest.mark.parametrize("target", ["parts/later.h5", "a b, (c)#.h5"])
def test_the_arrival_of_a_dangling_links_target_is_noticed(target):
    source("/".join(["waiting", target]))  # older than the output, as a download that keeps its time is
    with h5py.File("raw/1.h5", "r+") as file:
        file["y"] = h5py.ExternalLink(f"../{target}", "x")
    build()
    assert satisfied()
    os.renames(f"waiting/{target}", target)
    assert not satisfied()


def test_an_edited_transform_is_noticed():
    Path("prep.py").write_text("def same(sample):\n    return sample\n")
    build(transform="prep.py:same")
    assert satisfied()
    Path("prep.py").write_text("def same(sample):\n    return dict(sample)\n")
    assert not satisfied()


def test_with_sources_in_a_bucket_make_always_asks(s3, bucket):
    s3.upload(Path("raw"), bucket)
    build(bucket)
    assert not satisfied()
    assert build(bucket).up_to_date
