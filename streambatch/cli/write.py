"""`streambatch write`."""

import re
from typing import Any

import click

from streambatch.cli.common import files_option, source_options


@click.command(short_help="Repack any source into shards that can seek.")
@click.argument("paths", metavar="INPUT... OUTPUT", nargs=-1, required=True)
@click.option("--tokenizer", metavar="bytes|NAME_OR_FILE", help="Add a 'tokens' field made with this tokenizer.")
@click.option(
    "--text-field", multiple=True, help="The field to tokenise; several are joined by newlines.  [default: text]"
)
@click.option("--eos", metavar="ID_OR_TOKEN", help="End each record's tokens with this one. Most tokenizers add none.")
@click.option(
    "--field",
    "fields",
    multiple=True,
    help="A field to keep; repeat it for more. '--field tokens' keeps the tokens alone.  [default: all]",
)
@click.option("--jobs", type=click.IntRange(1), default=1, show_default=True, help="Processes that write.")
@click.option("--shard-size", default="256MB", show_default=True, help="Uncompressed bytes in a shard, at most.")
@click.option("--block-size", default="1MB", show_default=True, help="Uncompressed bytes that are read as one.")
@click.option("--compression", type=click.Choice(["zstd", "none"]), default="zstd", show_default=True)
@click.option("--overwrite", is_flag=True, help="Replace the dataset at OUTPUT.")
@click.option("--append", is_flag=True, help="Add to the dataset at OUTPUT.")
@click.option("--append-again", is_flag=True, help="Like --append, even if OUTPUT has these records already.")
@source_options
@files_option
def write(
    paths: tuple[str, ...],
    tokenizer: str | None,
    text_field: tuple[str, ...],
    eos: str | None,
    fields: tuple[str, ...],
    jobs: int,
    shard_size: str,
    block_size: str,
    compression: str,
    overwrite: bool,
    append: bool,
    append_again: bool,
    **opening: Any,
) -> None:
    """Write the records of INPUT (files, folders or patterns) as a dataset in the folder OUTPUT."""
    *inputs, output = paths
    if not inputs:
        raise click.UsageError("Missing argument 'OUTPUT', the folder to write to.")
    if tokenizer is None and (text_field or eos is not None):
        raise click.UsageError(f"{'--text-field' if text_field else '--eos'} has no effect without --tokenizer.")
    append = append or append_again
    if overwrite and append:
        raise click.UsageError("--overwrite and --append contradict each other.")

    from streambatch.storage import Location
    from streambatch.writer.repack import repack
    from streambatch.writer.tokens import Tokenising

    folder = Location(output, opening["storage_options"])
    tokens = None if tokenizer is None else Tokenising(tokenizer, text_field or ("text",), eos)
    layout = {
        "shard_size": shard_size,
        "block_size": block_size,
        "compression": None if compression == "none" else "zstd",
    }
    try:
        count = repack(
            inputs,
            folder,
            opening=opening,
            fields=fields or None,
            tokens=tokens,
            jobs=jobs,
            overwrite=overwrite,
            append="again" if append_again else append,
            layout=layout,
        )
    except FileExistsError as error:
        message = str(error).replace('append="again"', "--append-again")
        raise FileExistsError(re.sub(r"\b(overwrite|append)=True", r"--\1", message)) from None
    click.echo(f"{'added' if append else 'wrote'} {count:,} records to {folder}")
