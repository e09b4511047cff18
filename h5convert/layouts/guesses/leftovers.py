"""Checks the default rule by what it leaves out of the samples."""

from h5convert.common.words import some
from h5convert.layouts.guesses.contents import Contents, as_field, kind, length
from h5convert.layouts.layout import Confidence, Layout
from h5convert.layouts.patterns import globs_beside, globs_for_paths
from h5convert.model.catalog import Node
from h5convert.model.selector import Selector
from h5convert.plan.roles import dataset_bytes

_SIBLING_SHARE = 0.25  # of the main dataset's size. A smaller one of its kind is a lookup table, such as centroids.
_TRIFLE = 1024  # bytes. Settings and names outweigh the data of a toy file, and that shows nothing.


def tables_of_one_kind(contents: Contents) -> list[Layout]:
    """Datasets that differ in their length alone, such as `signal` and `background`, hold rows of one kind."""
    siblings = _siblings(contents)
    equally_long = contents.as_long_as_main()
    if not siblings or any(_row_type(node) != _row_type(contents.main) for node in equally_long):
        return []
    paths = [path for path, node in contents.datasets.items() if node in equally_long or node in siblings]
    roots = globs_for_paths(paths, contents.datasets)
    selector = Selector((".", "label=@@root"), globs_beside(paths, contents.datasets), root=roots)
    what = f"a dataset per class of rows ({some([path[1:] for path in paths], 3)})"
    return [Layout(what, selector, Confidence.CERTAIN), _rows_alone(contents, contents.rows)]


def _siblings(contents: Contents) -> list[Node]:
    """Datasets whose rows are like those of the main one, and would be in no sample."""
    main = contents.main
    if len(main.shape) < 2 and not main.leaf.members:  # any two vectors of numbers are alike
        return []
    return [
        node
        for node in contents.datasets.values()
        if length(node) != contents.rows and dataset_bytes(node) >= max(_TRIFLE, _SIBLING_SHARE * dataset_bytes(main))
        if _row_type(node) == _row_type(main)
    ]


def _row_type(node: Node) -> object:
    return kind(node), node.shape[1:], node.leaf.members


def objection(contents: Contents) -> str:
    """Why flat rows cannot be trusted, though no rule knows better. Empty if they can."""
    if siblings := _siblings(contents):
        return f"flat rows would leave out {some([node.path[1:] for node in siblings], 3)}, with rows of the same kind"
    left_out = [node for node in contents.datasets.values() if node.shape and length(node) != contents.rows]
    lost = sum(map(dataset_bytes, left_out))
    taken = sum(map(dataset_bytes, contents.as_long_as_main()))
    if lost <= max(taken, _TRIFLE):
        return ""
    names = [node.path[1:] for node in sorted(left_out, key=dataset_bytes, reverse=True)]
    return f"flat rows would leave {lost / (lost + taken):.0%} of the data out of the samples ({some(names, 3)})"


def choices(contents: Contents) -> list[Layout]:
    """What remains after an objection: each file whole, or the datasets of one length."""
    sizes: dict[int, int] = {}
    for node in contents.datasets.values():
        if node.shape and node.shape[0] != contents.rows:
            sizes[node.shape[0]] = sizes.get(node.shape[0], 0) + dataset_bytes(node)
    rows = [_rows_alone(contents, each) for each in (contents.rows, max(sizes, key=lambda each: sizes[each]))]
    whole = Layout("a file per sample", Selector(sample="segment"))
    return [whole, *rows] if len(contents.files) > 1 else [*rows, whole]


def _rows_alone(contents: Contents, rows: int) -> Layout:
    fields = [node for node in contents.datasets.values() if length(node) == rows]
    what = f"the rows of {some([node.path[1:] for node in fields], 3)}"
    if rows == contents.rows:
        return Layout(f"{what}, with the rest as side arrays", Selector(root=("/",)))
    return Layout(f"{what} alone", Selector(tuple(as_field(node.path) for node in fields)))
