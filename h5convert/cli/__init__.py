"""The command line, which only parses arguments, calls `commands` and prints. Each command has a module."""

import gc
import os
import signal
import sys
from typing import NoReturn

from h5convert.cli.console import Terminated, exit_code_of


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # we do no algebra, and its threads spin at start-up
    gc.set_threshold(20_000)  # imports make many objects and no garbage, and by default it looks after every 700
    signal.signal(signal.SIGTERM, _terminate)
    try:
        from h5convert.cli.app import app

        app(prog_name="h5convert")
    except KeyboardInterrupt as interrupt:
        sys.exit(exit_code_of(interrupt))
    finally:
        gc.freeze()  # spares a last collection at exit
