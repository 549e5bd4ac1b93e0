"""Plans over made-up indexes, and strategies that generate them. Nothing here touches a shard."""

import math
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np
from hypothesis import strategies as st

from streambatch.plan.catalog import Catalog
from streambatch.plan.mixing import Recipe
from streambatch.plan.order import Runs
from streambatch.plan.packing import PIECE_SHIFT
from streambatch.plan.planner import Planner
from streambatch.plan.position import Position
from streambatch.plan.rules import Measure, Rules, plain_buckets, plain_size
from streambatch.plan.sizes import Pack, TokenBudget

RECORD_BYTES = 100


def token_lengths(count, seed=0):
    return np.clip(np.round(np.random.default_rng(seed).lognormal(5, 0.9, count)), 8, 2048).astype(np.uint16)


def planner(lengths, size, *, block=10, buffer=10**6, buckets="auto", recipe=None, sources=None, **options):
    """`lengths` is one array or a list of two. `block` and `buffer` count records; `sources` are a mixture's sizes."""
    columns = [np.asarray(column) for column in (lengths if isinstance(lengths, list) else [lengths])]
    padding = {name: options.pop(name) for name in ("multiple", "concat") if name in options}
    chain = options.pop("chain", None)
    measures = tuple(Measure("ab"[n], 0, column.max().item(), **padding) for n, column in enumerate(columns))
    size = plain_size(size)
    rules = Rules(size, measures, plain_buckets(buckets, size), buffer_size=buffer * RECORD_BYTES, **options)
    runs, first = [], 0
    for records in sources or [len(columns[0])]:
        counts = np.diff(np.r_[0:records:block, records])
        chains = np.arange(len(counts)) // chain if chain else np.full(len(counts), -1)
        runs.append(Runs.of(first, counts, counts * RECORD_BYTES, chains, 0 * counts, rules.buffer_size, False))
        first += records
    return Planner(rules, Catalog(rules, runs, columns, recipe))


def rank_batches(planner, rank, ranks, workers, position=Position()):  # noqa: B008
    """What a rank delivers from `position` on, taking turns between its workers as a DataLoader does."""
    position = position.on(ranks, workers)
    deal, first = planner.deal(position), position.legs[-1].steps
    steps = range(first, deal.steps(rank))
    consumers = []
    for worker in range(min(workers, len(steps))):
        feeds = [[b for segment in feed for b in segment.batches] for feed in deal.feeds(rank, workers, first + worker)]
        assert sum(map(len, feeds)) == len(steps[worker::workers])
        consumers.append(iter([next(feed) for feed in islice(cycle(map(iter, feeds)), sum(map(len, feeds)))]))
    return [next(consumer).tolist() for consumer in islice(cycle(consumers), len(steps))]


def epoch(planner, ranks=1, workers=1, position=Position()):  # noqa: B008
    workers = workers if isinstance(workers, list) else [workers] * ranks
    return [rank_batches(planner, rank, ranks, workers[rank], position) for rank in range(ranks)]


def places(by_rank):
    return sorted(place for batches in by_rank for batch in batches for place in batch)


@dataclass(frozen=True)
class Case:
    lengths: list
    size: object
    options: dict

    def planner(self, **changes):
        return planner([np.array(column) for column in self.lengths], self.size, **{**self.options, **changes})

    def items(self):
        """Every record, or every piece of one, as the plan numbers them."""
        width = self.size.length if isinstance(self.size, Pack) else math.inf
        counts = [max(1, math.ceil(length / width)) for length in self.lengths[0]]
        return sorted(place | piece << PIECE_SHIFT for place, count in enumerate(counts) for piece in range(count))


KINDS = ("fixed", "listed", "budget", "per bucket", "pack")


@st.composite
def cases(draw, kinds=KINDS, shuffle=None, most=300):
    kind, count = draw(st.sampled_from(kinds)), draw(st.integers(1, most) | st.integers(most // 3, most))
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    longest = draw(st.sampled_from([1, 4, 60]))
    lengths = [random.integers(0, longest + 1, count).tolist() for _ in range(draw(st.sampled_from([1, 1, 2])))]
    if draw(st.booleans()):
        lengths[0].sort()
    options = {
        "block": draw(st.integers(1, 40)),
        "buffer": draw(st.sampled_from([1, 25, 90, 1000])),
        "shuffle": draw(st.sampled_from([True, True, False])) if shuffle is None else shuffle,
        "seed": draw(st.integers(0, 99)),
        "chain": draw(st.sampled_from([None, None, 3])),
        "buckets": draw(st.sampled_from(["auto", None] + ["exact", (2, 20)] * (kind in ("fixed", "budget")))),
    }
    if kind != "listed":
        options["lanes"] = draw(st.sampled_from([None, None, None, 1, 4, 6]))
    if kind == "fixed":
        size = draw(st.integers(1, 20))
    elif kind == "listed":
        size = tuple(draw(st.lists(st.integers(1, 15), min_size=1, max_size=12)))
    elif kind == "per bucket":
        size, options["buckets"] = {2: draw(st.integers(1, 9)), 20: 4, math.inf: 2}, "auto"
    elif kind == "pack":
        size, lengths = Pack(draw(st.integers(5, 90)), rows=draw(st.integers(1, 4)), oversize="split"), lengths[:1]
    else:
        size = TokenBudget(draw(st.integers(10, 400)), oversize="alone", max_records=draw(st.none() | st.just(7)))
        size = replace(size, quadratic=draw(st.sampled_from([None, None, 30])))
        options |= draw(st.sampled_from([{}, {}, {"multiple": 8}, {"concat": True}]))
        options["pad_to_bucket"] = options["buckets"] == (2, 20) and "concat" not in options and draw(st.booleans())
    return Case(lengths, size, options)


@st.composite
def mixtures(draw):
    case = draw(cases(kinds=("fixed", "listed", "budget")).filter(lambda case: len(case.lengths[0]) > 30))
    count = len(case.lengths[0])
    cuts = sorted(draw(st.sets(st.integers(1, count - 1), min_size=1, max_size=2)))
    sources = np.diff([0, *cuts, count]).tolist()
    weights = tuple(draw(st.sampled_from([1.0, 2.0, 3.5])) for _ in sources)
    recipe = Recipe(weights, draw(st.integers(40, 400)), draw(st.booleans()))
    return replace(
        case, options=case.options | {"sources": sources, "recipe": recipe, "buffer": draw(st.integers(60, 500))}
    )
