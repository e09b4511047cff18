"""One open HDF5 file: its links, objects, types and attributes, and how it stores each dataset."""
