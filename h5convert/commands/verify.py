"""Checks an output against its checksums, and against the HDF5 files themselves."""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from h5convert.commands.replan import replan
from h5convert.common.digests import digest_file
from h5convert.common.memory import Array
from h5convert.common.words import encode, format_shape
from h5convert.errors import Damaged, Refused
from h5convert.events import Listener
from h5convert.execute.survey import young_gc_only
from h5convert.execute.task import rows_of
from h5convert.execute.workers import Workers
from h5convert.format.base import FileRecord
from h5convert.format.columns import flatten, objects
from h5convert.format.manifest import Column, Manifest
from h5convert.format.names import MANIFEST, WORK
from h5convert.hdf5.read import Reader
from h5convert.plan.output import Plan
from h5convert.plan.tasks import ShardRange, plan_tasks
from h5convert.reader.store import Store


@dataclass
class Verdict:
    out: str
    ok: bool = True
    files: int = 0
    samples: int = 0
    source: bool = False  # whether the values were compared with the sources
    problems: list[str] = field(default_factory=list)


def verify(out: str, source: bool, workers: Workers, memory: int, listener: Listener) -> Verdict:
    if not any(os.path.exists(os.path.join(out, name)) for name in (MANIFEST, WORK)):
        raise Refused(f"{out}: there is no output here. Give the folder that `h5convert convert SRC -o OUT` wrote.")
    verdict, store = Verdict(out), Store(out)
    try:
        files = [(os.path.join(store.path, name), record) for name, record in store.manifest.files()]
        verdict.files, verdict.samples = len(files), store.manifest.samples
        workers.check([store.path])
        listener.begin("checksums", sum(record["bytes"] for _, record in files), "B")
        for (_, record), problem in zip(files, workers.map(_check_file, files, 16), strict=True):
            verdict.problems += filter(None, [problem])
            listener.advance(record["bytes"])
        if source and not verdict.problems:
            verdict.source = True
            with young_gc_only():
                verdict.problems += _against_sources(store, workers, memory, listener)
    except Damaged as error:
        verdict.problems.append(str(error))
    verdict.ok = not verdict.problems
    return verdict


def _check_file(file: tuple[str, FileRecord]) -> str | None:
    path, record = file
    try:
        if (size := os.path.getsize(path)) != record["bytes"]:
            state = "truncated" if size < record["bytes"] else "too long"
            return f"{path}: it is {state}: it has {size:,} bytes, and should have {record['bytes']:,}"
        return None if digest_file(path) == record["xxh3"] else f"{path}: it is damaged: its checksum is wrong"
    except FileNotFoundError:
        return f"{path}: it is missing"
    except OSError as error:
        return f"{path}: it cannot be read: {error.strerror}"


def _against_sources(store: Store, workers: Workers, memory: int, listener: Listener) -> list[str]:
    """Select from the sources anew, read them through HDF5 alone, and compare with what the reader gives."""
    try:
        plan = replan(store.path, store.manifest, workers, listener)
        if problems := list(_structure(store.manifest, plan.manifest)):
            return problems
        return _values(store, plan, workers, memory, listener)
    except Refused as error:
        return [str(error)]


def _structure(stored: Manifest, planned: Manifest) -> Iterator[str]:
    def outline(column: Column) -> str:
        encoding = column.encoding
        return f"{column.rows:,} rows of {encoding.element} {np.dtype(encoding.dtype)} {format_shape(encoding.shape)}"

    ours, theirs = ({column.folder: outline(column) for column in each.columns()} for each in (stored, planned))
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            yield f"{name}: the output has {ours.get(name, 'nothing')}, and the sources {theirs.get(name, 'nothing')}"


def _values(store: Store, plan: Plan, workers: Workers, memory: int, listener: Listener) -> list[str]:
    budget = workers.budget(plan.columns, memory)
    jobs = budget.jobs
    # In place of a key, each shard carries the folder of its column.
    wanted = [(each, [each.column.folder] * len(each.firsts)) for each in plan.columns]
    tasks = plan_tasks(wanted, jobs, 1)
    listener.begin("comparing", sum(task.nbytes for task in tasks), "B")
    problems: dict[int, list[str]] = {}
    compare = functools.partial(_compare, store, budget.memory // 2)
    for number, problems[number] in workers.each(compare, [task.runs for task in tasks], 4, jobs):
        listener.advance(tasks[number].nbytes)
    return [problem for number in sorted(problems) for problem in problems[number]]


def _compare(store: Store, memory: int, runs: Sequence[ShardRange]) -> list[str]:
    """The first difference in each run."""
    problems, columns = [], {column.folder: column for column in store.manifest.columns()}
    with Reader(memory) as source:
        for run in runs:
            column, row = columns[run.keys[0]], run.cuts[0]
            for piece, block in rows_of(run, source, None):
                stored = store.reader(column).read(row, row + len(block))
                if (at := _first_difference(block, stored, column)) is not None:
                    origin = piece.node.place if piece.node.file else "the sources' segments, names or attributes"
                    problems.append(f"{column.folder}: row {row + at:,} differs from {origin}")
                    break
                row += len(block)
    return problems


def _first_difference(block: Array, stored: Any, column: Column) -> int | None:
    if column.encoding.dense and _bits(block) == _bits(stored):
        return None
    dtype = np.dtype(column.encoding.dtype)

    def contents(row: Any) -> Any:
        if column.encoding.element == "number":
            return np.shape(row), _bits(row)
        elements = list(row.flat) if column.encoding.shape else [row]
        raw = [encode(each) if isinstance(each, str) else each for each in elements]
        values, lengths = flatten(objects(raw), dtype)
        return np.shape(row) if column.encoding.shape else (), lengths.tolist(), _bits(values)

    return next((at for at in range(len(block)) if contents(block[at]) != contents(stored[at])), None)


def _bits(values: Any) -> Any:
    """Equal for equal values, NaNs and signed zeros included. A long double's padding is no part of its value."""
    array = np.asarray(values)
    return list(map(repr, array.flat)) if array.dtype.char in "gG" else array.tobytes()
