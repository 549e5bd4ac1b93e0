"""Options and terminal output that the commands share."""

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from streambatch.core.columns import Array
    from streambatch.records import Records

_BAR = 40

Command = TypeVar("Command", bound=Callable[..., Any])


def _parse_options(ctx: click.Context, param: click.Parameter, text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):  # The text is not repeated, because it may hold a secret.
        raise click.BadParameter("""expected a JSON object, such as '{"anon": true}'.""")
    return options


storage_options_option = click.option(
    "--storage-options", metavar="JSON", callback=_parse_options, help="Options for fsspec, as a JSON object."
)
"""Decorates a command, which then gets `storage_options` as a dict or None."""


def source_options(command: Command) -> Command:
    """Decorates a command, which then gets `format`, `split` and `storage_options` as `Records` takes them."""
    format = click.option("--format", metavar="NAME", help="The files' format, or 'files' for a record per file.")
    split = click.option("--split", metavar="NAME", help="Which split of a folder to read.")
    return format(split(storage_options_option(command)))


def _parse_files(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str] | None:
    if wrong := [pair for pair in pairs if "=" not in pair.strip("=")]:
        raise click.BadParameter(f"expected FIELD=COLUMN, not {wrong[0]!r}.")
    return dict(pair.split("=", 1) for pair in pairs) or None


files_option = click.option(
    "--files",
    metavar="FIELD=COLUMN",
    multiple=True,
    callback=_parse_files,
    help="For rows that point to files: add the files whose paths are in COLUMN. May be repeated.",
)
"""Decorates a command, which then gets `files` as `Records` takes it."""


def records_to_plan(source: Any, **options: Any) -> "Records":
    """A dry run decodes nothing, so its images get a decoder that refuses none."""
    from streambatch.formats.codecs import media_kind
    from streambatch.records import Records

    records = Records(source, **options)
    images = [name for name, field in records.fields.items() if media_kind(field.codec) == "image"]
    return Records(source, decode=dict.fromkeys(images, bytes), **options) if images else records


def printable(text: str) -> str:
    """Spell out control characters, so that names in the data cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"


def count_bins(values: "Array", bins: int = 10) -> list[tuple[float, float, int]]:
    """`(low, high, count)` for bins of equal width. Whole numbers get whole, inclusive bounds."""
    import numpy as np

    if not len(values):
        return []
    bins = min(bins, len(values))
    low, high = values.min().item(), values.max().item()
    if low == high:
        return [(low, high, len(values))]
    if values.dtype.kind == "f":
        counts, edges = np.histogram(values, bins)
        return list(zip(edges[:-1].tolist(), edges[1:].tolist(), counts.tolist(), strict=True))
    width = -(-(high - low + 1) // bins)
    starts = range(low, high + 1, width)
    counts = np.histogram(values, len(starts), (low - 0.5, starts[-1] + width - 0.5))[0]
    return [(start, min(start + width - 1, high), count) for start, count in zip(starts, counts.tolist(), strict=True)]


def histogram(values: "Array", bins: int = 10) -> str:
    """Lines of bars that show how `values` are spread."""
    return draw_bins(count_bins(values, bins))


def draw_bins(bins: Sequence[tuple[float, float, int]]) -> str:
    labels = [number_text(low) + (f" - {number_text(high)}" if high != low else "") for low, high, _ in bins]
    width, most = max(map(len, labels), default=0), max((count for *_, count in bins), default=0)
    return "\n".join(
        f"  {label:>{width}}  {'#' * -(-count * _BAR // most):<{_BAR}}  {count:,}"
        for label, (*_, count) in zip(labels, bins, strict=True)
    )


def number_text(number: float) -> str:
    return f"{number:,}" if isinstance(number, int) else f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.3g}"
