"""The attributes by which CF says what stored numbers mean."""

PACKING = ("scale_factor", "add_offset", "_Unsigned")
FILLS = ("_FillValue", "missing_value")
CLOCK = ("units", "calendar")

Scale = tuple[tuple[str, str], ...]
"""Those of them that a dataset has, and that have not been applied: each name, with its value as JSON."""


def single(value: object) -> object:
    """netCDF stores one value as an array of one."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value
