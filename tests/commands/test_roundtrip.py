"""Whatever was written comes back, however it was stored and however it is converted."""

import random

import h5py
import numpy as np
import pytest
from h5py import h5p
from support import published, write

from h5convert import ShardDataset, convert

pytestmark = pytest.mark.slow

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
FILTERS = {
    "deflate": lambda plist: plist.set_deflate(1),
    "shuffle": lambda plist: plist.set_shuffle(),
    "fletcher32": lambda plist: plist.set_fletcher32(),
}


def seeds(count, tiny):
    """Run a test with this many seeds as shipped, and with the first few again with tiny blocks."""
    cases = [(seed, "default") for seed in range(count)] + [(seed, "tiny") for seed in range(tiny)]
    return pytest.mark.parametrize(("seed", "tuning"), cases, indirect=["tuning"])


def random_values(rng, shape, dtype):
    """Any bit pattern, NaNs included; or few patterns, so that compression has an effect."""
    most = 2 if dtype.kind == "b" else rng.choice([3, 256])
    bits = np.random.default_rng(rng.getrandbits(32)).integers(most, size=(*shape, dtype.itemsize), dtype="u1")
    return bits.view(dtype).reshape(shape)


def store(rng, file, name, values):
    """Store values in a random layout and byte order."""
    values = values.byteswap().view(values.dtype.newbyteorder()) if rng.random() < 0.4 else values
    if rng.random() < 0.2:
        file.create_dataset(name, data=values)
        return
    plist = h5p.create(h5p.DATASET_CREATE)
    for each in rng.sample(sorted(FILTERS), rng.randint(0, 3)):
        FILTERS[each](plist)
    maxshape = tuple(None if rng.random() < 0.3 or not size else size for size in values.shape)
    chunks = tuple(rng.randint(1, limit or size + 3) for size, limit in zip(values.shape, maxshape, strict=True))
    lzf = "lzf" if not plist.get_nfilters() and rng.random() < 0.5 else None
    file.create_dataset(name, data=values, chunks=chunks, maxshape=maxshape, dcpl=plist, compression=lzf)


def new_file(rng, path):
    return h5py.File(path, "w", libver=rng.choice(["earliest", "latest"]), userblock_size=rng.choice([0, 0, 512]))


def random_options(rng, out):
    options = {
        "shard_size": rng.choice([700, 4096, "1MiB"]),
        "jobs": rng.choice([1, 1, 1, 2]),
        "memory": rng.choice(["8MiB", "64MiB", "1GiB"]),
    }
    if out.suffix == ".zarr":
        options |= {"codec": rng.choice(["zstd", "zstd:9", "blosc-lz4", "none"]), "chunk_size": rng.choice([1, 300])}
    return options


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


@seeds(24, tiny=8)
def test_the_output_equals_what_was_written(tmp_path, out, seed, tuning):
    rng = random.Random(f"{seed}{out.suffix}")
    counts = [rng.randint(1, 40), *(rng.choice([0, 1, 7, 33]) for _ in range(rng.randint(0, 3)))]
    rng.shuffle(counts)
    written = {}
    for name in ("x", "nested/y"):
        sample = [rng.randint(1, 6) for _ in range(rng.randint(0, 3))]
        written[name] = random_values(rng, (sum(counts), *sample), np.dtype(rng.choice(DTYPES)))
    sources = [tmp_path / f"{number}.h5" for number in range(len(counts))]
    for source, rows, stop in zip(sources, counts, np.cumsum(counts), strict=True):
        with new_file(rng, source) as file:
            for name, values in written.items():
                store(rng, file, name, values[stop - rows : stop])

    report = convert(sources, out, **random_options(rng, out))

    ds = ShardDataset(out)
    picked = rng.choices(range(sum(counts)), k=9)
    assert report.samples == len(ds) == sum(counts)
    for name, values in written.items():
        assert_same_bits(ds.column(name), values)
        assert_same_bits(ds.take(picked)[name], values[picked])
        assert_same_bits(np.asarray(ds[-1][name]), values[-1, ...])


@seeds(12, tiny=8)
def test_any_crop_along_any_axis_equals_numpys(tmp_path, out, seed, tuning):
    rng = random.Random(f"{seed}{out.suffix}")
    values = random_values(rng, [rng.randint(6, 14) for _ in range(3)], np.dtype(rng.choice(DTYPES)))
    with new_file(rng, tmp_path / "a.h5") as file:
        store(rng, file, "x", values)
    slices = {":": np.s_[:], "1:-2": np.s_[1:-2], "::3": np.s_[::3], "::-1": np.s_[::-1], "-2:0:-2": np.s_[-2:0:-2]}
    crop, axis = rng.choices(sorted(slices), k=3), rng.randrange(3)

    convert(tmp_path / "a.h5", out, fields=f"x[{', '.join(crop)}]", axis=axis, **random_options(rng, out))

    expected = np.moveaxis(values[tuple(slices[each] for each in crop)], axis, 0)
    assert_same_bits(ShardDataset(out).column("x"), expected)


@seeds(4, tiny=3)
def test_text_and_sequences_equal_what_was_written(tmp_path, out, seed, tuning):
    rng = random.Random(f"{seed}{out.suffix}")
    texts = ["".join(rng.choices("aé漢🙂 \n", k=rng.choice([0, 1, 5, 90]))) for _ in range(60)]
    sequences = [rng.choices(range(-99, 99), k=rng.choice([0, 1, 5, 90])) for _ in texts]
    sources = [tmp_path / "0.h5", tmp_path / "1.h5"]
    for source, part in zip(sources, (np.s_[:23], np.s_[23:]), strict=True):
        layout = rng.choice(
            [{}, {"chunks": (7,)}, {"chunks": (9,), "compression": "gzip", "shuffle": True}, {"compression": "lzf"}]
        )
        with new_file(rng, source) as file:
            file.create_dataset("text", data=texts[part], dtype=h5py.string_dtype(), **layout)
            dataset = file.create_dataset("spikes", (len(texts[part]),), h5py.vlen_dtype("i2"), **layout)
            for row, sequence in enumerate(sequences[part]):
                dataset[row] = sequence

    convert(sources, out, **random_options(rng, out))

    ds = ShardDataset(out)
    assert ds.column("text") == texts
    assert [row.tolist() for row in ds.column("spikes")] == sequences


def test_shards_do_not_depend_on_jobs_or_memory(tmp_path, out):
    rng = np.random.default_rng(0)
    for number, rows in enumerate([700, 1, 333]):
        datasets = {
            "image": rng.integers(9, size=(rows, 32, 32), dtype="i4"),
            "label": rng.random(rows),
            "text": np.array([b"x" * size for size in rng.integers(900, size=rows)], object),
        }
        write(tmp_path / "raw" / f"{number}.h5", datasets, compression="gzip", compression_opts=1)

    outputs = []
    for jobs, memory in [(1, "1GiB"), (2, "1GiB"), (1, "4MiB"), (3, "80MiB")]:
        target = out.with_stem(f"{jobs}-{memory}")
        convert(tmp_path / "raw", target, jobs=jobs, memory=memory, shard_size="300KiB")
        outputs.append(published(target))

    assert all(output == outputs[0] for output in outputs)
