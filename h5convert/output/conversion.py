"""The start and the end of every conversion: is there work to do, and is Make satisfied?"""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import replace

from h5convert.errors import Refused
from h5convert.events import Listener, Report
from h5convert.format.names import FORMAT_VERSION, MANIFEST
from h5convert.hdf5.discover import discover, is_source
from h5convert.model.options import Options
from h5convert.output.depfile import write_depfile
from h5convert.output.record import Fingerprints, Record, changes, damaged_files
from h5convert.output.workspace import Workspace
from h5convert.storage import stamp


class Conversion:
    """Finds the sources, and whether the output is current."""

    def __init__(
        self,
        arguments: Sequence[str],
        target: str,
        space: Workspace,
        options: Options,
        by_content: bool,
        force: bool,
        depfile: str | None,
        listener: Listener,
    ) -> None:
        self.arguments, self.target, self.space, self.options = arguments, target, space, options
        self.force, self.listener, self.started = force, listener, time.time_ns()
        self.found = discover(arguments, options.selector, space.out)
        self.depfile = depfile
        if depfile and os.path.exists(depfile) and (os.path.isdir(depfile) or is_source(depfile)):
            raise Refused(f"--depfile {depfile} would replace data. Give it a name of its own, such as shards.d")
        self.record = Record.load(space.record) or Record()
        self.fingerprints = Fingerprints(by_content, {} if force else self.record.inputs)
        self.damaged = damaged_files(self.record, space.out, (stamp(space.record) or (0, 0))[1])
        reasons = self._reasons()
        self.report = Report(target, ignored_files=self.found.ignored, up_to_date=not reasons, reasons=reasons)
        if not reasons:
            self.report = replace(self.report, **self.record.summary, shards_reused=self.record.summary["shards"])

    def _reasons(self) -> list[str]:
        if not self.record.files or MANIFEST in self.damaged:
            _refuse_newer(self.space.manifest)
        if self.force:
            self.damaged = dict.fromkeys(self.record.files, "is to be rebuilt")
            return ["--force was given"]
        if os.path.exists(self.space.journal):
            return ["a commit was cut short"]
        if not self.record.files:
            return [
                "the record of its sources is lost" if os.path.exists(self.space.manifest) else "there is no output yet"
            ]
        reasons = list(changes(self.record, self.options.to_json(), self.found, self.fingerprints))
        return reasons + [f"{os.path.join(self.target, name)} {fault}" for name, fault in self.damaged.items()]

    def with_inputs(self, record: Record) -> Record:
        """`record` with the inputs where and as they are now."""
        found, inputs = self.found, self.fingerprints.entries()
        return replace(
            record, out=self.space.out, base=found.base, sources=found.files, companions=found.companions, inputs=inputs
        )

    def write_depfile(self) -> None:
        if self.depfile:
            inputs = [file for file, found in self.fingerprints.stamps.items() if found]
            write_depfile(self.depfile, os.path.join(self.target, MANIFEST), [*inputs, *self.found.folders])

    def satisfy_make(self) -> None:
        """Leave the manifest newer than every input, and the record knowing where and how they now are."""
        if self.report.up_to_date:
            self.write_depfile()
            self.space.staging.clear()
            if (record := self.with_inputs(self.record)) != self.record:
                os.replace(self.space.staging.write(record.dumps()), self.space.record)
        os.utime(self.space.record)  # our files have been checked up to now
        times = [each[1] for each in (*self.fingerprints.stamps.values(), *map(stamp, self.found.folders)) if each]
        newest = max(time.time_ns(), max(times) + 1000)
        if not self.report.up_to_date and self._sources_moved_on():
            self.listener.warn("sources were added, removed or changed during the run. Run the command again.")
            newest = self.started - 10**9
        try:
            os.utime(self.space.manifest, ns=(newest, newest))
        except PermissionError:  # only its owner may choose the time
            os.utime(self.space.manifest)

    def _sources_moved_on(self) -> bool:
        if any(stamp(file) != before for file, before in self.fingerprints.stamps.items()):
            return True
        try:
            return discover(self.arguments, self.options.selector, self.space.out).files != self.found.files
        except Refused:
            return True


def _refuse_newer(manifest: str) -> None:
    try:
        with open(manifest, "rb") as file:
            newer = json.load(file)["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return
    if newer:
        raise Refused(f"{manifest}: a newer h5convert wrote this output. Upgrade h5convert, or give another -o.")
