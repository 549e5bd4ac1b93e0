"""`streambatch plan`: what an epoch, a run or one step will look like, before any GPU is booked."""

import json
import math
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from streambatch.cli.common import (
    files_option,
    histogram,
    number_text,
    printable,
    records_to_plan,
    size_text,
    source_options,
)
from streambatch.core.arguments import import_extra

if TYPE_CHECKING:
    from streambatch.core.columns import Array
    from streambatch.run.dry_run import DryRun
    from streambatch.run.one_step import Listing

_COUNT = click.IntRange(min=1)
_OPENING = ("format", "split", "files", "storage_options")
_GOES_WITH = {
    "rows": ["pack"],
    "max_records": ["max_tokens"],
    "quadratic": ["max_tokens"],
    "oversize": ["max_tokens", "pack"],
    "by": ["weights"],
    "cut": ["pack"],
    "eos": ["cut"],
}


@click.command()
@click.argument("data", nargs=-1, required=True)
@click.option("--max-tokens", metavar="N", multiple=True, type=float, help="A token budget; or one per --length.")
@click.option("--batch-size", metavar="N[,N...]", help="A fixed size, a size per step, or with --buckets, per bucket.")
@click.option("--pack", metavar="LENGTH", type=_COUNT, help="Pack records into rows of this length.")
@click.option("--length", metavar="FIELD[:AXIS]", multiple=True, help="What to bucket by; once or twice.")
@click.option("--ranks", default=1, type=_COUNT, show_default=True)
@click.option("--workers", default=0, type=click.IntRange(min=0), show_default=True, help="Per rank.")
@click.option("--buckets", default="auto", metavar="auto|exact|none|N,N...", show_default=True)
@click.option("--buffer-size", default="256MB", show_default=True)
@click.option("--rows", default=1, type=_COUNT, show_default=True, help="Packed rows per batch.")
@click.option("--cut", is_flag=True, help="Join the records end to end, and cut full rows.")
@click.option("--eos", type=click.IntRange(min=0), help="The token between records that are joined.")
@click.option("--max-records", type=_COUNT, help="The most records within a token budget.")
@click.option("--quadratic", metavar="LENGTH", type=float, help="Charge the budget for attention's quadratic cost.")
@click.option("--oversize", default="error", type=click.Choice(["error", "alone", "split"]), show_default=True)
@click.option("--pad-to-multiple", default=1, type=_COUNT, show_default=True)
@click.option("--pad-to-bucket", is_flag=True, help="Pad to each bucket's upper bound.")
@click.option("--concat", is_flag=True, help="Concatenate records instead of padding them.")
@click.option("--shuffle/--no-shuffle", default=True, show_default=True)
@click.option("--contiguous", is_flag=True, help="With --no-shuffle, give each worker one stretch of the stored order.")
@click.option("--even-steps/--no-even-steps", default=True, show_default=True)
@click.option("--drop-last", is_flag=True)
@click.option("--lanes", type=_COUNT, help="Pin one order of batches for any topology.")
@click.option("--seed", default=0, show_default=True)
@click.option("--epoch", default=0, type=click.IntRange(min=0), show_default=True)
@click.option("--steps", type=_COUNT, help="Plan one run of so many steps, in place of an epoch.")
@click.option("--step", type=click.IntRange(min=0), help="List each rank's records at this step, counted from 0.")
@click.option(
    "--state", type=click.File(), help="With --step: take all settings from this state_dict(), saved as JSON."
)
@click.option("--weights", metavar="W,W...", help="Mix the DATA arguments in these shares.")
@click.option("--epoch-size", type=_COUNT, help="Records per epoch of a mixture.")
@click.option("--by", default="records", type=click.Choice(["records", "length"]), help="What the weights count.")
@click.option("--plot", metavar="FILE", type=click.Path(dir_okay=False), help="Also draw the histograms into a file.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@files_option
@source_options
def plan(data: tuple[str, ...], ranks: int, workers: int, plot: str | None, as_json: bool, **options: Any) -> None:
    """Show an epoch's or a run's steps, padding, reads and memory, or one step's records, from the index alone."""
    from tqdm import tqdm

    from streambatch.run.dry_run import dry_run

    _refuse_idle_options(options)
    if options["step"] is not None:
        listing = _one_step(data, ranks, max(1, workers), options)
        click.echo(json.dumps(listing, indent=2) if as_json else _step_report(listing))
        return
    if plot:
        import_extra("matplotlib", "plot", "--plot")
    stream, workers = _stream(data, options), max(1, workers)
    with tqdm(total=ranks * workers, unit="consumer", leave=False, disable=None, delay=1) as bar:
        run = dry_run(stream.pipeline, ranks, workers, options["epoch"], bar.update)
    click.echo(json.dumps(run.summary(), indent=2) if as_json else _report(run, options["steps"] is None))
    if plot:
        _plot(run, plot)


def _refuse_idle_options(options: dict[str, Any]) -> None:
    def flag(name: str) -> str:
        return "--" + name.replace("_", "-")

    context = click.get_current_context()
    given = [name for name in context.params if context.get_parameter_source(name) is ParameterSource.COMMANDLINE]
    for name, needed in _GOES_WITH.items():
        if name in given and not any(options[other] for other in needed):
            raise click.UsageError(f"{flag(name)} has no effect without {' or '.join(map(flag, needed))}.")
    if "step" not in given and "state" in given:
        raise click.UsageError("--state needs --step, to say which step's records to list.")
    if "step" in given and "plot" in given:
        raise click.UsageError("--plot has no effect with --step.")
    for name in given if "state" in given else ():
        if name not in ("data", "state", "step", "as_json", *_OPENING):
            raise click.UsageError(f"{flag(name)} has no effect with --state, which holds all the settings.")


def _one_step(data: tuple[str, ...], ranks: int, workers: int, options: dict[str, Any]) -> "Listing":
    from streambatch.plan.position import VERSION, Position
    from streambatch.run.history import UnknownRecipeError
    from streambatch.run.one_step import records_at, records_in_state
    from streambatch.run.state import OtherDataError

    if not options["state"]:
        pipeline = _stream(data, options).pipeline
        start = pipeline.planner.timeline.at_epoch(Position(), options["epoch"], lambda: ranks)
        return records_at(pipeline.source_info, pipeline.planner, start.on(ranks, workers), options["step"])
    try:
        saved = json.load(options["state"])
    except ValueError:
        saved = None
    if not isinstance(saved, dict) or saved.get("version") != VERSION:
        raise click.UsageError(
            f"--state takes a state of version {VERSION} as JSON, from json.dump(loader.state_dict(), file). "
            "For any other, give the settings instead."
        )
    opening = {name: options[name] for name in _OPENING}
    sources = data if len(saved["sources"]) > 1 or len(data) == 1 else [list(data)]
    try:
        return records_in_state(saved, [records_to_plan(one, **opening) for one in sources], options["step"])
    except UnknownRecipeError as error:
        raise click.UsageError(f"{error}, which this state does not hold in full; give the settings instead.") from None
    except OtherDataError as error:
        raise click.UsageError(
            f"{error.differences.partition('. ')[0]}. Give all the datasets of the state. "
            "Of a filter, a random split or a transform, a state holds only a hash; for such a stream, make the "
            f"loader as in training, load the state, and call loader.records_at({options['step']})."
        ) from None


def _step_report(listing: "Listing") -> str:
    def line(record: dict[str, Any]) -> str:
        where = f"{record['file']}  row {record['row']}" if record["file"] else ""
        piece = f"  from {record['start']} to {record['start'] + record['size']}" if "start" in record else ""
        return printable(f"  source {record['source']}  id {record['id']}  {where}{piece}")

    ranks = ([f"rank {rank}: {len(some):,} record(s)", *map(line, some)] for rank, some in enumerate(listing))
    return "\n".join(text for lines in ranks for text in lines)


def _stream(data: tuple[str, ...], options: dict[str, Any]) -> Any:
    import streambatch as sb

    opening = {name: options[name] for name in _OPENING}
    if options["weights"] or options["epoch_size"]:
        parts = [records_to_plan(one, **opening) for one in data]
        weights = options["weights"] and _numbers("--weights", options["weights"])
        source: Any = sb.mix(parts, weights, epoch_size=options["epoch_size"], by=options["by"])
    else:
        source = records_to_plan(data[0] if len(data) == 1 else list(data), **opening)
    buckets = None if options["buckets"] == "none" else options["buckets"]
    if buckets not in ("auto", "exact", None):
        buckets = _numbers("--buckets", buckets)
    length = [_length(text) for text in options["length"]]
    size = _size(options, [field for field, _ in length], buckets)
    passed_on = ("pad_to_bucket", "shuffle", "contiguous", "seed", "buffer_size", "drop_last", "even_steps", "lanes")
    return sb.BatchStream(
        source,
        size,
        steps=options["steps"],
        length=length or None,
        transform=dict,  # No batch is made, and the user's own transform may mend what could not be collated.
        buckets="auto" if isinstance(size, dict) else buckets,
        collate=sb.Collate(mode="concat" if options["concat"] else "stack", pad_to_multiple=options["pad_to_multiple"]),
        **{name: options[name] for name in passed_on},
    )


def _size(options: dict[str, Any], fields: list[str], buckets: Any) -> Any:
    import streambatch as sb

    if sum(bool(options[name]) for name in ("max_tokens", "batch_size", "pack")) != 1:
        raise click.UsageError("Give one of --max-tokens, --batch-size and --pack.")
    if options["pack"]:
        return sb.Pack(
            options["pack"], rows=options["rows"], **{name: options[name] for name in ("oversize", "cut", "eos")}
        )
    if limits := options["max_tokens"]:
        if len(limits) not in (1, len(fields)):
            raise click.UsageError("Give --max-tokens once, or once for each --length.")
        limit = limits[0] if len(limits) == 1 else dict(zip(fields, limits, strict=True))
        return sb.TokenBudget(limit, **{name: options[name] for name in ("max_records", "oversize", "quadratic")})
    sizes = _numbers("--batch-size", options["batch_size"])
    if len(sizes) > 1 and isinstance(buckets, list):
        if len(sizes) - len(buckets) not in (0, 1):
            raise click.UsageError("Give --batch-size one size, or one for each bucket.")
        return dict(zip([*buckets, math.inf], sizes, strict=False))
    return sizes if len(sizes) > 1 else sizes[0]


def _numbers(option: str, text: str) -> list[Any]:
    try:
        return [int(part) if part.strip().isdigit() else float(part) for part in text.split(",")]
    except ValueError:
        raise click.UsageError(f"{option} takes numbers separated by commas, not {text!r}.") from None


def _length(text: str) -> tuple[str, int]:
    field, _, axis = text.rpartition(":")
    return (field, int(axis)) if field and axis.lstrip("-").isdigit() else (text, 0)


def _histograms(run: "DryRun") -> dict[str, "Array"]:
    taken = run.records > 0
    charts = {"records per batch": run.records[taken]}
    for field, longest in run.longest.items():
        whole = (longest == longest.round()).all()
        charts[f"longest {printable(field)} per batch"] = longest[taken].astype(int if whole else float)
    return charts


def _report(run: "DryRun", has_epochs: bool) -> str:
    summary = run.summary()
    sizes = summary["batch_size"]
    rows = [
        ("steps per epoch" if has_epochs else "steps", f"{summary['steps']:,} on each of {summary['ranks']:,} rank(s)"),
        ("records", f"{summary['records']:,}"),
        ("batch size", f"{sizes['min']:,} to {sizes['max']:,}, mean {sizes['mean']:,.1f}"),
    ]
    for field, figures in summary["lengths"].items():
        name, largest = printable(field), figures["largest_batch"]
        rows += [
            (f"{name} padding", f"{figures['padding']:.2%} (unbucketed: {figures['unbucketed_padding']:.2%})"),
            (f"{name} largest batch", f"{number_text(largest['positions'])} in {largest['records']:,} record(s)"),
            (f"{name} match across ranks", f"{figures['rank_match']:.2f} (mean over max of the longest records)"),
        ]
    for source in summary["sources"]:
        length = "" if source["length_share"] is None else f", {source['length_share']:.1%} of the length"
        text = f"{source['share']:.1%} of the records{length}, gone through {source['repeats']:,.2f} times"
        rows.append((f"source {source['source']}", text))
    rows += [
        ("read per rank", f"up to {size_text(summary['bytes_read_per_rank'])}"),
        ("memory per rank", f"up to about {size_text(summary['memory_per_rank'])} of records and lengths"),
    ]
    width = max(len(label) for label, _ in rows)
    table = "\n".join(f"{label:<{width}}  {value}" for label, value in rows)
    return "\n\n".join([table, *(f"{title}\n{histogram(values)}" for title, values in _histograms(run).items())])


def _plot(run: "DryRun", file: str) -> None:
    from matplotlib.figure import Figure

    charts = _histograms(run)
    figure = Figure(figsize=(4.5 * len(charts), 3.2), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, len(charts), squeeze=False)[0], charts.items(), strict=True):
        axes.hist(values, bins=40)
        axes.set_xlabel(title, parse_math=False)
        axes.set_ylabel("batches")
    figure.savefig(file, dpi=150)
