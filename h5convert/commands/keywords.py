"""Turns the keywords of `convert()` into a request.

A config file, and then the output itself, supply what is left out.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from h5convert import storage
from h5convert.commands.config import load_config
from h5convert.common.words import parse_size
from h5convert.errors import InvalidArgument, Refused
from h5convert.format.codecs import IMAGE_CODECS
from h5convert.limits import LIMITS
from h5convert.model.options import CHUNK_SIZE, DEFAULT_CODEC, MEMORY, Request, Resources, parse_options
from h5convert.model.selector import Several, decoding_of, one_of, several
from h5convert.model.syntax import parse_for_field
from h5convert.model.transform import parse_transform
from h5convert.output.origin import Origin, origin_of
from h5convert.storage.content import is_source
from h5convert.storage.local import LOCAL

Keywords = dict[str, Any]
PathOrUrl = str | os.PathLike[str]
Paths = PathOrUrl | Iterable[PathOrUrl] | None
Size = int | str | None
"""A number of bytes, or text such as "64MiB"."""
ByField = Several | Mapping[str, Any]
"""Texts of the form `[FIELD=]VALUE`, or a dict of values by field."""


def parse_request(given: Keywords) -> Request:
    """Check the keywords of `convert()`. One that is None or False counts as not given, except for `decode=False`."""
    keywords = _with_decode_settled(
        {name: value for name, value in given.items() if value is not None and (value is not False or name == "decode")}
    )
    if "config" in keywords:
        keywords = _with_decode_settled(load_config(keywords["config"])) | keywords

    target, out = _output(keywords)
    start = os.getcwd()
    if "sources" not in keywords:
        origin = _origin_to_repeat(target, out, keywords)
        if "depends" in keywords:  # unlike all that was recorded, these begin at the working directory
            typed = _locations(keywords, "depends")
            keywords["depends"] = list(map(storage.absolute, typed))
        keywords = _as_before(origin, keywords)
        start = origin.start
    arguments = _locations(keywords, "sources")
    depends = _locations(keywords, "depends")
    if depends and "transform" not in keywords:
        raise InvalidArgument("--depends names files that a transform reads. Add --transform, or leave it out.")

    transform = parse_transform(keywords["transform"]) if "transform" in keywords else None
    one_of("--fingerprint", keywords.get("fingerprint"), "stat", "content")
    if keywords.get("check") and (keywords.get("force") or keywords.get("dry_run")):
        raise InvalidArgument("--check only reports. Use it without --force and --dry-run.")
    memory = parse_size(keywords.get("memory", MEMORY), "--memory")
    spool = parse_size(keywords.get("spool", LIMITS.spool_bytes), "--spool")
    return Request(
        arguments=arguments,
        start=start,
        target=target,
        out=out,
        options=parse_options(keywords, out, transform.name if transform else None),
        transform=transform,
        depends=depends,
        resources=Resources(keywords.get("jobs"), memory, keywords.get("executor"), keywords.get("scheduler"), spool),
        by_content=keywords.get("fingerprint") == "content",
        depfile=_depfile(keywords, out),
        check=bool(keywords.get("check")),
        dry_run=bool(keywords.get("dry_run")),
        force=bool(keywords.get("force")),
        wait=bool(keywords.get("wait")),
    )


def _with_decode_settled(keywords: Keywords) -> Keywords:
    """Replace `no_decode=True` by `decode=False`, which means the same."""
    decode = decoding_of(keywords)
    others = {name: value for name, value in keywords.items() if name not in ("decode", "no_decode")}
    return others if decode is None else others | {"decode": decode}


def _output(keywords: Keywords) -> tuple[str, str]:
    """Return the output as messages name it, and its location."""
    if "out" not in keywords:
        raise InvalidArgument("there is no output to write. Name its folder with -o, or as `out` in --config.")
    typed = os.path.expanduser(os.fspath(keywords["out"]))
    if not typed:
        raise InvalidArgument("-o is empty. Name the folder to write.")
    out = storage.writable_location(typed)
    storage.register(typed, keywords.get("storage_options"))
    return storage.as_recorded(typed), out


def _locations(keywords: Keywords, name: str) -> list[str]:
    given = keywords.get(name, [])
    arguments = [os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]
    for argument in arguments:
        storage.register(argument, keywords.get("storage_options"))
    return arguments


def _origin_to_repeat(target: str, out: str, keywords: Keywords) -> Origin:
    origin = origin_of(out)
    if origin is None:
        raise Refused(f"no source was given, and {target} has no record of any. Name a file, a folder or a glob.")
    transform = origin.record.options.get("transform")
    if transform and "transform" not in keywords:
        raise Refused(
            f"{target} was made with the transform {transform!r}, and h5convert never runs code that an output names. "
            "Give it again, with --transform FILE.py:NAME."
        )
    return origin


def _as_before(origin: Origin, keywords: Keywords) -> Keywords:
    """Return the keywords that made an output, overridden by those that are given now."""
    record = origin.record
    before = {name: value for name, value in origin.options.items() if name != "transform" and value is not None}
    for_fields = before.pop("field_codecs", [])
    insisted = before.pop("insists_on", [])
    for name, usual in {"codec": DEFAULT_CODEC, "chunk_size": CHUNK_SIZE}.items():
        if before.get(name) == usual and name not in insisted:
            del before[name]
    if before["format"] != "zarr" or keywords.get("format") == "npy":
        before.pop("codec", None)
        before.pop("chunk_size", None)
        before.pop("chunk_shape", None)
        for_fields = [each for each in for_fields if parse_for_field(each)[1].partition(":")[0] in IMAGE_CODECS]
    before["codec"] = [*several(before.get("codec")), *for_fields]
    before["sources"] = origin.arguments
    before["depends"] = record.depends
    before["fingerprint"] = "content" if record.by_content else "stat"
    accepted = [*before.get("accept", ()), *several(keywords.get("accept"))]
    return before | keywords | {"accept": list(dict.fromkeys(accepted))}


def _depfile(keywords: Keywords, out: str) -> str | None:
    if not keywords.get("depfile"):
        return None
    path = os.fspath(keywords["depfile"])
    if not all(storage.of(storage.location_of(each)).has_paths for each in (path, out)):
        raise InvalidArgument("--depfile is for Make, which sees only local files. With a bucket, run convert always.")
    if LOCAL.is_folder(path) or (LOCAL.stamp(path) and is_source(path)):
        raise Refused(f"--depfile {path} would replace data. Give it a name of its own, such as shards.d")
    return path
