"""The one checksum of stored bytes: XXH3, 64 bits."""

from collections.abc import Iterable

import xxhash


def checksum(data: bytes | bytearray | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data)


def checksum_of_parts(parts: Iterable[memoryview]) -> int:
    """The checksum of the parts joined."""
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.intdigest()
