"""Samples that lie along another axis than the first, or along none."""

import re
from collections.abc import Iterable

import numpy as np

from h5convert.layouts.guesses.contents import Contents, as_field, last_name, length
from h5convert.layouts.layout import Confidence, Layout
from h5convert.model.catalog import Node
from h5convert.model.selector import Selector

_TARGET = re.compile(r"y|gt|.*(label|target|seg|truth|annotation).*")
_TIME = re.compile(r"t|t[\W_].*|.*time.*")
_MOST_CHANNELS = 16  # a longer first axis counts something else
_MOST_COLOURS = 4  # a longer second axis may count time


def labelled_volumes(contents: Contents) -> list[Layout]:
    """Beside (channels, depth, height, width), labels of (depth, height, width) show that channels are no samples."""
    main = contents.main
    varies = len({file[main.path].shape[1:] for file in contents.files if main.path in file}) > 1
    labels = labels_of_volume(main, contents.datasets.values(), varies)
    if not labels:
        return []
    if any(len(node.shape) == 1 and _TARGET.fullmatch(last_name(node)) for node in contents.as_long_as_main()):
        return []
    whole = Layout("a file per sample, with its labels", Selector(sample="segment"), Confidence.CERTAIN)
    volumes = [node for node in contents.datasets.values() if node.shape[1:] == main.shape[1:]]
    fields = (*(f"{as_field(node.path)}[:, *]" for node in volumes), *(as_field(node.path) for node in labels))
    slices = Selector(fields, contents.keep_all_but([*volumes, *labels]))
    return [whole, Layout("a slice of a volume per sample", slices)]


def labels_of_volume(volume: Node, others: Iterable[Node], varies: bool = False) -> list[Node]:
    """A mean image is shaped like one channel too. But it has another name, and the same shape in every file."""
    if len(volume.shape) < 3 or volume.shape[0] > _MOST_CHANNELS:
        return []
    fitting = [node for node in others if node.shape == volume.shape[1:]]
    return fitting if varies or any(_TARGET.fullmatch(last_name(node)) for node in fitting) else []


def labels_along_last_axis(contents: Contents) -> list[Layout]:
    """Fortran, Julia and MATLAB put samples last. Then the labels fit that axis, and nothing fits the first."""
    main = contents.main
    if len(main.shape) < 2 or main.shape[-1] <= contents.rows or len(contents.as_long_as_main()) > 1:
        return []
    fitting = [node for node in contents.datasets.values() if node.shape[-1:] == main.shape[-1:]]
    labels = [node for node in fitting if node is not main and node.leaf.element == "number"]
    has_coordinates = any(last_name(node) == "x" and node is not main for node in contents.datasets.values())
    if has_coordinates or not any(_TARGET.fullmatch(last_name(node)) for node in labels):
        return []
    selector = Selector(tuple(as_field(node.path) for node in fitting), contents.keep_all_but(fitting), axis=-1)
    return [Layout("samples along the last axis", selector, Confidence.CERTAIN)]


def labels_in_a_row(contents: Contents) -> list[Layout]:
    """Labels of the shape (1, n) belong to n rows, though their first axis does not say so."""
    lying = [node for node in contents.datasets.values() if node.shape == (1, contents.rows)]
    labels = [node for node in lying if _TARGET.fullmatch(last_name(node))]
    fields = contents.as_long_as_main()
    if contents.rows < 2 or not labels or any(_TARGET.fullmatch(last_name(node)) for node in fields):
        return []
    options = (*(as_field(node.path) for node in fields), *(f"{as_field(node.path)}[0]" for node in labels))
    selector = Selector(options, contents.keep_all_but([*fields, *labels]))
    return [Layout("rows whose labels lie along their second axis", selector, Confidence.CERTAIN)]


def trajectories(contents: Contents) -> list[Layout]:
    """An array of (trajectories, time, ...) may be read step by step as well."""
    main = contents.main
    if len(main.shape) < 3 or main.shape[1] < 2:
        return []
    steps = main.shape[1]
    others = [node for node in contents.datasets.values() if node is not main]
    has_clock = any(length(node) in (steps, steps + 1) and _TIME.fullmatch(last_name(node)) for node in others)
    has_more_steps = any(node.shape[:2] == main.shape[:2] and node.shape[2:3] != main.shape[2:3] for node in others)
    if has_clock or has_more_steps or _is_unlike_images(main):
        return [Layout("trajectories, with time along axis 1", Selector(segments="axis"))]
    return []


def _is_unlike_images(node: Node) -> bool:
    is_float = np.dtype(node.leaf.dtype).kind == "f"
    return is_float and node.shape[1] > _MOST_COLOURS and node.shape[1] != node.shape[2]


def file_per_sample(contents: Contents) -> list[Layout]:
    """A file may be one image with its label, or one bag with any number of features."""
    if len(contents.files) < 2:
        return []
    selector = Selector(sample="segment")
    if len({length(file[contents.main.path]) for file in contents.files if contents.main.path in file}) > 1:
        return [Layout("a file per sample, as a bag or a sequence of rows", selector)]
    # An image and its mask have their height and their width in common.
    is_picture = all(node.shape[:2] == contents.main.shape[:2] for node in contents.as_long_as_main())
    return [Layout("a file per sample", selector)] if is_picture else []
