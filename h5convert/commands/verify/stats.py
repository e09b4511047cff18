"""Computes an output's statistics again, and compares them with those that it stores."""

from typing import Any

import numpy as np

from h5convert.events import Listener
from h5convert.execute.workers import Step, Workers
from h5convert.format.manifest import Manifest
from h5convert.pipeline.statistics import StatsJob, shard_moments, summarize
from h5convert.reader.datasets.shards import ShardDataset, stats_axes

# Another numpy or processor may round a sum otherwise. This is far above that, and far below any use of a mean.
_TOLERANCE = 1e-9


def check_stats(location: str, manifest: Manifest, workers: Workers, listener: Listener) -> list[str]:
    if not manifest.stats:
        return []
    axes = stats_axes(manifest)
    problems = []
    for name, stored in manifest.stats.items():
        column = manifest.fields[name]
        if column.link:
            computed = ShardDataset(location, name, cache=False, split="all").compute_stats(name, axes[name])
        else:
            jobs = [
                StatsJob(column.encoding, shard["rows"], column.shard_files(location, number), axes[name])
                for number, shard in enumerate(column.shards)
            ]
            shards = workers.metered(shard_moments, jobs, Step("statistics", [job.nbytes for job in jobs]), listener)
            computed = summarize(shards, per_index=axes[name] is not None)
        difference = _first_difference(stored, computed)
        if difference:
            problems.append(f"{name}: its statistics are wrong: {difference}")
    return problems


def _first_difference(stored: dict[str, Any], computed: dict[str, Any]) -> str | None:
    # A mean near zero is rounded in proportion to the values, and not to itself.
    scale = np.nan_to_num(np.abs(_floats(computed["mean"])) + _floats(computed["std"]), posinf=0)
    for key, values in computed.items():
        recorded = _floats(stored[key])
        true = _floats(values)
        if recorded.shape != true.shape:
            return f"its {key} has {len(recorded):,} entries, and should have {len(true):,}"
        with np.errstate(invalid="ignore"):
            agree = (recorded == true) | (np.isnan(recorded) & np.isnan(true))
            if key in ("mean", "std"):
                agree |= np.abs(recorded - true) <= _TOLERANCE * scale
        if not agree.all():
            at = int(np.argmin(agree))
            what = f"{key}[{at}]" if isinstance(values, list) else key
            return f"its {what} is stored as {recorded[at]:.12g}, and is {true[at]:.12g}"
    return None


def _floats(values: Any) -> np.ndarray[Any, np.dtype[np.float64]]:
    """From a number or a list, where NaN and the infinities are strings."""
    return np.array([float(value) for value in (values if isinstance(values, list) else [values])])
