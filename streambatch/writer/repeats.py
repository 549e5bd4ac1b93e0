"""Recognising records that a dataset has already, so that an append which is run again adds nothing twice.

The manifest lists a checksum of the records of each commit and each part. It is the sum of the records' own checksums,
so it is the same in any order, in shards of any size, and however the records are divided into parts.
"""

from xxhash import xxh3_64_intdigest

_NUMBER_DIGITS = 9

NUMBERED = xxh3_64_intdigest(b"")
"""Stands for every key that only numbers its record, because a second run goes on from the last number."""

with_value = xxh3_64_intdigest
"""A record's checksum starts as its key's, and `with_value(encoded, checksum)` takes in each value in turn."""


def key_checksum(key: bytes) -> int:
    return NUMBERED if len(key) >= _NUMBER_DIGITS and key.isdigit() else xxh3_64_intdigest(key)


def sum_as_text(total: int) -> str:
    return f"{total % 2**64:016x}"
