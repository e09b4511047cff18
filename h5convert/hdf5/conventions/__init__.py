"""The conventions by which libraries store more than plain arrays in HDF5.

Each module has `find` functions, which the scan calls to recognize a structure, and `read` functions, which compute its
values. `model/structures.py` has the types that pass between the two.
"""
