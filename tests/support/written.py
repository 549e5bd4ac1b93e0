"""Reading back what the writer's tests wrote."""

import numpy as np

from streambatch import formats
from streambatch.core.checksum import checksum
from streambatch.core.columns import KEY, to_records
from streambatch.formats.base import FetchedBlock, FetchedBlocks
from streambatch.formats.decoding import Decoding
from streambatch.index import store
from streambatch.storage import Location


def index_of(url, options=None):
    return store.load(Location(url, options))


def read_back(url, options=None, keys=False):
    """Every record, block by block through the index, with checksums checked."""
    index = index_of(url, options)
    reader = formats.get(index.format, index.fields, Decoding((KEY, *index.fields) if keys else None))
    records = []
    for number in range(len(index.blocks)):
        block, shard = index.blocks[number], index.shards[index.blocks.shard[number]]
        data = shard.location.read(block.offset, block.offset + block.size)
        assert checksum(data) == block.checksum
        records += to_records(
            reader.decode(FetchedBlocks.of(FetchedBlock(shard, block, np.frombuffer(bytearray(data), np.uint8))))
        )
    return records


def ids_in(url, options=None):
    return [record["id"] for record in read_back(url, options)]


def stray_files(url, options=None):
    """The files in a folder that its dataset does not need."""
    index = index_of(url, options)
    needed = {"streambatch.json", index.file.name, *index.shards.names}
    return sorted({file.name for file, _ in Location(url, options).files()} - needed)


def same(a, b):
    """Equal in type, dtype, shape and value, with NaN equal to itself."""
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return list(a) == list(b) and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, np.ndarray):
        return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()
    if hasattr(a, "clone"):
        return a.dtype == b.dtype and a.shape == b.shape and a.tolist() == b.tolist()
    return a == b or (a != a and b != b)
