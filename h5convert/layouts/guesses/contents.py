"""What the rules look at: the datasets that a scan with the default options found."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from h5convert.model import globs
from h5convert.model.catalog import Node, Scan
from h5convert.model.syntax import escape
from h5convert.plan.roles import dataset_bytes

MANY = 8  # members that are alike. More than this are not the cameras or the tables of one recording.
_FILES = 32  # that the rules compare

_ITEM = re.compile(
    r"[\W_]*(demo|ep|episode|traj|trajectory|rollout|run|trial|seq|sequence|sample|example|item|trace|event"
    r"|subject|patient|case|clip|video|frame|img|image|shot|sim|record|id|)s?[\W_]*"
)
_CHANNEL = re.compile(r".*(cam|camera|ch|chn|chan|channel|band|sensor|view|col|column|feat|feature|var|label)s?[\W_]*")

Datasets = Mapping[str, Node]
"""By path. A compound appears once."""


class Contents(NamedTuple):
    datasets: Datasets  # of the first file, by absolute path
    files: Sequence[Datasets]  # of the first few files
    attrs: Mapping[str, str]  # of the first file's objects, as JSON
    main: Node  # the largest dataset, whose length the default rule takes for the number of samples
    locations: Sequence[str] = ()  # of those few files

    @staticmethod
    def of(scans: Sequence[Scan]) -> "Contents | None":
        """None if there is no array to take rows from."""
        files = [{node.path: node for root in scan.roots for node in root.nodes.values()} for scan in scans[:_FILES]]
        if not files or not any(node.shape for node in files[0].values()):
            return None
        locations = [scan.file for scan in scans[:_FILES]]
        return Contents(files[0], files, scans[0].roots[0].attrs or {}, largest(files[0].values()), locations)

    @property
    def rows(self) -> int:
        return self.main.shape[0]

    def as_long_as_main(self) -> list[Node]:
        """What the default rule makes fields of."""
        return [node for node in self.datasets.values() if length(node) == self.rows]

    def keep_all_but(self, fields: Iterable[Node]) -> tuple[str, ...]:
        """`--keep` globs for the rest."""
        taken = {node.path for node in fields}
        return tuple(globs.escape(path[1:]) for path in self.datasets if path not in taken)


def largest(nodes: Iterable[Node]) -> Node:
    return max(nodes, key=lambda node: (bool(node.shape), dataset_bytes(node)))


def length(node: Node) -> int | None:
    return node.shape[0] if node.shape else None


def kind(node: Node) -> tuple[str, str, int]:
    """What datasets of one family have in common, whatever their sizes."""
    return node.leaf.element, np.dtype(node.leaf.dtype).kind, len(node.shape)


def as_field(path: str) -> str:
    """A path from the top of the file, or from a root, as it is written in `-f`."""
    return escape(path.removeprefix("/"))


def last_name(node: Node) -> str:
    return node.path.rpartition("/")[2].lower()


def names_an_item(word: str) -> bool:
    """Whether this word, before a number, says that each is an episode or a sample. No word at all does."""
    return bool(_ITEM.fullmatch(word.lower()))


def names_a_channel(word: str) -> bool:
    return bool(_CHANNEL.fullmatch(word.lower()))
