"""What a conversion tells its caller."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Report:
    """The result of `convert()`. `convert --json` prints the same names."""

    out: str
    format: str = "npy"
    samples: int = 0
    segments: int = 0
    sources: int = 0
    ignored_files: int = 0
    fields: dict[str, dict[str, Any]] = field(default_factory=dict)
    arrays: dict[str, dict[str, Any]] = field(default_factory=dict)
    bytes: int = 0  # before compression
    shards: int = 0
    shards_written: int = 0
    shards_reused: int = 0
    shards_to_write: int = 0  # of a dry run
    up_to_date: bool = False  # before this run
    reasons: list[str] = field(default_factory=list)  # why not
    skipped: list[dict[str, str]] = field(default_factory=list)  # each: file, path, reason
    warnings: list[str] = field(default_factory=list)
