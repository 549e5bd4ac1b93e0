"""Writing datasets: values become tar members, members blocks, blocks shards, and a manifest commits them."""

from streambatch.writer.parallel import write_parallel
from streambatch.writer.parts import commit
from streambatch.writer.shard_writer import ShardWriter

__all__ = ["ShardWriter", "commit", "write_parallel"]
