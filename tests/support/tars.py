"""Making small tars, and reading them through the format interface alone."""

import gzip
import io
import tarfile

import numpy as np
import zstandard

from streambatch import formats
from streambatch.core.checksum import checksum
from streambatch.core.columns import KEY, to_records
from streambatch.core.schema import Field
from streambatch.formats.base import SEEKABLE, FetchedBlock, FetchedBlocks, Shard
from streambatch.formats.compression import sniff
from streambatch.formats.decoding import Decoding
from streambatch.storage import Location

END = bytes(1024)
COMPRESSORS = {None: bytes, "gzip": gzip.compress, "zstd": zstandard.compress}


def member(name, data=b"", format=tarfile.PAX_FORMAT, **attributes):
    info = tarfile.TarInfo(name)
    info.size = len(data)
    for attribute, value in attributes.items():
        setattr(info, attribute, value)
    return info.tobuf(format, "utf-8") + data + bytes(-len(data) % 512)


def tar(members, **options):
    pairs = members.items() if isinstance(members, dict) else members
    return b"".join(member(name, data, **options) for name, data in pairs) + END


def patched(data, offset, new, signed=False):
    """Overwrite bytes of a header, and give it the right checksum again."""
    data, start = bytearray(data), offset // 512 * 512
    data[offset : offset + len(new)] = new
    data[start + 148 : start + 156] = b" " * 8
    total = np.frombuffer(data[start : start + 512], np.int8 if signed else np.uint8).sum()
    data[start + 148 : start + 155] = b"%06o\0" % total
    return bytes(data)


def npy(array, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asanyarray(array), **options)
    return file.getvalue()


def shard_at(path, data=None):
    if data is None:
        data = path.read_bytes()
    else:
        path.write_bytes(data)
    return Shard(Location(path), len(data), sniff(data[:4]))


def scan(shard, block_size=1 << 20, **decoding):
    return list(formats.get("webdataset", {}, Decoding(**decoding)).scan(shard, block_size))


def fetched_block(shard, block):
    data = shard.location.read(block.offset, block.offset + block.size)
    assert checksum(data) == block.checksum
    return FetchedBlock(shard, block, np.frombuffer(data, np.uint8).copy())


def tables(reader, shard, blocks):
    if all(block.chain == SEEKABLE for block in blocks):
        return [reader.decode(FetchedBlocks.of(*[fetched_block(shard, block) for block in blocks]))] if blocks else []
    cursor = reader.open(shard, 0)
    try:
        return [cursor.read(block) for block in blocks]
    finally:
        cursor.close()


def read(shard, block_size=1 << 20, **decoding):
    """A foreign tar's records with their keys: scanned first, then read by their blocks."""
    scanned = scan(shard, block_size, decode=False)
    fields = {name: Field("other") for _, table in scanned for name in table}
    reader = formats.get("webdataset", fields, Decoding((KEY, *fields), **decoding))
    records = [record for table in tables(reader, shard, [b for b, _ in scanned]) for record in to_records(table)]
    assert [list(map(len, table.values())) for _, table in scanned] == [[b.records] * len(t) for b, t in scanned]
    assert len(records) == sum(block.records for block, _ in scanned)
    return records
