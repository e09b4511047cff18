"""pandas' HDFStore, in the table and the fixed format: a group with a `pandas_type` for each key."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from h5convert.common.words import some
from h5convert.hdf5.file.declared import Item
from h5convert.layouts.conventions import pytables
from h5convert.layouts.conventions.base import GLANCE, FieldOption, Reading
from h5convert.layouts.conventions.frames import Frame, read_frame
from h5convert.layouts.patterns import blanked, globs_for_paths, target_in

_LOOKUP_SHARE = 0.1  # a frame that is smaller than this, beside the one that is read, is taken for a lookup table
# The labels of a frame say all that these do. Most are pickles, which differ where nothing else does.
_BOOKKEEPING = r".*_(dtype|kind|meta|nan_rep)|nan_rep|kind|freq|name|transposed|value_type|index_class"
_AS_TABLE = 'Write the frame with to_hdf(..., format="table"), which stores text as text'


def _is_frame(item: Item) -> bool:
    return item.is_group and item.has("pandas_type")


def read(root: Item) -> Reading | None:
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
        return Reading("a row", refusal=cause)

    main = max(usable, key=lambda frame: frame.nbytes)
    if any(item.nbytes > main.nbytes for item in arrays):
        return None  # the frames only annotate other data
    paths = [item.path for item in items]
    chosen, reading = _read_with(main, usable, paths)
    rest = [frame for frame in usable if frame.group.path not in chosen]
    unusable = [frame for frame in frames if frame.pickled and not frame.blocks]
    reading = replace(
        reading,
        side_arrays=(*reading.side_arrays, *(item.path for item in arrays)),
        not_data=pytables.HIDDEN,
        labels=tuple(each for frame in usable for each in (*frame.columns(), *frame.settings)),
        bookkeeping=_BOOKKEEPING,
        warnings=(*reading.warnings, *_pickled(unusable)),
    )
    return _beside(reading, main, rest, usable, paths) if rest else reading


def _read_with(main: Frame, frames: Sequence[Frame], paths: Sequence[str]) -> tuple[set[str], Reading]:
    """A frame, with those that have more columns for its rows, or else that continue it. Also gives their groups."""
    meanings = {frame: (frame.fields, [each.in_order for each in frame.columns()]) for frame in frames}
    alike = [frame for frame in frames if meanings[frame] == meanings[main]]
    aligned = [frame for frame in frames if frame is main or (frame not in alike and frame.has_index_of(main))]
    if len(alike) > 1 and len(aligned) == 1:
        groups = [frame.group.path for frame in alike]
        sample = f"a row of {some([group[1:] for group in groups], 3)}, each a segment"
        reading = _side_by_side(alike[0], alike[:1], is_root=True)
        return set(groups), replace(reading, sample=sample, roots=globs_for_paths(groups, paths), rival=_rival(alike))
    return {frame.group.path for frame in aligned}, _side_by_side(main, aligned)


def _rival(alike: Sequence[Frame]) -> Reading | None:
    """Keys with one index whose columns have no names, such as the Series X and y, may be named by their keys."""
    main = alike[0]
    has_no_names = all(name == "values" or name.isdigit() for names in main.blocks.values() for name in names)
    if not has_no_names and len({bool(target_in(frame.group.path)) for frame in alike}) == 1:
        return None
    by_name = {blanked(frame.group.path): frame for frame in reversed(alike) if frame.has_index_of(main)}
    return _side_by_side(main, [frame for frame in alike if frame in by_name.values()]) if len(by_name) > 1 else None


def _side_by_side(main: Frame, frames: Sequence[Frame], is_root: bool = False) -> Reading:
    """With `is_root`, the paths begin at the one frame."""
    prefixes = {frame: "" if is_root else frame.prefix for frame in frames}
    top = "" if is_root else "/"
    return Reading(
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
    reading: Reading, main: Frame, rest: Sequence[Frame], frames: Sequence[Frame], paths: Sequence[str]
) -> Reading:
    """What becomes of the frames whose rows are not the samples."""
    alternatives: list[Reading] = []
    offered: set[str] = set()
    for frame in sorted(rest, key=lambda frame: -frame.nbytes):
        if frame.group.path not in offered and len(alternatives) < 8:
            groups, alternative = _read_with(frame, frames, paths)
            offered |= groups
            alternatives.append(alternative)
    names = some([frame.group.path[1:] for frame in rest])
    reading = replace(reading, alternatives=tuple(alternatives))
    if any(frame.nbytes >= _LOOKUP_SHARE * main.nbytes or frame.rows == main.rows for frame in rest):
        return replace(reading, refusal=f"it has frames that differ from {main.group.path[1:]} ({names})")
    kept = (f"/{frame.prefix}{path}" for frame in rest for path in (*frame.fields, *frame.side_arrays))
    return replace(
        reading,
        side_arrays=(*reading.side_arrays, *kept),
        warnings=(*reading.warnings, f"kept as side arrays, and in no sample: {names}", *_pickled(rest)),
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
