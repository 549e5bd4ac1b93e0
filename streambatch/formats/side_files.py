"""Telling the files that only describe a folder's shards from those that hold more of its records."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from streambatch import formats
from streambatch.formats.lines import BadLine
from streambatch.formats.recognize import HEAD_SIZE, ShardFile, extension, head_of

_JSON_RECORDS = re.compile(rb"\s*(\[\s*\{|\{[^\r\n]*\}[ \t]*[\r\n]\s*\{)")


def side_files(files: Sequence[ShardFile], map_files: Callable[..., Iterable[bool]]) -> dict[ShardFile, str]:
    """The files that only describe the others, each with the reason. `map_files` may look at several at once."""
    tars = {_stem_in_folder(file) for file in files if file.format == "webdataset"}
    reasons = {
        file: "describes the tar of the same name"
        for file in files
        if _stem_in_folder(file) in tars and extension(file.location.name) in ("parquet", "json")
    }
    doubtful = [file for file in files if file not in reasons and _is_named_json(file)]
    if certain := {file.format for file in files if file not in reasons and not _is_named_json(file)}:
        answers = map_files(lambda file: _is_notes_beside(file, certain), doubtful)
        reasons |= {file: "a JSON document" for file, is_notes in zip(doubtful, answers, strict=True) if is_notes}
    describing = _describing_csv_files([file for file in files if file not in reasons])
    return reasons | dict.fromkeys(describing, "a table about the shards beside it, or a copy of them")


def is_json_document(file: ShardFile) -> bool:
    """Whether a `.json` file holds anything else than an array of objects or several lines of them."""
    return _is_named_json(file) and not _JSON_RECORDS.match(head_of(file.location, file.size))


def _is_notes_beside(file: ShardFile, others: set[str]) -> bool:
    """Whether a `.json` file beside shards of the formats `others` is some tool's notes."""
    head, among_lines = head_of(file.location, file.size).strip(), "jsonl" in others
    if head.startswith(b"["):
        return others.isdisjoint(("jsonl", "csv")) or not _JSON_RECORDS.match(head)
    lines = head.splitlines()
    if len(lines) > 1:
        return not lines[0].rstrip().endswith(b"}")
    if among_lines and lines and file.size <= HEAD_SIZE:
        raise ValueError(
            f"{file.location} could be a shard of one line or notes on the shards beside it; "
            "name the shards with a glob or a list"
        )
    return not among_lines


def _describing_csv_files(files: Sequence[ShardFile]) -> list[ShardFile]:
    """CSV files describe the other shards if all are named after those, or if they are smaller in total.

    But one that has a name of its own and all the columns of the shards holds more records.
    """
    csv_files, others = ([file for file in files if (file.format == "csv") == is_csv] for is_csv in (True, False))
    shards = [file for file in others if file.format != "text"]
    are_named_alike = set(map(_stem_in_folder, csv_files)) <= set(map(_stem_in_folder, shards))
    if not are_named_alike and sum(file.size for file in csv_files) >= sum(file.size for file in shards):
        return []
    stems = set(map(_stem, others))
    columns = _columns(others[0]) if any(_stem(file) not in stems for file in csv_files) else set()
    return [file for file in csv_files if _stem(file) in stems or not (columns and columns <= _columns(file))]


def _columns(file: ShardFile) -> set[str]:
    """A file's faults are left to the scan. The index that pandas adds is no column."""
    with suppress(ValueError, BadLine, RecursionError):
        names = formats.class_of(file.format).column_names(file.location, file.size)
        return {name for name in names if not name.startswith("__index_level_")}
    return set()


def _is_named_json(file: ShardFile) -> bool:
    return file.location.name.lower().endswith(".json")


def _stem(file: ShardFile) -> str:
    return file.location.name.partition(".")[0]


def _stem_in_folder(file: ShardFile) -> tuple[object, str]:
    return file.location.parent, _stem(file)
