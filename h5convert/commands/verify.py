"""Checks an output: its checksums, its statistics, and its values against the HDF5 files themselves.

Files are read where they lie, never from a cache.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from h5convert import storage
from h5convert.commands.replan import replan
from h5convert.common.words import format_shape
from h5convert.errors import BadSource, Damaged, InvalidArgument, Refused
from h5convert.events import Listener
from h5convert.execute.survey import young_gc_only
from h5convert.execute.workers import Step, Workers
from h5convert.format import block_checksums
from h5convert.format import manifest as manifests
from h5convert.format.links import LINKS
from h5convert.format.manifest import SOURCE_INDEX, Column, Manifest
from h5convert.format.names import MANIFEST, TABLES, FileRecord
from h5convert.limits import LIMITS
from h5convert.model.transform import parse_transform
from h5convert.output.folder import Output
from h5convert.output.origin import required_origin, sources_of
from h5convert.pipeline.function import leaving_no_modules
from h5convert.pipeline.prepared import compare_prepared
from h5convert.pipeline.source import compare_columns
from h5convert.pipeline.statistics import StatsJob, shard_moments, summarize
from h5convert.plan.output import Plan
from h5convert.plan.shards import ColumnPlan
from h5convert.reader.datasets.shards import ShardDataset, stats_axes
from h5convert.reader.store import Store
from h5convert.storage.content import digest_file
from h5convert.storage.search import WORK

_TABLES_OF_ATTRIBUTES = (f"{TABLES}/roots", f"{TABLES}/sources")

# Another numpy or processor may round a sum otherwise. This is far above that, and far below any use of a mean.
_TOLERANCE = 1e-9


@dataclass
class Verdict:
    """The result of `verify`. `--json` prints the same names."""

    out: str
    ok: bool = True
    files: int = 0
    samples: int = 0
    source: bool = False  # whether the values were compared with the sources
    problems: list[str] = field(default_factory=list)
    source_folder: str | None = None  # where those sources were read
    stats: list[str] = field(default_factory=list)  # the fields whose statistics were checked
    lossy: list[str] = field(default_factory=list)  # the fields that are compared with their sources as JPEGs


def verify_output(
    out: str,
    source: bool,
    workers: Workers,
    memory: int,
    listener: Listener,
    transform: str | None = None,
    storage_options: storage.StorageOptions | None = None,
) -> Verdict:
    """Check an output.

    Damage is no error, and is listed in `Verdict.problems`. A damaged file ends the further checks.
    """
    if transform is not None and not source:
        raise InvalidArgument("--transform is for comparing with the sources. Add --source.")
    location = storage.location_of(out)
    out = storage.without_secrets(out)
    if storage_options:
        storage.register(location, storage_options)
    _refuse_other_folders(out, location)

    verdict = Verdict(out)
    try:
        manifest = manifests.load(location)
        if source:
            _check_transform(out, manifest, transform)
        verdict.files = sum(1 for _ in manifest.files())
        verdict.samples = manifest.samples
        verdict.lossy = [name for name, column in manifest.fields.items() if column.worst_psnr is not None]
        workers.check([location])
        verdict.problems += check_files(location, manifest, workers, listener)
        if "linked" in manifest.features and not verdict.problems:
            verdict.problems += check_links(Store(location, cache=False))
        if not verdict.problems:
            verdict.stats = list(manifest.stats)
            verdict.problems += check_stats(location, manifest, workers, listener)
            if source:
                verdict.source_folder = _source_folder(location, storage_options)
                verdict.source = True
                with young_gc_only(), leaving_no_modules():
                    verdict.problems += _against_sources(location, manifest, transform, workers, memory, listener)
        if verdict.problems and manifests.load(location).id != manifest.id:
            verdict.problems = [f"{out}: it was updated while it was being checked. Check it again."]
    except Damaged as error:
        verdict.problems.append(str(error))
    verdict.ok = not verdict.problems
    return verdict


def _refuse_other_folders(out: str, location: str) -> None:
    back_end = storage.of(location)
    if not back_end.stamp(f"{location}/{MANIFEST}") and not back_end.is_folder(f"{location}/{WORK}"):
        raise Refused(f"{out}: there is no output here. Give the folder that `h5convert convert SRC -o OUT` wrote.")


def _check_transform(out: str, manifest: Manifest, transform: str | None) -> None:
    """Refuse a missing or needless `--transform`. This comes before the checksums, which may take long."""
    made_with = manifest.options.get("transform")
    if made_with and transform is None:
        raise Refused(
            f"{out} was made with the transform {made_with!r}, and h5convert never runs code that an output names. "
            "Give it again, with --transform FILE.py:NAME."
        )
    if transform is not None and not made_with:
        raise Refused(f"{out} was made without a transform. Leave --transform out.")
    if transform is not None:
        parse_transform(transform)


def _source_folder(location: str, storage_options: storage.StorageOptions | None) -> str:
    try:
        folder = sources_of(location).base
    except Refused as error:  # which is damage to the output, and no mistake in the command
        raise Damaged(str(error)) from None
    if storage_options:
        storage.register(folder, storage_options)
    return folder.rstrip("/") or folder


def _against_sources(
    location: str, manifest: Manifest, transform: str | None, workers: Workers, memory: int, listener: Listener
) -> list[str]:
    """Select from the sources anew, read them through HDF5 alone, and return the differences from the output."""
    is_transformed = transform is not None
    is_shuffled = SOURCE_INDEX in manifest.tables
    try:
        plan = replan(location, manifest, workers, listener)
        problems = compare_structure(_unprepared(manifest, is_transformed), _unprepared(plan.manifest, is_transformed))
        if not problems:
            in_order = _in_source_order(plan, is_transformed, is_shuffled)
            if required_origin(location).predates_checked_defaults:  # which stored another choice of attributes
                in_order = [each for each in in_order if each.column.folder not in _TABLES_OF_ATTRIBUTES]
            problems = compare_columns(location, in_order, workers, memory, listener)
    except Refused as error:  # the sources no longer convert as they did
        return [str(error)]
    if problems or not (is_transformed or is_shuffled):
        return problems
    try:
        function = parse_transform(transform) if transform else None
        return compare_prepared(location, manifest, plan, function, workers, memory, listener)
    except BadSource as error:  # any other refusal is about the --transform that was given
        return [str(error)]


def _unprepared(manifest: Manifest, is_transformed: bool) -> list[Column]:
    """Return the columns whose types and lengths follow from the sources alone."""
    made = [manifest.tables[SOURCE_INDEX]] if SOURCE_INDEX in manifest.tables else []
    made += (table for name, table in manifest.tables.items() if name.startswith(LINKS))
    if is_transformed:
        made += manifest.fields.values()
    folders = {column.folder for column in made}
    return [column for column in manifest.columns() if column.folder not in folders]


def _in_source_order(plan: Plan, is_transformed: bool, is_shuffled: bool) -> list[ColumnPlan]:
    """Return the columns that an output stores row for row as the sources have them."""
    folders = {column.folder for column in _unprepared(plan.manifest, is_transformed)}
    if is_shuffled:
        folders -= {column.folder for column in plan.manifest.fields.values() if column.per == "sample"}
    return [each for each in plan.columns if each.column.folder in folders]


def compare_structure(stored: Iterable[Column], planned: Iterable[Column]) -> list[str]:
    """Return how two sets of columns differ in their types and lengths, and in the names of their values."""
    in_output = {column.folder: column for column in stored}
    in_sources = {column.folder: column for column in planned}
    problems = []
    for name in in_output | in_sources:
        ours = _outline(in_output.get(name))
        theirs = _outline(in_sources.get(name))
        if ours != theirs:
            problems.append(f"{name}: the output has {ours}, and the sources {theirs}")
        elif in_output[name].enum != in_sources[name].enum:
            problems.append(f"{name}: its values have other names in the sources")
    return problems


def _outline(column: Column | None) -> str:
    if column is None:
        return "nothing"
    encoding = column.kind.as_in_sources
    return f"{column.rows:,} rows of {encoding.element} {np.dtype(encoding.dtype)} {format_shape(encoding.shape)}"


class _ListedFile(NamedTuple):
    location: str
    record: FileRecord
    side_file: str  # its location
    needs_side_file: bool  # the shards of earlier releases have none


def check_files(location: str, manifest: Manifest, workers: Workers, listener: Listener) -> list[str]:
    """Return a problem for each file of an output that lacks its size or its checksum."""
    made = Output(location).load_record()
    files = []
    for name, record in manifest.files():
        side_file = block_checksums.side_file_of(name)
        is_recorded = made is not None and side_file in made.files
        files.append(
            _ListedFile(storage.joined(location, name), record, storage.joined(location, side_file), is_recorded)
        )
    listener.begin("checksums", sum(file.record["bytes"] for file in files), "B")
    problems = []
    for file, fault in zip(files, workers.map(_problem_of, files, LIMITS.small_batch), strict=True):
        if fault:
            problems.append(fault)
        listener.advance(file.record["bytes"])
    return problems


def check_links(store: Store) -> list[str]:
    """Return a problem for each source of a linked output that is no longer as it was."""
    problems = []
    for file in store.sources.files:
        try:
            store.sources.check([file])
        except Damaged as error:
            problems.append(str(error))
    return problems


def _problem_of(file: _ListedFile) -> str | None:
    if fault := _fault_of(file):
        return f"{file.location}: {fault}"
    if file.record["bytes"] <= block_checksums.BLOCK_BYTES:
        return None
    try:
        sums = block_checksums.read(storage.of(file.side_file), file.side_file)
    except OSError as error:
        return f"{file.side_file}: it cannot be read: {error.strerror or error}"
    if sums is None:
        return f"{file.side_file}: it is missing" if file.needs_side_file else None
    is_sound = block_checksums.is_sound(sums, file.record["xxh3"])
    return None if is_sound else f"{file.side_file}: it is damaged: its checksum is wrong"


def _fault_of(file: _ListedFile) -> str | None:
    expected_size = file.record["bytes"]
    try:
        size = storage.open_file(file.location).size()
        if size != expected_size:
            state = "truncated" if size < expected_size else "too long"
            return f"it is {state}: it has {size:,} bytes, and should have {expected_size:,}"
        if digest_file(file.location) != file.record["xxh3"]:
            return "it is damaged: its checksum is wrong"
    except FileNotFoundError:
        return "it is missing"
    except OSError as error:
        return f"it cannot be read: {error.strerror or error}"
    return None


def check_stats(location: str, manifest: Manifest, workers: Workers, listener: Listener) -> list[str]:
    """Compute an output's statistics again, and return a problem for each field whose stored ones differ."""
    if not manifest.stats:
        return []
    axes = stats_axes(manifest)
    problems = []
    for name, stored in manifest.stats.items():
        column = manifest.fields[name]
        if column.link or column.per == "lookup":
            computed = ShardDataset(location, name, cache=False, split="all").compute_stats(name, axes[name])
        else:
            jobs = [
                StatsJob(column.encoding, shard["rows"], column.shard_files(location, number), axes[name])
                for number, shard in enumerate(column.shards)
            ]
            shards = workers.metered(shard_moments, jobs, Step("statistics", [job.nbytes for job in jobs]), listener)
            computed = summarize(shards, per_index=axes[name] is not None)
        difference = _first_difference(stored, computed)
        if difference:
            problems.append(f"{name}: its statistics are wrong: {difference}")
    return problems


def _first_difference(stored: dict[str, Any], computed: dict[str, Any]) -> str | None:
    # A mean near zero is rounded in proportion to the values, and not to itself.
    scale = np.nan_to_num(np.abs(_floats(computed["mean"])) + _floats(computed["std"]), posinf=0)
    for key, values in computed.items():
        recorded = _floats(stored[key])
        true = _floats(values)
        if recorded.shape != true.shape:
            return f"its {key} has {len(recorded):,} entries, and should have {len(true):,}"
        with np.errstate(invalid="ignore"):
            agree = (recorded == true) | (np.isnan(recorded) & np.isnan(true))
            if key in ("mean", "std"):
                agree |= np.abs(recorded - true) <= _TOLERANCE * scale
        if not agree.all():
            at = int(np.argmin(agree))
            what = f"{key}[{at}]" if isinstance(values, list) else key
            return f"its {what} is stored as {recorded[at]:.12g}, and is {true[at]:.12g}"
    return None


def _floats(values: Any) -> np.ndarray[Any, np.dtype[np.float64]]:
    """Convert a stored statistic to an array. It is a number or a list, in which NaN and the infinities are strings."""
    return np.array([float(value) for value in (values if isinstance(values, list) else [values])])
