"""Bytes that are unusual read as their own library reads them, and bytes that are damaged never read as values."""

import io
import struct
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from PIL import Image
from support import write

from h5convert import H5ConvertError, ShardDataset, convert

X = np.arange(8 * 500, dtype="i4").reshape(8, 500)
NOISE = np.random.default_rng(0).integers(0, 256, (64, 64, 4), "u1")
EXIF = b"II*\0\x08" + bytes(40)
WEBPS = {
    "lossy": (NOISE[..., :3], {}),
    "lossless": (NOISE[..., :3], {"lossless": True}),
    "with alpha": (NOISE, {}),
    "with notes after the pixels": (NOISE[..., :3], {"exif": EXIF}),
}


def webp(pixels, options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "WEBP", **options)
    return file.getvalue()


def pillow(file):
    return np.asarray(Image.open(io.BytesIO(file)))


def in_padded_rows(folder, files):
    width = max(map(len, files)) + 10
    return write(folder / "a.h5", {"x": [np.frombuffer(file.ljust(width, b"\0"), "u1") for file in files]})


@pytest.mark.parametrize("link", [False, True])
@pytest.mark.parametrize("share", [0.5, 0.95])
@pytest.mark.parametrize("kind", WEBPS)
def test_a_cut_webp_in_a_padded_row_is_refused(tmp_path, kind, share, link):
    file = webp(*WEBPS[kind])
    source = in_padded_rows(tmp_path, [file, file[: int(share * len(file))]])
    with pytest.raises(H5ConvertError, match=r"row 1 .*cut short"):
        convert(source, tmp_path / "out", fields="x:image", link=link)


@pytest.mark.parametrize("options", [{"quality": 100}, {"lossless": True, "quality": 0, "method": 0}, {"exif": EXIF}])
def test_a_whole_webp_may_end_in_many_zeros(tmp_path, options):
    pixels = np.zeros((400, 400, 3), "u1")
    pixels[:64] = np.tile(NOISE[..., :3], (1, 7, 1))[:, :400]
    file = webp(pixels, options)
    assert file.endswith(bytes(12))
    convert(in_padded_rows(tmp_path, [file]), tmp_path / "out", fields="x:image")
    np.testing.assert_array_equal(ShardDataset(tmp_path / "out")[0]["x"], pillow(file))


def png(pixels, interlaced=False, notes=()):
    """Of 8 x 8 grey pixels. Pillow writes none that is interlaced."""
    passes = [(0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2), (1, 2, 0, 1)]
    parts = [pixels[y::down, x::across] for y, down, x, across in passes] if interlaced else [pixels]
    lines = b"".join(b"\0" + line.tobytes() for part in parts for line in part)
    header = b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 8, 0, 0, 0, interlaced)
    chunks = [header, *notes, b"IDAT" + zlib.compress(lines), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("options", [{"interlaced": True}, {"notes": [b"iCCP" + b"odd\0\0" + zlib.compress(bytes(9))]}])
def test_an_interlaced_png_or_one_with_an_odd_profile_reads_in_silence(tmp_path, caplog, capfd, options):
    file = png(NOISE[:8, :8, 0], **options)
    convert(in_padded_rows(tmp_path, [file]), tmp_path / "out", fields="x:image")
    np.testing.assert_array_equal(ShardDataset(tmp_path / "out")[0]["x"], pillow(file))
    assert (caplog.text, capfd.readouterr().err) == ("", "")


def flip(table, place, bit):
    numbers = np.load(table)
    numbers[place] ^= bit
    table.write_bytes(table.read_bytes()[: -numbers.nbytes] + numbers.tobytes())


@pytest.mark.parametrize("filters", [{}, {"shuffle": True}], ids=["plain", "shuffled"])
def test_a_flipped_bit_in_the_table_of_linked_chunks_is_refused(tmp_path, filters):
    convert(write(tmp_path / "a.h5", {"x": X}, chunks=(1, 500), **filters), tmp_path / "out", link=True)
    flip(next((tmp_path / "out").rglob("chunks/*.npy")), (2, 0), 4)
    with pytest.raises(H5ConvertError, match=r"chunks.*damaged"):
        ShardDataset(tmp_path / "out")[2]


def test_a_flipped_bit_in_the_table_of_a_shuffle_is_refused(tmp_path):
    convert(write(tmp_path / "a.h5", {"x": X}), tmp_path / "out", shuffle=True)
    flip(next((tmp_path / "out").rglob("source_index/*.npy")), 2, 1)
    with pytest.raises(H5ConvertError, match=r"source_index.*damaged"):
        ShardDataset(tmp_path / "out", "_row")[2]


def with_old_checksum(chunk):
    return chunk[:-4] + bytes(chunk[at] for at in (-3, -4, -1, -2))


def rewritten(path, filters, change):
    """A file whose stored chunks have each been changed."""
    with h5py.File(write(path, {"x": X}, chunks=(1, 500), **filters), "r") as file:
        chunks = [file["x"].id.read_direct_chunk((row, 0)) for row in range(len(X))]
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", X.shape, X.dtype, chunks=(1, 500), **filters)
        for row, (mask, chunk) in enumerate(chunks):
            dataset.id.write_direct_chunk((row, 0), change(chunk), mask)
    return path


ODD_CHUNKS = {
    "Fletcher-32 in the old byte order": ({"fletcher32": True}, with_old_checksum),
    "the same behind gzip": ({"fletcher32": True, "compression": "gzip"}, with_old_checksum),
    "Blosc and zeros": (hdf5plugin.Blosc(), lambda chunk: chunk + bytes(9)),
    "LZ4 and zeros": (hdf5plugin.LZ4(), lambda chunk: chunk + bytes(9)),
    "gzip and zeros": ({"compression": "gzip"}, lambda chunk: chunk + bytes(9)),
}


@pytest.mark.parametrize(("filters", "change"), ODD_CHUNKS.values(), ids=ODD_CHUNKS)
def test_linked_chunks_that_h5py_accepts_have_its_values(tmp_path, filters, change):
    source = rewritten(tmp_path / "a.h5", filters, change)
    convert(source, tmp_path / "out", link=True)
    with h5py.File(source) as file:
        np.testing.assert_array_equal(ShardDataset(tmp_path / "out").column("x"), file["x"])


@pytest.mark.parametrize(
    ("filters", "change"),
    [({"fletcher32": True}, lambda chunk: chunk[:-4] + chunk[:-5:-1]), (hdf5plugin.Blosc(), lambda chunk: chunk[:-9])],
    ids=["a checksum that is reversed", "Blosc cut short"],
)
def test_linked_chunks_that_are_damaged_are_refused(tmp_path, filters, change):
    convert(rewritten(tmp_path / "a.h5", filters, change), tmp_path / "out", link=True)
    with pytest.raises(H5ConvertError, match="damaged"):
        ShardDataset(tmp_path / "out").column("x")
