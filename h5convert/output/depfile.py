"""Make dependencies."""

import os
import re
from collections.abc import Iterable

from h5convert.common.words import short_path


def write_depfile(path: str, target: str, inputs: Iterable[str]) -> None:
    """Each input also gets an empty rule, so that deleting it rebuilds the target rather than stopping Make."""
    names = [_escaped(_spelled(name)) for name in dict.fromkeys(inputs)]
    rule = " \\\n  ".join([_as_target(_escaped(os.path.normpath(target))) + ":", *names])
    text = os.fsencode("\n".join([rule, "", *(f"{_as_target(name)}:" for name in names), ""]))
    if os.path.exists(path):
        with open(path, "rb") as file:
            if file.read() == text:  # Make starts over when a file that it includes is rewritten
                return
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(partial := f"{path}.{os.getpid()}.tmp", "wb") as file:
        file.write(text)
    os.replace(partial, path)


def _spelled(path: str) -> str:
    if path == os.getcwd():
        return "."
    return short_path(path) + "/." * (path.endswith(")") and os.path.isdir(path))  # or it is an archive's member


def _escaped(name: str) -> str:
    name = re.sub(r"[ #:\[\]*?]", r"\\\g<0>", name.replace(os.sep, "/").replace("\\", "\0"))
    # Make has no way to quote these, but it does expand a wildcard in their place.
    return re.sub(r"[=;|\x00-\x1f]|^~|&$", "?", name).replace("$", "$$")


def _as_target(name: str) -> str:
    return name.replace("%", "\\%")
