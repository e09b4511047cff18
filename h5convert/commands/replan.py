"""Plans an existing output anew from its sources, for `verify --source` and `bench`."""

import os
from dataclasses import replace

from h5convert.events import Listener
from h5convert.execute.survey import BAD_SOURCE, make_plan, preflight, scan_sources
from h5convert.execute.workers import Workers
from h5convert.format.manifest import Manifest
from h5convert.model.options import Options
from h5convert.output.record import sources_of
from h5convert.plan.output import Plan


def replan(out: str, manifest: Manifest, workers: Workers, listener: Listener, exact: bool = True) -> Plan:
    """The plan that an output's sources and options give now. Its pieces are read through HDF5 alone."""
    found, options = sources_of(out), Options.from_json(manifest.options)
    workers.check(list(filter(os.path.exists, found.files[:1])))
    left_out = {item["file"] for item in manifest.skipped if item["reason"].startswith(BAD_SOURCE)}
    wanted = replace(found, files=[file for file in found.files if found.names[file] not in left_out])
    scans = scan_sources(wanted, options.selector, workers, listener, direct=False)
    return make_plan(preflight(scans, options.selector, False), found.names, options, workers if exact else None)
