"""Files that declare nothing: each guess is checked, and each suggested command gives samples that mean something."""

import numpy as np
import pytest
from layout_support import as_suggested, converted, equal, inspected, refusal, run
from support import write

from h5convert import ShardDataset

pytestmark = pytest.mark.slow


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).random(shape, "f4")


def refused_with_the_suggestion(*sources):
    found = inspected(*sources)
    assert found["command_line"] in refusal(*sources)
    return found


def taken(*sources):
    """What `inspect` finds, and the output of plain `convert`, which has the same samples."""
    found = inspected(*sources)
    ds, _ = converted(*sources, out="plain", split="all")
    assert (len(ds), list(ds.fields)) == (found["samples"], list(found["fields"]))
    as_suggested(found)
    return found, ds


def alternative(found, *words):
    (match,) = (each for each in found["alternatives"] if set(words) <= set(each["command"]))
    return match


def molecules(sizes, lacking=None):
    datasets = {}
    for number, (conformers, atoms) in enumerate(sizes):
        group = "mol" + "abcdefghijklm"[number]
        datasets[f"{group}/atomic_numbers"] = np.full(atoms, number)
        datasets[f"{group}/conformations"] = noise(conformers, atoms, 3)
        datasets[f"{group}/energy"] = np.full(conformers, -number)
        if number != lacking:
            datasets[f"{group}/charges"] = noise(conformers, atoms, 1)
    return datasets


SMALL = [(3 + number, 9) for number in range(9)]


@pytest.mark.parametrize(
    ("sizes", "lacking"),
    [
        ([(20, 12), *SMALL], 4),
        ([(20, 21), *SMALL], None),
        ([(20, 20), *SMALL], None),
        ([(20, 12), (19, 5), *SMALL], 0),
        ([(20, 12), (19, 5), (4, 7)], 2),
    ],
)
def test_every_conformer_comes_with_the_atoms_of_its_molecule(sizes, lacking):
    found, ds = taken(write("a.h5", molecules(sizes, lacking)))
    numbers = np.repeat(range(len(sizes)), [conformers for conformers, _ in sizes])
    equal(ds.column("energy"), -numbers)
    assert [ds[row]["atomic_numbers"].tolist() for row in range(len(ds))] == [[n] * sizes[n][1] for n in numbers]
    equal(ds[0]["conformations"], noise(*sizes[0], 3)[0])
    assert ("charges" in ds.fields) == (lacking is None)
    if lacking is not None:
        assert "charges" in " ".join(found["warnings"])
        complete = as_suggested(alternative(found, "--skip-incomplete"))
        equal(complete.column("energy"), -numbers[numbers != lacking])
        assert "charges" in complete.fields


@pytest.mark.parametrize(
    "shapes",
    [[(6 + 3 * n, 9 - n) for n in range(5)], [(5 + n, 20 - n) for n in range(14)], [(1, 4, 4)] * 40, [(4, 4)] * 3],
    ids=len,
)
def test_inputs_and_targets_with_one_key_are_one_sample(shapes):
    sides = {"lr": 0, "hr": 1}
    datasets = {
        f"{side}/{n}": noise(*shape, seed=2 * n + sides[side]) for n, shape in enumerate(shapes) for side in sides
    }
    _, ds = taken(write("a.h5", datasets))
    assert len(ds) == len(shapes)
    for number in range(len(shapes)):
        for side in sides:
            equal(ds[number][side], datasets[f"{side}/{number}"])


def test_pairs_inside_splits():
    counts = {"test": 2, "train": 4}
    keys = [(split, n) for split, count in counts.items() for n in range(count)]
    datasets = {f"{split}/lr/{n}": np.full((2, 2), place) for place, (split, n) in enumerate(keys)}
    datasets |= {f"{split}/hr/{n}": np.full((4, 4), -place) for place, (split, n) in enumerate(keys)}
    _, ds = taken(write("a.h5", datasets))
    assert ds.splits == counts
    equal(ds.column("lr")[:, 0, 0], range(6))
    equal(ds.column("hr")[:, 0, 0], -np.arange(6))


def test_numbered_batches_with_their_labels_are_rows():
    datasets = {f"data_{n}": np.full((3 + n, 5), n) for n in range(3)} | {f"label_{n}": [n] * (3 + n) for n in range(3)}
    _, ds = taken(write("a.h5", datasets))
    equal(ds.column("data")[:, 0], [0] * 3 + [1] * 4 + [2] * 5)
    equal(ds.column("label"), ds.column("data")[:, 0])


@pytest.mark.parametrize(
    ("x", "y", "tests"),
    [
        ("x_{}", "y_{}", 4),
        ("x_{}", "y_{}", 9),
        ("{}X", "{}Y", 4),
        ("images/{}", "labels/{}", 4),
        ("{}", "{}_labels", 4),
    ],
)
def test_splits_that_are_named_in_one_group(x, y, tests):
    labels = {"train": np.arange(9), "test": 100 + np.arange(tests)}
    datasets = {"classes": [b"cat", b"dog"]}
    for split, values in labels.items():
        datasets |= {x.format(split): np.outer(values, np.ones(6)), y.format(split): values}
    found, ds = taken(write("a.h5", datasets))
    assert [each["samples"] for each in found["readings"][:3]] == [9 + tests, 9, tests]
    for split, values in labels.items():
        numbers, images = sorted(map(ShardDataset("plain", split=split).column, ds.fields), key=np.ndim)
        equal(numbers, values)
        equal(images[:, 0], values)
    assert list(ds.arrays) == ["classes"]


def test_a_split_without_labels_is_offered_by_itself():
    found = inspected(write("a.h5", {"x_train": noise(9, 4), "y_train": np.arange(9), "x_test": noise(4, 4)}))
    assert [(each["samples"], list(each["fields"])) for each in (found, *found["alternatives"])] == [
        (9, ["x", "y"]),
        (4, ["x"]),
    ]


def test_a_volume_for_each_file_keeps_its_labels():
    for number, depth in enumerate([5, 8, 6]):
        write(f"raw/{number}.h5", {"raw": noise(2, depth, 4, 4), "label": np.full((depth, 4, 4), number, "u1")})
    found, ds = taken("raw")
    assert len(ds) == 3
    equal(ds[1]["raw"], noise(2, 8, 4, 4))
    equal(ds[1]["label"], np.ones((8, 4, 4)))
    assert (19, [2, 4, 4]) in [(each["samples"], each["fields"]["raw"]["shape"]) for each in found["alternatives"]]


def test_hundreds_of_episodes_give_short_lines():
    lengths = [3 + number % 7 for number in range(300)]
    datasets = {}
    for number, steps in enumerate(lengths):
        datasets |= {f"episode_{number}/observations": np.arange(steps + 1.0), f"episode_{number}/actions": [1] * steps}
    found = inspected(write("a.h5", datasets))
    assert len(found["command_line"]) < 300
    assert [each["samples"] for each in found["readings"]] == [sum(lengths), 300]


def test_groups_with_arbitrary_names_are_matched_briefly():
    names = [f"{number * 2654435761 % 2**32:08x}" for number in range(1, 120)]
    datasets = {f"{name}/x": noise(2 + place % 3, 4) for place, name in enumerate(names)} | {"about/version": 3}
    found = inspected(write("a.h5", datasets))
    assert len(found["command_line"]) < 200
    assert (found["segments"], list(found["arrays"])) == (119, ["about/version"])


def test_options_too_many_for_a_line_go_through_a_file():
    for number, dtype in enumerate(["i2", "f4"]):
        write(f"raw/{number}.h5", {"y": np.ones(3, dtype)} | {f"column_{n}": np.arange(3) for n in range(60)})
    found = inspected("raw")
    assert len(found["command_line"]) < 200
    assert len(as_suggested(found).fields) == 61


def test_many_sources_are_printed_as_a_glob():
    files = [write(f"raw/recording_{number}.h5", {"x": [number]}) for number in range(30)]
    assert inspected(*files)["command"] == ["convert", "raw/recording_*.h5"]


def test_trajectories_are_offered_step_by_step():
    found = inspected(write("a.h5", {"u": noise(6, 10, 8, 8), "t": np.arange(10.0)}))
    assert (found["command"], found["samples"]) == (["convert", "a.h5"], 6)
    equal(as_suggested(alternative(found, "--segments", "axis")).column("u"), noise(6, 10, 8, 8).reshape(60, 8, 8))
    assert "60 samples, one for each step along axis 1" in run("inspect", "a.h5").stdout


def test_a_bag_of_features_is_offered_for_each_file():
    for number, patches in enumerate([5, 9, 7]):
        write(f"raw/{number}.h5", {"features": noise(patches, 16), "coords": noise(patches, 2)})
    found = inspected("raw")
    bags = alternative(found, "--sample", "segment", "--ragged")
    assert (found["samples"], bags["samples"], bags["fields"]["features"]["shape"]) == (21, 3, [None, 16])
    equal(as_suggested(bags)[1]["features"], noise(9, 16))


def test_tables_of_one_kind_are_not_left_out():
    write("a.h5", {"signal": noise(90, 8), "background": noise(70, 8)})
    _, ds = taken("a.h5")
    equal(ds.column("data"), np.concatenate([noise(70, 8), noise(90, 8)]))
    equal(ds.column("label"), [ds.enums["label"]["background"]] * 70 + [ds.enums["label"]["signal"]] * 90)


def test_leaving_out_most_of_the_bytes_is_refused():
    write("a.h5", {"camera": noise(10, 100), "imu": noise(300, 3), "gps": noise(400, 2), "audio": noise(800)})
    assert "10 samples of camera (100)" in refusal("a.h5")
    assert list(as_suggested(inspected("a.h5")).fields) == ["camera"]


def test_labels_along_the_last_axis():
    write("a.h5", {"x": noise(4, 6, 50), "labels": np.arange(50)})
    _, ds = taken("a.h5")
    equal(ds.column("x"), np.moveaxis(noise(4, 6, 50), -1, 0))
    equal(ds.column("labels"), range(50))


def test_a_sparse_matrix_that_declares_nothing_gives_its_rows():
    parts = {"data": np.arange(7.0), "indices": np.arange(7, dtype="i4"), "indptr": [0, 3, 3, 7]}
    write("a.h5", {f"m/{name}": values for name, values in parts.items()} | {"y": [7, 8, 9]})
    _, ds = taken("a.h5")
    assert [(ds[row]["m/data"].tolist(), ds[row]["y"]) for row in range(3)] == [
        ([0, 1, 2], 7),
        ([], 8),
        ([3, 4, 5, 6], 9),
    ]


def test_datasets_named_after_their_files_stay_the_main_data():
    for name, rows in {"cats": 3, "dogs": 4}.items():
        write(f"raw/{name}.h5", {name: noise(rows, 5)})
    equal(taken("raw")[1].column("data"), np.concatenate([noise(3, 5), noise(4, 5)]))


def test_a_file_without_the_main_data_does_not_demote_it():
    write("raw/1.h5", {"image": noise(3, 9), "y": np.arange(3)})
    write("raw/2.h5", {"y": np.arange(4)})
    found = refused_with_the_suggestion("raw")
    assert "--skip-incomplete" in found["command"]
    equal(as_suggested(found).column("image"), noise(3, 9))


def test_an_optional_member_that_the_first_group_lacks():
    datasets = {f"ep{n}/{name}": noise(3 + n, 4) for n in range(3) for name in "xy"} | {
        "ep1/z": noise(4),
        "ep1/goal": [1],
    }
    found = inspected(write("a.h5", datasets))
    assert [each["samples"] for each in found["readings"][:2]] == [12, 4]


NOT_FLAT = {  # the datasets, the samples, and their fields
    "a group per class": (
        {f"{c}/{n}": noise(8, 8) for c, k in {"cat": 3, "dog": 9}.items() for n in range(k)},
        12,
        "data",
    ),
    "numbered images": ({f"{kind}_{n}": noise(6, 6) for kind in ("image", "mask") for n in range(4)}, 4, "image mask"),
    "named images": (
        {
            f"{side}/{name}": noise(k * len(name), k)
            for side, k in {"lr": 1, "hr": 2}.items()
            for name in ("a", "bb", "ccc")
        },
        3,
        "hr lr",
    ),
}


@pytest.mark.parametrize(("datasets", "samples", "fields"), NOT_FLAT.values(), ids=NOT_FLAT)
def test_few_members_that_are_samples(datasets, samples, fields):
    _, ds = taken(write("a.h5", datasets))
    assert (len(ds), list(ds.fields)) == (samples, fields.split())


def test_two_volumes_are_refused_with_the_command_that_takes_them_whole():
    datasets = {f"{name}/image": noise(2, len(name), 4) for name in ("ann", "bert")}
    datasets |= {f"{name}/label": noise(len(name), 4) for name in ("ann", "bert")}
    found = refused_with_the_suggestion(write("a.h5", datasets))
    assert (found["samples"], list(found["fields"])) == (2, ["image", "label"])


STILL_FLAT = {
    "a mean image": {"x": noise(9, 3, 8, 8), "mean": noise(3, 8, 8), "y": np.arange(9)},
    "coordinates one longer": {"x": noise(9, 10, 4), "lat": np.arange(10.0)},
    "colour and depth of each camera": {"x": noise(9, 2)}
    | {f"{kind}/{camera}": noise(9, 6, 6) for kind in ("rgb", "depth") for camera in range(3)},
    "a group for each sensor": {"camera/x": noise(9, 99), "camera/time": noise(9), "gps/fix": [1], "gps/time": [2]},
    "words that contain a split": {"x": noise(9, 4), "values": noise(9, 4), "device": noise(9, 4)},
}


@pytest.mark.parametrize("datasets", STILL_FLAT.values(), ids=STILL_FLAT)
def test_rows_that_make_sense_are_still_taken(datasets):
    ds, _ = converted(write("a.h5", datasets))
    assert set(ds.fields) == {name for name, values in datasets.items() if len(values) == 9}


def test_matrices_that_share_only_their_last_axis_are_refused_with_both_readings():
    message = refusal(write("a.h5", {"x": noise(9, 400), "centroids": noise(2, 400)}))
    assert "400 samples" in message and "9 samples" in message


def test_inputs_and_labels_in_files_of_their_own_are_paired():
    x = np.random.default_rng(0).random((13, 4, 4))
    y = np.arange(13)
    for split, rows in (("train", slice(9)), ("valid", slice(9, None))):
        write(f"{split}_x.h5", {"x": x[rows]})
        write(f"{split}_y.h5", {"y": y[rows]})
    _, ds = taken("*.h5")
    assert ds.splits == {"train": 9, "val": 4}
    equal(ds.column("x"), x)
    equal(ds.column("y"), y)


def test_labels_in_a_single_row_reach_the_samples():
    write("a.h5", {"x": np.zeros((30, 8)), "y": np.arange(30)[None]})
    equal(taken("a.h5")[1].column("y"), np.arange(30))


def test_classes_are_not_paired_because_two_are_equally_long():
    write("a.h5", {"bird": np.zeros((14, 8, 8)), "cat": np.ones((20, 8, 8)), "dog": np.full((20, 8, 8), 2.0)})
    ds = as_suggested(inspected("a.h5"))
    equal(ds.column("label"), np.repeat([0, 1, 2], [14, 20, 20]))
