"""Turns the objects of one open file into named nodes, and applies the conventions that the file declares."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from h5py import h5d, h5g

from h5convert.common import globs
from h5convert.common.words import natural, nearest
from h5convert.errors import BadSource, Refused
from h5convert.hdf5.conventions import anndata, matlab, netcdf, nwb, pandas, sparse, text, times
from h5convert.hdf5.conventions.netcdf import NetCDF
from h5convert.hdf5.file import attributes, encodings, types
from h5convert.hdf5.file.datasets import Datasets, Opened, opened
from h5convert.hdf5.file.links import Absent, Dangling, Object
from h5convert.hdf5.file.opening import HDF5_ERRORS
from h5convert.hdf5.file.tree import join
from h5convert.model.catalog import Attrs, Leaf, Mistake, Node
from h5convert.model.clocks import Undecodable
from h5convert.model.selector import Selector
from h5convert.model.structures import Runs, SparseMatrix, categories_of


class NodeOptions(NamedTuple):
    """How one part of a selection treats the objects that it finds."""

    attrs: dict[str, str]  # where the attributes go, as JSON by path
    joins_sparse: bool = False  # or else their datasets stay apart
    joins_ragged: bool = False
    decodes: bool = True  # false for what marks episodes, whose numbers are taken as they are
    cast: str | None = None
    spec: int = -1


class _Attributes(NamedTuple):
    path: str
    attrs: Attrs
    document: str


class NodeFinder:
    """Makes the nodes of one file."""

    def __init__(self, datasets: Datasets, selector: Selector) -> None:
        self.tree = datasets.tree
        self.datasets = datasets
        self._selector = selector
        self._netcdf = NetCDF(datasets)
        self._last = _Attributes("", {}, "")  # a root is asked for its attributes twice
        self._indexes: dict[str, dict[str, str]] = {}  # of ragged columns, by group

    def attrs(self, obj: Object, path: str, into: dict[str, str]) -> Attrs:
        """Return an object's attributes, and also store them as JSON under its path in `into`."""
        if path != self._last.path:
            attrs = attributes.read_all(obj, lambda name, cause: self.tree.skip(f"{path}@{name}", cause))
            if "encoding-version" in attrs and (problem := encodings.unknown_encoding(attrs)):
                self.datasets.refuse(path, problem)
            wanted = self._without_excluded(attrs) if self._selector.attribute_globs else attrs
            self._last = _Attributes(path, attrs, attributes.dumps(wanted) if wanted else "")
        if self._last.document:
            into[path] = self._last.document
        return self._last.attrs

    def _without_excluded(self, attrs: Attrs) -> Attrs:
        """Apply `--exclude @NAME`, and note which globs of attributes have a match."""
        naming = {name: self._selector.naming_attribute(name) for name in attrs}
        self.tree.scan.matched.update(pair for pairs in naming.values() for pair in pairs)
        return {name: attrs[name] for name, pairs in naming.items() if all(option == "--keep" for option, _ in pairs)}

    def named(self, obj: Object, path: str, members: Sequence[str], name: str, reading: NodeOptions) -> dict[str, Node]:
        """Return the nodes of an object that `-f` names.

        Raises Absent, and raises Dangling if it cannot be converted.
        """
        attrs = self.attrs(obj, path, reading.attrs)
        if isinstance(obj, h5d.DatasetID):
            nodes = self._of_dataset(opened(obj, path), attrs, name or "data", reading, members)
            if reading.joins_ragged and (nwb.hdmf_type(attrs) or self.datasets.has(path + nwb.INDEX_SUFFIX)):
                return {key: self._with_index(node) for key, node in nodes.items()}
            return nodes
        if isinstance(obj, h5g.GroupID) and reading.joins_sparse:
            if matrix := sparse.find(self.datasets, obj, path, attrs):
                return {name or "data": matrix._replace(spec=reading.spec)}
            codes = self.datasets.get(join(path, "codes")) if anndata.is_categorical_group(attrs) else None
            if isinstance(codes, h5d.DatasetID):
                return self.named(codes, join(path, "codes"), (), name, reading)
        nodes = self.below(obj, path, name, reading)
        if not nodes and not self.tree.scan.bad:
            raise Dangling("it holds no dataset")
        if reading.joins_sparse:  # then samples are rows, and the names of a categorical are none
            names = {categories.path for categories in filter(None, map(categories_of, nodes.values()))}
            nodes = {key: node for key, node in nodes.items() if node.path not in names}
        return nodes

    def below(self, obj: Object, path: str, name: str, reading: NodeOptions) -> dict[str, Node]:
        """Return the nodes of everything at or below an object.

        Each is named `name`, followed by its path from there.
        """
        nodes: dict[str, Node] = {}
        tables = set()  # the groups that hold the index of a ragged column
        for found, child in self.tree.walk(obj, path, self._is_pruned):
            attrs = self.attrs(child, found, reading.attrs)
            if attrs and nwb.hdmf_type(attrs) == "VectorIndex":
                tables.add(posixpath.dirname(found))
            full_name = f"{name}/{found[len(path) :].lstrip('/')}".strip("/") or "data"
            if isinstance(child, h5d.DatasetID):
                nodes |= self._of_dataset(opened(child, found), attrs, full_name, reading)
            elif not isinstance(child, h5g.GroupID):
                self.tree.skip(found, "a named type holds no data")
            elif reading.joins_sparse and found != path:
                matrix = sparse.find(self.datasets, child, found, attrs)
                if matrix:
                    nodes[full_name] = matrix._replace(spec=reading.spec)
        if reading.joins_ragged and tables:
            nodes |= {
                key: self._with_index(node) for key, node in nodes.items() if posixpath.dirname(node.path) in tables
            }
        return _without_parts(anndata.name_nullable_columns(nodes))

    def _with_index(self, node: Node) -> Node:
        """Return the ragged column whose values this node holds or, if there is none, the node itself."""
        group = posixpath.dirname(node.path)
        if group not in self._indexes:
            self._indexes[group] = nwb.indexes_in(self.datasets, group)
        return nwb.find_ragged(self.datasets, node, self._indexes[group]) or node

    def _is_pruned(self, path: str) -> bool:
        return self.datasets.excluded(path) or path in matlab.INTERNAL

    def _of_dataset(
        self, dataset: Opened, attrs: Attrs, name: str, reading: NodeOptions, members: Sequence[str] | None = None
    ) -> dict[str, Node]:
        """Return the nodes of one dataset.

        Giving `members`, even none, says that the user named it, so it must not be skipped.
        """
        member = "/".join(members) if members else ""
        leaves = _leaves_below(dataset, member)
        is_asked_for = members is not None and len(leaves) == 1
        if leaves[0].skip and matlab.is_cell_array(self.datasets, dataset, attrs):
            nodes = self._cell_array(dataset, is_asked_for)
        else:
            usable = [leaf for leaf in leaves if self._is_usable(dataset, attrs, leaf, is_asked_for)]
            nodes = [
                self._with_convention(dataset.id, attrs, node, reading) for node in self.datasets.nodes(dataset, usable)
            ]
        if reading.spec >= 0:
            nodes = [node._replace(spec=reading.spec) for node in nodes]
        named_part = f"{dataset.path}/{member}" if member else dataset.path
        return {name + node.full_path[len(named_part) :]: node for node in nodes}

    def _is_usable(self, dataset: Opened, attrs: Attrs, leaf: Leaf, is_asked_for: bool) -> bool:
        path = "/".join((dataset.path, *leaf.members))
        if leaf.members and self.datasets.excluded(path):
            return False
        reason = leaf.skip or matlab.why_skipped(attrs)
        if not reason and dataset.shape is None:
            if attrs.get("encoding-type") == "null" and not is_asked_for:  # how AnnData writes None
                return False
            reason = "a null dataspace holds no data"
        if reason:
            self._skip(path, reason, is_asked_for)
        return not reason

    def _cell_array(self, dataset: Opened, is_asked_for: bool) -> list[Node]:
        try:
            node = matlab.find_cells(self.datasets, dataset)
        except matlab.MixedCells as error:
            reason = f"this cell array is neither all text nor all numbers of one class: {error}"
            self._skip(dataset.path, reason, is_asked_for)
            return []
        return [node] if node else []

    def _skip(self, path: str, reason: str, is_asked_for: bool) -> None:
        if is_asked_for:
            raise Dangling(reason)
        self.tree.skip(path, reason)

    def _with_convention(self, dataset: h5d.DatasetID, attrs: Attrs, node: Node, reading: NodeOptions) -> Node:
        """Apply the convention that a plain node belongs to, if there is one."""
        datasets = self.datasets
        if attrs:
            node = node._replace(period=times.period_of(datasets, attrs, node))
        found = anndata.find_categorical(datasets, dataset, attrs, node) or matlab.find_class(datasets, attrs, node)
        if not found and "CLASS" in attrs and reading.cast != "bytes":  # as PyTables marks what it writes
            found = pandas.text(datasets, node, attrs if self._selector.decodes_declared else None)
        if found or not reading.decodes or self._selector.decode is False:
            return found or node
        try:
            return self._decoded(dataset, attrs, node, bool(reading.cast))
        except BadSource:
            raise
        except (Undecodable, Refused) as error:
            remedy = "Or leave it out with --exclude, or store the raw values with --no-decode."
            self.tree.scan.mistakes.append(Mistake(node.file, f"{node.path} cannot be decoded: {error}. {remedy}"))
            return node

    def _decoded(self, dataset: h5d.DatasetID, attrs: Attrs, node: Node, is_cast: bool) -> Node:
        """Return a node whose values are those that the file's own library gives. Raises Undecodable."""
        datasets, selector = self.datasets, self._selector
        if selector.decodes_declared:
            declared = anndata.find_nullable(datasets, node)
            if attrs and not declared:
                declared = nwb.find_scaled(datasets, dataset, attrs, node) or pandas.times(datasets, attrs, node)
            if declared:
                return declared
        is_netcdf = self._netcdf.declares(dataset)
        if selector.decode or is_netcdf:
            node = (
                text.join_letters(dataset, attrs, node)
                or netcdf.find_packed(datasets, dataset, attrs, node, is_cast)
                or node
            )
        return self._netcdf.with_all_records(dataset, node) if is_netcdf and selector.decodes_declared else node


def _leaves_below(dataset: Opened, member: str) -> Sequence[Leaf]:
    """Return the leaves at or below a member of a compound, or all leaves if `member` is empty. Raises Absent."""
    leaves = types.leaves(dataset.type_id)
    if not member:
        return leaves
    wanted = [leaf for leaf in leaves if f"{'/'.join(leaf.members)}/".startswith(f"{member}/")]
    if not wanted:
        raise Absent(nearest(member, ("/".join(leaf.members) for leaf in leaves if leaf.members)))
    return wanted


def _without_parts(nodes: dict[str, Node]) -> dict[str, Node]:
    """Leave out the datasets that went into a sparse or ragged node."""
    joined = [node.structure for node in nodes.values() if isinstance(node.structure, (SparseMatrix, Runs))]
    if not joined:
        return nodes
    used = {part.path for structure in joined for part in structure.parts}
    return {name: node for name, node in nodes.items() if node.structure in joined or node.path not in used}


def match_roots(finder: NodeFinder, selector: Selector, excluded: Callable[[str], bool]) -> list[str]:
    """Return the paths that `--root` matches in a file, in order, and note what lies around them."""
    tree = finder.tree
    patterns = selector.root or ("/",)
    found: dict[str, None] = {}
    try:
        for glob in patterns:
            for path in tree.glob(tree.get("/"), "/", globs.levels(glob)):
                tree.scan.matched.add(("--root", glob))
                if not excluded(path) and not is_internal(path, glob):
                    found[path] = None
        if not found:
            hint = tree.hint(patterns[0], "/")
            tree.scan.mistakes.append(Mistake(tree.file, f"--root {patterns[0]!r} matches nothing. {hint}"))
        elif "/" not in found:
            _look_around(finder, selector, found, excluded)
    except HDF5_ERRORS as error:
        raise tree.damaged("/", error) from None
    return list(found)


def is_internal(path: str, glob: str) -> bool:
    """Return whether a glob has matched one of MATLAB's internal groups without naming it."""
    return path.startswith(matlab.INTERNAL) and "#" not in glob


def _look_around(
    finder: NodeFinder, selector: Selector, roots: Mapping[str, None], excluded: Callable[[str], bool]
) -> None:
    """Keep the attributes of the groups above the roots, and note what else they hold."""
    tree = finder.tree
    one_for_each_parent = {path.rpartition("/")[0]: path for path in roots}
    above = {"/"}.union(*map(globs.groups_above, one_for_each_parent.values()))
    kept = [globs.levels(glob) for glob in selector.keep if glob.startswith("/")]
    for path in sorted(above, key=natural):
        group = tree.get(path)
        finder.attrs(group, path, tree.scan.attrs)
        if selector.fields:
            continue
        for name in tree.names(group, path):
            other = join(path, name)
            if other in roots or other in above or other in matlab.INTERNAL or excluded(other):
                continue
            levels = globs.levels(other)
            if not any(globs.matches([*glob[: len(levels)], "**"], levels) for glob in kept):
                tree.scan.outside.append(other)
