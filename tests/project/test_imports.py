"""Who may import what, and who may touch a file."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest
from support import REPOSITORY, write

from h5convert import convert

PACKAGE = REPOSITORY / "h5convert"
FOUNDATIONS = {"errors", "limits", "events", "common", "storage"}
CONTRACT = FOUNDATIONS | {"format", "model"}
WRITER = CONTRACT | {"plan", "hdf5", "output", "execute"}
MAY_IMPORT = {
    "errors": set(),
    "events": {"errors"},
    "common": {"errors", "limits"},
    "storage": FOUNDATIONS,
    "format": FOUNDATIONS,
    "model": CONTRACT,
    "reader": CONTRACT,
    "plan": CONTRACT,
    "hdf5": CONTRACT | {"plan"},
    "output": CONTRACT | {"hdf5"},
    "execute": WRITER | {"__version__"},
    "layouts": WRITER,
    "pipeline": WRITER | {"reader"},
    "commands": WRITER | {"reader", "layouts", "pipeline"},
}
HOMES = {
    "h5py": ("hdf5/", "commands/bench/baseline.py"),
    "hdf5plugin": ("hdf5/",),
    "zarr": ("format/zarr_metadata.py",),
    "torch": ("reader/torch/", "commands/bench/"),
    "typer": ("cli/",),
    "tqdm": ("cli/",),
    "distributed": ("execute/cluster.py",),
    "obstore": ("storage/objects/",),
    "botocore": ("storage/objects/settings.py",),
    **dict.fromkeys(["xarray", "cftime"], ("model/clocks.py",)),
    "matplotlib": ("commands/show/",),
    # Only between our own processes and into a hash, never for what a file holds.
    "pickle": ("reader/workers.py", "reader/transport.py", "storage/objects/helper.py", "model/state.py"),
    **dict.fromkeys(["shutil", "tempfile", "mmap", "fcntl"], ("storage/",)),
}
FILE_CALL = re.compile(
    r"open|Path|io\.(open|FileIO)|np\.(load|save|memmap|fromfile)"
    r"|os\.path\.(getsize|getmtime|samefile)"
    r"|os\.(open|[lf]?stat|listdir|scandir|walk|mkdir|makedirs|rmdir|remove|unlink|rename|replace)"
    r"|os\.(link|symlink|readlink|utime|chmod|fsync|pread|access|statvfs)"
)


def nodes(*kinds):
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, kinds):
                yield path.relative_to(PACKAGE).as_posix(), node


def imported_by(node):
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    return [(prefix + alias.name).split(".") for alias in node.names]


@pytest.fixture(scope="module")
def imports():
    return [(file, name) for file, node in nodes(ast.Import, ast.ImportFrom) for name in imported_by(node)]


@pytest.fixture(scope="module")
def calls():
    return [(file, ast.unparse(node.func)) for file, node in nodes(ast.Call)]


def test_subjects_import_only_downwards(imports):
    wrong = [
        (file, ".".join(name))
        for file, name in imports
        if name[0] == "h5convert" and name[1:]
        for subject in [file.partition("/")[0].removesuffix(".py")]
        if subject in MAY_IMPORT and name[1] not in {subject, *MAY_IMPORT[subject]}
    ]
    assert wrong == []


def test_there_is_no_import_cycle(imports):
    """Not even through an import inside a function, or one that is only for type annotations."""

    def file_of(name):
        stem = "/".join(name[1:])
        files = [f"{stem}.py", f"{stem}/__init__.py"]
        return next((file for file in files if (PACKAGE / file).is_file()), None) or file_of(name[:-1])

    graph = {}
    for file, name in imports:
        if name[0] == "h5convert" and name[1:] not in ([], ["__version__"]) and file != "__init__.py":
            graph.setdefault(file, set()).update({file_of(name)} - {file})
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises CycleError, which names the files
    assert order.index("errors.py") < order.index("commands/convert.py")


@pytest.mark.parametrize("subject", ["hdf5", "reader"])
def test_there_is_no_cycle_among_the_folders_of_a_subject(imports, subject):
    graph = {}
    for file, name in imports:
        if name[:2] == ["h5convert", subject] and file.startswith(f"{subject}/"):
            folder = file.split("/")[1]
            graph.setdefault(folder, set()).update({name[2]} - {folder})
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= 5  # raises CycleError


def test_each_library_has_its_home(imports):
    assert [(file, name) for file, name in imports if not file.startswith(HOMES.get(name[0], ""))] == []


def test_only_storage_touches_the_file_system(calls):
    allowed = ("storage/", "format/libblosc.py")  # which looks for a C library, and not for data
    assert [(file, name) for file, name in calls if FILE_CALL.fullmatch(name) and not file.startswith(allowed)] == []


def test_only_the_command_line_prints_and_nothing_evaluates(calls):
    assert [file for file, name in calls if name == "print" and not file.startswith("cli/")] == []
    assert [file for file, name in calls if name in ("eval", "exec")] == []


def modules_after(statement, **options):
    script = f"import sys\ntry:\n    {statement}\nfinally:\n    print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True, **options).split())


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import h5convert", {"numpy", "h5py", "zarr", "typer", "torch"}),
        ("from h5convert import ShardDataset, Windows", {"h5py", "zarr", "typer", "torch", "obstore"}),
        ("import h5convert.commands.steps, h5convert.commands.verify", {"zarr", "typer", "torch", "distributed"}),
    ],
)
def test_what_an_import_loads(statement, absent):
    assert absent & modules_after(statement) == set()


def test_a_run_with_nothing_to_do_imports_neither_numpy_nor_h5py(tmp_path):
    convert(write(tmp_path / "a.h5", {"x": [1]}), tmp_path / "out", stats="x")
    statement = "sys.argv[1:] = 'convert a.h5 -o out --stats x'.split(); from h5convert.cli import main; main()"
    assert {"numpy", "h5py"} & modules_after(statement, cwd=tmp_path) == set()


def test_no_class_or_type_alias_has_the_name_of_another():
    homes = {}
    for path in (REPOSITORY / "h5convert").rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            targets = [each.id for each in getattr(node, "targets", ()) if isinstance(each, ast.Name)]
            for name in [node.name] if isinstance(node, ast.ClassDef) else targets:
                if re.fullmatch(r"_?[A-Z][a-z]\w*", name):
                    homes.setdefault(name, set()).add(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
