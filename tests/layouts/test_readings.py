"""The first reading is the right one, whatever things are called. Plain `convert` takes it, or refuses."""

import io
import os
import shlex
import string

import h5py
import numpy as np
import pytest
from known_layouts import KNOWN, STATIONS, TRACES, build
from layout_support import as_suggested, converted, equal, inspected, refusal, run
from PIL import Image
from public_sets import PUBLIC, ragged
from support import cli, cli_json, write
from writers import naming

from h5convert import ShardDataset, convert


def shapes_of(reading):
    return sorted((tuple(field["shape"]) for field in reading["fields"].values()), key=repr)


@pytest.mark.parametrize("known", KNOWN.values(), ids=KNOWN)
@pytest.mark.slow
def test_the_first_reading_is_right_and_each_runs(known):
    build(known)
    first, *others = inspected("raw")["readings"]
    assert (first["samples"], shapes_of(first)) == (known.samples, sorted(known.shapes, key=repr))
    assert as_suggested(first).splits == (known.splits or {})
    for reading in others:
        as_suggested(reading)


@pytest.mark.parametrize("name", [name for name, known in KNOWN.items() if not known.goes_by_names])
@pytest.mark.slow
def test_names_do_not_matter(name):
    known, rng, words = KNOWN[name], np.random.default_rng(list(name.encode())), {}

    def rename(path):
        for level in path.split("/"):
            words.setdefault(level, "".join(rng.choice(list(string.ascii_lowercase), rng.integers(6, 10))))
        return "/".join(map(words.get, path.split("/")))

    build(known, rename)
    first = inspected("raw")["readings"][0]
    assert (first["samples"], shapes_of(first)) == (known.samples, sorted(known.shapes, key=repr))


SECOND = {"Bottom-up adaptive features", "mdCATH"}  # their structure fits a sample for each row, or for each run


@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.slow
def test_public_training_sets(name):
    samples, shapes = PUBLIC[name]()
    found = inspected("raw")
    reading = found["readings"][name in SECOND]
    theirs = [
        [*field["shape"], *[None] * field["dtype"].startswith(("var", "image"))] for field in reading["fields"].values()
    ]
    assert reading["samples"] == samples
    assert all(list(shape) in theirs for shape in shapes.values())
    assert_converted_or_offered(name, found, reading)


IN_DOUBT = {  # the only ones that plain `convert` may refuse
    "shards of hundreds of pictures with masks",
    "episodes in flat arrays",
    "sounds",
    "two volumes",
    "three clips",
    "equal buckets",
    "two numbered buckets and their axis",
    "a file for each class",
    "paired datasets of many lengths",
    "paired files with gaps",
    "a large molecule with more members, and a small one",
    *SECOND,
}


def assert_converted_or_offered(name, found, right):
    """Plain `convert` gives the right reading. Or it refuses, as `inspect` foresaw, with the command for each."""
    if found["doubt"]:
        assert name in IN_DOUBT, found["doubt"]
        lines = [line.strip() for line in refusal("raw").splitlines()]
        assert [line for line in lines if line.startswith("h5convert ")] == [
            each["command_line"] for each in found["readings"]
        ]
        assert not os.path.exists("shards/manifest.json")
    else:
        report = cli_json("convert", "raw", "-o", "shards", "--jobs", 1)
        assert (report["samples"], list(report["fields"])) == (right["samples"], list(right["fields"]))
        for field, planned in right["fields"].items():
            assert planned["dtype"] == "image" or report["fields"][field] == planned  # pixels are measured when read


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.slow
def test_plain_convert_gives_the_right_samples_or_refuses_with_their_command(name):
    known = KNOWN[name]
    build(known)
    found = inspected("raw")
    assert (found["samples"], shapes_of(found)) == (known.samples, sorted(known.shapes, key=repr))
    assert_converted_or_offered(name, found, found)
    assert found["doubt"] or ShardDataset("shards", split="all").splits == (known.splits or {})


@pytest.mark.parametrize("layouts", [KNOWN, PUBLIC], ids=["known layouts", "public sets"])
def test_four_in_five_convert_with_no_option(layouts):
    assert len(layouts.keys() - IN_DOUBT) >= 0.8 * len(layouts)


def test_a_reading_of_many_is_proved_on_a_few_and_counts_them_all(limits):
    limits(tried_units=8)
    for number in range(3):
        datasets = {f"g{n}/x": np.zeros((5 + n, 4, 3 + (n == 17)), "f8" if n == 11 else "f4") for n in range(20)}
        write(f"raw/{number}.h5", datasets | {f"g{n}/y": np.zeros(5 + n) for n in range(20)})
    found = inspected("raw")
    assert (found["samples"], found["segments"], found["sources"], found["coverage"]) == (870, 60, 3, 1)
    assert {as_suggested(reading).fields["x"].shape[-1] for reading in found["readings"]} == {None}


def test_coverage_is_the_share_of_the_bytes():
    write("a.h5", {"x": np.zeros((90, 8)), "y": np.zeros(90), "centres": np.zeros((10, 9))})
    assert inspected("a.h5")["readings"][0]["coverage"] == 0.9
    assert inspected("a.h5", "-f", "x[:, :4]")["readings"][0]["coverage"] == 0.4


def test_two_readings_that_are_close_are_called_so():
    write("a.h5", {f"part{n}": np.zeros((30 + n, 64)) for n in range(9)})
    write("b.h5", {"x": np.zeros((90, 8)), "y": np.zeros(90)})
    assert ["fit about equally well" in run("inspect", file).stdout for file in ("a.h5", "b.h5")] == [True, False]


def test_the_command_is_the_same_in_every_process():
    datasets = {f"s{s}/{name}": np.zeros(3) for s in range(3) for name in ("mean", "scale", "gain")}
    write(
        "a.h5",
        datasets | {f"s{s}/{n}/{name}": np.zeros((9 + n, 40)) for s in range(3) for n in range(4) for name in "xy"},
    )
    first, second = (cli("inspect", "a.h5", env=os.environ | {"PYTHONHASHSEED": seed}).stdout for seed in "12")
    assert first.count("--keep") > 6 and first == second


def test_a_file_with_no_reading_is_no_error():
    write("a.h5", {})
    found = inspected("a.h5")
    assert found["readings"] == [] and "no data" in found["problem"]


def test_plain_convert_prints_the_options_that_spell_its_reading_out():
    build(KNOWN["embeddings"], lambda name: name.translate(str.maketrans("0123456789", "ABCDEFGHIJ")))
    ds, printed = converted("raw")
    assert (len(ds), [field.shape for field in ds.fields.values()]) == (200, [(1024,)])
    assert (
        f"h5convert convert raw {printed.splitlines()[0].partition(', as with ')[2]} -o shards"
        == inspected("raw")["command_line"]
    )


def test_splits_within_groups_are_recorded():
    paths = [f"{site}/{split}/x" for site in "ab" for split in ("train", "test")]
    datasets = {path: np.full((60, 3), number) for number, path in enumerate(paths)}
    converted(write("a.h5", datasets), split="all")
    for split in ("train", "test"):
        theirs = np.concatenate([datasets[f"{site}/{split}/x"] for site in "ab"])
        equal(ShardDataset("shards", split=split).column("x"), theirs)


@pytest.mark.parametrize(
    "datasets",
    [{f"clip_{n}": np.zeros(50 + n * n) for n in range(3)}, {f"sample_{n}": np.zeros(50) for n in range(2)}],
    ids=["three clips", "two samples"],
)
def test_a_few_numbered_vectors_are_not_taken_for_columns_unasked(datasets):
    assert naming([refusal(write("a.h5", datasets))], f"{len(datasets)} samples", "--sample segment", "--root /")


def test_numbered_pairs_with_channels_first_are_samples():
    datasets = {f"{side}/cam{n}": np.full((3, k, k), n) for side, k in {"lr": 8, "hr": 16}.items() for n in range(9)}
    ds, _ = converted(write("a.h5", datasets))
    for side in ("lr", "hr"):
        equal(ds.column(f"{side}/cam"), [datasets[f"{side}/cam{n}"] for n in range(9)])


def test_a_row_of_labels_reaches_samples_that_are_wider_than_they_are_many():
    ds, _ = converted(write("a.h5", {"x": np.eye(5, 32), "label": np.arange(5.0)[None]}))
    equal(ds.column("x"), np.eye(5, 32))
    equal(ds.column("label"), range(5))


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return np.frombuffer(file.getvalue(), "u1")


def rows_of_files(file, images):
    ragged(file, "image", images)
    file["label"] = np.arange(len(images))


def padded_rows(file, images):
    file["image"] = [np.pad(image, (0, 999 - len(image))) for image in images]


def a_dataset_for_each(file, images):
    file.update({f"pictures/{number}": image for number, image in enumerate(images)})


@pytest.mark.parametrize("store", [rows_of_files, padded_rows, a_dataset_for_each])
def test_convert_and_inspect_both_read_image_files_as_pixels(store):
    pixels = (
        np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), "u1")
        // np.arange(1, 240, 20, dtype="u1")[:, None, None, None]
    )
    with h5py.File("a.h5", "w") as file:
        store(file, list(map(png, pixels)))
    found = inspected("a.h5")
    (name,) = (name for name, field in found["fields"].items() if field["dtype"].startswith("image"))
    assert ":image" in found["command_line"]
    for ds in (converted("a.h5", out="plain")[0], as_suggested(found)):
        assert list(ds.fields) == list(found["fields"])
        equal([sample[name] for sample in ds], pixels)


def vectors(numbers):
    """A few of these files look like the shards of a column, and many may as well be sounds."""
    values = np.add.outer(numbers, np.linspace(0, 1, 800))
    for number, vector in zip(numbers, values, strict=True):
        write(f"raw/{number}.h5", {"x": vector})
    return values


UPDATES = pytest.mark.parametrize("sources", [["raw"], []], ids=["the same command", "the output alone"])


@UPDATES
def test_an_output_keeps_its_reading_when_added_files_would_put_it_in_doubt(sources):
    before = vectors(range(3))
    assert len(converted("raw")[0]) == before.size
    added = vectors(range(3, 12))
    assert "about equally well" in run("convert", "raw", "-o", "fresh", code=2).stderr
    equal(converted(*sources)[0].column("x"), np.append(before, added))


@UPDATES
def test_an_output_keeps_its_reading_when_added_files_favour_another(sources):
    """Tables that happen to be square look like pictures, once there are several of them."""
    tables = np.random.default_rng(0).random((12, 32, 32))
    write("raw/0.h5", {"x": tables[0]})
    assert len(converted("raw")[0]) == 32
    for number in range(1, 12):
        write(f"raw/{number}.h5", {"x": tables[number]})
    assert len(converted("raw", out="fresh")[0]) == 12
    equal(converted(*sources)[0].column("x"), np.concatenate(tables))


@UPDATES
@pytest.mark.parametrize(("name", "shape"), [("data", (40, 16, 16)), ("y", (40,))], ids=["pictures", "labels"])
def test_an_update_is_refused_if_the_added_files_hold_the_targets(name, shape, sources):
    inputs, targets = np.random.default_rng(0).random((40, 16, 16)), np.random.default_rng(1).random(shape)
    write("raw/x_train.h5", {"data": inputs})
    converted("raw")
    write("raw/y_train.h5", {name: targets})
    message, found = refusal(*sources), inspected("raw")
    equal(ShardDataset("shards").column("data"), inputs)
    assert naming([message], "no longer fits", "y_train.h5")
    ds, _ = converted(*shlex.split(message.split("h5convert convert ")[1].splitlines()[0])[:-2])
    assert list(ds.fields) == list(found["fields"])
    equal(ds.column("data"), inputs)
    equal(ds.column("y"), targets)


def test_the_label_of_a_parent_group_reaches_each_of_its_patches():
    known = KNOWN["patches of events that have a label"]
    build(known)
    converted("raw")
    batch = ShardDataset("shards", fields=["_path", "magnitude"]).take(range(12))
    equal(batch["magnitude"], [known.attrs[path.split("/")[1]]["magnitude"] for path in batch["_path"]])


def test_the_label_of_a_parent_group_is_not_passed_over_when_its_patches_are_paired():
    with h5py.File("a.h5", "w") as file:
        for number in range(6):
            event = file.create_group(f"event_{number}")
            event.attrs["magnitude"] = 3.5 + number / 2
            event.update({f"{when}/{k}": np.ones((16, 16, 2)) for when in ("pre", "post") for k in range(4)})
    ds, printed = converted("a.h5")
    assert len(ds) == 24
    assert "magnitude" in ds.fields or naming(printed.splitlines(), "warning", "magnitude")


def test_a_series_that_one_station_lacks_is_named_and_kept_for_the_others():
    build(KNOWN["stations, of which one lacks a series"])
    ds, printed = converted("raw")
    assert set(ds.fields) == {"flow", "level"}
    assert naming(printed.splitlines(), "warning", "rain")
    kept = {each.path[1:]: len(each.arrays["rain"][:]) for each in ds.segments if "rain" in each.arrays}
    assert kept == {station: rows for station, rows in STATIONS.items() if station != "ford"}


def test_an_attribute_that_names_the_split_of_each_file_is_not_passed_over():
    splits = ["train"] * 9 + ["test"] * 3
    for number, split in enumerate(splits):
        write(f"raw/{number}.h5", {"image": np.zeros((32, 32, 3), "u1")}, {"split": split})
    ds, printed = converted("raw", split="all")
    assert ds.splits == {"train": 9, "test": 3} or "split" in ds.fields or naming(printed.splitlines(), "@split")


def test_a_trace_has_its_path_and_its_label_or_nan():
    build(KNOWN["traces in two nested groups"])
    as_suggested(inspected("raw"))
    batch = ShardDataset("shards", fields=["_path", "p"]).take(range(50))
    expected = {f"/{path}": 9.0 + n if n < 40 else np.nan for n, path in enumerate(TRACES)}
    np.testing.assert_equal(dict(zip(batch["_path"], batch["p"], strict=True)), expected)


def test_attributes_that_are_left_out_are_named():
    with h5py.File("a.h5", "w") as file:
        for number in range(12):
            file.create_dataset(f"t{number}", data=np.ones((60, 3))).attrs.update(
                {f"a{key}": number for key in range(20)}
            )
    assert "@a0" in inspected("a.h5")["warnings"][0]


def test_an_attribute_that_a_group_and_its_dataset_both_have_is_one_field():
    with h5py.File("a.h5", "w") as file:
        for number in range(12):
            dataset = file.create_dataset(f"g{number}/x@1", data=np.ones((32, 32)))
            dataset.attrs["label"] = dataset.parent.attrs["label"] = number
    equal(as_suggested(inspected("a.h5")).column("label"), range(12))


def path_and_x(sample):
    return {"x": sample["data"], "name": sample["_path"]}


def test_a_transform_may_ask_for_the_path():
    convert(write("a.h5", {"P1": [1], "Q2": [2]}), "out", root="*", transform=path_and_x)
    assert ShardDataset("out").column("name") == ["/P1", "/Q2"]


@pytest.mark.parametrize(
    "names",
    [
        ("ply_data_train0", "ply_data_val", "ply_data_test1"),
        ("Training/a", "valid/a", "TEST/a"),
        ("trainset", "dev-clean", "xtest"),
        ("test/train_1", "test/validation_1", "train/testing"),
    ],
    ids=str,
)
def test_a_split_comes_from_the_words_of_a_name(names):
    for number, name in enumerate(names):
        write(f"raw/{name}.h5", {"x": np.full((4, 6), number), "y": np.arange(4)})
    assert converted("raw", split="all")[0].splits == {"train": 4, "val": 4, "test": 4}
    for number, split in enumerate(["train", "val", "test"]):
        equal(ShardDataset("shards", split=split).column("x"), np.full((4, 6), number))
    ds, _ = converted("raw", "-f", "x", "-f", "split=@@split")
    assert ds.enums["split"] == {"train": 0, "val": 1, "test": 2}
    equal(ds.column("split"), ds.column("x")[:, 0])


@pytest.mark.parametrize("name", ["latest", "train_test", "values"])
def test_a_source_with_no_split_is_refused_by_name(name):
    for each in ("train", name):
        write(f"tests/test_1/{each}.h5", {"x": [1]})
    message = refusal("tests/test_1", "-f", "x", "-f", "split=@@split")
    assert f"{name}.h5" in message and "train.h5" not in message


@pytest.mark.parametrize(
    "image, mask",
    [
        ("img/image_{}", "mask/mask_{}"),
        ("p{}/scan_t1", "p{}/seg_t2"),
        ("a/2020_{:03}", "b/z500-{}"),
        ("train/x{}", "labels/train/Y{}"),
    ],
)
def test_files_are_paired_by_key_and_one_without_a_partner_is_named(image, mask):
    for pattern, name, numbers in ((image, "x", [1, 3, 4, 5, 10]), (mask, "y", [1, 2, 3, 4, 10])):
        for number in numbers:
            write(f"raw/{pattern.format(number)}.h5", {name: [number]})
    glob = mask.replace("{}", "*")
    options = ("raw", "-f", "x", "-f", f"y=raw/{glob}.h5::y")
    message = refusal(*options)
    assert image.format(5) in message and mask.format(2) in message
    ds, printed = converted(*options, "--skip-incomplete")
    assert image.format(5).rpartition("/")[2] in printed and mask.format(2) in printed
    assert ds.column("x").tolist() == ds.column("y").tolist() == [1, 3, 4, 10]
    write(f"raw/{mask.format(5)}.h5", {"y": [5]})
    assert converted(*options, "--skip-incomplete")[0].column("y").tolist() == [1, 3, 4, 5, 10]


def test_a_key_that_one_side_has_throughout_still_counts():
    for side, keys in {"x": ["p1_s1", "p1_s2"], "y": ["p1_s1", "p1_s2", "p0_s1"]}.items():
        for key in keys:
            write(f"{side}/{key}.h5", {side: [int(key[1] + key[4])]})
    assert converted("x", "-f", "x", "-f", "y=y/*.h5::y", "--skip-incomplete")[0].column("y").tolist() == [11, 12]


def test_names_that_share_no_key_pair_by_position_with_a_note():
    for number, name in enumerate(["ant", "bee"]):
        write(f"x/{name}.h5", {"x": [number]})
        write(f"y/{number}.h5", {"y": [number]})
    ds, printed = converted("x", "-f", "x", "-f", "y=y/*.h5::y")
    assert "share no key" in printed and ds.column("y").tolist() == [0, 1]


def test_the_folder_of_a_file_that_is_a_sample_becomes_a_field():
    for number in range(12):
        path = f"raw/{('train', 'test')[number % 2]}/{('cat', 'dog')[number // 6]}/{number}.h5"
        write(path, {"image": np.full((32, 32, 3), number // 6, "u1")})
    ds = as_suggested(inspected("raw"))
    kinds = [ds.enums["folder"][name] for name in ("cat", "dog")]
    equal(ds.column("folder"), np.take(kinds, ds.column("image")[:, 0, 0, 0]))
    assert ds.splits == {"train": 6, "test": 6}
