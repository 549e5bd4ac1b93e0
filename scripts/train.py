"""Train a small language model on a dataset of tokens or text.

    python scripts/train.py DATA
    torchrun --nproc-per-node 2 scripts/train.py DATA --checkpoint run.pt
    python scripts/train.py WEB CODE --weights 4,1 --weights 800:1,4 --steps 1000 --checkpoint run.pt

With a checkpoint, a stopped run goes on where it was, on any number of ranks and workers. It may then have another
batch size, other weights, more steps, or more datasets.
"""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import torch.distributed as dist
from model import LanguageModel
from torch import nn

import streambatch as sb

POSITIVE = click.IntRange(1)
ROW = 256


@dataclass
class Totals:
    """Sums over all ranks, for one step or for several."""

    loss: float = 0
    tokens: float = 0
    positions: float = 0
    records: float = 0
    batches: float = 0
    seconds: float = 0

    def add(self, other: "Totals") -> None:
        for name, value in asdict(other).items():
            setattr(self, name, getattr(self, name) + value)

    def __str__(self) -> str:
        return f"loss {self.loss / max(self.tokens, 1):.3f}, {self.tokens / self.seconds:,.0f} real tokens/s"


def join_ranks() -> torch.device:
    """Start the process group if torchrun started this process, and return this rank's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:  # one machine: stay off the network
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def over_ranks(values: list[float], device: torch.device, how: Any = dist.ReduceOp.SUM) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64, device=device)
    if dist.is_initialized():
        dist.all_reduce(tensor, how)
    return tensor.tolist()


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def say(message: str) -> None:
    if is_first_rank():
        print(message, flush=True)


def choose_field(records: sb.Records, name: str | None) -> str:
    usable = [
        name
        for name, field in records.fields.items()
        if field.kind == "text" or (field.kind == "array" and len(field.shape) == 1 and "int" in field.dtype)
    ]
    usual = [field for stem in ("tokens", "input_ids", "text") for field in usable if field.split(".")[0] == stem]
    chosen = name or next(iter(usual), usable[0] if len(usable) == 1 else None)
    if chosen not in usable:
        raise click.UsageError(f"--field must name a field of text or of token ids; this dataset has {usable}")
    return chosen


def text_to_bytes(record: dict[str, str]) -> dict[str, np.ndarray]:
    return {name: np.frombuffer(text.encode(), np.uint8) for name, text in record.items()}


def count_vocabulary(records: sb.Records, field: str, device: torch.device) -> int:
    """One more than the highest token id. Unless the tokens are bytes, the ranks read the field once to find it."""
    if records.fields[field].kind == "text" or records.fields[field].dtype == "uint8":
        return 256
    say("reading the tokens once to size the vocabulary; --vocabulary skips this")
    collate = sb.Collate(mode="concat", dtype=torch.int64)
    stream = sb.BatchStream(records, 1024, collate=collate, even_steps=False)
    highest = max((batch[field].numpy().max(initial=0) for batch in stream), default=0)
    return int(over_ranks([highest], device, dist.ReduceOp.MAX)[0]) + 1


def backward(model: nn.Module, batch: sb.Batch, field: str) -> Totals:
    """Leave the gradient of the mean loss per token over all ranks' batches, as one process would compute it."""
    tokens, mask = batch[field], batch.mask(field)
    real, positions, records, ranks = over_ranks([mask.sum().item(), mask.numel(), len(mask), 1], tokens.device)
    loss = model(tokens, mask)
    (loss * ranks / max(real, 1)).backward()  # DistributedDataParallel divides by the ranks
    return Totals(over_ranks([loss.item()], tokens.device)[0], real, positions, records, batches=ranks)


def check_tokens(tokens: torch.Tensor, vocabulary: int) -> None:
    if len(outside := tokens[(tokens < 0) | (tokens >= vocabulary)]):
        raise ValueError(f"token {outside[0]} is outside 0 to {vocabulary - 1}; check --field and --vocabulary")


def save(state: dict[str, Any], path: Path) -> None:
    """Replace the file in one step, so that a kill at any moment leaves a whole checkpoint."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(path.name + ".partial")
    with unfinished.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def unbucketed_padding(lengths: np.ndarray, batch_size: int) -> float:
    """The share of padding in random batches of this size, from a sample of the indexed lengths."""
    lengths = lengths[lengths >= 0]  # a missing field's length is NaN
    sample = np.random.default_rng(0).choice(lengths, (max(1, 1_000_000 // batch_size), batch_size))
    return 1 - sample.sum() / (sample.max(axis=1).sum() * batch_size) if sample.any() else 0.0


def summary(records: sb.Records, field: str, totals: Totals) -> str:
    size = round(totals.records / totals.batches)
    padding = 1 - totals.tokens / totals.positions if totals.positions else 0.0
    unbucketed = unbucketed_padding(records.index.lengths(field), size)
    return (
        f"{totals}\n"
        f"  records seen: {totals.records:,.0f} of {len(records):,} stored\n"
        f"  padding: {padding:.1%}, against {unbucketed:.1%} in unbucketed batches of {size} records"
    )


def mixture_summary(loader: sb.DataLoader, totals: Totals) -> str:
    sources = loader.stats().sources
    shares = ", ".join(f"{name} {count / sources.total():.0%}" for name, count in sorted(sources.items()))
    return f"{totals}\n  this rank's pieces of records since it started: {shares}"


def weights_by_step(texts: tuple[str, ...]) -> sb.Schedule[list[float]]:
    """From options such as "4,1" and "800:1,4"."""
    try:
        entries = (text.rpartition(":") for text in texts)
        by_step = {int(step or 0): [float(weight) for weight in weights.split(",")] for step, _, weights in entries}
    except ValueError:
        raise click.UsageError(f"--weights takes numbers such as 4,1 or 800:1,4, not {' '.join(texts)}") from None
    return sb.Schedule(by_step)


def open_field(data: str, field: str) -> sb.Records:
    records = sb.Records(data, fields=[field])
    if records.fields[field].optional:
        stored, records = len(records), records.filter(lambda indexed: indexed.length(field) >= 0)
        say(f"leaving out {stored - len(records):,} records that have no {field!r}")
    return records


class Run:
    """Everything that a checkpoint holds. All ranks hold the same, so the first one saves it."""

    def __init__(self, loader: sb.DataLoader, vocabulary: int, learning_rate: float) -> None:
        torch.manual_seed(0)
        self.loader, self.vocabulary, self.step, self.epoch_totals = loader, vocabulary, 0, Totals()
        self.model = LanguageModel(vocabulary).to(loader.device)
        self.replica = nn.parallel.DistributedDataParallel(self.model) if dist.is_initialized() else self.model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), learning_rate)

    def train_on(self, batch: sb.Batch, field: str) -> Totals:
        check_tokens(batch[field], self.vocabulary)
        self.optimizer.zero_grad()
        totals = backward(self.replica, batch, field)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.step += 1
        return totals

    def state_dict(self) -> dict[str, Any]:
        parts = {name: getattr(self, name).state_dict() for name in ("loader", "model", "optimizer")}
        return {**parts, "vocabulary": self.vocabulary, "step": self.step, "epoch_totals": asdict(self.epoch_totals)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("loader", "model", "optimizer"):
            getattr(self, name).load_state_dict(state[name])
        self.step, self.epoch_totals = state["step"], Totals(**state["epoch_totals"])


def train(
    run: Run, summarise: Callable[[Totals], str], field: str, epochs: int, steps: float, path: Path | None, every: int
) -> None:
    loader = run.loader
    while (epoch := loader.epoch) < epochs and run.step < steps:
        log_every, recent, clock = max(1, min(len(loader), steps, 1000) // 10), Totals(), time.perf_counter()
        say(f"epoch {epoch + 1} of {epochs}: {len(loader):,} steps")
        for batch in loader:
            totals = run.train_on(batch, field)
            totals.seconds, clock = time.perf_counter() - clock, time.perf_counter()
            recent.add(totals)
            run.epoch_totals.add(totals)
            if run.step % log_every == 0:
                say(f"  step {run.step:,}: {recent}")
                recent = Totals()
            finished, stopping = loader.epoch > epoch, run.step >= steps
            if finished or stopping:
                say(f"epoch {epoch + 1} {'done' if finished else 'so far'}: {summarise(run.epoch_totals)}")
            if finished:
                run.epoch_totals = Totals()
            if path and is_first_rank() and (finished or stopping or run.step % every == 0):
                save(run.state_dict(), path)
            if stopping:
                break


@click.command(help="Train a small language model on DATA: shards, JSON Lines, text or Parquet, at a path or URL.")
@click.argument("data", nargs=-1, required=True)
@click.option(
    "--weights",
    multiple=True,
    metavar="[STEP:]W,W...",
    help="Pretrain for --steps on a mixture of the DATA, cut into rows, with these shares of the tokens from STEP on.",
)
@click.option("--field", help="Token ids, or text to read as bytes.  [default: tokens, input_ids or text]")
@click.option("--max-tokens", type=POSITIVE, default=4096, show_default=True, help="The token budget of a batch.")
@click.option("--batch-size", type=POSITIVE, help="Use unbucketed batches of this many records instead, to compare.")
@click.option("--workers", type=click.IntRange(0), default=2, show_default=True, help="Loader workers per rank.")
@click.option("--epochs", type=POSITIVE, default=1, show_default=True)
@click.option("--steps", type=POSITIVE, help="Stop at this step.")
@click.option("--vocabulary", type=POSITIVE, help="The number of token ids.  [default: found in the data]")
@click.option("--learning-rate", type=click.FloatRange(0), default=5e-3, show_default=True)
@click.option("--checkpoint", type=click.Path(dir_okay=False, path_type=Path), help="Save here, and resume from here.")
@click.option("--save-every", type=POSITIVE, default=100, show_default=True, help="Steps between checkpoints.")
def main(
    data: tuple[str, ...],
    weights: tuple[str, ...],
    field: str | None,
    max_tokens: int,
    batch_size: int | None,
    workers: int,
    epochs: int,
    steps: int | None,
    vocabulary: int | None,
    learning_rate: float,
    checkpoint: Path | None,
    save_every: int,
) -> None:
    if weights and (steps is None or batch_size or epochs > 1):
        raise click.UsageError("--weights makes one run without epochs; give --steps, and no --epochs or --batch-size")
    if len(data) > 1 and not weights:
        raise click.UsageError("give --weights, with a share for each DATA")
    device = join_ranks()
    torch.set_num_threads(max(1, torch.get_num_threads() - workers))  # threads that share a core spin for each other
    try:
        field = choose_field(sb.Records(data[0]), field)
        sources = {name: open_field(name, field) for name in data}
        records, size = sources[data[0]], batch_size or sb.TokenBudget(max_tokens, oversize="alone")
        stream = sb.BatchStream(
            sb.mix(sources, weights_by_step(weights), by="length") if weights else records,
            sb.Pack(min(ROW, max_tokens), rows=max(1, max_tokens // ROW), cut=True) if weights else size,
            steps=steps if weights else None,
            length=None if batch_size else field,
            transform=text_to_bytes if records.fields[field].kind == "text" else None,
            collate=sb.Collate(dtype=torch.int64),
        )
        saved = torch.load(checkpoint, "cpu", weights_only=True) if checkpoint and checkpoint.exists() else None
        vocabulary = saved["vocabulary"] if saved else vocabulary
        vocabulary = vocabulary or max(count_vocabulary(one, field, device) for one in sources.values())
        say(f"{sum(map(len, sources.values())):,} records of {field!r}, with a vocabulary of {vocabulary:,}")
        run = Run(sb.DataLoader(stream, device=device, num_workers=workers), vocabulary, learning_rate)
        if saved:
            run.load_state_dict(saved)
            say(f"resuming after step {run.step:,}")
        summarise = partial(mixture_summary, run.loader) if weights else partial(summary, records, field)
        train(run, summarise, field, epochs, steps or float("inf"), checkpoint, save_every)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
