"""With `pin_memory`, every tensor of a batch is pinned. torch's allocator is played by ordinary memory."""

import numpy as np
import pytest
import torch
from support import write
from torch.utils._pytree import tree_flatten_with_path

from h5convert import Patches, ShardDataset, ShardLoader, Windows, convert, pad_collate

LENGTHS = [3, 5, 4, 6]


@pytest.fixture
def is_pinned(monkeypatch):
    pinned, empty = {}, torch.empty

    def is_pinned(tensor):
        return tensor.untyped_storage().data_ptr() in pinned

    def pin(tensor):
        pinned[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    def allocate(*shape, pin_memory=False, **options):
        return pin(empty(*shape, **options)) if pin_memory else empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *_: self if is_pinned(self) else pin(self.clone()))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    return is_pinned


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pinning")
    for number, length in enumerate(LENGTHS):
        write(folder / "raw" / f"{number}.h5", {"x": np.ones((length, 4))}, {"label": number})
    convert(folder / "raw", folder / "rows", fields=["x", "label=@label"])
    convert(folder / "raw", folder / "ragged", fields="x", sample="segment", ragged=True)
    return folder


def rows(folder, **options):
    return ShardDataset(folder / "rows", **options)


BATCHES = {
    "shapes": (lambda folder: ShardDataset(folder / "ragged"), pad_collate),
    "shapes in a tuple": (lambda folder: ShardDataset(folder / "ragged", as_tuple=True), pad_collate),
    "positions": (lambda folder: rows(folder, fields=["label", "_index", "_segment", "_row", "_source_index"]), None),
    "joined": (lambda folder: rows(folder).join({"label": range(4), "length": LENGTHS}, on="label"), None),
    "windows": (lambda folder: Windows(rows(folder), 4, pad="edge"), None),
    "patches": (lambda folder: Patches(rows(folder), [5], pad="zero"), None),
    "added": (lambda folder: rows(folder) + rows(folder), None),
}


@pytest.mark.parametrize(("dataset", "collate_fn"), BATCHES.values(), ids=BATCHES)
def test_every_tensor_is_pinned_and_the_batch_is_otherwise_the_same(outputs, is_pinned, dataset, collate_fn):
    plain, pinned = (
        next(iter(ShardLoader(dataset(outputs), 4, shuffle=False, collate_fn=collate_fn, pin_memory=pins)))
        for pins in (False, True)
    )
    assert [place for place, tensor in tree_flatten_with_path(pinned)[0] if not is_pinned(tensor)] == []
    assert type(pinned) is type(plain)
    torch.testing.assert_close(pinned, plain)
