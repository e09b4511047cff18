"""Tries requests again through a bad spell of the network, and explains those that cannot succeed."""

import errno
import os
import random
import time
from collections.abc import Collection
from dataclasses import replace
from datetime import timedelta
from typing import Any

from h5convert.errors import Failed, Refused
from h5convert.limits import LIMITS
from h5convert.storage import is_web, without_secrets
from h5convert.storage.objects.helper import new_runner
from h5convert.storage.objects.requests import Call, Cause, Reply, RequestFailed, Runner
from h5convert.storage.objects.settings import Settings, may_ask_the_machine

LONGEST_PAUSE = 10.0
_METADATA_TIMEOUT = timedelta(seconds=2)  # off a cloud machine, nothing answers

_jitter = random.SystemRandom()  # differs between forked workers, and leaves the user's seed alone

_HOW_TO_LOG_IN = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`.",
    "az": "Set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_KEY.",
}


class Connection:
    """The way to one bucket or host."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.bucket_exists = False  # as far as a request has shown
        self._has_connected = False
        self._asked_the_machine = False
        # By process. Those of a parent are kept, since even dropping one in a child would call into obstore.
        self._runners: dict[tuple[int, int], Runner] = {}

    def call(
        self, operation: str, location: str, *arguments: Any, expect: Collection[Cause] = (), patient: bool = True
    ) -> Reply:
        """Make a request, as often as it takes. A failure with a cause in `expect` is raised as RequestFailed."""
        started = time.monotonic()
        pause = LIMITS.first_pause
        call = Call(operation, location, arguments, LIMITS.stall)
        while True:
            settings = self.settings
            try:
                reply = self.runner(settings).run(call)
            except RequestFailed as raised:
                failure = raised
            else:
                self._has_connected = self.bucket_exists = True
                return reply
            if failure.cause is not Cause.UNREACHABLE:
                self._has_connected = True
            if failure.cause is Cause.DENIED and settings.found_no_credentials and self._log_in(settings, location):
                continue
            if failure.cause in expect:
                raise failure
            waited = time.monotonic() - started
            if not patient or waited >= self._patience(failure.cause):
                raise self._error(location, failure, waited)
            if failure.cause is Cause.STALLED:
                call = call._replace(timeout=2 * call.timeout)
            time.sleep(pause * _jitter.uniform(0.5, 1))
            pause = min(2 * pause, LONGEST_PAUSE)

    def runner(self, settings: Settings) -> Runner:
        key = (os.getpid(), id(settings))  # each runner keeps its settings alive, so no id comes twice
        return self._runners.get(key) or self._runners.setdefault(key, new_runner(settings))

    def _patience(self, cause: Cause) -> float:
        if self.settings.retry_config is not None:
            return 0  # the user has told obstore how long to try
        if cause is Cause.UNREACHABLE:
            return LIMITS.patience if self._has_connected else LIMITS.first_contact
        if cause is Cause.NO_CREDENTIALS:
            return LIMITS.patience if self.bucket_exists else 0  # keys that worked are being renewed
        return LIMITS.patience if cause in (Cause.PASSING, Cause.STALLED) else 0

    def _log_in(self, unsigned: Settings, location: str) -> bool:
        """After an unsigned request was refused, try the keys of the cloud machine. Return whether it has any.

        The machine is asked only then, so that public data never waits for it.
        """
        if may_ask_the_machine() and not self._asked_the_machine:
            signed = unsigned.with_machine_credentials()
            trial = replace(signed, client_options={"timeout": _METADATA_TIMEOUT}, retry_config={"max_retries": 0})
            try:
                self.runner(trial).run(Call("head", location, (), LIMITS.stall))
                self.settings = signed
            except RequestFailed as failure:
                if failure.cause is not Cause.NO_CREDENTIALS:
                    self.settings = signed
            self._asked_the_machine = True
        return self.settings is not unsigned

    def _error(self, location: str, failure: RequestFailed, waited: float) -> Exception:
        settings, detail = self.settings, failure.detail
        server = without_secrets(settings.endpoint) if settings.endpoint else "the server"
        match failure.cause:
            case Cause.ABSENT:
                return FileNotFoundError(errno.ENOENT, "No such object", location)
            case Cause.NO_BUCKET:
                return Refused(f"{location}: {server} has no bucket {settings.bucket!r}. Check the name, or create it.")
            case Cause.DENIED | Cause.NO_CREDENTIALS:
                return Refused(f"{location}: {self._why_denied(failure)}")
            case Cause.WRONG_REGION:
                return Refused(f"{location}: the bucket is in another region ({detail}). Set AWS_REGION to its own.")
            case Cause.NO_RANGES:
                return Refused(f"{location}: {server} does not serve byte ranges. Download it, or use one that does.")
            case Cause.UNREACHABLE | Cause.STALLED | Cause.PASSING:
                return Failed(
                    f"{location}: gave up on {server} after {waited:.0f} s ({detail}). "
                    "Check the network and the address, and run it again."
                )
        return Refused(f"{location}: {server} turned the request down: {detail}. Check the URL and the endpoint.")

    def _why_denied(self, failure: RequestFailed) -> str:
        settings = self.settings
        if is_web(settings.root):
            return f"permission denied ({failure.detail}). If this is a signed URL, it may have expired: get a new one."
        if settings.found_no_credentials or failure.cause is Cause.NO_CREDENTIALS:
            return f"no credentials were found, and this is not public. {_HOW_TO_LOG_IN[settings.scheme]}"
        return f"permission denied ({failure.detail}). Check that the credentials are current, and allow this there."
