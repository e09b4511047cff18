"""What each command does, without parsing or printing. `convert` and `open_hdf5` are also the public functions."""
