"""Small datasets in every format, and reading any source through its index and format alone."""

import gzip
import itertools
import json
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from streambatch import ShardWriter, formats
from streambatch.core.columns import to_records
from streambatch.formats.base import SEEKABLE, FetchedBlocks
from streambatch.formats.decoding import Decoding
from streambatch.index import open_index
from support.tars import npy, piece, tar

COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".zst": zstandard.compress}


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def put(path, data):
    """Write bytes, or records as JSON Lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else jsonl(data))
    return path


def parquet(table, **options):
    out = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else pa.table(table), out, **options)
    return out.getvalue().to_pybytes()


def webdataset(records):
    """Records with an `id`, `tokens` and `text` as the members `cls`, `npy` and `txt`."""
    encoders = {
        "cls": lambda r: b"%d" % r["id"],
        "npy": lambda r: npy(r["tokens"]),
        "txt": lambda r: r["text"].encode(),
    }
    return tar((f"{record['id']}.{name}", encode(record)) for record in records for name, encode in encoders.items())


def own(folder, records, **options):
    with ShardWriter(folder, **options) as writer:
        writer.write_all(records)
    return folder


def tables(index, **decoding):
    reader = formats.get(index.format, index.fields, Decoding(**decoding))
    blocks = [(index.blocks.shard.item(number), index.blocks[number]) for number in range(len(index.blocks))]
    for (number, chain), run in itertools.groupby(blocks, lambda pair: (pair[0], pair[1].chain)):
        shard = index.shards[number]
        if chain == SEEKABLE:
            yield reader.decode(FetchedBlocks.of(*[piece(shard, block) for _, block in run]))
        else:
            with closing(reader.open(shard, chain)) as cursor:
                yield from (cursor.read(block) for _, block in run)


def records_of(index, **decoding):
    return [record for table in tables(index, **decoding) for record in to_records(table)]


def read(source, storage_options=None, **decoding):
    """A source's records, with lists in the place of arrays."""
    return plain(records_of(open_index(source, storage_options=storage_options), **decoding))


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value
