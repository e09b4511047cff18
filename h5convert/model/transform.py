"""Identifies the function of `--transform`, and detects whether it has changed, without importing it.

Where that cannot be told, the function counts as changed.
"""

import functools
import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from h5convert.common.digests import digest
from h5convert.errors import InvalidArgument
from h5convert.model.modules import (
    SCRIPT,
    Module,
    find_spec,
    imported_by_the_user,
    is_library,
    variables_named_in,
    with_local_imports,
)
from h5convert.model.state import StateHasher, Unknowable
from h5convert.storage import paths
from h5convert.storage.local import LOCAL

Function = Callable[..., Any]


class Transform(NamedTuple):
    """The function of `--transform`: `function` itself, or the one called `name` in the first of `modules`."""

    name: str
    digest: str  # changes with the function
    token: str  # differs for each conversion, which loads the function anew
    modules: list[Module]  # its own, and the local ones that those import
    doubt: str = ""  # why nothing tells whether it changed. Then its digest is random
    function: Function | None = None
    folder: str = ""  # from which it may import, as a script can

    @property
    def files(self) -> list[str]:
        return [module.file for module in self.modules]

    def was_edited(self) -> bool:
        """Return whether one of its files has changed since it was hashed."""
        try:
            return any(LOCAL.read(module.file) != module.source for module in self.modules)
        except OSError:
            return True


def parse_transform(given: str | Function) -> Transform:
    """Identify a transform.

    Its digest covers its files, the environment variables that they name, and its live state.
    """
    token = os.urandom(16).hex()
    folder = os.getcwd()  # the `h5convert` command finds what `python -m h5convert` finds
    state = StateHasher()
    if callable(given):
        inner = given.func if isinstance(given, functools.partial) else given
        name = getattr(inner, "__name__", type(inner).__name__)
        transform = Transform(name, token, token, [], function=given)
        if "<" in getattr(inner, "__qualname__", ""):
            return transform._replace(doubt="is a lambda or a closure, with no source file of its own to tell a change")
    else:
        transform = _named(given, token, folder)
        folder = transform.folder

    try:
        live: object = transform.function
        if live is None:
            transform = transform._replace(modules=with_local_imports(transform.modules, folder))
            live = list(filter(None, (imported_by_the_user(module.name) for module in transform.modules[1:])))
        live_digest = state.digest(live) if transform.function or live else None
        known = {module.file for module in transform.modules}
        reached = [module for file, module in state.modules.items() if file not in known]
        transform = transform._replace(modules=[*transform.modules, *with_local_imports(reached, folder)])
    except Unknowable as reason:
        return transform._replace(doubt=str(reason))
    except OSError as error:
        return transform._replace(doubt=f"imports {error.filename}, which cannot be read")

    sources = sorted(digest(module.source) for module in transform.modules)
    variables = variables_named_in(transform.modules)
    return transform._replace(digest=digest(json.dumps([sources, transform.name, live_digest, variables])))


def _named(given: str, token: str, folder: str) -> Transform:
    """Find the module of `FILE.py:NAME` or `MODULE:NAME`. What that module imports is not yet followed."""
    place, _, name = os.fspath(given).rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise InvalidArgument(f"--transform {given!r} is not of the form FILE.py:NAME or MODULE:NAME.")
    if place.endswith(".py") or "/" in place or os.sep in place:
        file = paths.absolute(os.path.expanduser(place))
        folder = os.path.dirname(file)
        place = SCRIPT + token
    elif (spec := find_spec(place, folder)) and spec.has_location and spec.origin:
        file = spec.origin
    else:
        raise InvalidArgument(
            f"--transform {given!r}: there is no module {place!r} with a file. Install it, or give FILE.py:NAME."
        )
    try:
        module = Module(place, file, LOCAL.read(file))
    except OSError as error:
        raise InvalidArgument(f"--transform {given!r}: {file} cannot be read: {error.strerror}.") from None
    function = None
    if not is_library(file):  # one that the user has imported may have been given other settings since
        function = functools.reduce(
            lambda found, part: getattr(found, part, None), name.split("."), imported_by_the_user(place)
        )
    return Transform(name, token, token, [module], function=function if callable(function) else None, folder=folder)
