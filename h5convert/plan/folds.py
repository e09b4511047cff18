"""`--fold`: makes one sample of every so many rows of a field."""

from collections.abc import Sequence

import numpy as np

from h5convert.common.words import count, format_shape, nearest, shell_command
from h5convert.errors import Refused
from h5convert.model.catalog import Node, Root
from h5convert.model.selector import Selector
from h5convert.model.structures import Runs
from h5convert.model.syntax import escape
from h5convert.plan.roles import Axes


def with_folds(roots: Sequence[Root], selector: Selector) -> tuple[list[Root], list[str]]:
    """Return the roots with each folded field as a vector of its runs of rows, and warnings about rows left over."""
    axes = Axes(selector)
    if axes.stacked or not axes.has_rows:
        raise Refused("--fold makes samples of rows. It does not go with --segments axis, or --sample segment alone.")
    folded, warnings = [], []
    for root in roots:
        nodes = dict(root.nodes)
        for name, rows in selector.folds.items():
            if name not in nodes:
                raise Refused(
                    f"{root.place}: --fold names {name!r}, and there is no such field. {nearest(name, nodes)}"
                )
            runs = _runs(nodes[name], name, rows, axes)
            if left := runs.cropped.shape[runs.axis] % rows:
                cause = f"{nodes[name].place}: --fold {name}={rows} leaves {count(left, 'row')} over"
                if not selector.skip_incomplete:
                    raise Refused(f"{cause}. {_remedy(roots, selector, nodes[name], name, runs, left)}")
                warnings.append(f"{cause}, which --skip-incomplete leaves out")
            nodes[name] = runs.as_node(rows)
        folded.append(root._replace(nodes=nodes))
    return folded, warnings


def _runs(node: Node, name: str, rows: int, axes: Axes) -> Runs:
    cropped = axes.cropped(node)
    axis = axes.row_axis(cropped)
    if axis is None or cropped.is_whole or node.entry_shape or node.leaf.element == "sparse":
        what = f"has the shape {format_shape(cropped.shape)}" if axis is None else "is sparse, ragged, or one value"
        raise Refused(f"{node.place}: --fold needs the rows of an array, and {name!r} {what}. Leave --fold out.")
    starts = np.arange(cropped.shape[axis] // rows) * rows
    runs = Runs(node, cropped, axis, np.stack([starts, starts + rows], axis=1), is_fold=True)
    if runs.moves_its_axis and node.leaf.element != "number":
        raise Refused(f"{node.place}: text and files can be folded only along their first axis. Leave --fold out.")
    return runs


def _remedy(roots: Sequence[Root], selector: Selector, node: Node, name: str, runs: Runs, left: int) -> str:
    """Return the options that drop the rows which are left over."""
    cropped, axis = runs.cropped, runs.axis
    skipping = "--skip-incomplete drops such rows at the end of each segment."
    if left == cropped.shape[axis]:
        return "That is all that it has. Fold fewer rows."
    if any(root.nodes.get(name, node).shape != node.shape for root in roots):  # a crop would cut the longer ones short
        return skipping
    kept = cropped.part(axis, 0, cropped.shape[axis] - left)
    items = []
    for number, (indices, size) in enumerate(zip(kept.box, node.shape, strict=True)):
        step = f":{indices.step}" if indices.step != 1 else ""
        bounds = f"{indices.start or ''}:{'' if indices.stop in (size, -1) else indices.stop}{step}"
        items.append(bounds if number in cropped.axes else str(indices.start))
    while items[-1] == ":":
        items.pop()
    path = escape(name) if node.full_path.endswith(f"/{name}") else f"{escape(name)}={escape(node.full_path)}"
    cast = selector.specs[node.spec].cast if node.spec >= 0 else None
    field = f"{path}[{', '.join(items)}]" + (f":{cast}" if cast else "")
    options = shell_command(["-f", field, *(["--axis", str(axis)] if axis else [])])
    return f"Crop them, as in {options}. Or else {skipping}"
