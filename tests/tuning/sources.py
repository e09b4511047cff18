"""Finding and reading sources, on a disk and in a bucket."""

TINY = {
    "h5convert.hdf5.file.chunk_index.LISTED_AT_ONCE": 3,
    "h5convert.hdf5.file.chunk_index.MOST_CHUNKS": 300,
    "h5convert.hdf5.read.direct.FEWEST_SMALL_CHUNKS": 3,
    "h5convert.hdf5.read.direct.LARGEST_SMALL_CHUNK": 64,
    "h5convert.hdf5.read.geometry.MOST_CHUNKS_AT_ONCE": 7,
    "h5convert.hdf5.file.links.MOST_IDLE_FILES": 0,
    "h5convert.hdf5.file.placement.FEW_CHUNKS": 2,
    "h5convert.hdf5.file.placement.FEW_CHUNKS_OF_AN_OBJECT": 4,
    "h5convert.hdf5.read.read_ahead.MOST_PARTS_AHEAD": 4,
    "h5convert.hdf5.read.read_ahead.SMALLEST_WINDOW": 4096,
    "h5convert.hdf5.file.remote.HEAD": 512,
    "h5convert.hdf5.file.remote.SMALL_OBJECT": 1024,
    "h5convert.hdf5.file.tree.LONG_LISTING": 1,
    "h5convert.hdf5.file.tree.MOST_OPEN_GROUPS": 1,
    "h5convert.storage.ranges.CAPACITY": 48 << 10,
    "h5convert.storage.ranges.WINDOW": 16 << 10,
    "h5convert.storage.ranges.LARGEST_REQUEST": 5 << 10,
    "h5convert.storage.ranges.PAGE": 512,
    "h5convert.storage.spool.PART_BYTES": 3000,
}
