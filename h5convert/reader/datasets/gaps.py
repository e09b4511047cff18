"""Finds the gaps in time at which windows end: those that `spacing` describes, or those in any regular field
of times.
"""

import re
import warnings
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.model.clocks import NANOSECONDS
from h5convert.reader.datasets.shards import RowsView
from h5convert.reader.rows import in_blocks

TimeStep = float | np.timedelta64 | timedelta
Spacing = Mapping[str, TimeStep | tuple[TimeStep, TimeStep]]
"""For each field, the step from one row to the next, or a pair of the least and the greatest step."""

_PANDAS_UNITS = {
    "date": "days",
    "datetime64[s]": "seconds",
    "datetime64[ms]": "milliseconds",
    "datetime64[us]": "microseconds",
    "datetime64[ns]": "nanoseconds",
    "datetime64": "nanoseconds",
}
_UNIT_OF_TIME = re.compile(r"[mnuµ]?s(ec)?|((milli|micro|nano)?second|min(ute)?|h(ou)?r|day)s?|h")
_TOLERANCE = 0.25  # of the usual step. Months differ by less, and so do the times of a sensor
_FEW = 0.25  # of the steps. If fewer fit the spacing, it is likely a mistake
_ROUNDING = 1e-6  # of a step. Times that were stored as floats are off by less


def rows_after_gaps(view: RowsView, spacing: Spacing, run_starts: Indices) -> Indices:
    """Return the positions at which some field does not advance from the row before by its step in `spacing`."""
    if not isinstance(spacing, Mapping):
        raise InvalidArgument(f'spacing must be like {{"time": np.timedelta64(6, "h")}}, not {spacing!r}.')
    found = [np.empty(0, np.int64)]
    for name, step in spacing.items():
        view.require_one_value(name, "spacing")
        ends = step if isinstance(step, tuple | list) and len(step) == 2 else (step, step)
        in_months = all(isinstance(end, np.timedelta64) and np.datetime_data(end.dtype)[0] in "YM" for end in ends)
        least, most = sorted(_amount(view, name, end, in_months) for end in ends)
        fitting = total = 0
        example = None
        for at, times in _times_in_blocks(view, name):
            steps = _steps(times.astype("M8[M]").view(np.int64) if in_months else times)
            fits = (least - _slack(least, times) <= steps) & (steps <= most + _slack(most, times))
            within = ~np.isin(at + 1, run_starts)
            found.append(at[~fits] + 1)
            fitting += int(fits[within].sum())
            total += int(within.sum())
            if within.any():
                example = np.quantile(_steps(times)[within], 0.5, method="lower")
        if example is not None and fitting < _FEW * total:
            rows = f"only {fitting:,} of {total:,} pairs of rows" if fitting else "no two rows"
            message = (
                f"{view.output.store.path}: {rows} are {step} apart in {name!r}, which advances by about "
                f"{_duration(example, _unit_of(view, name) or '')}. Give the step from one row to the next, or a "
                "pair of the least and the most. To skip rows, give the window as offsets, such as [0, 6, 12]."
            )
            if not fitting:
                raise InvalidArgument(message)
            warnings.warn(message, H5ConvertWarning, stacklevel=4)
    return np.concatenate(found)


def _slack(bound: float, times: Array) -> float | Array:
    """Return how far each step between these times may miss a bound because of rounding."""
    if times.dtype.kind == "f":  # the later the time, the coarser
        return np.asarray(np.clip(2 * np.spacing(np.abs(times[1:])), _ROUNDING * abs(bound), _TOLERANCE * abs(bound)))
    return _ROUNDING * abs(bound) if times.dtype.kind in "Mm" else 0.0


def _amount(view: RowsView, name: str, step: Any, in_months: bool) -> float:
    """Convert a step that a user gave into the unit in which `_steps` measures a field."""
    kind = view.field(name).dtype.kind
    unit = _unit_of(view, name)
    is_duration = isinstance(step, np.timedelta64 | timedelta)
    if in_months and kind == "M":
        return float(step / np.timedelta64(1, "M"))
    if is_duration and not in_months and unit in NANOSECONDS:
        return float(np.timedelta64(step) / np.timedelta64(NANOSECONDS[unit], "ns"))
    if not is_duration and kind in "iuf" and isinstance(step, int | float | np.number):
        return float(step)
    raise InvalidArgument(
        f"{view.output.store.path}: spacing has the step {step!r} for {name!r}, which is "
        f'{view.field(name).dtype.name}. Give a duration for times, as in np.timedelta64(6, "h"), and a number '
        "for numbers."
    )


def _times_in_blocks(view: RowsView, name: str) -> Iterator[tuple[Indices, Array]]:
    """Yield blocks of positions, with the times at those positions and at the one that follows the last."""
    for at in in_blocks(view.size - 1):
        yield at, np.asarray(view.values(name, np.append(at, at[-1] + 1))).reshape(-1)


def _unit_of(view: RowsView, name: str) -> str | None:
    """Return the unit of a field of times, such as "seconds", or None if it declares none."""
    if view.field(name).dtype.kind in "Mm":
        return "nanoseconds"
    attrs = view.attrs_of(name)
    # pandas stores an index of dates as integers.
    kind = attrs.get("index_kind" if name.endswith("/index") and "index_kind" in attrs else "kind")
    unit, since, _ = "".join(map(str, np.ravel(attrs.get("units", "")))).partition(" since ")
    return _PANDAS_UNITS.get(str(kind)) or (unit.lower().removesuffix("s") + "s" if since else None)


def rows_after_usual_gaps(view: RowsView, run_starts: Indices) -> Indices:
    """Return the positions, within these runs of rows, at which a regular field of times misses its usual step."""
    found = [np.empty(0, np.int64)]
    for name, column in view.output.store.manifest.fields.items():
        encoding = column.encoding
        is_number = encoding.uniform and encoding.shape in ((), (1,)) and column.per == "sample"
        if is_number and np.dtype(encoding.dtype).kind in "iufM" and _holds_times(view, name):
            found.append(_gaps_in(view, name, run_starts))
    return np.unique(np.concatenate(found))


def _holds_times(view: RowsView, name: str) -> bool:
    """Return whether a field holds dates, or numbers whose `units` are seconds or the like."""
    attrs = view.attrs_of(name)
    units = "".join(map(str, np.ravel(attrs.get("units", attrs.get("unit", "")))))
    return bool(_unit_of(view, name) or _UNIT_OF_TIME.fullmatch(units.strip().lower()))


def _gaps_in(view: RowsView, name: str, run_starts: Indices) -> Indices:
    usual = 0.0
    steps_seen = 0
    found = [np.empty(0, np.int64)]
    for at, times in _times_in_blocks(view, name):
        steps = _steps(times)
        within = ~np.isin(at + 1, run_starts) & ~np.isnan(steps)
        steps, at = steps[within], at[within]
        if not usual and (steps > 0).any():
            usual = float(np.quantile(steps[steps > 0], 0.5, method="lower"))
        steps_seen += len(steps)
        found.append(at[np.abs(steps - usual) > _TOLERANCE * usual] + 1)
    gaps = np.concatenate(found)
    return gaps if 2 * len(gaps) <= steps_seen else gaps[:0]  # events have no usual step


def _steps(times: Array) -> Array:
    """Return the differences of consecutive times as floats, in nanoseconds for dates. Beside a missing time, NaN."""
    if times.dtype.kind in "Mm":
        return np.asarray(np.diff(times) / np.timedelta64(1, "ns"))
    return np.diff(times.astype(np.float64 if times.dtype.kind == "f" else np.int64)).astype(np.float64)


def _duration(amount: float, unit: str) -> str:
    """Spell a duration in the largest unit of which it is at least one, as in "6 hours"."""
    if unit in NANOSECONDS:
        nanoseconds = amount * NANOSECONDS[unit]
        unit = next((name for name, size in NANOSECONDS.items() if abs(nanoseconds) >= size), unit)
        amount = nanoseconds / NANOSECONDS[unit]
    return f"{amount:g} {unit.removesuffix('s') if amount == 1 else unit}".rstrip()
