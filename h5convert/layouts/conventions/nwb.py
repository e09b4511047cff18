"""NWB, and HDMF beneath it: tables, whose columns may be ragged, and time series.

A session has several of each, and their rows do not correspond, so one is chosen and the others are offered.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from h5convert.common.words import some
from h5convert.format.block_checksums import SUFFIX
from h5convert.hdf5.file.declared import Item
from h5convert.layouts.conventions.base import GLANCE, FieldOption, FileLayout
from h5convert.model.labels import Labels, Weight

_SCHEMA = "specifications"
_SMALL = 16 << 20  # a table or a series up to this size is kept as side arrays when another one is read
_MOST_ALTERNATIVES = 6
_TIMES_FOR_A_RATE = 256
_OF_EACH_RECORDING = ("data", "timestamps", "starting_time", "control", "num_samples", "external_file")


def _type(item: Item) -> str:
    return item.text("neurodata_type") or item.text("data_type")


def _is_table(item: Item) -> bool:
    return item.holds("id") and (item.has("colnames") or any(map(_type, item.members())))


def _is_series(item: Item) -> bool:
    return item.holds("data") and (item.holds("timestamps") or item.holds("starting_time"))


def read(root: Item) -> FileLayout | None:
    columns = (column for member in root.members(GLANCE)[:4] for column in member.members(GLANCE))
    is_declared = any(map(root.has, ("nwb_version", ".specloc", "neurodata_type")))
    if not (is_declared or any(_type(column) in ("VectorIndex", "VectorData") for column in columns)):
        return None
    items = [root, *root.walk(lambda group: group.path != f"/{_SCHEMA}")]
    holders = [item for item in items if item.is_group and (_is_table(item) or _is_series(item)) and _rows(item)]
    if not holders:
        return FileLayout("a row", not_data=(f"/{_SCHEMA}",))
    sizes = {holder.path: sum(member.nbytes for member in _datasets(holder)) for holder in holders}
    # Sorted units are what a session is shared for, and /general only describes the apparatus.
    holders.sort(key=lambda each: (each.path != "/units", each.path.startswith("/general/"), -sizes[each.path]))

    chosen = holders[:1]
    as_long = [each for each in holders[1:] if _is_series(each) and _rows(each) == _rows(chosen[0])]
    if as_long and _is_series(chosen[0]):  # series that were sampled at the same times belong side by side
        clock = _clock(chosen[0])
        chosen += [each for each in as_long if _clock(each) == clock]
    rest = [holder for holder in holders if holder not in chosen]
    large = [holder.path for holder in rest if sizes[holder.path] > _SMALL]
    taken = {*large, *(holder.path for holder in chosen)}
    others = [item for item in items if not item.is_group and (item.path.rpartition("/")[0] or "/") not in taken]
    layout = _rows_of(chosen)
    warnings = list(layout.warnings)
    if unread := [holder.path[1:] for holder in rest if not holder.path.startswith("/general/")]:
        warnings.append(f"a sample is {layout.sample}, and holds nothing of {some(unread)}; see `h5convert inspect`")
    if large:
        warnings.append(f"left out, as too large for side arrays: {some(large)}")
    notes = []
    if links := [item.path[1:] for item in items if item.holds_references]:
        notes.append(f"references to other objects are left out: {some(links)}")
    return replace(
        layout,
        side_arrays=(*layout.side_arrays, *(item.path for item in others if not item.holds_references)),
        not_data=(f"/{_SCHEMA}",),
        labels=tuple(each for holder in holders if _is_series(holder) for each in _labels(holder, items)),
        notes=tuple(notes),
        warnings=tuple(warnings),
        alternatives=tuple(_rows_of([holder]) for holder in rest[:_MOST_ALTERNATIVES]),
    )


def _datasets(holder: Item) -> list[Item]:
    return [member for member in holder.members() if not member.is_group and not member.holds_references]


def _rows(holder: Item) -> int:
    """Return the rows of a table or a series.

    A series of images may have only times, with its frames in other files.
    """
    counted = [holder.get(name) for name in (["id"] if _is_table(holder) else ["data", "timestamps"])]
    return next((item.rows for item in counted if item and item.rows), 0)


def _clock(series: Item) -> object:
    if timestamps := series.get("timestamps"):
        return timestamps.digest()
    start = series.get("starting_time")
    return start and (start.values().tolist(), start.number("rate"))


def _rows_of(holders: Sequence[Item]) -> FileLayout:
    fields, side_arrays, warnings = [], [], []
    for holder in holders:
        datasets = _datasets(holder)
        indexes = {_target(item, holder): item for item in datasets if _type(item) == "VectorIndex"}
        names_of_enums = {item.target("elements") for item in datasets}
        for item in datasets:
            if item in indexes.values():
                continue
            index = indexes.get(item.identity)
            if item.identity in names_of_enums:
                side_arrays.append(item.path)
            elif index and index.identity in indexes:
                side_arrays += [item.path, index.path, indexes[index.identity].path]
                warnings.append(f"{item.path} is ragged twice over, so it is kept as side arrays, with its indexes")
            elif _is_table(holder) or (item.name in ("data", "timestamps", "control") and item.rows == _rows(holder)):
                fields.append(FieldOption(item.path[1:]))
            elif item.nbytes:
                side_arrays.append(item.path)
        if _is_series(holder) and holder.holds("external_file"):
            warnings.append(f"the frames of {holder.path} are in other files, and in no sample")
    first = holders[0]
    kind = "a row" if _is_table(first) else "a time step"
    main = first.get("id" if _is_table(first) else "data")
    return FileLayout(
        f"{kind} of {some([holder.path[1:] or '/' for holder in holders], 3)}",
        tuple(fields),
        main=main.path[1:] if main and main.rows else "",
        side_arrays=tuple(side_arrays),
        warnings=tuple(warnings),
    )


def _target(index: Item, table: Item) -> int:
    """Return the identity of the column that an index cuts into rows. Without a `target`, its name says which."""
    return index.target("target") or (table.get(index.name.removesuffix(SUFFIX)) or index).identity


def _labels(series: Item, items: Sequence[Item]) -> Iterator[Labels]:
    """Yield what the other members of a series say about its data, such as the rate and the electrodes."""
    paths = [f"{series.path}/data"]
    start = series.get("starting_time")
    yield Labels.of_settings("values of rate", paths, [f"{start.number('rate') or 0:.4g}"] if start else [])
    if (timestamps := series.get("timestamps")) and timestamps.rows > 2:
        steps = np.diff(timestamps.first_values(_TIMES_FOR_A_RATE))
        if steps.std() < 0.1 * steps.mean():  # or else they are events, which have no rate
            yield Labels.of_settings("values of the rate of timestamps", paths, [f"{1 / steps.mean():.2g}"])
    described = {item.name: item for item in _datasets(series) if item.name not in _OF_EACH_RECORDING}
    factors = described.pop("channel_conversion", None)
    is_scaled = factors and (factors.values() != 1).any()
    yield Labels.of_settings(
        "values of channel_conversion", paths, factors.values() if factors and is_scaled else [], Weight.UNTIL_DECODED
    )
    for name, item in described.items():
        yield Labels.of_settings(f"values of {name}", paths, item.values())
        identity = item.target("table")  # electrodes are rows of a table, which says where each lies
        table = next((each for each in items if identity and each.is_group and each.identity == identity), None)
        if locations := table and table.get("location"):
            by_row = dict(enumerate(locations.values()))
            yield Labels.of_settings(f"locations of {name}", paths, [by_row.get(row, "") for row in item.values()])
