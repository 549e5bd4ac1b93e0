"""Padding, mixing and matching, from real epochs of the `tokens` workload. None of it depends on the machine."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import streambatch as sb
from benchmarks.workloads import Workload, made


def _epoch(source: Any, size: Any, epoch: int = 0, **options: Any) -> list[np.ndarray]:
    stream = sb.BatchStream(source, size, **options)
    stream.set_epoch(epoch)
    return [batch.record_ids.numpy() for batch in stream]


def _padding(batches: list[np.ndarray], lengths: np.ndarray) -> str:
    real = sum(lengths[batch].sum() for batch in batches)
    return f"{1 - real / sum(len(batch) * lengths[batch].max() for batch in batches):.2%}"


def _trend(batches: list[np.ndarray], lengths: np.ndarray) -> str:
    return f"{np.corrcoef([lengths[batch].max() for batch in batches], np.arange(len(batches)))[0, 1]:.3f}"


def _mean_over_maximum(by_rank: Any) -> str:
    return f"{np.mean(by_rank, axis=0).sum() / np.max(by_rank, axis=0).sum():.3f}"


def _steps_of_a_mixture(sources: list[Any], budget: sb.TokenBudget, by: Any) -> Iterator[tuple[str, str]]:
    mixture, ranks = sb.mix(sources, [1, 1], by=by), []
    for rank in range(8):
        rows = []
        for batch in sb.BatchStream(mixture, budget, rank=rank, world_size=8):
            lengths = batch.lengths["x"].numpy()
            amounts = lengths if by == "length" else np.ones(len(lengths))
            rows.append((amounts[batch.sources.numpy() == 0].sum(), amounts.sum(), batch["x"].numel(), lengths.max()))
        ranks.append(rows)
    first, both, positions, longest = np.array(ranks).transpose(2, 0, 1)
    low, high = np.percentile(first.sum(axis=0) / both.sum(axis=0), [10, 90])
    yield f"50/50 by {by}: a source's share of a step, 10th to 90th percentile", f"{low:.0%} to {high:.0%}"
    match = f"{_mean_over_maximum(positions)} and {_mean_over_maximum(longest)}"
    yield f"50/50 by {by}: 8 ranks' positions and longest records, mean over maximum", match


def _small_source(folder: Path, budget: sb.TokenBudget, lengths: np.ndarray) -> Iterator[tuple[str, str]]:
    mixture = sb.mix([sb.Records(folder)[200:], sb.Records(folder)[:200]], [0.7, 0.3])
    budgeted, fixed = _epoch(mixture, budget), _epoch(mixture, 32, length="x")
    copies = [np.unique(batch, return_counts=True)[1].max() for batch in fixed]
    yield "200 records at 30%: padding", _padding(budgeted, lengths)
    yield (
        "200 records at 30%: most copies in a batch of 32, median and worst",
        f"{np.median(copies):.0f}, {max(copies)}",
    )


def _classes(folder: Path) -> Iterator[tuple[str, str]]:
    records = sb.Records(folder)

    def bytes_read(source: Any, ranks: int) -> int:
        total = 0
        for rank in range(ranks):
            loader = sb.DataLoader(sb.BatchStream(source, 256, buffer_size="16MB", rank=rank, world_size=ranks))
            loader.set_epoch(5)
            assert sum(1 for _ in loader)
            total += loader.stats().bytes_read
        return total

    stored = bytes_read(records, 1)
    for imbalance in (1, 100, 1000):
        sizes = imbalance ** np.linspace(0, 1, 50)
        labels = np.random.default_rng(2).choice(50, len(records), p=sizes / sizes.sum())
        mixture = sb.mix([records[np.flatnonzero(labels == label)] for label in range(50)], [1] * 50)
        read = " and ".join(f"{bytes_read(mixture, ranks) / stored:.2f}" for ranks in (1, 8))
        yield f"balancing 50 classes of up to {imbalance}:1: bytes read over stored, on 1 and 8 ranks", read


def report(root: Path) -> Iterator[str]:
    workload = Workload.named("tokens", root)
    folder, budget = workload.files("streambatch"), sb.TokenBudget(workload.budget)
    lengths = np.diff(workload.content[1])
    first, second = (_epoch(folder, budget, epoch) for epoch in (0, 1))
    classes = np.arange(len(lengths)) * 100 // len(lengths)
    shuffled = np.random.default_rng(0).permutation(classes)
    distinct = [sum(len(set(labels[batch])) for batch in first) for labels in (classes, shuffled)]
    recurring = {frozenset(batch) for batch in first} & {frozenset(batch) for batch in second}
    exact = _epoch(folder, 32, length="x", buckets="exact")
    by_rank = [_epoch(folder, budget, rank=rank, world_size=8) for rank in range(8)]
    longest = np.array([[lengths[batch].max() for batch in batches] for batches in by_rank])
    packed = len(_epoch(folder, sb.Pack(2048, rows=8)))

    audio = lengths[:100_000]
    text = np.ceil(audio * np.random.default_rng(1).lognormal(-1.5, 0.25, len(audio))).astype(int)

    def write_pairs(folder: Path) -> None:
        with sb.ShardWriter(folder) as writer:
            writer.write_all({"audio": workload.x(n), "text": np.zeros(t, np.int32)} for n, t in enumerate(text))

    pairs = made(root / "pairs", write_pairs)
    one, both = (_epoch(pairs, budget, length=length) for length in ("audio", ["audio", "text"]))
    figures = {
        "padding": _padding(first, lengths),
        "real tokens, of steps x budget": f"{lengths.sum() / len(first) / workload.budget:.1%}",
        "distinct classes in a batch, of a full shuffle's, stored in order of 100": f"{distinct[0] / distinct[1]:.2f}",
        "batches that recur in the next epoch": f"{len(recurring)} of {len(first):,}",
        "correlation of a batch's length with its step": _trend(first, lengths),
        "the same with exact buckets of 32, and their steps": f"{_trend(exact, lengths)}, {len(exact):,}",
        "padding on 8 ranks": _padding([batch for batches in by_rank for batch in batches], lengths),
        "8 ranks' longest records at a step, mean over maximum": _mean_over_maximum(longest),
        "real positions with `Pack(2048, rows=8)`": f"{lengths.sum() / packed / 8 / 2048:.2%}",
        "padding of audio and text, bucketed by audio": f"{_padding(one, audio)} and {_padding(one, text)}",
        "padding of audio and text, bucketed by both": f"{_padding(both, audio)} and {_padding(both, text)}",
    }

    def write_longer(folder: Path) -> None:
        with sb.ShardWriter(folder) as writer:
            writer.write_all({"id": 0, "x": np.zeros(min(4 * n, 2048), np.int32)} for n in lengths[-50_000:])

    unlike = [sb.Records(folder)[:50_000], made(root / "longer", write_longer)]
    for by in ("records", "length"):
        figures.update(_steps_of_a_mixture(unlike, budget, by))
    figures.update([*_small_source(folder, budget, lengths), *_classes(folder)])
    yield "| figure | value |\n|---|---|"
    yield from (f"| {name} | {value} |" for name, value in figures.items())
