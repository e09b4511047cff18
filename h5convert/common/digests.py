"""The one hash behind checksums, content ids and task keys: XXH3, 128 bits."""

from collections.abc import Callable

import xxhash

Hasher = xxhash.xxh3_128


def digest(data: bytes | str) -> str:
    return xxhash.xxh3_128_hexdigest(data.encode("utf-8", "surrogatepass") if isinstance(data, str) else data)


def digest_file(path: str, abandoned: Callable[[], bool] = bool) -> str:
    """`abandoned` lets another thread cut a long read short."""
    hasher, buffer = Hasher(), memoryview(bytearray(1 << 18))
    with open(path, "rb", buffering=0) as file:
        while not abandoned() and (size := file.readinto(buffer)):
            hasher.update(buffer[:size])
    return hasher.hexdigest()
