"""The files that docs/format.md reads."""

import anndata
import numpy as np
import scipy.sparse


def make(folder):
    counts = scipy.sparse.random(30, 200, density=0.1, format="csr", dtype="f4", rng=np.random.default_rng(0))
    anndata.AnnData(counts).write_h5ad(folder / "cells.h5ad")
