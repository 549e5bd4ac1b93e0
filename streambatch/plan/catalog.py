"""Old forms, until their users have switched."""
# mypy: ignore-errors

import numpy as np

from streambatch.plan.blocks import SourceBlocks
from streambatch.plan.mixing import MixtureWeights
from streambatch.plan.selected import SelectedRecords
from streambatch.plan.shares import NextBatches


class Catalog(SelectedRecords):
    def __init__(self, rules, runs, lengths, recipe=None):
        sources, weights, place = [], [], 0
        for number, one in enumerate(runs):
            if one.first > place:
                sources.append(SourceBlocks(*[np.array([one.first - place])] * 3, np.array([-1])))
                weights.append(0)
            sources.append(one)
            weights.append(recipe.weights[number] if recipe else 1)
            place = one.first + one.records
        mixture = recipe and MixtureWeights(tuple(weights), recipe.size, recipe.by_length)
        rules.check_lengths(lengths, lambda place: f"record {place}")
        super().__init__(rules, sources, lengths, mixture)
        self.recipe, self.sources, self.shared_lengths, self.given = recipe, self.blocks, self.length_columns, sources


class OldDeal:
    def __init__(self, deal, records):
        self.steps, self.deal, self.records = deal.steps, deal, records

    def feeds(self, rank, workers, step):
        return [map(self.segment, feed) for feed in self.deal.feeds(rank, workers, step)]

    def segment(self, some):
        records = self.records
        batches = [records.places(b) | records.pieces_and_repeats(b)[0] << 40 for b in some.batches]
        return NextBatches(batches, records.places(some.waiting))
