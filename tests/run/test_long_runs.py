"""Random sequences of steps, changes, seeks and topologies, against a model that only counts what was delivered."""

import copy
import json
import math
from itertools import cycle, islice

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from support.plans import RECORD_BYTES, MadeUp

import streambatch as sb
from streambatch.core.ranges import expand, split_by
from streambatch.plan.dealer import Dealer
from streambatch.run.delivery import Delivery
from streambatch.run.other_loaders import OtherLoaders
from streambatch.run.progress import Progress
from streambatch.run.runners import PassRunner
from streambatch.run.topology import Ranks

EOS, LONGEST, MOST_RECORDS, MOST_SOURCES = 4000, 24, 100, 6
SEEDS = st.integers(0, 2**32)


@pytest.fixture(autouse=True)
def few_epochs_are_counted(monkeypatch):
    """As with large data. That is quicker, and more of the later epochs then do not fit."""
    monkeypatch.setattr(Dealer, "_epochs_to_count", lambda _: 2)


def numbered(names, ids, starts, sizes):
    """A number for each token of some pieces. A source's name ends with its number."""
    records = np.array([int(name[-1]) for name in names]) * MOST_RECORDS + ids
    return expand(records * LONGEST + starts, sizes).tolist()


class WorkersInTurn(PassRunner):
    """Gives the tokens of each batch that so many workers would, without their processes, which are slow to start.

    Making batches is slow too, so unless it `reads`, it goes by the plan.
    """

    def __init__(self, pipeline, workers, reads):
        self.pipeline, self.workers, self.reads = pipeline, workers, reads

    def batches(self, start, rank, meter):
        workers = [(self.read if self.reads else self.planned)(start, rank, n, meter) for n in range(self.workers)]
        yield from map(next, cycle(workers))

    def read(self, start, rank, worker, meter):
        """A made-up record's tokens are their own positions."""
        for batch in self.pipeline.batches(start, rank, worker, meter):
            lengths, tokens = batch.lengths["a"].numpy(), batch["a"][batch.mask("a")].numpy().astype(np.int64)
            names, ids = np.repeat(batch.source_names, lengths), np.repeat(batch.record_ids.numpy(), lengths)
            yield numbered(names, ids, tokens, (tokens != EOS).astype(np.int64))

    def planned(self, start, rank, worker, meter):
        planner, subsets = self.pipeline.planner, self.pipeline.subsets

        def batches_of(iterator):
            for some in iterator:
                yield from zip(split_by(some.places, some.sizes), split_by(some.pieces, some.sizes), strict=True)

        iterators = cycle([batches_of(iterator) for iterator in planner.batch_iterators(start, rank, worker)])
        for step in range(start.steps + worker, planner.steps(start, rank), self.workers):
            places, pieces = next(next(iterators))
            size, lengths = self.pipeline.assemblers[step].maker.shaper.settings.size, planner.lengths[0].take(places)
            starts, sizes = size.piece_spans(lengths, pieces)
            assert len(places) and (not size.packed_shape or sizes.sum() <= math.prod(size.packed_shape))
            sources, ids = subsets.identify(places)
            yield numbered([subsets.names[n] for n in sources], ids, starts, np.minimum(sizes, lengths - starts))


class LongRun(RuleBasedStateMachine):
    """The model is `history`: the tokens of each step. In the end, all that are as old must have come equally often."""

    @initialize(seed=SEEDS, mode=st.sampled_from(["plain", "weighted", "run", "run"]))
    def start(self, seed, mode):
        self.random, self.mode, self.history, self.epoch_start = np.random.default_rng(seed), mode, [], 0
        self.data, self.sizes, self.ages, self.reads = {}, {}, {}, self.number(0, 7) == 0
        for _ in range(self.pick(1, 2, 3)):
            self.add_source()
        self.fixed = {
            "seed": seed % 99,
            "shuffle": self.pick(True, True, True, False),
            "lanes": self.pick(None, None, None, 3, 4),
        }
        self.options, self.steps = {}, 40
        for change in (self.new_weights, self.new_size, self.new_options, self.new_topology):
            change()
        self.restart(None)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    # What can change

    def add_source(self):
        if len(self.data) == MOST_SOURCES:
            return
        name, lengths = f"source {len(self.data)}", self.random.integers(1, LONGEST + 1, MOST_RECORDS)
        lengths = self.pick(lengths, lengths, np.sort(lengths), np.full_like(lengths, LONGEST))
        lengths[0] = LONGEST
        source = MadeUp([lengths], self.pick(3, 10, 200, "any", "large"), chain=self.pick(None, 3))
        source.fingerprint = name
        self.data[name], self.ages[name] = sb.Records(source), [0]
        sizes = [*self.sizes.items(), (name, self.pick(3, 12, self.number(20, 60), self.number(20, 60)))]
        self.sizes = dict(sizes[:: self.pick(1, -1)])
        self.new_weights()

    def append(self):
        name = self.pick(*self.sizes)
        self.ages[name].append(self.sizes[name])
        self.sizes[name] = min(MOST_RECORDS, self.sizes[name] + self.number(1, 30))

    def new_weights(self):
        def weights():
            return {name: self.pick(0, 1, 2.5, 1 / 3) for name in self.sizes} | {self.pick(*self.sizes): 1}

        self.weights = {0: weights(), **{self.number(1, 60): weights() for _ in range(self.pick(0, 0, 3))}}
        self.by, self.epoch_size = self.pick("records", "length"), self.pick(*[self.number(45, 120)] * 2, 45)

    def new_size(self):
        def size():
            if self.pick(True, False, False):
                how = self.pick({"oversize": "split"}, {"cut": True}, {"cut": True, "eos": EOS})
                return sb.Pack(self.pick(8, 12, self.number(7, LONGEST - 1)), rows=self.pick(1, 1, 2, 6), **how)
            listed = self.number(1, 9) if self.fixed["lanes"] else [self.number(1, 9) for _ in range(20)]
            budget, pack = sb.TokenBudget(self.number(LONGEST, 200)), sb.Pack(self.number(LONGEST, 60), rows=2)
            return self.pick(1, self.number(2, 12), listed, budget, budget, {8: 6, math.inf: 3}, pack)

        self.batch_sizes = {0: size(), **{self.number(1, 60): size() for _ in range(self.pick(0, 0, 2))}}

    def new_options(self):
        buffer = self.pick(8, 30, 10_000) * RECORD_BYTES
        self.options = {
            "buffer_size": buffer,
            "drop_last": self.pick(True, False),
            "even_steps": self.pick(True, False),
        }

    def new_topology(self):
        self.ranks, self.workers = self.pick(1, 2, 3, 4), self.pick(1, 1, 2, 3)

    def new_workers(self):
        self.workers = self.pick(1, 2, 3)

    def new_mode(self):
        self.mode = self.pick("weighted", "run")

    def more_steps(self):
        self.steps += self.number(1, 30)

    # The product

    def loaders_at(self, state):
        sources = {name: self.data[name][:size] for name, size in self.sizes.items()}
        size, options = self.batch_sizes[0], {**self.fixed, **self.options}
        if self.mode == "run":
            source, size = sb.mix(sources, sb.Schedule(self.weights), by=self.by), sb.Schedule(self.batch_sizes)
            options |= {"steps": self.steps, "drop_last": False}
        elif self.mode == "weighted":
            source = sb.mix(sources, self.weights[0], by=self.by, epoch_size=self.epoch_size)
        else:
            source = sb.mix(sources)
        loaders, shared = [], sb.BatchStream(source, size, length="a", **options)
        for rank in range(self.ranks):
            stream = copy.copy(shared)  # the ranks share their planner, which is much quicker
            stream.progress = Progress(shared.pipeline, Ranks(rank, self.ranks))
            stream._other_loaders = OtherLoaders(stream.progress)
            loaders.append(loader := sb.DataLoader(stream, num_workers=self.workers))
            loader._delivery = Delivery(stream.progress, WorkersInTurn(stream.pipeline, self.workers, self.reads))
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
        return loaders

    def restart(self, state):
        self.steps = max(self.steps, state["steps"] + 1 if state else 0)
        try:
            self.loaders = self.loaders_at(state)
            len(self.loaders[0])
        except ValueError as error:
            assert "even_steps=False" in str(error) or "the epoch is empty" in str(error)
            size = self.batch_sizes[0]
            assert "the epoch is empty" in str(error) or not (isinstance(size, sb.Pack) and size.may_split)
            self.options |= {"even_steps": False, "drop_last": False}
            self.loaders = self.loaders_at(state)
        self.loops, self.unchanged_since = [iter(loader) for loader in self.loaders], self.step

    @property
    def step(self):
        return len(self.history) - self.epoch_start

    def state(self):
        first, *others = (loader.state_dict() for loader in self.loaders)
        assert all(other == first for other in others) and first["steps"] == self.step
        return first

    def room(self):
        """The steps that may be taken. An epoch that drops records is never finished."""
        drops = self.options["drop_last"] and self.mode != "run"
        return max(0, len(self.loaders[0]) - self.step - drops)

    def taken(self, loops, steps):
        by_rank = [list(islice(loop, steps)) for loop in loops]
        assert len(by_rank[0]) == steps and (self.mode != "run" or {len(batches) for batches in by_rank} == {steps})
        return [[batches[step] for batches in by_rank if step < len(batches)] for step in range(steps)]

    def take(self, steps):
        ends = steps and self.step + steps == len(self.loaders[0])
        self.history += self.taken(self.loops, steps)
        if ends and self.mode != "run":
            assert not any(list(loop) for loop in self.loops)
            if self.mode == "plain":
                counts = self.counts(self.epoch_start)
                assert all((counts[self.tokens(name, 0)] == 1).all() for name in self.sizes)
            steps, was_whole, options = self.step, not self.unchanged_since, dict(self.options)
            self.next_epoch()
            assert len(self.loaders[0]) == steps or not was_whole or options != self.options

    def next_epoch(self):
        self.epoch_start = len(self.history)
        for loader in self.loaders:
            loader.set_epoch(loader.epoch)
        self.restart(self.state())

    # The rules

    @rule(steps=st.integers(1, 25))
    def go_on(self, steps):
        """The last step is never taken by itself, as a rank that has none would not know that the epoch is over."""
        steps = min(steps, self.room())
        self.take(steps if self.room() - steps != 1 or self.mode == "run" else max(0, steps - 1))

    @precondition(lambda self: self.mode != "run" and not self.options["drop_last"])
    @rule(epochs=st.integers(1, 3))
    def finish_epochs(self, epochs):
        for _ in range(epochs):
            self.take(self.room())

    @precondition(lambda self: self.step)
    @rule(back=st.integers(1, 30))
    def look_up_a_step(self, back):
        step = max(0, self.step - back)
        listing = [rank for rank in self.loaders[0].records_at(step) if rank]
        for records, tokens in zip(listing, self.history[self.epoch_start + step], strict=True):
            firsts = numbered([r["source"] for r in records], [r["id"] for r in records], 0, np.ones(len(records), int))
            # A piece may be just the separator, which the history leaves out.
            has_tokens = [r.get("start", 0) < self.lengths(r["source"])[r["id"]] for r in records]
            assert set(np.compress(has_tokens, firsts)) == {token - token % LONGEST for token in tokens}

    @rule(seed=SEEDS, steps=st.integers(0, 8))
    def change(self, seed, steps):
        self.go_on(steps)
        state, self.random = self.state(), np.random.default_rng(seed)
        changes = [self.append, self.new_weights, self.new_size, self.new_options, self.new_topology, self.new_workers]
        changes += [self.more_steps, self.add_source, self.new_mode]
        for _ in range(self.pick(1, 1, 2, 4)):
            self.pick(*changes)()
        self.restart(state)
        if state["finished"] and self.mode != "run":  # after a finished run comes a whole epoch
            self.next_epoch()
            state = self.state()
        if self.mode != "run" and len(self.loaders[0]) == self.step:
            self.mode = "run"
            self.restart(state)

    @rule(steps=st.integers(1, 12))
    def resume_and_seek_ahead(self, steps):
        steps, state = min(steps, self.room() - 3), self.state()
        if steps > 0:
            passed_over = self.taken([iter(loader) for loader in self.loaders_at(state)], steps + 1)
            for loader in self.loaders:
                loader.seek(self.step + steps)
            assert self.taken(self.loops, 1) == passed_over[-1:]
            self.history += passed_over

    @precondition(lambda self: self.step)
    @rule(back=st.integers(1, 30))
    def seek_back(self, back):
        step, before = max(0, self.step - back), self.history[self.epoch_start :]
        for loader in self.loaders:
            loader.seek(step)
        del self.history[self.epoch_start + step :]
        same = step >= self.unchanged_since and (step or not self.unchanged_since)
        self.restart(self.state())
        if same and self.room() > 2:
            self.take(1)
            assert self.history[-1] == before[step]

    # The check

    def lengths(self, name):
        return self.data[name].subset.lengths("a")

    def tokens(self, name, first, stop=None):
        ids = np.arange(first, stop or self.sizes[name])
        return numbered([name] * len(ids), ids, 0, self.lengths(name)[ids]) if len(ids) else []

    def counts(self, since=0):
        tokens = [token for step in self.history[since:] for batch in step for token in batch]
        return np.bincount(np.array(tokens, np.int64), minlength=MOST_SOURCES * MOST_RECORDS * LONGEST)

    def run_alone(self, name, size, steps):
        state, self.weights = self.state(), {0: {other: int(other == name) for other in self.sizes}}
        self.mode, self.ranks, self.batch_sizes, self.steps = "run", 1, {0: size}, self.step + steps
        self.workers, self.reads = 1, False
        self.restart(state)
        self.take(steps)

    def teardown(self):
        """Use up what the changes have left of each source, and then go on to the end of its cycle."""
        sizes = self.sizes if hasattr(self, "loops") else {}
        for name, size in sizes.items():
            self.run_alone(name, 500, 1)
            groups = zip(self.ages[name], [*self.ages[name][1:], size], strict=True)
            counts, tokens = self.counts(), [np.array(self.tokens(name, *group), np.int64) for group in groups]
            self.run_alone(name, 1, size)
            for (batch,) in self.history[-size:]:
                counts[batch] += 1
                if not any(len(group) and np.ptp(counts[group]) for group in tokens):
                    break
            else:
                raise AssertionError(f"{name} has lost or repeated tokens")


TestLongRun = LongRun.TestCase
TestLongRun.settings = settings(
    max_examples=settings().max_examples * 2 // 3, stateful_step_count=8, phases=[Phase.generate]
)
