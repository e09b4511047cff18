"""The user's own Python modules, as opposed to installed libraries. They are found without importing any."""

import ast
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import NamedTuple

from h5convert.storage.local import LOCAL

SCRIPT = "h5convert_transform_"  # how the name of a module begins that was given as FILE.py
_OURS = os.path.dirname(os.path.dirname(__file__))


class Module(NamedTuple):
    """A Python file, with the source that it had when it was hashed."""

    name: str
    file: str
    source: bytes

    @property
    def is_script(self) -> bool:
        return self.name.startswith(SCRIPT)

    @property
    def package(self) -> str:
        return self.name if os.path.basename(self.file) == "__init__.py" else self.name.rpartition(".")[0]

    def syntax(self) -> Iterator[ast.AST]:
        """Yield the nodes of its syntax tree. There are none if it has a syntax error, which its import will report."""
        try:
            return ast.walk(ast.parse(self.source))
        except (SyntaxError, ValueError):
            return iter(())


class HashedLoader(SourceFileLoader):
    """Loads the very bytes that were hashed, rather than the file as it is by now, or a stale .pyc."""

    def __init__(self, module: Module) -> None:
        super().__init__(module.name, module.file)
        self._source = module.source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)


def is_library(file: str) -> bool:
    """Return whether a file belongs to Python, to an installed package or to h5convert, rather than to the user."""
    if not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep)):
        return True
    return file.startswith((sysconfig.get_path("stdlib") + os.sep, _OURS + os.sep, "<frozen "))


def imported_by_the_user(name: str) -> ModuleType | None:
    """Return a module if this process has imported it for its own purposes, and not to run a transform."""
    module = sys.modules.get(name)
    return None if isinstance(getattr(module, "__loader__", None), HashedLoader) else module


def find_spec(name: str, folder: str) -> ModuleSpec | None:
    """Find a module as `import` would, with `folder` at the end of the search path."""
    if module := imported_by_the_user(name):
        return getattr(module, "__spec__", None)
    parent, _, _ = name.rpartition(".")
    if parent:
        package = find_spec(parent, folder)
        places = package and package.submodule_search_locations
        return _in_folders(name, places) if places else None
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    specs = (finder.find_spec(name, None) for finder in finders)
    usual = next((spec for spec in specs if spec and not isinstance(spec.loader, HashedLoader)), None)
    return usual or _in_folders(name, [folder])


def _in_folders(name: str, folders: Iterable[str]) -> ModuleSpec | None:
    # By its last name alone, or a package without __init__.py would look for its parent among the imported ones.
    return PathFinder.find_spec(name.rpartition(".")[2], list(folders))


def with_local_imports(modules: Iterable[Module], folder: str) -> list[Module]:
    """Return these modules and the user's modules that they import at any depth, also inside functions.

    Raises OSError.
    """
    importlib.invalidate_caches()
    found = list(modules)
    tried = {module.name for module in found}
    for module in found:  # which grows meanwhile
        for name in imported_names(module):
            if name in tried:
                continue
            tried.add(name)
            top = find_spec(name.partition(".")[0], folder)
            spec = find_spec(name, folder) if top and not is_library(top.origin or "") else None
            if spec and spec.origin and spec.origin.endswith(".py") and not is_library(spec.origin):
                found.append(Module(name, spec.origin, LOCAL.read(spec.origin)))
    return found


def imported_names(module: Module) -> Iterator[str]:
    """Yield each name that a module imports, and the packages above it. Some may be functions rather than modules."""
    names = [module.package]
    for node in module.syntax():
        match node:
            case ast.Import(names=aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(module=origin, names=aliases, level=level):
                above = module.package.rsplit(".", level - 1)[0] if level else ""
                names += [".".join(filter(None, (above, origin, alias.name))) for alias in aliases]
            case ast.Call(
                func=ast.Name("import_module") | ast.Attribute(attr="import_module"), args=[ast.Constant(str(name)), *_]
            ):
                names.append(name)
    for name in names:
        levels = name.split(".")
        if all(levels):
            yield from (".".join(levels[: depth + 1]) for depth in range(len(levels)))


def variables_named_in(modules: Iterable[Module]) -> dict[str, str]:
    """Return the environment variables that these modules may read: those that are set, and whose names they
    spell out.
    """
    readers = (module for module in modules if b"environ" in module.source or b"getenv" in module.source)
    spelled = {node.value for module in readers for node in module.syntax() if isinstance(node, ast.Constant)}
    return {name: value for name, value in sorted(os.environ.items()) if name in spelled}
