TINY = {"h5convert.hdf5.file.declared.BLOCK_ROWS": 2}
