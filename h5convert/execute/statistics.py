"""Statistics of fields. Each shard is summed by itself in fixed blocks, so no job count or resume changes a bit."""

import functools
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Array
from h5convert.format.arrays import open_array
from h5convert.format.base import ShardFile
from h5convert.format.columns import Encoding, unpack
from h5convert.format.files import Files

_BLOCK = 1 << 16  # values


class Moments(NamedTuple):
    """One entry for each index of the axis, or a single one. NaNs count as nothing else."""

    n: Array
    nans: Array
    low: Array
    high: Array
    mean: Array
    squares: Array  # of the deviations from the mean


class StatsJob(NamedTuple):
    encoding: Encoding
    files: dict[str, ShardFile]
    axis: int | None


def shard_moments(job: StatsJob) -> list[list[float]]:
    width = 1 if job.axis is None else job.encoding.shape[job.axis] or 0
    with np.errstate(all="ignore"):
        total = functools.reduce(_merge, map(_moments, _blocks(job)), _nothing(width))
    return [each.tolist() for each in total]


def summarize(shards: Iterable[list[list[float]]], per_index: bool) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        total = functools.reduce(_merge, (Moments(*np.array(shard, np.float64)) for shard in shards))
        floats = {"min": total.low, "max": total.high, "mean": total.mean, "std": np.sqrt(total.squares / total.n)}
    lists = {"count": total.n.astype(np.int64).tolist(), "nan_count": total.nans.astype(np.int64).tolist()}
    for name, values in floats.items():
        numbers = np.where(total.n > 0, values, np.nan).tolist()
        lists[name] = [number if math.isfinite(number) else json.dumps(number) for number in numbers]
    return {name: values if per_index else values[0] for name, values in lists.items()}


def _blocks(job: StatsJob) -> Iterator[Array]:
    """The shard's values with the axis first, and all else flat behind it."""
    files = Files()
    parts = {part: open_array(spec, [job.files[part]], files) for part, spec in job.encoding.parts.items()}
    values = parts["values"]
    if job.axis is not None and not job.encoding.dense:
        samples = range(job.files["index"].rows)
        blocks = (unpack(job.encoding, parts, np.array([row]))[0][None] for row in samples)
    else:
        rows, step = job.files["values"].rows, max(1, _BLOCK // max(1, math.prod(values.spec.shape)))
        blocks = (values.read(start, min(start + step, rows)) for start in range(0, rows, step))
    for block in blocks:
        if block.size:
            front = block.reshape(1, -1) if job.axis is None else np.moveaxis(block, job.axis + 1, 0)
            front = front.reshape(len(front), -1)
            step = max(1, _BLOCK // len(front))
            for start in range(0, front.shape[1], step):
                yield front[:, start : start + step]


def _nothing(width: int) -> Moments:
    zero = np.zeros(width)
    return Moments(zero, zero, zero + np.inf, zero - np.inf, zero, zero)


def _moments(block: Array) -> Moments:
    values = block.astype(np.float64, order="C")
    low, high = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
    missing = np.isnan(values) if block.dtype.kind == "f" else None
    nans = np.zeros(len(values))
    if missing is not None and missing.any():
        nans += missing.sum(axis=1)
        values[missing] = 0
    n = values.shape[1] - nans
    mean = values.sum(axis=1) / np.maximum(n, 1)
    values -= mean[:, None]
    if nans.any():
        values[missing] = 0
    values *= values
    return Moments(n, nans, low, high, mean, values.sum(axis=1))


def _merge(a: Moments, b: Moments) -> Moments:
    """The pairwise update of Chan, Golub and LeVeque."""
    n, delta = a.n + b.n, b.mean - a.mean
    share = b.n / np.maximum(n, 1)
    mean = np.where(np.isfinite(delta), a.mean + delta * share, a.mean + b.mean)
    between = np.where(a.n * b.n > 0, delta * delta * a.n * share, 0)
    return Moments(
        n, a.nans + b.nans, np.fmin(a.low, b.low), np.fmax(a.high, b.high), mean, a.squares + b.squares + between
    )
