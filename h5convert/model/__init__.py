"""The data that the stages of a conversion pass to each other: the options, and what a scan finds.

Nothing here reads HDF5.
"""
