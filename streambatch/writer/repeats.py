"""Recognising records that a dataset has already, so that an append which is run again adds nothing twice.

The manifest lists a checksum of the records of each commit and each part. It is the sum of the records' own checksums,
so it is the same in any order, in shards of any size, and however the records are divided into parts.
"""

from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

_NUMBER_DIGITS = 9


def record_checksum(key: bytes, values: Iterable[bytes]) -> int:
    """A key that only numbers its record is left out, because a second run goes on from the last number."""
    total = xxh3_64_intdigest(b"" if len(key) >= _NUMBER_DIGITS and key.isdigit() else key)
    for value in values:
        total = xxh3_64_intdigest(value, total)
    return total


def sum_as_text(total: int) -> str:
    return f"{total % 2**64:016x}"
