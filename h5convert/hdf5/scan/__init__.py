"""Scans a source for a selection. The result is its roots, each with a node for every field and side array."""
