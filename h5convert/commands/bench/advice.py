"""What the measurements mean, and what else would suit this output."""

from collections.abc import Sequence
from typing import Any

from h5convert.commands.bench.timing import Result
from h5convert.reader.dataset import view_of
from h5convert.reader.datasets.shards import ShardDataset
from h5convert.storage.machine import usable_cpus

BASELINE = "h5py + DataLoader"
STOCK = "shards + DataLoader"
OURS = "ShardLoader"

_HELPS = 1.2  # a smaller gain is within the noise
_SAMPLES_IN_A_CHUNK = 4  # from here on, a full shuffle spends most of its time decoding the neighbours


def conclude(
    results: list[Result], out: str, batch_size: int, shuffle: bool | str, splits: Sequence[str] = ()
) -> dict[str, Any]:
    """The speedup over the sources, a sentence on it, and the line to paste."""
    best = max((each for each in results if each.loader != BASELINE), key=lambda each: each.samples_per_second)
    baseline = max((each.samples_per_second for each in results if each.loader == BASELINE), default=0)
    speedup = best.samples_per_second / baseline if baseline else None
    if speedup is None:
        conclusion = "There is no h5py figure to compare with. The fastest loader over the shards:"
    elif speedup < _HELPS:
        conclusion = f"Conversion did not help here: the shards load at {speedup:.2f} times the speed of the sources."
    else:
        conclusion = f"The shards load {speedup:,.1f} times as fast as the sources, each at its best. Use:"
    dataset = f"ShardDataset({out!r}, split={splits[0]!r})" if splits else f"ShardDataset({out!r})"
    line = f"loader = {_call(best, dataset, batch_size, shuffle)}"
    return {"speedup": speedup, "conclusion": conclusion, "loader": line}


def _call(best: Result, dataset: str, batch_size: int, shuffle: bool | str) -> str:
    if best.loader == OURS:
        workers = f", workers={best.workers}" if best.workers else ""
        return f"ShardLoader({dataset}, batch_size={batch_size}, shuffle={shuffle!r}{workers})"
    if shuffle is True:
        return f"DataLoader({dataset}, batch_size={batch_size}, shuffle=True, num_workers={best.workers})"
    sampler = f"ShardSampler(ds, {shuffle!r})"
    return f"DataLoader(ds := {dataset}, batch_size={batch_size}, sampler={sampler}, num_workers={best.workers})"


def advice_for(dataset: ShardDataset) -> list[str]:
    """The measurements are of samples as they are stored. These are the options for the job around them."""
    advice = [
        f"With a transform, use ShardLoader(..., workers={usable_cpus()}): its processes need no /dev/shm.",
        'For JAX and other frameworks, add output="numpy".',
    ]
    ragged = [name for name, field in dataset.fields.items() if None in field.shape]
    if ragged:
        advice.append(
            f"{ragged[0]!r} is ragged: collate_fn=pad_collate pads it in one pass, "
            f"and shuffle=Bucketed({ragged[0]!r}) leaves little to pad."
        )
    if not view_of(dataset).streams and _has_small_samples_in_chunks(dataset):
        advice.append('Each Zarr chunk holds many samples: shuffle="block" decodes it once, not once for each.')
    return advice


def _has_small_samples_in_chunks(dataset: ShardDataset) -> bool:
    largest = max(view_of(dataset).stores[0].manifest.fields.values(), key=lambda column: column.row_bytes())
    return largest.encoding.chunk_bytes >= _SAMPLES_IN_A_CHUNK * max(1, largest.row_bytes())
