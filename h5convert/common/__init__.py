"""Small helpers that know nothing of HDF5 or shards."""
