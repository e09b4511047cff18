"""The datasets that a scan with the default options found, as far as a reading depends on them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from h5convert.model.catalog import Node, Scan
from h5convert.plan.roles import dataset_bytes

Shape = tuple[int, ...]


class Dataset(NamedTuple):
    node: Node
    kind: str  # numpy's letter for numbers; or record, text, bytes, sequence or sparse
    shape: Shape
    nbytes: int

    @staticmethod
    def of(node: Node) -> "Dataset":
        leaf = node.leaf
        if leaf.members:
            return Dataset(node, "record", node.shape[: node.rank], dataset_bytes(node))
        return Dataset(node, leaf.dtype[1] if leaf.element == "number" else leaf.element, node.shape, node.nbytes)

    @property
    def is_numbers(self) -> bool:
        return len(self.kind) == 1

    @property
    def length(self) -> int | None:
        return self.shape[0] if self.shape else None

    @property
    def name(self) -> str:
        return self.node.path.rpartition("/")[2]


class Contents(NamedTuple):
    files: Mapping[str, Mapping[str, Dataset]]  # by location and by path. A compound appears once
    attrs: Mapping[str, Mapping[str, str]]  # likewise, as JSON
    base: str  # the folder that the files have in common
    datasets: int
    nbytes: int

    @staticmethod
    def of(scans: Sequence[Scan], base: str) -> "Contents":
        files = {scan.file: {node.path: Dataset.of(node) for node in scan.roots[0].nodes.values()} for scan in scans}
        sizes = [dataset.nbytes for datasets in files.values() for dataset in datasets.values()]
        return Contents(files, {scan.file: scan.roots[0].attrs or {} for scan in scans}, base, len(sizes), sum(sizes))

    @property
    def first(self) -> Mapping[str, Dataset]:
        return next(iter(self.files.values()))

    @property
    def largest(self) -> Dataset:
        """Of the first file. The default rule takes its length for the number of samples."""
        return max(self.first.values(), key=lambda dataset: (bool(dataset.shape), dataset.nbytes))
