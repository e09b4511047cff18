"""Reads the nodes that a scan has found.

`blocks` streams the rows of a piece, through a `Reader` that reads one box at a time.
"""
