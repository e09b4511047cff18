"""netCDF-4 with the CF conventions, and other files whose axes have HDF5 dimension scales.

A sample is a step of the record dimension. A variable is a field if it has that dimension, however long it is.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from h5convert.common.globs import groups_above
from h5convert.common.memory import Array
from h5convert.common.words import some
from h5convert.hdf5.conventions.text import NO_VARIABLE
from h5convert.hdf5.file.declared import Item
from h5convert.layouts.conventions.base import GLANCE, FieldOption, FileLayout
from h5convert.layouts.patterns import globs_for_paths
from h5convert.model.catalog import Period
from h5convert.model.labels import Labels, Weight

_RENAMED = "_nc4_non_coord_"  # before the name of a variable that is named like a dimension, and is not its coordinate
_LARGE_SHARE = 0.25  # of the main variable's size
_TIME = re.compile(r"t|(.*_)?(time|date)s?(_counter|_?[0-9]*)", re.IGNORECASE)
_SPACE = re.compile(
    r"[nr]?(x|y|z|lat|lon|lev)|number_of_(rows|lines|columns)|latitude|longitude|level|plev|depth|height|altitude",
    re.IGNORECASE,
)
_BAND = re.compile(r"n?(band|channel|chan|wavelength|colou?r|rgb)s?", re.IGNORECASE)
_VERTICAL = re.compile(r".*(level|lev|depth|height|pressure|isobaric.*|wavelength)", re.IGNORECASE)
_MOST_BANDS = 16


class _Variable(NamedTuple):
    item: Item
    dimensions: tuple[Item | None, ...]  # the scale of each axis

    @property
    def is_coordinate(self) -> bool:
        return self.dimensions[:1] == (self.item,)

    @property
    def axes(self) -> tuple[Item | None, ...]:
        """Its dimensions, without the one along which the letters of its strings lie."""
        spells = len(self.dimensions) > 1 and self.item.dtype == "S1"
        return self.dimensions[:-1] if spells else self.dimensions

    def axis_of(self, record: Item, steps: int) -> int | None:
        if record in self.dimensions:
            return self.dimensions.index(record)
        # Outside netCDF a writer may attach scales to some datasets only. The others have nothing but their lengths.
        return 0 if self.dimensions[:1] == (None,) and self.item.rows == steps else None


def _has_dimensions(root: Item) -> bool:
    if root.has("_NCProperties"):
        return True
    members = root.members(GLANCE)
    inner = [each for member in members[:4] for each in member.members(GLANCE)]
    return any(each.has("DIMENSION_LIST") for each in (*members, *inner))


def read(root: Item) -> FileLayout | None:
    if not _has_dimensions(root):
        return None
    variables = _variables(root)
    filled = [each for each in variables if each.item.nbytes]  # an unlimited dimension may have no record yet
    data = [each for each in filled if each.item.shape and not each.is_coordinate]
    bounds = {each.item.text("bounds") for each in variables}
    data = sorted((each for each in data if each.item.name not in bounds), key=lambda each: -each.item.nbytes)
    data = data or [each for each in filled if each.is_coordinate]
    record = _record_dimension(data) if data and any(data[0].dimensions) else None
    if record is None:
        return None
    main = next(each for each in data if record in each.dimensions)
    layout = replace(_along(record, main, variables), labels=tuple(_labels(variables, record.name)))

    others = [each for each in dict.fromkeys(main.dimensions) if each and each is not record]
    alternatives = [_along(other, main, variables) for other in others if _is_time(other)]
    doubt = ""
    if _lies_within_a_sample(record, main, data):
        time = next((each.item for each in variables if not each.item.shape and _is_time(each.item)), None)
        whole = _whole_file(main, variables, bounds, is_step=time is not None)
        layout = replace(layout, in_many_files=replace(whole, alternatives=(layout,)))
        if time:
            layout = replace(layout, steps=f"{layout.steps} {_steps(time, 1)}", period=_period(time))
        alternatives.append(whole)
        doubt = f"it has no record dimension, and {record.name} may lie within a sample"
    warnings = layout.warnings
    grid = {scale for each in data if record in each.dimensions for scale in each.dimensions}
    # A constant map lies on the grid of the fields. A large variable that does not has rows of its own.
    large = [each for each in data if each.item.nbytes >= _LARGE_SHARE * main.item.nbytes]
    if apart := [each for each in large if each.dimensions[0] not in grid and each.item.path in layout.side_arrays]:
        warnings += (f"in no sample, for lack of the dimension {record.name}: {some([v.item.path for v in apart])}",)
        if first := apart[0].dimensions[0]:
            alternatives.append(_along(first, apart[0], variables))
    return replace(layout, warnings=warnings, alternatives=tuple(alternatives), doubt=doubt)


def _variables(root: Item) -> list[_Variable]:
    datasets = [item for item in root.walk() if not item.is_group]
    scales = {item.identity: item for item in datasets if item.text("CLASS") == "DIMENSION_SCALE"}
    variables = []
    for item in datasets:
        dimensions = [None if identity is None else scales.get(identity) for identity in item.scales()]
        if item.identity in scales:
            if item.text("NAME").startswith(NO_VARIABLE):
                continue
            dimensions[:1] = [item] if item.shape else []
        variables.append(_Variable(item, tuple(dimensions)))
    return variables


def _record_dimension(data: Sequence[_Variable]) -> Item | None:
    """Return the dimension that counts the samples. `data` has the largest variable first."""
    first = data[0].dimensions[0]
    on_same_grid = [each for each in data if set(filter(None, each.dimensions)) & set(data[0].dimensions)]
    used = [scale for scale in dict.fromkeys(scale for each in on_same_grid for scale in each.dimensions) if scale]
    # A writer that makes a dimension unlimited appends its records along it.
    unlimited = [scale for scale in used if scale.is_unlimited]
    if unlimited and unlimited[0] in data[0].dimensions:
        return unlimited[0]
    # Stations, members or examples come before time for a reason. Latitudes and levels do not, and the largest
    # variable may be a constant one, such as a mask.
    if first and _SPACE.fullmatch(first.name):
        return next(iter([*unlimited, *filter(_is_time, used)]), first)
    return first


def _lies_within_a_sample(record: Item, main: _Variable, data: Sequence[_Variable]) -> bool:
    """Return whether the first dimension of the largest variable looks like a side of a map, or like its bands."""
    if record.is_unlimited or _is_time(record) or len(main.dimensions) < 2:
        return False
    if _SPACE.fullmatch(record.name) or _BAND.fullmatch(record.name):
        return True
    others = [each for each in data if each is not main]
    has_maps = len(main.dimensions) > 2 and any(each.dimensions == main.dimensions[1:] for each in others)
    return has_maps and record.rows <= _MOST_BANDS and not any(record in each.dimensions for each in others)


def _is_time(scale: Item) -> bool:
    return bool(_TIME.fullmatch(scale.name)) or scale.text("axis") == "T" or " since " in scale.text("units")


def _along(record: Item, main: _Variable, variables: Sequence[_Variable]) -> FileLayout:
    steps = main.item.shape[main.dimensions.index(record)]
    groups = dict.fromkeys(_groups_like(main, record, variables))
    prefix = record.path.rpartition("/")[0] + "/" if groups else "/"
    own = {each.item.path for each in variables}
    fields, side_arrays, unfinished = [], [], []
    for variable in variables:
        item = variable.item
        if not item.path.startswith(prefix):  # the record's group speaks for the others, unless it lacks this one
            group = next((each for each in groups_above(item.path) if each in groups), None)
            if group is None:
                side_arrays.append(item.path)
            elif prefix + (below := item.path.removeprefix(f"{group}/")) not in own:
                side_arrays.append(below)
            continue
        path, axis = item.path.removeprefix(prefix), variable.axis_of(record, steps)
        if axis is not None and (item.shape[axis] == steps or (record.is_unlimited and record.has("_Netcdf4Dimid"))):
            fields.append(_field(path, axis))
            unfinished += [path] * (item.shape[axis] != steps)
        else:
            side_arrays.append(path if groups else item.path)
    return FileLayout(
        f"a step of {record.name}",
        tuple(fields),
        main=main.item.path.removeprefix(prefix),
        side_arrays=tuple(dict.fromkeys(side_arrays)),
        roots=globs_for_paths(list(groups), own),
        unfinished=tuple(unfinished),
        steps=_steps(record, steps),
        period=_period(record),
    )


def _field(path: str, axis: int) -> FieldOption:
    return FieldOption(path, axis, name=path.replace(_RENAMED, "") if _RENAMED in path else "")


def _groups_like(main: _Variable, record: Item, variables: Sequence[_Variable]) -> list[str]:
    """Return the groups that each have a record dimension and a main variable of their own, if there are several."""
    group = record.path.rpartition("/")[0]
    if not group or not main.item.path.startswith(f"{group}/"):
        return []
    below = main.item.path.removeprefix(group)
    axis = main.dimensions.index(record)
    scales = {item: dimensions[axis] for item, dimensions in variables if len(dimensions) == len(main.dimensions)}
    own = (item for item, scale in scales.items() if scale and item.path == scale.path.rpartition("/")[0] + below)
    groups = [item.path.removesuffix(below) for item in own]
    return groups if len(groups) > 1 and all(groups) else []


def _labels(variables: Sequence[_Variable], record: str | None) -> Iterator[Labels]:
    """Yield what must agree between files: the order of each variable's dimensions, and the coordinates within a
    sample.
    """
    constants = [each for each in variables if each.axes and all(axis and axis.name != record for axis in each.axes)]
    described: dict[_Variable, list[str]] = {}
    coordinates = {name for each in variables for name in each.item.text("coordinates").split()}
    for variable in variables:
        item = variable.item
        if variable.is_coordinate or not item.shape:
            continue
        if len(variable.axes) > 1:
            names = [scale.name if scale else "?" for scale in variable.axes]
            yield Labels.of(f"dimensions of {item.name}", [item.path], names)
        named = item.text("coordinates").split()
        for each in constants:
            is_label = len(each.axes) == 1 or each.item.name in named  # other maps are data, and may be large
            if is_label and each is not variable and set(each.axes) <= set(variable.axes):
                described.setdefault(each, []).append(item.path)
        for mapping in _scalars_named_by("grid_mapping", variable, variables):
            yield Labels.of_settings(f"attributes of {mapping.name}", [item.path], mapping.settings())
        for scalar in _scalars_named_by("coordinates", variable, variables):
            # Each station or member of an ensemble has a place or a number of its own. Levels must not be mixed.
            is_level = _VERTICAL.fullmatch(scalar.name) or scalar.has("positive") or scalar.text("axis") == "Z"
            if is_level:
                yield from _with_units(f"values of {scalar.name} for {item.name}", [item.path], scalar, scalar.values())
    for variable, paths in described.items():
        values = variable.item.values()
        if variable.axes != variable.dimensions and len(values):
            values = np.array(["".join(letters) for letters in values.reshape(-1, variable.item.shape[-1])])
        if variable.is_coordinate or variable.item.name in coordinates or values.dtype == object:
            yield from _with_units(f"coordinates of {variable.item.name}", paths, variable.item, values)
        else:  # data, whose order is no reason to refuse
            labels = _with_units(f"values of {variable.item.name}", paths, variable.item, values)
            yield from (each._replace(in_any_order=each.in_order, weight=Weight.ODD) for each in labels)


def _with_units(what: str, paths: Sequence[str], coordinate: Item, values: Array) -> Iterator[Labels]:
    # One grid may be stored in single precision here, and in double precision there.
    holders = (coordinate.path[1:],)
    yield Labels.of(what, paths, values.astype("f4") if values.dtype.kind == "f" else values)._replace(holders=holders)
    stated = [coordinate.text(name) for name in ("units", "calendar", "positive")]
    stated += [f"{name} {coordinate.number(name)}" for name in ("scale_factor", "add_offset") if coordinate.has(name)]
    yield Labels.of_settings(f"units of {coordinate.name}", paths, list(filter(None, stated)))._replace(holders=holders)


def _scalars_named_by(attribute: str, variable: _Variable, variables: Sequence[_Variable]) -> list[Item]:
    """Return the scalar variables that an attribute names: the level at which a variable lies, or its projection."""
    names = variable.item.text(attribute).replace(":", " ").split()
    scalars = [each.item for each in variables if each.item.name in names and not each.item.shape]
    # A name stands for the variable in the nearest group above.
    in_sight = (item for item in scalars if variable.item.path.startswith(item.path.removesuffix(item.name)))
    nearest = {item.name: item for item in sorted(in_sight, key=lambda item: len(item.path))}
    return [item for item in nearest.values() if not _is_time(item)]


def _steps(record: Item, steps: int) -> str:
    if record.text("NAME").startswith(NO_VARIABLE):
        return str(steps)
    return f"{Labels.of('steps', [], record.values()).in_order} {record.text('units')}"


def _period(time: Item) -> tuple[str, Period] | None:
    units = time.text("units")
    values = time.values() if " since " in units and time.dtype.kind in "iuf" else np.empty(0)
    if not len(values):
        return None
    return time.name, Period(values[0].item(), values[-1].item(), units, time.text("calendar") or "standard")


def _whole_file(main: _Variable, variables: Sequence[_Variable], bounds: Collection[str], is_step: bool) -> FileLayout:
    """Return a layout in which a file is one sample: a step on a shared grid if it has a scalar time, and otherwise a
    tile.
    """

    def is_field(each: _Variable) -> bool:
        return not each.is_coordinate and each.item.name not in bounds and bool(each.item.shape or _is_time(each.item))

    places = {each.item.path[1:] for each in variables if _SPACE.fullmatch(each.item.name) or not each.item.shape}
    labels = [each for each in _labels(variables, None) if is_step or places.isdisjoint(each.holders)]
    return FileLayout(
        "a whole file, which is one step in time" if is_step else "a whole file",
        tuple(_field(each.item.path[1:], 0) for each in variables if is_field(each)),
        main=main.item.path[1:],
        side_arrays=tuple(each.item.path for each in variables if not is_field(each)),
        is_one_sample=True,
        labels=tuple(labels),
    )
