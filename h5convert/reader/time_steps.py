"""Finds the gaps in a dataset's time, which consecutive rows would hide."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from h5convert.common.memory import Array, Indices
from h5convert.common.words import count
from h5convert.model.clocks import NANOSECONDS
from h5convert.reader.dataset import ShardDataset
from h5convert.reader.rows import in_blocks

_PANDAS_UNITS = {
    "date": "days",
    "datetime64[s]": "seconds",
    "datetime64[ms]": "milliseconds",
    "datetime64[us]": "microseconds",
    "datetime64[ns]": "nanoseconds",
    "datetime64": "nanoseconds",
}
_TOLERANCE = 0.25  # of the usual step. Months differ by less, and so do the times of a sensor


def gap_warning(dataset: ShardDataset, run_starts: Indices) -> str | None:
    """What to say if time does not advance evenly within these runs of rows. Only a field of times is read."""
    for name, column in dataset.store.manifest.fields.items():
        encoding = column.encoding
        is_number = encoding.dense and encoding.shape == () and column.per == "sample"
        unit, since, _ = "".join(map(str, np.ravel(column.attrs.get("units", "")))).partition(" since ")
        if is_number and np.dtype(encoding.dtype).kind == "M":
            unit = "nanoseconds"
        elif is_number and (of_pandas := _unit_of_date_index(name, column.attrs)):
            unit = of_pandas
        elif not (is_number and since and np.dtype(encoding.dtype).kind in "iuf"):
            continue
        if message := _gaps_in(dataset, name, unit, run_starts):
            return message
    return None


def _unit_of_date_index(name: str, attrs: Mapping[str, Any]) -> str | None:
    """pandas stores an index of dates as integers."""
    return _PANDAS_UNITS.get(
        str(attrs.get("index_kind" if name.endswith("/index") and "index_kind" in attrs else "kind"))
    )


def _gaps_in(dataset: ShardDataset, name: str, unit: str, run_starts: Indices) -> str | None:
    usual = 0.0
    steps_seen = gaps = widest_at = 0
    widest = 0.0
    for at in in_blocks(len(dataset) - 1):
        steps = _steps(np.asarray(dataset.values(name, np.append(at, at[-1] + 1))))
        within = ~np.isin(at + 1, run_starts) & ~np.isnan(steps)
        steps, at = steps[within], at[within]
        if not usual and (steps > 0).any():
            usual = float(np.quantile(steps[steps > 0], 0.5, method="lower"))
        odd = np.flatnonzero(np.abs(steps - usual) > _TOLERANCE * usual)
        steps_seen += len(steps)
        gaps += len(odd)
        if len(odd) and abs(steps[worst := odd[np.abs(steps[odd]).argmax()]]) >= abs(widest):
            widest, widest_at = steps[worst], at[worst]
    if not gaps or 2 * gaps > steps_seen:  # events have no usual step
        return None
    return (
        f"windows step over {count(gaps, 'gap')} in {name!r}, which usually advances by {_duration(usual, unit)}. The "
        f"widest is {_duration(widest, unit)}, after row {widest_at:,}. To keep windows off a gap, make Windows of a "
        "view on each side of it, and add them up."
    )


def _steps(times: Array) -> Array:
    """As floats, and for datetime64 in nanoseconds. They are NaN beside a time that is missing."""
    steps: Array = np.diff(times) / np.timedelta64(1, "ns") if times.dtype.kind == "M" else np.diff(times.astype(float))
    return steps


def _duration(amount: float, unit: str) -> str:
    """In the largest unit of which it is at least one."""
    if unit in NANOSECONDS:
        nanoseconds = amount * NANOSECONDS[unit]
        unit = next((name for name, size in NANOSECONDS.items() if abs(nanoseconds) >= size), unit)
        amount = nanoseconds / NANOSECONDS[unit]
    return f"{amount:g} {unit.removesuffix('s') if amount == 1 else unit}"
