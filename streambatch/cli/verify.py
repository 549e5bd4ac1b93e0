"""`streambatch verify`."""

import json
from typing import Any

import click

from streambatch.cli.common import printable, size_text, storage_options_option


@click.command()
@click.argument("data", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for scripts.")
@storage_options_option
def verify(data: tuple[str, ...], as_json: bool, storage_options: dict[str, Any] | None) -> None:
    """Read all of a dataset and list its damage.

    The manifest, the index and every block are checked against their checksums. The exit status is 1 if anything is
    wrong. Files that other programs wrote are compared with their index, which is built first if they have none.
    """
    from streambatch.index.verify import verify as check

    report = check(data, storage_options)
    if as_json:
        click.echo(json.dumps({**vars(report), "damage": [damage._asdict() for damage in report.damage]}))
    else:
        for damage in report.damage:
            click.echo(printable(damage.message))
        verdict = "no damage" if not report.damage else "damaged; restore or rewrite the files above"
        click.echo(
            f"Checked {report.records:,} records in {report.blocks:,} blocks of {report.shards:,} shards "
            f"({size_text(report.bytes)}): {verdict}"
        )
    if report.damage:
        raise click.exceptions.Exit(1)
