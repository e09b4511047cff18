"""The first reading is the right one, whatever things are called."""

import string

import numpy as np
import pytest
from known_layouts import KNOWN, build
from layout_support import as_suggested, inspected


def shapes_of(reading):
    return sorted((tuple(field["shape"]) for field in reading["fields"].values()), key=repr)


@pytest.mark.parametrize("known", KNOWN.values(), ids=KNOWN)
def test_the_first_reading_is_right_and_each_runs(known):
    build(known)
    readings = inspected("raw")["readings"]
    assert (readings[0]["samples"], shapes_of(readings[0])) == (known.samples, sorted(known.shapes, key=repr))
    for reading in readings:
        as_suggested(reading)


@pytest.mark.parametrize("name", [name for name, known in KNOWN.items() if not known.goes_by_names])
def test_names_do_not_matter(name):
    known, rng, words = KNOWN[name], np.random.default_rng(list(name.encode())), {}

    def rename(path):
        for level in path.split("/"):
            words.setdefault(level, "".join(rng.choice(list(string.ascii_lowercase), rng.integers(6, 10))))
        return "/".join(map(words.get, path.split("/")))

    build(known, rename)
    first = inspected("raw")["readings"][0]
    assert (first["samples"], shapes_of(first)) == (known.samples, sorted(known.shapes, key=repr))
