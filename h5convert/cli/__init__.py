"""The command line: it parses, calls and prints."""

import gc
import os
import signal
import sys
from typing import NoReturn

from h5convert.cli.console import Terminated


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # we do no algebra, and its threads spin at start-up
    signal.signal(signal.SIGTERM, _terminate)
    try:
        from h5convert.cli.app import app

        app(prog_name="h5convert")
    except KeyboardInterrupt as interrupt:
        sys.exit(143 if isinstance(interrupt, Terminated) else 130)
    finally:
        gc.freeze()  # spares a last collection at exit
