"""Makes each source's endless order once, however many recipes draw on it."""

from functools import partial
from typing import Any

import numpy as np

from streambatch.plan.blocks import DrawnBlocks, SourceBlocks
from streambatch.plan.buffers import EndlessOrder
from streambatch.plan.paged import PagedOrder, is_huge
from streambatch.plan.pieces import Pieces
from streambatch.plan.recipe import Recipe, RecipeSource, SourceInfo
from streambatch.plan.selected import SelectedRecords


class Orders:
    """`on_demand` tells whether any plan so far spans more large records than fit in memory."""

    def __init__(self, source_info: SourceInfo) -> None:
        self.source_info, self.on_demand = source_info, False
        self._made: dict[tuple[Any, ...], EndlessOrder] = {}

    def of(self, recipe: Recipe, index: int, skip: int = 0) -> EndlessOrder:
        """The order of a recipe's `index`-th source, without its first `skip` records."""
        settings, source = recipe.settings, recipe.sources[index]
        number = source.number
        if settings.version == 1 and recipe.mixture:
            number = list(recipe.mixture.used()).index(index)
        first = recipe.firsts[index] + skip
        is_paged = self._is_paged(recipe, source, skip)
        # All that `DrawnBlocks.of` asks of the settings.
        asked = settings.version, settings.buffer_size, settings.may_fetch_on_demand
        key = source, number, first, skip, is_paged, asked
        if key not in self._made:
            seed = (settings.seed, "source", number) if settings.shuffle else None
            if is_paged:
                pages = self.source_info.pages(source.in_stream, skip, source.records)
                self._made[key] = PagedOrder(
                    partial(self.source_info.blocks_of_pages, source.in_stream), pages, first, seed, settings
                )
            else:
                blocks = DrawnBlocks.of(
                    [(first, self.source_info.blocks(source.in_stream, skip, source.records))], settings
                )
                self._made[key] = EndlessOrder(blocks, seed, settings.buffer_size)
            self.on_demand |= self._made[key].blocks.on_demand
        return self._made[key]

    def _is_paged(self, recipe: Recipe, source: RecipeSource, skip: int = 0) -> bool:
        """Only a stream with `steps=` is planned by pages, since an epoch needs all the records anyway."""
        return bool(recipe.until) and is_huge(self.source_info.pages(source.in_stream, skip, source.records))

    def _blocks(self, recipe: Recipe, source: RecipeSource) -> SourceBlocks:
        """A source that has a `PagedOrder` counts here as one block, of which only the number of records matters."""
        if not self._is_paged(recipe, source):
            return self.source_info.blocks(source.in_stream, 0, source.records)
        records, zero = np.array([source.records]), np.array([0])
        return SourceBlocks(records, records, zero, np.array([-1]), dataset=-1 - source.in_stream, first_ids=zero)

    def selected(self, recipe: Recipe, pieces: Pieces) -> SelectedRecords:
        """A recipe's records, with the pieces that earlier ones have left."""
        source_info, sources, mixture = self.source_info, recipe.sources, recipe.mixture
        selections = [self._blocks(recipe, source) for source in sources]
        # Datasets are numbered within the recipe, so that sources which were added later make no difference.
        datasets = [one.dataset for one in selections]
        selections = [one._replace(dataset=datasets.index(one.dataset)) for one in selections]
        by_page = recipe.until is not None
        lengths = [
            source_info.lengths(sources, field.name, field.axis, by_page) for field in recipe.settings.length_fields
        ]
        blocks = [self.of(recipe, index).blocks for index in mixture.used()] if mixture else None
        records = SelectedRecords(recipe.settings, selections, lengths, mixture, blocks, pieces)
        self.on_demand |= any(blocks.on_demand for blocks in records.blocks)
        return records
