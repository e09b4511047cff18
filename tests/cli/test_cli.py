"""The command line: what it prints, where, and how it exits."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import COMMAND, cli, cli_json, invoke, write
from typer.testing import CliRunner

import h5convert
from h5convert.cli.app import app

CONVERT = ("convert", "raw", "-o", "out", "-j", "1")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(2):
        datasets = {"obs/image": np.full((30, 1000), number, "u1"), "label": np.arange(30), "classes": ["cat", "dog"]}
        write(f"raw/{number}.h5", datasets, {"license": "CC0"})
    Path("raw/README").write_text("hello")


def test_version():
    assert cli("--version").stdout == f"h5convert {h5convert.__version__}\n"


@pytest.mark.parametrize("command", ["convert", "inspect", "info", "verify", "bench"])
def test_help(command):
    assert command in invoke("--help").stdout
    assert {"--json", "--quiet", "--debug"} <= set(invoke(command, "--help").stdout.split())


def test_a_conversion_tells_the_roles_and_the_result():
    done = invoke(*CONVERT)
    assert done.stderr == "making one sample for each row\n"
    assert "60 samples in 2 segments from 2 files (1 other file ignored)" in done.stdout
    assert re.search(r"obs/image +uint8 +\(1000\) +field", done.stdout)
    assert re.search(r"classes .* side array", done.stdout)
    assert "out: wrote 3 npy shards and reused 0" in done.stdout
    assert invoke(*CONVERT).stdout == "out is up to date: 60 samples in 3 shards\n"


def test_check_and_the_reason_for_a_rebuild():
    assert "there is no output yet" in invoke(*CONVERT, "--check", code=1).stdout
    invoke(*CONVERT)
    assert "up to date" in invoke(*CONVERT, "--check").stdout
    Path("raw/1.h5").touch()
    assert "raw/1.h5 changed" in invoke(*CONVERT, "--check", code=1).stdout
    assert cli_json(*CONVERT, "--check", code=1)["reasons"] == ["raw/1.h5 changed"]
    assert "out is out of date: raw/1.h5 changed" in invoke(*CONVERT).stderr


def test_a_dry_run_prints_the_plan():
    for ending in ("would write 3 npy shards and reuse 0\n", "would write 0 npy shards and reuse 3\n"):
        plan = invoke(*CONVERT, "--dry-run").stdout
        assert "obs/image" in plan
        assert plan.endswith(ending)
        invoke(*CONVERT)


def test_json_is_one_object_alone():
    Path("raw/2.h5").touch()
    for written, reused in ((3, 0), (0, 3)):
        report = cli_json(*CONVERT, "--skip-bad")
        assert (report["samples"], report["shards_written"], report["shards_reused"]) == (60, written, reused)
        [skipped] = report["skipped"]
        assert (skipped["file"], skipped["path"], "empty" in skipped["reason"]) == ("2.h5", "", True)
    failure = cli_json(*CONVERT, code=2)
    assert (failure["exit_code"], "2.h5" in failure["error"]) == (2, True)


def test_quiet_leaves_only_warnings_and_errors():
    for arguments in (CONVERT, CONVERT, (*CONVERT, "--force"), ("info", "out"), ("verify", "out", "-j1")):
        assert invoke(*arguments, "--quiet").output == ""
    Path("raw/2.h5").touch()
    for flags, code, start in (((), 2, "error: "), (("--skip-bad",), 0, "warning: ")):
        done = invoke(*CONVERT, "-q", *flags, code=code)
        assert (done.stdout, done.stderr.startswith(start)) == ("", True)


def test_a_run_that_is_up_to_date_repeats_the_warnings_of_the_conversion():
    Path("raw/2.h5").touch()
    arguments = (*CONVERT, "--root", "obs", "--skip-bad", "-q")
    first = invoke(*arguments).stderr
    assert re.search(r"warning: .*2\.h5", first) and re.search(r"warning: .*outside --root", first)
    assert invoke(*arguments).stderr == invoke(*arguments, "--check").stderr == first
    with pytest.warns(h5convert.H5ConvertWarning) as caught:
        report = h5convert.convert("raw", "out", root="obs", skip_bad=True)
    assert report.up_to_date and "outside --root" in report.warnings[0]
    assert [f"warning: {each.message}" for each in caught] == first.splitlines()


def test_info(out):
    invoke("convert", "raw", "-o", out.name, "--shard-size", "20kb", "--stats", "label", "-j1")
    info = cli_json("info", out.name)
    image = info["fields"]["obs/image"]
    files = [path for path in (out / "obs/image").rglob("*") if path.is_file() and path.name != "zarr.json"]
    assert (info["samples"], info["source_files"], info["attrs"]) == (60, ["0.h5", "1.h5"], {"license": "CC0"})
    assert (image["dtype"], image["shape"], image["bytes"], image["shards"]) == ("uint8", [1000], 60000, len(files))
    assert image["stored_bytes"] == sum(path.stat().st_size for path in files)
    assert info["stats"]["label"]["mean"] == 14.5
    text = invoke("info", out.name).stdout
    for fact in ("60 samples", "obs/image", f"{len(files)} shards", "58.6 KiB", "0.h5, 1.h5", "license", "14.5"):
        assert fact in text
    files[0].unlink()
    assert f"{files[0]}: this shard is missing" in invoke("info", out.name, code=2).stderr


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1.5 GB", 1_500_000_000),
        ("64mb", 64_000_000),
        ("256MiB", 256 << 20),
        ("1G", 1 << 30),
        (".5 mib", 1 << 19),
        ("8.2MB", 8_200_000),
        ("4096", 4096),
    ],
)
def test_sizes_as_people_type_them(text, size):
    invoke(*CONVERT, "--shard-size", text)
    assert cli_json("info", "out")["options"]["shard_size"] == size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-f", "lable"], "Did you mean '/?label'"),
        (["-f", "obs/Image"], "Did you mean '/?obs/image'"),
        (["-f", "obz/image"], "Did you mean '/?obs/image'"),
        (["-f", "image"], "Did you mean '/?obs/image'"),
        (["--keep", "clases"], "Did you mean '/?classes'"),
        (["--root", "ob"], "Did you mean '/?obs'"),
        (["-f", "label:int65"], "int65"),
        (["--shard-size", "big"], "--shard-size 'big' is not a size"),
        (["--shard-size", "0"], "--shard-size '0' is not a size"),
        (["--memory", "-1G"], "--memory '-1G' is not a size"),
        (["--jobs", "0"], "--jobs must be at least 1"),
        (["--format", "parquet"], "--format takes npy or zarr"),
        (["--codec", "zstd"], "--format zarr"),
        (["--format", "zarr", "--codec", "zstd:99"], "level"),
        (["--fingerprint", "md5"], "stat or content"),
        (["--check", "--force"], "--check"),
        (["--shard-sise", "1M"], "--shard-size"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_mistakes_are_refused(arguments, message):
    done = invoke(*CONVERT, *arguments, code=2)
    assert re.search(message, done.stderr), done.stderr
    assert done.stdout == ""
    assert not os.path.exists("out")


@pytest.mark.parametrize("arguments", ["convert raw", "convert -o out", "info raw", "info absent", "verify raw"])
def test_incomplete_commands_are_refused(arguments):
    assert invoke(*arguments.split(), code=2).stdout == ""


def test_only_debug_shows_a_traceback():
    assert cli(*CONVERT, "-f", "absent", code=2).stderr.startswith("error: ")
    assert "Traceback" in CliRunner().invoke(app, [*CONVERT, "-f", "absent", "--debug"]).stderr


def test_a_reader_of_stdout_that_has_gone_is_not_taken_for_a_stale_output():
    invoke(*CONVERT)
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, *CONVERT, "--check"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert done.stderr == b""
    assert done.returncode != 1


def test_progress_without_a_terminal_is_plain_lines(limits):
    limits(progress_line=0)
    done = invoke(*CONVERT, "--shard-size", "20kb")
    assert re.search(r"^converting: \d+% of [\d.]+ KiB$", done.stderr, re.MULTILINE)
    assert not {"\r", "\x1b"} & set(done.stderr_bytes.decode())
    assert "%" not in done.stdout


@pytest.mark.parametrize("quiet", [False, True])
def test_progress_on_a_terminal_is_a_bar(quiet):
    termios = pytest.importorskip("termios")
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    script = "from h5convert import cli, limits; limits.LIMITS.progress_bar = 0; cli.main()"
    command = [sys.executable, "-c", script, *CONVERT, "--shard-size", "20kb", "--json", *["-q"] * quiet]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, check=True)
    os.write(terminal, b"$")
    shown = b""
    while not shown.endswith(b"$"):
        shown += os.read(screen, 4096)
    os.close(terminal)
    os.close(screen)
    assert json.loads(done.stdout)["samples"] == 60
    assert shown == b"$" if quiet else re.search(rb"\rconverting: +\d+%\|", shown)
