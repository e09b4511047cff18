"""What passes between a connection and its client: a request, its reply, and the cause of its failure.

obstore explains a failure in prose that may hold a signed URL. None of that prose leaves this module.
"""

import re
from enum import Enum, auto
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol

from h5convert.storage.base import Stamp


class Call(NamedTuple):
    """One request, as a client is asked to make it."""

    operation: str  # one of the client's
    location: str
    arguments: tuple[Any, ...]
    timeout: float  # the seconds of silence after which an attempt counts as stalled


class Reply(NamedTuple):
    value: Any
    body: memoryview = memoryview(b"")  # apart from the value, so that it is never pickled


class ObjectVersion(NamedTuple):
    """The version that a conditional write compares: the ETag on S3 and Azure, or the generation on Google Cloud."""

    e_tag: str | None
    generation: str | None
    stamp: Stamp


class Runner(Protocol):
    """Something that makes one attempt at a request: a client, or a helper process with a client."""

    def run(self, call: Call) -> Reply: ...


class Cause(Enum):
    """The reasons for which a request can fail."""

    ABSENT = auto()
    NO_BUCKET = auto()
    DENIED = auto()
    NO_CREDENTIALS = auto()  # the service that hands out keys gave none
    CONFLICT = auto()  # the condition of a write did not hold
    PAST_THE_END = auto()
    NO_RANGES = auto()
    WRONG_REGION = auto()
    REJECTED = auto()  # any other answer that a retry would not change
    UNREACHABLE = auto()
    STALLED = auto()
    PASSING = auto()  # the server is busy, or the connection broke


class RequestFailed(Exception):
    """One attempt at a request has failed. `detail` is safe to show."""

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(cause, detail)
        self.cause = cause
        self.detail = detail


_BY_STATUS = {
    301: Cause.WRONG_REGION,
    401: Cause.DENIED,
    403: Cause.DENIED,
    404: Cause.ABSENT,
    408: Cause.PASSING,
    409: Cause.CONFLICT,
    410: Cause.ABSENT,
    412: Cause.CONFLICT,
    416: Cause.PAST_THE_END,
    429: Cause.PASSING,
    501: Cause.REJECTED,
}
_BY_CODE = {
    "NoSuchBucket": Cause.NO_BUCKET,
    "InvalidBucketName": Cause.NO_BUCKET,
    "ContainerNotFound": Cause.NO_BUCKET,
    "AuthorizationHeaderMalformed": Cause.WRONG_REGION,
    "ExpiredToken": Cause.DENIED,
    "InvalidToken": Cause.DENIED,
    "InvalidTokenId": Cause.DENIED,
    "PublicAccessNotPermitted": Cause.DENIED,
    "NoSuchUpload": Cause.PASSING,  # the reply that completed an upload was lost
    "RequestTimeout": Cause.PASSING,
    "IncompleteBody": Cause.PASSING,
}
_BY_TYPE = {
    "FileNotFoundError": Cause.ABSENT,
    "AlreadyExistsError": Cause.CONFLICT,
    "PreconditionError": Cause.CONFLICT,
    "PermissionDeniedError": Cause.DENIED,
    "UnauthenticatedError": Cause.DENIED,
}
# For failures without a status. The first match counts.
_BY_TEXT = [
    (r"Range request not supported|RangeNotSupported|NotPartial", Cause.NO_RANGES, "it ignores Range"),
    (r"BareRedirect", Cause.WRONG_REGION, "a redirect"),
    (r"InvalidCertificate", Cause.REJECTED, "its TLS certificate is not trusted"),
    (r"kind: Builder|InvalidUri", Cause.REJECTED, "its address is not a valid http:// or https:// URL"),
    (r"MissingContentLength", Cause.REJECTED, "it gives no Content-Length"),
    (r"kind: Connect|ConnectError|\bConnect,", Cause.UNREACHABLE, "no connection"),
    (r"kind: Timeout|TimedOut", Cause.STALLED, "no answer"),
]
_KEY_SERVICES = re.compile(r"/latest/api/token|/latest/meta-data|/computeMetadata/|/identity/oauth2/|PyErr")


def explain(error: Exception) -> RequestFailed:
    """Translate an exception of obstore into a cause, and a few words that hold no secret."""
    text = str(error)
    if _KEY_SERVICES.search(text):
        return RequestFailed(Cause.NO_CREDENTIALS, "no keys could be had")
    if status := re.search(r"status code: (\d{3})", text):
        code = re.search(r"<Code>(\w+)</Code>", text)
        return _answered(int(status[1]), code[1] if code else "")
    for pattern, cause, detail in _BY_TEXT:
        if re.search(pattern, text):
            return RequestFailed(cause, detail)
    if "DeleteFailed" in text and "AccessDenied" in text:  # a bulk delete reports each key within a reply of 200
        return RequestFailed(Cause.DENIED, "AccessDenied")
    if type(error).__name__ in _BY_TYPE:
        return RequestFailed(_BY_TYPE[type(error).__name__], type(error).__name__)
    return RequestFailed(Cause.PASSING, "a broken reply")


def _answered(status: int, code: str) -> RequestFailed:
    otherwise = Cause.PASSING if status >= 500 else Cause.REJECTED
    phrases = {each.value: each.phrase for each in HTTPStatus}
    cause = _BY_CODE.get(code) or _BY_STATUS.get(status, otherwise)
    return RequestFailed(cause, f"{status} {code or phrases.get(status, '')}".strip())
