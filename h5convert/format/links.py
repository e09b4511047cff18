"""Linked columns, whose values stay in the HDF5 sources. Two tables say where. docs/format.md specifies them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from h5convert.common.memory import Indices
from h5convert.format.filters import Filter

LINKS = "links/"  # how the names of those tables begin
_SCALARS = 8  # the members of `LinkedPieces` that have one number for each piece


class Storing(NamedTuple):
    """The stored dtype and the filters of a linked dataset. Many datasets share one."""

    dtype: str
    filters: tuple[Filter, ...]


@dataclass(frozen=True)
class Link:
    """The manifest's entry for a linked column."""

    storings: list[Storing]
    nbytes: int  # of all its rows, uncompressed


class LinkedSource(NamedTuple):
    """The name and the stamp of an HDF5 file, as it was when it was linked."""

    name: str  # from the sources' folder; or a URL
    size: int
    modified: int
    version: int | str


@dataclass(frozen=True)
class Links:
    """The manifest's entry for an output that was made with `--link`."""

    folder: str  # that the sources have in common: from the output, unless only one of the two is local
    place: str  # a hash of where that was
    sources: list[LinkedSource]
    copied: dict[str, str]  # for each field that is not linked, why


class LinkedPieces(NamedTuple):
    """The table of a linked column's pieces, by column. A piece is consecutive rows from one dataset.

    Row r of a piece is the box at `starts`, moved by `r // fold * step` along `axis`, and by `r % fold` along
    `fold_axis`. All datasets are given one rank, by leading axes of length 1.
    """

    rows: Indices
    source: Indices
    storing: Indices
    address: Indices  # of its first byte; or, if it is chunked, its first row in the table of chunks
    axis: Indices
    step: Indices
    fold: Indices
    fold_axis: Indices
    # These have a number for each axis.
    shapes: Indices  # of the dataset
    chunks: Indices  # zeros if it is contiguous
    starts: Indices
    lengths: Indices
    row_shapes: Indices  # the lengths again, as a row has them: with other axes of length 1, and on `row_rank` axes

    @staticmethod
    def of_table(table: Indices, row_rank: int) -> "LinkedPieces":
        end = table.shape[1] - row_rank
        by_axis = np.split(table[:, _SCALARS:end], 4, axis=1)
        return LinkedPieces._make([*table[:, :_SCALARS].T.copy(), *by_axis, table[:, end:]])


def pieces_table(folder: str) -> str:
    """Return the name of the table of pieces, for the linked column in this folder."""
    return f"{LINKS}{folder}/pieces"


def chunks_table(folder: str) -> str:
    """Return the name of the table of chunks, for the linked column in this folder."""
    return f"{LINKS}{folder}/chunks"
