"""The fixed names inside an output folder."""

# It enters every shard's key. Raise it with a change to the values that are read from sources: every older output is
# then converted again.
REVISION = 2

MANIFEST = "manifest.json"
ZARR_METADATA = "zarr.json"
ARRAYS = "_arrays"
TABLES = "_segments"
WORK = ".h5convert"  # the writer's own: its presence marks the folder as ours, and readers need none of it
RECORD = f"{WORK}/build.json"  # what the output was built from


def is_inside(path: str) -> bool:
    """Whether a recorded path stays below the folder that it is joined to, on every system."""
    return all(part not in ("", ".", "..") and not set(part) & set("\\:\0") for part in path.split("/"))
