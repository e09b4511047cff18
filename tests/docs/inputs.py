"""The files that the docs speak of. Those of a convention are written by the library of its community."""

import datetime
import re

import h5py
import numpy as np
from support import write

MAKERS = {}


def makes(name):
    return lambda maker: MAKERS.setdefault(name, maker)


def make_for(page, folder):
    """Make each file or folder that a page converts."""
    for name, maker in MAKERS.items():
        if re.search(rf"(convert |[=\"]){re.escape(name)}[\s:\"]", page) and f'File("{name}", "w")' not in page:
            maker(folder / name.rstrip("/"), np.random.default_rng(0))


def noise(rng, *shape):
    return rng.integers(0, 200, shape, np.uint8)


def plain(name, **shapes):
    makes(name)(lambda path, rng: write(path, {key: noise(rng, *shape) for key, shape in shapes.items()}))


plain("stacked.h5", obs=(5, 10, 4), returns=(5,))
plain("steps.h5", obs=(11, 4), actions=(10, 2))
plain("x.h5", x=(6, 8, 8, 3))
plain("y.h5", y=(6, 1, 1, 1))
plain("columns.h5", matrix=(10, 50))
plain("splits.h5", x_train=(80, 8, 8), y_train=(80,), x_test=(20, 8, 8), y_test=(20,))


def pictures(path, rng, count):
    write(path, {"image": noise(rng, count, 3, 32, 32), "label": (np.arange(count) % 10 == 0) * 1}, compression="gzip")


makes("photos.h5")(lambda path, rng: pictures(path, rng, 1000))
makes("drawings.h5")(lambda path, rng: pictures(path, rng, 200))


@makes("raw/")
@makes("raw")
def raw(path, rng):
    for name in ("cats", "dogs"):
        pictures(path / f"{name}.h5", rng, 200)


def jpegs(rng, count):
    import simplejpeg

    return [simplejpeg.encode_jpeg(frame) for frame in noise(rng, count, 48, 64, 3)]


@makes("jpegs.h5")
def jpeg_files(path, rng):
    files = np.array([np.frombuffer(file, "u1") for file in jpegs(rng, 100)], h5py.vlen_dtype("u1"))
    write(path, {"image": files, "label": np.arange(100) % 2})


@makes("aloha/")
def aloha(path, rng):
    def camera():
        files = jpegs(rng, 40)
        return np.array([np.frombuffer(file.ljust(max(map(len, files)), b"\0"), "u1") for file in files])

    for number in range(10):
        cameras = {f"observations/images/{name}": camera() for name in ("top", "wrist")}
        actions = {"action": rng.random((40, 14), "f4")}
        write(path / f"episode_{number}.hdf5", cameras | actions, {"success": number % 5 > 0})


@makes("lift.hdf5")
def lift(path, rng):
    demos = {"mask/train": np.array([b"demo_0", b"demo_2"]), "mask/valid": np.array([b"demo_1"])}
    for number in range(3):
        own = {"obs/image": noise(rng, 20 + number, 84, 84, 3), "actions": rng.random((20 + number, 7))}
        demos |= {f"data/demo_{number}/{name}": values for name, values in own.items()}
    write(path, demos)


@makes("replay.h5")
def replay(path, rng):
    steps = np.arange(300)
    flags = {"terminals": steps % 100 == 99, "timeouts": steps == 40}
    write(path, {"observations": rng.random((300, 11), "f4"), "actions": rng.random((300, 3), "f4"), **flags})


@makes("episodes/")
def episodes(path, rng):
    for number in range(2):
        with h5py.File(write(path / f"{number}.h5", {"image": noise(rng, 200, 64, 64, 3)}), "a") as file:
            file.create_dataset("action", data=rng.random((200, 7), "f4"), compression="gzip")


@makes("ct/")
def ct(path, rng):
    for number, shape in enumerate([(70, 64, 80), (71, 64, 80), (40, 70, 70), (66, 50, 90)]):
        image = rng.integers(1000, size=shape, dtype="i2")
        write(path / f"case_{number}.h5", {"image": image, "label": (image > 990).astype("u1")})
    (path.parent / "folds.csv").write_text("case,fold\ncase_0,0\ncase_1,1\ncase_2,2\ncase_3,1\n")


@makes("mri/")
def mri(path, rng):
    for number in range(16):
        slices = rng.random((rng.integers(20, 36), 32, 32), "f4")
        write(path / f"scan_{number:02}.h5", {"image": slices}, {"patient_id": f"P{number % 8}"})


def cells(path, rng):
    import anndata
    import pandas as pd
    import scipy.sparse

    kinds = pd.Categorical(rng.choice(["B", "NK", "T"], 256, p=[0.2, 0.05, 0.75]))
    obs = pd.DataFrame({"cell_type": kinds}, [f"{path.stem}_{number}" for number in range(256)])
    genes = pd.DataFrame(index=[f"gene_{number}" for number in range(2000)])
    counts = scipy.sparse.csr_matrix(rng.poisson(0.05, (256, 2000)).astype("f4"))
    path.parent.mkdir(exist_ok=True)
    anndata.AnnData(counts, obs, genes).write_h5ad(path)


makes("cells.h5ad")(cells)
makes("donors/")(lambda path, rng: [cells(path / f"{donor}.h5ad", rng) for donor in "abcd"])


@makes("era5/")
def era5(path, rng):
    import pandas as pd
    import xarray as xr

    path.mkdir()
    for month in ("2020-11", "2020-12", "2021-01"):
        times = pd.date_range(month, pd.Period(month).end_time, freq="6h")
        times = times[times.day != 10]
        maps = {name: (("time", "lat", "lon"), rng.normal(280, 9, (len(times), 16, 32))) for name in ("t2m", "z")}
        packed = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767}
        xr.Dataset(maps, {"time": times}).to_netcdf(path / f"{month}.nc", encoding=dict.fromkeys(maps, packed))


@makes("nights/")
def nights(path, rng):
    for number, stages in enumerate((40, 55, 47, 43)):
        signals = {"eeg": rng.random((4, 3000 * stages), "f4"), "breath": rng.random(300 * stages, "f4")}
        write(path / f"night_{number}.h5", signals | {"stage": rng.integers(0, 5, stages)})


@makes("engines.h5")
def engines(path, rng):
    lives = rng.integers(80, 120, 10)
    life = np.concatenate([np.arange(each)[::-1] for each in lives])
    meta = np.stack([np.arange(1, 11).repeat(lives), life % 3], axis=1).astype("f4")
    write(path, {"sensors": rng.random((len(life), 14), "f4"), "life": life, "meta": meta})


@makes("ecg.h5")
def ecg(path, rng):
    diagnoses = (rng.random((400, 3)) < [0.3, 0.1, 0.02]).astype("u1")
    write(path, {"tracings": rng.random((400, 500, 12), "f4"), "diagnoses": diagnoses})


@makes("sentences.h5")
def sentences(path, rng):
    lengths = rng.integers(4, 40, 96)
    tokens = np.array([rng.integers(1, 50, length) for length in lengths], h5py.vlen_dtype(np.int64))
    write(path, {"input_ids": tokens, "labels": lengths % 2})


@makes("vqa.h5")
def vqa(path, rng):
    ids, questions = rng.permutation(np.arange(300) % 60), ["What colour is the car?", "How many dogs are there?"] * 150
    write(path, {"images": noise(rng, 60, 3, 32, 32), "image_id": ids, "question": questions, "answer": ids % 7})


@makes("captions.h5")
def captions(path, rng):
    write(path, {f"{split}/category": ["a", "é", "long one"] for split in ("train", "test")})


@makes("packed.h5")
def packed(path, rng):
    write(path, {"states": noise(rng, 30, 4), "actions": noise(rng, 30, 2), "episodes": [0, 12, 30]})


@makes("traces.h5")
def traces(path, rng):
    with h5py.File(path, "w") as file:
        for number in range(5):
            file.create_dataset(f"data/trace_{number}", data=noise(rng, 60, 3)).attrs["magnitude"] = number / 2


@makes("shots/")
def shots(path, rng):
    for number in range(3):
        write(path / f"{number}.h5", {"data": noise(rng, 3, 50, 20)})


@makes("scans/")
def scans(path, rng):
    for number in range(3):
        write(path / f"{number}.h5", {"kspace": noise(rng, 2, 6, 4 + number) * 1j, "mask": noise(rng, 4 + number)})


@makes("pairs.h5")
def pairs(path, rng):
    write(path, {f"{side}/{n}": noise(rng, size, size) for side, size in {"lr": 2, "hr": 4}.items() for n in range(3)})


@makes("molecules.h5")
def molecules(path, rng):
    datasets = {"water/charges": rng.random((5, 3))}
    for name, atoms in {"water": 3, "methane": 5}.items():
        datasets |= {f"{name}/conformations": rng.random((5, atoms, 3)), f"{name}/atomic_numbers": np.ones(atoms)}
    write(path, datasets)


@makes("rooms.mat")
def rooms(path, rng):
    import hdf5storage

    variables = {"images": rng.random((6, 8, 3, 4)), "scenes": np.array(["kitchen", "hall", "attic", "hall"], object)}
    hdf5storage.savemat(str(path), variables, store_python_metadata=False)


@makes("people.h5")
def people(path, rng):
    import pandas as pd

    frame = pd.DataFrame({"age": [30, 41], "hours": [40, 20], "income": ["low", "high"]})
    frame.to_hdf(path, key="df", format="table", data_columns=["income"])


@makes("session.nwb")
def session(path, rng):
    import pynwb

    recording = pynwb.NWBFile("a session", "1", datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC))
    recording.add_trial(start_time=0.0, stop_time=1.0)
    for spikes in (3, 1):
        recording.add_unit(spike_times=rng.random(spikes))
    with pynwb.NWBHDF5IO(path, "w") as io:
        io.write(recording)
