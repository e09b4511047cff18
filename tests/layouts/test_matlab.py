"""MATLAB 7.3 files give samples along the axis on which their variables agree, as hdf5storage reads them back."""

import hdf5storage
import numpy as np
import pytest
from layout_support import as_suggested, converted, equal, inspected, refusal


def save(path, **variables):
    hdf5storage.savemat(path, variables, store_python_metadata=False, truncate_existing=True)
    return path


def cell(items):
    array = np.empty(len(items), object)
    array[:] = items
    return array


@pytest.mark.parametrize("seed", [0, 3])
def test_samples_equal_what_hdf5storage_reads(seed, tuning):
    rng = np.random.default_rng(seed)
    axis = [0, -1][seed % 2]  # in MATLAB's order
    files = []
    for number in range(1 + seed // 2):
        count = int(rng.integers(8, 14))
        variables = {
            "x": np.moveaxis(rng.random((count, 5, 4)), 0, axis),
            "y": np.moveaxis(rng.integers(0, 9, (count, 3), "i2"), 0, axis),
            "names": cell([f"röom {'x' * rng.integers(4)}" for _ in range(count)]),
            "traces": cell([rng.random(rng.integers(2, 6)) for _ in range(count)]),
            "meta": {"valid": rng.random(count) < 0.5, "rate": 30.0, "site": "north"},
        }
        files.append(save(f"{number}.mat", **variables))

    ds, printed = converted(*files, "--shard-size", "1KiB")

    theirs = [hdf5storage.loadmat(file) for file in files]
    for name in ("x", "y"):
        equal(
            ds.column(name), np.concatenate([np.moveaxis(each[name].T, -1 - axis, 0) for each in theirs]), strict=True
        )
    assert list(ds.column("names")) == [name.item() for each in theirs for name in each["names"].flat]
    traces = [trace.ravel().tolist() for each in theirs for trace in each["traces"].flat]
    assert [ds[row]["traces"].ravel().tolist() for row in range(len(ds))] == traces
    equal(ds.column("meta/valid").ravel(), np.concatenate([each["meta"]["valid"][0].ravel() for each in theirs]))
    assert (len(ds.fields), set(ds.arrays)) == (5, {"meta/rate", "meta/site"})
    assert "warning" not in printed


def test_a_mean_image_does_not_decide_the_axis():
    ds, _ = converted(save("a.mat", x=np.ones((30, 4, 6)), mean=np.ones((4, 6)), y=np.arange(30.0)))
    assert (len(ds), list(ds.fields), list(ds.arrays)) == (30, ["x", "y"], ["mean"])


def test_when_nothing_decides_the_refusal_has_the_command_for_each_axis():
    x = np.arange(140.0).reshape(20, 7)
    message, found = refusal(save("a.mat", x=x)), inspected("a.mat")
    assert "do not settle" in message
    for reading, theirs in zip(found["readings"], [x.T, x, [x.T]], strict=True):
        assert reading["command_line"] in message
        equal(as_suggested(reading).column("x"), theirs)


def test_a_file_that_is_in_no_doubt_decides_for_the_others():
    ds, _ = converted(*(save(f"{count}.mat", x=np.ones((count, 4)), y=np.arange(count + 0.0)) for count in (4, 9)))
    equal(ds.column("y").ravel(), [*range(4), *range(9)])
    assert ds.column("x").shape == (13, 4)


def test_splits_are_not_paired_by_their_features():
    save("a.mat", x_train=np.ones((9, 5)), y_train=np.arange(9.0), x_test=np.ones((6, 5)), y_test=np.arange(6.0))
    found = inspected("a.mat")
    assert found["command_line"] in refusal("a.mat")
    equal(as_suggested(found).column("y_train").ravel(), range(9))
    equal(as_suggested(found["alternatives"][0]).column("y_test").ravel(), range(6))


def test_what_has_no_array_meaning_is_named():
    arrays = {"x": np.ones((90, 3)), "y": np.arange(90.0)}
    ds, printed = converted(save("a.mat", **arrays, mixed=cell(["a", 1.0] * 45), unset=np.zeros((0, 3))))
    assert (len(ds), list(ds.fields), list(ds.arrays)) == (90, ["x", "y"], [])
    assert "mixed" in printed and "unset" in printed


def test_files_with_one_picture_each_are_one_sample_each():
    images = np.random.default_rng(0).random((3, 8, 8))
    files = [save(f"{n}.mat", scan={"image": images[n], "mask": images[n] > 0.5, "label": float(n)}) for n in range(3)]
    ds, _ = converted(*files)
    equal(ds.column("scan/image"), images.transpose(0, 2, 1))
    equal(ds.column("scan/label").ravel(), [0, 1, 2])


def test_a_file_without_arrays_is_refused_with_what_it_holds():
    message = refusal(save("a.mat", mixed=cell(["a", 1.0]), unset=np.zeros((0, 3))))
    assert all(word in message for word in ("a.mat", "no variable that is an array", "mixed", "unset"))


def test_files_of_scalars_are_one_sample_each():
    losses = np.random.default_rng(0).random(3)
    ds, _ = converted(*(save(f"{n}.mat", loss=loss, name=f"run {n}") for n, loss in enumerate(losses)))
    equal(ds.column("loss").ravel(), losses)
    assert list(ds.column("name")) == ["run 0", "run 1", "run 2"]


def test_a_label_that_one_picture_lacks_is_kept_for_the_others():
    ds, printed = converted(save("a.mat", image=np.ones((8, 8)), label=3.0), save("b.mat", image=np.ones((8, 8))))
    assert list(ds.fields) == ["image"] and "label" in printed
    equal(ds.segments[0].arrays["label"][:], [[3]])
