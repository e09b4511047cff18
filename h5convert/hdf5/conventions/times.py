"""Decodes numbers that count time, with the rounding of xarray and cftime."""

import contextlib

import numpy as np

from h5convert.common.memory import Array
from h5convert.errors import BadSource, Refused
from h5convert.hdf5.file.datasets import Datasets
from h5convert.model.catalog import Attrs, Node, Period, single
from h5convert.model.clocks import SECOND, Clock

NOT_A_TIME = np.iinfo(np.int64).min
_LAST = np.iinfo(np.int64).max


def period_of(datasets: Datasets, attrs: Attrs, node: Node) -> Period | None:
    """Return the first and the last value of a time with CF's units, or of pandas dates.

    Return None for any other node.
    """
    if members := node.leaf.members:
        units = attrs.get("index_kind" if members == ("index",) else f"{members[0]}_dtype")
    else:
        units = single(attrs.get("units", attrs.get("kind", attrs.get("value_type"))))
    if not isinstance(units, str) or not (" since " in units or units.startswith("date")):
        return None
    if (
        node.shape[1:] not in ((), (1,))
        or 0 in node.shape
        or node.leaf.element != "number"
        or node.leaf.dtype[1] not in "iuf"
    ):
        return None
    ends = tuple(range(0, size, max(1, size - 1)) for size in node.shape)
    with contextlib.suppress(BadSource):  # whoever reads all of it will say so
        values = datasets.values(node, ends).reshape(-1).tolist()
        return Period(values[0], values[-1], units, str(single(attrs.get("calendar", "standard"))))
    return None


def as_times(numbers: Array, clock: Clock, node: Node) -> Array:
    """Convert counts to nanoseconds since 1970, or to microseconds on a model's calendar.

    NaN and the lowest int64 become NaT.
    """
    missing = np.isnan(numbers) if numbers.dtype.kind == "f" else numbers == NOT_A_TIME
    counts = numbers[~missing]
    origin = clock.origin or 0
    tick = 1000 if clock.calendar else 1
    rough = (counts.astype(np.float64) * clock.unit + origin) / tick
    if (outside := np.abs(rough) >= _LAST).any():
        held = "that int64 holds in microseconds" if clock.calendar else "1678 to 2261, which datetime64 holds"
        raise Refused(
            f"{node.place}: the time {counts[outside][0]} lies outside the years {held}. "
            "Leave it out with --exclude, or store the raw numbers with --no-decode."
        )
    times = np.full(numbers.shape, NOT_A_TIME)
    if clock.calendar:
        times[~missing] = _microseconds(counts, clock.unit) + origin // tick
    else:
        # Sums wrap around in int64. The result is known to be in range, so it is right even if the origin is not.
        wrapped_origin = (origin + 2**63) % 2**64 - 2**63
        times[~missing] = _nanoseconds(counts, clock.unit, origin) + wrapped_origin
    return times.view(node.leaf.dtype)


def _nanoseconds(counts: Array, unit: int, origin: int) -> Array:
    """Convert counts of a unit to nanoseconds modulo 2**64, rounded as xarray rounds."""
    if counts.dtype.kind != "f":
        return counts.astype(np.int64) * unit
    nanoseconds = counts.astype(np.float64) * unit
    if abs(origin) < _LAST and (np.abs(nanoseconds) < _LAST).all():
        return nanoseconds.astype(np.int64)
    return _microseconds(counts, unit) * 1000  # from a distant origin, xarray leaves it to cftime


def _microseconds(counts: Array, unit: int) -> Array:
    """Convert counts of a unit to microseconds.

    As in cftime, a result within one microsecond of a second becomes that second.
    """
    if counts.dtype.kind != "f":
        return counts.astype(np.int64) * (unit // 1000)
    microseconds: Array = np.rint(counts.astype(np.longdouble) * unit / 1000).astype(np.int64)
    if unit >= SECOND:
        microseconds[microseconds % 10**6 == 1] -= 1
        microseconds[microseconds % 10**6 == 10**6 - 1] += 1
    return microseconds
