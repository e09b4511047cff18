"""The one hash behind checksums, content ids and task keys: XXH3, 128 bits."""

import xxhash

Hasher = xxhash.xxh3_128


def digest(data: bytes | str) -> str:
    """Return the hash of some bytes or a text, as 32 hex digits."""
    return xxhash.xxh3_128_hexdigest(data.encode("utf-8", "surrogatepass") if isinstance(data, str) else data)
