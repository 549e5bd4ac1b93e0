"""The manifest: the small, checksummed file that commits a dataset and says where the rest of its index is."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints

import numpy as np

from streambatch import formats
from streambatch.core.checksum import checksum
from streambatch.core.errors import DataError
from streambatch.core.paths import name_of
from streambatch.core.schema import Field
from streambatch.index.columns import ColumnName, narrowest
from streambatch.storage import Location

VERSION = 1
EXTENDED_VERSION = 2
"""Written only where it is needed: for fields with paths, or for sparse keys."""
MANIFEST = "streambatch.json"
MAX_RECORDS = 10**11

_MAX_MANIFEST = 32 << 20
_INDEX_FILE = r"streambatch-index-[0-9a-f]{16}\.bin"
_OWN_FILE = re.compile(
    rf"streambatch\.json|{_INDEX_FILE}|streambatch-part-[\w.-]+\.json|\.streambatch-[0-9a-f]{{16}}\.tmp"
    r"|streambatch-([\w.-]+-)?[0-9a-f]{12}-\d{5,}\.tar(\.zst)?"
)
_ALWAYS = ("kind", "dtype", "shape", "tensor", "optional")
_KINDS = get_args(get_type_hints(Field)["kind"])
_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64|128)|complex(64|128|256)")
_COLUMN_DTYPE = re.compile(r"\|(b1|[ui]1|S[1-9]\d?)|<([ui][248]|f8)")

T = TypeVar("T")


def is_own_file(name: str) -> bool:
    """Whether streambatch wrote a file of this name: a shard, index, part or manifest, whole or in the making.

    A folder that has such files but no `MANIFEST` is an unfinished dataset.
    """
    return _OWN_FILE.fullmatch(name) is not None


class Section(NamedTuple):
    """A range of the index file, with the checksum of its bytes."""

    offset: int
    size: int
    checksum: int


class StoredColumn(NamedTuple):
    """A sparse column has a row and a value for each entry. Any other has a value for each record, or one for all.

    `pages` sums up its part of each page, if the index has pages and the column may be lengths.
    """

    dtype: np.dtype[Any]
    section: Section
    sparse: bool = False
    pages: Section | None = None


class Paging(NamedTuple):
    """What a large index has so that it can be used a page at a time: the list of its pages, and its fields."""

    pages: Section
    provisional_fields: Mapping[str, Field]


def sparse_dtype(dtype: np.dtype[Any], records: int) -> np.dtype[Any]:
    return np.dtype([("row", narrowest(0, records)), ("value", dtype)])


@dataclass(frozen=True)
class Manifest:
    format: str
    records: int
    fingerprint: str
    fields: Mapping[str, Field]
    index_name: str
    index: Section
    shards: Section
    blocks: Section
    columns: Mapping[ColumnName, StoredColumn | None]
    notes: Mapping[str, Any]
    version: int
    paging: Paging | None = None

    def to_bytes(self) -> bytes:
        columns = [
            {"path": name.path, "of": name.of}
            | ({"dtype": stored.dtype.str, **_section_json(stored.section)} if stored else {})
            | ({"sparse": True} if stored and stored.sparse else {})
            | ({"pages": _section_json(stored.pages)} if stored and stored.pages else {})
            for name, stored in self.columns.items()
        ]
        body = {
            "version": self.version,
            "format": self.format,
            "records": self.records,
            "fingerprint": self.fingerprint,
            "fields": fields_to_json(self.fields),
            "index": {"name": self.index_name, **_section_json(self.index)},
            "shards": _section_json(self.shards),
            "blocks": _section_json(self.blocks),
            "columns": columns,
            "notes": self.notes,
        }
        if paging := self.paging:
            body["pages"] = {**_section_json(paging.pages), "fields": fields_to_json(paging.provisional_fields)}
        return json.dumps({**body, "checksum": _digest(body)}, indent=1).encode() + b"\n"


def read_manifest(file: Location) -> Manifest:
    """Fetch and check a manifest, in one request. Raises `FileNotFoundError` if there is none."""
    data = file.read()
    with reporting_damage(file):
        require(len(data) <= _MAX_MANIFEST, f"it has {len(data)} bytes")
        body = typed(json.loads(data), dict)
        if typed(body["version"], int) > EXTENDED_VERSION:
            raise DataError(
                f"{file} has format version {body['version']}, but this streambatch reads up to version "
                f"{EXTENDED_VERSION}; upgrade streambatch"
            )
        require(body.pop("checksum") == _digest(body) and body["version"] >= VERSION, "its checksum is wrong")
        return _parse(body)


def _parse(body: dict[str, Any]) -> Manifest:
    records = typed(body["records"], int)
    require(0 <= records <= MAX_RECORDS, f"it claims {records} records")
    require(re.fullmatch(_INDEX_FILE, body["index"]["name"]), f"it names the index {body['index']['name']!r}")
    formats.entry(typed(body["format"], str))
    index = _section(body["index"], 2**62)
    columns = {_column_name(entry): _stored_column(entry, records, index.size) for entry in body["columns"]}
    fields = fields_from_json(body["fields"])
    for field in fields.values():
        numeric = field.kind in ("array", "number")
        require(_DTYPE.fullmatch(field.dtype or "") if numeric else field.dtype is None, f"dtype {field.dtype!r}")
    shards, blocks = _section(body["shards"], index.size), _section(body["blocks"], index.size)
    require(re.fullmatch("[0-9a-f]{32}", body["fingerprint"]), "its fingerprint is malformed")
    pages = body.get("pages")
    paging = None if pages is None else Paging(_section(pages, index.size), fields_from_json(pages["fields"]))
    return Manifest(
        body["format"], records, body["fingerprint"], fields, body["index"]["name"], index, shards, blocks, columns,
        typed(body["notes"], dict), body["version"], paging,
    )  # fmt: skip


def _column_name(entry: dict[str, Any]) -> ColumnName:
    name = ColumnName(tuple(typed(key, str) for key in typed(entry["path"], list)), entry["of"])
    require(name.path and (type(name.of) is int or name.of in ("value", "given", "inside")), "a column")
    return name


def _stored_column(entry: dict[str, Any], records: int, end: int) -> StoredColumn | None:
    if "dtype" not in entry:
        return None
    require(_COLUMN_DTYPE.fullmatch(entry["dtype"]), f"a column has dtype {entry['dtype']!r}")
    dtype, section, sparse = np.dtype(entry["dtype"]), _section(entry, end), typed(entry.get("sparse", False), bool)
    if sparse:
        fits = section.size % sparse_dtype(dtype, records).itemsize == 0
    else:
        fits = section.size in (dtype.itemsize, records * dtype.itemsize)
    require(fits, f"a column has {section.size} bytes")
    return StoredColumn(dtype, section, sparse, _section(entry["pages"], end) if "pages" in entry else None)


def _digest(body: dict[str, Any]) -> str:
    return f"{checksum(json.dumps(body, sort_keys=True, separators=(',', ':')).encode()):016x}"


def _section_json(section: Section) -> dict[str, Any]:
    return {"offset": section.offset, "size": section.size, "checksum": f"{section.checksum:016x}"}


def _section(entry: dict[str, Any], end: int) -> Section:
    offset, size = typed(entry["offset"], int), typed(entry["size"], int)
    require(0 <= offset <= offset + size <= end, f"{size} bytes at {offset} lie outside the index")
    return Section(offset, size, int(entry["checksum"], 16))


def fields_to_json(fields: Mapping[str, Field]) -> list[dict[str, Any]]:
    """Most fields have no path or codec, and then no key for it."""
    return [
        {"name": name} | {key: value for key, value in vars(field).items() if value is not None or key in _ALWAYS}
        for name, field in fields.items()
    ]


def records_identity(format: str, fields: Mapping[str, Field]) -> bytes:
    """The start of a fingerprint. A codec changes no stored value, so finding one out must not outdate a state."""
    return json.dumps([format, fields_to_json({name: replace(f, codec=None) for name, f in fields.items()})]).encode()


def fields_from_json(entries: list[dict[str, Any]]) -> dict[str, Field]:
    fields = {}
    for entry in entries:
        kind, dtype, shape, tensor = entry["kind"], entry["dtype"], entry["shape"], entry["tensor"]
        require(kind in _KINDS and (kind == "array") == (shape is not None), f"a field has kind {kind!r}")
        require(all(name is None or re.fullmatch(r"[a-z]\w*", name) for name in (dtype, tensor)), "a field's dtype")
        require(all(size is None or 0 <= typed(size, int) < 2**48 for size in shape or ()), f"shape {shape!r}")
        axes = None if shape is None else tuple(shape)
        name, path = typed(entry["name"], str), tuple(typed(entry["path"], list)) if "path" in entry else None
        require(path is None or (name_of(path) == name and set(map(type, path)) <= {str, int}), f"the path {path!r}")
        codec = typed(entry["codec"], str) if "codec" in entry else None
        fields[name] = Field(kind, dtype, axes, tensor, typed(entry["optional"], bool), path, codec)
    return fields


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ValueError(f"it has {type(value).__name__} where {kind.__name__} belongs")
    return value


@contextmanager
def reporting_damage(file: Location) -> Iterator[None]:
    """Turn whatever goes wrong in making sense of a stored file into one `DataError`."""
    try:
        yield
    except DataError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DataError(
            f"{file} is damaged ({problem[:200]}); restore it from a copy, or write or index the data again"
        ) from None
