"""The compiled kernel of the reader. One call decodes a batch's chunks, checks them, and copies them into place.

numba compiles it on first use, and caches the result. Its calls release the GIL. Importing this package takes half a
second and some memory, so the reader does that only for the columns that need it, and dense npy never does.

The code works on addresses, which nothing checks for it. Every number that comes from a file is compared with its
bounds before it is used, and a function returns a negative number where Python would raise.
"""

from h5convert.format.kernel.copy import copy_pieces, copy_runs, find_kept
from h5convert.format.kernel.cut import cut_boxes, cut_runs
from h5convert.format.kernel.sparse import check_rows, scatter_rows

__all__ = ["check_rows", "copy_pieces", "copy_runs", "cut_boxes", "cut_runs", "find_kept", "scatter_rows"]
