TINY = {"h5convert.hdf5.declared.BLOCK_ROWS": 2}
