"""Streams over a made-up source, strategies that generate them, and ways to see what they deliver."""

import math
from dataclasses import dataclass, field
from itertools import cycle, islice

import numpy as np
from hypothesis import strategies as st

import streambatch as sb
from streambatch.core.columns import Arrays
from streambatch.core.ranges import split_by
from streambatch.core.schema import Field
from streambatch.plan.position import Position
from streambatch.sources.base import BlockMap, Reader, Source

RECORD_BYTES = 1000
LARGE_BYTES = 40_000
_COUNTING = np.arange(4096, dtype=np.int16)


def token_lengths(count, seed=0):
    return np.clip(np.round(np.random.default_rng(seed).lognormal(5, 0.9, count)), 8, 2048).astype(np.uint16)


class MadeUp(Source, Reader):
    """Records with an array "a", and perhaps "b", that counts up from 0. Its first value tells pieces apart.

    `block` is the number of records in a block, or "large" for large records, or "any" for random access.
    """

    def __init__(self, lengths, block=10, chain=None, record_bytes=RECORD_BYTES):
        self.columns = {name: np.asarray(column) for name, column in zip("ab", lengths, strict=False)}
        self.fields = dict.fromkeys(self.columns, Field("array", "int16", (None,)))
        self.random_access, self.fingerprint, count = block == "any", "made up", len(lengths[0])
        counts = np.diff(np.r_[0 : count : {"large": 1, "any": count}.get(block, block), count])
        chains = np.arange(len(counts)) // chain if chain and isinstance(block, int) else np.full(len(counts), -1)
        self.blocks = BlockMap(counts, counts * (LARGE_BYTES if block == "large" else record_bytes), chains)

    def open(self, meter):
        return self

    def read(self, ids):
        shapes = {name: column[ids, None].astype(np.int64) for name, column in self.columns.items()}
        return {name: Arrays(_COUNTING, np.zeros_like(ids), shape) for name, shape in shapes.items()}

    def lengths(self, name, axis=0):
        return self.columns[name]


def stream(lengths, size, *, block=10, chain=None, buffer=10**6, sources=None, mix=None, **options):
    """`lengths` is an array or a list of two, and `buffer` counts records.

    `sources` divides the records among the sources of a mixture with the arguments `mix`. `block` may then be a list.
    """
    columns = [np.asarray(column) for column in (lengths if isinstance(lengths, list) else [lengths])]
    counts = sources or [len(columns[0])]
    blocks = block if isinstance(block, list) else [block] * len(counts)
    parts = zip(*(split_by(column, np.array(counts)) for column in columns), strict=True)
    records = [sb.Records(MadeUp(part, block, chain)) for part, block in zip(parts, blocks, strict=True)]
    source = sb.mix(records, **(mix or {})) if sources else records[0]
    buffer_size = buffer * (LARGE_BYTES if blocks[0] == "large" else RECORD_BYTES)
    return sb.BatchStream(source, size, length=list("ab"[: len(columns)]), buffer_size=buffer_size, **options)


def planner(lengths, size, **options):
    return stream(lengths, size, **options).pipeline.planner


def planned(planner, ranks=1, workers=1, position=Position(), values=lambda some: some.places):  # noqa: B008
    """Each rank's batches from `position` on, as lists of places, without starting a worker or reading a record."""
    by_rank = []
    for rank, count in enumerate(workers if isinstance(workers, list) else [workers] * ranks):
        here = position.on(ranks, count)
        steps, consumers = planner.steps_left(here, rank), []
        for worker in range(count):
            iterators = planner.batch_iterators(here, rank, worker)
            iterators = [
                [batch for some in iterator for batch in split_by(values(some), some.sizes)] for iterator in iterators
            ]
            assert sum(map(len, iterators)) == len(range(worker, steps, count))
            consumers.append(map(next, cycle(map(iter, iterators))))
        by_rank.append([next(consumer).tolist() for consumer in islice(cycle(consumers), steps)])
    return by_rank


def flat(by_rank):
    """What is in all batches of all ranks, sorted."""
    return sorted(one for batches in by_rank for batch in batches for one in batch)


@dataclass(frozen=True)
class Case:
    lengths: list
    size: object
    options: dict = field(default_factory=dict)

    def _repr_pretty_(self, printer, cycle):
        """Hypothesis would give every length a line of its own."""
        printer.text(repr(self))

    def stream(self, **changes):
        return stream([np.array(column) for column in self.lengths], self.size, **{**self.options, **changes})

    def planner(self, **changes):
        return self.stream(**changes).pipeline.planner

    def loaders(self, ranks, epoch=0, state=None, workers=0, **changes):
        streams = [self.stream(rank=rank, world_size=ranks, **changes) for rank in range(ranks)]
        loaders = [sb.DataLoader(one, num_workers=workers) for one in streams]
        for loader in loaders:
            loader.load_state_dict(state) if state else loader.set_epoch(epoch)
        return loaders

    def everything(self):
        """The place of every record and where in it each piece starts, sorted."""
        width = self.size.length if isinstance(self.size, sb.Pack) else 1 << 30
        return [(place, at) for place, length in enumerate(self.lengths[0]) for at in range(0, max(length, 1), width)]

    def places(self, batch):
        firsts = np.cumsum([0, *self.options.get("sources", ())])
        return (batch.record_ids.numpy() + (firsts[batch.sources.numpy()] if len(firsts) > 1 else 0)).tolist()

    def contents(self, by_rank):
        """Each rank's batches in the terms of `everything`."""
        return [[list(zip(self.places(batch), self._starts(batch), strict=True)) for batch in rank] for rank in by_rank]

    def _starts(self, batch):
        lengths = batch.lengths["a"].numpy()
        if not isinstance(self.size, sb.Pack):
            return [0] * len(lengths)
        values = np.append(batch["a"].numpy()[batch.mask("a").numpy()], 0)
        return np.where(lengths > 0, values[np.cumsum(lengths) - lengths], 0).tolist()


KINDS = ("fixed", "listed", "budget", "per bucket", "pack")


@st.composite
def cases(draw, kinds=KINDS, most=150, weighted=False):
    """Hypothesis picks only the kind and a seed, because its own choices keep to the simplest values."""
    kind, random = draw(st.sampled_from(kinds)), np.random.default_rng(draw(st.integers(0, 2**32)))

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def number(low, high):
        return int(random.integers(low, high + 1))

    count = number(30, most) if weighted else pick(number(1, 12), *[number(1, most)] * 3)
    lengths = [random.integers(0, pick(1, 4, 60, 60) + 1, count).tolist() for _ in range(pick(1, 1, 2))]
    if pick(True, False):
        lengths[0].sort()
    options = {
        "block": pick(number(1, 5), number(1, 40), number(1, 40), "large", "any"),
        "buffer": pick(1, 25, 25, 60, 1000),
        "shuffle": pick(True, True, False),
        "seed": number(0, 99),
        "chain": pick(None, None, 3),
        "buckets": pick("auto", "auto", None, *["exact", (2, 20)] * (kind in ("fixed", "budget"))),
        "lanes": None if kind == "listed" else pick(None, None, None, 1, 4, 6),
    }
    if kind == "fixed":
        size = number(1, 20)
    elif kind == "listed":
        size = [number(1, 15) for _ in range(number(1, 12))]
    elif kind == "per bucket":
        size, options["buckets"] = {2: number(1, 9), 20: 4, math.inf: 2}, "auto"
    elif kind == "pack":
        size, lengths = sb.Pack(number(15, 90), rows=number(1, 4), oversize="split"), lengths[:1]
    else:
        limits = {"max_records": pick(None, 7), "quadratic": pick(None, None, 30)}
        size = sb.TokenBudget(number(10, 400), oversize="alone", **limits)
        collate = pick({}, {}, {"pad_to_multiple": 8}, {"mode": "concat"})
        options["collate"] = sb.Collate(**collate)
        options["pad_to_bucket"] = options["buckets"] == (2, 20) and "mode" not in collate and pick(True, False)
    if weighted or (count > 12 and pick(True, False, False)):
        cuts = sorted(random.choice(np.arange(4, count - 3, 4), pick(1, 2), replace=False))
        options["sources"] = np.diff([0, *cuts, count]).tolist()
        options["block"] = [options["block"], *(pick(options["block"], 7, "any") for _ in cuts)]
    if weighted:
        weights = [pick(1.0, 2.0, 3.5) for _ in options["sources"]]
        options["mix"] = {"weights": weights, "epoch_size": number(40, 150), "by": pick("records", "length")}
        options["buffer"] = number(30, 300)
    return Case(lengths, size, options)
