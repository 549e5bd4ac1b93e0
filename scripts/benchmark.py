"""Run streambatch beside other loaders. docs/performance.md gives the method."""

import os
from importlib import import_module
from pathlib import Path

import benchmarks  # noqa: F401  (switches off telemetry before anything else is imported)
import click

FOLDER = click.Path(file_okay=False, path_type=Path, resolve_path=True)
REFERENCES = ("mmap", "bare reads", "direct reads", "token budget", "no delay", "obstore", "the tokenizer alone")


@click.group(help=__doc__)
@click.argument("data", type=FOLDER)
@click.pass_context
def main(context: click.Context, data: Path) -> None:
    data.mkdir(parents=True, exist_ok=True)
    os.environ["XDG_CACHE_HOME"] = str(data / "cache")
    context.obj = data


@main.command(help="Records per second. Give ROWS to run only some.")
@click.argument("rows", nargs=-1)
@click.option("--runs", default=5, show_default=True, type=click.IntRange(1))
@click.option("--chart", type=click.Path(dir_okay=False), help="Draw the ratios into this file.")
@click.pass_obj
def speed(data: Path, rows: tuple[str, ...], runs: int, chart: str | None) -> None:
    from benchmarks.speed import ROWS

    if unknown := set(rows) - set(ROWS):
        raise click.UsageError(f"no row {unknown.pop()!r}; choose from {', '.join(ROWS)}")
    ratios = {}
    click.echo("| work | streambatch | against | ratio | others |\n|---|---|---|---|---|")
    for row in rows or ROWS:
        title, measure = ROWS[row]
        if row.startswith("s3") and "STREAMBATCH_WEED" not in os.environ:
            click.echo(f"| {title} | skipped: set STREAMBATCH_WEED to the path of SeaweedFS's weed program | | | |")
            continue
        rates = measure(data, runs)
        mine = rates.pop("streambatch")
        best, *others = sorted(rates, key=lambda name: (name in REFERENCES, -rates[name]))
        rest = ", ".join(f"{name} {rates[name]:,.0f}" for name in others)
        click.echo(f"| {title} | {mine:,.0f} | {best} {rates[best]:,.0f} | {mine / rates[best]:.2f}x | {rest} |")
        if best not in REFERENCES:
            ratios[f"{title} (vs {best})"] = mine / rates[best]
    if chart:
        draw(ratios, chart)


def draw(ratios: dict[str, float], file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.33 * len(ratios) + 0.9), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#3b6ea5"), fmt="%.1fx", padding=3)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100], [f"{tick}x" for tick in ticks])
    axes.set_xlim(min(0.8, 0.8 * min(ratios.values())), 1.6 * max(ratios.values()))
    axes.axvline(1, color="#444", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("records per second, relative to the fastest peer (log scale)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


@main.command(help="Another table: memory and padding, start-up on huge indexes, batch quality, or executors.")
@click.argument("name", type=click.Choice(["memory", "scale", "quality", "streams", "executor"]))
@click.pass_obj
def table(data: Path, name: str) -> None:
    for line in import_module(f"benchmarks.{name}").report(data):
        click.echo(line)


if __name__ == "__main__":
    main()
