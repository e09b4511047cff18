"""A hash of all that a live function can reach: its code, and the data in its globals, defaults and attributes.

The state is pickled into the hash, and never loaded. Pickle would give functions, classes and modules by name alone,
so the user's own are spelled out here. Their code is represented by their files, once it is clear that it is what
those files compile to.
"""

import ast
import functools
import inspect
import pickle
import sys
from collections import Counter
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from h5convert.common.digests import Hasher
from h5convert.common.words import short_path
from h5convert.model.modules import Module, imported_by_the_user, is_library
from h5convert.storage import paths
from h5convert.storage.local import LOCAL

_BY_ANY_NAME = {"globals", "eval"}  # a function that calls these may read every global


class Unknowable(Exception):
    """Why nothing tells whether a function has changed. It completes "the transform NAME ..."."""


class State:
    """Hashes values, and collects the files of the user's that they lead to."""

    def __init__(self) -> None:
        self.modules: dict[str, Module] = {}  # by file
        self._compiled: dict[str, list[CodeType]] = {}
        self._spelled_out: dict[int, tuple[int, object]] = {}  # by id, since functions and classes refer to each other

    def digest(self, value: object) -> str:
        """Raises Unknowable."""
        hasher = Hasher()
        pickler = _Pickler(SimpleNamespace(write=hasher.update), protocol=5)
        pickler.state = self
        try:
            pickler.dump(value)
        except Unknowable:
            raise
        except Exception as error:  # an object's own __reduce__ may raise anything
            raise Unknowable(f"uses something that cannot be compared ({error})") from None
        return hasher.hexdigest()

    def stand_in(self, value: Any) -> object:
        """What is pickled in the place of a value. None if the value itself is."""
        kind = type(value)
        if kind in (set, frozenset):  # whose order differs between processes
            return "set", sorted(map(self.digest, value))
        if kind in (staticmethod, classmethod):
            return kind.__name__, value.__func__
        if kind is property:
            return "property", value.fget
        if kind is functools.cached_property:
            return "property", value.func
        if kind.__module__ == "functools" and hasattr(value, "__wrapped__"):
            return "cached", value.__wrapped__
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):  # its pickle holds an address
            return str(value.dtype), tuple(value.shape), value.detach().cpu().reshape(-1).view(torch.uint8).numpy()
        if not isinstance(value, FunctionType | ModuleType | type):
            return None

        if id(value) in self._spelled_out:
            return "again", self._spelled_out[id(value)][0]
        self._spelled_out[id(value)] = len(self._spelled_out), value
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, ModuleType):
            return ("module", self._members(vars(value))) if self._is_local(vars(value)) else value.__name__
        return self._class(value)

    def _is_local(self, namespace: dict[str, Any]) -> bool:
        """Whether these are the globals of a module of the user's. If so, its file is read."""
        name, file = namespace.get("__name__", ""), namespace.get("__file__")
        if file is None and name == "__main__":
            raise Unknowable("has no source file by which to tell whether it changed")
        if file is None:  # built in, or a package without __init__.py
            return "__path__" in namespace and not any(map(is_library, namespace["__path__"]))
        if is_library(file) or not file.endswith(".py"):
            return False
        file = paths.absolute(file)
        if file not in self.modules:
            spec = namespace.get("__spec__")  # which has the real name of `python -m`'s module
            self.modules[file] = Module(spec.name if spec else name, file, LOCAL.read(file))
        return True

    @staticmethod
    def _members(namespace: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in sorted(namespace.items()) if name.isidentifier() and name[:2] != "__"}

    def _function(self, function: FunctionType) -> object:
        namespace = function.__globals__
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        if "__file__" in namespace and not self._is_local(namespace):
            # A library's decorator or closure may hold something of the user's.
            wraps_another = "<" in function.__qualname__ or function.__module__ != namespace["__name__"]
            return function.__module__, function.__qualname__, cells if wraps_another else None
        if not self._is_local(namespace):
            raise Unknowable("has no source file by which to tell whether it changed")

        file = paths.absolute(namespace["__file__"])
        if file not in self._compiled:
            self._compiled[file] = list(
                _with_nested(compile(self.modules[file].source, file, "exec", dont_inherit=True))
            )
        if function.__code__ not in self._compiled[file]:
            raise Unknowable(f"uses {function.__qualname__}, which is no longer as {short_path(file)} has it")
        names = sorted({name for code in _with_nested(function.__code__) for name in code.co_names})
        if _BY_ANY_NAME.isdisjoint(names):
            logs = {
                name for name in _only_appended_to(self.modules[file], function) if type(namespace.get(name)) is list
            }
            used = {name: namespace[name] for name in names if name in namespace and name not in logs}
        else:
            used = self._members(namespace)
        imported_inside = [imported_by_the_user(name) for name in names if name not in namespace]
        position = self._compiled[file].index(function.__code__)
        own = [cells, function.__defaults__, function.__kwdefaults__, vars(function)]
        return function.__qualname__, position, used, own, [each for each in imported_inside if _is_users(each)]

    def _class(self, kind: type) -> object:
        module = sys.modules.get(kind.__module__)
        if module is None or not self._is_local(vars(module)):
            return kind.__module__, kind.__qualname__
        members = {name: value for name, value in self._members(dict(vars(kind))).items() if name != "_abc_impl"}
        for name, value in vars(kind).items():
            # Special methods count if they stand in the file. A dataclass generates others from its fields.
            code = getattr(inspect.unwrap(value), "__code__", None) if isinstance(value, FunctionType) else None
            if code and code.co_filename == module.__file__:
                members[name] = value
        return kind.__qualname__, kind.__bases__, members


class _Pickler(pickle.Pickler):
    state: State

    def persistent_id(self, value: object) -> object:
        return None if type(value) in (int, float, str, bytes) else self.state.stand_in(value)


def _only_appended_to(module: Module, function: FunctionType) -> set[str]:
    """The names that a function's source uses for `NAME.append` and for nothing else. Those logs decide no result."""
    if "append" not in function.__code__.co_names:
        return set()
    uses: Counter[str] = Counter()
    for definition in module.syntax():
        if isinstance(definition, ast.FunctionDef) and definition.name == function.__code__.co_name:
            for node in ast.walk(definition):
                match node:
                    case ast.Name(name):
                        uses[name] += 1
                    case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"))):
                        uses[name] -= 1
    return {name for name, others in uses.items() if not others}


def _is_users(module: ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return file is not None and not is_library(file)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
