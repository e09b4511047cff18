"""pandas' HDFStore, in the table and the fixed format: a group with a `pandas_type` for each key.

Columns of one dtype are stored side by side, in a *block*. In the table format each block is a member of the compound
`table`. In the fixed format it is a dataset, and a block of Python objects is one pickle.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from h5convert.common.memory import Array
from h5convert.common.words import encode, some
from h5convert.hdf5.conventions.text import text_encoding
from h5convert.hdf5.file.declared import Item
from h5convert.layouts.conventions import pytables
from h5convert.layouts.conventions.base import GLANCE, FieldOption, FileLayout
from h5convert.layouts.conventions.pytables import is_pickled
from h5convert.layouts.patterns import blanked, globs_for_paths, target_in
from h5convert.model.labels import Labels, Weight

_LOOKUP_SHARE = 0.1  # a frame that is smaller than this, beside the one that is read, is taken for a lookup table
# The labels of a frame say all that these do. Most are pickles, which differ where nothing else does.
_BOOKKEEPING = r".*_(dtype|kind|meta|nan_rep)|nan_rep|kind|freq|name|transposed|value_type|index_class"
_AS_TABLE = 'Write the frame with to_hdf(..., format="table"), which stores text as text'

_SAME_COLUMNS = "Write them with the same columns, in the same order and of the same dtypes; or convert them apart"
_KEYS_OF_INFO = ("freq", "index_name", "ordered")  # a pickled None gives no word, so the next key follows at once
_LITERALS = ("STRING", "UNICODE", "INT", "LONG", "FLOAT")


@dataclass(eq=False)
class Frame:
    """One DataFrame or Series. Its paths are relative to its group."""

    group: Item
    rows: int = 0
    index: list[tuple[Item, str | None]] = field(default_factory=list)  # each a dataset, and a member of it
    fields: list[str] = field(default_factory=list)
    side_arrays: list[str] = field(default_factory=list)
    blocks: dict[str, list[str]] = field(default_factory=dict)  # the names of the columns in each
    dtypes: dict[str, str] = field(default_factory=dict)  # as pandas names them
    pickled: dict[str, list[str]] = field(default_factory=dict)  # the names of the columns in each dataset
    settings: list[Labels] = field(default_factory=list)
    nbytes: int = 0

    def declare(self, what: str, values: Sequence[str] | Array, *paths: str, weight: Weight = Weight.BINDING) -> None:
        self.settings.append(Labels.of_settings(what, self._absolute(paths), values, weight))

    def columns(self) -> list[Labels]:
        """Return the column names and time units, which must be equal in frames that continue one another."""
        every = [name for names in self.blocks.values() for name in names]
        declared = [("columns", list(self.blocks), every)]
        # One missing value makes floats of a column of integers, and so moves it to another block.
        declared += [(f"columns in {path}", [path], names) for path, names in self.blocks.items()]
        labels = [Labels.of(what, self._absolute(paths), names, _SAME_COLUMNS) for what, paths, names in declared]
        for path, dtype in self.dtypes.items():
            if "time" in dtype or dtype == "date":  # these are all stored as integers
                labels.append(
                    Labels.of_settings(f"time units of {path}", self._absolute([path]), [dtype], Weight.UNTIL_DECODED)
                )
        return labels

    @property
    def prefix(self) -> str:
        return f"{self.group.path}/".lstrip("/")

    @property
    def pickled_columns(self) -> list[str]:
        return [name for names in self.pickled.values() for name in names]

    @property
    def text_blocks(self) -> list[str]:
        return [path for path in self.blocks if self.dtypes[path].startswith(("bytes", "str"))]

    @property
    def missing_text(self) -> str:
        return self.group.text("nan_rep") or "nan"

    def _absolute(self, paths: Sequence[str]) -> list[str]:
        return [f"/{self.prefix}{path}" for path in paths]

    def has_index_of(self, other: "Frame") -> bool:
        if self.rows != other.rows or not self.index:
            return False
        own, theirs = ([item.digest(member) for item, member in each.index] for each in (self, other))
        return own == theirs


def _is_frame(item: Item) -> bool:
    return item.is_group and item.has("pandas_type")


def read(root: Item) -> FileLayout | None:
    if not (pytables.has_written(root) or any(map(_is_frame, root.members(GLANCE)))):
        return None
    items = list(root.walk(lambda group: pytables.is_visible(group) and not _is_frame(group)))
    frames = [read_frame(item) for item in (root, *items) if _is_frame(item)]
    if not frames:
        return None
    datasets = (item for item in items if not item.is_group and pytables.is_visible(item))
    arrays = [item for item in datasets if not pytables.is_pickled(item) and not _is_frame(root)]
    usable = [frame for frame in frames if frame.blocks and frame.rows]
    if not usable:
        pickled = [name for frame in frames for name in frame.pickled_columns]
        cause = f"all its columns are pickled ({some(pickled)}). {_AS_TABLE}" if pickled else "its frames are empty"
        return FileLayout("a row", refusal=cause)

    main = max(usable, key=lambda frame: frame.nbytes)
    if any(item.nbytes > main.nbytes for item in arrays):
        return None  # the frames only annotate other data
    paths = [item.path for item in items]
    chosen, layout = _read_with(main, usable, paths)
    rest = [frame for frame in usable if frame.group.path not in chosen]
    unusable = [frame for frame in frames if frame.pickled and not frame.blocks]
    layout = replace(
        layout,
        side_arrays=(*layout.side_arrays, *(item.path for item in arrays)),
        not_data=pytables.HIDDEN,
        labels=tuple(each for frame in usable for each in (*frame.columns(), *frame.settings)),
        bookkeeping=_BOOKKEEPING,
        warnings=(*layout.warnings, *_pickled(unusable)),
    )
    return _beside(layout, main, rest, usable, paths) if rest else layout


def _read_with(main: Frame, frames: Sequence[Frame], paths: Sequence[str]) -> tuple[set[str], FileLayout]:
    """Combine the main frame with the frames that add columns to it, or that continue its rows.

    Return the HDF5 groups of the frames that were used, and their layout.
    """
    meanings = {frame: (frame.fields, [each.in_order for each in frame.columns()]) for frame in frames}
    alike = [frame for frame in frames if meanings[frame] == meanings[main]]
    aligned = [frame for frame in frames if frame is main or (frame not in alike and frame.has_index_of(main))]
    if len(alike) > 1 and len(aligned) == 1:
        groups = [frame.group.path for frame in alike]
        sample = f"a row of {some([group[1:] for group in groups], 3)}, each a segment"
        layout = _side_by_side(alike[0], alike[:1], is_root=True)
        return set(groups), replace(layout, sample=sample, roots=globs_for_paths(groups, paths), rival=_rival(alike))
    return {frame.group.path for frame in aligned}, _side_by_side(main, aligned)


def _rival(alike: Sequence[Frame]) -> FileLayout | None:
    """Return a layout in which frames that share an index are fields, such as the Series X and y, or None."""
    main = alike[0]
    has_no_names = all(name == "values" or name.isdigit() for names in main.blocks.values() for name in names)
    if not has_no_names and len({bool(target_in(frame.group.path)) for frame in alike}) == 1:
        return None
    by_name = {blanked(frame.group.path): frame for frame in reversed(alike) if frame.has_index_of(main)}
    return _side_by_side(main, [frame for frame in alike if frame in by_name.values()]) if len(by_name) > 1 else None


def _side_by_side(main: Frame, frames: Sequence[Frame], is_root: bool = False) -> FileLayout:
    """Return a layout whose fields are the columns of these frames. With `is_root`, paths begin at the one frame."""
    prefixes = {frame: "" if is_root else frame.prefix for frame in frames}
    top = "" if is_root else "/"
    return FileLayout(
        f"a row of {some([frame.group.path[1:] or '/' for frame in frames], 3)}",
        tuple(FieldOption(prefixes[frame] + path) for frame in frames for path in frame.fields),
        main=prefixes[main] + ("table" if "table" in main.fields else next(iter(main.blocks))),
        side_arrays=tuple(top + prefixes[frame] + path for frame in frames for path in frame.side_arrays),
        notes=tuple(note for frame in frames for note in _notes(frame, prefixes[frame])),
        unreadable=tuple(
            (
                prefixes[frame] + path,
                f"pandas has pickled {some(columns, 12)}, which is never unpickled. {_AS_TABLE}",
            )
            for frame in frames
            for path, columns in frame.pickled.items()
        ),
    )


def _beside(
    layout: FileLayout, main: Frame, rest: Sequence[Frame], frames: Sequence[Frame], paths: Sequence[str]
) -> FileLayout:
    """Add the other frames to a layout: as side arrays if they are small lookup tables, and else as a reason to
    refuse.
    """
    alternatives: list[FileLayout] = []
    offered: set[str] = set()
    for frame in sorted(rest, key=lambda frame: -frame.nbytes):
        if frame.group.path not in offered and len(alternatives) < 8:
            groups, alternative = _read_with(frame, frames, paths)
            offered |= groups
            alternatives.append(alternative)
    names = some([frame.group.path[1:] for frame in rest])
    layout = replace(layout, alternatives=tuple(alternatives))
    if any(frame.nbytes >= _LOOKUP_SHARE * main.nbytes or frame.rows == main.rows for frame in rest):
        return replace(layout, refusal=f"it has frames that differ from {main.group.path[1:]} ({names})")
    kept = (f"/{frame.prefix}{path}" for frame in rest for path in (*frame.fields, *frame.side_arrays))
    return replace(
        layout,
        side_arrays=(*layout.side_arrays, *kept),
        warnings=(*layout.warnings, f"kept as side arrays, and in no sample: {names}", *_pickled(rest)),
    )


def _notes(frame: Frame, prefix: str) -> Iterator[str]:
    for path, columns in frame.blocks.items():
        if columns and columns != [path.rpartition("/")[2]]:
            yield f"{prefix}{path} holds {some(columns, 12)}"


def _pickled(frames: Sequence[Frame]) -> Iterator[str]:
    for frame in frames:
        if frame.pickled:
            columns = some(frame.pickled_columns, 12)
            yield f"{frame.group.path}: left out, because they are pickled: {columns}. {_AS_TABLE}"


def read_frame(group: Item) -> Frame:
    table = group.get("table")
    frame = _table_format(group, table) if table and table.columns else _fixed_format(group)
    if frame.text_blocks:
        frame.declare(
            "texts for a missing value (nan_rep)", [frame.missing_text], *frame.text_blocks, weight=Weight.UNTIL_DECODED
        )
    return frame


def _table_format(group: Item, table: Item) -> Frame:
    frame = Frame(group, table.rows, fields=["table"], nbytes=table.nbytes)
    for member in table.columns:
        path = f"table/{member}"
        if member == "index":
            frame.index.append((table, member))
            frame.dtypes[path] = _in_full(table.text("index_kind"))
            continue
        frame.dtypes[path] = _in_full(table.text(f"{member}_dtype"))
        frame.blocks[path] = [member]
        if member.startswith("values_block_"):
            frame.blocks[path] = _names_in(table.text(f"{member}_kind"))
    # With a MultiIndex, `index` only counts the rows, and the levels are columns.
    frame.index += [(table, name) for name in _names_in(group.text("levels")) if name in table.columns]
    for member, words in _info(group, table).items():
        path = f"table/{member}"
        if "datetime" in frame.dtypes[path]:  # with any zone, the numbers are in UTC
            zones = [value for key, value in pairwise(words) if key == "tz" and value not in _KEYS_OF_INFO]
            frame.declare(f"time zones of {path}", ["a zone"] if zones else [], path)
        elif member == "index":
            frame.declare(f"periods of {path}", _period(words), path)
        elif ("ordered", "True") in pairwise(words) and (names := group.get(f"meta/{member}/meta/table")):
            frame.declare(f"ordered categories of {path}", list(names.values("values")), path)
    return frame


def _info(group: Item, table: Item) -> dict[str, list[str]]:
    """Return the words in what pandas has pickled about each member of a table."""
    info: dict[str, list[str]] = {}
    words: list[str] = []
    for word in _names_in(group.text("info"), with_classes=True):
        if word in table.columns and word not in info:
            words = info[word] = []
        else:
            words.append(word)
    return info


def _period(words: list[str]) -> list[str]:
    """Return what the integers of a PeriodIndex count, such as MonthEnd."""
    return [word.split()[-1] for word in words if word.startswith("pandas") and "offsets " in word]


def _fixed_format(group: Item) -> Frame:
    frame = Frame(group)
    for item in (member for member in group.members() if not member.is_group):
        name = item.name
        is_index = re.fullmatch(r"(axis1|index)(_label[0-9]+)?", name)
        is_values = re.fullmatch(r"(block[0-9]+_)?values", name)
        columns = _block_names(group, item) if is_values else [name]
        if is_pickled(item):
            frame.pickled |= {name: columns} if is_index or is_values else {}
        elif item.has("shape"):  # an empty array is stored as one that has a single, meaningless value
            continue
        elif not (is_index or is_values):
            frame.side_arrays.append(name)
        else:
            frame.fields.append(name)
            frame.dtypes[name] = _in_full(item.text("value_type") or item.text("kind"))
            frame.rows = item.rows
            frame.nbytes += item.nbytes
            if is_values:
                frame.blocks[name] = columns
                continue
            frame.index.append((item, None))
            if item.text("index_class") == "period":
                frame.declare(f"periods of {name}", _period(_names_in(item.text("freq"), with_classes=True)), name)
            if "_label" in name and (level := group.get(name.replace("_label", "_level"))):  # of a MultiIndex
                frame.index.append((level, None))
                frame.declare(f"values that {name} numbers", level.values(), name)
    return frame


def _block_names(group: Item, block: Item) -> list[str]:
    if block.name == "values":
        name = group.text("name")
        return [name if name not in ("", "N.") else "values"]  # "N." is a pickled None
    stem = block.name.replace("_values", "_items")
    items = group.get(stem)
    if items and not is_pickled(items):
        encoding = text_encoding(group.text("encoding")) or "utf-8"
        return [encode(str(name)).decode(encoding, "replace") for name in items.values()]
    levels: list[list[str]] = []
    while (codes := group.get(f"{stem}_label{len(levels)}")) and (level := group.get(f"{stem}_level{len(levels)}")):
        values = dict(enumerate([] if is_pickled(level) else level.values()))
        levels.append([str(values.get(code, code)) for code in codes.values().tolist()])
    return ["/".join(parts) for parts in zip(*levels, strict=False)] or [block.name]


def _in_full(dtype: str) -> str:
    """Add the unit to a dtype of times. Old versions of pandas had only nanoseconds, and did not say so."""
    return f"{dtype}[ns]" if dtype in ("datetime64", "timedelta64") else dtype


def _names_in(pickled_list: str, with_classes: bool = False) -> list[str]:
    """Return the names in a pickled list of names, or of tuples of names.

    Its opcodes are only listed, and never run.
    """
    import pickletools  # here, since every conversion imports this module

    names: list[str] = []
    marks: list[int] = []
    remembered: dict[object, str] = {}
    try:
        for opcode, argument, _ in pickletools.genops(encode(pickled_list)):
            if opcode.name.endswith(_LITERALS) or (with_classes and opcode.name == "GLOBAL"):
                names.append(str(argument))
            elif opcode.name == "PUT" and names:
                remembered[argument] = names[-1]
            elif opcode.name == "GET":
                names.append(remembered.get(argument, "?"))
            elif opcode.name == "MARK":
                marks.append(len(names))
            elif opcode.name == "TUPLE" and marks and not with_classes:
                start = marks.pop()
                names[start:] = ["/".join(names[start:])]
    except ValueError:
        return []
    return names
