"""A config file's tables by field may name a field that is called like an option."""

import numpy as np
import pytest
import zarr
from support import write

from h5convert import H5ConvertError, convert

X = np.arange(6 * 64).reshape(6, 8, 8)


def converted(folder, tables):
    write(folder / "a.h5", {"seed": X, "output": X})
    (folder / "job.toml").write_text(f'sources = "a.h5"\nout = "out.zarr"\n{tables}')
    convert(config=folder / "job.toml")
    return zarr.open_group(folder / "out.zarr", mode="r")


@pytest.mark.parametrize(
    "tables",
    [
        'codec = {seed = "none"}\nchunk_shape = {output = [4, 4]}',
        'codec.seed = "none"\nchunk_shape.output = "4,4"',
        '[codec]\nseed = "none"\n[chunk_shape]\noutput = [4, 4]',
    ],
)
def test_a_field_that_is_called_like_an_option(tmp_path, tables):
    group = converted(tmp_path, tables)
    assert group["seed"].compressors == ()
    assert group["output"].chunks == (1, 4, 4)
    np.testing.assert_array_equal(group["seed"], X)


@pytest.mark.parametrize("line", ["seed = 3", "shuffle = true", 'format = "zarr"'])
def test_an_option_that_slipped_below_a_heading_is_told_to_move(tmp_path, line):
    with pytest.raises(H5ConvertError, match="Move it above"):
        converted(tmp_path, f'[codec]\noutput = "none"\n{line}')
