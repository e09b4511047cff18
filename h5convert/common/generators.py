"""The global random generators of `random`, numpy and torch. torch counts only if it has been imported."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from h5convert.common.mixing import key_of
from h5convert.common.shared_state import while_any_is_inside


def fingerprint() -> object:
    """Differs once anything has drawn from one of them."""
    _, words, *position = np.random.get_state()
    torch = sys.modules.get("torch")
    return random.getstate(), np.asarray(words).tobytes(), position, torch and torch.get_rng_state().numpy().tobytes()


class SampleSeeds:
    """Seeds all three for one sample after another, each with a stream that no other sample or generator has."""

    def __init__(self, seed: int) -> None:
        self._key = int(key_of(seed)[0])

    def seed_for(self, index: int) -> None:
        random.seed(self._key << 64 | index)
        np.random.seed([*divmod(self._key, 2**32), *divmod(index, 2**32), 1])
        if torch := sys.modules.get("torch"):  # which uses only 32 bits of its seed, so a hash would repeat
            torch.default_generator.manual_seed((self._key + index) % 2**32)


@while_any_is_inside
@contextlib.contextmanager
def restored_afterwards() -> Iterator[None]:
    """Whatever is seeded or drawn inside, the calling program goes on with its own streams."""
    torch: Any = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])
