"""Arrow tables as our tables, and the base of the formats whose files pyarrow turns into Arrow tables."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from streambatch.core.arguments import listed
from streambatch.core.columns import ABSENT, Objects, Table
from streambatch.core.errors import DataError
from streambatch.core.paths import name_of
from streambatch.core.schema import Field, FieldPath
from streambatch.formats import codecs
from streambatch.formats.arrow_columns import field_of, holds_arrays, plain_array, to_column
from streambatch.formats.base import Format, Shard
from streambatch.formats.decoding import Decoding
from streambatch.storage import is_storage_failure

if TYPE_CHECKING:
    from streambatch.index.columns import Columns

NO_THREADS = pa.ipc.IpcReadOptions(use_threads=False)

_MEDIA = {"Image": "image/*", "Audio": "audio/*"}
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class ArrowTables(Format):
    """A scan sets `scanned_media` to the `media_codecs` of its file."""

    def __init__(self, fields: Mapping[str, Field], decoding: Decoding) -> None:
        super().__init__(fields, decoding)
        self.wanted = decoding.choose(fields)
        self.scanned_media: Mapping[str, str] = {}

    def measurable(self, table: Table) -> Table:
        media = self.scanned_media
        return {name: codecs.measurable(media[name], one) if name in media else one for name, one in table.items()}

    def indexed(self, fields: dict[str, Field], columns: "Columns") -> tuple[dict[str, Field], "Columns"]:
        return {name: replace(field, codec=self.scanned_media.get(name)) for name, field in fields.items()}, columns

    @classmethod
    def delivered(cls, fields: Mapping[str, Field]) -> Mapping[str, Field]:
        return without_pandas_index(fields)

    def table(self, arrays: Mapping[str, Any], count: int) -> Table:
        """The wanted fields of `count` rows. Another file may have a field that these lack."""
        return {
            name: to_column(arrays[name], self.fields.get(name)) if name in arrays else Objects.of([ABSENT] * count)
            for name in (arrays if self.wanted is None else self.wanted)
        }


def fields_of(rows: Any) -> dict[str, Field]:
    """The fields of an Arrow table, by its types, its counts of nulls and its first rows."""
    check_names(rows.schema.names)
    media = media_codecs(rows.schema)
    fields = {name: replace(field_of(array), path=path, codec=media.get(name)) for name, path, array in leaves(rows)}
    return without_pandas_index(fields)


def to_table(rows: Any, fields: Mapping[str, Field]) -> Table:
    """Some fields, as `fields_of` gave them, of an Arrow table."""
    return {name: to_column(array, fields[name]) for name, _, array in leaves(rows) if name in fields}


def leaves(rows: Any) -> Iterator[tuple[str, FieldPath | None, Any]]:
    """The name, path and values of each field. A struct that holds arrays gives a field for each of its members."""
    taken = set(rows.schema.names)

    def below(path: tuple[str, ...], array: Any) -> Iterator[tuple[str, FieldPath | None, Any]]:
        if pa.types.is_struct(array.type) and holds_arrays(array.type):
            paths = [(*path, member.name) for member in array.type]
            names = set(map(name_of, paths))
            if len(names) == len(paths) and taken.isdisjoint(names):
                taken.update(names)
                for inner, member in zip(paths, array.flatten(), strict=True):
                    yield from below(inner, member)
                return
        yield name_of(path), path if len(path) > 1 else None, array

    for name, array in zip(rows.schema.names, rows.columns, strict=True):
        yield from below((name,), array)


def media_codecs(schema: Any) -> dict[str, str]:
    """The codecs of the `{bytes, path}` columns that Hugging Face datasets has marked as images or audio to decode."""

    def marked(features: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
        for name, feature in features.items():
            if isinstance(feature, dict) and not isinstance(feature.get("_type"), str):
                yield from marked(feature, f"{prefix}{name}.")
            elif isinstance(feature, dict) and feature["_type"] in _MEDIA and feature.get("decode", True):
                yield f"{prefix}{name}", _MEDIA[feature["_type"]]

    try:
        return dict(marked(json.loads(schema.metadata[b"huggingface"])["info"]["features"], ""))
    except (TypeError, LookupError, ValueError, AttributeError, RecursionError):
        return {}


def without_pandas_index(fields: Mapping[str, Field]) -> dict[str, Field]:
    """pandas stores an index that has no name in a column that it names itself."""
    return {name: field for name, field in fields.items() if not _PANDAS_INDEX.fullmatch(name)}


def named_ranges(schema: Any) -> dict[str, range]:
    """pandas stores an index of evenly spaced numbers, even a named one such as `id`, only in the metadata."""
    try:
        ranges = {
            str(index["name"]): range(index["start"], index["stop"], index["step"])
            for index in json.loads(schema.metadata[b"pandas"])["index_columns"]
            if isinstance(index, dict) and index["name"] is not None
        }
    except (TypeError, LookupError, ValueError):
        return {}
    return {name: values for name, values in ranges.items() if name not in schema.names}


def range_columns(ranges: Mapping[str, range], first: int, count: int, total: int) -> dict[str, Any]:
    """The `named_ranges` of some of a file's `total` rows. A range of another length was left by a larger table."""
    parts = {name: values[first : first + count] for name, values in ranges.items() if len(values) == total}
    buffers = {name: pa.py_buffer(np.arange(part.start, part.stop, part.step)) for name, part in parts.items()}
    return {name: pa.Array.from_buffers(pa.int64(), count, [None, buffer]) for name, buffer in buffers.items()}


def check_names(names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise pa.ArrowInvalid(f"several columns are named {listed(repeated)}, and each needs a name of its own")


def without_dictionaries(batch: Any) -> Any:
    """Every batch of a categorical column carries all of its categories, which would count towards its size."""
    for number, kind in enumerate(batch.schema.types):
        if pa.types.is_dictionary(kind):
            batch = batch.set_column(number, batch.schema.names[number], plain_array(batch.column(number)))
    return batch


def size_of(rows: Any) -> int:
    """A row of bits or nulls counts as a number does, so that no block has an unbounded number of them."""
    size: int = max(rows.nbytes, 8 * len(rows))
    return size


@contextmanager
def explained(shard: Shard, format: str) -> Iterator[None]:
    """Turn what pyarrow raises for a bad file into a `DataError`."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        if is_storage_failure(error):
            raise
        raise DataError(
            f"{shard.location} cannot be read as {format}: {str(error).strip()!r}; "
            "restore the file, write it again or leave it out of the source"
        ) from error
