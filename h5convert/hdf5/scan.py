"""Scans one source file for a selection: its roots, their datasets and attributes, and all that is wrong."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from h5py import h5a, h5d, h5g, h5t

from h5convert.common.words import encode, natural, nearest, shell_command
from h5convert.errors import BadSource, Refused
from h5convert.hdf5 import attributes, placement, types
from h5convert.hdf5.episodes import read_episodes
from h5convert.hdf5.files import HDF5_ERRORS, Unreadable
from h5convert.hdf5.measure import typical_width
from h5convert.hdf5.tree import Absent, Dangling, Object, Tree, join
from h5convert.model import globs
from h5convert.model.catalog import MEMORY, Episodes, Node, Root, Scan
from h5convert.model.selector import Selector
from h5convert.model.syntax import FieldSpec

ROOTS_PER_SCAN = 2000
_MOST_PROBLEMS = 50  # in one file


class Request(NamedTuple):
    selector: Selector
    companions: Mapping[str, str]  # the files that `-f FILE::PATH` names, absolute
    direct: bool = True


def scan_file(request: Request, file: str, roots: Sequence[str] | None = None) -> Scan:
    """Scan these roots, or else match them first. Too many for one worker come back as `pending`."""
    scan = Scan(file)
    try:
        with contextlib.ExitStack() as stack:
            scanner = _Scanner(request, scan, stack)
            if roots is None:
                roots = scanner.match_roots()
                if len(roots) > ROOTS_PER_SCAN:
                    scan.pending, roots = roots, ()
            for path in roots:
                scanner.add_root(path)
                if len(scan.bad) + len(scan.mistakes) > _MOST_PROBLEMS:
                    break
    except BadSource as error:
        scan.bad.append(error)
        scan.unreadable = True
    return scan


class _Scanner:
    def __init__(self, request: Request, scan: Scan, stack: contextlib.ExitStack) -> None:
        self.request, self.selector, self.scan = request, request.selector, scan
        self._stack = stack
        self._trees: dict[str, Tree] = {}
        self.tree = self._open(scan.file)
        self._absolute: dict[object, dict[str, Node]] = {}  # what is the same for every root
        self._root = "/"
        self._attrs: dict[str, str] = {}  # of the current root

    def _open(self, file: str) -> Tree:
        if file not in self._trees:
            self._trees[file] = Tree(file, self.scan)
            self._stack.callback(self._trees[file].close)
        return self._trees[file]

    def match_roots(self) -> list[str]:
        found: dict[str, None] = {}
        try:
            for glob in self.selector.root or ("/",):
                for path in self.tree.glob(self.tree.get("/"), "/", globs.levels(glob)):
                    self.scan.matched.add(("--root", glob))
                    if not self._excluded(path):
                        found[path] = None
            if not found:
                hint = self.tree.hint(self.selector.root[0], self.tree.get("/"), "/")
                self._mistake(self.tree, f"--root {self.selector.root[0]!r} matches nothing. {hint}")
            elif "/" not in found:
                self._look_around(found)
        except HDF5_ERRORS as error:
            raise self.tree.damaged("/", error) from None
        return list(found)

    def _look_around(self, roots: Mapping[str, None]) -> None:
        """Keep the attributes of the groups above the roots, and note what else they hold."""
        above = {"/"}
        for parent in {path.rpartition("/")[0] for path in roots}:
            above.update(parent[:end] for end in range(1, len(parent) + 1) if parent[end : end + 1] in ("", "/"))
        kept = [globs.levels(glob) for glob in self.selector.keep if glob.startswith("/")]
        for path in sorted(above, key=natural):
            group = self.tree.get(path)
            self._keep_attrs(self.tree, group, path, self.scan.attrs)
            for name in () if self.selector.fields else self.tree.names(group, path):
                if (other := join(path, name)) not in roots and other not in above and not self._excluded(other):
                    levels = globs.levels(other)
                    if not any(globs.matches([*glob[: len(levels)], "**"], levels) for glob in kept):
                        self.scan.outside.append(other)

    def add_root(self, path: str) -> None:
        self._root, self._attrs = path, {}
        try:
            obj = self.tree.get(path)
            if not isinstance(obj, h5g.GroupID | h5d.DatasetID):
                raise Dangling("a named type holds no data")
            self._keep_attrs(self.tree, obj, path, self._attrs)
            nodes = self._named(obj) if self.selector.specs else self._below(self.tree, obj, path, "")
            kept = self._kept(obj, nodes) if self.selector.keep else None
            episodes = self._episodes(obj) if self.selector.segments else None
            if not self.selector.specs and self.selector.sample != "segment":
                self._weigh(nodes)
        except Dangling as error:
            self.tree.skip(path, str(error))
        except HDF5_ERRORS as error:
            raise self.tree.damaged(path, error) from None
        else:
            self.scan.roots.append(Root(self.scan.file, path, nodes, kept, self._attrs or None, episodes))

    def _mistake(self, tree: Tree, message: str) -> None:
        self.scan.mistakes.append((tree.file, message))

    def _excluded(self, path: str) -> bool:
        hits = [glob for glob in self.selector.exclude if globs.covers(glob, path, self._root)]
        if hits:
            self.scan.matched.update(("--exclude", glob) for glob in hits)
        return bool(hits)

    def _keep_attrs(self, tree: Tree, obj: Object, path: str, into: dict[str, str] | None = None) -> None:
        if into is None:
            if path == self._root and tree is self.tree:
                return
            into = self._attrs
        if document := attributes.as_json(obj, lambda name, cause: tree.skip(f"{path}@{name}", cause)):
            into[path] = document

    def _below(self, tree: Tree, obj: Object, path: str, name: str, spec: int = -1) -> dict[str, Node]:
        """Every leaf of every dataset at or below an object, named by its path from there, behind `name`."""
        nodes: dict[str, Node] = {}
        for found, child in tree.walk(obj, path, self._excluded):
            self._keep_attrs(tree, child, found)
            if isinstance(child, h5d.DatasetID):
                full = (name + "/" + found[len(path) :].lstrip("/")).strip("/") or "data"
                nodes.update(self._leaves(tree, child, found, full, spec))
            elif not isinstance(child, h5g.GroupID):
                tree.skip(found, "a named type holds no data")
        return nodes

    def _leaves(
        self, tree: Tree, dataset: h5d.DatasetID, path: str, name: str, spec: int, members: Sequence[str] | None = None
    ) -> Iterator[tuple[str, Node]]:
        """The leaves of a dataset. With `members`, even none, the user asked for it, so nothing is skipped."""
        shape, type_id = dataset.shape, dataset.get_type()
        leaves, stored = types.leaves(type_id), None
        prefix = "/".join(members or ())
        wanted = (
            [leaf for leaf in leaves if f"{'/'.join(leaf.members)}/".startswith(prefix + "/")] if prefix else leaves
        )
        if not wanted:
            raise Absent(nearest(prefix, ("/".join(leaf.members) for leaf in leaves if leaf.members)))
        for leaf in wanted:
            full = "/".join((path, *leaf.members)) if leaf.members else path
            if leaf.members and self._excluded(full):
                continue
            if reason := leaf.skip or (shape is None and "a null dataspace holds no data"):
                if members is not None and len(wanted) == 1:
                    raise Dangling(reason)
                tree.skip(full, reason)
                continue
            try:
                if leaf.problem:
                    raise Unreadable(leaf.problem)
                stored = stored or placement.examine(tree, dataset, path, shape, _size_in_file(type_id, leaves))
            except Unreadable as error:
                where = full if leaf.problem else path
                remedy = f"To convert the rest, add {shell_command(['--exclude', globs.escape(where)])}"
                self.scan.bad.append(BadSource(tree.file, where, f"{error}. {remedy}"))
                if leaf.problem:
                    continue
                return
            layout = stored[0] if self.request.direct else stored[0]._replace(direct=False)
            leaf_name = name + full[len(path) + len(prefix) + bool(prefix) :]
            yield (leaf_name, Node(tree.file, path, shape + leaf.shape, leaf, layout, stored[1], stored[2], spec))

    def _named(self, root: Object) -> dict[str, Node]:
        nodes: dict[str, Node] = {}
        for number, spec in enumerate(self.selector.specs):
            for name, node in self._lookup(root, spec, number).items():
                if self._excluded(node.full_path):
                    continue
                if nodes.setdefault(name, node) is not node:
                    self._mistake(self.tree, f"two fields are named {name!r}. Rename one: -f NAME=PATH")
        return nodes

    def _lookup(self, root: Object, spec: FieldSpec, number: int) -> dict[str, Node]:
        absolute = spec.path.startswith("/") or spec.file is not None
        if absolute and (number, spec) in self._absolute:
            return self._absolute[number, spec]
        tree = self._open(self.request.companions[spec.file]) if spec.file else self.tree
        start, origin = (tree.get("/"), "/") if absolute else (root, self._root)
        try:
            obj, path, members = tree.descend(start, origin, globs.levels(spec.path))
            if spec.attribute:
                nodes = self._attribute(tree, obj, path, members, spec, number)
            elif isinstance(obj, h5d.DatasetID):
                self._keep_attrs(tree, obj, path)
                nodes = dict(self._leaves(tree, obj, path, spec.name or "data", number, members))
            elif not (nodes := self._below(tree, obj, path, spec.name, number)) and not self.scan.bad:
                raise Dangling("it holds no dataset")
        except (Absent, Dangling, attributes.Unusable) as error:
            wanted = join(origin, spec.path.lstrip("/")) + (f"@{spec.attribute}" if spec.attribute else "")
            cause = f"cannot be converted: {error}. Leave it out."
            if isinstance(error, Absent):
                cause = f"does not exist. {str(error) or tree.hint(spec.path, start, origin)}"
            self._mistake(tree, f"{wanted} {cause}")
            return {}
        if absolute:
            self._absolute[number, spec] = nodes
        return nodes

    def _attribute(
        self, tree: Tree, obj: Object, path: str, members: list[str], spec: FieldSpec, number: int
    ) -> dict[str, Node]:
        name = spec.attribute or ""
        if members or not h5a.exists(obj, encode(name)):
            raise Absent(nearest(name, attributes.names(obj)))
        if not (values := attributes.read(h5a.open(obj, encode(name)))):
            raise Dangling("a null dataspace holds no data")
        return {
            "/".join((spec.name, *leaf.members)): Node(
                tree.file, f"{path}@{name}", array.shape, leaf, MEMORY, spec=number, values=array
            )
            for leaf, array in values
        }

    def _kept(self, root: Object, fields: dict[str, Node]) -> dict[str, Node]:
        """The side arrays that `--keep` asks for. Without `-f`, they are taken out of `fields`."""
        kept: dict[str, Node] = {}
        for glob in self.selector.keep:
            if not glob.startswith("/"):
                found = self._globbed(root, self._root, glob)
            elif (found := self._absolute.get(glob)) is None:  # type: ignore[assignment]
                inside, self._attrs = self._attrs, self.scan.attrs
                found = self._absolute[glob] = self._globbed(self.tree.get("/"), "/", glob)
                self._attrs = inside
            if not self.selector.specs:
                taken = {name: node for name, node in fields.items() if globs.covers(glob, node.full_path, self._root)}
                paths = {node.full_path for node in found.values()}
                found = found | {name: node for name, node in taken.items() if node.full_path not in paths}
                for name in taken:
                    del fields[name]
            if found:
                self.scan.matched.add(("--keep", glob))
            elif glob not in self.scan.hints:
                start = (self.tree.get("/"), "/") if glob.startswith("/") else (root, self._root)
                self.scan.hints[glob] = self.tree.hint(glob, *start)
            for name, node in found.items():
                if kept.setdefault(name, node).path != node.path:
                    self._mistake(self.tree, f"{node.path} and {kept[name].path} would both be kept as {name!r}.")
        return kept

    def _globbed(self, start: Object, origin: str, glob: str) -> dict[str, Node]:
        nodes: dict[str, Node] = {}
        anywhere = ["**"] * (glob.startswith("*") and "/" not in glob)
        for path in self.tree.glob(start, origin, anywhere + globs.levels(glob)):
            try:
                if not self._excluded(path):
                    nodes |= self._below(self.tree, self.tree.get(path), path, path[len(origin) :].lstrip("/"))
            except Dangling as error:
                self.tree.skip(path, str(error))
        return nodes

    def _episodes(self, root: Object) -> Episodes | None:
        rule = self.selector.episodes
        assert rule is not None
        found = [(spec, list(self._lookup(root, spec, -1).values())) for spec in rule.specs]
        if not found or not all(nodes for _, nodes in found):
            return None
        try:
            return read_episodes(rule.kind, found, self.selector.axis or 0)
        except BadSource:
            raise
        except Refused as error:
            self.scan.mistakes.append(("", str(error)))
            return None

    def _weigh(self, nodes: dict[str, Node]) -> None:
        """The largest dataset sets the row count, so elements of variable length need a size."""
        if len({node.shape[:1] for node in nodes.values()}) > 1:
            for name, node in nodes.items():
                if not node.leaf.width and all(node.shape):
                    nodes[name] = node._replace(width=typical_width(node))


def _size_in_file(type_id: h5t.TypeID, leaves: Sequence[Any]) -> int:
    """The file holds 16 bytes for an element of variable length: its length, and where its values are."""
    first = leaves[0]
    return 16 if not (first.width or first.members or first.shape) else int(type_id.get_size())
