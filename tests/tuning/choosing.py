"""Quantiles and the search for the foreground."""

TINY = {
    "h5convert.common.quantiles.BLOCK_VALUES": 50,
    "h5convert.common.quantiles.MOST_BINS": 64,
    "h5convert.reader.datasets.voxels.BLOCK_VOXELS": 100,
}
