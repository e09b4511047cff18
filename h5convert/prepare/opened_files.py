"""Notes the files that a transform opens, which are dependencies of the output.

Python's audit hook sees every `open` of Python code, and so those of numpy, pandas, Pillow and torch. h5py opens its
files in C, and is made to report them too.
"""

import contextlib
import functools
import os
import sys
import threading
from typing import Any

from h5convert.hdf5.file.opening import audit_opens
from h5convert.model.modules import is_library
from h5convert.storage import paths
from h5convert.storage.base import Stamp
from h5convert.storage.local import LOCAL

_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/")
_CODE = (".py", ".pyc")  # the user's modules are watched by their bytes
_ALWAYS_TOLD = 256  # files
_WRITES = os.O_WRONLY | os.O_RDWR

_watching = threading.local()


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
        """The files on which the latest results may depend, as they were when opened. None stands for an absent one.

        The first files are in every answer, since a transform often reads a table once and keeps it. Later ones, such
        as a file for each sample, are told once.
        """
        news, self._news = self._first | self._news, {}
        return {path: stamp for path, stamp in news.items() if path not in self._written}


@functools.cache
def _install_hook() -> None:
    """A hook cannot be removed, so there is one for each process, which does nothing outside a transform."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (files := getattr(_watching, "files", None)) and not isinstance(arguments[0], int):
            files.note(os.fsdecode(arguments[0]), arguments[2])

    sys.addaudithook(hook)
    audit_opens()
