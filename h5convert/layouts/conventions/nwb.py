"""NWB, and HDMF beneath it: tables, whose columns may be ragged, and time series.

A session has several of each, and their rows do not correspond, so one is chosen and the others are offered.
"""

from collections.abc import Sequence
from dataclasses import replace

from h5convert.common.words import some
from h5convert.hdf5.declared import Item
from h5convert.layouts.conventions.base import GLANCE, Field, Labels, Reading, below_root

NAME = "NWB"

_SCHEMA = "specifications"
_SMALL = 16 << 20  # a table or a series up to this size is kept as side arrays when another one is read
_MOST_ALTERNATIVES = 6


def claims(root: Item) -> bool:
    if root.has("nwb_version") or root.has(".specloc") or root.has("neurodata_type"):
        return True
    columns = (column for member in root.members(GLANCE)[:4] for column in member.members(GLANCE))
    return any(_type(column) in ("VectorIndex", "VectorData") for column in columns)


def _type(item: Item) -> str:
    return item.text("neurodata_type") or item.text("data_type")


def _is_table(item: Item) -> bool:
    return item.holds("id") and (item.has("colnames") or any(map(_type, item.members())))


def _is_series(item: Item) -> bool:
    return item.holds("data") and (item.holds("timestamps") or item.holds("starting_time"))


def read(root: Item) -> Reading | None:
    items = [root, *root.walk(lambda group: group.path != f"/{_SCHEMA}")]
    holders = [item for item in items if item.is_group and (_is_table(item) or _is_series(item)) and _rows(item)]
    if not holders:
        return Reading("a row", not_data=(f"/{_SCHEMA}",))
    sizes = {holder.path: sum(member.nbytes for member in _datasets(holder)) for holder in holders}
    # Sorted units are what a session is shared for, and /general only describes the apparatus.
    holders.sort(key=lambda each: (each.path != "/units", each.path.startswith("/general/"), -sizes[each.path]))

    chosen = _with_same_clock(holders[0], holders)
    rest = [holder for holder in holders if holder not in chosen]
    large = [holder.path for holder in rest if sizes[holder.path] > _SMALL]
    taken = {*large, *(holder.path for holder in chosen)}
    others = [item for item in items if not item.is_group and (item.path.rpartition("/")[0] or "/") not in taken]
    reading = _rows_of(chosen)
    warnings = list(reading.warnings)
    if unread := [holder.path[1:] for holder in rest if not holder.path.startswith("/general/")]:
        warnings.append(f"a sample is {reading.sample}, and holds nothing of {some(unread)}; see `h5convert inspect`")
    if large:
        warnings.append(f"left out, as too large for side arrays: {some(large)}")
    notes = list(reading.notes)
    if links := [below_root(item) for item in items if item.holds_references]:
        notes.append(f"references to other objects are left out: {some(links)}")
    return replace(
        reading,
        side_arrays=(*reading.side_arrays, *(item.path for item in others if not item.holds_references)),
        not_data=(f"/{_SCHEMA}",),
        notes=tuple(notes),
        warnings=tuple(warnings),
        alternatives=tuple(_rows_of([holder]) for holder in rest[:_MOST_ALTERNATIVES]),
    )


def _datasets(holder: Item) -> list[Item]:
    return [member for member in holder.members() if not member.is_group and not member.holds_references]


def _rows(holder: Item) -> int:
    """A series of images may have times alone, with its frames in files of their own."""
    counted = [holder.get(name) for name in (["id"] if _is_table(holder) else ["data", "timestamps"])]
    return next((item.rows for item in counted if item and item.rows), 0)


def _with_same_clock(first: Item, holders: Sequence[Item]) -> list[Item]:
    """Series that were sampled at the same times belong side by side."""
    if not _is_series(first):
        return [first]
    others = [each for each in holders if each is not first and _is_series(each) and _rows(each) == _rows(first)]
    clock = _clock(first) if others else None
    return [first, *(each for each in others if _clock(each) == clock)]


def _clock(series: Item) -> object:
    if timestamps := series.get("timestamps"):
        return timestamps.digest()
    start = series.get("starting_time")
    return start and (start.values().tolist(), start.number("rate"))


def _rows_of(holders: Sequence[Item]) -> Reading:
    fields = []
    side_arrays = []
    labels = []
    notes = []
    warnings = []
    for holder in holders:
        for item in _datasets(holder):
            if _is_index(item, holder):
                continue
            if holder.holds(f"{item.name}_index_index"):
                side_arrays += [item.path, f"{item.path}_index", f"{item.path}_index_index"]
                warnings.append(f"{item.path} is ragged twice over, so it is kept as side arrays, with its indexes")
            elif _is_table(holder) or (item.name in ("data", "timestamps", "control") and item.rows == _rows(holder)):
                fields.append(Field(below_root(item)))
            elif item.nbytes:
                side_arrays.append(item.path)
        if data := holder.get("data") if _is_series(holder) else None:
            scale = [f"{key} {data.number(key) or default:g}" for key, default in (("conversion", 1), ("offset", 0))]
            labels.append(Labels.of(f"scales of {data.path}", [data.path], [*scale, data.text("unit")]))
            if scale != ["conversion 1", "offset 0"]:
                notes.append(f"{data.path} is as stored; {' and '.join(scale)} give it in {data.text('unit')}")
            if holder.holds("external_file"):
                warnings.append(f"the frames of {holder.path} are in other files, and in no sample")
    first = holders[0]
    kind = "a row" if _is_table(first) else "a time step"
    main = first.get("id" if _is_table(first) else "data")
    return Reading(
        f"{kind} of {some([holder.path[1:] or '/' for holder in holders], 3)}",
        tuple(fields),
        main=below_root(main) if main and main.rows else "",
        side_arrays=tuple(side_arrays),
        labels=tuple(labels),
        notes=tuple(notes),
        warnings=tuple(warnings),
    )


def _is_index(item: Item, table: Item) -> bool:
    return item.name.endswith("_index") and table.holds(item.name.removesuffix("_index"))
