"""Where every record is and how long it is, without reading a shard."""

from streambatch.index.build import build_index

__all__ = ["build_index"]
