"""The attributes by which CF says what stored numbers mean."""

PACKING = ("scale_factor", "add_offset", "_Unsigned")
FILLS = ("_FillValue", "missing_value")
CLOCK = ("units", "calendar")

Scale = tuple[tuple[str, str], ...]
"""Those of them that a dataset has, and that have not been applied: each name, with its value as JSON."""
