"""`sparse=True`: batches as CSR, with the values that scipy has."""

import json
import pickle

import h5py
import numpy as np
import pytest
import scipy.sparse
import torch
from torch.utils.data import DataLoader

from h5convert import Concat, H5ConvertError, Patches, ShardDataset, ShardLoader, Windows, convert, pad_collate

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")

MATRIX = scipy.sparse.random_array((60, 300), density=0.05, format="csr", dtype="f4", rng=np.random.default_rng(0))
MATRIX = scipy.sparse.csr_array(MATRIX * (np.arange(60) % 7 > 0)[:, None].astype("f4"))  # some rows are empty
MATRIX.eliminate_zeros()
DENSE = MATRIX.toarray()


def save(path, matrix=MATRIX, dtype="f4"):
    with h5py.File(path, "w") as file:
        file.create_group("X").update(data=matrix.data.astype(dtype), indices=matrix.indices, indptr=matrix.indptr)
        file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
        file["row"] = np.arange(matrix.shape[0])
    return path


@pytest.fixture
def cells(tmp_path, out):
    convert(save(tmp_path / "a.h5"), out, shard_size=2000)
    return ShardDataset(out, ["X", "row"], sparse=True)


def equal(matrix, expected):
    if isinstance(matrix, torch.Tensor):
        assert matrix.layout == torch.sparse_csr
        parts = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        found = torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=True).to_dense().numpy()
    else:
        assert type(matrix) is scipy.sparse.csr_array
        matrix.check_format()
        found = matrix.toarray()
    np.testing.assert_array_equal(found, expected, strict=True)


def test_take_column_and_one_sample(cells, tuning):
    equal(cells.take([59, 0, 3, 3])["X"], DENSE[[59, 0, 3, 3]])
    equal(cells.take([])["X"], DENSE[:0])
    equal(cells.column("X"), DENSE)
    equal(cells[5]["X"], DENSE[5:6])
    equal(pickle.loads(pickle.dumps(cells.select(slice(9, 30, 2)))).column("X"), DENSE[9:30:2])
    equal(cells.join({"row": range(60), "y": range(60)}, "row").take([1])["X"], DENSE[1:2])


def unchanged(sample):
    return sample


@pytest.mark.parametrize("transform", [None, unchanged])
@pytest.mark.parametrize("collate_fn", [None, pad_collate])
def test_batches_of_both_loaders(cells, transform, collate_fn):
    cells.transform = transform
    forked = {"multiprocessing_context": "fork", "collate_fn": collate_fn}
    loaders = [
        ShardLoader(cells, 8, collate_fn=collate_fn),
        ShardLoader(cells, 8, output="numpy", collate_fn=collate_fn),
        ShardLoader(cells, 8, workers=1, **forked),
        DataLoader(cells, 8, shuffle=True, collate_fn=collate_fn),
        DataLoader(cells, 8, num_workers=1, **forked),
    ]
    for loader in loaders:
        batches = list(loader)
        assert len(batches) == 8
        for batch in batches:
            assert isinstance(batch["X"], torch.Tensor) == isinstance(batch["row"], torch.Tensor)
            equal(batch["X"], DENSE[np.asarray(batch["row"])])


def test_a_concat_and_its_statistics(cells, tmp_path):
    convert(save(tmp_path / "b.h5", dtype="f8"), tmp_path / "wide")
    both = Concat([cells, ShardDataset(tmp_path / "wide", ["X", "row"], sparse=True)])
    equal(both.take([61, 2, 119, 3])["X"], DENSE[[1, 2, 59, 3]].astype("f8"))
    equal(both.take([2])["X"], DENSE[[2]].astype("f8"))
    for dataset in (cells, both):
        np.testing.assert_allclose(dataset.compute_stats("X", axis=0)["mean"], DENSE.mean(0, "f8"))


def test_columns_come_in_order_and_half_floats_as_single(tmp_path):
    backwards = scipy.sparse.csr_array(([1.0, 2.0, 3.0], [4, 2, 0], [0, 3]), (1, 5))
    convert(save(tmp_path / "a.h5", backwards, "f2"), tmp_path / "out", fields="X")
    (batch,) = ShardLoader(ShardDataset(tmp_path / "out", sparse=True), 1)
    equal(batch["X"], backwards.toarray().astype("f4"))


def test_what_cannot_be_csr_is_refused(cells, out):
    for make in (lambda: Windows(cells, 2), lambda: Patches(cells, 5), lambda: cells + ShardDataset(out, ["X", "row"])):
        with pytest.raises(H5ConvertError, match="without sparse=True"):
            make()
    assert Windows(cells, {"row": 2})[0]["row"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["blosc-lz4:5", 8192]),
        ({"codec": "zstd"}, ["zstd:1", 8192]),
        ({"chunk_size": "16KiB"}, ["blosc-lz4:5", 16384]),
    ],
)
def test_sparse_fields_have_defaults_of_their_own(tmp_path, options, expected):
    convert(save(tmp_path / "a.h5"), tmp_path / "out.zarr", **options)
    encoding = json.loads((tmp_path / "out.zarr/manifest.json").read_text())["fields"]["X"]["encoding"]
    assert [encoding["codec"], encoding["chunk_bytes"]] == expected
    assert convert(out=tmp_path / "out.zarr").up_to_date
