"""Gets the user's function into a worker, and calls it."""

import contextlib
import functools
import importlib
import importlib.abc
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from h5convert.common.words import nearest, some
from h5convert.errors import Failed, Refused
from h5convert.execute.workers import Workers
from h5convert.model.transform import Function, Transform

_HERE = os.path.dirname(__file__)
_MOST_FIELDS = 20  # named in a message

_inherited: dict[str, Function] = {}  # by digest. A forked worker finds a lambda here, which could not be sent to it


@contextlib.contextmanager
def inherited_by_forks(transform: Transform | None) -> Iterator[None]:
    """Around the start of the workers."""
    if transform is None or transform.function is None or transform.digest in _inherited:
        yield
        return
    _inherited[transform.digest] = transform.function
    try:
        yield
    finally:
        del _inherited[transform.digest]


def for_workers(transform: Transform, workers: Workers) -> Transform:
    """What a task carries."""
    if workers.inherits_memory and transform.digest in _inherited:
        return transform._replace(function=None)
    return transform


def load_function(transform: Transform) -> Function:
    function = transform.function or _inherited.get(transform.digest)
    if function:
        return function
    try:
        found: Any = importlib.import_module(transform.module) if transform.module else _run_file(transform)
    except (Exception, SystemExit) as error:
        raise Refused(f"--transform: {transform.file} cannot be imported:\n{users_traceback(error)}") from error
    for name in transform.name.split("."):
        if not hasattr(found, name):
            functions = [each for each, value in vars(found).items() if inspect.isfunction(value)]
            raise Refused(f"--transform: {transform.file} has no {transform.name!r}. {nearest(name, functions)}")
        found = getattr(found, name)
    if not callable(found):
        raise Refused(f"--transform: {transform.name!r} in {transform.file} is not a function.")
    return found  # type: ignore[no-any-return]


class _HashedSource(importlib.abc.SourceLoader):
    """Loads the very bytes that were hashed, rather than the file as it is by now, or a stale .pyc."""

    def __init__(self, file: str, source: bytes) -> None:
        self._file = file
        self._source = source

    def get_filename(self, fullname: str) -> str:
        return self._file

    def get_data(self, path: str) -> bytes:
        return self._source


def _run_file(transform: Transform) -> ModuleType:
    assert transform.file is not None and transform.source is not None
    return _module_of(transform.file, transform.source, f"h5convert_transform_{transform.file_digest}")


@functools.lru_cache(4)
def _module_of(file: str, source: bytes, name: str) -> ModuleType:
    folder = os.path.dirname(file)
    if folder not in sys.path:
        sys.path.append(folder)  # it may import its neighbours, as a script can
    loader = _HashedSource(file, source)
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def takes_rng(function: Function) -> bool:
    try:
        return "rng" in inspect.signature(function).parameters
    except (TypeError, ValueError):  # a built-in may have no signature
        return False


def failure(transform: Transform, place: str, error: BaseException, fields: Sequence[str]) -> Failed:
    remedy = "Mend the function or the sample, and run the command again."
    if isinstance(error, KeyError):
        remedy = f"The sample has the fields {some([repr(name) for name in fields], _MOST_FIELDS)}. {remedy}"
    return Failed(
        f"{place}: the transform {transform.name} raised {type(error).__name__}:\n{users_traceback(error)}\n{remedy}"
    )


def users_traceback(error: BaseException) -> str:
    """From the first frame that is neither ours nor the import system's, and without a sample's own lookup."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("h5convert.", "importlib")):
        frames = frames.tb_next
    report = traceback.TracebackException(type(error), error, frames, compact=True)
    if report.stack and report.stack[-1].name == "__missing__" and os.path.dirname(report.stack[-1].filename) == _HERE:
        report.stack.pop()
    return "".join(report.format()).rstrip()
