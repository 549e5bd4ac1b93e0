"""The kinds of shard that can be read, each behind the interface in `base`."""

from collections.abc import Mapping
from importlib import import_module

from streambatch.core.arguments import listed
from streambatch.core.errors import DataError
from streambatch.core.schema import Field
from streambatch.formats.base import Format
from streambatch.formats.decoding import Decoding

# Imported on first use, so that reading tars never waits for pyarrow's Parquet reader.
_HOMES = {
    "streambatch": ("tar_own", "OwnTar"),
    "webdataset": ("tar_foreign", "ForeignTar"),
    "jsonl": ("lines", "JsonLines"),
    "text": ("lines", "TextLines"),
    "parquet": ("parquet", "Parquet"),
}


def get(name: str, fields: Mapping[str, Field], decoding: Decoding) -> Format:
    """Make the reader for the format that an index names."""
    if name not in _HOMES:
        raise DataError(f"the format {name!r} is not one of {listed(_HOMES)}; upgrade streambatch to read it")
    module, reader = _HOMES[name]
    made: Format = getattr(import_module(f"{__name__}.{module}"), reader)(fields, decoding)
    return made
