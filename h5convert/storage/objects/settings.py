"""How to reach a bucket: from the storage options, the usual variables and the AWS profile. No request is made."""

import configparser
import os
from dataclasses import dataclass, field, replace
from typing import Any

from h5convert.errors import Refused
from h5convert.storage import SIGNED_URLS, StorageOptions, is_web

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

# What a profile may hold, and obstore's name for each.
_PROFILE_KEYS = {
    "aws_access_key_id": "access_key_id",
    "aws_secret_access_key": "secret_access_key",
    "aws_session_token": "session_token",
}
_NEEDS_BOTO3 = {"role_arn", "sso_session", "sso_start_url", "credential_process", "login_session"}


@dataclass(frozen=True, repr=False)  # no repr, since it holds secrets
class Settings:
    root: str  # the scheme and the bucket or host
    config: dict[str, Any] = field(default_factory=dict)
    client_options: dict[str, Any] = field(default_factory=dict)
    retry_config: dict[str, Any] | None = None
    credential_provider: Any = None
    signed_urls: dict[str, str] = field(default_factory=dict)
    boto3_profile: str | None = None  # a profile whose keys only boto3 can get
    endpoint: str | None = None
    found_no_credentials: bool = False  # so requests go unsigned

    @property
    def scheme(self) -> str:
        return self.root.partition("://")[0]

    @property
    def bucket(self) -> str:
        return self.root.partition("://")[2]

    def with_machine_credentials(self) -> "Settings":
        """Signed after all, so that obstore asks the cloud machine's metadata service for keys."""
        config = {name: value for name, value in self.config.items() if name != "skip_signature"}
        return replace(self, config=config, found_no_credentials=False)


def may_ask_the_machine() -> bool:
    return not _is_true(os.environ.get("AWS_EC2_METADATA_DISABLED"))


def resolve(root: str, options: StorageOptions) -> Settings:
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
    """What the variables and the options say, by plain names."""
    prefixes = _PREFIXES[settings.scheme]
    variables = {name: value for name, value in os.environ.items() if value and name.lower().startswith(prefixes)}
    return {_plain_name(settings.scheme, name): value for name, value in (variables | settings.config).items()}


def _has_credentials(settings: Settings) -> bool:
    if settings.credential_provider or settings.boto3_profile:
        return True
    if settings.scheme == "gs" and _has_gcloud_login():
        return True
    return not _stated(settings).keys().isdisjoint(_CREDENTIALS[settings.scheme].split())


def _has_gcloud_login() -> bool:
    folder = os.environ.get("APPDATA") or os.path.expanduser("~/.config")
    return os.path.exists(os.path.join(folder, "gcloud", "application_default_credentials.json"))


def _with_aws_defaults(settings: Settings) -> Settings:
    """Fill in from the AWS profile what neither options nor variables say. obstore reads no profile."""
    config = dict(settings.config)
    chosen = config.pop("profile", None)
    stated = _stated(settings)
    name = chosen or stated.get("profile") or "default"
    profile = _read_profile(name)
    boto3_profile = None
    if chosen or not (_has_credentials(settings) or _is_true(stated.get("skip_signature"))):
        if not profile and name != "default":
            raise Refused(f"{settings.root}: there is no AWS profile {name!r}. Check AWS_PROFILE and ~/.aws/config.")
        if _NEEDS_BOTO3 & profile.keys():
            boto3_profile = name
        else:
            config = {ours: profile[key] for key, ours in _PROFILE_KEYS.items() if key in profile} | config
    if "region" in profile and not {"region", "default_region"} & stated.keys():
        config["region"] = profile["region"]
    for key in ("endpoint_url_s3", "endpoint", "endpoint_url"):
        if endpoint := config.pop(key, None):
            break
    else:
        endpoint = stated.get("endpoint_url_s3") or stated.get("endpoint_url") or stated.get("endpoint")
    endpoint = endpoint or profile.get("endpoint_url")
    if endpoint:
        config["aws_endpoint_url_s3"] = endpoint  # of obstore's names for it, this one wins
    return replace(settings, config=config, boto3_profile=boto3_profile, endpoint=endpoint)


def _read_profile(name: str) -> dict[str, str]:
    sections = [
        (os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"), name if name == "default" else f"profile {name}"),
        (os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), name),
    ]
    profile: dict[str, str] = {}
    for path, section in sections:
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(os.path.expanduser(path), "utf-8")
        except (configparser.Error, UnicodeError):  # its message would quote the line, which may be a key
            raise Refused(f"{path}: this is not a valid file of AWS profiles. Mend it, or move it away.") from None
        if parser.has_section(section):
            profile |= dict(parser[section])
    return profile


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on", "y")
