"""`streambatch info`."""

import json
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from streambatch.cli.common import count_bins, draw_bins, number_text, printable, size_text, storage_options_option

if TYPE_CHECKING:
    from streambatch.index.model import Index

_MOST_HISTOGRAMS = 4


@click.command(short_help="Show a dataset's records, shards, fields and lengths.")
@click.argument("data", nargs=-1, required=True)
@click.option("--length", "lengths", multiple=True, help="A length to show.  [default: arrays that vary, else text]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@storage_options_option
def info(
    data: tuple[str, ...], lengths: tuple[str, ...], as_json: bool, storage_options: dict[str, Any] | None
) -> None:
    """Describe DATA (a dataset, or files, folders and patterns) from its index."""
    from streambatch.index import open_index

    index = open_index(data, storage_options=storage_options)
    report = {
        "format": index.format,
        "records": int(index.blocks.records.sum()),
        "shards": len(index.shards),
        "blocks": len(index.blocks),
        "stored_bytes": sum(shard.size for shard in index.shards),
        "uncompressed_bytes": int(index.blocks.raw_size.sum()),
        "fingerprint": index.fingerprint,
        "fields": {name: asdict(field) for name, field in index.fields.items()},
        "lengths": {name: _spread(index, name) for name in lengths} or _usual_lengths(index),
    }
    click.echo(json.dumps(report, indent=2) if as_json else _text(index, report))


def _usual_lengths(index: "Index") -> dict[str, dict[str, Any]]:
    fields = index.fields.items()
    varying = [(name, field.shape.index(None)) for name, field in fields if field.shape and None in field.shape]
    others = [(name, 0) for name, field in fields if field.kind in ("text", "bytes", "other", "json")]
    for candidates in (varying, others):
        found: dict[str, dict[str, Any]] = {}
        for name, axis in candidates:
            with suppress(_NoLength):
                if len(found) < _MOST_HISTOGRAMS:
                    found[name] = _spread(index, name, axis)
        if found:
            return found
    return {}


class _NoLength(ValueError):
    """A field has no length. Unlike `DataError`, which is a `ValueError` too, this can be passed over."""


def _spread(index: "Index", name: str, axis: int = 0) -> dict[str, Any]:
    from streambatch.core.errors import DataError

    try:
        values = index.lengths(name, axis)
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
        "missing": int(index.blocks.records.sum()) - len(values),
        "histogram": [{"low": low, "high": high, "records": count} for low, high, count in count_bins(values)],
    }


def _text(index: "Index", report: dict[str, Any]) -> str:
    from streambatch.core.schema import describe

    names = [printable(name) for name in index.fields]
    width = max(map(len, names), default=0)
    lines = [
        f"format   {index.format}",
        f"records  {report['records']:,}",
        f"shards   {report['shards']:,} ({report['blocks']:,} blocks)",
        f"size     {size_text(report['stored_bytes'])} stored, {size_text(report['uncompressed_bytes'])} uncompressed",
        "",
        "fields",
        *(f"  {name:<{width}}  {describe(field)}" for name, field in zip(names, index.fields.values(), strict=True)),
    ]
    for name, spread in report["lengths"].items():
        figures = ", ".join(f"{key} {number_text(spread[key])}" for key in ("min", "mean", "max", "total"))
        figures += f", missing in {spread['missing']:,}" if spread["missing"] else ""
        axis = f" (axis {spread['axis']})" if spread["axis"] else ""
        bins = [(one["low"], one["high"], one["records"]) for one in spread["histogram"]]
        lines += "", f"length of {printable(name)}{axis}: {figures}", draw_bins(bins)
    return "\n".join(lines)
