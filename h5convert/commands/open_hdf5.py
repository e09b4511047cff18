"""`open_hdf5`: from HDF5 files to a dataset in one line."""

import inspect
import os
from collections.abc import Iterable
from typing import Any

from h5convert import storage
from h5convert.commands.convert import convert
from h5convert.commands.keywords import PathOrUrl, parse_request
from h5convert.common.digests import digest
from h5convert.errors import InvalidArgument, Refused
from h5convert.reader.datasets.shards import ShardDataset
from h5convert.storage import without_secrets
from h5convert.storage.machine import private_folder, user_cache_folder

_OF_THE_DATASET = inspect.signature(ShardDataset).parameters.keys() - {"path", "fields", "sources"}


def open_hdf5(sources: PathOrUrl | Iterable[PathOrUrl], **options: Any) -> ShardDataset:
    """Open HDF5 files as a `ShardDataset` in one call.

    This runs `convert(sources, link=True)` into your cache folder, and opens the result. Fields that are fast to read
    where they lie stay in the sources, and the others are copied. Called again, it converts only what has changed.
    Every rank of a job may call it. Its outputs lie in `h5convert-UID/linked` of that folder, and you may delete them
    while nothing reads them.

    Args:
        sources: HDF5 files, folders, globs or URLs.
        **options: Keywords of `convert` and of `ShardDataset`. `fields` is that of `convert`, and `transform` is that
            of the dataset, so it runs on each sample as it is read.

    Example:
        ds = open_hdf5("raw/", fields=["image", "label"])
        loader = ShardLoader(ds, batch_size=64, shuffle=True)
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
    request = parse_request(keywords | {"out": parent})
    locations = [without_secrets(storage.absolute(each)) for each in request.arguments]
    out = os.path.join(parent, digest(ascii([locations, request.options.to_json()])))
    convert(out=out, **keywords)
    return ShardDataset(out, **for_dataset)
