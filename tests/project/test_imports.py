"""Who may import what."""

import ast
import subprocess
import sys

import pytest
from support import REPOSITORY

PACKAGE = REPOSITORY / "h5convert"
FOUNDATIONS = {"errors", "events", "common", "storage"}
CONTRACT = FOUNDATIONS | {"format"}
MAY_IMPORT = {
    "errors": set(),
    "events": {"errors"},
    "common": {"errors"},
    "storage": FOUNDATIONS,
    "format": FOUNDATIONS,
    "model": CONTRACT,
    "reader": CONTRACT | {"model"},
    "plan": CONTRACT | {"model"},
    "hdf5": CONTRACT | {"model", "plan"},
}
HOMES = {
    "h5py": ("hdf5/",),
    "hdf5plugin": ("hdf5/",),
    "zarr": ("format/zarr_metadata.py",),
    "torch": ("reader/torch/", "reader/loader", "commands/bench"),
    "typer": ("cli/",),
    "tqdm": ("cli/",),
    "distributed": ("execute/cluster.py",),
    "obstore": ("storage/",),
}


def nodes(*kinds):
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, kinds):
                yield path.relative_to(PACKAGE).as_posix(), node


def imports():
    for file, node in nodes(ast.Import, ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((file, (prefix + alias.name).split(".")) for alias in node.names)


def test_layers_import_only_downwards():
    wrong = [
        (file, ".".join(name))
        for file, name in imports()
        if name[0] == "h5convert" and name[1:]
        for layer in [file.partition("/")[0].removesuffix(".py")]
        if layer in MAY_IMPORT and name[1] not in {layer, *MAY_IMPORT[layer]}
    ]
    assert wrong == []


def test_each_library_has_its_home():
    assert [(file, name) for file, name in imports() if not file.startswith(HOMES.get(name[0], ""))] == []


def test_only_the_command_line_prints_and_the_plan_opens_nothing():
    calls = [(file, node.func.id) for file, node in nodes(ast.Call) if isinstance(node.func, ast.Name)]
    assert [file for file, name in calls if name == "print" and not file.startswith("cli/")] == []
    assert [file for file, name in calls if name == "open" and file.startswith("plan/")] == []
    assert [file for file, name in calls if name in ("eval", "exec")] == []


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import h5convert", {"numpy", "h5py", "zarr", "typer", "torch"}),
        ("from h5convert import ShardDataset, Windows", {"h5py", "zarr", "typer", "torch"}),
        ("import h5convert.commands.convert, h5convert.commands.verify", {"zarr", "typer", "torch", "distributed"}),
    ],
)
def test_what_an_import_loads(statement, absent):
    loaded = subprocess.check_output([sys.executable, "-c", f"{statement}; import sys; print(*sys.modules)"], text=True)
    assert absent & set(loaded.split()) == set()
