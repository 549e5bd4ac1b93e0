"""Padding, mixing and matching, from real epochs of the `tokens` workload. None of it depends on the machine."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import streambatch as sb
from benchmarks.workloads import Workload, made


def _epoch(source: Path, size: Any, epoch: int = 0, **options: Any) -> list[np.ndarray]:
    stream = sb.BatchStream(source, size, **options)
    stream.set_epoch(epoch)
    return [batch.record_ids.numpy() for batch in stream]


def _padding(batches: list[np.ndarray], lengths: np.ndarray) -> str:
    return f"{1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in batches):.2%}"


def report(root: Path) -> Iterator[str]:
    workload = Workload.named("tokens", root)
    folder, budget = workload.files("streambatch"), sb.TokenBudget(workload.budget)
    lengths = np.diff(workload.content[1])
    first, second = (_epoch(folder, budget, epoch) for epoch in (0, 1))
    classes = np.arange(len(lengths)) * 100 // len(lengths)
    shuffled = np.random.default_rng(0).permutation(classes)
    distinct = [sum(len(set(labels[batch])) for batch in first) for labels in (classes, shuffled)]
    recurring = {frozenset(batch) for batch in first} & {frozenset(batch) for batch in second}
    trend = np.corrcoef([lengths[batch].max() for batch in first], np.arange(len(first)))[0, 1]
    longest = np.array([[lengths[b].max() for b in _epoch(folder, budget, rank=r, world_size=8)] for r in range(8)])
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
        "correlation of a batch's length with its step": f"{trend:.3f}",
        "8 ranks' longest records at a step, mean over maximum": f"{longest.mean(0).sum() / longest.max(0).sum():.3f}",
        "real positions with `Pack(2048, rows=8)`": f"{lengths.sum() / packed / 8 / 2048:.2%}",
        "padding of audio and text, bucketed by audio": f"{_padding(one, audio)} and {_padding(one, text)}",
        "padding of audio and text, bucketed by both": f"{_padding(both, audio)} and {_padding(both, text)}",
    }
    yield "| figure | value |\n|---|---|"
    yield from (f"| {name} | {value} |" for name, value in figures.items())
