"""AWS keys, endpoints and regions as boto3 finds them, since obstore reads no profile. No request is made."""

import functools
import os
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from h5convert.errors import Refused

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_KEYS_LAST = timedelta(minutes=10)  # botocore renews keys at least this long before they end
_OF_THE_MACHINE = ("container-role", "iam-role")  # these take a request, which obstore makes once one is refused


@dataclass(frozen=True, repr=False)  # no repr, since it holds secrets
class Keys:
    """A credential provider for obstore, which would add the environment's token to keys in its configuration."""

    access_key_id: str
    secret_access_key: str
    token: str | None

    def __call__(self) -> dict[str, Any]:
        return {**vars(self), "expires_at": None}


@dataclass(frozen=True)
class RenewedKeys:
    """The same for a role, SSO or a program. It pickles, for the helper process."""

    root: str
    profile: str | None

    def __call__(self) -> dict[str, Any]:
        try:
            credentials = _renewing_credentials(self.profile, os.getpid())
            frozen = credentials.get_frozen_credentials()
        except Exception as error:  # whose message may quote a secret
            raise _no_credentials(self.root, self.profile, error) from None
        keys = Keys(frozen.access_key, frozen.secret_key, frozen.token)
        end_sooner = credentials.refresh_needed(_KEYS_LAST.total_seconds())  # then each request asks anew, as in boto3
        return keys() | {"expires_at": datetime.now(UTC) + (timedelta() if end_sooner else _KEYS_LAST)}


class Profile(NamedTuple):
    keys: Keys | RenewedKeys | None = None
    region: str | None = None
    endpoint: str | None = None
    has_own_endpoint: bool = False  # or else that is the region's usual one


def has_profiles(name: str | None) -> bool:
    """Without any, obstore reads the variables itself. That spares botocore's import, a sixth of a second."""
    if name or os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE"):
        return True
    return any(os.path.isfile(os.path.expanduser(os.environ.get(name, usual))) for name, usual in _FILES.items())


def read_profile(root: str, name: str | None, region: str | None, needs_keys: bool) -> Profile:
    """The profile of this name, or else the one that the variables choose, with the variables that win over it."""
    try:
        from botocore import UNSIGNED, exceptions
        from botocore.config import Config
        from botocore.credentials import RefreshableCredentials
    except ImportError:
        raise Refused(f"{root}: AWS profiles need botocore. Run: pip install 'h5convert[cloud]'") from None
    try:
        session = _session(name)
        region = region or session.get_config_variable("region")
        # Unsigned, and with no mode to detect, a client asks nobody for anything.
        plain = Config(signature_version=UNSIGNED, defaults_mode="legacy", region_name=region)
        endpoint, usual = (
            session.create_client("s3", config=config).meta.endpoint_url
            for config in (plain, plain.merge(Config(ignore_configured_endpoint_urls=True)))
        )
        credentials = session.get_credentials() if needs_keys else None
    except exceptions.ProfileNotFound as error:
        missing = error.kwargs["profile"]
        raise Refused(f"{root}: there is no AWS profile {missing!r}. Check AWS_PROFILE and ~/.aws/config.") from None
    except exceptions.ConfigParseError as error:
        path = error.kwargs["path"]
        raise Refused(f"{path}: this is not a valid file of AWS profiles. Mend it, or move it away.") from None
    except (exceptions.BotoCoreError, OSError, ValueError) as error:
        raise _no_credentials(root, name, error) from None

    keys: Keys | RenewedKeys | None = None
    if isinstance(credentials, RefreshableCredentials):
        keys = RenewedKeys(root, name)
    elif credentials:
        keys = Keys(credentials.access_key, credentials.secret_key, credentials.token)
    return Profile(keys, region, endpoint, endpoint != usual)


def _session(profile: str | None) -> Any:
    from botocore.session import Session

    session = Session(profile=profile)
    for method in _OF_THE_MACHINE:
        session.get_component("credential_provider").remove(method)
    return session


@functools.cache
def _renewing_credentials(profile: str | None, process: int) -> Any:
    """Kept for each process, since they renew themselves over connections that a fork must not share."""
    return _session(profile).get_credentials()


def _no_credentials(root: str, profile: str | None, error: Exception) -> Refused:
    name = profile or os.environ.get("AWS_DEFAULT_PROFILE") or os.environ.get("AWS_PROFILE") or "default"
    return Refused(
        f"{root}: the AWS profile {name!r} gave no credentials ({type(error).__name__}). Log in again, or check it."
    )
