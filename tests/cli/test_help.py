"""The command's manners: help, completion, and syntax errors."""

import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import h5convert
from h5convert.cli.app import app

COMMANDS = ("inspect", "convert", "info", "show", "verify", "bench")


def invoke(*arguments, **options):
    return CliRunner().invoke(app, arguments, prog_name="h5convert", catch_exceptions=False, **options)


def command(name):
    return typer.main.get_command(app).get_command(None, name)


def help_text(*arguments):
    return invoke(*arguments, "--help", terminal_width=78).stdout  # what click leaves of 80 columns


def test_each_command_is_listed_with_a_whole_sentence():
    text = help_text()
    assert max(map(len, text.splitlines())) < 80
    for name in COMMANDS:
        assert re.search(rf"^  {name} +[A-Z].*[a-z]\.$", text, re.MULTILINE), name


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_80_columns_and_has_every_option_whole(name):
    text = help_text(name)
    assert max(map(len, text.splitlines())) < 80
    without_spaces = "".join(text.split())
    for parameter in command(name).params:
        assert "".join(parameter.help.split()) in without_spaces
    headings = re.findall(r"^(\w[\w ]*):$", text, re.MULTILINE)
    assert (headings[0], headings[-2:]) == ("Arguments", ["Messages", "Examples"])


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_in_the_help_parse(name):
    for example in command(name).epilog.strip().splitlines():
        words = shlex.split(example, comments=True)
        assert words[:2] == ["h5convert", name]
        assert command(name).make_context(name, words[2:]).params


def test_the_short_help_of_convert_has_a_few_real_options_and_three_examples():
    text = invoke("convert", "-h", terminal_width=78).stdout
    named = set(re.findall(r"(?<= )--?[a-z][a-z-]*", text))
    assert (
        {"-o", "-f"} < named < {"--help", *(spelling for each in command("convert").params for spelling in each.opts)}
    )
    assert text.count("\n  h5convert convert ") == 3
    assert len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) < 80


def test_each_option_of_convert_is_a_keyword_and_the_other_way_round():
    options = {each.name for each in command("convert").params} - {"json", "quiet", "debug"}
    assert options == set(inspect.signature(h5convert.convert).parameters) - {"executor", "listener"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convert raw -o out --json --shard-sise 1M", "--shard-size"),
        ("convert raw -o out --jobs many --json", "many"),
        ("convert raw --json -o", "-o"),
        ("info --json", "OUT"),
        ("convrt raw --json", "Did you mean 'convert'"),
        ("--json info out", "--json"),
    ],
)
def test_a_syntax_error_is_a_json_object_too(arguments, message):
    done = invoke(*arguments.split())
    printed = json.loads(done.stdout)
    assert (done.exit_code, printed["exit_code"]) == (2, 2)
    assert message in printed["error"]
    assert message in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
def test_completion_in_bash():
    script = r"""
    eval "$(h5convert --show-completion)"
    complete_line() {
        COMP_WORDS=("$@") && COMP_CWORD=$(($# - 1))
        _h5convert_completion h5convert && echo ${COMPREPLY[@]}
    }
    complete_line h5convert in
    complete_line h5convert convert raw --sh
    complete_line h5convert convert --format ''
    complete -p h5convert
    """
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True, check=True)
    commands, options, choices, rule = done.stdout.splitlines()
    assert (commands, options, choices) == ("inspect info", "--shuffle --shard-size", "npy zarr")
    assert "-o default" in rule  # so file names complete as ever


def test_help_loads_no_large_library():
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import h5convert.cli as c; c.main()"
    loaded = set(subprocess.check_output([sys.executable, "-c", script, "convert", "--help"], text=True).split())
    assert loaded.isdisjoint({"numpy", "h5py", "matplotlib", "rich", "tqdm", "tomllib"})
