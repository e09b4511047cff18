"""Gets the user's function into a worker, and notes the files that it opens, which are dependencies of the output.

Python's audit hook sees every `open` of Python code, and so those of numpy, pandas, Pillow and torch. h5py opens its
files in C, and is made to report them too.
"""

import contextlib
import functools
import importlib
import importlib.abc
import importlib.util
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from h5convert.common import randomness
from h5convert.common.shared_state import while_any_is_inside
from h5convert.common.words import nearest, some
from h5convert.errors import Failed, Refused
from h5convert.execute.workers import Workers
from h5convert.hdf5.file.opening import audit_opens
from h5convert.model.modules import HashedLoader, Module, imported_by_the_user, imported_names, is_library
from h5convert.model.transform import Function, Transform
from h5convert.storage import paths
from h5convert.storage.base import Stamp
from h5convert.storage.local import LOCAL

_HERE = os.path.dirname(__file__)
_MOST_FIELDS = 20  # named in a message

_MOST_LOADED = 4  # transforms that a worker of a cluster keeps

_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/")
_CODE = (".py", ".pyc")  # the user's modules are watched by their bytes
_ALWAYS_TOLD = 256  # files
_WRITES = os.O_WRONLY | os.O_RDWR


# Both are by token.
_inherited: dict[str, Function] = {}  # a forked worker finds a lambda here, which could not be sent to it
_loaded: dict[str, "LoadedTransform"] = {}
_loading = threading.RLock()


class OpenedFiles:
    """The files that one transform has opened in this process."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._news: dict[str, Stamp | None] = {}
        self._first: dict[str, Stamp | None] = {}
        self._written: set[str] = set()

    def __enter__(self) -> None:
        """Watch what this thread opens."""
        _install_hook()
        _watching.files = self

    def __exit__(self, *_: object) -> None:
        _watching.files = None

    def note(self, name: str, flags: int) -> None:
        path = paths.absolute(name)
        if flags & _WRITES:  # a log or a cache is no input, even if it is read too
            self._written.add(path)
        elif path not in self._seen and not (
            is_library(path) or path.startswith(_OF_THE_SYSTEM) or path.endswith(_CODE)
        ):
            self._seen.add(path)
            with contextlib.suppress(OSError, ValueError):
                if not LOCAL.is_folder(path):
                    kept = self._first if len(self._first) < _ALWAYS_TOLD else self._news
                    kept[path] = LOCAL.stamp(path)

    def take_news(self) -> dict[str, Stamp | None]:
        """Return the files that the latest results may depend on, with the stamps that they had when they were opened.

        The first files are in every answer, since a transform often reads a table once and keeps it. Later ones, such
        as a file for each sample, are returned once.
        """
        news, self._news = self._first | self._news, {}
        return {path: stamp for path, stamp in news.items() if path not in self._written}


class LoadedTransform(NamedTuple):
    """A transform that is ready to be called, and the files that it has opened."""

    function: Function
    opened: OpenedFiles  # by its import, and by its calls


class _HashedModules(importlib.abc.MetaPathFinder):
    """Serves a transform's modules as they were hashed, also on a worker that lacks their files."""

    def __init__(self) -> None:
        self.modules: dict[str, Module] = {}
        self.folders: list[str] = []  # that were added to the search path

    def serve(self, transform: Transform) -> None:
        for module in transform.modules:
            if module.is_script or not (is_library(module.file) or imported_by_the_user(module.name)):
                self.modules[module.name] = module
                sys.modules.pop(module.name, None)  # as an earlier conversion loaded it
        if transform.folder and transform.folder not in sys.path:
            self.folders.append(transform.folder)
            sys.path.append(transform.folder)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        module = self.modules.get(name)
        return module and importlib.util.spec_from_file_location(name, module.file, loader=HashedLoader(module))

    def withdraw(self) -> None:
        for name in self.modules:
            if not imported_by_the_user(name):
                sys.modules.pop(name, None)
        sys.path[:] = [folder for folder in sys.path if folder not in self.folders]
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        self.modules.clear()
        self.folders.clear()


_HASHED = _HashedModules()


@while_any_is_inside
@contextlib.contextmanager
def leaving_no_modules() -> Iterator[None]:
    """Forget on leaving whatever was imported for a transform, so that the next one meets no stale module.

    The random generators, which are seeded for each sample, are put back as well.
    """
    try:
        with randomness.restored_afterwards():
            yield
    finally:
        with _loading:
            _HASHED.withdraw()
            _loaded.clear()


@contextlib.contextmanager
def inherited_by_forks(transform: Transform | None) -> Iterator[None]:
    """Let the workers that are forked inside this block inherit a transform, which need not be picklable then."""
    if transform and transform.function:
        _inherited[transform.token] = transform.function
    try:
        yield
    finally:
        _inherited.pop(transform.token if transform else "", None)


def for_workers(transform: Transform, workers: Workers) -> Transform:
    """Return a transform as a task should carry it: without its function, if the workers have inherited that."""
    if workers.inherits_memory and transform.token in _inherited:
        return transform._replace(function=None)
    return transform


def load_function(transform: Transform) -> LoadedTransform:
    """Import a transform in this process, once for each conversion."""
    with _loading:
        if transform.token not in _loaded:
            for token in list(_loaded)[:-_MOST_LOADED]:
                del _loaded[token]
            _HASHED.serve(transform)
            if any("torch" in imported_names(module) for module in transform.modules):
                with contextlib.suppress(ImportError):  # now, so that it is seeded even if the function imports it
                    importlib.import_module("torch")
            opened = OpenedFiles()
            with opened:
                function = transform.function or _inherited.get(transform.token) or _imported(transform)
            _loaded[transform.token] = LoadedTransform(function, opened)
        return _loaded[transform.token]


def _imported(transform: Transform) -> Function:
    module = transform.modules[0]
    try:
        found: Any = importlib.import_module(module.name)
    except (Exception, SystemExit) as error:
        raise Refused(f"--transform: {module.file} cannot be imported:\n{users_traceback(error)}") from error
    for name in transform.name.split("."):
        if not hasattr(found, name):
            functions = [each for each, value in vars(found).items() if inspect.isfunction(value)]
            raise Refused(f"--transform: {module.file} has no {transform.name!r}. {nearest(name, functions)}")
        found = getattr(found, name)
    if not callable(found):
        raise Refused(f"--transform: {transform.name!r} in {module.file} is not a function.")
    return found  # type: ignore[no-any-return]


def failure(transform: Transform, place: str, error: BaseException, fields: Sequence[str]) -> Failed:
    """Return the error for a transform that has raised, with the user's part of the traceback."""
    remedy = "Mend the function or the sample, and run the command again."
    if isinstance(error, KeyError):
        remedy = f"The sample has the fields {some([repr(name) for name in fields], _MOST_FIELDS)}. {remedy}"
    return Failed(
        f"{place}: the transform {transform.name} raised {type(error).__name__}:\n{users_traceback(error)}\n{remedy}"
    )


def users_traceback(error: BaseException) -> str:
    """Format a traceback without the frames of h5convert and of the import system."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("h5convert.", "importlib")):
        frames = frames.tb_next
    report = traceback.TracebackException(type(error), error, frames, compact=True)
    if report.stack and report.stack[-1].name == "__missing__" and os.path.dirname(report.stack[-1].filename) == _HERE:
        report.stack.pop()
    return "".join(report.format()).rstrip()


_watching = threading.local()


@functools.cache
def _install_hook() -> None:
    """Install the audit hook.

    One cannot be removed, so each process gets one, which does nothing outside a transform.
    """

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (files := getattr(_watching, "files", None)) and not isinstance(arguments[0], int):
            files.note(os.fsdecode(arguments[0]), arguments[2])

    sys.addaudithook(hook)
    audit_opens()
