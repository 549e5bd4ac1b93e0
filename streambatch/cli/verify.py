"""`streambatch verify`."""

import json
from typing import Any

import click

from streambatch.cli.common import files_option, printable, size_text, source_options
from streambatch.index.verify import verify as check
from streambatch.index.verify import verify_records
from streambatch.records import Records


@click.command()
@click.argument("data", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for scripts.")
@files_option
@source_options
def verify(data: tuple[str, ...], as_json: bool, files: dict[str, str] | None, **options: Any) -> None:
    """Read all of a dataset and list its damage.

    The manifest, the index and every block are checked against their checksums. The exit status is 1 if anything is
    wrong. Files that other programs wrote are compared with their index, which is built first if they have none.
    The files of a folder of media, or those that --files adds, have no checksums, so each is decoded.
    """
    report = check(data, **options)
    if files and not report.damage:
        report.records = 0  # The same records are counted again.
        verify_records(Records(data, files=files, **options).subset.source, report)
    if as_json:
        click.echo(json.dumps({**vars(report), "damage": [damage._asdict() for damage in report.damage]}))
    else:
        for damage in report.damage:
            click.echo(printable(damage.message))
        verdict = "no damage" if not report.damage else "damaged; restore or rewrite the files above"
        shards = f" in {report.blocks:,} blocks of {report.shards:,} shards ({size_text(report.bytes)})"
        click.echo(f"Checked {report.records:,} records{shards if report.shards else ''}: {verdict}")
    if report.damage:
        raise click.exceptions.Exit(1)
