"""A transformed output is up to date only while everything that decides the transform's results stays the same."""

import functools
import importlib
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import COMMAND, cli_json, write

from h5convert import H5ConvertError, ShardDataset, ShardLoader, convert

pytestmark = pytest.mark.slow

X = np.arange(24, dtype="i8").reshape(4, 6)
NAMES = ["prep.py:scale", "prep:scale"]
IMPORTS = "import functools, os, pathlib\nimport numpy as np\n"
needs_make = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The current folder, whose modules can be imported and are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    write("raw.h5", {"x": X})
    yield
    forget_modules()


def forget_modules():
    for name in [name for name in sys.modules if name.partition(".")[0] in ("prep", "helper", "deeper", "tools")]:
        del sys.modules[name]


def save(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"{text}\n")
    importlib.invalidate_caches()


def save_prep(factor, top=""):
    """prep.py, whose `scale` multiplies by the expression `factor`."""
    save("prep.py", f"{IMPORTS}{top}\ndef scale(sample):\n    return {{'x': sample['x'] * ({factor})}}")


def prep():
    return importlib.import_module("prep")


def run(transform, **options):
    return convert("raw.h5", "out", transform=transform, jobs=1, **options)


def assert_stored(expected):
    np.testing.assert_array_equal(ShardDataset("out").column("x"), expected, strict=True)


def assert_converts_once(transform, expected, **options):
    assert not run(transform, **options).up_to_date
    assert_stored(expected)
    again = run(transform, **options)
    assert again.up_to_date, again.reasons


@pytest.mark.parametrize(
    ("expression", "first", "second"),
    [
        ("x[SETTING]", slice(0, 2), slice(2, 4)),
        ("x.astype(SETTING)", np.dtype("f4"), np.dtype("i2")),
        ("x.astype(SETTING)", np.float32, np.int16),
        ("x[list(SETTING)]", range(2), range(3)),
        ("x * SETTING", 2, 2.0),
        ("SETTING(x)", np.square, np.negative),
        ("x * len(SETTING.name)", Path("ab"), Path("abc")),
        ("x * sum(SETTING)", {1, 2}, {1, 3}),
    ],
    ids=["slice", "dtype", "type", "range", "equal numbers", "function", "path", "set"],
)
def test_a_global_of_any_type_is_watched(expression, first, second):
    save("prep.py", f"def cut(sample):\n    x = sample['x']\n    return {{'x': {expression}}}")
    for prep().SETTING in (first, second):
        assert_converts_once(prep().cut, np.stack([prep().cut({"x": x})["x"] for x in X]))


STATES = {  # what prep.py defines, an expression that gives 2, and a statement after which it gives 3
    "appended list": ("K = [2]", "sum(K)", "K.append(1)"),
    "list that it appends to and reads": (
        "K = [2]\ndef k():\n    K.append(0)\n    K.pop()\n    return K[0]",
        "k()",
        "K[0] = 3",
    ),
    "array changed in place": ("K = np.zeros(5000, int); K[2500] = 2", "K.sum()", "K[2500] = 3"),
    "instance": ("class C: pass\nc = C(); c.k = 2", "c.k", "c.k = 3"),
    "class attribute": ("class C:\n    k = 2", "C.k", "C.k = 3"),
    "inherited attribute": ("class B:\n    k = 2\nclass C(B): pass\nc = C()", "c.k", "B.k = 3"),
    "method": ("K = 2\nclass C:\n    def k(self):\n        return K", "C().k()", "K = 3"),
    "left out of the pickle": (
        "class C:\n    def __getstate__(self):\n        return {}\nc = C(); c.k = 2",
        "c.k",
        "c.k = 3",
    ),
    "borrowed method": ("import helper\nclass C:\n    __call__ = staticmethod(helper.k)", "C()()", "helper.K = 3"),
    "special name": ("class C:\n    __k__ = 2", "C.__k__", "C.__k__ = 3"),
    "metaclass": ("class M(type):\n    k = 2\nclass C(metaclass=M): pass", "C.k", "M.k = 3"),
    "own module": ("import sys\nK = 2", "getattr(sys.modules[__name__], 'K')", "K = 3"),
    "module as a value": ("import helper", "getattr(helper, 'K')", "helper.K = 3"),
    "read-only mapping": ("import types\nD = {'k': 2}\nK = types.MappingProxyType(D)", "K['k']", "D['k'] = 3"),
    "dispatched helper": ("K = 2\n@functools.singledispatch\ndef k(x):\n    return K", "k(1)", "K = 3"),
    "default": ("def k(value=2):\n    return value", "k()", "k.__defaults__ = (3,)"),
    "keyword default": ("def k(*, value=[2]):\n    return value[0]", "k()", "k.__kwdefaults__['value'][0] = 3"),
    "comprehension": ("K = 2", "sum(K for _ in range(1))", "K = 3"),
    "setting of a module": ("import helper", "helper.K", "helper.K = 3"),
    "function of a module": ("import helper", "helper.k()", "helper.K = 3"),
    "imported function": ("import helper\nfrom helper import k", "k()", "helper.K = 3"),
    "table of functions": ("K = 2\ndef k():\n    return K\nSTEPS = {'k': k}", "STEPS['k']()", "K = 3"),
    "cached helper": ("K = 2\n@functools.lru_cache\ndef k():\n    return K", "k()", "K = 3; k.cache_clear()"),
    "decorated helper": ("import helper\nK = 2\n@helper.logged\ndef k():\n    return K", "k()", "K = 3"),
}
HELPER = """
import functools
K = 2
def k():
    return K
def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)
    return wrapper
"""


@pytest.mark.parametrize(("top", "factor", "change"), STATES.values(), ids=STATES)
def test_state_that_the_function_can_reach_is_watched(top, factor, change):
    save("helper.py", HELPER)
    save_prep(factor, top)
    assert_converts_once(prep().scale, X * 2)
    exec(change, vars(prep()))
    assert_converts_once(prep().scale, X * 3)


def test_what_the_function_never_uses_of_a_module_may_change():
    save("helper.py", f"{HELPER}\nimport time\nSTARTED = time.time()")
    save_prep("helper.k()", "import helper")
    assert_converts_once(prep().scale, X * 2)
    forget_modules()
    assert run(prep().scale).up_to_date


CALLABLES = """
def times(sample, by):
    return {'x': sample['x'] * by[0]}
class Times:
    def __init__(self, by):
        self.by = by
    def __call__(self, sample):
        return times(sample, self.by)
    def apply(self, sample):
        return times(sample, self.by)
"""


@pytest.mark.parametrize(
    "make",
    [lambda by: functools.partial(prep().times, by=by), lambda by: prep().Times(by), lambda by: prep().Times(by).apply],
    ids=["partial", "object", "method"],
)
def test_a_partial_or_an_object_is_known_by_what_it_holds(make):
    save("prep.py", CALLABLES)
    assert_converts_once(make(np.array([2])), X * 2)
    assert run(make(np.array([2]))).up_to_date
    assert_converts_once(make(np.array([3])), X * 3)


def test_a_function_is_up_to_date_in_a_process_with_other_hashes():
    top = "WORDS = {f'word {n}' for n in range(20)}\nclass C:\n    kinds = {'of': frozenset('abcdefg')}"
    save_prep("len(WORDS) + len(C.kinds['of'])", top)
    script = (
        "import h5convert, prep; print(h5convert.convert('raw.h5', 'out', transform=prep.scale, jobs=1).up_to_date)"
    )
    said = [
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for seed in "12"
    ]
    assert said == ["False\n", "True\n"]
    assert_stored(X * 27)


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("scale = lambda sample: {'x': sample['x'] * 2}", "lambda"),
        (
            "def make(k):\n    def inner(sample):\n        return {'x': sample['x'] * k}\n    return inner\n"
            "scale = make(2)",
            "inner|closure",
        ),
        (
            "import threading\nGUARD = threading.Lock()\n"
            "def scale(sample):\n    with GUARD:\n        return {'x': sample['x'] * 2}",
            "GUARD|lock",
        ),
    ],
    ids=["lambda", "closure", "lock"],
)
def test_what_cannot_be_compared_is_always_stale_and_the_report_says_why(source, why):
    save("prep.py", source)
    run(prep().scale)
    for report in (run(prep().scale, check=True), run(prep().scale)):
        assert not report.up_to_date
        assert any(word in " ".join(report.reasons) for word in why.split("|")), report.reasons
    assert_stored(X * 2)


@pytest.mark.parametrize("edited", ["prep.py", "helper.py"])
def test_a_file_that_is_edited_after_its_import_never_passes_for_the_new_one(edited):
    save("helper.py", "def k():\n    return 1 * 1")
    save_prep("1 * helper.k()", "import helper")
    old = prep().scale
    save(edited, Path(edited).read_text().replace("1 * ", "30 * "))
    run(old)
    report = run(old)
    assert not report.up_to_date
    assert edited in " ".join(report.reasons)
    forget_modules()
    assert_converts_once(prep().scale, X * 30)


def test_a_constant_that_is_edited_after_its_import_takes_effect_with_the_next_import():
    save_prep("K", "K = 2")
    old = prep().scale
    save_prep("K", "K = 30")
    run(old)
    forget_modules()
    assert_converts_once(prep().scale, X * 30)


LOCAL_IMPORTS = {  # the top of prep.py, an expression that calls k, and the file that defines k
    "import": ("import helper", "helper.k()", "helper.py"),
    "through another module": ("from helper import k", "k()", "deeper.py"),
    "inside a function": ("def k():\n    import deeper\n    return deeper.k()", "k()", "deeper.py"),
    "relative, in a package": ("from tools import k", "k()", "tools/inner.py"),
}


@pytest.mark.parametrize("name", [*NAMES, None], ids=["file", "module", "function"])
@pytest.mark.parametrize(("top", "factor", "edited"), LOCAL_IMPORTS.values(), ids=LOCAL_IMPORTS)
def test_edits_of_an_imported_local_module_are_followed(name, top, factor, edited):
    save("helper.py", "from deeper import k")
    save("tools/__init__.py", "from .inner import k")
    save_prep(factor, top)
    for k in (2, 30, 400):
        save(edited, f"def k():\n    return {k}")
        if not name:
            forget_modules()
        assert_converts_once(name or prep().scale, X * k, depfile="out.d")
    assert {"prep.py", edited} <= set(Path("out.d").read_text().split())


@pytest.mark.parametrize("name", NAMES)
def test_an_edit_within_the_same_second_is_not_hidden_by_cached_bytecode(name, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    save_prep("helper.k()", "import helper")
    second = int(time.time()) - 10
    for k in (2, 3):
        save("helper.py", f"def k():\n    return {k}")
        os.utime("helper.py", (second + k / 10,) * 2)
        assert_converts_once(name, X * k)


@pytest.mark.parametrize("name", NAMES)
def test_a_module_that_is_not_imported_does_not_matter(name):
    save_prep("2")
    run(name)
    save("helper.py", "K = 3")
    assert run(name).up_to_date


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("factor", "top"),
    [("int(os.environ.get('PREP_FACTOR', 1))", ""), ("K", "K = int(os.getenv('PREP_FACTOR', '1'))")],
    ids=["when called", "when imported"],
)
def test_an_environment_variable_that_the_file_names_is_watched(name, factor, top, monkeypatch):
    save_prep(factor, top)
    assert_converts_once(name, X)
    for k in (2, 3):
        monkeypatch.setenv("PREP_FACTOR", str(k))
        assert_converts_once(name, X * k)
    monkeypatch.setenv("PREP_OTHER", "1")
    assert run(name).up_to_date


ONE_TABLE = "int(pathlib.Path('tables/a.csv').read_text())"
ALL_TABLES = "sum(int(path.read_text()) for path in pathlib.Path('tables').rglob('*.csv'))"


@pytest.mark.parametrize(
    ("name", "when"), [*((name, when) for name in NAMES for when in ("imported", "called")), (None, "called")]
)
def test_a_file_that_the_transform_depends_on_is_watched(name, when):
    save_prep(*(("K", f"K = {ONE_TABLE}") if when == "imported" else (ONE_TABLE,)))
    save("tables/a.csv", 2)
    transform = name or prep().scale
    assert_converts_once(transform, X * 2, depends="tables/a.csv")
    save("tables/a.csv", 30)
    assert "a.csv" in " ".join(run(transform, depends=[Path("tables/a.csv")], check=True).reasons)
    assert_converts_once(transform, X * 30, depends=[Path("tables/a.csv")])


@pytest.mark.parametrize(("depends", "added"), [("tables/*.csv", "tables/b.csv"), ("tables", "tables/more/b.csv")])
def test_a_glob_or_a_folder_notices_files_that_come_change_and_go(depends, added):
    save_prep(ALL_TABLES)
    for path, value, total in [("tables/a.csv", 2, 2), (added, 3, 5), (added, 30, 32)]:
        save(path, value)
        assert_converts_once(NAMES[0], X * total, depends=depends)
    os.unlink("tables/a.csv")
    assert_converts_once(NAMES[0], X * 30, depends=depends)


@pytest.mark.parametrize("fingerprint", ["stat", "content"])
def test_a_dependency_is_fingerprinted_like_a_source(fingerprint):
    options = {"depends": "tables/a.csv", "fingerprint": fingerprint}
    save_prep(ONE_TABLE)
    save("tables/a.csv", 2)
    run(NAMES[0], **options)
    os.utime("tables/a.csv", (1e9, 1e9))
    assert run(NAMES[0], **options).up_to_date == (fingerprint == "content")
    time.sleep(0.02)  # file times advance in ticks
    save("tables/a.csv", 3)
    os.utime("tables/a.csv", (1e9, 1e9))
    assert_converts_once(NAMES[0], X * 3, **options)


def test_dependencies_in_a_config_file_are_relative_to_it(tmp_path, monkeypatch):
    save_prep(f"int(open({str(tmp_path / 'tables/a.csv')!r}).read())")
    save("job.toml", 'sources = ["raw.h5"]\nout = "out"\ntransform = "prep.py:scale"\ndepends = ["tables/*.csv"]')
    for k, up_to_date in [(2, False), (None, True), (30, False)]:
        if k:
            save("tables/a.csv", k)
        with monkeypatch.context() as elsewhere:
            elsewhere.chdir("tables")
            assert convert(config="../job.toml", jobs=1).up_to_date == up_to_date
    assert_stored(X * 30)


def test_converting_again_remembers_the_dependencies():
    save_prep(ONE_TABLE)
    save("tables/a.csv", 2)
    run(NAMES[0], depends="tables/*.csv")
    assert cli_json("convert", "-o", "out", "--transform", NAMES[0])["up_to_date"]
    for k in (30, 400):
        save("tables/a.csv", k)
        convert(out="out", transform=NAMES[0], jobs=1)
        assert_stored(X * k)


@pytest.mark.parametrize(
    ("transform", "depends", "message"),
    [(None, "prep.py", "--transform"), (NAMES[0], "absent.csv", "absent.csv"), (NAMES[0], "*.tsv", r"\*\.tsv")],
)
def test_dependencies_that_can_have_no_effect_are_refused(transform, depends, message):
    save_prep("2")
    with pytest.raises(H5ConvertError, match=message):
        run(transform, depends=depends)
    assert not os.path.exists("out")


@needs_make
def test_make_follows_dependencies_and_imported_modules():
    def satisfied():
        time.sleep(0.02)  # file times advance in ticks, so let what follows be later than what came before
        done = subprocess.run(["make", "--question"], capture_output=True, text=True)
        assert done.returncode in (0, 1), done.stderr
        return done.returncode == 0

    options = f"--transform {NAMES[0]} --depends 'tables/*.csv' --depends notes.txt --depfile out.d -j 1"
    save("Makefile", f"out/manifest.json:\n\t{shlex.join(COMMAND)} convert raw.h5 -o out {options}\n-include out.d")
    save_prep(f"helper.K * {ALL_TABLES}", "import helper")
    for path, text in {"helper.py": "K = 1", "tables/a.csv": 2, "notes.txt": ""}.items():
        save(path, text)
    subprocess.run(["make"], capture_output=True, check=True)
    assert_stored(X * 2)
    for change, k in [
        (lambda: save("tables/a.csv", 30), 30),
        (lambda: save("tables/b.csv", 4), 34),
        (lambda: os.unlink("tables/a.csv"), 4),
        (lambda: save("notes.txt", "more"), 4),
        (lambda: save("helper.py", "K = 10"), 40),
    ]:
        assert satisfied()
        change()
        assert not satisfied()
        run(NAMES[0], depends=["tables/*.csv", "notes.txt"], depfile="out.d")  # the recipe, without its start-up time
        assert_stored(X * k)
    assert satisfied()


RANDOM = """
import functools, numpy as np, torch
def function(sample, rng=None, other=None):
    return {'given': 'a generator' if isinstance(rng, np.random.Generator) else str(rng)}
class Module(torch.nn.Module):
    def forward(self, sample, rng):
        return function(sample, rng)
class Plain(torch.nn.Module):
    def forward(self, sample):
        return function(sample)
class Object:
    def __call__(self, sample, *, rng):
        return function(sample, rng)
def keywords(sample, **others):
    return function(sample, **others)
"""


@pytest.mark.parametrize(
    ("expression", "given"),
    [
        ("function", "a generator"),
        ("Module()", "a generator"),
        ("Object()", "a generator"),
        ("functools.partial(function, other=1)", "a generator"),
        ("functools.partial(function, rng='mine')", "mine"),
        ("functools.partial(Module(), rng='mine')", "mine"),
        ("Plain()", "None"),
        ("keywords", "None"),
    ],
)
@pytest.mark.torch
def test_convert_and_the_loader_give_rng_to_the_same_transforms(expression, given):
    save("prep.py", f"{RANDOM}transform = {expression}")
    convert("raw.h5", "plain")
    (batch,) = ShardLoader(ShardDataset("plain", transform=prep().transform), len(X), output="numpy")
    run(prep().transform)
    assert ShardDataset("out").column("given") == batch["given"] == [given] * len(X)
