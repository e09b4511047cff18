"""What passes between a connection and its client."""

from typing import Any, NamedTuple, Protocol

from h5convert.storage.base import Stamp


class Call(NamedTuple):
    operation: str  # one of the client's
    location: str
    arguments: tuple[Any, ...]
    timeout: float  # the seconds of silence after which an attempt counts as stalled


class Reply(NamedTuple):
    value: Any
    body: memoryview = memoryview(b"")  # apart from the value, so that it is never pickled


class Version(NamedTuple):
    """What a conditional write compares: the ETag on S3 and Azure, the generation on Google Cloud."""

    e_tag: str | None
    generation: str | None
    stamp: Stamp


class Runner(Protocol):
    def run(self, call: Call) -> Reply: ...
