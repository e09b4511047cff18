"""Parses CF's units of time, such as `hours since 2020-01-01`. numpy reads ISO dates, and xarray all other
spellings.
"""

import functools
import re
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.shared_state import without_needless_warnings
from h5convert.errors import Refused

SECOND = 10**9
NANOSECONDS = {
    "days": 86_400 * SECOND,
    "hours": 3600 * SECOND,
    "minutes": 60 * SECOND,
    "seconds": SECOND,
    "milliseconds": 10**6,
    "microseconds": 10**3,
    "nanoseconds": 1,
}
MODEL_UNITS = "microseconds since 1970-01-01"  # of the times of a calendar that datetime64 cannot hold

_PROLEPTIC = "proleptic_gregorian"
_REAL_CALENDARS = ("standard", "gregorian", _PROLEPTIC)
_REFORM = "1582-10-15"  # before it, the standard calendar is the Julian one
_ISO = re.compile(
    r"(?P<unit>\w+) since (\d{4})-(\d\d?)-(\d\d?)"
    r"(?:[ T](\d\d?):(\d\d?)(?::(\d\d?)(?:\.(?P<fraction>\d{1,9}))?)?(?: ?\+00?:00)?)?(?:Z| UTC)?"
)


class Clock(NamedTuple):
    """The unit and the origin of numbers that count time."""

    unit: int  # in nanoseconds
    origin: int | None  # in nanoseconds since 1970; None for durations
    calendar: str = ""  # only if it is a model's, such as noleap


class Undecodable(Exception):
    """Attributes cannot be applied to a variable's numbers. The message says why."""


def is_real_calendar(calendar: str) -> bool:
    return calendar.lower() in _REAL_CALENDARS


@functools.lru_cache(256)
def parse_clock(units: str, calendar: str) -> Clock:
    """Parse `UNIT since DATE`. Raises Undecodable, or Refused if that takes xarray and it is not installed."""
    calendar = calendar.lower()
    iso = _ISO.fullmatch(units.strip())
    unit = NANOSECONDS.get(iso["unit"].lower().removesuffix("s") + "s") if iso else None
    time = "{}-{:0>2}-{:0>2}T{:0>2}:{:0>2}:{:0>2}".format(*iso.groups("")[1:7]) if iso else ""
    if iso and unit and is_real_calendar(calendar) and (calendar == _PROLEPTIC or time >= _REFORM):
        try:
            seconds = int(np.datetime64(time, "s").astype(np.int64))
        except ValueError:
            raise Undecodable(f"there is no date {time}") from None
        return Clock(unit, seconds * SECOND + int((iso["fraction"] or "").ljust(9, "0")))

    origin, one_later = _decoded_by_xarray([0, 1], units, calendar)
    start = _since_1970(origin)
    return Clock(_since_1970(one_later) - start, start, "" if is_real_calendar(calendar) else origin.calendar)


def _decoded_by_xarray(numbers: list[int], units: str, calendar: str) -> Any:
    try:
        import cftime  # noqa: F401 (xarray needs it for distant origins, and for the calendars of models)
        import xarray
    except ImportError:
        raise Refused(
            f"times in {units!r}, on the calendar {calendar!r}, need the extra `times`. "
            "Run: pip install 'h5convert[times]'"
        ) from None
    stored = xarray.Dataset({"time": ("step", numbers, {"units": units, "calendar": calendar})})
    try:
        with without_needless_warnings():
            times = xarray.decode_cf(stored)["time"].values
    except (ValueError, OverflowError):
        times = None
    if times is None or times.dtype.kind not in "MO":
        raise Undecodable(f"xarray reads no times in {units!r}, on the calendar {calendar!r}")
    return times


def _since_1970(time: Any) -> int:
    """Return the nanoseconds since 1970 of a datetime64, or of a date of cftime."""
    if isinstance(time, np.datetime64):
        return int(time.astype("M8[ns]").astype(np.int64))
    epoch = time.replace(year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0)
    return int((time - epoch) // timedelta(microseconds=1)) * 1000
