"""All that a plan depends on while it stays the same, and the data that a recipe draws on."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from streambatch.core.columns import Ints
from streambatch.core.paged_lengths import LengthColumn
from streambatch.plan.blocks import SourceBlocks
from streambatch.plan.mixing import MixtureWeights
from streambatch.plan.settings import Settings


class RecipeSource(NamedTuple):
    """One of a recipe's sources.

    Attributes:
        in_stream: Which of the stream's sources it is today.
        number: Its number in the order in which sources joined the stream. It seeds the source's order.
        records: How many of its first records the recipe knows. More may have been appended since.
    """

    in_stream: int
    number: int
    records: int


class SourceInfo(Protocol):
    """What planning may ask about the stream's sources."""

    def blocks(self, source: int, start: int, stop: int) -> SourceBlocks:
        """The blocks of some of a source's records."""

    def pages(self, source: int, start: int, stop: int) -> Ints:
        """The edges of the pages that some of a source's records lie in, from `start` to `stop`."""

    def blocks_of_pages(self, source: int, starts: Ints, stops: Ints) -> list[SourceBlocks]:
        """Like `blocks` for each of some pages, but they are fetched together and not kept."""

    def lengths(self, sources: Sequence[RecipeSource], name: str, axis: int, by_page: bool) -> LengthColumn:
        """The lengths of these sources' records, laid end to end. With `by_page`, they need not all be in memory."""


@dataclass(frozen=True, eq=False)
class Recipe:
    """Recipes are equal if they give the same plan.

    Attributes:
        mixture: The weights. Without them, an epoch is every record of every source.
        until: With `steps=`, the step at which the stream ends or a schedule changes. None for a stream of epochs.
    """

    settings: Settings
    sources: tuple[RecipeSource, ...]
    mixture: MixtureWeights | None = None
    until: int | None = None

    @cached_property
    def drawn_sources(self) -> list[int]:
        """The indexes of the sources that it takes records from."""
        return list(self.mixture.used()) if self.mixture else [i for i, one in enumerate(self.sources) if one.records]

    @cached_property
    def firsts(self) -> list[int]:
        """Each source's first place, and then the number of places."""
        return list(accumulate((source.records for source in self.sources), initial=0))

    @cached_property
    def plain_settings(self) -> dict[str, Any]:
        """The settings as far as they make a difference to the plan, with the size as text."""
        settings, size = self.settings, self.settings.size
        measured = settings.length_fields
        if not size.counts_padding:
            measured = tuple(replace(field, multiple=1, concat=False) for field in measured)
        plain = {field.name: getattr(settings, field.name) for field in fields(settings)}
        return plain | {"size": size.identity(), "length_fields": measured}

    @cached_property
    def _key(self) -> tuple[object, ...]:
        return *self.plain_settings.values(), self.sources, self.mixture, self.until

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._key == other._key

    def __hash__(self) -> int:
        return hash((self.until, self.settings.version, len(self.sources)))
