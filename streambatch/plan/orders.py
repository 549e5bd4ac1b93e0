"""Makes each source's endless order once, however many recipes draw on it."""

from functools import partial
from typing import Any

import numpy as np

from streambatch.plan.blocks import DrawnBlocks, SourceBlocks
from streambatch.plan.buffers import EndlessOrder
from streambatch.plan.paged import PagedOrder, is_huge
from streambatch.plan.pieces import Pieces
from streambatch.plan.recipe import Catalog, Member, Recipe
from streambatch.plan.selected import SelectedRecords


class Orders:
    """`on_demand` tells whether any plan so far spans more large records than fit in memory."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.on_demand = catalog, False
        self._made: dict[tuple[Any, ...], EndlessOrder] = {}

    def of(self, recipe: Recipe, index: int, skip: int = 0) -> EndlessOrder:
        """The order of a recipe's `index`-th member, without its first `skip` records."""
        settings, member = recipe.settings, recipe.members[index]
        number = member.number
        if settings.version == 1 and recipe.mixture:
            number = list(recipe.mixture.used()).index(index)
        first = recipe.firsts[index] + skip
        is_paged = self._is_paged(recipe, member, skip)
        # All that `DrawnBlocks.of` asks of the settings.
        asked = settings.version, settings.buffer_size, settings.may_fetch_on_demand
        key = member, number, first, skip, is_paged, asked
        if key not in self._made:
            seed = (settings.seed, "source", number) if settings.shuffle else None
            if is_paged:
                pages = self.catalog.pages(member.source, skip, member.records)
                self._made[key] = PagedOrder(
                    partial(self.catalog.blocks_of_pages, member.source), pages, first, seed, settings
                )
            else:
                blocks = DrawnBlocks.of([(first, self.catalog.blocks(member.source, skip, member.records))], settings)
                self._made[key] = EndlessOrder(blocks, seed, settings.buffer_size)
            self.on_demand |= self._made[key].blocks.on_demand
        return self._made[key]

    def _is_paged(self, recipe: Recipe, member: Member, skip: int = 0) -> bool:
        """An epoch is planned as a whole, so only rounds gain by pages."""
        return bool(recipe.until) and is_huge(self.catalog.pages(member.source, skip, member.records))

    def _blocks(self, recipe: Recipe, member: Member) -> SourceBlocks:
        """A member that has a `PagedOrder` counts here as one block, of which only the number of records matters."""
        if not self._is_paged(recipe, member):
            return self.catalog.blocks(member.source, 0, member.records)
        records, zero = np.array([member.records]), np.array([0])
        return SourceBlocks(records, records, zero, np.array([-1]), dataset=-1 - member.source, first_ids=zero)

    def selected(self, recipe: Recipe, pieces: Pieces) -> SelectedRecords:
        """A recipe's records, with the pieces that earlier ones have left."""
        catalog, members, mixture = self.catalog, recipe.members, recipe.mixture
        sources = [self._blocks(recipe, member) for member in members]
        # Datasets are numbered within the recipe, so that sources which were added later make no difference.
        datasets = [source.dataset for source in sources]
        sources = [source._replace(dataset=datasets.index(source.dataset)) for source in sources]
        by_page = recipe.until is not None
        lengths = [catalog.lengths(members, field.name, field.axis, by_page) for field in recipe.settings.length_fields]
        blocks = [self.of(recipe, index).blocks for index in mixture.used()] if mixture else None
        records = SelectedRecords(recipe.settings, sources, lengths, mixture, blocks, pieces)
        self.on_demand |= any(blocks.on_demand for blocks in records.blocks)
        return records
