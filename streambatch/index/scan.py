"""Reading one foreign shard from end to end, to find its blocks, fields and lengths."""

from collections.abc import Callable, Mapping

from streambatch import formats
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.formats.decoding import Decoding
from streambatch.formats.recognize import shard_at
from streambatch.index.listing import File
from streambatch.index.measure import Measurer
from streambatch.index.model import ShardIndex
from streambatch.index.stored import StoredIndex

BLOCK_SIZE = 1_000_000

_ONCE_MISMEASURED = ("mp3", "ogg", "oga", "opus")


def scan_file(file: File, advance: Callable[[int], object], fields: Mapping[str, Field] | None = None) -> ShardIndex:
    """Index a file, calling `advance` with the stored size of each block. `fields` are the dataset's, if known."""
    shard, measurer, blocks = shard_at(file.location, file.size), Measurer(), []
    reader = formats.get(file.format, fields or {}, Decoding())
    for block, table in reader.scan(shard, BLOCK_SIZE):
        blocks.append(block)
        try:
            measurer.add_table(reader.measurable(table))
        except DataError as error:
            raise DataError(f"{file.location}: {error}") from None
        advance(block.size)
    return ShardIndex(shard, file.stamp, blocks, *reader.indexed(*measurer.finish()))


def misleads(index: StoredIndex) -> bool:
    """Whether a shared index may hold wrong lengths.

    One that does not note how it was scanned is from version 0.1, which took an estimate for the length of some MP3
    files and counted only the first stream of an Ogg file.
    """
    codecs_used = {(field.codec or "").removesuffix(".gz") for field in index.fields.values()}
    return "scan" not in index.manifest.notes and not codecs_used.isdisjoint(_ONCE_MISMEASURED)
