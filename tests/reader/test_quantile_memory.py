"""Many quantiles along a long axis take bounded memory."""

import tracemalloc

import numpy as np
import pytest
from support import write

from h5convert import ShardDataset, convert

pytestmark = pytest.mark.slow


def test_percentiles_of_ten_thousand_columns(tmp_path):
    values = np.random.default_rng(0).normal(size=(200, 10_000)).astype("f4")
    convert(write(tmp_path / "a.h5", {"x": values}), tmp_path / "out")
    shares = np.linspace(0, 1, 101)

    tracemalloc.start()
    found = ShardDataset(tmp_path / "out").compute_stats("x", axis=0, quantiles=shares)["quantiles"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    np.testing.assert_allclose(found, np.quantile(values.astype("f8"), shares, axis=0), atol=1e-12, strict=True)
    assert peak < 256 << 20
