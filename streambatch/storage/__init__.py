"""Bytes in files, on any store: ranged reads that survive faults, atomic writes, and a disk cache of blocks."""

from streambatch.storage.cache import BlockCache
from streambatch.storage.location import Location
from streambatch.storage.store import Stat

__all__ = ["BlockCache", "Location", "Stat"]
