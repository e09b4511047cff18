"""The files that docs/training.md speaks of."""

import h5py
import numpy as np
from support import write


def make(folder):
    rng = np.random.default_rng(0)
    for name, count in {"photos": 200, "drawings": 40}.items():
        images = rng.integers(0, 256, (count, 3, 16, 16), np.uint8)
        write(folder / f"{name}.h5", {"image": images, "label": (np.arange(count) % 10 == 0).astype(np.int64)})
    lengths = rng.integers(4, 40, 96)
    tokens = np.array([rng.integers(1, 50, length) for length in lengths], h5py.vlen_dtype(np.int64))
    write(folder / "sentences.h5", {"input_ids": tokens, "labels": lengths % 2})
    raw = rng.random((4, 2, 24, 32, 32), np.float32)
    write(folder / "volumes.h5", {"raw": raw, "label": (raw[:, 0] > 0.5).astype(np.uint8)})
