"""The fixed names inside an output folder."""

# It enters every shard's key. Raise it with a fix that changes the values read from sources at large: all is
# then converted again. A fix that concerns few outputs belongs in output/upgrade.py.
REVISION = 1

MANIFEST = "manifest.json"
ZARR_METADATA = "zarr.json"
ARRAYS = "_arrays"
TABLES = "_segments"
WORK = ".h5convert"  # the writer's own: its presence marks the folder as ours, and readers ignore it


def is_inside(path: str) -> bool:
    """Whether a recorded path stays below the folder that it is joined to, on every system."""
    return all(part not in ("", ".", "..") and not set(part) & set("\\:\0") for part in path.split("/"))
