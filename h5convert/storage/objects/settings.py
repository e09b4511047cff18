"""How to reach a bucket, from the storage options, the usual variables and the AWS profile. No request is made.

obstore reads no profile, so botocore is asked for those.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from h5convert.common.shared_state import while_any_is_inside
from h5convert.errors import Refused
from h5convert.storage import SIGNED_URLS, StorageOptions, is_web

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_KEYS_LAST = timedelta(minutes=10)  # botocore renews keys at least this long before they end
_OF_THE_MACHINE = ("container-role", "iam-role")  # these take a request, which obstore makes once one is refused

# obstore takes these apart from a store's configuration. The command line has only flat options.
_CLIENT_OPTIONS = (
    "allow_http allow_invalid_certificates connect_timeout default_content_type default_headers http1_only http2_only "
    "http2_keep_alive_interval http2_keep_alive_timeout http2_keep_alive_while_idle pool_idle_timeout "
    "pool_max_idle_per_host proxy_url proxy_ca_certificate proxy_excludes root_certificate randomize_addresses "
    "read_timeout timeout user_agent"
)

# Options and variables that hold credentials or say where they are, less the prefixes `aws_`, `google_` and `azure_`.
_CREDENTIALS = {
    "s3": "access_key_id web_identity_token_file container_credentials_relative_uri container_credentials_full_uri",
    "gs": "service_account service_account_path service_account_key application_credentials bearer_token",
    "az": "account_key access_key master_key sas_key sas_token token bearer_token client_secret "
    "federated_token_file use_azure_cli use_emulator fabric_session_token",
}
_PREFIXES = {"s3": ("aws_",), "gs": ("google_",), "az": ("azure_storage_", "azure_")}


@dataclass(frozen=True, repr=False)  # no repr, since it holds secrets
class Keys:
    """Fixed AWS keys, as a credential provider for obstore.

    Given in obstore's configuration instead, they would be mixed with the session token of the environment.
    """

    access_key_id: str
    secret_access_key: str
    token: str | None

    def __call__(self) -> dict[str, Any]:
        return {**vars(self), "expires_at": None}


@dataclass(frozen=True)
class RenewedKeys:
    """A credential provider for AWS keys that expire: those of a role, of SSO or of a program. It can be pickled."""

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
    """What an AWS profile says about credentials, region and endpoint."""

    keys: Keys | RenewedKeys | None = None
    region: str | None = None
    endpoint: str | None = None
    has_own_endpoint: bool = False  # or else that is the region's usual one


def has_profiles(name: str | None) -> bool:
    """Return whether any AWS profile may apply. If none does, botocore's slow import is spared."""
    if name or os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE"):
        return True
    return any(os.path.isfile(os.path.expanduser(os.environ.get(name, usual))) for name, usual in _FILES.items())


def read_profile(root: str, name: str | None, region: str | None, needs_keys: bool) -> Profile:
    """Read the AWS profile of this name, or else the one that the variables choose. Variables win over its values."""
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
    """Return botocore's credentials. Each process has its own, since they renew over connections of their own."""
    return _session(profile).get_credentials()


def _no_credentials(root: str, profile: str | None, error: Exception) -> Refused:
    name = profile or os.environ.get("AWS_DEFAULT_PROFILE") or os.environ.get("AWS_PROFILE") or "default"
    return Refused(
        f"{root}: the AWS profile {name!r} gave no credentials ({type(error).__name__}). Log in again, or check it."
    )


@dataclass(frozen=True, repr=False)  # no repr, since it holds secrets
class Settings:
    """All that is needed to make a client for one bucket or host."""

    root: str  # the scheme and the bucket or host
    config: dict[str, Any] = field(default_factory=dict)
    client_options: dict[str, Any] = field(default_factory=dict)
    retry_config: dict[str, Any] | None = None
    credential_provider: Any = None
    signed_urls: dict[str, str] = field(default_factory=dict)
    endpoint: str | None = None
    found_no_credentials: bool = False  # so requests go unsigned

    @property
    def scheme(self) -> str:
        return self.root.partition("://")[0]

    @property
    def bucket(self) -> str:
        return self.root.partition("://")[2]

    def with_machine_credentials(self) -> "Settings":
        """Return these settings with signing switched on, so that obstore asks the cloud machine for keys."""
        config = {name: value for name, value in self.config.items() if name != "skip_signature"}
        return replace(self, config=config, found_no_credentials=False)


def may_ask_the_machine() -> bool:
    return not _is_true(os.environ.get("AWS_EC2_METADATA_DISABLED"))


@while_any_is_inside
@contextlib.contextmanager
def without_empty_variables() -> Iterator[None]:
    """Hide empty cloud variables for a while. CI sets a missing secret to "", which obstore would take for a value."""
    prefixes = tuple(prefix for each in _PREFIXES.values() for prefix in each)
    empty = {name: "" for name, value in os.environ.items() if not value and name.lower().startswith(prefixes)}
    for name in empty:
        del os.environ[name]
    try:
        yield
    finally:
        os.environ.update(empty)


def resolve(root: str, options: StorageOptions) -> Settings:
    """Combine the storage options, the variables and the AWS profile into the settings for a bucket."""
    flat = {**options, **options.get("config", {})}
    flat.pop("config", None)
    client_options = dict(flat.pop("client_options", None) or {})
    for name in _CLIENT_OPTIONS.split():
        if name in flat:
            client_options[name] = flat.pop(name)
    settings = Settings(
        root,
        client_options=client_options,
        retry_config=flat.pop("retry_config", None),
        credential_provider=flat.pop("credential_provider", None),
        signed_urls=flat.pop(SIGNED_URLS, {}),
    )
    if is_web(root):
        return settings  # the other options are meant for a bucket in the same command
    given = {_plain_name(settings.scheme, name): value for name, value in flat.items()}
    if "endpoint_url" in given:
        given["endpoint"] = given.pop("endpoint_url")
    if settings.scheme == "s3":
        settings = _with_aws_defaults(replace(settings, config=given))
    else:
        settings = replace(settings, config=flat, endpoint=given.get("endpoint") or given.get("base_url"))
    if _has_credentials(settings) or _is_true(_stated(settings).get("skip_signature")):
        return settings
    return replace(settings, config=settings.config | {"skip_signature": True}, found_no_credentials=True)


def _plain_name(scheme: str, name: str) -> str:
    name = name.lower()
    for prefix in _PREFIXES[scheme]:
        name = name.removeprefix(prefix)
    return name


def _stated(settings: Settings) -> dict[str, Any]:
    """Return what the variables and the options say together, by their names without prefixes."""
    prefixes = _PREFIXES[settings.scheme]
    variables = {name: value for name, value in os.environ.items() if value and name.lower().startswith(prefixes)}
    return {_plain_name(settings.scheme, name): value for name, value in (variables | settings.config).items()}


def _has_credentials(settings: Settings) -> bool:
    if settings.credential_provider:
        return True
    if settings.scheme == "gs" and _has_gcloud_login():
        return True
    return not _stated(settings).keys().isdisjoint(_CREDENTIALS[settings.scheme].split())


def _has_gcloud_login() -> bool:
    folder = os.environ.get("APPDATA") or os.path.expanduser("~/.config")
    return os.path.exists(os.path.join(folder, "gcloud", "application_default_credentials.json"))


def _with_aws_defaults(settings: Settings) -> Settings:
    """Fill in the keys, the region and the endpoint that the options leave open, as boto3 would."""
    config = dict(settings.config)
    name = config.pop("profile", None)
    stated = _stated(settings)
    keys = settings.credential_provider
    if not keys and "access_key_id" in config and "secret_access_key" in config:
        token = config.pop("session_token", None) or config.pop("token", None)
        keys = Keys(config.pop("access_key_id"), config.pop("secret_access_key"), token)
    as_option = [config.pop(key, None) for key in ("endpoint_url_s3", "endpoint")]
    as_variable = stated.get("endpoint_url_s3") or stated.get("endpoint_url")
    endpoint = next(filter(None, as_option), None)

    if has_profiles(name):
        has_keys = keys or not config.keys().isdisjoint(["access_key_id", "secret_access_key", "session_token"])
        needs_keys = not has_keys and not _is_true(stated.get("skip_signature"))
        region = stated.get("region") or stated.get("default_region")
        profile = read_profile(settings.root, name, region, needs_keys)
        keys = keys or profile.keys
        if profile.region:
            config["region"] = profile.region
        # botocore may have been told to ignore the variables. It does not know obstore's own, AWS_ENDPOINT.
        if as_variable or (profile.has_own_endpoint and "endpoint" not in stated):
            endpoint = endpoint or profile.endpoint
    endpoint = endpoint or as_variable or stated.get("endpoint")
    if endpoint:
        config["aws_endpoint_url_s3"] = endpoint  # of obstore's names for it, this one wins
    return replace(settings, config=config, credential_provider=keys, endpoint=endpoint)


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on", "y")
