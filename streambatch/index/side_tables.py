"""Telling a CSV file that holds more of a dataset's records from one that only describes the shards beside it."""

import json
import re
from collections.abc import Container, Sequence
from contextlib import suppress

from streambatch.formats import recognize
from streambatch.formats.csv_header import read_header
from streambatch.formats.lines import BadLine
from streambatch.index.listing import File


def with_records(files: Sequence[File], passed_over: Container[object]) -> list[File]:
    """The CSV files that have all the columns of the shards, and are not named like a copy of one."""
    tables = [file for file in files if file.format == "csv" and file.location in passed_over]
    shards = [file for file in files if file.location not in passed_over]
    copies = set(map(_stem, shards)) if tables else set()
    tables = [file for file in tables if _stem(file) not in copies]
    columns = _columns(shards[0]) if tables and shards else set()
    return [file for file in tables if columns and columns <= _columns(file)]


def _stem(file: File) -> str:
    return file.location.name.partition(".")[0]


def _columns(file: File) -> set[str]:
    """The names at the start of a file, or none if it does not show them. Its faults are left to the scan."""
    with suppress(ValueError, BadLine, RecursionError):
        if file.format in ("parquet", "arrow"):
            return {name for name in _schema_names(file) if not name.startswith("__index_level_")}
        head = recognize.head_of(file.location, file.size)
        if file.format == "jsonl":
            text = head.decode(errors="replace")
            return set(json.JSONDecoder().raw_decode(text, text.index("{"))[0])
        if file.format == "csv" and (first_line := re.match(rb"(?i)(sep=.\s+)?[^\r\n]*", head)):
            header, _ = read_header(first_line[0], ",")
            return set(header.names if header else ())
    return set()


def _schema_names(file: File) -> list[str]:
    import pyarrow as pa  # Reading tars never waits for pyarrow.
    import pyarrow.parquet as pq

    with file.location.open() as stored:
        if file.format == "parquet":
            return list(pq.read_schema(stored).names)
        open_arrow = pa.ipc.open_file if file.location.read(0, 6) == b"ARROW1" else pa.ipc.open_stream
        return list(open_arrow(stored).schema.names)
