"""Makes each source's endless order once, however many recipes draw on it."""

from typing import Any

from streambatch.plan.blocks import Blocks
from streambatch.plan.buffers import EndlessOrder
from streambatch.plan.pieces import Pieces
from streambatch.plan.recipe import Catalog, Recipe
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
        # All that `Blocks.of` asks of the settings.
        key = member, number, first, skip, settings.version, settings.buffer_size, settings.may_fetch_on_demand
        if key not in self._made:
            blocks = Blocks.of([(first, self.catalog.blocks(member.source, skip, member.records))], settings)
            seed = (settings.seed, "source", number) if settings.shuffle else None
            self._made[key] = EndlessOrder(blocks, seed, settings.buffer_size)
            self.on_demand |= blocks.on_demand
        return self._made[key]

    def selected(self, recipe: Recipe, pieces: Pieces) -> SelectedRecords:
        """A recipe's records, with the pieces that earlier ones have left."""
        catalog, members, mixture = self.catalog, recipe.members, recipe.mixture
        sources = [catalog.blocks(member.source, 0, member.records) for member in members]
        # Datasets are numbered within the recipe, so that sources which were added later make no difference.
        datasets = [source.dataset for source in sources]
        sources = [source._replace(dataset=datasets.index(source.dataset)) for source in sources]
        lengths = [catalog.lengths(members, field.name, field.axis) for field in recipe.settings.length_fields]
        blocks = [self.of(recipe, index).blocks for index in mixture.used()] if mixture else None
        records = SelectedRecords(recipe.settings, sources, lengths, mixture, blocks, pieces)
        self.on_demand |= any(blocks.on_demand for blocks in records.blocks)
        return records
