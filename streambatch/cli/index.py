"""`streambatch index`."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from typing import Any

import click

from streambatch.cli.common import printable, size_text, source_options
from streambatch.index import build_index
from streambatch.index.file_index import is_of_files
from streambatch.index.indexing import processes


def _import_functions(ctx: click.Context, param: click.Parameter, specs: tuple[str, ...]) -> dict[str, Any]:
    functions: dict[str, Callable[..., Any]] = {}
    for spec in specs:
        name, _, target = spec.rpartition("=")
        module, _, attribute = target.partition(":")
        if not (name and module and attribute) or name in functions:
            raise click.BadParameter(f"expected NAME=MODULE:FUNCTION with a name of its own, not {spec!r}.")
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        try:
            functions[name] = attrgetter(attribute)(import_module(module.removesuffix(".py")))
        except (ImportError, AttributeError) as error:
            raise click.BadParameter(f"cannot import {target!r}: {error}.") from None
    return functions


@click.command()
@click.argument("source", nargs=-1, required=True)
@click.option("--output", "-o", metavar="URL", help="Write the index to this folder, for everybody to open.")
@click.option("--jobs", "-j", type=click.IntRange(1), default=1, show_default=True, help="Processes that read shards.")
@click.option(
    "--length",
    "lengths",
    metavar="NAME=MODULE:FUNCTION",
    multiple=True,
    callback=_import_functions,
    help="Keep what a function returns for each record as the length NAME. May be repeated.",
)
@click.option("--force", is_flag=True, help="Also read the shards whose size and time stamp are unchanged.")
@source_options
def index(
    source: tuple[str, ...],
    output: str | None,
    jobs: int,
    lengths: dict[str, Any],
    force: bool,
    **options: Any,
) -> None:
    """Index existing files where they are.

    SOURCE is a folder, file, glob or brace pattern. Only new and changed shards are read. Without --output the
    index goes to your cache folder; if SOURCE is an earlier --output, that index is brought up to date.
    """
    with processes(jobs) as executor:
        built = build_index(source, output, lengths=lengths, executor=executor, force=force, **options)
    count, size = built.blocks.records.sum(), size_text(sum(shard.size for shard in built.shards))
    if is_of_files(built):
        click.echo(f"Measured the files of {count:,} records")
    else:
        click.echo(f"Indexed {count:,} records in {len(built.shards):,} {built.format} shards ({size})")
    click.echo(printable(f"Fields: {', '.join(built.fields)}"))
