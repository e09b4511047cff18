"""annbatch's dense batches a second, fully shuffled and in runs of 32. Run by sparse.py, in annbatch's own Python."""

import sys
import time
from pathlib import Path

import anndata
import zarr
from annbatch import DatasetCollection, Loader

BATCH = 256
PRELOADED_CELLS = 8192  # as in its README
SECONDS = 3


def rate(store: Path, run: int) -> float:
    loader = Loader(
        batch_size=BATCH,
        chunk_size=run,
        preload_nchunks=PRELOADED_CELLS // run,
        shuffle=True,
        to=None,
        preload_to_gpu=False,
    )
    loader.use_collection(
        DatasetCollection(store), load_adata=lambda group: anndata.AnnData(anndata.io.sparse_dataset(group["X"]))
    )
    started, cells = time.perf_counter(), 0
    for batch in loader:
        cells += len(batch["X"].toarray())
        if cells % PRELOADED_CELLS == 0 and time.perf_counter() - started > SECONDS:
            break
    return cells / (time.perf_counter() - started)


def main(source: Path, store: Path) -> None:
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    if not store.exists():
        partial = store.with_name("partial-" + store.name)
        DatasetCollection(partial, mode="w").add_adatas([source], shuffle=True)
        partial.rename(store)
    rate(store, 32)  # warms the cache
    print(rate(store, 1), rate(store, 32))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
