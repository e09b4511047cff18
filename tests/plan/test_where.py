"""--where: only the segments that pass are converted."""

import operator

import h5py
import numpy as np
import pytest
from support import cli_json, invoke, write

from h5convert import H5ConvertError, H5ConvertWarning, ShardDataset, convert

OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def episodes(path, values, name="v", as_dataset=False, **options):
    """A group for each value. The rows of its `x` hold its number."""
    with h5py.File(path, "w") as file:
        for number, value in enumerate(values):
            group = file.create_group(f"ep{number}")
            group["x"] = np.full((3 + number % 2, 2), number)
            if value is not None and as_dataset:
                group.create_dataset(name, data=value, **options)
            elif value is not None:
                group.attrs.create(name, value, **options)
    return path


def kept(out):
    return list(dict.fromkeys(ShardDataset(out).column("x")[:, 0].tolist()))


@pytest.mark.parametrize("seed", range(12))
def test_conditions_keep_what_numpy_keeps(tmp_path, seed, tuning):
    rng = np.random.default_rng(seed)
    dtype = rng.choice(["u1", ">i4", "f4", "f8"])
    values = (rng.integers(0, 6, 14) * (0.1 if "f" in dtype else 1)).astype(dtype)
    subject = rng.choice(["@v", "v"])
    signs, bounds = rng.choice(list(OPERATORS), 2), rng.choice(values, 2)
    where = [f"{subject} {sign} {bound!s}" for sign, bound in zip(signs, bounds, strict=True)]
    passes = OPERATORS[signs[0]](values, bounds[0]) & OPERATORS[signs[1]](values, bounds[1])
    source = episodes(tmp_path / "a.h5", values, as_dataset=subject == "v")

    if not passes.any():
        with pytest.raises(H5ConvertError, match="no segment passes"):
            convert(source, tmp_path / "out", root="ep*", where=where)
        return
    report = convert(source, tmp_path / "out", root="ep*", where=where)

    assert kept(tmp_path / "out") == np.flatnonzero(passes).tolist()
    assert (report.segments, report.filtered) == (passes.sum(), (~passes).sum())


@pytest.mark.parametrize(
    ("values", "where", "expected"),
    [
        ([True, False, True], "@v", [0, 2]),
        ([True, False, True], "@v == False", [1]),
        ([1.0, np.nan, 0.0], "@v", [0]),
        (["True", "false", "YES", "0"], "@v", [0, 2]),
        (["quake", "noise", "blast"], "@v == quake", [0]),
        ([np.bytes_("quake "), np.bytes_("noise")], "@v='quake'", [0]),
        (["quake", "noise", "blast"], "@v in quake, blast", [0, 2]),
        (["a, b", "a"], '@v in ["a, b"]', [0]),
        (["9", "10", ""], "@v >= 9.5", [1]),
        (["2019-12-31 23:00", "2020-01-01T01:00"], "@v < 2020-01-01", [0]),
        ([2**62 + 1, 2**62], f"@v == {2**62 + 1}", [0]),
        ([np.uint8(1), np.uint8(200)], "@v > -1", [0, 1]),
        ([[4], [5]], "@v == 5", [1]),
        ([[0, 1], [1, 0]], "@v[-1]", [0]),
    ],
)
def test_values_as_people_store_them(tmp_path, values, where, expected):
    convert(episodes(tmp_path / "a.h5", values), tmp_path / "out", root="ep*", where=where)

    assert kept(tmp_path / "out") == expected


def test_an_enum_goes_by_name_or_number(tmp_path):
    source = episodes(tmp_path / "a.h5", [0, 1, 2], as_dataset=True, dtype=h5py.enum_dtype({"a": 0, "b": 1, "c": 2}))

    convert(source, tmp_path / "out", root="ep*", where=["v != a", "v < 2"])

    assert kept(tmp_path / "out") == [1]


def test_another_letter_case_is_named(tmp_path):
    with pytest.warns(H5ConvertWarning, match="tells 'Quake' from 'quake'"):
        convert(episodes(tmp_path / "a.h5", ["quake", "Quake"]), tmp_path / "out", root="ep*", where="@v == quake")


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("@sucess", r"ep0.*Its attributes and scalars are @v"),
        ("x > 0", r"ep0/x has the shape \(3, 2\).*ds\.select"),
        ("@v == 7", r"no segment passes '@v == 7': v is 1, v is 2"),
        ("@v == high", "its values are numbers, and 'high' is none"),
        ("@v > 1 and @v < 3", "give --where again"),
        ("__import__('os').getpid()", "is none of NAME"),
    ],
)
def test_a_condition_that_does_not_fit_is_refused(tmp_path, where, message):
    with pytest.raises(H5ConvertError, match=f"(?s){message}"):
        convert(episodes(tmp_path / "a.h5", [1, 2]), tmp_path / "out", root="ep*", where=where)


def test_a_segment_without_the_value_is_refused_or_recorded(tmp_path):
    source = episodes(tmp_path / "a.h5", [1, None, 0])
    with pytest.raises(H5ConvertError, match=r"ep1.*--skip-incomplete"):
        convert(source, tmp_path / "out", root="ep*", where="@v")

    with pytest.warns(H5ConvertWarning, match="ep1"):
        report = convert(source, tmp_path / "out", root="ep*", where="@v", skip_incomplete=True)

    assert (kept(tmp_path / "out"), report.filtered, len(report.skipped)) == ([0], 1, 1)


def test_what_is_left_out_is_not_read(tmp_path):
    source = episodes(tmp_path / "a.h5", [1, 0])
    with h5py.File(source, "a") as file:
        del file["ep1/x"]
        damaged = file.create_dataset("ep1/x", (4, 9), "f4", chunks=(4, 9), compression="gzip")
        damaged.id.write_direct_chunk((0, 0), b"no gzip")

    convert(source, tmp_path / "out", root="ep*", where="@v")

    assert kept(tmp_path / "out") == [0]


@pytest.mark.parametrize("sample", ["row", "segment"])
@pytest.mark.parametrize("rule", ["axis", "lengths:/n"])
@pytest.mark.parametrize("link", [False, True])
def test_episodes_inside_arrays(tmp_path, rule, sample, link, tuning):
    rng = np.random.default_rng(0)
    xs, goods = rng.random((3, 9, 4, 2)), rng.random((3, 9)) < 0.5
    goods[1] = False
    for number, (x, good) in enumerate(zip(xs, goods, strict=True)):
        stored = x if rule == "axis" else x.reshape(-1, 2)
        write(tmp_path / f"in/{number}.h5", {"x": stored, "good": good, "first": x[:, 0, 0], "n": np.full(9, 4)})
    options = {"segments": rule, "sample": sample, "fields": ["x", "first"], "link": link}

    report = convert(tmp_path / "in", tmp_path / "out", where="good", **options)

    ds = ShardDataset(tmp_path / "out")
    np.testing.assert_array_equal(np.reshape(ds.column("x"), (-1, 4, 2)), xs[goods])
    np.testing.assert_array_equal(ds.column("first"), xs[goods][:, 0, 0].repeat(4 if sample == "row" else 1))
    assert (report.segments, report.filtered) == (goods.sum(), (~goods).sum())
    assert [segment.file for segment in ds.segments] == [f"{number}.h5" for number in np.nonzero(goods)[0]]
    invoke("verify", tmp_path / "out", "--source")


def test_a_value_for_each_row_of_episodes_is_refused(tmp_path):
    source = write(tmp_path / "a.h5", {"x": np.arange(6), "n": [2, 4]})

    with pytest.raises(H5ConvertError, match=r"6 values for 2 episodes.*ds\.select"):
        convert(source, tmp_path / "out", segments="lengths:n", where="x > 1")


def test_it_is_a_build_step(tmp_path):
    for number in range(3):
        write(tmp_path / f"in/{number}.h5", {"x": np.full((4, 2), number)}, {"success": number != 1})
    command = ["convert", tmp_path / "in", "-o", tmp_path / "out", "--where", "@success"]

    assert "1 more left out by --where" in (done := invoke(*command)).stdout + done.stderr
    again = cli_json(*command)
    assert (again["up_to_date"], again["filtered"], again["sources"]) == (True, 1, 2)
    assert cli_json("info", tmp_path / "out")["filtered"] == 1

    write(tmp_path / "in/1.h5", {"x": np.full((4, 2), 1)}, {"success": True})
    invoke(*command, "--check", code=1)
    assert cli_json(*command)["filtered"] == 0
    assert kept(tmp_path / "out") == [0, 1, 2]


def test_inspect_keeps_the_condition_in_its_command(tmp_path):
    source = episodes(tmp_path / "a.h5", [1, 0, 1, 1, 0, 1])

    text = invoke("inspect", source, "--where", "@v").stdout

    assert "--where @v" in text
    assert "--where leaves out 2 segments" in text
    assert "--skip-bad" not in text


@pytest.mark.parametrize(
    ("segments", "shape", "crop"), [("ends:done", (9,), "[-1]"), ("ends:done", (9,), "[-1:]"), ("axis", (3, 3), "[-1]")]
)
def test_a_crop_is_not_taken_for_one_in_each_episode(tmp_path, segments, shape, crop):
    arrays = {"rewards": np.arange(9).reshape(shape), "done": (np.arange(9) % 3 == 2).reshape(shape)}
    source = write(tmp_path / "a.h5", arrays)
    with pytest.raises(H5ConvertError, match="not in each episode"):
        convert(source, tmp_path / "out", segments=segments, where=[f"rewards{crop} > 4"])


def test_stacked_episodes_are_chosen_by_their_last_step(tmp_path):
    source = write(tmp_path / "a.h5", {"rewards": np.arange(9).reshape(3, 3)})
    convert(source, tmp_path / "out", segments="axis", where=["rewards[:, -1] > 4"])
    assert ShardDataset(tmp_path / "out").column("rewards").tolist() == [3, 4, 5, 6, 7, 8]


def test_another_spelling_of_a_time_is_named(tmp_path):
    source = episodes(tmp_path / "a.h5", ["2021-01-01T00:00:00Z", "2021-01-01"])
    with pytest.warns(H5ConvertWarning, match="tells '2021-01-01T00:00:00Z' from '2021-01-01'"):
        convert(source, tmp_path / "out", root="ep*", where=["@v == 2021-01-01"])
    assert kept(tmp_path / "out") == [1]
