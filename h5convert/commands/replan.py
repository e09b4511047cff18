"""Plans an existing output anew from its sources, for `verify --source` and `bench`."""

from dataclasses import replace

from h5convert import storage
from h5convert.events import Listener
from h5convert.execute.survey import make_plan, scan_sources
from h5convert.execute.workers import Workers
from h5convert.format.manifest import Manifest
from h5convert.layouts.sources import Sources
from h5convert.model.labels import Declarations
from h5convert.model.options import Options
from h5convert.output.origin import required_origin
from h5convert.plan.borrowing import BORROWED
from h5convert.plan.output import Plan
from h5convert.plan.preflight import BAD_SOURCE, preflight


def replan(out: str, manifest: Manifest, workers: Workers, listener: Listener, exact: bool = True) -> Plan:
    """Return the plan that an output's sources and options give now, before any transform, shuffle or link.

    Its pieces are read through HDF5 alone, and not by our own decoder. Unless it is `exact`, no value is read to make
    it.
    """
    origin = required_origin(out)
    found = origin.found
    options = replace(Options.from_json(origin.options_as_read), stats=(), link=False)
    workers.check([file for file in found.files[:1] if storage.stamp(file)])

    left_out = {item["file"] for item in manifest.skipped if item["reason"].startswith((BAD_SOURCE, BORROWED))}
    wanted = found.only([file for file in found.files if found.names[file] not in left_out])
    scans = scan_sources(wanted, options.selector, workers, listener, direct=False)
    declared = Declarations()
    if options.selector.genes:
        declared = Sources([], wanted, options.selector, workers, listener).declarations(scans)
    survey = preflight(scans, options.selector, False, declared)
    survey.acceptance.refuses = False
    return make_plan(survey, found.names, options, workers if exact else None, listener=listener)
