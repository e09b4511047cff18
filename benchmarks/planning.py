"""All of a conversion that comes before its first task runs: `python -m benchmarks.planning SRC OUT`."""

import sys
from unittest import mock

from h5convert import convert
from h5convert.events import Silent


class Planned(Exception):
    pass


class StopAtTheFirstTask(Silent):
    def begin(self, step: str, total: int, unit: str) -> None:
        if step == "converting":
            raise Planned(total)


if __name__ == "__main__":
    try:
        with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=2**60)):
            convert(sys.argv[1], sys.argv[2], listener=StopAtTheFirstTask())
    except Planned as planned:
        sys.exit(planned.args[0] < 10**14)
