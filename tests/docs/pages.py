"""Runs the code blocks of a page in their order, and gives what they print.

| block | what becomes of it |
|---|---|
| `console` | Each line after `$` runs in bash. The other lines are what it prints |
| `sh` | It runs in bash |
| `python` | It runs, with the names of the blocks before it. An `output` block after it is what it prints |
| `make`, or one whose first line is like `# NAME.py` | It is saved as a file |

A comment `<!-- needs ... -->` before a block leaves it out, and `<!-- figures vary -->` lets its numbers differ.
"""

import contextlib
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import inputs
import recipes
from support import REPOSITORY

from h5convert import H5ConvertWarning

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*\n)", re.MULTILINE)


class Block(NamedTuple):
    remark: str
    language: str
    text: str
    span: tuple[int, int]


def blocks(page):
    found = (Block(each[1] or "", each[2], each[3], each.span(3)) for each in BLOCK.finditer(page.read_text()))
    languages = ("console", "sh", "python", "output", "make", "toml")
    return [block for block in found if block.language in languages and not block.remark.startswith("needs")]


def comparable(block, text):
    """A transcript without what differs from run to run."""
    if block.remark == "figures vary":  # and then so may the fastest loader, which `bench` ends with
        return re.sub(r"[\d.,]+|\s|warm|cold|partly|[KMG]iB|(?s:The shards load.*|Conversion did not help.*)", "", text)
    return re.sub(r"in [\d.]+ s\b", "", text)


def run(command, folder):
    """In a process group of its own, so that what a block starts in the background ends with it."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment |= {"XDG_CACHE_HOME": str(folder / ".cache"), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"PET_LOCAL_ADDR": "127.0.0.1", "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": ""}
    for name in ("MAKEFLAGS", "MAKELEVEL"):
        environment.pop(name, None)
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read()
    assert process.wait() == 0, f"{command}\n{output}"
    return output.replace(f"{folder}/", "").replace(str(folder), "/path/to/your/folder")


def transcripts(page, folder, bucket=None):
    """Run a page in a new process. Return each block that shows output, with the text that it should have."""
    run([sys.executable, __file__, page, bucket or ""], folder)
    shown = [block for block in blocks(page) if block.language in ("console", "output")]
    return list(zip(shown, json.loads((folder / "transcripts.json").read_text()), strict=True))


def run_here(page, bucket):
    folder, names, printed, texts = Path.cwd(), {"__name__": "__main__"}, io.StringIO(), []
    inputs.make_for(page.read_text(), folder)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])

    def real(code):
        return code.replace("8786", port).replace("s3://lab", bucket)

    def shell(code):
        output = run(["bash", "-euc", "set -o pipefail\n" + real(code)], folder)
        return output.replace(bucket, "s3://lab") if bucket else output

    warnings.simplefilter("error", H5ConvertWarning)
    for _, language, text, _ in blocks(page):
        if language == "make":
            Path("Makefile").write_text(text)
        elif file := re.match(r"# (\w+\.(py|toml))\n", text):
            Path(file[1]).write_text(text)
        elif language == "sh":
            shell(text)
        elif language == "console":
            texts.append("".join(f"$ {command}{shell(command)}" for command in COMMAND.findall(text)))
        elif language == "output":
            texts.append(printed.getvalue())
        else:
            with contextlib.redirect_stdout(printed := io.StringIO()):
                exec(real(text), names)
    if check := getattr(recipes, f"check_{page.stem}", None):
        check(names, texts)
    Path("transcripts.json").write_text(json.dumps(texts))


def rewrite(page, found):
    text = page.read_text()
    for block, new in reversed(found):
        text = text[: block.span[0]] + new + text[block.span[1] :]
    page.write_text(text)


if __name__ == "__main__":
    run_here(Path(sys.argv[1]), sys.argv[2])
