"""Image fields give the pixels that Pillow gives, wherever a field can serve."""

import io
import itertools
import json
import struct
import sys
import zlib

import h5py
import imagecodecs
import numpy as np
import pytest
from PIL import Image
from support import cli_json, invoke, write
from torch.utils.data import DataLoader

from h5convert import Concat, H5ConvertError, Patches, ShardDataset, ShardLoader, Windows, convert, pad_collate
from h5convert.format import images

# The format, the mode that is saved, the mode that it shows, and Pillow's options.
KINDS = {
    "jpeg": ("JPEG", "RGB", "RGB", {}),
    "grey jpeg": ("JPEG", "L", "L", {}),
    "progressive": ("JPEG", "RGB", "RGB", {"progressive": True, "subsampling": 1}),
    "cmyk": ("JPEG", "CMYK", "RGB", {}),
    "png": ("PNG", "RGB", "RGB", {}),
    "grey png": ("PNG", "L", "L", {}),
    "grey and alpha": ("PNG", "LA", "LA", {}),
    "rgba": ("PNG", "RGBA", "RGBA", {}),
    "16 bits": ("PNG", "I;16", "I;16", {}),
    "1 bit": ("PNG", "1", "L", {}),
    "palette": ("PNG", "P", "RGB", {}),
    "clear palette": ("PNG", "P", "RGBA", {"transparency": 3}),
    "clear grey": ("PNG", "L", "LA", {"transparency": 90}),
    "webp": ("WEBP", "RGB", "RGB", {}),
    "lossless webp": ("WEBP", "RGBA", "RGBA", {"lossless": True}),
}


def picture(rng, height, width, channels=3):
    ramp = np.add.outer(np.linspace(0, 90, height), np.linspace(0, 90, width))[..., None]
    return (ramp + rng.integers(60, size=channels) + rng.integers(12, size=(height, width, channels))).astype("u1")


def encoded(rng, height=24, width=32, kind="jpeg"):
    format, mode, _, options = KINDS[kind]
    image = Image.fromarray(picture(rng, height, width, 4))
    if mode == "I;16":
        image = Image.fromarray(rng.integers(1 << 16, size=(height, width), dtype="u2"))
    file = io.BytesIO()
    (image if mode in ("RGBA", "LA", "I;16") else image.convert("RGB")).convert(mode).save(file, format, **options)
    return file.getvalue()


def pillow(file, mode="RGB"):
    return np.asarray(Image.open(io.BytesIO(file)).convert(mode))


def save(path, files, layout="variable", **others):
    longest = max(map(len, files)) + 7
    with h5py.File(path, "w") as file:
        if layout == "variable":
            dataset = file.create_dataset("x", (len(files),), h5py.vlen_dtype("u1"))
            for row, each in enumerate(files):
                dataset[row] = np.frombuffer(each, "u1")
        elif layout == "text":
            file["x"] = np.array(files, f"S{longest}")
        elif layout == "opaque":
            file["x"] = np.array([each.ljust(longest, b"\0") for each in files], f"V{longest}")
        else:
            rows = np.array([np.frombuffer(each.ljust(longest, b"\0"), "u1") for each in files])
            file.create_dataset("x", data=rows, **({"compression": "gzip"} if layout == "gzip" else {}))
        file.update(others)
    return path


def assert_all_equal(values, expected):
    assert len(values) == len(expected)
    for value, each in zip(values, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(value), each, strict=True)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("seed, kind", list(enumerate(KINDS)))
@pytest.mark.slow
def test_pixels_equal_those_of_pillow(tmp_path, out, seed, kind):
    rng = np.random.default_rng(seed)
    for layout in ("variable", "padded", "gzip", "text", "opaque"):
        sizes = rng.integers(1, 40, (9, 2))
        sizes[:, rng.random(2) < 0.5] = rng.integers(1, 40)
        files = [encoded(rng, *size, kind) for size in sizes.tolist()]
        convert(save(tmp_path / "a.h5", files, layout), out, fields="x:image", shard_size=2000, jobs=1)
        expected = [pillow(file, KINDS[kind][2]) for file in files]
        dataset = ShardDataset(out)
        shape = tuple(
            sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*map(np.shape, expected), strict=True)
        )
        assert dataset.fields["x"] == (expected[0].dtype, shape)
        assert_all_equal(dataset.take([8, 0, 3, 3])["x"], [expected[row] for row in (8, 0, 3, 3)])
        assert_all_equal([sample["x"] for sample in dataset], expected)
        assert ShardDataset(out, decode_images=False).column("x") == files


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_colour_keeps_its_16_bits(tmp_path, rng, channels):
    pixels = rng.integers(1 << 16, size=(3, 5, 7, channels), dtype="u2")
    convert(save(tmp_path / "a.h5", list(map(imagecodecs.png_encode, pixels))), tmp_path / "out", fields="x:image")
    assert_all_equal(ShardDataset(tmp_path / "out").column("x"), pixels)


@pytest.mark.parametrize("kind", ["jpeg", "cmyk", "png", "rgba", "webp", "grey jpeg"])
def test_bgr_swaps_red_and_blue(tmp_path, rng, kind):
    file = encoded(rng, kind=kind)
    convert(save(tmp_path / "a.h5", [file]), tmp_path / "out", fields="x:image-bgr")
    expected = pillow(file, KINDS[kind][2])
    if expected.ndim == 3:
        expected = expected[..., [2, 1, 0, 3][: expected.shape[2]]]
    assert_all_equal(ShardDataset(tmp_path / "out").column("x"), [expected])


@pytest.mark.parametrize(
    "kinds, mode", [(["grey jpeg", "jpeg", "cmyk", "grey png"], "RGB"), (["jpeg", "grey and alpha", "webp"], "RGBA")]
)
def test_mixed_kinds_read_as_the_widest(tmp_path, rng, kinds, mode):
    files = [encoded(rng, kind=kind) for kind in kinds]
    done = invoke("convert", save(tmp_path / "a.h5", files), "-o", tmp_path / "out", "-f", "x:image", "--shard-size", 1)
    assert f"all read as {mode}" in done.stderr
    assert_all_equal(ShardDataset(tmp_path / "out").column("x"), [pillow(file, mode) for file in files])


def test_an_update_that_brings_colour_and_another_size_keeps_the_old_shards(tmp_path, rng):
    (tmp_path / "raw").mkdir()
    files = [encoded(rng, kind="grey jpeg"), encoded(rng, 9, 32)]
    options = {"fields": "x:image", "shard_size": 1, "stats": "x"}
    save(tmp_path / "raw/1.h5", files[:1])
    assert convert(tmp_path / "raw", tmp_path / "out", **options).fields["x"]["shape"] == [24, 32]
    save(tmp_path / "raw/2.h5", files[1:])
    report = convert(tmp_path / "raw", tmp_path / "out", **options)
    assert (report.shards_reused, report.fields["x"]["shape"]) == (1, [None, 32, 3])
    dataset = ShardDataset(tmp_path / "out")
    assert_all_equal(dataset.column("x"), list(map(pillow, files)))
    assert dataset.stats["x"]["count"] == (24 + 9) * 32 * 3
    assert convert(tmp_path / "raw", tmp_path / "out", **options).fields == report.fields


def test_images_serve_in_loaders_views_and_statistics(tmp_path, out, rng):
    files = [encoded(rng) for _ in range(12)]
    pixels = np.array(list(map(pillow, files)))
    source = save(tmp_path / "a.h5", files, "padded", label=np.arange(12))
    convert(source, out, fields=["x:image", "label"], stats="x:-1", shard_size=3000)
    dataset = ShardDataset(out)
    for loader in (ShardLoader(dataset, 5), ShardLoader(dataset, 5, workers=1), DataLoader(dataset, 5, num_workers=1)):
        for batch in loader:
            assert_all_equal(batch["x"], pixels[batch["label"]])
    np.testing.assert_array_equal(Windows(dataset, 3, pad="edge")[10]["x"], pixels[[10, 11, 11]])
    patch = Patches(dataset, (8, 5, 3))[1234]
    top, left, _ = patch["_corner"]
    np.testing.assert_array_equal(patch["x"], pixels[patch["label"], top : top + 8, left : left + 5])
    np.testing.assert_allclose(dataset.stats["x"]["std"], pixels.std((0, 1, 2)))
    np.testing.assert_allclose(dataset.select([2, 5]).compute_stats("x")["mean"], pixels[[2, 5]].mean())
    assert cli_json("verify", out, "--source")["ok"]
    assert cli_json("show", out)["shown"][0]["fields"]["x"]["shape"] == [24, 32, 3]
    assert json.loads((out / "manifest.json").read_text())["features"] == ["images"]


def test_mixed_sizes_are_padded_and_measured_without_decoding(tmp_path, out, rng, monkeypatch):
    files = [encoded(rng, height, width) for height, width in [(5, 9), (8, 4), (2, 2)]]
    convert(save(tmp_path / "a.h5", files), out, fields="x:image")
    (batch,) = ShardLoader(ShardDataset(out), 3, shuffle=False, collate_fn=pad_collate)
    expected = [np.pad(each, [(0, 8 - len(each)), (0, 9 - each.shape[1]), (0, 0)]) for each in map(pillow, files)]
    assert_all_equal(batch["x"], expected)
    monkeypatch.delattr(images, "decode_into")
    assert ShardDataset(out).lengths("x").tolist() == [5, 8, 2]
    assert len(Patches(ShardDataset(out), (2, 2, 3))) == 4 * 8 + 7 * 3 + 1


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_episode_of_images_is_one_sample(tmp_path, out, rng, shuffle):
    (tmp_path / "raw").mkdir()
    clips = [[encoded(rng, height) for _ in range(length)] for length, height in [(3, 8), (5, 16)]]
    for number, files in enumerate(clips):
        save(tmp_path / f"raw/{number}.h5", files, "padded")
    convert(tmp_path / "raw", out, fields="x:image", sample="segment", ragged=True, shuffle=shuffle)
    dataset = ShardDataset(out)
    assert dataset.fields["x"].shape == (None, None, 32, 3)
    assert_all_equal(
        dataset.column("x"), [np.array(list(map(pillow, clips[at]))) for at in dataset.column("_source_index")]
    )
    assert cli_json("verify", out, "--source")["ok"]


def test_a_dataset_for_each_image(tmp_path, rng):
    files = [encoded(rng) for _ in range(30)]
    source = write(tmp_path / "a.h5", {f"train/{at}.jpg": np.frombuffer(file, "u1") for at, file in enumerate(files)})
    invoke(*cli_json("inspect", source)["command"], "-o", tmp_path / "out")
    assert_all_equal(ShardDataset(tmp_path / "out").column("data"), list(map(pillow, files)))


def halved(sample):
    return {"small": sample["x"][::2, ::2]}


def test_a_transform_gets_pixels_and_its_result_can_be_encoded(tmp_path, out, rng):
    files = [encoded(rng) for _ in range(5)]
    source = save(tmp_path / "a.h5", files)
    for cast, order in {"image": slice(None), "image-bgr": slice(None, None, -1)}.items():
        convert(source, out, fields=f"x:{cast}", transform=halved, codec="small=png", jobs=1)
        assert_all_equal(ShardDataset(out).column("small"), [pillow(file)[::2, ::2, order] for file in files])
    convert(source, out, fields="x:image", transform=halved, codec="small=jpeg", jobs=1)
    assert cli_json("verify", out, "--source", "--transform", f"{__file__}:halved")["ok"]


def test_images_stream_from_a_bucket(s3, bucket, tmp_path, rng):
    (tmp_path / "raw").mkdir()
    files = [encoded(rng, 100, 100, "png") for _ in range(40)]
    save(tmp_path / "raw/a.h5", files, "padded")
    s3.upload(tmp_path / "raw", f"{bucket}/raw")
    convert(f"{bucket}/raw", f"{bucket}/out", fields="x:image", jobs=1)
    for batch in ShardLoader(ShardDataset(f"{bucket}/out", ["x", "_index"], cache=tmp_path), 8, shuffle="stream"):
        assert_all_equal(batch["x"], [pillow(files[row]) for row in batch["_index"]])


@pytest.mark.parametrize("attrs, cast", [({}, "image"), ({"compress": True}, "image-bgr")])
def test_inspect_suggests_the_type_and_foresees_the_size(tmp_path, rng, attrs, cast):
    stored = 0
    for number in range(2):
        files = [encoded(rng, 120, 160) for _ in range(40)]
        stored += sum(map(len, files))
        rows = np.array([np.frombuffer(file.ljust(9000 + number, b"\0"), "u1") for file in files])
        datasets = {"observations/images/top": rows, "action": np.zeros((40, 2)), "compress_len": np.zeros((1, 40))}
        write(tmp_path / f"raw/episode_{number}.hdf5", datasets, attrs)
    found = cli_json("inspect", tmp_path / "raw")
    assert f"observations/images/top:{cast}" in found["command"] and "--ragged" not in found["command"]
    assert found["disk"]["npy"] == pytest.approx(stored, rel=0.1)
    report = cli_json(*found["command"], "-o", tmp_path / "out")
    assert report["fields"]["observations/images/top"]["shape"] == [120, 160, 3]
    assert sum(path.stat().st_size for path in (tmp_path / "out/observations").rglob("*.npy")) < 1.02 * stored


def huge_png():
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(9))) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    "fault, layout",
    [
        *itertools.product(["jpeg", "progressive", "cmyk", "png", "foreign", "empty", "huge"], ["variable", "padded"]),
        ("webp", "variable"),
    ],
)
def test_a_bad_image_is_named(tmp_path, rng, fault, layout):
    special = {
        "foreign": (b"GIF89a" * 9, "no JPEG"),
        "empty": (b"", "is empty"),
        "huge": (huge_png(), "60,000 x 60,000"),
    }
    bad, cause = special.get(fault) or (encoded(rng, 64, 64, fault)[:-80], "cut short")
    source = save(tmp_path / "a.h5", [encoded(rng), encoded(rng), bad], layout)
    with pytest.raises(H5ConvertError, match=rf"a\.h5: /x: row 2 of the field 'cam' .*{cause}"):
        convert(source, tmp_path / "out", fields="cam=x:image")


def test_damage_inside_an_image_is_named_when_it_is_read_and_not_before(tmp_path, rng):
    files = [encoded(rng, 64, 64) for _ in range(3)]
    files[1] = files[1][:-200] + b"\xff\xd9"
    convert(save(tmp_path / "a.h5", files), tmp_path / "out", fields="cam=x:image")
    dataset = ShardDataset(tmp_path / "out")
    assert_all_equal(dataset.take([0, 2])["cam"], [pillow(files[0]), pillow(files[2])])
    for read in (lambda: dataset[1], lambda: Patches(dataset, (64, 64, 3))[1]):
        with pytest.raises(H5ConvertError, match=r"'cam' from a\.h5, row 1 is cut short"):
            read()


def test_what_cameras_add_to_a_jpeg_is_forgiven(tmp_path, rng):
    file = encoded(rng)
    files = [file + b"a maker's note", file.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)]
    convert(save(tmp_path / "a.h5", files), tmp_path / "out", fields="x:image")
    assert_all_equal(ShardDataset(tmp_path / "out").column("x"), [pillow(file)] * 2)


def test_images_that_make_no_array_are_refused(tmp_path, rng):
    source = save(tmp_path / "a.h5", [encoded(rng, kind="grey png"), encoded(rng, kind="16 bits")])
    with pytest.raises(H5ConvertError, match="8 bits and of 16"):
        convert(source, tmp_path / "out", fields="x:image")
    source = save(tmp_path / "a.h5", [encoded(rng, 8), encoded(rng, 9)])
    with pytest.raises(H5ConvertError, match="several sizes"):
        convert(source, tmp_path / "out", fields="x:image", sample="segment")


def test_a_missing_decoder_is_named(tmp_path, rng, monkeypatch):
    convert(save(tmp_path / "a.h5", [encoded(rng)]), tmp_path / "out", fields="x:image")
    images._library.cache_clear()
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(H5ConvertError, match=r"simplejpeg.*h5convert\[images\]"):
        ShardDataset(tmp_path / "out")[0]
    assert isinstance(ShardDataset(tmp_path / "out", decode_images=False)[0]["x"], bytes)


@pytest.mark.parametrize(
    "seed, shape",
    list(
        enumerate(
            [(9, 7), (9, 7, 1), (9, 7, 2), (9, 7, 3), (9, 7, 4), (3, 9, 7), (1, 9, 7), (5, 9, 7), (2, 3, 9, 7), (1, 1)]
        )
    ),
)
def test_png_gives_back_the_source(tmp_path, out, seed, shape):
    rng = np.random.default_rng(seed)
    values = rng.integers(1 << 16, size=(7, *shape)).astype(rng.choice(["u1", "u2", ">u2"]))
    convert(
        write(tmp_path / "a.h5", {"x": values}), out, codec={"x": "png"}, shard_size=600, shuffle=seed % 3 == 0, jobs=1
    )
    dataset = ShardDataset(out)
    assert dataset.fields["x"].shape == shape
    np.testing.assert_array_equal(dataset.column("x"), values[dataset.column("_source_index")])
    patch = Patches(dataset, (1, 1))[len(values) - 1]
    sample = values[dataset.column("_source_index")[(len(values) - 1) // (shape[-1] * shape[-2])]]
    np.testing.assert_array_equal(patch["x"][..., 0, 0], sample[(..., *patch["_corner"])])


@pytest.mark.parametrize("codec", ["png", "jpeg:95"])
def test_ragged_pixels_are_encoded(tmp_path, out, rng, codec):
    values = [picture(rng, *size).transpose(2, 0, 1) for size in [(20, 30), (33, 8), (16, 16)]]
    source = write(tmp_path / "a.h5", {f"all/{at}": each for at, each in enumerate(values)})
    convert(source, out, root="all/*", sample="segment", ragged=True, codec=f"data={codec}")
    for stored, each in zip(ShardDataset(out).column("data"), values, strict=True):
        np.testing.assert_allclose(stored, each, atol=0 if codec == "png" else 20)
    assert cli_json("verify", out, "--source")["ok"]


def test_jpeg_reports_its_loss_and_verify_still_catches_a_wrong_image(tmp_path, out, rng):
    values = np.array([picture(rng, 32, 32) for _ in range(6)])
    source = write(tmp_path / "a.h5", {"x": values})
    assert "PSNR" in invoke("convert", source, "-o", out, "--codec", "x=JPG:80", "--shard-size", "8k").stdout
    decoded = np.array(list(map(pillow, ShardDataset(out, decode_images=False).column("x"))))
    np.testing.assert_array_equal(ShardDataset(out).column("x"), decoded)
    worst = 10 * np.log10(255**2 / np.square(decoded - values.astype(float)).mean((1, 2, 3)).max())
    again = convert(out=out)
    assert again.up_to_date and again.fields["x"]["worst_psnr"] == pytest.approx(worst, abs=0.01)
    assert "but for what JPEG loses in x" in invoke("verify", out, "--source").stdout
    with h5py.File(source, "r+") as file:
        file["x"][4, :4, :4] += 9
    assert "row 4 differs" in cli_json("verify", out, "--source", code=1)["problems"][0]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"codec": "png"}, "Name it"),
        ({"codec": "X=png"}, "no such field.*'x'"),
        ({"codec": "depth=jpeg"}, "takes pixels of uint8"),
        ({"codec": "rgba=jpeg"}, "1 or 3 channels"),
        ({"codec": "x=jpeg:101"}, "from 1 to 100"),
        ({"codec": ["x=png", "x=jpeg"]}, "twice"),
        ({"codec": "x=zstd"}, "--format zarr"),
        ({"fields": "depth:image"}, "--codec depth=png"),
        ({"fields": "x:image"}, "--codec x=png"),
        ({"chunk_shape": "rgba=32,32", "format": "zarr"}, "looks like channels.*32,32,4"),
    ],
)
def test_a_codec_that_cannot_be_is_refused(tmp_path, options, message):
    datasets = {"x": np.zeros((2, 8, 8), "u1"), "depth": np.zeros((2, 8, 8)), "rgba": np.zeros((2, 8, 8, 4), "u1")}
    with pytest.raises(H5ConvertError, match=message):
        convert(write(tmp_path / "a.h5", datasets), tmp_path / "out", **options)


def test_a_jpeg_of_12_bits_is_refused_while_converting(tmp_path, rng):
    deep = bytes(imagecodecs.jpeg8_encode(picture(rng, 16, 16).astype("u2") * 16, bitspersample=12))
    with pytest.raises(H5ConvertError, match=r"row 1 .* rare kind"):
        convert(save(tmp_path / "a.h5", [encoded(rng), deep]), tmp_path / "out", fields="x:image")


def test_an_empty_sample_cannot_be_encoded(tmp_path):
    source = write(tmp_path / "a.h5", {"all/0": np.ones((9, 8), "u1"), "all/1": np.ones((0, 8), "u1")})
    with pytest.raises(H5ConvertError, match="0 x 8 pixels"):
        convert(source, tmp_path / "out", root="all/*", sample="segment", ragged=True, codec="data=png")


def test_joining_8_bits_to_16_is_refused_unless_accepted(tmp_path, rng):
    kinds = ("grey png", "16 bits")
    for kind in kinds:
        convert(save(tmp_path / f"{kind}.h5", [encoded(rng, kind=kind)]), tmp_path / kind, fields="x:image")
    narrow, wide = (ShardDataset(tmp_path / kind) for kind in kinds)
    with pytest.raises(H5ConvertError, match=r"of 8 and of 16 bits.*accept=\['x'\]"):
        narrow + wide
    joined = Concat([narrow, wide], accept=["x"])
    np.testing.assert_equal([sample["x"] for sample in joined], [narrow[0]["x"], wide[0]["x"]])


def test_inspect_foresees_the_size_of_values_of_any_length(tmp_path, rng):
    source = save(tmp_path / "a.h5", [rng.bytes(rng.integers(9000, 11_000)) for _ in range(200)])
    assert cli_json("inspect", source)["disk"] == pytest.approx({"npy": 2e6, "zarr": 2e6}, rel=0.1)
