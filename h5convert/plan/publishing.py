"""What an output tells its readers about the sources, beyond the data: attributes, and why something was skipped."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from h5convert.errors import Skipped
from h5convert.model.catalog import Node, Root, Scan
from h5convert.model.selector import ALL_ATTRIBUTES, Selector
from h5convert.model.structures import values_of

_FOLDER_OF_A_FILE = re.compile(r"(?<![\w.:/*])/(?:[^\s/'\":]+/)+(?=[^\s/]*\.\w)")


def with_public_attrs(scans: Sequence[Scan], selector: Selector) -> Sequence[Scan]:
    """With `-f`, only the selected datasets keep their attributes. Files and groups keep those that `--keep` names."""
    if not selector.fields or ALL_ATTRIBUTES in selector.keep:
        return scans

    def public(attrs: Mapping[str, str], selected: Collection[str]) -> dict[str, str]:
        documents = {
            path: document if path.rpartition("::")[2] in selected else _named_alone(document, selector)
            for path, document in attrs.items()
        }
        return {path: document for path, document in documents.items() if document}

    published = []
    for scan in scans:
        roots = [root._replace(attrs=public(root.attrs, _paths(root))) if root.attrs else root for root in scan.roots]
        selected = {path for root in scan.roots for path in _paths(root)} if scan.attrs else set()
        published.append(replace(scan, roots=roots, attrs=public(scan.attrs, selected)))
    return published


def _paths(root: Root) -> set[str]:
    nodes: Iterable[Node] = (*root.nodes.values(), *(root.kept or {}).values())
    return {values_of(node).path for node in nodes}


def _named_alone(document: str, selector: Selector) -> str:
    if not selector.attribute_globs:
        return ""
    named = {name: value for name, value in json.loads(document).items() if selector.naming_attribute(name)}
    return json.dumps(named, separators=(",", ":")) if named else ""


def public_skipped(skipped: Iterable[Skipped], names: Mapping[str, str]) -> list[dict[str, str]]:
    """The manifest's list of what was left out. A reason may name other files, which lose their absolute folders."""
    entries = []
    for file, path, reason in skipped:
        folder = os.path.dirname(file)
        while os.path.isabs(folder) and (parent := os.path.dirname(folder)) != folder:
            reason, folder = reason.replace(folder + os.sep, ""), parent
        name = names.get(file, os.path.basename(file))
        entries.append({"file": name, "path": path, "reason": _FOLDER_OF_A_FILE.sub("", reason)})
    return entries
