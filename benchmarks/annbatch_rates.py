"""Times annbatch, under the Python that it needs: `annbatch_rates.py CELLS.h5ad STORE`.

It prints the sum of the stored values. Then it answers each line `dense|sparse BLOCK BLOCKS` with cells a second.
"""

import sys
import time
import warnings
from pathlib import Path


def main(source: str, store: str) -> None:
    import annbatch
    import anndata
    import zarr

    warnings.simplefilter("ignore")
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    if not Path(store).exists():
        annbatch.write_sharded(zarr.open_group(store, mode="w"), anndata.AnnData(anndata.read_h5ad(source).X))
    matrix = anndata.io.sparse_dataset(zarr.open_group(store)["X"])
    print(matrix.to_memory().sum(dtype="f8"), flush=True)
    for line in sys.stdin:
        form, block, blocks = line.split()
        loader = annbatch.Loader(batch_size=256, chunk_size=int(block), preload_nchunks=int(blocks), shuffle=True)
        loader.add_dataset(matrix)
        next(iter(loader))
        started = time.perf_counter()
        for batch in loader:
            if form == "dense":
                batch["X"].toarray()
        print(matrix.shape[0] / (time.perf_counter() - started), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
