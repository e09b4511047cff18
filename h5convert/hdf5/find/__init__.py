"""From files, folders, globs and URLs to a list of sources. Imports no h5py."""
