"""The files that docs/linking.md speaks of."""

import numpy as np
from support import write


def make(folder):
    for number in range(2):
        write(folder / f"episodes/{number}.h5", {"image": np.ones((9, 32, 32, 3), "u1"), "action": np.ones((9, 7))})
