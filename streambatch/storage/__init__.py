"""Bytes in files, on any store: ranged reads that survive faults, atomic writes, and the caches on this machine."""

from streambatch.storage.cache import BlockCache
from streambatch.storage.location import Location, pinned
from streambatch.storage.open_files import LocalFile
from streambatch.storage.store import Stat, is_storage_failure
from streambatch.storage.user_cache import cache_folder, taking_turns

__all__ = [
    "BlockCache",
    "LocalFile",
    "Location",
    "Stat",
    "cache_folder",
    "is_storage_failure",
    "pinned",
    "taking_turns",
]
