"""`streambatch info`."""

import json
from collections.abc import Container
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import click

from streambatch.cli.common import (
    count_bins,
    draw_bins,
    files_option,
    number_text,
    printable,
    size_text,
    source_options,
)
from streambatch.core.errors import DataError
from streambatch.core.schema import describe
from streambatch.formats.codecs import media_kind
from streambatch.index.choose import FoundData
from streambatch.index.discover import discover
from streambatch.index.names import FILES, NamedData
from streambatch.sources.base import Source
from streambatch.sources.decoded import decoded
from streambatch.sources.decoders import Decoders
from streambatch.sources.lengths import with_lengths
from streambatch.sources.linked_files import with_files
from streambatch.sources.opening import shards_behind, source_of

_MOST_HISTOGRAMS = 4
_MOST_NAMES = 5


@click.command(short_help="Show a dataset's records, files, fields and lengths.")
@click.argument("data", nargs=-1, required=True)
@click.option("--length", "lengths", multiple=True, help="A length to show.  [default: arrays that vary, else text]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with the names of all files.")
@files_option
@source_options
def info(
    data: tuple[str, ...], lengths: tuple[str, ...], as_json: bool, files: dict[str, str] | None, **options: Any
) -> None:
    """Describe DATA (a dataset, or files, folders and patterns), and list the files that are and are not part of it."""
    named, decoders = NamedData.of(data, **options), Decoders()
    found, decoding = discover(named), decoders.decoding()
    stored = source_of(found, named, decoding)
    source = with_files(stored, files, decoding=decoding, storage_options=options["storage_options"])
    source = with_lengths(decoded(source, decoders), None)
    report = {
        **_storage(stored, found),
        "records": len(source),
        "fingerprint": source.fingerprint,
        "passed_over": {
            f"{listing.root}/{path}": reason
            for listing in found.passed_over
            for path, reason in sorted(listing.passed_over.items())
        },
        "fields": {name: asdict(field) for name, field in source.fields.items()},
        # Measuring the files that rows point to would read them all, so that is done only for --length.
        "lengths": {name: _spread(source, name) for name in lengths} or _usual_lengths(source, files or {}),
    }
    click.echo(json.dumps(report, indent=2) if as_json else _text(source, report))


def _storage(source: Source, found: FoundData) -> dict[str, Any]:
    if (shards := shards_behind(source)) is None:
        size = sum(stat.size for listing in found.listings for stat in listing.kept.values())
        taken = [f"{listing.root}/{path}" for listing in found.listings for path in listing.kept]
        return {"format": FILES, "stored_bytes": size, "taken": taken}
    index = shards.index
    return {
        "format": index.format,
        "shards": len(index.shards),
        "blocks": len(index.blocks),
        "stored_bytes": sum(shard.size for shard in index.shards),
        "uncompressed_bytes": int(index.blocks.raw_size.sum()),
        "taken": [str(shard.location) for shard in index.shards],
    }


def _usual_lengths(source: Source, left_out: Container[str]) -> dict[str, dict[str, Any]]:
    fields = [(name, field) for name, field in source.fields.items() if name not in left_out]
    varying = [(name, field.shape.index(None)) for name, field in fields if field.shape and None in field.shape]
    varying += [(name, 0) for name, field in fields if not field.shape and media_kind(field.codec)]
    others = [(name, 0) for name, field in fields if field.kind in ("text", "bytes", "other", "json")]
    for candidates in (varying, others):
        found: dict[str, dict[str, Any]] = {}
        for name, axis in candidates:
            with suppress(_NoLength, ImportError):
                if len(found) < _MOST_HISTOGRAMS:
                    found[name] = _spread(source, name, axis)
        if found:
            return found
    return {}


class _NoLength(ValueError):
    """A field has no length. Unlike `DataError`, which is a `ValueError` too, this can be passed over."""


def _spread(source: Source, name: str, axis: int = 0) -> dict[str, Any]:
    try:
        values = source.lengths(name, axis)
    except DataError:
        raise
    except ValueError as error:
        raise _NoLength(str(error)) from None
    if values.dtype.kind == "f":
        values = values[abs(values) < float("inf")]
        if (abs(values) < 2**32).all() and not (values % 1).any():  # floats only to make room for NaN
            values = values.astype("int64")
    if not len(values):
        raise _NoLength(f"no record has a length in {name!r}")
    return {
        "axis": axis,
        "min": values.min().item(),
        "mean": values.mean().item(),
        "max": values.max().item(),
        "total": values.sum().item(),
        "missing": len(source) - len(values),
        "histogram": [{"low": low, "high": high, "records": count} for low, high, count in count_bins(values)],
    }


def _text(source: Source, report: dict[str, Any]) -> str:
    names = [printable(name) for name in source.fields]
    width = max(map(len, names), default=0)
    size = f"size     {size_text(report['stored_bytes'])} stored"
    by_reason: dict[str, list[str]] = {}
    for path, reason in report["passed_over"].items():
        by_reason.setdefault(reason, []).append(path)
    lines = [f"format   {report['format']}", f"records  {report['records']:,}"]
    if "shards" in report:
        lines.append(f"shards   {report['shards']:,} ({report['blocks']:,} blocks)")
        size += f", {size_text(report['uncompressed_bytes'])} uncompressed"
    lines += [
        size,
        *_file_list("taken", report["taken"]),
        *(line for reason, paths in by_reason.items() for line in _file_list(f"passed over: {reason}", paths)),
        "",
        "fields",
        *(f"  {name:<{width}}  {describe(field)}" for name, field in zip(names, source.fields.values(), strict=True)),
    ]
    for name, spread in report["lengths"].items():
        figures = ", ".join(f"{key} {number_text(spread[key])}" for key in ("min", "mean", "max", "total"))
        figures += f", missing in {spread['missing']:,}" if spread["missing"] else ""
        axis = f" (axis {spread['axis']})" if spread["axis"] else ""
        bins = [(one["low"], one["high"], one["records"]) for one in spread["histogram"]]
        lines += "", f"length of {printable(name)}{axis}: {figures}", draw_bins(bins)
    return "\n".join(lines)


def _file_list(title: str, paths: list[str]) -> list[str]:
    more = [f"  and {len(paths) - _MOST_NAMES:,} more (--json lists all)"] if len(paths) > _MOST_NAMES else []
    return ["", printable(title), *(f"  {printable(path)}" for path in paths[:_MOST_NAMES]), *more]
