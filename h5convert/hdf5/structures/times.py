"""CF's times, such as `hours since 2020-01-01`, as datetime64 in nanoseconds."""

import re

import numpy as np

from h5convert.common.memory import Array
from h5convert.errors import Refused
from h5convert.model.catalog import Node
from h5convert.model.structures import Clock

NOT_A_TIME = np.iinfo(np.int64).min
_LAST = np.iinfo(np.int64).max

_SECOND = 10**9
_DAY = 86_400 * _SECOND
_NANOSECONDS = {
    **dict.fromkeys(("day", "d"), _DAY),
    **dict.fromkeys(("hour", "hr", "h"), 3600 * _SECOND),
    **dict.fromkeys(("minute", "min"), 60 * _SECOND),
    **dict.fromkeys(("second", "sec", "s"), _SECOND),
    **dict.fromkeys(("millisecond", "millisec", "msec", "ms"), 10**6),
    **dict.fromkeys(("microsecond", "microsec"), 10**3),
    "nanosecond": 1,
}
_MIXED_CALENDARS = ("standard", "gregorian")  # Julian before the reform
_REFORM = (1582, 10, 15)
_JULIAN_DAY_OF_1970 = 2_440_588

_DATE = (
    r"(?P<year>\d{1,4})(?:[-/](?P<month>\d\d?)(?:[-/](?P<day>\d\d?))?)?"
    r"(?:(?:T|\s+)(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:\.(?P<fraction>\d*))?)?)?)?"
    r"\s*(?:Z|UTC|GMT)?\s*(?:(?P<sign>[+-]|(?<=\s))(?P<zone_hour>\d\d?)(?::?(?P<zone_minute>\d\d))?)?"
)


class Undecodable(Exception):
    """Why attributes cannot be applied to the numbers."""


def unit_of(word: str) -> int | None:
    """The nanoseconds in a unit of time."""
    word = word.strip().lower()
    return _NANOSECONDS.get(word) or _NANOSECONDS.get(word.removesuffix("s"))


def parse_clock(units: str, calendar: str) -> Clock:
    """The clock of `UNIT since DATE`. Raises Undecodable."""
    calendar = calendar.lower()
    if calendar not in (*_MIXED_CALENDARS, "proleptic_gregorian"):
        raise Undecodable(f"datetime64 cannot hold the dates of the calendar {calendar!r}")
    word, _, origin = units.partition(" since ")
    unit = unit_of(word)
    if unit is None:
        raise Undecodable(f"{word!r} is no unit of time with a fixed length")
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)\b", r"\1-\2-\3", origin.strip())
    date = re.fullmatch(_DATE, text)
    if not date:
        raise Undecodable(f"{origin!r} is not a date of the form 2020-01-31 12:00:00")
    days = _days(int(date["year"]), int(date["month"] or 1), int(date["day"] or 1), calendar)
    seconds = 3600 * int(date["hour"] or 0) + 60 * int(date["minute"] or 0) + int(date["second"] or 0)
    zone = 3600 * int(date["zone_hour"] or 0) + 60 * int(date["zone_minute"] or 0)
    seconds += zone if date["sign"] == "-" else -zone
    fraction = int((date["fraction"] or "").ljust(9, "0")[:9])
    return Clock(unit, days * _DAY + seconds * _SECOND + fraction)


def _days(year: int, month: int, day: int, calendar: str) -> int:
    """From 1970-01-01 to a date."""
    if calendar in _MIXED_CALENDARS and (year, month, day) < _REFORM:
        if not (year and 1 <= month <= 12 and 1 <= day <= 31):
            raise Undecodable(f"the {calendar} calendar has no date {year}-{month}-{day}")
        # The Julian day number. Years are counted from March of 4801 BC, so that a leap day comes last.
        years, months = divmod((year + 4800) * 12 + month - 3, 12)
        return day + (153 * months + 2) // 5 + 365 * years + years // 4 - 32083 - _JULIAN_DAY_OF_1970
    try:
        return int(np.datetime64(f"{year:04}-{month:02}-{day:02}", "D").astype(np.int64))
    except ValueError:
        raise Undecodable(f"there is no date {year}-{month}-{day}") from None


def as_times(numbers: Array, clock: Clock, node: Node) -> Array:
    """NaN and the lowest int64 become NaT."""
    missing = np.isnan(numbers) if numbers.dtype.kind == "f" else numbers == NOT_A_TIME
    counts = numbers[~missing]
    origin = clock.origin or 0
    rough = counts.astype(np.float64) * clock.unit + origin
    if (outside := np.abs(rough) >= _LAST).any():
        raise Refused(
            f"{node.place}: the time {counts[outside][0]} lies outside the years 1678 to 2261, which datetime64 holds. "
            "Leave it out with --exclude, or convert without --decode."
        )
    times = np.full(numbers.shape, NOT_A_TIME)
    # Sums wrap around in int64. The result is known to be in range, so it is right even if the origin is not.
    wrapped_origin = (origin + 2**63) % 2**64 - 2**63
    times[~missing] = _elapsed(counts, clock.unit, origin) + wrapped_origin
    return times.view(node.leaf.dtype)


def _elapsed(counts: Array, unit: int, origin: int) -> Array:
    """Nanoseconds, modulo 2**64, and rounded as xarray rounds."""
    if counts.dtype.kind != "f":
        return counts.astype(np.int64) * unit
    nanoseconds = counts.astype(np.float64) * unit
    if abs(origin) < _LAST and (np.abs(nanoseconds) < _LAST).all():
        return nanoseconds.astype(np.int64)
    # From a distant origin, xarray leaves it to cftime. That rounds to microseconds, and one off to the second.
    microseconds: Array = np.rint(counts.astype(np.longdouble) * unit / 1000).astype(np.int64)
    if unit >= _SECOND:
        microseconds[microseconds % 10**6 == 1] -= 1
        microseconds[microseconds % 10**6 == 10**6 - 1] += 1
    return microseconds * 1000
