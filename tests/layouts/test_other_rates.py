"""With no option, each sample gets what belongs to it: a picture by its index, a target, a stretch of a signal."""

import numpy as np
import pytest
from layout_support import converted, equal, inspected, refusal
from support import write

from h5convert import ShardDataset, Windows

rng = np.random.default_rng(0)


def test_the_text_none_in_place_of_numbers_is_nan_or_leaves_its_sample_out():
    stress = rng.normal(size=(12, 6)).astype("f4")
    datasets = {}
    for n in range(12):
        own = {"positions": np.ones((3 + n % 4, 3)), "energy": float(n), "stress": stress[n] if n % 3 else "None"}
        datasets |= {f"config_{n}/{name}": values for name, values in own.items()}
    write("raw/a.h5", datasets)
    stress[::3] = np.nan
    equal(converted("raw")[0].column("stress"), stress, strict=True)
    complete, _ = converted("raw", "--skip-incomplete", out="complete")
    equal(complete.column("stress"), stress[np.arange(12) % 3 > 0])


def test_each_partial_view_has_its_complete_shape():
    complete = rng.normal(size=(7, 32, 3))
    write("raw/a.h5", {"complete": complete, "partial": np.ones((182, 32, 3)), "labels": np.arange(182) // 26 % 3})
    equal(converted("raw")[0].column("complete"), complete.repeat(26, axis=0))


def test_each_question_has_its_picture_whether_the_index_counts_from_0_or_from_1():
    pictures, ids = rng.normal(size=(15, 3, 16, 16)), rng.permutation(np.arange(90) % 15)
    for first in (0, 1):
        write(f"raw{first}/a.h5", {"pixel_values": pictures, "img_id": ids + first, "answer": np.arange(90) % 4})
        equal(converted(f"raw{first}", out=f"shards{first}")[0].column("pixel_values"), pictures[ids])


def test_dev_keeps_its_name_without_train_and_a_column_of_a_matrix_names_the_groups():
    engines = {"dev": np.repeat([1, 2, 3], [9, 6, 7]), "test": np.repeat([4, 5], 8)}
    datasets = {f"A_{split}": np.stack([each, np.arange(len(each))], 1) * 1.0 for split, each in engines.items()}
    write("raw/a.h5", datasets | {f"X_{split}": np.ones((len(each), 14)) for split, each in engines.items()})
    assert converted("raw", split="all")[0].splits == {"dev": 22, "test": 16}
    ds, _ = converted("raw", "--root", "X_*", "-f", "X=.", "-f", "engine=/A_*[:, 0]", out="engines", split="dev")
    windows = Windows(ds, 5, by="engine").column("engine")
    equal(windows, np.repeat([1, 2, 3], [5, 2, 3])[:, None].repeat(5, axis=1))


def test_a_dataset_for_each_frame_makes_clips_within_each_file():
    clips = [rng.integers(0, 255, (length, 24, 32, 3), "u1") for length in (7, 9)]
    for number, clip in enumerate(clips):
        write(f"raw/clip_{number}.h5", {f"images/{step:06}": frame for step, frame in enumerate(clip)})
    windows = Windows(converted("raw")[0], 4, by="_file")
    equal(windows.column("data"), [clip[start : start + 4] for clip in clips for start in range(len(clip) - 3)])


def test_signals_at_two_rates_are_folded_beside_their_labels():
    nights = [{"eeg": rng.normal(size=(4, 300 * n)), "breath": rng.normal(size=30 * n)} for n in (20, 27)]
    for number, night in enumerate(nights):
        write(f"raw/night_{number}.h5", night | {"stage": np.arange(len(night["breath"]) // 30) % 5})
    ds, _ = converted("raw")
    equal(ds.column("eeg"), np.concatenate([night["eeg"].T for night in nights]).reshape(47, 300, 4))
    equal(ds.column("breath"), np.concatenate([night["breath"] for night in nights]).reshape(47, 30))


def test_a_whole_ratio_that_nothing_confirms_is_offered_and_not_taken():
    write("raw/a.h5", {"signal": rng.normal(size=(6000, 2)), "label": np.arange(20) % 3})
    assert any("--fold signal=300" in reading["command_line"] for reading in inspected("raw")["readings"])
    assert "--fold signal=300" in refusal("raw")


def test_a_list_of_class_names_is_no_lookup():
    write("raw/a.h5", {"x": np.ones((60, 8, 8)), "label": np.arange(60) % 3, "classes": ["cat", "dog", "owl"]})
    converted("raw")
    assert sorted(ShardDataset("shards").fields) == ["label", "x"]


def pictures(count, side=16):
    return rng.normal(size=(count, side, side, 3))


def spanning(count, rows):
    return rng.permutation(np.arange(count) % rows)


CHANCE = {
    "a mean image": {"x": pictures(320), "y": spanning(320, 16), "mean": np.ones((16, 16, 3))},
    "a mean image and ids": {"x": pictures(90), "subject_id": spanning(90, 16) + 1, "mean_image": np.ones((16, 16, 3))},
    "a mask": {"x": np.ones((310, 12, 12)), "month": spanning(310, 12) + 1, "land": np.ones((12, 12))},
    "queries": {"x": pictures(403), "pid": spanning(403, 50), "query": pictures(50)},
    "sorted labels": {"x": pictures(600), "labels": np.arange(600) // 200, "background": pictures(30)},
    "dark frames": {"x": np.ones((360, 16, 16)), "theta": np.arange(360.0), "dark": np.ones((10, 16, 16))},
}


@pytest.mark.parametrize("name", CHANCE)
def test_lengths_that_fit_by_chance_make_no_lookup(name):
    write("raw/a.h5", CHANCE[name])
    ds, _ = converted("raw")
    assert (len(ds), list(ds.arrays)) == (len(CHANCE[name]["x"]), list(CHANCE[name])[-1:])


UNSURE = {
    "two indices": ({"images": pictures(30), "a": spanning(203, 30), "b": spanning(203, 30)}, "images[a]"),
    "unused pictures": (
        {"images": pictures(400), "img_id": rng.integers(5, 390, 301), "q": np.ones((301, 4))},
        "images[img_id]",
    ),
    "captions": ({"images": pictures(20), "captions": list("abcde") * 20}, "images[_row // 5]"),
    "targets": ({"partial": np.ones((182, 32, 3)), "complete": np.ones((7, 32, 3))}, "complete[_row // 26]"),
}


@pytest.mark.parametrize("name", UNSURE)
def test_a_lookup_that_is_likely_but_not_sure_is_refused_with_its_command(name):
    datasets, field = UNSURE[name]
    write("raw/a.h5", datasets)
    assert field in refusal("raw")


def test_each_table_goes_by_the_index_that_names_it():
    tables, ids = {"left": pictures(30), "right": pictures(30)}, {"left": spanning(203, 30), "right": spanning(203, 30)}
    write("raw/a.h5", tables | {f"{side}_index": values for side, values in ids.items()})
    ds, _ = converted("raw")
    for side, table in tables.items():
        equal(ds.column(side), table[ids[side]])


def test_a_sensor_at_a_higher_rate_is_offered_as_a_fold():
    for number, steps in enumerate((61, 88, 70)):
        write(f"raw/{number}.h5", {"state": np.ones((steps, 9)), "imu": np.ones((10 * steps, 6))})
    assert any("--fold imu=10" in reading["command_line"] for reading in inspected("raw")["readings"])


def test_the_group_above_each_root_names_its_patient():
    write("raw/a.h5", {f"P{patient}/visit{visit}/x": np.ones((2, 3)) for patient in (7, 9) for visit in (0, 1)})
    ds, _ = converted("raw", "--root", "*/visit*", "-f", "x", "-f", "patient=@@parent:str")
    assert ds.column("patient") == ["P7"] * 4 + ["P9"] * 4
