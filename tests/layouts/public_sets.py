"""Small rebuilds of the layouts of public HDF5 training sets, after the code of the repository that each names.

Each returns its samples, and the shapes of a sample. Those are model-labelled, and no real file was opened.
"""

import io

import h5py
import numpy as np
from PIL import Image
from support import write


def zeros(*shape, dtype="f4"):
    return np.zeros(shape, dtype)


def one_hot(n, classes, dtype):
    return np.eye(classes, dtype=dtype)[np.arange(n) * classes // n]


def ragged(file, name, rows):
    dataset = file.create_dataset(name, (len(rows),), h5py.vlen_dtype(rows[0].dtype))
    for i, row in enumerate(rows):
        dataset[i] = row


def jpeg(height, width):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(height).integers(0, 256, (height, width, 3), "u1")).save(file, "JPEG")
    return file.getvalue()


def radioml():
    """Radio signals; Xilinx/brevitas-radioml-challenge-21."""
    n = 24 * 26 * 2
    snr = (np.arange(n) // 2 % 26 * 2 - 20)[:, None]
    write("raw/GOLD_XYZ_OSC.0001_1024.hdf5", {"X": zeros(n, 128, 2), "Y": one_hot(n, 24, "i8"), "Z": snr})
    return n, {"X": (128, 2), "Y": (24,)}


def summe():
    """Video summarisation; KaiyangZhou/pytorch-vsumm-reinforce."""
    datasets = {}
    for i in range(25):
        frames = 450 + i * 7 % 25 * 47
        picks, cuts = np.arange(0, frames, 15), np.linspace(0, frames, frames // 140 + 1).astype("i8")
        steps = len(picks)
        video = {
            "features": zeros(steps, 128),
            "gtscore": zeros(steps),
            "gtsummary": zeros(steps),
            "picks": picks,
            "user_summary": zeros(15 + i % 4, frames),
            "change_points": np.c_[cuts[:-1], cuts[1:] - 1],
            "n_frame_per_seg": np.diff(cuts),
            "n_frames": frames,
            "n_steps": steps,
            "video_name": f"Clip_{i}",
        }
        datasets |= {f"video_{i + 1}/{name}": values for name, values in video.items()}
    write("raw/eccv16_dataset_summe_google_pool5.h5", datasets)
    return 25, {"features": (None, 128), "gtscore": (None,)}


def shd():
    """Neuromorphic audio; neuromorphs/tonic."""
    for split, n in ("train", 163), ("test", 45):
        path = write(
            f"raw/shd_{split}.h5",
            {
                "labels": np.arange(n, dtype="u2") % 20,
                "extra/speaker": np.arange(n, dtype="u2") % 12,
                "extra/keys": np.array([f"word{i}" for i in range(20)], "S"),
            },
        )
        counts = 400 + np.arange(n) * 37 % 611
        with h5py.File(path, "a") as file:
            ragged(file, "spikes/times", [np.linspace(0, 0.8, count).astype("f2") for count in counts])
            ragged(file, "spikes/units", [np.arange(count, dtype="u2") * 13 % 700 for count in counts])
    return 208, {"times": (None,), "units": (None,), "labels": ()}


def pdebench():
    """Fluid simulation; pdebench/PDEBench. A sample is a whole simulation."""
    x, t = np.linspace(-2.5, 2.5, 32, dtype="f4"), np.linspace(0, 1, 26, dtype="f4")
    run = {"data": zeros(26, 32, 32, 1), "grid/x": x, "grid/y": x, "grid/t": t}
    write("raw/2D_rdb_NA_NA.h5", {f"{seed:04}/{name}": run[name] for seed in range(14) for name in run})
    return 14, {"data": (26, 32, 32, 1)}


def so2sat():
    """Remote sensing; ChunpingQiu/benchmark-on-So2SatLCZ42-dataset-a-simple-tour."""
    for split, n in ("training", 53), ("validation", 12), ("testing", 13):
        radar, optical = zeros(n, 16, 16, 8, dtype="f8"), zeros(n, 16, 16, 10, dtype="f8")
        write(f"raw/{split}.h5", {"sen1": radar, "sen2": optical, "label": one_hot(n, 17, "f8")})
    return 78, {"sen2": (16, 16, 10), "label": (17,)}


def maestro():
    """Music transcription; bytedance/piano_transcription. A sample is a recording, from which segments are cut."""
    for i in range(12):
        year, length, events = (2004, 2006, 2018)[i % 3], 30011 + 7919 * i, 131 + 29 * i
        stem = f"{year}/MIDI-Unprocessed_{i + 1:02}_R1_{year}_wav"
        text = {
            "canonical_composer": f"Composer {i % 5}",
            "canonical_title": f"Piece {i}",
            "year": str(year),
            "split": {4: "validation", 9: "test"}.get(i, "train"),
            "midi_filename": f"{stem}.midi",
            "audio_filename": f"{stem}.wav",
        }
        attrs = {name: np.bytes_(value) for name, value in text.items()} | {"duration": np.float32(length / 16000)}
        write(
            f"raw/hdf5s/maestro/{stem}.h5",
            {
                "waveform": zeros(length, dtype="i2"),
                "midi_event": np.full(events, b"note_on note=60", "S100"),
                "midi_event_time": np.linspace(0, length / 16000, events, dtype="f4"),
            },
            attrs,
        )
    return 12, {"waveform": (None,), "midi_event_time": (None,)}


def bottom_up():
    """Vision-language features; jnhwkim/ban-vqa. A sample is one image's regions, which its questions look up."""
    for split, n in ("train", 41), ("val", 19):
        counts = 10 + np.arange(n) * 17 % 53
        ends, boxes = counts.cumsum(), counts.sum()
        write(
            f"raw/{split}.hdf5",
            {
                "image_features": zeros(boxes, 256),
                "image_bb": zeros(boxes, 4),
                "spatial_features": zeros(boxes, 6),
                "pos_boxes": np.c_[ends - counts, ends].astype("i4"),
            },
        )
    return 60, {"image_features": (None, 256)}


def ascad():
    """Side-channel measurements; ANSSI-FR/ASCAD."""
    record = [("plaintext", "u1", (16,)), ("key", "u1", (16,)), ("masks", "u1", (16,)), ("desync", "u4", (1,))]
    datasets = {}
    for group, n in ("Profiling_traces", 1500), ("Attack_traces", 300):
        datasets[f"{group}/traces"] = zeros(n, 700, dtype="i1")
        datasets[f"{group}/labels"] = np.arange(n) * 91 % 256
        datasets[f"{group}/metadata"] = zeros(n, dtype=record)
    write("raw/ASCAD.h5", datasets)
    return 1800, {"traces": (700,), "labels": ()}


def code15():
    """ECG; antonior92/automatic-ecg-diagnosis."""
    counts = [21] * 4 + [7]
    for part, n in enumerate(counts):
        ids = 100003 + part * 50021 + np.arange(n) * 7919 % 40009
        write(f"raw/exams_part{part}.hdf5", {"tracings": zeros(n, 512, 12), "exam_id": ids})
    return sum(counts), {"tracings": (512, 12)}


def calochallenge():
    """Particle physics; luigifvr/calo_dreamer."""
    for part in 1, 2:
        energies = 2.0 ** (8 + np.arange(363) % 15)[:, None]
        showers = zeros(363, 368, dtype="f8")
        write(f"raw/dataset_1_photons_{part}.hdf5", {"showers": showers, "incident_energies": energies})
    return 726, {"showers": (368,), "incident_energies": (1,)}


def sevir():
    """Weather radar; MIT-AI-Accelerator/eie-sevir. A sample is an event with all its frames."""
    parts = {
        "STORMEVENTS_2018_0101_0630": 9,
        "STORMEVENTS_2018_0701_1231": 7,
        "STORMEVENTS_2019_0101_0630": 11,
        "RANDOMEVENTS_2019_0501_0831": 17,
    }
    for name, n in parts.items():
        ids = np.array([f"{name[0]}{800000 + 1000 * n + i}" for i in range(n)], "S")
        path = f"raw/vil/{name.split('_')[1]}/SEVIR_VIL_{name}.h5"
        write(path, {"vil": zeros(n, 32, 32, 49, dtype="u1"), "id": ids})
    return sum(parts.values()), {"vil": (32, 32, 49)}


def qm7x():
    """Quantum chemistry; atomistic-machine-learning/schnetpack. A sample is one conformation."""
    samples = 0
    for part, molecules in (1000, range(1, 12)), (2000, range(1001, 1011)):
        datasets = {}
        for molecule in molecules:
            atoms = 5 + molecule * 5 % 17
            structure = {"atNUM": np.where(np.arange(atoms) < atoms // 3, 6, 1)}
            structure |= {name: zeros(atoms, 3, dtype="f8") for name in ("atXYZ", "totFOR", "pbe0FOR", "vdwFOR")}
            structure |= {name: zeros(1, dtype="f8") for name in ("ePBE0+MBD", "eAT", "ePBE0", "eMBD", "sRMSD")}
            for conformer in range(1, 2 + (molecule % 3 == 0)):
                for step in ["opt", *(f"d{i}" for i in range(1, 11))]:
                    group = f"{molecule}/Geom-m{molecule}-i1-c{conformer}-{step}"
                    datasets |= {f"{group}/{name}": values for name, values in structure.items()}
                    samples += 1
        write(f"raw/{part}.hdf5", datasets)
    return samples, {"atXYZ": (None, 3), "ePBE0+MBD": (1,)}


def bert():
    """Language model pretraining; NVIDIA/DeepLearningExamples."""
    counts = [201 + 13 * i for i in range(10)]
    for shard, n in enumerate(counts):
        mask = (np.arange(128) < 128 - np.arange(n)[:, None] % 9 * 7).astype("i1")
        write(
            f"raw/wikicorpus_en_training_{shard}.hdf5",
            {
                "input_ids": mask.astype("i4") * 1996,
                "input_mask": mask,
                "segment_ids": mask * (np.arange(128) > 50),
                "masked_lm_positions": np.tile(np.arange(2, 62, 3, dtype="i4"), (n, 1)),
                "masked_lm_ids": np.full((n, 20), 2003, "i4"),
                "next_sentence_labels": (np.arange(n) % 2).astype("i1"),
            },
            compression="gzip",
        )
    return sum(counts), {"input_ids": (128,), "next_sentence_labels": ()}


def fourcastnet():
    """Global weather; NVlabs/FourCastNet. A sample is a time step (its target is the next one)."""
    for split, years in ("train", range(2011, 2016)), ("test", (2016, 2017)), ("out_of_sample", (2018,)):
        for year in years:
            write(f"raw/{split}/{year}.h5", {"fields": zeros(29, 21, 9, 16)})
    return 8 * 29, {"fields": (21, 9, 16)}


def fuel_imagenet():
    """Natural images; mila-iqia/fuel."""
    n, spans = 150, {"train": (0, 127), "valid": (127, 133), "test": (133, 150)}
    record = [
        ("split", "S5"),
        ("source", "S14"),
        ("start", "i8"),
        ("stop", "i8"),
        ("indices", h5py.ref_dtype),
        ("available", "?"),
        ("comment", "S1"),
    ]
    sources = "encoded_images", "targets", "filenames"
    table = [(split, name, *spans[split], h5py.Reference(), True, ".") for split in spans for name in sources]
    path = write(
        "raw/ilsvrc2010.hdf5",
        {
            "targets": (np.arange(n) * 389 % 1000).astype("i2")[:, None],
            "filenames": np.array([[f"n0{1484850 + i * 389 % 1000}_{i}.JPEG"] for i in range(n)], "S32"),
        },
        {"split": np.array(table, record)},
    )
    images = [jpeg(40 + i * 11 % 37, 50 + i * 7 % 41) for i in range(n)]
    with h5py.File(path, "a") as file:
        ragged(file, "encoded_images", [np.frombuffer(image, "u1") for image in images])
    return n, {"encoded_images": (None,), "targets": (1,)}


def brain_to_text():
    """Intracortical recordings; Neuroprosthetics-Lab/nejm-brain-to-text. A sample is a trial."""
    days = {"08.11": {"train": 14}, "08.13": {"train": 17, "val": 4}, "08.18": {"train": 11, "val": 5}}
    for day, splits in days.items():
        for split, n in splits.items():
            with h5py.File(write(f"raw/t15.2023.{day}/data_{split}.hdf5", {}), "a") as file:
                for i in range(n):
                    steps, phones = 70 + (i * 31 + n * 7) % 113, 12 + i * 5 % 23
                    trial = file.create_group(f"trial_{i:04}")
                    trial["input_features"] = zeros(steps, 64)
                    trial["seq_class_ids"] = (np.arange(500) < phones).astype("i4") * 7
                    trial["transcription"] = (np.arange(500) < phones + 6).astype("i4") * 97
                    trial.attrs.update(n_time_steps=steps, seq_len=phones, block_num=1 + i // 8, trial_num=i % 8)
    return 51, {"input_features": (None, 64), "seq_class_ids": (500,)}


def mdcath():
    """Protein dynamics; torchmd/torchmd-net. A sample is one frame of a trajectory."""
    samples = 0
    for i in range(10):
        domain, atoms = f"1a{i}kA00", 31 + 4 * i
        with h5py.File(write(f"raw/mdcath_dataset_{domain}.h5", {f"{domain}/z": np.full(atoms, 6)}), "a") as file:
            file[domain].attrs.update(numProteinAtoms=atoms, numResidues=atoms // 9)
            for temperature in 320, 348, 379, 413, 450:
                for replica in range(5):
                    frames = 6 + (i + temperature + replica) % 4
                    run = file.create_group(f"{domain}/{temperature}/{replica}")
                    run["coords"], run["forces"] = zeros(frames, atoms, 3), zeros(frames, atoms, 3)
                    run.attrs["numFrames"] = frames
                    samples += frames
    return samples, {"coords": (None, 3), "forces": (None, 3)}


def spliceai():
    """Genomics; Kuanhao-Chao/OpenSpliceAI. A sample is a stored window; X and Y stand for X0, X1... and Y0, Y1..."""
    samples = 0
    for split, chunks in ("train", 13), ("validation", 2), ("test", 5):
        datasets = {}
        for i in range(chunks):
            n = 23 + (i * 11 + chunks) % 29
            datasets |= {f"X{i}": zeros(n, 600, 4, dtype="i1"), f"Y{i}": zeros(1, n, 200, 3, dtype="i1")}
            samples += n
        write(f"raw/dataset_{split}.h5", datasets)
    return samples, {"X": (600, 4), "Y": (200, 3)}


def taiyaki():
    """Nanopore basecalling; nanoporetech/taiyaki. A sample is a read, from which chunks are drawn."""
    attrs = {"alphabet": "ACGT", "collapse_alphabet": "ACGT", "mod_long_names": "", "version": 8}
    with h5py.File(write("raw/mapped_reads.hdf5", {}, attrs), "a") as file:
        for i in range(30):
            bases, key = 310 + 53 * i, np.random.default_rng(i).bytes(16).hex()
            length = bases * 9 + i * 41 % 307
            read = file.create_group(f"Reads/{key[:8]}-{key[8:12]}-{key[12:16]}-{key[16:20]}-{key[20:]}")
            read["Dacs"], read["Reference"] = zeros(length, dtype="i2"), np.arange(bases, dtype="i2") % 4
            read["Ref_to_signal"] = np.linspace(20, length - 5, bases + 1).astype("i4")
            read.attrs.update(shift_frompA=88.0 + i, scale_frompA=15.5, range=1400.0, offset=9.0, digitisation=8192.0)
    return 30, {"Dacs": (None,), "Reference": (None,)}


def g2net():
    """Gravitational-wave astronomy; junkoda/kaggle_g2net2_solution."""
    for i in range(14):
        key = np.random.default_rng(i).bytes(5).hex()[:9]
        datasets = {f"{key}/frequency_Hz": 60 + 29 * i + np.arange(24) / 1800}
        for detector, times in ("H1", 291 + i * 7 % 19), ("L1", 270 + i * 5 % 17):
            datasets[f"{key}/{detector}/SFTs"] = zeros(24, times, dtype="c8")
            datasets[f"{key}/{detector}/timestamps_GPS"] = 1238166018 + 97 * i + 1800 * np.arange(times)
        write(f"raw/train/{key}.hdf5", datasets)
    return 14, {"SFTs": (24, None)}


PUBLIC = {
    "RadioML 2018.01A": radioml,
    "SumMe features": summe,
    "Spiking Heidelberg Digits": shd,
    "PDEBench shallow water": pdebench,
    "So2Sat LCZ42": so2sat,
    "MAESTRO packed": maestro,
    "Bottom-up adaptive features": bottom_up,
    "ASCAD": ascad,
    "CODE-15%": code15,
    "CaloChallenge photons": calochallenge,
    "SEVIR VIL": sevir,
    "QM7-X": qm7x,
    "BERT pretraining shards": bert,
    "FourCastNet ERA5": fourcastnet,
    "Fuel ILSVRC2010": fuel_imagenet,
    "Brain-to-Text 2025": brain_to_text,
    "mdCATH": mdcath,
    "OpenSpliceAI": spliceai,
    "Taiyaki mapped reads": taiyaki,
    "G2Net continuous waves": g2net,
}
