"""Buckets and web servers, through obstore.

A call passes from `bucket` (the Storage interface) to `connection` (retries and messages) to `client` (one attempt).
In a forked process, `helper` carries it to a client in a fresh interpreter.

Only an absent or a replaced object is an OSError. Any other failure is an H5ConvertError, so that code which copes
with a bad file never takes an outage or a wrong key for one.
"""

import os
from importlib.util import find_spec
from typing import NamedTuple

from h5convert.errors import Refused
from h5convert.storage import StorageOptions
from h5convert.storage.objects.bucket import ObjectStorage
from h5convert.storage.objects.connection import Connection
from h5convert.storage.objects.settings import resolve

_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_")  # the prefixes of those that decide how a bucket is reached


class _Connected(NamedTuple):
    options: StorageOptions
    variables: dict[str, str]
    storage: ObjectStorage


_connected: dict[str, list[_Connected]] = {}  # by bucket


def connect(location: str, options: StorageOptions) -> ObjectStorage:
    """Return the storage of a location's bucket.

    It is shared, so that its connections are reused. No request is made.
    """
    root = "/".join(location.split("/")[:3])
    variables = {name: value for name in os.environ if name.startswith(_VARIABLES) and (value := os.getenv(name))}
    known = _connected.setdefault(root, [])
    for each in known:
        if each.options == options and each.variables == variables:
            return each.storage
    if find_spec("obstore") is None:
        raise Refused(f"{location}: object storage needs the extra `cloud`. Run: pip install 'h5convert[cloud]'")
    storage = ObjectStorage(Connection(resolve(root, options)), dict(options))
    known.append(_Connected(dict(options), variables, storage))
    return storage
