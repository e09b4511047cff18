"""Hashes everything that a live function can reach: its code, and the data in its globals, defaults and attributes.

The state is pickled into the hash, and never loaded. Pickle would give functions, classes and modules by name alone, so
the user's own are spelled out here. Their code is represented by their files, once it is clear that it is what those
files compile to.
"""

import ast
import functools
import inspect
import pickle
import sys
from collections import Counter
from collections.abc import Iterator
from types import CodeType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

from h5convert.common.digests import Hasher
from h5convert.common.words import short_path
from h5convert.model.modules import Module, imported_by_the_user, is_library
from h5convert.storage import paths
from h5convert.storage.local import LOCAL

_BY_ANY_NAME = [{"globals"}, {"eval"}, {"sys", "modules"}]  # a function that uses these may read every global
_OWN_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")


class Unknowable(Exception):
    """There is no way to tell whether a function has changed. The message completes "the transform NAME ..."."""


class StateHasher:
    """Hashes Python values, and collects the user's files that they lead to."""

    def __init__(self) -> None:
        self.modules: dict[str, Module] = {}  # by file
        self._compiled: dict[str, list[CodeType]] = {}
        self._spelled_out: dict[int, tuple[int, object]] = {}  # by id, since functions and classes refer to each other

    def digest(self, value: object) -> str:
        """Return the hash of a value. Raises Unknowable."""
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
        """Return what to pickle in the place of a value, or None to pickle the value itself."""
        kind = type(value)
        if kind in (set, frozenset):  # whose order differs between processes
            return "set", sorted(map(self.digest, value))
        if kind in (staticmethod, classmethod):
            return kind.__name__, value.__func__
        if kind is property:
            return "property", value.fget
        if kind is functools.cached_property:
            return "property", value.func
        if kind is MappingProxyType:
            return "mapping", dict(value)
        if kind is FunctionType and hasattr(value, "dispatch") and hasattr(value, "registry"):
            return "singledispatch", value.registry
        if kind.__module__ == "functools" and hasattr(value, "__wrapped__"):
            return "cached", value.__wrapped__
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):  # its pickle holds an address
            return str(value.dtype), tuple(value.shape), value.detach().cpu().reshape(-1).view(torch.uint8).numpy()
        if not isinstance(value, FunctionType | ModuleType | type) and not _pickles_itself(kind):
            return None

        if id(value) in self._spelled_out:
            return "again", self._spelled_out[id(value)][0]
        self._spelled_out[id(value)] = len(self._spelled_out), value
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, ModuleType):
            return ("module", self._members(vars(value))) if self._is_users_module(vars(value)) else value.__name__
        if isinstance(value, type):
            return self._class(value)
        return kind, object.__getstate__(value), value.__reduce_ex__(5)  # its pickle may leave out what it uses

    def _is_users_module(self, namespace: dict[str, Any]) -> bool:
        """Return whether these are the globals of one of the user's modules, and if so read its file."""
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
        if "__file__" in namespace and not self._is_users_module(namespace):
            # A library's decorator or closure may hold something of the user's.
            wraps_another = "<" in function.__qualname__ or function.__module__ != namespace["__name__"]
            return function.__module__, function.__qualname__, cells if wraps_another else None
        if not self._is_users_module(namespace):
            raise Unknowable("has no source file by which to tell whether it changed")

        file = paths.absolute(namespace["__file__"])
        if file not in self._compiled:
            self._compiled[file] = list(
                _with_nested(compile(self.modules[file].source, file, "exec", dont_inherit=True))
            )
        if function.__code__ not in self._compiled[file]:
            raise Unknowable(f"uses {function.__qualname__}, which is no longer as {short_path(file)} has it")
        names = sorted({name for code in _with_nested(function.__code__) for name in code.co_names})
        if any(each <= set(names) for each in _BY_ANY_NAME):
            used = self._members(namespace)
        else:
            used = {name: namespace[name] for name in names if name in namespace}
            if any(type(value) in (list, ModuleType) for value in used.values()):
                for name, attributes in _used_for_attributes(self.modules[file], function).items():
                    if name in used:
                        used[name] = self._part_of(used[name], attributes)
        imported_inside = [imported_by_the_user(name) for name in names if name not in namespace]
        position = self._compiled[file].index(function.__code__)
        own = [cells, function.__defaults__, function.__kwdefaults__, vars(function)]
        return function.__qualname__, position, used, own, [each for each in imported_inside if _is_users(each)]

    def _part_of(self, value: object, attributes: set[str]) -> object:
        """Return the part of a value that matters to a function which uses only these attributes of it."""
        if type(value) is list and attributes == {"append"}:
            return "a log"
        if type(value) is ModuleType and attributes <= vars(value).keys() and self._is_users_module(vars(value)):
            return {name: vars(value)[name] for name in sorted(attributes) if name != "__dict__"}
        return value

    def _class(self, kind: type) -> object:
        module = sys.modules.get(kind.__module__)
        if module is None or not self._is_users_module(vars(module)):
            return kind.__module__, kind.__qualname__
        source = self.modules[paths.absolute(module.__file__ or "")].source
        members = {name: value for name, value in self._members(dict(vars(kind))).items() if name != "_abc_impl"}
        for name, value in vars(kind).items():
            # Special names count if the file spells them out. Python adds others, and a dataclass generates methods.
            code = getattr(inspect.unwrap(value), "__code__", None) if isinstance(value, FunctionType) else None
            is_generated = name == "__dict__" or (code and code.co_filename.startswith("<"))
            if name.startswith("__") and name.encode() in source and not is_generated:
                members[name] = value
        return kind.__qualname__, type(kind), kind.__bases__, members


class _Pickler(pickle.Pickler):
    state: StateHasher

    def persistent_id(self, value: object) -> object:
        return None if type(value) in (int, float, str, bytes) else self.state.stand_in(value)


def _pickles_itself(kind: type) -> bool:
    """Return whether one of the user's classes decides what its own pickle holds."""
    methods = (getattr(kind, name, None) for name in _OWN_PICKLING)
    return any(type(method) is FunctionType and not is_library(method.__code__.co_filename) for method in methods)


def _used_for_attributes(module: Module, function: FunctionType) -> dict[str, set[str]]:
    """Return the names that a function's source uses only as `NAME.attribute`, each with those attributes."""
    other_uses: Counter[str] = Counter()
    attributes: dict[str, set[str]] = {}
    for definition in module.syntax():
        if isinstance(definition, ast.FunctionDef) and definition.name == function.__code__.co_name:
            for node in ast.walk(definition):
                match node:
                    case ast.Name(name):
                        other_uses[name] += 1
                    case ast.Attribute(ast.Name(name), attribute):
                        other_uses[name] -= 1
                        attributes.setdefault(name, set()).add(attribute)
    return {name: used for name, used in attributes.items() if not other_uses[name]}


def _is_users(module: ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return file is not None and not is_library(file)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
