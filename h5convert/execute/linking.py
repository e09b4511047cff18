"""Plans `--link`: decides which fields stay in the sources, and builds the tables that say where their bytes lie."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from h5convert import storage
from h5convert.common.words import format_shape
from h5convert.format.links import Link, LinkedSource, Links, Storing, chunks_table, pieces_table
from h5convert.format.manifest import Column
from h5convert.format.origins import place_of
from h5convert.hdf5.file.chunk_index import grid_of
from h5convert.hdf5.read.direct import is_direct
from h5convert.model.boxes import Box, Piece, RowBox, as_rows, as_slice, cells
from h5convert.model.catalog import Node, Placement, number_leaf
from h5convert.model.options import Options
from h5convert.model.structures import ChunkAddresses, ImageFiles, episodes_of
from h5convert.model.syntax import parse_stats
from h5convert.plan.column_specs import column_spec
from h5convert.plan.output import Plan, plan_table
from h5convert.plan.shards import ColumnPlan
from h5convert.plan.side_data import table
from h5convert.storage.base import Stamp

MOST_DECODED = 2.5  # times its own bytes, for a sample. Twice, and some room for chunks that jut out over an edge
_LARGEST_CHUNK = 1 << 30
_LONGEST_FILL = 8  # bytes: it takes the place of an address


class _Copy(Exception):
    """A field cannot be linked, and has to be copied. The message says why."""


def with_links(plan: Plan, options: Options) -> Plan:
    """Return a plan in which each field that suits it is linked.

    `with_stamps` has yet to complete its list of sources.
    """
    by_folder = {column.column.folder: column for column in plan.data}
    fields = dict(plan.manifest.fields)
    tables: dict[str, ColumnPlan] = {}
    sources: dict[str, int] = {}
    copied = {}
    linked = []
    for name, field in plan.manifest.fields.items():
        column = by_folder[field.folder]
        try:
            pieces = _linkable_pieces(column, options)
        except _Copy as reason:
            copied[name] = str(reason)
            continue
        fields[name], own_tables = _link(column, pieces, sources)
        tables |= own_tables
        linked.append(column)
        if column.column.kind.holds_files:  # its files are still read once, to check them and to note their sizes
            by_folder[field.folder] = column.stored_as(fields[name])
        else:
            del by_folder[field.folder]
    links = Links("", "", [LinkedSource(location, 0, 0, 0) for location in sources], copied)
    all_tables = plan.manifest.tables | {name: each.column for name, each in tables.items()}
    manifest = replace(plan.manifest, fields=fields, tables=all_tables, links=links)
    return Plan(manifest, list(by_folder.values()), [*plan.tables, *tables.values()], plan.stats, linked)


def with_stamps(links: Links, stamps: Mapping[str, Stamp | None], folder: str, out: str) -> Links:
    """Give the linked sources their stamps, and names relative to `folder`, which they have in common."""
    # The reader takes `..` as text, so the way from the output must have no symbolic link in it.
    real_folder, real_out = (storage.real(each) if each else each for each in (folder, out))
    sources = []
    for source in links.sources:
        name = storage.relative(source.name, folder)
        if name.startswith("../"):
            name = storage.relative(os.path.realpath(source.name), real_folder)
        sources.append(LinkedSource(name, *stamps[source.name] or Stamp(0, 0, 0)))
    return Links(storage.relative(real_folder, real_out), place_of(folder), sources, links.copied)


def _linkable_pieces(column: ColumnPlan, options: Options) -> list[Piece]:
    """Return the pieces of a column as boxes of plain numbers, or raise _Copy."""
    if options.prepares:
        raise _Copy("it passes through --transform" if options.transform else "--shuffle stores its rows anew")
    if column.name in options.tiles or column.name in options.codecs:
        raise _Copy(f"{'--chunk-shape' if column.name in options.tiles else '--codec'} stores it anew")
    if column.column.per not in ("sample", "lookup"):
        raise _Copy("it has one value for a whole segment")
    if column.column.kind.holds_files and column.encoding.shape:
        raise _Copy("a sample is several image files")
    if column.column.kind.holds_files and column.name in (parse_stats(text)[0] for text in options.stats):
        raise _Copy("--stats decodes its files")
    pieces = [each for piece in column.pieces for each in plain_pieces(piece)]
    decoded = 0.0
    for piece in pieces:
        _check_piece(piece, column.encoding.dtype)
        decoded += piece.view.rows * _values_decoded(piece)
    factor = decoded / sum(piece.view.rows * math.prod(piece.view.shape) for piece in pieces)
    if factor > MOST_DECODED:
        chunks = next(piece.node.placement.chunks for piece in pieces if piece.node.placement.chunks)
        raise _Copy(f"a sample would decode {factor:,.0f} times its size, in chunks of {format_shape(chunks)}")
    return pieces


def plain_pieces(piece: Piece) -> Iterator[Piece]:
    """Yield a piece as plain boxes: whole episodes one by one, and image files as their padded rows."""
    node, view, _ = piece
    if runs := episodes_of(node):
        if runs.moves_its_axis:
            raise _Copy("--fold moves its axis to the front")
        for start, stop in runs.bounds[as_slice(view.box[0])].tolist():
            yield Piece(runs.values, runs.entry(start, stop))
    elif isinstance(node.structure, ImageFiles) and node.structure.in_rows:
        stored = node.structure.stored
        yield Piece(stored, RowBox((*view.box, range(stored.shape[-1])), view.axis, stored.shape[-1:], view.fold))
    else:
        yield piece


def _check_piece(piece: Piece, dtype: str) -> None:
    node, view, _ = piece
    leaf, placement = node.leaf, node.placement
    if leaf.element != "number":
        raise _Copy("it is a sparse matrix" if leaf.element == "sparse" else "its values are text, or of any length")
    if node.structure or leaf.widen:
        raise _Copy("its values are computed from those in the file")
    if leaf.members:
        raise _Copy("it is a member of a compound")
    if not np.can_cast(leaf.dtype, dtype):
        raise _Copy("its cast has to be checked")
    if placement.kind not in ("contiguous", "chunked"):
        raise _Copy(
            "it is an attribute or a name" if placement.kind == "memory" else f"its storage is {placement.kind}"
        )
    if not math.prod(view.shape):
        raise _Copy("some of its samples are empty")
    if any(indices.step != 1 and len(indices) > 1 for axis, indices in enumerate(view.box) if axis != view.axis):
        raise _Copy("its crop skips values within a sample")
    if not is_direct(node, first_row(view)[: node.rank]):
        if placement.direct and leaf.record is not None:
            raise _Copy("a sample lies scattered across the dataset")
        names = " and ".join(each.short_name for each in placement.filters)
        raise _Copy(f"only HDF5 can undo {names}" if names and not placement.direct else "only HDF5 can read its bytes")
    if placement.chunks:
        has_no_fill = placement.has_gaps and (placement.itemsize > _LONGEST_FILL or leaf.shape)
        is_huge = math.prod(placement.chunks) * placement.itemsize > _LARGEST_CHUNK
        if not placement.listable or placement.raw_edges or has_no_fill or is_huge:
            raise _Copy("only HDF5 can find and fill its chunks")


def first_row(view: RowBox) -> Box:
    box = view.box if view.axis is None else view.cut(0, 1).box
    fold_axis = _fold_axis(view)
    return tuple(indices[:1] if axis == fold_axis else indices for axis, indices in enumerate(box))


def _fold_axis(view: RowBox) -> int | None:
    """Return the second axis that counts rows, where one index of the sample axis gives several.

    Otherwise return None.
    """
    later_axes = range((view.axis or 0) + 1, len(view.box))
    return next(axis for axis in later_axes if len(view.box[axis]) > 1) if view.fold > 1 else None


def _chunk_shape(node: Node) -> tuple[int, ...]:
    return (*node.placement.chunks, *node.leaf.shape) if node.placement.chunks else (0,) * len(node.shape)


def _values_decoded(piece: Piece) -> int:
    """Return how many values have to be decoded to read one row of a piece."""
    node, view, _ = piece
    row, chunk = first_row(view), _chunk_shape(node)
    # Without filters, a row that is one run of its chunk is read by itself.
    is_one_run = view.axis == 0 and view.fold == 1 and row[1:] == tuple(map(range, chunk[1:]))
    if not node.placement.chunks or (is_one_run and not node.placement.filters):
        return cells(row)
    return math.prod(
        (each[-1] // length - each[0] // length + 1) * length for each, length in zip(row, chunk, strict=True)
    )


def _link(column: ColumnPlan, pieces: list[Piece], sources: dict[str, int]) -> tuple[Column, dict[str, ColumnPlan]]:
    """Return a column as a linked one, and its tables by name.

    `sources` numbers the files, and new ones are added to it.
    """
    rank = max(1, *(len(piece.node.shape) for piece in pieces))
    storings: dict[Storing, int] = {}
    first_chunks: dict[tuple[str, str], int] = {}  # by dataset
    chunk_pieces = []
    chunks = 0
    rows = []
    for node, view, _ in pieces:
        if node.placement.chunks and (node.file, node.path) not in first_chunks:
            first_chunks[node.file, node.path] = chunks
            chunk_pieces.append(_chunk_table(node))
            chunks += chunk_pieces[-1].view.rows
        address = first_chunks[node.file, node.path] if node.placement.chunks else node.address
        dtype = "|u1" if node.leaf.dtype == "|b1" else node.leaf.stored.str  # a file may hold any byte for true
        storing = storings.setdefault(Storing(dtype, node.placement.filters), len(storings))
        source = sources.setdefault(node.placement.home or node.file, len(sources))
        added = rank - len(node.shape)
        axis, step = (0, 1) if view.axis is None else (added + view.axis, view.box[view.axis].step)
        row, fold_axis = first_row(view), _fold_axis(view)
        rows.append(
            [
                *(view.rows, source, storing, address, axis, step, view.fold, added + fold_axis if fold_axis else 0),
                *(*(1,) * added, *node.shape),
                *(*(int(bool(node.placement.chunks)),) * added, *_chunk_shape(node)),
                *(*(0,) * added, *(indices[0] for indices in row)),
                *(*(1,) * added, *map(len, row)),
                *view.shape,
            ]
        )

    folder = column.column.folder
    specs = {pieces_table(folder): table("pieces", np.array(rows, np.int64))}
    if chunk_pieces:
        specs[chunks_table(folder)] = column_spec("chunks", "row", chunk_pieces)
    encoding = replace(column.encoding, format="npy", codec=None, chunk_bytes=0, shard_rows=None, linked=True)
    linked = replace(column.column, encoding=encoding, link=Link(list(storings), column.nbytes))
    return linked, {name: plan_table(spec, name) for name, spec in specs.items()}


def _chunk_table(node: Node) -> Piece:
    shape = (math.prod(grid_of(node.shape, node.placement.chunks)), 2)
    leaf = number_leaf(np.dtype(np.int64))
    return as_rows(Node(node.file, node.path, shape, leaf, Placement("contiguous"), structure=ChunkAddresses(node)))
