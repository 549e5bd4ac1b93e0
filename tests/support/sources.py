"""Small datasets in every format, and reading any source through its index and format alone."""

import csv
import gzip
import io
import itertools
import json
import struct
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from streambatch import ShardWriter, formats
from streambatch.core.columns import to_records
from streambatch.formats.base import SEEKABLE, FetchedBlocks
from streambatch.formats.decoding import Decoding
from support.indexes import open_index
from support.tars import fetched_block, npy, tar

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
            yield reader.decode(FetchedBlocks.of(*[fetched_block(shard, block) for _, block in run]))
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


def arrow(table, rows=None, stream=False, **options):
    """An IPC file or stream with batches of `rows` rows."""
    table, out = pa.Table.from_pylist(table) if isinstance(table, list) else pa.table(table), pa.BufferOutputStream()
    new = pa.ipc.new_stream if stream else pa.ipc.new_file
    with new(out, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return out.getvalue().to_pybytes()


def csv_file(records, **options):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(records[0]), **options)
    writer.writeheader()
    writer.writerows(records)
    return out.getvalue().encode()


def megatron(path, sequences, dtype=np.uint16):
    """Write `path`, an .idx file, and the .bin beside it."""
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (lengths.cumsum() - lengths).astype("<i8") * np.dtype(dtype).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8 if dtype == np.uint16 else 4, len(lengths), len(lengths) + 1)
    put(path.with_suffix(".bin"), np.concatenate(sequences).astype(dtype).tobytes())
    return put(path, header + lengths.tobytes() + offsets.tobytes() + np.arange(len(lengths) + 1).tobytes())
