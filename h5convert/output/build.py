"""Reconciles a plan with the shards that exist, writes the others, and commits."""

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from h5convert.common.digests import digest
from h5convert.common.words import format_size
from h5convert.errors import Damaged, Refused
from h5convert.events import Listener
from h5convert.execute import statistics as stats
from h5convert.execute.task import Job, run_job
from h5convert.execute.workers import Workers
from h5convert.format import manifest as manifests
from h5convert.format.base import ShardFile
from h5convert.format.manifest import Manifest, Shard
from h5convert.format.names import MANIFEST, WORK
from h5convert.output.commit import commit
from h5convert.output.record import Record
from h5convert.output.workspace import Workspace
from h5convert.plan.output import Plan
from h5convert.plan.tasks import plan_tasks
from h5convert.storage.base import Stamp
from h5convert.storage.machine import descriptor_budget

_BEST_RATIO = 100  # more than this no codec is trusted to shrink data


class Finished(NamedTuple):
    """A shard that exists: published, or staged."""

    receipt: Shard
    paths: dict[str, str]


def check_disk(space: Workspace, plan: Plan, nbytes: int) -> str | None:
    """Refuse what cannot fit. Returns a warning if that depends on compression."""
    folder = space.out
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    if nbytes <= (free := shutil.disk_usage(folder).free):
        return None
    largest = max(plan.data, key=lambda column: column.nbytes).pieces[0].node.place
    facts = f"{format_size(nbytes)} are to be written, most for {largest}, and {format_size(free)} are free"
    if plan.manifest.options["codec"] not in (None, "none") and nbytes <= free * _BEST_RATIO:
        return f"{space.out}: the disk may fill up: before compression {facts}"
    raise Refused(f"{space.out}: not enough disk space: {facts}. Free some, give another -o, or select less with -f.")


class Build:
    def __init__(
        self, space: Workspace, plan: Plan, identities: Mapping[str, str], old: Record, damaged: Mapping[str, str]
    ) -> None:
        """`damaged` are the files of the old output that must not be reused."""
        self.space, self.plan, self._old = space, plan, old
        self._intact = {name: checksum for name, (_, checksum) in old.files.items() if name not in damaged}
        self.keys = {column: list(column.keys(identities)) for column in plan.columns}
        self._finished = {
            key: Finished(receipt, {part: os.path.join(space.out, name) for part, name in names.items()})
            for key, (receipt, names) in old.shards.items()
            if all(name in self._intact for name in names.values())
        }
        self._add_staged(space.staging.receipts())
        self._fresh: set[str] = set()
        self._wanted = {column: list(map(self._claim, keys)) for column, keys in self.keys.items()}

    def _claim(self, key: str) -> str:
        """The key, if this is the first shard to need it and none exists."""
        if key in self._finished or key in self._fresh:
            return ""
        self._fresh.add(key)
        return key

    def _add_staged(self, receipts: Mapping[str, Shard]) -> None:
        for key, receipt in receipts.items():
            self._finished[key] = Finished(
                receipt, {part: self.space.staging.path(key, part) for part in receipt["files"]}
            )

    @property
    def shards_to_write(self) -> int:
        return sum(key in self._fresh for column in self.plan.data for key in self.keys[column])

    def write(
        self, workers: Workers, memory: int, stamps: Mapping[str, Mapping[str, Stamp | None]], listener: Listener
    ) -> Iterator[str]:
        """Stage every shard that is wanted. Yields warnings."""
        self.space.staging.clear(keep={key for keys in self.keys.values() for key in keys if key in self._finished})
        budget = workers.budget([column for column, keys in self._wanted.items() if any(keys)], memory)
        jobs = budget.jobs
        if budget.hungriest and budget.need > memory:
            yield (
                f"{budget.hungriest.node.place}: one chunk or sample needs about {format_size(budget.need)} of "
                f"memory, more than --memory {format_size(memory)}; it is converted all the same, by one job"
            )
        tasks = plan_tasks(list(self._wanted.items()), jobs, max(1, descriptor_budget() // 3))
        total = sum(task.nbytes for task in tasks)
        if warning := check_disk(self.space, self.plan, total):
            yield warning
        work = [
            Job(
                task,
                self.space.staging,
                {file: stamps[file] for file in {p.node.file for run in task.runs for p in run.pieces} - {""}},
                budget.memory,
                workers.threads(task.nbytes / max(total, 1), jobs),
            )
            for task in tasks
        ]
        listener.begin("converting", total, "B")
        batch = (4 << 20) // max(1, tasks[0].nbytes) if tasks else 1
        for number, receipts in workers.each(run_job, work, min(batch, 16), jobs):
            self._add_staged(receipts)
            listener.advance(tasks[number].nbytes)

    def publish(self, record: Record, workers: Workers, listener: Listener) -> int:
        """Commit the output, with `record` as its record. Returns the number of shards that were written."""
        incoming: dict[str, str] = {}
        written = 0
        for column, keys in self.keys.items():
            for number, key in enumerate(keys):
                receipt, paths = self._finished[key]
                names = {part: column.column.path(part, number) for part in receipt["files"]}
                # A source that was only touched gives the same bytes again. Then the old file stays.
                changed = [
                    part for part, name in names.items() if self._intact.get(name) != receipt["files"][part]["xxh3"]
                ]
                incoming |= {names[part]: paths[part] for part in changed}
                written += bool(changed) and key in self._fresh and column not in self.plan.tables
                column.column.shards.append(receipt)
                record.shards[key] = [receipt, names]
        manifest = replace(self.plan.manifest, stats=self._stats(record, workers, listener))
        documents = _zarr_metadata(manifest) if manifest.format == "zarr" else {}
        for name, data in documents.items():
            manifest.metadata[name] = {"rows": 0, "bytes": len(data), "xxh3": digest(data)}
        text = manifest.dumps().encode()
        record.files = {name: [each["bytes"], each["xxh3"]] for name, each in manifest.files()}
        record.files[MANIFEST] = [len(text), digest(text)]
        owned = self._old.files.keys() or _files_of_manifest(self.space.out)
        if not incoming and record.files == self._old.files and self._intact.keys() == owned:
            documents = {f"{WORK}/build.json": record.dumps()}  # readers need not notice a thing
        else:
            documents |= {f"{WORK}/build.json": record.dumps(), MANIFEST: text}
        incoming |= {name: self.space.staging.write(data) for name, data in documents.items()}
        commit(self.space, incoming, owned - record.files.keys(), owned)
        return written

    def _stats(self, record: Record, workers: Workers, listener: Listener) -> dict[str, dict[str, Any]]:
        plans = {id(column.column): column for column in self.plan.data}
        by_field: dict[str, list[str]] = {}
        jobs: dict[str, stats.StatsJob] = {}
        for name, axis in self.plan.stats.items():
            column = plans[id(self.plan.manifest.fields[name])]
            by_field[name] = [f"{key} {axis}" for key in self.keys[column]]
            for key, label in zip(self.keys[column], by_field[name], strict=True):
                if label in self._old.stats and key not in self._fresh:
                    record.stats[label] = self._old.stats[label]
                    continue
                receipt, paths = self._finished[key]
                files = {
                    part: ShardFile(paths[part], each["rows"], each["bytes"]) for part, each in receipt["files"].items()
                }
                jobs[label] = stats.StatsJob(column.encoding, files, axis)
        if jobs:
            listener.begin("statistics", len(jobs), "shard")
        for label, moments in zip(jobs, workers.map(stats.shard_moments, list(jobs.values()), 1), strict=True):
            record.stats[label] = moments
            listener.advance(1)
        return {
            name: stats.summarize((record.stats[label] for label in labels), self.plan.stats[name] is not None)
            for name, labels in by_field.items()
            if labels
        }


def _files_of_manifest(out: str) -> set[str]:
    """What we own in an output that has lost its record."""
    try:
        return {name for name, _ in manifests.load(out).files()}
    except Damaged:
        return set()


def _zarr_metadata(manifest: Manifest) -> dict[str, bytes]:
    from h5convert.format.zarr_metadata import ZarrArray, documents

    def arrays() -> Iterator[ZarrArray]:
        for column in manifest.columns():
            if column.encoding.format != "zarr":
                continue
            if column.encoding.dense:
                dimension = column.per if column.per != "row" else column.folder.replace("/", ".") + ":0"
                yield ZarrArray(column.folder, column.encoding.parts["values"], column.rows, dimension, column.attrs)
                continue
            for number, shard in enumerate(column.shards):
                for part, spec in column.encoding.parts.items():
                    path = column.array_folder(part, number)
                    yield ZarrArray(path, spec, shard["files"][part]["rows"], path.replace("/", ".") + ":0", {})

    return documents(arrays(), manifest.attrs)
