"""Reading one foreign shard from end to end, to find its blocks, fields and lengths."""

import warnings
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

from streambatch import formats
from streambatch.core.arguments import missing_extra
from streambatch.core.columns import Coded, Column, Encoded, Objects
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.formats import codecs
from streambatch.formats.decoding import Decoding
from streambatch.formats.recognize import shard_at
from streambatch.index.discover import File
from streambatch.index.measure import Measurer
from streambatch.index.merge import Columns, Measure
from streambatch.index.store import ShardIndex

BLOCK_SIZE = 1_000_000


def reads_audio() -> bool:
    return find_spec("soundfile") is not None


def scan_file(file: File, advance: Callable[[int], object]) -> ShardIndex:
    """Index a file, calling `advance` with the stored size of each block."""
    shard, measurer, blocks = shard_at(file.location, file.size), Measurer(), []
    is_tar = file.format == "webdataset"
    for block, table in formats.get(file.format, {}, Decoding()).scan(shard, BLOCK_SIZE):
        blocks.append(block)
        try:
            measurer.add_table({name: _measurable(name, c) for name, c in table.items()} if is_tar else table)
        except DataError as error:
            raise DataError(f"{file.location}: {error}") from None
        advance(block.size)
    fields, columns = measurer.finish()
    if is_tar:
        if any(map(codecs.is_audio, fields)) and not reads_audio():
            warnings.warn(str(missing_extra("soundfile", "audio", "indexing the lengths of audio")), stacklevel=1)
        fields = {name: _member_field(name, field) for name, field in fields.items()}
        columns = {**columns, **_frames(fields, columns)}
    return ShardIndex(shard, file.stamp, blocks, fields, columns)


def _measurable(name: str, column: Column) -> Column:
    """Put headers in the place of audio, and leave images and other costly members undecoded."""
    if codecs.is_audio(name) and reads_audio():
        return _replaced(column, lambda value: _audio_header(name, value.raw))
    if codecs.kind(name) == "other":
        return _replaced(column, lambda value: object())
    if isinstance(column, Objects | Encoded):
        return _replaced(column, lambda value: value.decode(value.raw))
    return column


def _replaced(column: Column, convert: Callable[[Coded], Any]) -> Column:
    """A member that cannot be decoded has no length. It fails when it is read, where the user may skip it."""

    def converted(value: Any) -> Any:
        try:
            return convert(value) if type(value) is Coded else value
        except DataError:
            return None

    return Objects.of([converted(value) for value in column.values()])


def _audio_header(name: str, data: bytes) -> dict[str, float]:
    header = codecs.audio_header(name, data)
    return {**header._asdict(), "duration": header.duration}


def _member_field(name: str, measured: Field) -> Field:
    kind = codecs.kind(name)
    return Field(kind, optional=measured.optional) if kind in ("json", "other") else measured


def _frames(fields: Mapping[str, Field], columns: Columns) -> Columns:
    """Audio is decoded to an array whose first axis is its frames, so that is the length of the field itself."""
    counts = {name: columns.get(Measure((name, "frames"), "value")) for name in fields if codecs.is_audio(name)}
    return {Measure((name,), 0): None if fields[name].optional else frames for name, frames in counts.items()}
