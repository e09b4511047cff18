"""Names a transform, and tells whether it has changed, without running or importing it."""

import functools
import itertools
import json
import os
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from h5convert.common.digests import digest
from h5convert.errors import InvalidArgument
from h5convert.storage import paths
from h5convert.storage.local import LOCAL

Function = Callable[..., Any]


class Transform(NamedTuple):
    """A function of `--transform`. Exactly one of `source`, `module` and `function` says how to get it."""

    name: str
    digest: str  # changes with the function
    is_stable: bool  # False if nothing tells whether it changed. Then its digest is random
    file: str | None = None
    file_digest: str | None = None
    source: bytes | None = None  # of FILE.py, which is run as it was hashed, also on workers that lack the file
    module: str | None = None
    function: Function | None = None

    def was_edited(self) -> bool:
        """Whether its file has changed since it was hashed."""
        try:
            return self.file is not None and digest(LOCAL.read(self.file)) != self.file_digest
        except OSError:
            return True


def parse_transform(given: str | Function) -> Transform:
    if callable(given):
        return _of_function(given)
    place, _, name = os.fspath(given).rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise InvalidArgument(f"--transform {given!r} is not of the form FILE.py:NAME or MODULE:NAME.")
    is_file = place.endswith(".py") or "/" in place or os.sep in place
    file = paths.absolute(os.path.expanduser(place)) if is_file else _file_of_module(place, given)
    try:
        source = LOCAL.read(file)
    except OSError as error:
        raise InvalidArgument(f"--transform {given!r}: {file} cannot be read: {error.strerror}.") from None
    file_digest = digest(source)
    identity = digest(f"{file_digest} {name}")
    if is_file:
        return Transform(name, identity, True, file, file_digest, source=source)
    return Transform(name, identity, True, file, file_digest, module=place)


def _file_of_module(module: str, given: str) -> str:
    from importlib.util import find_spec

    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # the `h5convert` command finds what `python -m h5convert` finds
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        spec = None
    if spec is None or not spec.has_location or spec.origin is None:
        raise InvalidArgument(
            f"--transform {given!r}: there is no module {module!r} with a file. Install it, or give FILE.py:NAME."
        )
    return spec.origin


def _of_function(function: Function) -> Transform:
    inner = function.func if isinstance(function, functools.partial) else function
    name = getattr(inner, "__name__", type(inner).__name__)
    # Only a function at the top of a file is told by that file. A lambda, a closure or an object has other state.
    if isinstance(inner, FunctionType) and "<" not in inner.__qualname__ and not inner.__closure__:
        try:
            file = paths.absolute(inner.__code__.co_filename)
            file_digest = digest(LOCAL.read(file))
            identity = digest(json.dumps([file_digest, name, _state(function, inner)], sort_keys=True))
            return Transform(name, identity, True, file, file_digest, function=function)
        except (OSError, TypeError, ValueError):  # it has no file, or arguments that are not plain data
            pass
    return Transform(name, os.urandom(16).hex(), False, function=function)


def _state(function: Function, inner: FunctionType) -> list[Any]:
    """What its file does not show: the code as it was loaded, its bound arguments, and the data that it reads."""
    bound = [function.args, function.keywords] if isinstance(function, functools.partial) else []
    return [bound, _described(inner, inner.__module__, frozenset())]


def _described(value: Any, module: str, within: frozenset[int]) -> Any:
    """Plain data as JSON, and a function of this module with all that it reads. Anything else is None."""
    if _is_constant(value):
        return value
    if id(value) in within:  # it leads back to itself
        return None
    describe = functools.partial(_described, module=module, within=within | {id(value)})
    if isinstance(value, FunctionType) and value.__module__ == module:
        code, names = _code_and_names(value.__code__)
        logs = _appended_to(value.__code__)
        read = {name: value.__globals__[name] for name in names if name in value.__globals__ and name not in logs}
        return [code, describe(read), describe(value.__defaults__), describe(value.__kwdefaults__)]
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(describe(item)) for item in value)
    if isinstance(value, dict):
        return [describe(item) for item in value.items()]
    if isinstance(value, bytes | os.PathLike):
        return repr(value)
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):  # told without importing numpy
        return (
            describe(value.tolist())
            if value.dtype.hasobject
            else [repr(value.dtype), value.shape, digest(value.tobytes())]
        )
    if type(value).__module__ in ("argparse", module) or isinstance(value, SimpleNamespace):
        return describe(getattr(value, "__dict__", None))
    return None


def _appended_to(code: CodeType) -> set[str]:
    """The globals that it uses as a log. They change with every call, and are no settings."""
    import dis

    pairs = itertools.pairwise(dis.get_instructions(code))
    return {one.argval for one, then in pairs if one.opname == "LOAD_GLOBAL" and then.argval == "append"}


def _code_and_names(code: CodeType) -> tuple[list[Any], list[str]]:
    content: list[Any] = [code.co_code.hex(), code.co_names]
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested_content, nested_names = _code_and_names(constant)
            content.append(nested_content)
            names += nested_names
        elif _is_constant(constant):
            content.append(constant)
    return content, names


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str)
