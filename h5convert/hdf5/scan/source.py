"""Scans one source file for a selection: its roots, their datasets and attributes, and all that is wrong."""

import contextlib
import posixpath
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from h5py import h5d, h5g

from h5convert.common import globs
from h5convert.common.memory import Array
from h5convert.common.words import nearest
from h5convert.errors import BadSource, Refused
from h5convert.hdf5.conventions import anndata
from h5convert.hdf5.file import attributes
from h5convert.hdf5.file.datasets import Datasets
from h5convert.hdf5.file.links import Dangling, Object
from h5convert.hdf5.file.opening import HDF5_ERRORS
from h5convert.hdf5.file.tree import Tree, join
from h5convert.hdf5.read.measure import typical_width
from h5convert.hdf5.read.reader import Reader
from h5convert.hdf5.scan import where
from h5convert.hdf5.scan.fields import Lacking, Unfit, legends_in, look_up, origin_node, read_episodes, with_captures
from h5convert.hdf5.scan.nodes import NodeFinder, NodeOptions, is_internal, match_roots
from h5convert.limits import LIMITS
from h5convert.model.boxes import Box
from h5convert.model.catalog import Episodes, Incomplete, Mistake, Node, Root, Scan, Verdicts
from h5convert.model.selector import ALL_ATTRIBUTES, Selector
from h5convert.model.structures import stored_parts
from h5convert.model.syntax import Condition, FieldSpec, public_name
from h5convert.storage.base import Stamp

_MOST_PROBLEMS = 50  # in one file


class ScanRequest(NamedTuple):
    """What to look for in a file."""

    selector: Selector
    companions: Mapping[str, str]  # for the FILE of each `-f FILE::PATH`, the location that goes with this source
    direct: bool = True  # whether its values may be decoded without HDF5
    stamps: Mapping[str, Stamp] = {}  # of objects in buckets, where a listing has told them
    base: str = ""  # the folder that all sources have in common


def scan_file(request: ScanRequest, file: str, roots: Sequence[str] | None = None) -> Scan:
    """Scan these roots of a file, or by default all that match.

    If those are too many for one worker, they come back as `pending`.
    """
    scan = Scan(file)
    try:
        with contextlib.ExitStack() as stack:
            scanner = _Scanner(request, scan, stack)
            if roots is None:
                roots = match_roots(scanner.finder(file), request.selector, scanner.excluded)
                if len(roots) > LIMITS.roots_per_scan:
                    scan.pending = roots
                    return scan
            for path in roots:
                scanner.add_root(path)
                if len(scan.bad) + len(scan.mistakes) > _MOST_PROBLEMS:
                    break
            if request.selector.exclude or request.selector.attribute_globs:
                scanner.look_for_unmatched()
    except BadSource as error:
        scan.bad.append(error)
        scan.unreadable = True
    return scan


def root_batches(scan: Scan) -> list[list[str]]:
    """Cut the pending roots of a scan into batches, one for each call of a worker."""
    return [
        scan.pending[start : start + LIMITS.roots_per_scan]
        for start in range(0, len(scan.pending), LIMITS.roots_per_scan)
    ]


class _Scanner:
    """Adds roots to a scan, one after the other."""

    def __init__(self, request: ScanRequest, scan: Scan, stack: contextlib.ExitStack) -> None:
        self._request = request
        self._selector = selector = request.selector
        self._scan = scan
        self._stack = stack
        self._finders: dict[str, NodeFinder] = {}
        self._reader: Reader | None = None
        self._same_for_all_roots: dict[object, dict[str, Node]] = {}
        self._top_legends: dict[str, str] | None = None
        self._root = "/"
        self._attrs: dict[str, str] = {}  # of the current root

        # Whole segments and episodes are other ways to take the parts of a sparse or a ragged array.
        by_rows = selector.sample != "segment"
        self._joins_ragged = by_rows and not selector.segments
        self._joins_sparse = by_rows and bool(selector.fields or not selector.segments)

    def finder(self, file: str) -> NodeFinder:
        """Return the finder of a file, and open that file if this is its first use."""
        if file not in self._finders:
            tree = Tree(file, self._scan, self._request.stamps.get(file))
            self._stack.callback(tree.close)
            self._finders[file] = NodeFinder(
                Datasets(tree, self._request.direct, self.excluded, self._read), self._selector
            )
        return self._finders[file]

    def _read(self, node: Node, box: Box) -> Array:
        if self._reader is None:
            self._reader = self._stack.enter_context(Reader())
        return self._reader.read(node, box)

    def excluded(self, path: str) -> bool:
        if not self._selector.excluded_data:
            return False
        hits = [glob for glob in self._selector.excluded_data if globs.covers(glob, path, self._root)]
        if hits:
            self._scan.matched.update(("--exclude", glob) for glob in hits)
        return bool(hits)

    def look_for_unmatched(self) -> None:
        """Search the file for each `--exclude` and `--keep @NAME` that has matched nothing so far, and note a similar
        name.

        The scan never visits what `-f` does not select, and it is no mistake to exclude that.
        """
        selector, scan, tree = self._selector, self._scan, self.finder(self._scan.file).tree
        wanted = [*(("--exclude", glob) for glob in selector.excluded_data), *selector.attribute_globs]
        unmatched = [pair for pair in wanted if pair not in scan.matched and pair[1] != ALL_ATTRIBUTES]
        if not unmatched:
            return
        objects = dict(tree.glance())
        names = dict.fromkeys(f"@{name}" for obj in objects.values() for name in attributes.names(obj))
        for option, glob in unmatched:
            if glob.startswith("@"):
                exists = option == "--exclude" and any(map(globs.matcher(glob), names))
                scan.hints[glob] = nearest(glob, names)
            else:
                exists = any(globs.covers(glob, path, self._root) for path in objects)
                origin = "/" if glob.startswith("/") else self._root
                scan.hints[glob] = tree.hint(glob, origin)
            if exists:
                scan.matched.add((option, glob))

    def add_root(self, path: str) -> None:
        self._root = path
        self._attrs = {}
        tree = self.finder(self._scan.file).tree
        try:
            root = self._scan_root(tree.get(path))
        except Dangling as error:
            tree.skip(path, str(error))
        except HDF5_ERRORS as error:
            raise tree.damaged(path, error) from None
        else:
            if root:
                self._scan.roots.append(root)

    def _scan_root(self, obj: Object) -> Root | None:
        """Scan the current root. Return None if it fails a condition, or is incomplete and may be left out."""
        if not isinstance(obj, h5g.GroupID | h5d.DatasetID):
            raise Dangling("a named type holds no data")
        selector = self._selector
        finder = self.finder(self._scan.file)
        verdicts = self._verdicts(obj)
        if verdicts is None:
            return None
        if selector.specs:
            finder.attrs(obj, self._root, self._attrs)
            named = self._named(obj)
            if named is None:
                return None
            nodes = named
            self._add_attrs_above(nodes)
            if self._root == "/" and self._joins_ragged and anndata.is_mudata(self._attrs.get("/", "")):
                nodes = anndata.align_modalities(finder.datasets, nodes, selector)
        else:
            reading = NodeOptions(self._attrs, self._joins_sparse, self._joins_ragged)
            nodes = finder.below(obj, self._root, "", reading)
        kept = self._kept(obj, nodes) if selector.kept_data else None
        episodes = self._episodes(obj)
        if not selector.specs and selector.sample != "segment":
            _weigh(nodes)
        if stream := finder.tree.source_of(obj).stream:
            whole = (node for node in nodes.values() if node.spec < 0 or not selector.specs[node.spec].crop)
            stream.found_datasets({node.path: node.stored for node in whole}.values())
        legends = self._legends(obj, {**(kept or {}), **nodes}) if selector.specs else {}
        return Root(self._scan.file, self._root, nodes, kept, self._attrs or None, episodes, verdicts, legends or None)

    def _add_attrs_above(self, fields: Mapping[str, Node]) -> None:
        """Read the attributes of the groups between the root and its fields, which may state a rate or a unit."""
        finder = self.finder(self._scan.file)
        paths = (node.path for node in fields.values() if node.file == self._scan.file and "@" not in node.path)
        if '"encoding-type":"anndata"' in self._attrs.get(self._root, ""):  # its genes must be readable, to be compared
            for path in (join(self._root, name) for name in ("var", "raw/var")):
                if not self.excluded(path) and (genes := finder.datasets.get(path)) is not None:
                    finder.attrs(genes, path, {})
        for group in {group for path in paths for group in globs.groups_above(path)}:
            if len(group) > len(self._root) and group not in self._attrs:
                finder.attrs(finder.tree.get(group), group, self._attrs)

    def _legends(self, root: Object, selected: Mapping[str, Node]) -> dict[str, str]:
        """Return the legends, such as class names, that lie at the top of the file or in this root and are not
        selected.
        """
        finder = self.finder(self._scan.file)
        if self._top_legends is None:
            self._top_legends = legends_in(finder.datasets, finder.tree.get("/"), "/")
        own = legends_in(finder.datasets, root, self._root) if self._root != "/" else {}
        found = self._top_legends | own
        taken = {node.path for node in selected.values()} if found else set()
        return {posixpath.basename(path): document for path, document in found.items() if path not in taken}

    def _verdicts(self, root: Object) -> tuple[Verdicts, ...] | None:
        """Apply `--where` to a root.

        Return None if it is left out, and else the verdicts of conditions that judge each episode.
        """
        by_episode = []
        unfit: list[tuple[Condition, Unfit]] = []
        for condition in self._selector.conditions:
            try:
                values, passes = self._judged(root, condition)
            except Unfit as error:
                unfit.append((condition, error))
                continue
            if len(passes) > 1:
                by_episode.append(Verdicts(condition.text, passes))
            elif not passes.any():  # so the others do not matter: noise has no magnitude
                self._scan.filtered.append(where.spelled(condition, values))
                return None
        for condition, problem in unfit[:1]:
            message = f"--where {condition.text!r}: {problem}"
            if not isinstance(problem, Lacking):
                self._scan.mistakes.append(self._mistake(message))
                continue
            message += f" {where.names_in(self.finder(self._scan.file).tree, root, self._root)}"
            if self._selector.skip_incomplete:
                self._scan.incomplete.append(Incomplete(self._root, [condition.subject.text], self._mistake(message)))
            else:
                self._scan.mistakes.append(self._mistake(f"{message} --skip-incomplete leaves out those that lack it."))
        return None if unfit else tuple(by_episode)

    def _judged(self, root: Object, condition: Condition) -> tuple[Array, Array]:
        """Return the values that a condition names, and whether each passes. Raises Unfit."""
        nodes = list(self._look_up(root, condition.subject, NodeOptions({})).values())
        values = where.subject_values(condition, nodes, bool(self._selector.segments), self._read)
        return values, where.passing(condition, nodes[0], values, self._scan.warnings.append)

    def _mistake(self, message: str, spec: FieldSpec | None = None) -> Mistake:
        file = self._request.companions[spec.file] if spec and spec.file else self._scan.file
        return Mistake(file, message)

    def _named(self, root: Object) -> dict[str, Node] | None:
        """Return the nodes that `-f` names. Return None if some are lacking and the root may be left out."""
        nodes: dict[str, Node] = {}
        lacking: dict[str, Mistake] = {}
        foreign: dict[str, dict[str, str]] = {}  # the attributes from other files
        for number, spec in enumerate(self._selector.specs):
            attrs = foreign.setdefault(spec.file, {}) if spec.file else self._attrs
            reading = NodeOptions(attrs, self._joins_sparse, self._joins_ragged, cast=spec.cast, spec=number)
            try:
                found = self._look_up(root, spec, reading)
            except Unfit as error:
                if self._selector.skip_incomplete and isinstance(error, Lacking):
                    lacking[spec.name or "data"] = self._mistake(str(error), spec)
                else:
                    self._scan.mistakes.append(self._mistake(str(error), spec))
                continue
            for name, node in found.items():
                if not self.excluded(node.full_path) and nodes.setdefault(name, node) is not node:
                    message = f"two fields are named {name!r}. Rename one: -f NAME=PATH"
                    self._scan.mistakes.append(self._mistake(message))
        if lacking:
            self._scan.incomplete.append(Incomplete(self._root, list(lacking), next(iter(lacking.values()))))
            return None
        if foreign:
            self._add_foreign_attrs(foreign, nodes)
        return nodes

    def _add_foreign_attrs(self, foreign: Mapping[str, Mapping[str, str]], nodes: Mapping[str, Node]) -> None:
        """Keep the attributes from other files by their paths, or by `FILE::PATH` where two files have the same
        path.
        """
        files_at: dict[str, set[str]] = {path: {self._scan.file} for path in self._attrs}
        for node in nodes.values():
            files_at.setdefault(node.path, set()).add(node.file)
        for name, documents in foreign.items():
            file = self._request.companions[name]
            for path, document in documents.items():
                is_shared = bool(files_at.get(path, set()) - {file})
                self._attrs[f"{public_name(name)}::{path}" if is_shared else path] = document
            for path, files in files_at.items():
                if file in files and path in self._attrs and path not in documents:
                    self._attrs[f"{public_name(name)}::{path}"] = "{}"

    def _look_up(self, root: Object, spec: FieldSpec, reading: NodeOptions) -> dict[str, Node]:
        """Return the nodes of one field, or raise Unfit.

        A field with an absolute path is looked up once for all roots.
        """
        if spec.origin:
            return {spec.name: origin_node(spec, reading.spec, self._scan.file, self._root, self._request.base)}
        finder = self.finder(self._request.companions[spec.file] if spec.file else self._scan.file)
        is_absolute = spec.path.startswith("/") or spec.file is not None
        start = finder.tree.get("/") if is_absolute else root
        origin = "/" if is_absolute else self._root
        if spec.around_stars:
            spec = with_captures(spec, self._selector.root, self._root, finder.tree, start)
        if spec.around_stars or not is_absolute:
            return look_up(finder, start, origin, spec, reading)
        key = (reading.spec, spec)
        if key not in self._same_for_all_roots:
            self._same_for_all_roots[key] = look_up(finder, start, origin, spec, reading)
        return self._same_for_all_roots[key]

    def _kept(self, root: Object, fields: dict[str, Node]) -> dict[str, Node]:
        """Return the side arrays that `--keep` asks for. Without `-f`, they are also removed from `fields`."""
        tree = self.finder(self._scan.file).tree
        kept: dict[str, Node] = {}
        for glob in self._selector.kept_data:
            if glob.startswith("/"):
                start, origin = tree.get("/"), "/"
                if glob not in self._same_for_all_roots:
                    self._same_for_all_roots[glob] = self._globbed(start, origin, glob, self._scan.attrs)
                found = self._same_for_all_roots[glob]
            else:
                start, origin = root, self._root
                found = self._globbed(start, origin, glob, self._attrs)
            if not self._selector.specs:
                found = found | self._take_out(fields, glob, {node.full_path for node in found.values()})
            if found:
                self._scan.matched.add(("--keep", glob))
            elif glob not in self._scan.hints:
                self._scan.hints[glob] = tree.hint(glob, origin)
            for name, node in found.items():
                if kept.setdefault(name, node).path != node.path:
                    message = f"{node.path} and {kept[name].path} would both be kept as {name!r}."
                    self._scan.mistakes.append(self._mistake(message))
        return kept

    def _take_out(self, fields: dict[str, Node], glob: str, found: set[str]) -> dict[str, Node]:
        """Remove the fields that a glob covers, and return those of their datasets whose paths are not in `found`."""
        taken: dict[str, Node] = {}
        for name, node in list(fields.items()):
            if globs.covers(glob, node.full_path, self._root):
                taken |= stored_parts(name, fields.pop(name))
        return {name: node for name, node in taken.items() if node.full_path not in found}

    def _globbed(self, start: Object, origin: str, glob: str, attrs: dict[str, str]) -> dict[str, Node]:
        finder = self.finder(self._scan.file)
        pattern = globs.levels(glob)
        if glob.startswith("*") and "/" not in glob:  # `*depth` means at any level
            pattern = ["**", *pattern]
        reading = NodeOptions(attrs)
        nodes: dict[str, Node] = {}
        for path in finder.tree.glob(start, origin, pattern):
            try:
                if not self.excluded(path) and not is_internal(path, glob):
                    nodes |= finder.below(finder.tree.get(path), path, path[len(origin) :].lstrip("/"), reading)
            except Dangling as error:
                finder.tree.skip(path, str(error))
        if attrs is not self._attrs:
            attrs.pop(self._root, None)  # the root holds its own
        return nodes

    def _episodes(self, root: Object) -> Episodes | None:
        rule = self._selector.episodes
        if rule is None or not rule.specs:
            return None
        marks = []
        for spec in rule.specs:
            try:
                marks.append((spec, list(self._look_up(root, spec, NodeOptions(self._attrs, decodes=False)).values())))
            except Unfit as error:
                self._scan.mistakes.append(self._mistake(str(error), spec))
        if len(marks) < len(rule.specs) or not all(nodes for _, nodes in marks):
            return None
        try:
            return read_episodes(rule.kind, marks, self._selector.axis or 0)
        except BadSource:
            raise
        except Refused as error:
            self._scan.mistakes.append(Mistake("", str(error)))
            return None


def _weigh(nodes: dict[str, Node]) -> None:
    """Estimate the sizes of variable-length datasets, because the largest dataset decides how many rows a root has."""
    if len({node.shape[:1] for node in nodes.values()}) > 1:
        for name, node in nodes.items():
            if not node.leaf.width and not node.structure and all(node.shape):
                nodes[name] = node._replace(width=typical_width(node))
