"""What a dataset does, as seen from outside: its orders, its saved state, and its reads."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from h5convert import ShardLoader, ShardSampler


def order(dataset, shuffle, seed=0):
    return list(ShardSampler(dataset, shuffle, seed))


def identity(dataset):
    """The text by which a saved state knows its data."""
    return ShardLoader(dataset, 1, output="numpy").state_dict()["data"]


def assert_goes_by_segment(dataset, segments):
    """`segments` has a label for each sample. The order "segment" must finish one before it begins the next."""
    for seed in range(3):
        taken = order(dataset, "segment", seed)
        assert sorted(taken) == list(range(len(segments)))
        labels = np.asarray(segments)[taken]
        assert np.count_nonzero(np.diff(labels, prepend=-1)) == len(set(segments))


def watch_reads(monkeypatch, limits):
    """A list that gains the path and the size of each read of a file. Datasets opened from now on map no file."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    limits(maps=0, gap_bytes=0)
    reads, pread, preadv = [], os.pread, os.preadv

    def noted(descriptor, size):
        reads.append((Path(os.readlink(f"/proc/self/fd/{descriptor}")), size))
        return size

    monkeypatch.setattr(os, "pread", lambda fd, size, offset: pread(fd, noted(fd, size), offset))
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, offset: noted(fd, preadv(fd, buffers, offset)))
    return reads


def calls_made(function):
    """How many Python functions this thread enters or resumes meanwhile."""
    events, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(before)
    return events.count("call")
