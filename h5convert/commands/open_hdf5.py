"""`open_hdf5`: from HDF5 files to a dataset in one line."""

import inspect
import os
from collections.abc import Iterable
from typing import Any

from h5convert import storage
from h5convert.commands.convert import OPTIONS, PathOrUrl, convert
from h5convert.commands.keywords import parse_request
from h5convert.common.digests import digest
from h5convert.errors import InvalidArgument, Refused
from h5convert.reader.datasets.shards import ShardDataset
from h5convert.storage import without_secrets
from h5convert.storage.machine import private_folder, user_cache_folder

_OF_THE_DATASET = inspect.signature(ShardDataset).parameters.keys() - {"path", "fields", "sources"}


def open_hdf5(sources: PathOrUrl | Iterable[PathOrUrl], **options: Any) -> ShardDataset:
    """`convert(sources, link=True)` into the user's cache folder, and then `ShardDataset`.

    It takes the keywords of both: `fields` is that of `convert`, and `transform` that of the dataset. Called again,
    it converts only what has changed. Every rank of a job may call it.
    """
    if odd := options.keys() & {"out", "link", "check", "dry_run"}:
        raise InvalidArgument(f"open_hdf5 takes no {min(odd)}=. Call convert and ShardDataset yourself.")
    for_dataset = {name: value for name, value in options.items() if name in _OF_THE_DATASET}
    keywords = {name: value for name, value in options.items() if name not in _OF_THE_DATASET - {"storage_options"}}
    keywords = {"link": True, "wait": True, **keywords}
    keywords["sources"] = [sources] if isinstance(sources, str | os.PathLike) else list(sources)

    try:
        parent = os.path.join(private_folder(user_cache_folder()), "linked")
    except OSError as error:
        raise Refused(
            f"{user_cache_folder()}: this cannot hold the cache: {error.strerror}. Name another as XDG_CACHE_HOME."
        ) from None
    request = parse_request(keywords | {"out": parent}, OPTIONS)
    locations = [without_secrets(storage.absolute(each)) for each in request.arguments]
    out = os.path.join(parent, digest(ascii([locations, request.options.to_json()])))
    convert(out=out, **keywords)
    return ShardDataset(out, **for_dataset)
