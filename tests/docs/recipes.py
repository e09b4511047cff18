"""Checks what the recipes of the guides give against h5py. Each gets the names and the transcripts of its page."""

import re
from pathlib import Path

import h5py
import numpy as np

equal = np.testing.assert_array_equal


def read(path):
    with h5py.File(path) as file:
        return {name: dataset[()] for name, dataset in file.items()} | dict(file.attrs)


def check_volumes(names, transcripts):
    predicted = read("predicted.h5")
    assert len(predicted) == 4
    for name, volume in predicted.items():
        equal(volume, read(f"ct/{name}")["image"] > 990)

    scans = {path.name: read(path) for path in Path("mri").iterdir()}
    seen = re.findall(r"rank (\d) (\S+) (\S+) (\d+) slices", transcripts[-1])
    patients = {patient for _, _, patient, _ in seen}
    assert (len(patients), {rank for rank, *_ in seen}) == (2, {"0", "1"})
    expected = [(name, scan["patient_id"], str(len(scan["image"]))) for name, scan in scans.items()]
    assert sorted(each[1:] for each in seen) == sorted(each for each in expected if each[1] in patients)


def check_signals(names, transcripts):
    nights = [read(path) for path in sorted(Path("nights").iterdir())]
    found = names["nights"].take(slice(None))
    equal(found["eeg"], np.concatenate([night["eeg"].T for night in nights]).reshape(-1, 3000, 4))
    equal(found["breath"], np.concatenate([night["breath"] for night in nights]).reshape(-1, 300))
    equal(found["stage"], np.concatenate([night["stage"] for night in nights]))


def check_text(names, transcripts):
    source = read("vqa.h5")
    equal(names["pictures"], source["images"][names["batch"]["image_id"].numpy()])
    equal(names["questions"].column("images"), source["images"][source["image_id"]])
    assert not set(names["train"].column("image_id")) & set(names["val"].column("image_id"))
