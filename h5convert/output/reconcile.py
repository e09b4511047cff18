"""Compares the shards that an output should have with those that exist. Resuming and updating are both just this."""

from collections.abc import Iterator
from typing import NamedTuple

from h5convert.format.block_checksums import SUFFIX, side_file_of
from h5convert.format.manifest import Column, Manifest
from h5convert.format.names import TABLES
from h5convert.model.options import Options
from h5convert.output.folder import Output
from h5convert.output.staging import Finished, files_of
from h5convert.output.status import Status


class Slot(NamedTuple):
    """The place of one shard in an output."""

    column: Column
    number: int
    key: str

    @property
    def names(self) -> dict[str, str]:
        """The names of its files below the output: one for each part, and one for each part's block checksums."""
        names = {part: self.column.path(part, self.number) for part in self.column.kind.parts}
        return names | {part + SUFFIX: side_file_of(name) for part, name in names.items()}

    @property
    def is_data(self) -> bool:
        """Whether it belongs to a field or a side array. Reports do not count the shards of our own tables."""
        return not self.column.folder.startswith(TABLES + "/")


class PlannedOutput(NamedTuple):
    """An output that is yet to be written."""

    manifest: Manifest  # without shards or statistics
    keys: dict[str, list[str]]  # of each column's shards, by its folder
    stats: dict[str, int | None]  # the axis, by field
    nbytes: int  # before compression

    @property
    def compresses(self) -> bool:
        return Options.from_json(self.manifest.options).compresses

    @property
    def data_shards(self) -> int:
        return sum(slot.is_data for slot in self.slots())

    def slots(self) -> Iterator[Slot]:
        for column in self.manifest.columns():
            for number, key in enumerate(self.keys[column.folder]):
                yield Slot(column, number, key)


class ShardInventory(NamedTuple):
    """Which shards of a planned output exist, and which are to be written."""

    published: dict[str, Finished]  # by key
    staged: dict[str, Finished]
    missing: dict[str, Slot]  # with the first slot that needs each

    def wanted(self, column: Column, keys: list[str]) -> list[str]:
        """Return, for each shard of a column, its key if it has to be written for that slot, and an empty string if
        not.
        """
        wanted = [""] * len(keys)
        for number, key in enumerate(keys):
            slot = self.missing.get(key)
            if slot and slot.number == number and slot.column.folder == column.folder:
                wanted[number] = key
        return wanted


def staged_shards(output: Output, planned_output: PlannedOutput) -> dict[str, Finished]:
    """Return the shards that an earlier run has staged for this planned output.

    Their checksums are not checked here.
    """
    receipts = output.staging.receipts()
    found = {}
    for slot in planned_output.slots() if receipts else ():
        content = receipts.get(slot.key)
        if content is None or slot.key in found:
            continue
        if not content["in_place"]:
            locations = {kind: output.staging.location(slot.key, kind) for kind in files_of(content["shard"])}
        elif content["in_place"] == slot.names:
            locations = {kind: output.location(slot.names[kind]) for kind in files_of(content["shard"])}
        else:
            continue  # it lies in the place of what is now another shard
        found[slot.key] = Finished(content["shard"], locations)
    return found


def take_inventory(
    planned_output: PlannedOutput, output: Output, status: Status, staged: dict[str, Finished]
) -> ShardInventory:
    """Sort the shards of a planned output into published, staged and missing. `staged` have passed their checksums."""
    published = {}
    for key, (receipt, names) in status.record.shards.items() if status.reuses_shards else ():
        if status.intact.issuperset(names.values()):
            published[key] = Finished(receipt, {part: output.location(name) for part, name in names.items()})
    missing: dict[str, Slot] = {}
    for slot in planned_output.slots():
        if slot.key not in published and slot.key not in staged:
            missing.setdefault(slot.key, slot)
    return ShardInventory(published, staged, missing)
