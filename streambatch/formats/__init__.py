"""The registry of formats, each of which is one module behind the interface in `base`.

Everywhere else a format is a string. It is a name from the registry, followed by the format's options if it has any,
as in "tokens?dtype=uint16&eos=50256". An index stores that string, so other options give another index.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import NamedTuple, Protocol, runtime_checkable
from urllib.parse import parse_qsl

from streambatch.core.arguments import listed
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.formats.base import Format
from streambatch.formats.decoding import Decoding


class FormatEntry(NamedTuple):
    """What is known of a format without importing it, so that reading tars never waits for pyarrow.

    Attributes:
        home: The module in this package, and the class in it.
        extensions: The endings of its files' names. `format=` takes these too.
        magic: A pattern that matches the start of its files, for those whose names say nothing.
        needs_options: Whether a file cannot be read without more from the user, so that its name does not choose this.
    """

    home: str
    extensions: tuple[str, ...] = ()
    magic: bytes | None = None
    needs_options: bool = False


OWN = "streambatch"
"""The format that `ShardWriter` writes."""

LIKE_FILES = "webdataset"
"""The format whose fields are named and measured as those of loose files are, and whose index serves for them."""

REGISTRY = {
    OWN: FormatEntry("tar_own.OwnTar"),
    "parquet": FormatEntry("parquet.Parquet", ("parquet", "parq", "pq"), rb"PAR1"),
    "webdataset": FormatEntry("tar_foreign.ForeignTar", ("tar", "tgz", "tzst"), rb"(?s).{257}ustar"),
    "jsonl": FormatEntry("json.Json", ("jsonl", "ndjson", "jsonlines", "ldjson", "jl", "json"), rb'\s*\[?\s*\{\s*["}]'),
    "arrow": FormatEntry("arrow.Arrow", ("arrow", "arrows", "feather", "ipc"), rb"ARROW1|\xff{4}"),
    "csv": FormatEntry("csv.Csv", ("csv", "tsv")),
    "megatron": FormatEntry("megatron.Megatron", ("idx",), rb"MMIDIDX\0\0"),
    "tokens": FormatEntry("tokens.Tokens", ("bin", "npy"), needs_options=True),
    "text": FormatEntry("lines.TextLines", ("txt", "text")),
}


@runtime_checkable
class FormatWithOptions(Protocol):
    """What `format=` takes besides a name. The options reach the format's constructor as keywords, in text."""

    def as_format(self) -> str: ...


def named(format: object) -> str:
    """Check a user's `format=`, and give the string that stands for it."""
    if isinstance(format, FormatWithOptions):
        return format.as_format()
    names = [name for name, entry in REGISTRY.items() if name != OWN and not entry.needs_options]
    if not isinstance(format, str):
        raise TypeError(f"format must be one of {listed(names)} or a TokenFile, not {format!r}")
    found = format if format in names else with_extension(format)
    if found is None:
        raise ValueError(f"format={format!r} is not known; give one of {listed(names)}, or a TokenFile")
    return found


def with_extension(extension: str) -> str | None:
    found = (name for name, entry in REGISTRY.items() if extension in entry.extensions and not entry.needs_options)
    return next(found, None)


def is_own(format: str) -> bool:
    """Whether streambatch wrote the shards, which then lie beside their index and hold the same fields in order."""
    return format == OWN


def entry(format: str) -> FormatEntry:
    found = REGISTRY.get(format.partition("?")[0])
    if found is None:
        raise DataError(f"the format {format!r} is not one of {listed(REGISTRY)}; upgrade streambatch to read it")
    return found


def class_of(format: str) -> type[Format]:
    module, _, name = entry(format).home.rpartition(".")
    found: type[Format] = getattr(import_module(f"{__name__}.{module}"), name)
    return found


def get(format: str, fields: Mapping[str, Field], decoding: Decoding) -> Format:
    """Make the reader for the format that an index names."""
    return class_of(format)(fields, decoding, **dict(parse_qsl(format.partition("?")[2])))
