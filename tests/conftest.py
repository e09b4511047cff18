import pytest


@pytest.fixture(params=["npy", "zarr"])
def out(request, tmp_path):
    """An output path, once for each format."""
    return tmp_path / ("out.zarr" if request.param == "zarr" else "out")
