"""The staging folder, where finished shards wait for the commit under the names of their keys."""

import contextlib
import json
import os
from collections.abc import Collection
from typing import Any, NamedTuple, NotRequired, TypedDict

from h5convert import storage as storages
from h5convert.common.digests import digest
from h5convert.format.names import FileRecord
from h5convert.storage.base import Storage

_RECEIPT = "json"


class Receipt(TypedDict):
    """The description of a finished shard: what the manifest will list, and the files of its block checksums."""

    rows: int
    files: dict[str, FileRecord]  # by part
    side_files: NotRequired[dict[str, FileRecord]]
    images: NotRequired[dict[str, Any]]


def files_of(receipt: Receipt) -> dict[str, FileRecord]:
    """Return all files of a shard by kind. A kind is the name of a part, or of a part's block checksums."""
    return receipt["files"] | receipt.get("side_files", {})


class Finished(NamedTuple):
    """A shard that exists, published or staged."""

    receipt: Receipt
    locations: dict[str, str]  # of each kind of file that it has


class Staging(NamedTuple):
    """A folder of files named KEY.KIND. A shard's receipt is written last, so it vouches for the other files."""

    folder: str

    @property
    def storage(self) -> Storage:
        return storages.of(self.folder)

    def location(self, key: str, kind: str) -> str:
        return os.path.join(self.folder, f"{key}.{kind}")

    def temporary(self) -> str:
        """Return an unused location in this folder."""
        return self.location(os.urandom(12).hex(), "tmp")

    @property
    def temporary_folder(self) -> str:
        """The local folder for files that are still being written."""
        return self.storage.temporary_folder(self.folder)

    def temporary_path(self) -> str:
        """Return an unused local path. It is random, so that two runs of the same task do not collide."""
        return os.path.join(self.temporary_folder, f"{os.urandom(12).hex()}.tmp")

    def write(self, data: bytes) -> str:
        """Write these bytes to a new temporary location, and return that location."""
        location = self.temporary()
        self.storage.put_temporary(location, data)
        return location

    def write_receipt(self, key: str, content: Any, kind: str = _RECEIPT) -> None:
        text = json.dumps(content)
        self.storage.put(self.location(key, kind), f"{digest(text)}\n{text}".encode(), durable=False)

    def receipts(self, kind: str = _RECEIPT) -> dict[str, Any]:
        """Return the undamaged receipts by key. The files that they describe may be damaged, so callers check those."""
        keys = [name.removesuffix(f".{kind}") for name in self.names() if name.endswith(f".{kind}")]
        contents = self.storage.map(lambda key: self._receipt(key, kind), keys)
        return {key: content for key, content in zip(keys, contents, strict=True) if content}

    def _receipt(self, key: str, kind: str) -> Any:
        with contextlib.suppress(FileNotFoundError):
            checksum, _, text = self.storage.read(self.location(key, kind)).partition(b"\n")
            if checksum == digest(text).encode():  # a power cut may leave it empty
                return json.loads(text)
        return None

    def has_finished_work(self) -> bool:
        return any(not name.endswith(".tmp") for name in self.names())

    def names(self) -> list[str]:
        return [entry.name for entry in self.storage.children(self.folder)]

    def size(self) -> int:
        return sum(stamp.size for stamp in self.storage.files_below(self.folder).values())

    def clear(self, keep: Collection[str] = (), kinds: Collection[str] | None = None) -> None:
        """Delete all files except those with the keys in `keep`.

        With `kinds`, only files of those kinds are deleted.
        """
        unwanted = []
        for name in self.names():
            key, _, kind = name.partition(".")
            if key not in keep and (kinds is None or kind in kinds):
                unwanted.append(os.path.join(self.folder, name))
        self.storage.delete(unwanted)
