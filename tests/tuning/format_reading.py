"""Reading and writing shards."""

TINY = {
    "h5convert.common.memory.RECYCLED_BYTES": 1,
    "h5convert.format.read.boxes.LONGEST_ITEM_BYTES": 8,
    "h5convert.format.read.locator.ODD_LENGTH_FACTOR": 1,
    "h5convert.format.read.locator.VERIFIED_BYTES": 0,
    "h5convert.format.read.maps.CHECK_PAUSE_SECONDS": 0,
    "h5convert.format.read.chunks.ADVICE_BYTES": 64,
    "h5convert.format.read.chunks.FREE_GAP_BYTES": 8,
    "h5convert.common.runs.FEW_RUNS": 2,
    "h5convert.common.runs.LONG_RUN_BYTES": 40,
    "h5convert.common.runs.UNLOCKED_RUN_BYTES": 30,
    "h5convert.format.sparse.DENSE_BLOCK_BYTES": 100,
    "h5convert.format.read.chunk_reader.CHECKSUM_BLOCK_BYTES": 100,
    "h5convert.format.read.chunk_reader.SHORT_RUN_BYTES": 10,
    "h5convert.format.read.chunk_reader.WATCH_EVERY": 2,
    "h5convert.format.zarr.ENCODE_BATCH_BYTES": 1,
    "h5convert.format.zarr.ENCODE_BATCH_CHUNKS": 2,
    "h5convert.format.zarr.INDEX_BLOCK_SLOTS": 3,
    "h5convert.reader.datasets.patches.PREFETCHED_SAMPLE_BYTES": 1000,
    "h5convert.storage.maps.MOST_MAPS": 12,
}
