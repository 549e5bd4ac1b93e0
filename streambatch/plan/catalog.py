"""What planning knows about the data."""

from collections.abc import Sequence

import numpy as np

from streambatch.core.columns import Array, Ints
from streambatch.core.shared_array import SharedArray
from streambatch.plan.draw import Seed
from streambatch.plan.mixing import Recipe, Schedule
from streambatch.plan.order import Buffers, Runs, Supply
from streambatch.plan.rules import Rules


class Catalog:
    """One set of runs, or one for each source of a `recipe`, and an array of lengths per measure, by place."""

    def __init__(
        self, rules: Rules, sources: Sequence[Runs], lengths: Sequence[Array], recipe: Recipe | None = None
    ) -> None:
        self.rules, self.sources, self.recipe = rules, sources, recipe
        self.shared_lengths = [SharedArray(column) for column in lengths]
        self.epoch_size = recipe.size if recipe else sources[0].records
        supplies = [self._supply(runs, (rules.seed, "source", number)) for number, runs in enumerate(sources)]
        self._schedule = recipe and Schedule(recipe, supplies, self.shared_lengths)

    def lengths(self, places: Ints) -> list[Array]:
        return [shared.array.take(places) for shared in self.shared_lengths]

    def weights(self, places: Ints) -> Ints:
        """About how much of a buffer each of these records takes."""
        weights = np.zeros(len(places), np.int64)
        for runs in self.sources:
            here = (runs.edges[0] <= places) & (places < runs.edges[-1])
            run = np.searchsorted(runs.edges, places[here], "right") - 1
            weights[here] = runs.weights[run] // (runs.edges[run + 1] - runs.edges[run])
        return weights

    def buffers(self, epoch: int, seed: Seed, multiple: int = 1) -> Buffers:
        if self._schedule:
            return Buffers(self._schedule.supplies, self._schedule.spans(epoch), multiple)
        return Buffers([self._supply(self.sources[0], (*seed, "runs"))], [(0, self.epoch_size)], multiple)

    def _supply(self, runs: Runs, seed: Seed) -> Supply:
        return Supply(runs, seed if self.rules.shuffle else None, self.rules.buffer_size)
