"""The fixed names inside an output folder."""

FORMAT_VERSION = 1
REVISION = 1  # raise it with any fix that changes the values read from a source: all is then converted again

MANIFEST = "manifest.json"
ZARR_METADATA = "zarr.json"
ARRAYS = "_arrays"
TABLES = "_segments"
WORK = ".h5convert"  # the writer's own: its presence marks the folder as ours, and readers ignore it


def is_inside(path: str) -> bool:
    """Whether a recorded path stays below the folder that it is joined to, on every system."""
    return all(part not in ("", ".", "..") and not set(part) & set("\\:\0") for part in path.split("/"))
