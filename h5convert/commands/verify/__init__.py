"""Checks an output: its checksums, its statistics, and its values against the HDF5 files themselves.

Files are read where they lie, never from a cache.
"""

from dataclasses import dataclass, field

from h5convert import storage
from h5convert.commands.replan import replan
from h5convert.commands.verify.files import check_files
from h5convert.commands.verify.stats import check_stats
from h5convert.commands.verify.values import compare_structure, compare_values
from h5convert.errors import Damaged, InvalidArgument, Refused
from h5convert.events import Listener
from h5convert.execute.survey import young_gc_only
from h5convert.execute.workers import Workers
from h5convert.format import manifest as manifests
from h5convert.format.manifest import Manifest
from h5convert.format.names import MANIFEST, WORK
from h5convert.output.record import sources_of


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


def verify(
    out: str,
    source: bool,
    workers: Workers,
    memory: int,
    listener: Listener,
    transform: str | None = None,
    storage_options: storage.StorageOptions | None = None,
) -> Verdict:
    """Damage is no error: see `Verdict.problems`. A damaged file ends the checks, since it would fail all others."""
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
        verdict.files = sum(1 for _ in manifest.files())
        verdict.samples = manifest.samples
        workers.check([location])
        verdict.problems += check_files(location, manifest, workers, listener)
        if not verdict.problems:
            verdict.stats = list(manifest.stats)
            verdict.problems += check_stats(location, manifest, workers, listener)
            if source:
                verdict.source_folder = _source_folder(location, storage_options)
                verdict.source = True
                verdict.problems += _against_sources(location, manifest, workers, memory, listener)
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


def _source_folder(location: str, storage_options: storage.StorageOptions | None) -> str:
    try:
        folder = sources_of(location).base
    except Refused as error:  # which is damage to the output, and no mistake in the command
        raise Damaged(str(error)) from None
    if storage_options:
        storage.register(folder, storage_options)
    return folder.rstrip("/") or folder


def _against_sources(location: str, manifest: Manifest, workers: Workers, memory: int, listener: Listener) -> list[str]:
    """Select from the sources anew, read them through HDF5 alone, and compare."""
    try:
        with young_gc_only():
            plan = replan(location, manifest, workers, listener)
            problems = compare_structure(manifest.columns(), plan.manifest.columns())
            return problems or compare_values(location, manifest, plan.columns, workers, memory, listener)
    except Refused as error:
        return [str(error)]
