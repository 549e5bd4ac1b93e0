"""Telling a CSV file that holds more of a dataset's records from one that only describes the shards beside it."""

from collections.abc import Container, Sequence
from contextlib import suppress
from typing import TypeVar

from streambatch import formats
from streambatch.formats.lines import BadLine
from streambatch.formats.recognize import RecognizedFile

F = TypeVar("F", bound=RecognizedFile)


def with_records(files: Sequence[F], passed_over: Container[object]) -> list[F]:
    """The CSV files that have all the columns of the shards, and are not named like a copy of one."""
    tables = [file for file in files if file.format == "csv" and file.location in passed_over]
    shards = [file for file in files if file.location not in passed_over]
    copies = set(map(_stem, shards)) if tables else set()
    tables = [file for file in tables if _stem(file) not in copies]
    columns = _columns(shards[0]) if tables and shards else set()
    return [file for file in tables if columns and columns <= _columns(file)]


def _stem(file: RecognizedFile) -> str:
    return file.location.name.partition(".")[0]


def _columns(file: RecognizedFile) -> set[str]:
    """A file's faults are left to the scan. The index that pandas adds is no column."""
    with suppress(ValueError, BadLine, RecursionError):
        names = formats.class_of(file.format).column_names(file.location, file.size)
        return {name for name in names if not name.startswith("__index_level_")}
    return set()
